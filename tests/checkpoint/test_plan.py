"""`mekong plan`, from config.json alone."""

import json
import os
import re
from dataclasses import replace
from pathlib import Path

import pytest

from tests.checkpoint.commands import output, refusal
from tests.support.checkpoints import DEMO, QWEN_0_8B, config

DENSE_27B = replace(
    QWEN_0_8B, hidden=5120, layers=64, query_heads=24, kv_heads=4, value_heads=48, ffn=17408, tied=False
)


def plan(folder, *arguments):
    """The table's rows and the verdict."""
    lines = output("plan", "--model", folder, *arguments).splitlines()
    return [line.split() for line in lines if re.match(r" *\d", line)], lines[-1]


def write_config(folder, content):
    (folder / "config.json").write_text(json.dumps(content))
    return folder


def test_the_demo_is_found_from_any_folder(tmp_path):
    assert output("plan", "--model", "demo", cwd=tmp_path) == output("plan", "--model", DEMO)


def test_an_uneven_degree():
    rows, _ = plan("demo", "--tp", 3)
    assert [row[:8] for row in rows] == [
        ["0", "0-1", "0", "0-1", "0", "0-1", "0-127", "0-1407"],
        ["1", "2", "1", "2", "1", "2-3", "-", "1408-2751"],
        ["2", "3", "1", "3", "1", "4-5", "-", "2752-4095"],
    ]


def test_bytes_equal_the_published_size(tmp_path):
    folder, published, vision_tower = write_config(tmp_path, config(QWEN_0_8B)), 1_746_882_752, 2 * 100_592_896
    (whole,), (text,) = plan(folder)[0], plan(folder, "--text-only")[0]
    widened = 2 * 2304 * 768  # the table of positions is held in fp32
    assert float(whole[8]) == pytest.approx((published + widened) / 2**30, abs=0.002)
    assert float(text[8]) == pytest.approx((published - vision_tower) / 2**30, abs=0.002)


def test_fp8_spares_the_modules_that_the_config_lists(tmp_path):
    content = config(replace(DENSE_27B, fp8=True))
    (quantized,), verdict = plan(write_config(tmp_path, content))
    assert int(re.search(r"fits (\d+)", verdict)[1]) >= 64
    content["quantization_config"]["modules_to_not_convert"] = [
        f"model.language_model.layers.{layer}.mlp.{name}" for layer in range(64) for name in ("gate", "down_proj")
    ]
    (spared,), _ = plan(write_config(tmp_path, content))
    more = 64 * 5120 * 17408 * (1 - 4 / 128) / 2**30
    assert float(spared[8]) - float(quantized[8]) == pytest.approx(more, abs=0.002)


def test_a_model_that_does_not_fit(tmp_path):
    folder = write_config(tmp_path, config(DENSE_27B))
    assert "--tp 1 does not fit. The first that does is --tp 3" in plan(folder, "--gpu-gib", 24)[1]
    assert "No higher degree" in plan(folder, "--gpu-gib", 4)[1]
    assert "from 1 to 24" in refusal("plan", "--model", folder, "--tp", 25)


@pytest.mark.skipif("MEKONG_PUBLISHED_MODELS" not in os.environ, reason="MEKONG_PUBLISHED_MODELS is not set")
@pytest.mark.parametrize("tp", [1, 3, 8])
def test_published_configs(tp):
    configs = list(Path(os.environ["MEKONG_PUBLISHED_MODELS"]).glob("*/config.json"))
    assert configs
    for path in configs:
        rows, _ = plan(path.parent, "--tp", tp)
        assert len(rows) == tp and rows[-1][7].endswith(("248319", "151935"))
