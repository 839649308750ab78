"""The workers' side of images and video, driven step by step as a coordinator would."""

import base64
import contextlib
import functools
import itertools
import json
import math
import subprocess
from dataclasses import dataclass, replace

import pytest
import torch
from transformers import AutoModelForImageTextToText
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen

from tests.support.checkpoints import QWEN_0_8B, VISION, VISION_72, checkpoint, config
from tests.support.parity import (
    ALLOWED_RATIO,
    ALTERNATIVES,
    Media,
    Model,
    Reference,
    Trace,
    assert_close,
    error_ratios,
    random_prompts,
)
from tests.support.server import BIN

MEAN, DEVIATION = torch.tensor([0.45, 0.5, 0.6]), torch.tensor([0.5, 0.3, 0.4])
REPLY_TOKENS = 12


@dataclass(frozen=True)
class Noise:
    """An image, or with two frames a pair from a video. Sizes are in tokens."""

    rows: int
    columns: int
    frames: int = 1
    seed: int = 0

    @functools.cached_property
    def pixels(self):
        shape = self.frames, 32 * self.rows, 32 * self.columns, 3
        return torch.randint(256, shape, dtype=torch.uint8, generator=torch.Generator().manual_seed(self.seed))

    def patches(self):
        values = ((self.pixels / 255 - MEAN) / DEVIATION).expand(2, -1, -1, -1)
        return values.reshape(2, self.rows, 2, 16, self.columns, 2, 16, 3).permute(1, 4, 2, 5, 7, 0, 3, 6).flatten(4)


class Prompt:
    """Each part is a Noise, or a count of random tokens."""

    def __init__(self, spec, *parts):
        self.tokens, self.media, ids = [], [], config(spec)
        self.noises = [part for part in parts if isinstance(part, Noise)]
        for part in parts:
            if isinstance(part, int):
                self.tokens += random_prompts(spec.tokens, [part])[0]
                continue
            pad = ids["image_token_id" if part.frames == 1 else "video_token_id"]
            medium = {"position": len(self.tokens) + 1, "rows": part.rows, "columns": part.columns, "placeholder": pad}
            self.media.append(medium | {"mean": MEAN.tolist(), "deviation": DEVIATION.tolist()})
            self.tokens += [ids["vision_start_token_id"], *[pad] * part.rows * part.columns, ids["vision_end_token_id"]]

    def for_transformers(self):
        inputs = {}
        for frames, values, grids in (
            (1, "pixel_values", "image_grid_thw"),
            (2, "pixel_values_videos", "video_grid_thw"),
        ):
            if chosen := [part for part in self.noises if part.frames == frames]:
                inputs[values] = torch.cat([part.patches().flatten(0, 3) for part in chosen])
                inputs[grids] = torch.tensor([[1, 2 * part.rows, 2 * part.columns] for part in chosen])
        return Media(inputs)


class Workers:
    """Keeps, for each slot, all the logprobs that it has been given."""

    def __init__(self, process, length, depth, ranks):
        self._depth, self._ranks, self._first_rows, self._next_row = depth, ranks, {}, 0
        self._process, self._kv_pages = process, length // 64 + 1
        self._state_pages = int(process.stdout.readline())
        self.rows, self._prompts, self._done = {}, {}, {}

    def step(self, **step):
        print(json.dumps(step), file=self._process.stdin, flush=True)
        for output in json.loads(self._process.stdout.readline())["outputs"]:
            self.rows[output["slot"]] += output["promptLogprobs"] + output["logprobs"]

    def slices(self, prompt, units=1 << 20):
        """The Encodings of those media that the workers lack, in slices of so many units."""
        for noise, medium in zip(prompt.noises, prompt.media, strict=True):
            if noise in self._first_rows:
                continue
            pages = math.ceil(noise.rows * noise.columns / (16 * self._ranks))
            total = (2 * self._depth + 2) * pages
            pixels = base64.b64encode(noise.pixels.numpy().tobytes()).decode()
            first = {"medium": medium, "pixels": pixels, "first_row": self._next_row}
            self._first_rows[noise] = self._next_row
            self._next_row += noise.rows * noise.columns
            for begin in range(0, total, units):
                yield {"begin": begin, "end": min(begin + units, total)} | ({} if begin else first)

    def admit(self, slot, prompt, reply=()):
        self.rows[slot], self._prompts[slot], self._done[slot] = [], prompt, 0
        pages = itertools.count(slot * (self._state_pages + self._kv_pages))
        tokens = [*prompt.tokens, *reply]
        for medium in prompt.media:
            size = medium["rows"] * medium["columns"]
            tokens[medium["position"] : medium["position"] + size] = range(-size, 0)
        sampling = {"temperature": 100, "top_p": 1, "repetition_penalty": 1}
        sampling |= {"logprobs": ALTERNATIVES, "prompt_logprobs": ALTERNATIVES}
        admission = {"slot": slot, "tokens": tokens, "prompt_length": len(prompt.tokens), "media": prompt.media}
        admission |= {"sampling": sampling, "state_pages": list(itertools.islice(pages, self._state_pages))}
        self.step(
            admissions=[admission], grants=[{"slot": slot, "pages": list(itertools.islice(pages, self._kv_pages))}]
        )

    def prefill(self, *slots, rows=1 << 20):
        """One step, of up to so many more rows of each prompt."""
        ends = {slot: min(self._done[slot] + rows, len(self._prompts[slot].tokens)) for slot in slots}
        encodings, chunks = [], []
        for slot, end in ends.items():
            encodings += self.slices(self._prompts[slot])
            embeddings = {i: self._first_rows[noise] for i, noise in enumerate(self._prompts[slot].noises)}
            chunks.append({"slot": slot, "begin": self._done[slot], "end": end, "embeddings": embeddings})
        self.step(encodings=encodings, prefill=chunks)
        self._done |= ends

    def decode(self, *slots, drafts=0):
        """Returns each slot's rows, up to the same length of reply."""
        ends = {slot: len(self._prompts[slot].tokens) - 1 + REPLY_TOKENS for slot in slots}
        while running := [slot for slot in slots if len(self.rows[slot]) < ends[slot]]:
            self.step(decode=running, drafts=drafts)
        return [self.rows[slot][: ends[slot]] for slot in slots]

    def run(self, *prompts):
        for slot, prompt in enumerate(prompts):
            self.admit(slot, prompt)
        self.prefill(*range(len(prompts)))
        return self.decode(*range(len(prompts)))


@contextlib.contextmanager
def start(spec, ranks=1, device="cpu", length=512):
    command = [BIN.parent / "tests" / "bin" / "run_steps", checkpoint(spec), str(ranks), device]
    limits = {"slots": 4, "max_model_len": length, "max_prefill_rows": 2 * length, "max_decode_rows": 16}
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        print(json.dumps(limits | {"max_drafts": 3, "token_count": spec.tokens}), file=process.stdin, flush=True)
        yield Workers(process, length, spec.vision[0], ranks)
    assert process.returncode == 0


@functools.lru_cache(maxsize=1)
def reference(spec):
    return Reference(checkpoint(spec), loader=AutoModelForImageTextToText)


def record(workers, *prompts):
    traces = []
    for prompt, rows in zip(prompts, workers.run(*prompts), strict=True):
        tokens = (prompt.tokens[0], *(row["token"] for row in rows))
        assert list(tokens[: len(prompt.tokens)]) == prompt.tokens
        ids = torch.tensor([[row["token"], *row["topTokens"]] for row in rows])
        logprobs = torch.tensor([[row["logprob"], *row["topLogprobs"]] for row in rows])
        traces.append(Trace(len(prompt.tokens), tokens, ids, logprobs, prompt.for_transformers()))
    return traces


def assert_like_transformers(spec, workers, *prompts):
    assert_close(record(workers, *prompts), reference(spec))


def mixed_prompts(spec):
    """The smallest media leave ranks without patches; the video's grid is wider than the table of positions."""
    video = [part for seed in (1, 2) for part in (4, Noise(2, 27, frames=2, seed=seed))]
    return [
        Prompt(spec, 5, Noise(7, 11), 3, Noise(13, 5, seed=3), 20),
        Prompt(spec, *video, 9),
        Prompt(spec, Noise(1, 1), Noise(3, 1, frames=2), Noise(1, 19), 30),
    ]


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize("spec", [VISION, VISION_72], ids=["heads of 64", "heads of 72"])
def test_logprobs_match_transformers(spec, ranks):
    with start(spec, ranks) as workers:
        assert_like_transformers(spec, workers, *mixed_prompts(spec))


# Each changes the result of one of transformers' functions.
MISTAKES = {
    "height and width swapped in the tower": (qwen, "get_vision_position_ids", lambda ids: ids.flip(-1)),
    "the table of positions sampled at one corner": (
        qwen,
        "get_vision_interpolation_indices_and_weights",
        lambda both: (both[0][:, :1].expand(-1, 4), both[1]),
    ),
    "height and width swapped in the text": (qwen.Qwen3_5Model, "get_vision_position_ids", lambda ids: ids[[0, 2, 1]]),
    "positions that ignore media": (qwen.Qwen3_5Model, "compute_3d_position_ids", lambda _: None),
}


@pytest.mark.full
def test_the_comparison_sees_mistakes():
    with start(VISION) as workers:
        traces = record(workers, mixed_prompts(VISION)[0])
    for name, (owner, function, spoil) in MISTAKES.items():
        model, right = (
            Model(checkpoint(VISION), torch.float32, loader=AutoModelForImageTextToText),
            getattr(owner, function),
        )
        error_ratios(traces, reference(VISION))  # so that the reference has run before the patch
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(owner, function, lambda *given, f=right, g=spoil, **named: g(f(*given, **named)))
            ratio = max(error_ratios(traces, reference(VISION), model.logprobs).values())
        print(f"{name}: {ratio:.1f} times bf16's error")
        assert ratio > ALLOWED_RATIO, name


@pytest.mark.full
@pytest.mark.parametrize("spec", [VISION, VISION_72], ids=["heads of 64", "heads of 72"])
def test_cuda_kernels_match_transformers(spec):
    with start(spec, device="fibers") as workers:
        assert_like_transformers(spec, workers, Prompt(spec, 5, Noise(5, 7), 2, Noise(3, 2, frames=2), 9))


@pytest.mark.full
def test_an_image_of_several_slabs():
    with start(VISION, length=1152) as workers:
        assert_like_transformers(VISION, workers, Prompt(VISION, 3, Noise(31, 35), 20))


@pytest.mark.full
@pytest.mark.parametrize("spec", [QWEN_0_8B, replace(VISION, vision=(2, 1152, 16, 4304))], ids=["0.8B", "widest"])
def test_published_layouts(spec):
    with start(spec, ranks=3) as workers:
        assert_like_transformers(spec, workers, Prompt(spec, 5, Noise(7, 11), 20))


@pytest.mark.parametrize("ranks", [1, 3])
def test_same_bits_in_any_batch_with_any_cuts_and_drafts(ranks):
    prompts = mixed_prompts(VISION)
    with start(VISION, ranks) as workers:
        together = workers.run(*prompts)
    with start(VISION, ranks) as workers:
        for prompt, expected in reversed(list(zip(prompts, together, strict=True))):
            workers.admit(1, prompt)
            for _ in range(0, len(prompt.tokens), 64):
                workers.prefill(1, rows=64)
            assert workers.decode(1, drafts=3) == [expected]


def test_a_replayed_reply_goes_on_alike():
    prompt = Prompt(VISION, 5, Noise(7, 11), 3)
    length = len(prompt.tokens)
    with start(VISION) as workers:
        (expected,) = workers.run(prompt)
        workers.admit(1, prompt, reply=[row["token"] for row in expected[length - 1 : length + 4]])
        workers.prefill(1)
        workers.step(replay=[{"slot": 1, "begin": length, "end": length + 5}])
        assert workers.rows[1][-1] == expected[length + 4]


@pytest.mark.parametrize(
    ("spec", "ranks", "device"),
    [
        (VISION, 1, "cpu"),
        (VISION, 3, "cpu"),
        (VISION_72, 3, "cpu"),
        pytest.param(VISION, 1, "fibers", marks=pytest.mark.full),
    ],
)
def test_same_bits_however_the_tower_is_sliced_and_whatever_runs_between(spec, ranks, device):
    size = Noise(5, 7) if device == "fibers" else Noise(13, 21)
    prompt, other = Prompt(spec, 5, size, Noise(3, 1, frames=2), 3), Prompt(spec, 2, Noise(2, 3, seed=1), 4)
    with start(spec, ranks, device) as workers:
        expected = workers.run(prompt, other)
    for units in (2,) if device == "fibers" else (1, 5):
        with start(spec, ranks, device) as workers:
            workers.run(other)
            workers.step(encodings=[next(workers.slices(Prompt(spec, Noise(4, 5, seed=2)), units=3))])  # given up
            for i, piece in enumerate(workers.slices(prompt, units)):
                workers.step(encodings=[piece], decode=[0] if i < REPLY_TOKENS else [])
                if i % 8 == 0:
                    workers.admit(1, other)
                    workers.prefill(1)
            assert workers.run(prompt, other) == expected
