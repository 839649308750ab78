"""Which GGUF files of a folder or of a hub repository are used."""

import huggingface_hub
import pytest

from tests.checkpoint.commands import SUM, finish, output, refusal, start
from tests.checkpoint.mock_hub import MODEL
from tests.media.samples import image, message, picture, saved
from tests.support.checkpoints import DEMO, VISION, checkpoint
from tests.support.cluster import worker
from tests.support.gguf_files import gguf, mmproj, quantize, split
from tests.support.server import Server

BRIEFLY = ("--max-tokens", 1, "Hello")


def model():
    return gguf(checkpoint(VISION))


def tower():
    return mmproj(checkpoint(VISION), "F16")


def lay_out(folder, chosen, others):
    """Only the chosen files are whole."""
    for name in *chosen, *others:
        (folder / name).parent.mkdir(exist_ok=True)
        if name in chosen:
            (folder / name).symlink_to(tower() if "mmproj" in name else model())
        else:
            (folder / name).write_text("{}")


@pytest.mark.parametrize(
    ("tag", "chosen", "others"),
    [
        ("", "A-Q4_K_M.gguf", ["config.json", "imatrix.gguf", "mtp-A-Q8_0.gguf", "._A-Q4_K_M.gguf"]),
        (":q4_k_m", "A-Q4_K_M.gguf", ["A-Q4_K_S.gguf", "A-UD-Q4_K_M.gguf", "model.safetensors"]),
        (":Q4_K", "a.q4_k.gguf", ["a.q4_k_m.gguf", "a.iq4_k.gguf"]),
        (":F16", "A-F16.gguf", ["A-BF16.gguf"]),
        (":Q4_K_XL", "A-UD-Q4_K_XL.gguf", ["A-Q4_K_M.gguf"]),
        (":UD-Q4_K_XL", "UD-Q4_K_XL/A-UD-Q4_K_XL.gguf", ["A-Q4_K_XL.gguf"]),
        (":Q6_K", "A-Q6_K/A-Q6_K.gguf", ["dflash-A-Q6_K.gguf", "A-Q8_0.gguf"]),
        (":B-Q8_0.gguf", "B-Q8_0.gguf", ["A-Q8_0.gguf"]),
    ],
)
def test_the_model_of_a_folder(tag, chosen, others, tmp_path):
    lay_out(tmp_path, [chosen], others)
    assert "3 GDN and 1 attention layers" in output("plan", "--model", f"{tmp_path}{tag}")


def test_a_doubt_lists_the_options(tmp_path):
    lay_out(tmp_path, [], ["A-Q8_0.gguf", "B-Q8_0.gguf", "A-F16-00001-of-00002.gguf", "A-F16-00002-of-00002.gguf"])
    assert refusal("plan", "--model", tmp_path).endswith('one of "F16", "A-Q8_0.gguf", "B-Q8_0.gguf"')
    assert refusal("plan", "--model", f"{tmp_path}:Q8_0").endswith('one of "A-Q8_0.gguf", "B-Q8_0.gguf"')
    assert 'no GGUF model "Q6_K", only "F16"' in refusal("plan", "--model", f"{tmp_path}:Q6_K")


@pytest.mark.parametrize(
    ("name", "own", "others"),
    [
        ("A-9B-Q4_0.gguf", "mmproj-BF16.gguf", ["A-9B-Q8_0.gguf", "mmproj-F16.gguf", "mmproj-F32.gguf"]),
        ("Q4_0/A-9B-Q4_0.gguf", "mmproj-model-f16.gguf", ["mmproj-Q8_0.gguf"]),
        ("A-Q6_K/A-Q6_K.gguf", "mmproj-A-bf16.gguf", ["A-Q8_0.gguf"]),
        ("A-Q6_K/A-Q6_K.gguf", "A-Q6_K/mmproj-F16.gguf", ["B-Q8_0.gguf", "mmproj-BF16.gguf"]),
        ("A-9B.Q4_0.gguf", "A-9B.mmproj-Q8_0.gguf", ["B.gguf", "mmproj-B-BF16.gguf", "mmproj-BF16.gguf"]),
        ("A-9B-tuned-Q4_0.gguf", "mmproj-A-9B-F16.gguf", ["mmproj-A-9-BF16.gguf"]),
        ("A-9B-Q4_0.gguf", None, ["A-2B-Q4_0.gguf", "mmproj-F16.gguf"]),
        ("A-9B-Q4_0.gguf", None, ["mmproj-A-2B-F16.gguf"]),
    ],
)
def test_the_tower_beside_a_model(name, own, others, tmp_path):
    lay_out(tmp_path, [name, own] if own else [name], others)
    result = finish(start("plan", "--model", tmp_path / name))
    assert result.returncode == 0, result.stderr
    assert ("a vision tower" in result.stdout) == bool(own)
    assert ("name it with --mmproj" in result.stderr) == (not own)
    assert "a vision tower" not in output("plan", "--model", tmp_path / name, "--text-only")


@pytest.fixture
def repository(hub, tmp_path):
    """As unsloth lays them out. Returns the files of the split model."""
    parts = split(model(), tmp_path / "A-BF16", 40)
    hub.files = {f"BF16/{part.name}": part.read_bytes() for part in parts}
    wanted = set(hub.files)
    hub.files |= {"A-Q4_K_M.gguf": gguf(DEMO, "Q4_K_M").read_bytes(), "mmproj-F16.gguf": tower().read_bytes()}
    hub.files |= {"config.json": b"{}", "mmproj-F32.gguf": b"", "imatrix_unsloth.gguf": b"", "../A-Q8_0.gguf": b""}
    return wanted


def cached_files(cache):
    (repository,) = huggingface_hub.scan_cache_dir(cache).repos
    main = repository.refs["main"]
    return {str(file.file_path.relative_to(main.snapshot_path)) for file in main.files}


def test_the_hub_gives_only_what_is_needed_and_only_once(hub, repository, cache):
    output("generate", "--model", f"{MODEL}:bf16", "--text-only", *BRIEFLY)
    assert cached_files(cache) == repository
    output("generate", "--model", f"{MODEL}:BF16", *BRIEFLY)
    assert cached_files(cache) == {name for name, _ in hub.downloads} == repository | {"mmproj-F16.gguf"}

    hub.downloads.clear()
    output("generate", "--model", f"{MODEL}:BF16", *BRIEFLY)
    huggingface_hub.hf_hub_download(MODEL, min(repository), cache_dir=cache, endpoint=hub.url, token=False)
    assert hub.downloads == []
    offline = {"HF_HUB_OFFLINE": "1"}
    assert "a vision tower" in output("plan", "--model", f"{MODEL}:BF16", env=offline)
    assert "the cache lacks it" in refusal("plan", "--model", f"{MODEL}:Q4_K_M", env=offline)


def test_a_repository_with_one_model_needs_no_tag(hub, repository):
    assert refusal("generate", "--model", MODEL, *SUM).endswith('one of "Q4_K_M", "BF16"')
    hub.files = {"A.gguf": gguf(DEMO).read_bytes()}
    assert "85" in output("generate", "--model", MODEL, *SUM)


def test_headers_serve_for_a_plan_and_for_a_refusal(hub, repository, cache, tmp_path):
    assert output("plan", "--model", f"{MODEL}:BF16") == output("plan", "--model", model(), "--mmproj", tower())
    hub.files["A-Q3_K_M.gguf"] = quantize(gguf(DEMO), tmp_path / "small", "Q3_K_M").read_bytes()
    assert "has type Q3_K" in refusal("generate", "--model", f"{MODEL}:Q3_K_M", "--text-only", *SUM)
    del hub.files[max(repository)]
    assert f'no file "{max(repository)}"' in refusal("generate", "--model", f"{MODEL}:BF16", *SUM)
    assert not list(cache.glob("*/blobs/*"))
    assert sum(file.stat().st_size for file in cache.rglob("*.gguf")) < model().stat().st_size / 2


def test_a_worker_on_another_host_downloads_the_same_files(hub, repository, cache, tmp_path):
    flags = "--local-workers", 0, "--worker-port", 0, "--threads", 1, "--cache-gib", 0.5
    token = {"MEKONG_CLUSTER_TOKEN": "a token of the test"}
    hub.files["other.mmproj.gguf"] = hub.files.pop("mmproj-F16.gguf")
    with Server("--model", f"{MODEL}:BF16", "--mmproj", "other.mmproj.gguf", *flags, env=token, wait=False) as server:
        server._await(lambda: "waiting" in server.log(), 60)
        cache.rename(tmp_path / "out of reach")
        with worker(server.worker_address, env=token | {"HF_HUB_CACHE": str(tmp_path / "own")}):
            server.await_ready()
            reply = server.generate(messages=[message(image(saved(picture(64, 64))))], max_tokens=1)
    assert reply.usage.prompt_tokens > 64
    assert cached_files(tmp_path / "own") == repository | {"other.mmproj.gguf"}
