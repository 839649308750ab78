"""guidellm and lm-eval, unmodified, on SmolLM2. They are large, so they get an environment of their own:

./run exec python -m venv --system-site-packages build/clients
build/clients/bin/pip install guidellm 'lm-eval[api]' accelerate
./run exec pytest -m manual tests/front/test_clients.py
"""

import json
import math
import os
import subprocess
import tempfile
from pathlib import Path

import pytest

from tests.support.server import ROOT, Server

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CLIENTS = ROOT / "build/clients/bin"
pytestmark = [pytest.mark.manual, pytest.mark.skipif(not CLIENTS.exists(), reason="no build/clients; see the file")]

CAPITALS = {
    "France": "Paris",
    "Japan": "Tokyo",
    "Peru": "Lima",
    "Laos": "Vientiane",
    "Australia": "Canberra",
    "Türkiye": "Ankara",
    "Burkina Faso": "Ouagadougou",
    "Palau": "Ngerulmud",
    "Belize": "Belmopan",
    "Kiribati": "Tarawa",
    "Iceland": "Reykjavík",
    "Kenya": "Nairobi",
}


@pytest.fixture(scope="module")
def smol():
    with Server("--model", MODEL, "--threads", 1) as server:
        yield server


def run(program, *arguments, cwd):
    env = {**os.environ, "OMP_NUM_THREADS": "1", "HF_DATASETS_CACHE": str(cwd / "datasets")}
    subprocess.run([CLIENTS / program, *map(str, arguments)], cwd=cwd, env=env, check=True)


def test_guidellm(smol, tmp_path):
    run(
        "guidellm",
        "run",
        *("--backend", f"kind=openai_http,target={smol.url}"),
        *("--profile", "kind=concurrent,streams=4"),
        *("--constraint", "kind=max_requests,count=12"),
        *("--data", "kind=synthetic_text,prompt_tokens=64,output_tokens=16"),
        *("--output", "kind=json,path=report.json"),
        "--disable-console-interactive",
        cwd=tmp_path,
    )
    (benchmark,) = json.loads((tmp_path / "report.json").read_text())["benchmarks"]
    measured = benchmark["metrics"]
    assert (measured["request_totals"]["successful"], measured["request_totals"]["errored"]) == (12, 0)
    assert measured["output_token_count"]["successful"]["mean"] == 16
    assert measured["time_to_first_token_ms"]["successful"]["mean"] > 0


def write_tasks(folder):
    cities = list(CAPITALS.values())
    rows = [
        {"country": country, "city": city, "choices": (cities * 2)[index : index + 4]}
        for index, (country, city) in enumerate(CAPITALS.items())
    ]
    (folder / "capitals.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(folder / "capitals.jsonl")}},
        "test_split": "test",
        "doc_to_text": "The capital of {{country}} is",
    }
    tasks = {
        "choose": {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": 0},
        "write": {
            "output_type": "generate_until",
            "doc_to_target": " {{city}}",
            "generation_kwargs": {"until": [".", ","], "max_gen_toks": 4, "do_sample": False},
        },
    }
    for name, task in tasks.items():
        (folder / f"{name}.yaml").write_text(json.dumps({"task": name, **common, **task}))


def evaluate(folder, kind, arguments):
    """Returns the scores, the log-likelihood of each choice, and the written answers."""
    output = Path(tempfile.mkdtemp(dir=folder))
    options = ["--include_path", folder, "--tasks", "choose,write", "--batch_size", 4, "--device", "cpu"]
    run("lm_eval", "--model", kind, "--model_args", arguments, *options, "--log_samples", "-o", output, cwd=folder)

    def responses(task):
        lines = next(output.rglob(f"samples_{task}_*")).read_text().splitlines()
        return [response for line in lines for response in json.loads(line)["filtered_resps"]]

    scores = json.loads(next(output.rglob("results_*")).read_text())["results"]
    return scores, [float(value) for value, _ in responses("choose")], responses("write")


def test_lm_eval_scores_match_transformers(smol, tmp_path):
    write_tasks(tmp_path)
    scores, likelihoods, answers = evaluate(
        tmp_path, "local-completions", f"model={MODEL},base_url={smol.url}/v1/completions"
    )
    true_scores, true_likelihoods, true_answers = evaluate(tmp_path, "hf", f"pretrained={MODEL},dtype=float32")
    _, bf16_likelihoods, _ = evaluate(tmp_path, "hf", f"pretrained={MODEL},dtype=bfloat16")
    error, bf16_error = (math.dist(values, true_likelihoods) for values in (likelihoods, bf16_likelihoods))
    print(f"distance from the fp32 log-likelihoods: {error:.3f}; transformers' own in bf16: {bf16_error:.3f}")
    assert scores == true_scores
    assert answers == true_answers
    assert error <= 2 * bf16_error
