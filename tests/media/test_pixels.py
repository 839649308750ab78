"""What the workers are given, against transformers' processors."""

import io
import json
import shutil
import subprocess

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps
from transformers import AutoProcessor

from tests.media.samples import ffmpeg, film, frame_list, image, picture, saved, video
from tests.support.checkpoints import VISION, checkpoint
from tests.support.server import BIN


class Processors:
    """Ours and theirs, for one checkpoint."""

    def __init__(self, folder, pb):
        self.folder, self.pb, self.theirs = folder, pb, AutoProcessor.from_pretrained(folder)

    def assert_reads(self, attachment, values, grid):
        request = self.pb.Attachment(**attachment).SerializeToString()
        command = [BIN.parent / "tests" / "bin" / "read_media", self.folder]
        output = io.BytesIO(subprocess.run(command, input=request, stdout=subprocess.PIPE, check=True).stdout)
        media = values.reshape(grid[0], grid[1] // 2, grid[2] // 2, 2, 2, 3, 2, 16, 16)
        for expected in media.permute(0, 6, 1, 3, 7, 2, 4, 8, 5).reshape(grid[0], 2, 16 * grid[1], 16 * grid[2], 3):
            rows, columns, size, *levels = map(float, output.readline().split())
            assert [2 * rows, 2 * columns] == grid[1:].tolist()
            pixels = torch.frombuffer(bytearray(output.read(int(size))), dtype=torch.uint8)
            expected = (255 * (expected * torch.tensor(levels[3:]) + torch.tensor(levels[:3]))).round()
            assert (pixels.reshape(-1, *expected.shape[1:]) - expected).abs().max() <= 1
        assert not output.read()

    def assert_image(self, file, seen=None):
        seen = seen or ImageOps.exif_transpose(Image.open(io.BytesIO(file)))
        inputs = self.theirs.image_processor(seen, input_data_format="channels_first", return_tensors="pt")
        self.assert_reads(image(file), inputs["pixel_values"], inputs["image_grid_thw"][0])

    def assert_video(self, attachment, frames, rate=None):
        metadata = {"fps": rate, "total_num_frames": len(frames)}
        inputs = self.theirs.video_processor(
            np.stack(frames), video_metadata=[metadata], do_sample_frames=bool(rate), return_tensors="pt"
        )
        self.assert_reads(attachment, inputs["pixel_values_videos"], inputs["video_grid_thw"][0])


@pytest.fixture(scope="module")
def processors(server):
    return Processors(checkpoint(VISION), server.pb)


# Whole tokens; ties that round down and up; odd sides; too small; a side that rounds to nothing.
@pytest.mark.parametrize("size", [(320, 256), (336, 368), (641, 479), (97, 803), (1, 1), (33, 70), (2000, 10)])
def test_sizes(processors, size):
    processors.assert_image(saved(picture(*size), compress_level=0))


@pytest.mark.full
def test_a_photograph_above_the_largest_size(processors):
    processors.assert_image(saved(picture(5712, 4284), "JPEG"))


def turned(orientation):
    exif = Image.Exif()
    exif.endian = "<>"[orientation % 2]
    exif[0x10F], exif[0x112] = "Camera", orientation
    return exif.tobytes()


def exif_last(png):
    start = png.index(b"eXIf") - 4
    end = start + 12 + int.from_bytes(png[start : start + 4])
    return png[:start] + png[end:-12] + png[start:end] + png[-12:]


RGB, RGBA = picture(301, 227), picture(301, 227, mode="RGBA")
OPAQUE = {
    "baseline JPEG": lambda: saved(RGB, "JPEG"),
    "progressive JPEG": lambda: saved(RGB, "JPEG", progressive=True, subsampling=0),
    "JPEG with restarts": lambda: saved(RGB, "JPEG", subsampling=1, restart_marker_rows=1),
    "grey JPEG": lambda: saved(RGB.convert("L"), "JPEG"),
    "CMYK JPEG": lambda: saved(picture(301, 227, mode="CMYK"), "JPEG"),
    "JPEG with stray bytes": lambda: saved(RGB, "JPEG").replace(b"\xff\xda", b"\0\0\xff\xda", 1) + b"trailer",
    "JPEG with a second picture": lambda: saved(RGB, "MPO", save_all=True, append_images=[picture(50, 50)]),
    "JPEG with a bad orientation": lambda: saved(RGB, "JPEG", exif=turned(9)),
    "grey PNG": lambda: saved(RGB.convert("L")),
    "1-bit PNG": lambda: saved(RGB.convert("1")),
    "4-bit palette PNG": lambda: saved(RGB.quantize(16), bits=4),
    "16-bit PNG": lambda: ffmpeg(saved(RGB), "", "-pix_fmt rgb48be", "png"),
    "interlaced PNG": lambda: ffmpeg(saved(RGB), "", "-flags +ildct", "png"),
    "animated PNG": lambda: saved(RGB, save_all=True, append_images=[picture(301, 227, 1)]),
    "turned PNG": lambda: saved(RGB, exif=turned(6)),
    "turned PNG, said last": lambda: exif_last(saved(RGB, exif=turned(6))),
    "lossy WebP": lambda: saved(RGB, "WEBP"),
    "animated WebP": lambda: saved(RGB, "WEBP", save_all=True, append_images=[picture(301, 227, 1)]),
    "turned WebP": lambda: saved(RGB, "WEBP", lossless=True, exif=turned(8)),
    **{f"JPEG turned {n}": lambda n=n: saved(RGB, "JPEG", exif=turned(n)) for n in range(1, 9)},
}
TRANSPARENT = {
    "PNG": lambda: saved(RGBA),
    "grey PNG": lambda: saved(RGBA.convert("LA")),
    "palette PNG": lambda: saved(RGB.quantize(64), transparency=bytes(range(0, 256, 4))),
    "PNG with a key colour": lambda: saved(RGB, transparency=RGB.getpixel((0, 0))),
    "WebP": lambda: saved(RGBA, "WEBP"),
}


@pytest.mark.parametrize("name", OPAQUE)
def test_files_as_they_are_saved(processors, name):
    processors.assert_image(OPAQUE[name]())


@pytest.mark.parametrize("name", TRANSPARENT)
def test_transparency_is_laid_on_white(processors, name):
    file = TRANSPARENT[name]()
    layer = Image.open(io.BytesIO(file)).convert("RGBA")
    processors.assert_image(file, Image.alpha_composite(Image.new("RGBA", layer.size, "white"), layer))


def test_sixteen_bits_of_grey_are_scaled_and_not_clipped(processors):
    grey = RGB.convert("L")
    processors.assert_image(saved(Image.fromarray(np.array(grey).astype(np.uint16) * 257)), grey)


def frames(count, width=75, height=50):
    return [picture(width, height, seed) for seed in range(count)]


@pytest.mark.parametrize("count, rate, size", [(3, 30, (75, 50)), (88, 25, (75, 50)), (40, 30, (21, 90))])
def test_the_frames_chosen_from_a_video(processors, count, rate, size):
    shown = frames(count, *size)
    processors.assert_video(video(film(shown, rate)), shown, rate)


@pytest.mark.full
def test_a_video_of_more_frames_than_are_taken(processors):
    shown = frames(1000, 32, 32)
    processors.assert_video(video(film(shown, 1)), shown, 1)


PHONE = "-c:v libx264 -pix_fmt yuv420p -qp 20 -g 30"
VIDEOS = {
    "upright on a phone": lambda shown: ffmpeg(film(shown, 30, PHONE, "mp4"), "-display_rotation 90", "-c copy", "mov"),
    "trimmed between key frames": lambda shown: ffmpeg(film(shown, 30, PHONE, "mp4"), "-ss 0.5", "-c copy", "mp4"),
    "WebM": lambda shown: film(shown, 30, "-c:v libvpx-vp9 -deadline realtime -pix_fmt yuv420p", "webm"),
    "transport stream": lambda shown: film(shown, 30, PHONE, "ts"),
}


@pytest.mark.parametrize("name", VIDEOS)
def test_videos_as_they_are_saved(processors, name):
    file = VIDEOS[name](frames(77, 96, 64))
    shape = (96, 64) if "upright" in name else (64, 96)
    shown = ffmpeg(file, "", "-fps_mode passthrough -pix_fmt rgb24 -f rawvideo", "raw")
    processors.assert_video(video(file), np.frombuffer(shown, np.uint8).reshape(-1, *shape, 3), 30)


def test_listed_frames_are_all_taken(processors):
    shown = frames(5)
    processors.assert_video(frame_list(map(saved, shown)), shown)


def test_a_checkpoints_own_settings_as_transformers_saves_them(server, tmp_path):
    shutil.copytree(checkpoint(VISION), tmp_path, dirs_exist_ok=True)
    settings = {"image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.2, 0.25]}
    settings["size"] = {"shortest_edge": 4096, "longest_edge": 50000}
    joint = {"image_processor": settings, "video_processor": settings | {"fps": 5, "max_frames": 9}}
    for key, name in ("image_processor", "preprocessor_config"), ("video_processor", "video_preprocessor_config"):
        joint[key] = json.loads((tmp_path / f"{name}.json").read_text()) | joint[key]
        (tmp_path / f"{name}.json").unlink()
    (tmp_path / "processor_config.json").write_text(json.dumps(joint | {"processor_class": "Qwen3VLProcessor"}))
    processors, shown = Processors(tmp_path, server.pb), frames(20, 150, 100)
    processors.assert_image(saved(picture(1283, 517)))
    processors.assert_video(video(film(shown, 10)), shown, 10)
