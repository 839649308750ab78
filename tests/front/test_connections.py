"""Bad bodies; clients that are slow, many or gone; keys, TLS and ports. http_server_test.cc has the timeouts."""

import contextlib
import json
import random
import resource
import signal
import ssl
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx
import psutil
import pytest

from tests.front.demo import SUM, connect, open_requests, post, read_all
from tests.support.cluster import STORY, certificate, metrics, wait_for
from tests.support.server import MEKONG, SANITIZED, Client, Server, user

# Half a million tokens, each with 20 alternatives.
FLOOD = {"n": 128, "max_tokens": 4000, "ignore_eos": True, "logprobs": 20}
BAD_BODIES = {
    "empty": b"",
    "cut": b'{"prompt": "Once',
    "array": b"[1]",
    "nan": b'{"prompt": "a", "temperature": NaN}',
    "overflow": b'{"prompt": "a", "temperature": 1e999}',
    "latin-1": b'{"prompt": "caf\xe9"}',
    "surrogate": b'{"prompt": "\\ud800"}',
    "deep": b'{"prompt":' + b"[" * 10**6,
    "many values": b'{"prompt":[' + b"[]," * 3 * 10**6 + b"[]]}",
    "many keys": b"{" + b",".join(b'"%d":0' % i for i in range(300000)) + b"}",
}


def assert_serves(server):
    assert server.generate(SUM, temperature=0).text == "47 + 38 = 85."


@pytest.mark.parametrize("name", BAD_BODIES)
def test_a_bad_body_gets_400(http, name):
    response = http.post("/v1/completions", content=BAD_BODIES[name])
    assert (response.status_code, response.json()["error"]["param"]) == (400, "body")


def test_a_huge_body_gets_413(server, http):
    megabytes = [b" " * 2**20] * 129
    assert http.post("/v1/completions", content=b"".join(megabytes)).status_code == 413
    assert http.post("/v1/completions", content=iter(megabytes)).status_code == 413
    with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
        server.generate(text=" " * 129 * 2**20)
    with pytest.raises(grpc.RpcError, match="over 32 MiB besides images"):
        server.generate(text=" " * 33 * 2**20)
    assert_serves(server)


def test_a_body_as_windows_saves_it(http):
    body = json.dumps({"messages": [user(SUM)], "temperature": 0}, indent=2).replace("\n", "\r\n")
    response = http.post("/v1/chat/completions", content=body.encode("utf-8-sig"))
    assert response.json()["choices"][0]["message"]["content"] == "47 + 38 = 85."


def test_a_huge_prompt_holds_up_nobody(server, http):
    text = " ".join(map(str, range(10**6)))
    with ThreadPoolExecutor() as pool:
        huge = [pool.submit(server.generate, text=text) for _ in range(4)]
        rounds = 0
        while not any(future.done() for future in huge):
            assert server.healthy()
            assert http.get("/health").status_code == 200
            assert_serves(server)
            rounds += 1
    assert rounds >= 3
    assert all("maximum context length" in future.exception().details() for future in huge)


def stalled_grpc(server):
    client = Client(server.grpc_address, options=[("grpc.http2.bdp_probe", 0)])
    call = client.stream(text="Once", **FLOOD)
    next(call)
    return call.cancel


def stalled_http(server):
    connection = connect(server, receive_buffer=4096)
    connection.sendall(post("/v1/completions", {"prompt": "Once", "stream": True, **FLOOD}))
    connection.recv(1)
    return connection.close


@pytest.mark.parametrize("stall", [stalled_grpc, stalled_http])
def test_a_client_that_stops_reading_pauses_only_itself(server, stall):
    def generated():
        return metrics(server)["mekong_generated_tokens_total"]

    def paused():
        count = generated()
        time.sleep(0.5)
        return generated() == count

    tokens, memory = generated(), psutil.Process(server.process.pid).memory_info
    resident = memory().rss
    leave = stall(server)
    wait_for(paused)
    assert open_requests(server) == 1
    assert generated() - tokens < 30000
    assert SANITIZED or memory().rss - resident < 50 * 2**20
    assert_serves(server)
    leave()
    wait_for(lambda: open_requests(server) == 0, timeout=5)


def test_a_paused_stream_goes_on_unchanged(server):
    options = {"text": "Once", "n": 8, "seed": 1, "max_tokens": 400, "ignore_eos": True, "logprobs": 20}
    slow = Client(server.grpc_address, options=[("grpc.http2.bdp_probe", 0)])
    call = slow.stream(**options)
    expected = server.join(server.stream(**options))
    assert [reply.logprobs for reply in slow.join(call)] == [reply.logprobs for reply in expected]


def test_a_client_that_leaves_before_any_answer_cancels_its_request(server):
    with connect(server) as connection:
        connection.sendall(post("/v1/completions", {"prompt": "Once", **FLOOD}))
        wait_for(lambda: open_requests(server) == 1)
    wait_for(lambda: open_requests(server) == 0, timeout=5)


def come_and_go(server, seed):
    """Sends a request, and leaves at a random point."""
    choose = random.Random(seed)
    options = {"n": choose.choice([1, 3]), "max_tokens": choose.choice([1, 500]), "stop": ["the"], "seed": seed}
    text = "Once upon a time " * choose.choice([1, 1, 1, 5000])
    with contextlib.suppress(grpc.RpcError, ConnectionError):
        if seed % 2:
            list(server.stream(text=text, timeout=choose.random() / 50, **options))
            return
        request = post("/v1/completions", {"prompt": [text] * 2, "stream": seed % 4 == 0, **options})
        with connect(server) as connection:
            connection.sendall(request[: choose.randrange(4 * len(request))])
            time.sleep(choose.random() / 50)


def test_clients_that_vanish_leave_nothing_behind_and_do_not_upset_a_shutdown():
    # With this variable glibc overwrites freed memory, so that a stale pointer shows.
    with Server("--model", "demo", "--threads", 1, env={"MALLOC_PERTURB_": "165"}) as server:
        assert_serves(server)
        descriptors = psutil.Process(server.process.pid).num_fds
        before = descriptors()
        with ThreadPoolExecutor(16) as pool:
            list(pool.map(come_and_go, [server] * 600, range(600)))
            wait_for(lambda: open_requests(server) == 0 and descriptors() <= before)
            assert_serves(server)
            for index, _ in enumerate(pool.map(come_and_go, [server] * 200, range(200))):
                if index == 50:
                    server.process.send_signal(signal.SIGTERM)
        assert server.process.wait(30) == 0


def test_a_thousand_connections_at_once(server):
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    connections = [connect(server) for _ in range(1000)]
    for connection in connections:
        connection.sendall(post("/v1/completions", {"prompt": "Once", "max_tokens": 2, "stream": True}))
    assert psutil.Process(server.process.pid).num_threads() < 100
    assert all(b'"finish_reason":"' in read_all(connection) for connection in connections)


def test_a_full_queue_is_resource_exhausted():
    with Server("--model", "demo", "--threads", 1, "--max-queue", 1) as server:
        leave = stalled_grpc(server)
        with pytest.raises(grpc.RpcError, match="RESOURCE_EXHAUSTED"):
            server.generate(SUM)
        assert read_response(server, post("/v1/completions", {"prompt": "a", "stream": True})).startswith(b"429")
        leave()
        wait_for(lambda: open_requests(server) == 0)
        assert_serves(server)


def read_response(server, request):
    connection = connect(server)
    connection.sendall(request)
    return read_all(connection).removeprefix(b"HTTP/1.1 ")


def test_web_pages_cannot_use_a_server_without_a_key(http):
    def status(**headers):
        return http.post("/tokenize", json={"prompt": "a"}, headers=headers).status_code

    assert [status(origin="https://page.example"), status(origin="null"), status(host="page.example:80")] == [403] * 3
    assert [status(host="localhost:80"), status(host="[::1]"), status(origin="app://editor")] == [200] * 3
    assert http.get("/v1/models", headers={"host": "127.0.0.1.page.example"}).status_code == 403


@pytest.mark.parametrize("protocol", ["grpc", "http"])
def test_a_port_in_use_is_one_line(server, protocol):
    ports = {"--grpc-port": "0", "--http-port": "0"}
    ports[f"--{protocol}-port"] = port = getattr(server, f"{protocol}_address").split(":")[1]
    command = [MEKONG, "serve", "--model", "demo", *(word for pair in ports.items() for word in pair)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert f":{port}: " in line
    assert "in use" in line


def test_before_the_workers_have_loaded_only_liveness_holds():
    arguments = ["--model", "demo", "--local-workers", 0, "--worker-port", 0]
    with Server(*arguments, env={"MEKONG_CLUSTER_TOKEN": "t" * 32}, wait=False) as server:
        assert (server.healthy("live"), server.healthy()) == (True, False)
        paths = ["/live", "/metrics", "/health", "/ready", "/v1/models"]
        assert [httpx.get(server.url + path, trust_env=False).status_code for path in paths] == [200] * 2 + [503] * 3
        with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
            server.generate(SUM)


def test_a_stream_that_outlasts_the_drain_ends_with_an_error_event():
    with Server("--model", "demo", "--threads", 1, "--drain-timeout", 0) as server:
        body = {"messages": [user(STORY)], "n": 32, "ignore_eos": True, "stream": True}
        with httpx.stream("POST", f"{server.url}/v1/chat/completions", json=body, trust_env=False) as response:
            server.process.send_signal(signal.SIGTERM)
            *_, error, done = filter(None, response.iter_lines())
        assert (json.loads(error.removeprefix("data: "))["error"]["type"], done) == ("server_error", "data: [DONE]")
        assert server.process.wait(30) == 0


def test_tls_and_an_api_key(tmp_path):
    (pem, key), secret = certificate(tmp_path, "server"), "correct-horse-battery"
    arguments = ["--model", "demo", "--threads", 1, "--tls-cert", pem, "--tls-key", key]
    with Server(*arguments, env={"MEKONG_API_KEY": secret}, root_certificate=pem) as server:
        assert_serves(server)
        assert not Client(server.grpc_address).healthy()
        http = httpx.Client(base_url=server.url, verify=ssl.create_default_context(cafile=pem), trust_env=False)
        body = {"messages": [user(STORY)], "stream": True, "max_tokens": 50}
        for wrong in None, "guess", secret[:-1]:
            stranger = Client(server.grpc_address, wrong, pem)
            assert stranger.healthy()
            for call in stranger.info, lambda: stranger.generate(SUM), lambda: stranger.tokenize(SUM):  # noqa: B023
                with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
                    call()
            headers = {"authorization": f"Bearer {wrong}"} if wrong else {}
            assert http.post("/v1/chat/completions", json=body, headers=headers).status_code == 401
        assert [http.get(path).status_code for path in ("/health", "/metrics", "/v1/models")] == [200, 200, 401]
        response = http.post("/v1/chat/completions", json=body, headers={"authorization": f"Bearer {secret}"})
        assert response.text.endswith("data: [DONE]\n\n")

        (tmp_path / "secret").write_text(f"{secret}\r\n", encoding="utf-8-sig")
        command = [MEKONG, "generate", "--server", server.grpc_address, "--tls-ca", pem, SUM]
        assert "API key" in subprocess.run(command, capture_output=True, text=True).stderr
        command += ["--temperature", "0", "--api-key-file", tmp_path / "secret"]
        assert subprocess.check_output(command, text=True) == "47 + 38 = 85.\n"
        assert secret not in server.log()
