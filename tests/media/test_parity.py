"""Whole conversations against transformers. Random weights make any wrong position show in the logprobs."""

import functools
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.media.samples import film, frame_list, image, message, picture, saved, serve, tokens_of, video
from tests.support.checkpoints import QWEN_0_8B, VISION, checkpoint, config
from tests.support.parity import NOISY_SAMPLING, Media, Reference, assert_close, trace_of

RATE = 10


class Conversation:
    """Each turn is a tuple of strings, pictures, and lists of pictures, which become video files."""

    def __init__(self, *turns):
        self.ours, self.theirs, self.images, self.videos = [], [], [], []
        for index, turn in enumerate(turns):
            role = ("user", "assistant")[index % 2]
            ours, theirs = zip(*map(self._add, turn), strict=True)
            self.ours.append(message(*ours, role=role))
            self.theirs.append({"role": role, "content": list(theirs)})

    def _add(self, part):
        if isinstance(part, str):
            return part, {"type": "text", "text": part}
        if isinstance(part, list):
            self.videos.append(np.stack(part))
            return video(film(part, RATE)), {"type": "video"}
        self.images.append(part)
        return image(saved(part)), {"type": "image"}

    def inputs(self, folder, **variables):
        processor = AutoProcessor.from_pretrained(folder)
        text = processor.apply_chat_template(self.theirs, add_generation_prompt=True, **variables)
        metadata = [{"fps": RATE, "total_num_frames": len(frames)} for frames in self.videos]
        media = {"images": self.images or None} | (
            {"videos": self.videos, "video_metadata": metadata} if metadata else {}
        )
        return processor(text=text, **media, return_tensors="pt")


@functools.cache
def conversations():
    clip = [picture(131, 77, seed) for seed in range(36)]
    return [
        Conversation(("Compare ", picture(333, 219), " with é", picture(150, 471, 1), ", please.")),
        Conversation((clip, "What happens?"), ("Nothing.",), (picture(31, 45, 2), "And here?")),
    ]


@functools.lru_cache(maxsize=1)
def reference(folder):
    return Reference(folder, loader=AutoModelForImageTextToText)


def assert_like_transformers(server, spec, other_weights=None):
    no_placeholders = {config(spec)[key]: -100 for key in ("image_token_id", "video_token_id")}
    sampling = NOISY_SAMPLING | {"temperature": 5, "logit_bias": no_placeholders, "max_tokens": 24}
    traces = []
    for seed, conversation in enumerate(conversations()):
        reply = server.generate(messages=conversation.ours, return_prompt_token_ids=True, seed=seed, **sampling)
        inputs = conversation.inputs(checkpoint(spec))
        assert list(reply.prompt_token_ids) == inputs["input_ids"][0].tolist()
        assert reply.usage.prompt_tokens == len(reply.prompt_token_ids)
        media = Media({name: values for name, values in inputs.items() if "pixel" in name or "grid" in name})
        traces.append(trace_of(list(reply.prompt_token_ids), reply, media))
    assert_close(traces, reference(other_weights or checkpoint(spec)))


def test_two_images_and_a_video(server):
    assert_like_transformers(server, VISION)


def test_two_images_and_a_video_on_three_ranks():
    with serve("--tp", 3, "--max-prefill-tokens", 64) as server:
        assert_like_transformers(server, VISION)


@pytest.mark.full
def test_the_published_layout():
    with serve(folder=checkpoint(QWEN_0_8B)) as server:
        assert_like_transformers(server, QWEN_0_8B)


def test_the_published_template(tmp_path):
    if "MEKONG_PUBLISHED_MODELS" not in os.environ:
        pytest.skip("MEKONG_PUBLISHED_MODELS is not set")
    shutil.copytree(checkpoint(VISION), tmp_path, dirs_exist_ok=True)
    shutil.copy(Path(os.environ["MEKONG_PUBLISHED_MODELS"]) / "Qwen3.5-0.8B" / "chat_template.jinja", tmp_path)
    variables = {"add_vision_id": True}
    with serve(folder=tmp_path) as server:
        for conversation in conversations():
            chat = {"messages": conversation.ours, "template_kwargs": json.dumps(variables)}
            tokens = server.stub.Tokenize(server.pb.TokenizeRequest(chat=chat)).token_ids
            assert list(tokens) == conversation.inputs(tmp_path, **variables)["input_ids"][0].tolist()


def stamps(server, attachment):
    text = server.stub.Detokenize(server.pb.DetokenizeRequest(token_ids=tokens_of(server, message(attachment)))).text
    return [piece.rsplit("<", 1)[1] for piece in text.split(" seconds>")[:-1]]


def test_timestamps(server):
    frames = [picture(64, 64, seed) for seed in range(5)]
    files = [saved(frame) for frame in frames]
    assert stamps(server, frame_list(files)) == ["0.2", "1.2", "2.0"]
    assert stamps(server, frame_list(files, [1, 2, 10, 11, 99.94])) == ["1.5", "10.5", "99.9"]
    assert stamps(server, frame_list(files[:1])) == ["0.0"]
    uneven = film(frames, 10, "-c:v ffv1 -vf setpts=N*N/TB -fps_mode passthrough")
    assert stamps(server, video(uneven)) == ["0.5", "6.5", "16.0"]
