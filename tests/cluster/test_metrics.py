"""The metrics, and the dashboard that shows them."""

import json
import re
import subprocess
import urllib.request

import pytest

from tests.support.cluster import DEMO, long_reply, metrics, wait_for
from tests.support.server import ROOT, Server


@pytest.fixture(scope="module")
def server():
    with Server(*DEMO, "--tp", 2, "--served-model-name", 'a "model"\nname') as server:
        for _ in range(2):
            server.generate(**long_reply(1, prompt_length=200, max_tokens=10))
        yield server


def test_metrics_count_what_happened(server):
    wait_for(lambda: (now := metrics(server))['mekong_rank_steps_total{rank="1"}'] == now["mekong_steps_total"])
    values = metrics(server)
    expected = {
        "vllm:num_requests_waiting": 0,
        "vllm:num_requests_running": 0,
        "vllm:kv_cache_usage_perc": 0,
        "mekong_ready": 1,
        "mekong_prompt_tokens_total": 400,
        "mekong_cached_prompt_tokens_total": 192,
        "mekong_generated_tokens_total": 20,
        'mekong_requests_total{code="OK"}': 2,
        "mekong_time_to_first_token_seconds_count": 2,
    }
    assert {name: values[name] for name in expected} == expected
    assert values['mekong_rank_step_seconds_total{part="decode",rank="1"}'] > 0


def test_prometheus_reads_them(server):
    text = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{server.url}/metrics").read()
    result = subprocess.run(["promtool", "check", "metrics"], input=text, capture_output=True)
    # The names that gateways expect have a colon, which the linter would keep for recording rules.
    remarks = result.stderr.decode().splitlines()
    assert len(remarks) == 3 and all(
        re.match(r"vllm:\w+ metric names should not contain ':'", line) for line in remarks
    )


def test_the_dashboard_has_valid_queries_on_metrics_that_exist(server, tmp_path):
    dashboard = json.loads((ROOT / "deploy/kubernetes/monitoring/dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    names = {name for query in queries for name in re.findall(r"([\w:]+)\{", query)}
    assert names and names <= {series.split("{")[0] for series in metrics(server)}

    rules = [{"record": f"q{i}", "expr": query.replace("$__rate_interval", "1m")} for i, query in enumerate(queries)]
    (tmp_path / "rules.yml").write_text(json.dumps({"groups": [{"name": "dashboard", "rules": rules}]}))
    subprocess.run(["promtool", "check", "rules", tmp_path / "rules.yml"], check=True)
