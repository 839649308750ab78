"""The metrics, and the dashboard that shows them."""

import json
import socket
from urllib.parse import urlencode

import pytest

from tests.support.cluster import DEMO, Program, get, long_reply, metrics, wait_for
from tests.support.server import ROOT, Server

NAME = 'a "model"\nname'


@pytest.fixture(scope="module")
def server():
    with Server(*DEMO, "--tp", 2, "--served-model-name", NAME) as server:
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


@pytest.mark.full
def test_prometheus_scrapes_them_and_answers_every_query_of_the_dashboard(server, tmp_path):
    scrape = {"job_name": "mekong", "scrape_interval": "200ms", "static_configs": [{"targets": [server.http_address]}]}
    (tmp_path / "prometheus.yml").write_text(json.dumps({"scrape_configs": [scrape]}))
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def answer(query):
        query = query.replace("$__rate_interval", "1m").replace("$model", "(?s).*")
        return json.loads(get(f"http://{address}/api/v1/query?{urlencode({'query': query})}"))["data"]["result"]

    dashboard = json.loads((ROOT / "deploy/kubernetes/monitoring/dashboard.json").read_text())
    with Program("prometheus", f"--web.listen-address={address}", cwd=tmp_path) as prometheus:
        wait_for(lambda: "ready to receive" in prometheus.log())
        (series,) = wait_for(lambda: answer("rate(mekong_steps_total[1m])"))
        assert series["metric"]["model_name"] == NAME
        for panel in dashboard["panels"]:
            assert all(answer(target["expr"]) for target in panel["targets"]), panel["title"]
