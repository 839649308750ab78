"""mekong generate, mekong chat and the examples."""

import os
import re
import signal
import socket
import subprocess
import sys

import pytest

from tests.front.demo import SUM, open_requests
from tests.support.cluster import STORY, local_workers, wait_for
from tests.support.server import MEKONG, ROOT


def run(*command, input=b""):
    result = subprocess.run([str(word) for word in command], input=input, capture_output=True, timeout=120)
    return result.returncode, result.stdout.decode(), result.stderr.decode()


def test_generate_starts_its_own_server(server):
    expected = server.generate(STORY, seed=4, max_tokens=30).text
    assert run(MEKONG, "generate", "--model", "demo", "--seed", 4, "--max-tokens", 30, STORY)[:2] == (
        0,
        expected + "\n",
    )


def test_generate_keeps_reasoning_and_stats_off_standard_output(server):
    command = [MEKONG, "generate", "--server", server.grpc_address, "--temperature", 0, "--think", "--stats"]
    status, output, errors = run(*command, "--stop", "85", "--stop", "=", "-", input=f"{SUM}\r\n".encode("utf-8-sig"))
    assert (status, output) == (0, "47 + 38 \n")
    assert re.fullmatch(r"Ones: .*\n\n\[\d+ prompt tokens .*\]\n", errors)


def test_generate_continues_raw_text(server):
    command = [MEKONG, "generate", "--server", server.grpc_address, "--temperature", 0, "--max-tokens", 5]
    expected = server.generate(text="A fox.\n\nOnce upon a\n", temperature=0, max_tokens=5).text
    assert run(*command, "--raw", "-", input=b"A fox.\r\n\r\nOnce upon a\r\n")[1] == expected + "\n"


@pytest.mark.parametrize(
    ("arguments", "input", "cause"),
    [
        ([""], b"", "the prompt is empty"),
        (["-"], "café".encode("utf-16"), "not UTF-8"),
        (["fox " * 5000], b"", "maximum context length"),
        (["--top-p", 7, SUM], b"", "top_p"),
        (["--model", "demo", SUM], b"", "excludes"),
        (["--tp", 2, SUM], b"", "--tp requires --model"),
    ],
    ids=["empty", "utf-16", "long", "top-p", "model", "tp"],
)
def test_an_error_is_one_line(server, arguments, input, cause):
    status, output, errors = run(MEKONG, "generate", "--server", server.grpc_address, *arguments, input=input)
    assert (status != 0, output, errors.count("\n")) == (True, "", 1)
    assert cause in errors


def test_a_missing_server_is_one_line():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        status, _, errors = run(MEKONG, "generate", "--server", address, SUM)
    assert (status, errors.count("\n")) == (1, 1)
    assert f"cannot use the server at {address}" in errors


def test_chat_remembers_until_it_is_cleared(server):
    turns = b"My name is Linh.\r\n\nWhat is my name?\n/clear\nWhat is my name?\n/exit\nHello!\n"
    status, output, _ = run(MEKONG, "chat", "--server", server.grpc_address, "--temperature", 0, input=turns)
    assert (status, ["Linh" in line for line in output.splitlines()]) == (0, [True, True, False])


def test_ctrl_c_drops_a_reply_and_the_chat_goes_on(server):
    keyboard, terminal = os.openpty()
    command = [MEKONG, "chat", "--server", server.grpc_address, "--temperature", "0"]
    worker = local_workers(server)[0]
    with subprocess.Popen(command, stdin=terminal, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as chat:
        worker.suspend()  # so that the reply cannot end first
        try:
            os.write(keyboard, f"{STORY}\n".encode())
            wait_for(lambda: open_requests(server) == 1)
            chat.send_signal(signal.SIGINT)
            assert any(b"interrupted" in line for line in chat.stderr)
        finally:
            worker.resume()
            os.write(keyboard, f"{SUM}\n/exit\n".encode())
        assert (chat.stdout.read(), chat.wait()) == (b"47 + 38 = 85.\n", 0)
    os.close(keyboard)
    os.close(terminal)


def test_python_example(server):
    _, output, errors = run(sys.executable, ROOT / "examples/generate_grpc.py", server.grpc_address)
    assert re.fullmatch(r"47 \+ 38 = 85\.\n\d+ tokens; finish reason: stop\n", output), errors


def test_grpcurl_example(server):
    status, output, errors = run(ROOT / "examples/generate_grpcurl.sh", server.grpc_address)
    assert (status, errors) == (0, "")
    assert '"status": "SERVING"' in output
    assert "".join(re.findall(r'"text": "(.*)"', output)) == "47 + 38 = 85."


def test_openai_example(server):
    status, output, errors = run(sys.executable, ROOT / "examples/openai_sdk.py", f"{server.url}/v1")
    assert status == 0, errors
    for line in "Reasoning: Ones:", "Answer: 47 + 38 = 85.", "Answer: In Hanoi it is sunny, 31 C.", "Parsed: Forecast(":
        assert line in output
