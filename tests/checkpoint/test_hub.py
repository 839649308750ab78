"""Hub models, from a mock, with huggingface_hub sharing the cache."""

import hashlib
import json
import os
import pty
import time

import huggingface_hub
import pytest

from tests.checkpoint.commands import SUM, finish, output, refusal, start
from tests.checkpoint.mock_hub import MODEL, files_of
from tests.support.checkpoints import DEMO, MOE, checkpoint

WEIGHTS = "model.safetensors"
GENERATE = ("generate", "--model", MODEL, *SUM)


def partial_weights(hub, cache):
    blobs = cache / "models--owner--model" / "blobs"
    blobs.mkdir(parents=True, exist_ok=True)
    return blobs / f"{hashlib.sha256(hub.files[WEIGHTS]).hexdigest()}.incomplete"


def weight_downloads(hub):
    return [first for name, first in hub.downloads if name == WEIGHTS]


def test_downloads_only_what_is_needed_and_only_once(hub, cache):
    for _ in range(2):
        assert "85" in output(*GENERATE)
    assert sorted(name for name, _ in hub.downloads) == sorted(files_of(DEMO))

    (repository,) = huggingface_hub.scan_cache_dir(cache).repos
    assert repository.repo_id == MODEL
    assert files_of(repository.refs["main"].snapshot_path) == files_of(DEMO)
    huggingface_hub.hf_hub_download(MODEL, WEIGHTS, cache_dir=cache, endpoint=hub.url, token=False)
    assert weight_downloads(hub) == [0]


def test_uses_what_huggingface_hub_downloaded(hub, cache):
    for name in files_of(DEMO):
        huggingface_hub.hf_hub_download(MODEL, name, cache_dir=cache, endpoint=hub.url, token=False)
    hub.downloads.clear()
    assert "85" in output(*GENERATE, env={"HF_HOME": str(cache / "elsewhere"), "HF_HUB_CACHE": str(cache)})
    assert hub.downloads == []


def test_shards(hub):
    hub.files = files_of(checkpoint(MOE)) | {"consolidated.safetensors": b"other"}
    output("generate", "--model", MODEL, "--max-tokens", 1, "Hello")
    assert {name for name, _ in hub.downloads} == set(files_of(checkpoint(MOE)))


def test_plan_takes_the_config_alone(hub):
    hub.revisions.add("refs/pr/1")
    assert output("plan", "--model", MODEL, "--revision", "refs/pr/1") == output("plan", "--model", DEMO)
    assert hub.downloads == [("config.json", 0)]


def test_a_new_commit_reuses_unchanged_files(hub):
    output(*GENERATE)
    hub.downloads.clear()
    hub.commit = "b" * 40
    hub.files["generation_config.json"] = b"{}"
    assert "85" in output(*GENERATE)
    assert hub.downloads == [("generation_config.json", 0)]


def test_the_cache_serves_without_the_hub(hub):
    offline = {"HF_HUB_OFFLINE": "1"}
    output("plan", "--model", MODEL)
    assert "HF_HUB_OFFLINE" in refusal(*GENERATE, env=offline)
    output(*GENERATE)
    hub.status = 503
    assert "85" in output(*GENERATE, env=offline)
    assert "85" in output(*GENERATE)


def test_a_broken_connection_resumes(hub):
    hub.storage_limit = 6_000_000
    assert "85" in output(*GENERATE)
    assert weight_downloads(hub) == [0, 6_000_000, 12_000_000]


@pytest.mark.parametrize(("ranges", "first"), [(True, 1234), (False, 0)])
def test_an_earlier_download_resumes(hub, cache, ranges, first):
    partial_weights(hub, cache).write_bytes(hub.files[WEIGHTS][:1234])
    hub.honour_ranges = ranges
    assert "85" in output(*GENERATE)
    assert weight_downloads(hub) == [first]


def test_damaged_bytes_are_discarded(hub, cache):
    partial_weights(hub, cache).write_bytes(b"damage")
    result = finish(start(*GENERATE))
    assert result.returncode == 1 and "checksum" in result.stderr
    assert "85" in output(*GENERATE)


def test_two_processes_download_once(hub):
    def slowly(content):
        time.sleep(0.5)
        return content

    hub.storage_filter = slowly
    for process in [start(*GENERATE) for _ in range(2)]:
        assert "85" in finish(process).stdout
    assert weight_downloads(hub) == [0]


def test_a_log_gets_lines_of_progress(hub):
    lines = finish(start(*GENERATE)).stderr.splitlines()
    assert "Downloading owner/model: 100% of 17 MB" in lines and len(lines) <= 11


def test_a_terminal_gets_a_progress_bar(hub):
    ours, theirs = pty.openpty()
    process = start(*GENERATE, stderr=theirs)
    os.close(theirs)
    shown = b""
    while b"100% of 17 MB" not in shown:
        shown += os.read(ours, 1 << 16)
    assert b"Downloading owner/model [====" in shown
    assert "85" in finish(process).stdout
    os.close(ours)


def test_the_token_stays_with_the_hub(hub, tmp_path):
    hub.token = "hf_made_up"
    assert "set HF_TOKEN" in refusal(*GENERATE)
    line = refusal(*GENERATE, env={"HF_TOKEN": "hf_wrong"})
    assert "lacks access" in line and "hf_wrong" not in line
    assert "one ASCII word" in refusal(*GENERATE, env={"HF_TOKEN": "hf_a\r\nOther: b"})
    output("plan", "--model", MODEL, env={"HF_TOKEN": hub.token})

    (tmp_path / "token").write_text(f"\ufeff{hub.token}\r\n")
    assert "85" in output(*GENERATE)
    assert hub.storage_headers and not any("Authorization" in headers for headers in hub.storage_headers)


@pytest.mark.parametrize(("status", "cause"), [(403, "gated"), (404, "no such model"), (429, "try again")])
def test_refusals(hub, status, cause):
    hub.status = status
    line = refusal(*GENERATE)
    assert MODEL in line and str(status) in line and cause in line


def test_a_hub_that_is_down(hub):
    hub.close()
    assert "connection to the hub failed" in refusal(*GENERATE)


def test_weights_that_cannot_be_served_are_not_downloaded(hub):
    hub.files["config.json"] = b'{"model_type": "gpt2"}'
    assert 'model_type is "gpt2"' in refusal(*GENERATE)
    assert hub.downloads == [("config.json", 0)]


def test_a_model_without_safetensors(hub):
    del hub.files[WEIGHTS]
    assert "no safetensors" in refusal(*GENERATE)


@pytest.mark.parametrize("place", ["commit", "etag", "index", "revision"])
def test_no_name_leads_out_of_the_cache(hub, tmp_path, place):
    escape = "../../../escaped"
    if place == "index":
        hub.files[escape] = hub.files.pop(WEIGHTS)
        hub.files[WEIGHTS + ".index.json"] = json.dumps({"weight_map": {"a": escape}}).encode()
    elif place != "revision":
        setattr(hub, place, escape)
    assert escape in refusal(*GENERATE, *["--revision", escape] * (place == "revision"))
    assert not list(tmp_path.rglob("escaped*"))
