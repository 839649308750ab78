"""Pictures, files and messages for the tests of images and video."""

import base64
import io
import subprocess
import tempfile
from pathlib import Path

import grpc
import numpy as np
import pytest
from PIL import Image

from tests.support.checkpoints import VISION, checkpoint
from tests.support.server import Server


def serve(*flags, folder=None, **options):
    model = folder or checkpoint(VISION)
    return Server("--model", model, "--device", "cpu", "--threads", 1, "--cache-gib", 0.5, *flags, **options)


def picture(width, height, seed=0, mode="RGB"):
    """Noise on the left, which shows any other filter, and on the right a slope."""
    values = np.random.default_rng(seed).integers(256, size=(height, width, len(mode)), dtype=np.uint8)
    values[:, width // 2 :, 0] = np.linspace(0, 255, height)[:, None]
    return Image.frombytes(mode, (width, height), values.tobytes())


def saved(image, kind="PNG", **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def ffmpeg(data, before, after, suffix):
    """Converts a file. The flags go before and after its name."""
    with tempfile.TemporaryDirectory() as folder:
        source, target = Path(folder) / "source", Path(folder) / f"target.{suffix}"
        source.write_bytes(data)
        subprocess.run(["ffmpeg", "-v", "error", *before.split(), "-i", source, *after.split(), target], check=True)
        return target.read_bytes()


def film(frames, rate, flags="-c:v ffv1", suffix="mkv"):
    """Lossless, unless the flags say otherwise."""
    width, height = frames[0].size
    layout = f"-f rawvideo -pix_fmt rgb24 -s {width}x{height} -r {rate}"
    return ffmpeg(b"".join(frame.tobytes() for frame in frames), layout, flags, suffix)


def data_url(data, kind="image/png"):
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def _file(source):
    return {"url": source} if isinstance(source, str) else {"data": source}


def image(source):
    return {"image": _file(source)}


def video(source):
    return {"video": _file(source)}


def frame_list(sources, seconds=()):
    return {"frames": {"images": [_file(source) for source in sources], "seconds": seconds}}


def message(*parts, role="user"):
    """Of strings and attachments."""
    content, attachments = "", []
    for part in parts:
        if isinstance(part, str):
            content += part
        else:
            attachments.append({"offset": len(content.encode())} | part)
    return {"role": role, "content": content, "attachments": attachments}


def tokens_of(server, *messages):
    return list(server.stub.Tokenize(server.pb.TokenizeRequest(chat={"messages": messages})).token_ids)


def refusal(server, *parts, role="user", code=grpc.StatusCode.INVALID_ARGUMENT):
    with pytest.raises(grpc.RpcError) as raised:
        server.generate(messages=[message(*parts, role=role)], max_tokens=1, timeout=60)
    assert raised.value.code() == code, raised.value.details()
    return raised.value.details()
