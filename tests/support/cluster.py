"""Workers, load and certificates for tests of a cluster."""

import contextlib
import os
import re
import select
import signal
import socket
import socketserver
import subprocess
import tempfile
import threading
import time
import urllib.request

import psutil

from tests.support.server import BIN

WORKER = BIN / "mekong-worker"
DEMO = ["--model", "demo", "--device", "cpu", "--threads", 1, "--cache-gib", 0.25]
STORY = "Tell me a story about a fox who learns to fly."


def wait_for(condition, timeout=60):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still waiting after {timeout} s"
        time.sleep(0.01)
    return result


class Program:
    """A process whose output can be read while it runs, and that ends with the `with` block."""

    def __init__(self, *command, env=None, **options):
        self._log = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - closed by __exit__
        self.process = subprocess.Popen(
            [str(word) for word in command],
            env={**os.environ, **(env or {})},
            stdin=subprocess.DEVNULL,
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
            **options,
        )

    def log(self):
        return os.pread(self._log.fileno(), 1 << 24, 0).decode(errors="replace")

    def __enter__(self):
        return self

    def __exit__(self, error_type, *_):
        if error_type:
            print(self.log())
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()
        self._log.close()


def worker(address, *arguments, env=None):
    return Program(WORKER, "--coordinator", address, *arguments, env=env)


@contextlib.contextmanager
def relay(coordinator, inspect):
    """Yields an address that leads to `coordinator`. `inspect` first sees the bytes, and may raise an OSError."""

    def forward(worker_side, *_):
        with contextlib.suppress(OSError), socket.create_connection(coordinator.split(":")) as server_side:
            while True:
                for source in select.select([worker_side, server_side], [], [])[0]:
                    if not (data := source.recv(1 << 16)):
                        return
                    inspect(data)
                    (server_side if source is worker_side else worker_side).sendall(data)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), forward) as server:
        server.daemon_threads = True
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_address[1]}"
        server.shutdown()


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


def local_workers(parent):
    """The living workers that a Server or a Program started, by rank."""
    ranks = {}
    for child in psutil.Process(parent.process.pid).children():
        with contextlib.suppress(psutil.Error, ValueError):
            command = child.cmdline()
            ranks[int(command[command.index("--rank") + 1])] = child
    return ranks


def get(url):
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as response:
        return response.read().decode()


def metrics(server):
    """Each series' value, by its name and its labels other than model_name."""
    text = re.sub(r'model_name="(?:[^"\\]|\\.)*",?', "", get(f"{server.url}/metrics"))
    samples = (line.rsplit(" ", 1) for line in text.splitlines() if not line.startswith("#"))
    return {series.replace("{}", "").replace(",}", "}"): float(value) for series, value in samples}


def bits(reply):
    """All of a reply that a fault must not change."""
    logprobs = [(entry.token_id, entry.logprob) for entry in reply.logprobs]
    return list(reply.token_ids), reply.reasoning, reply.text, logprobs


def long_reply(seed, prompt_length=20, max_tokens=600):
    """Arguments of a sampled request that runs to its limit."""
    tokens = [(seed * 31 + position * position) % 1000 + 20 for position in range(prompt_length)]
    return {
        "tokens": tokens,
        "seed": seed,
        "temperature": 1,
        "max_tokens": max_tokens,
        "ignore_eos": True,
        "logprobs": 0,
    }


class Stream:
    """A request that is read in the background."""

    def __init__(self, client, **request):
        self._client, self._messages, self._error = client, [], None
        self._call = client.stream(**request)
        self._thread = threading.Thread(target=self._read, daemon=True)
        self._thread.start()

    def _read(self):
        try:
            for message in self._call:
                self._messages.append(message)
        except Exception as error:
            self._error = error

    def tokens(self):
        return sum(len(message.token_ids) for message in self._messages[:])

    def is_open(self):
        return self._thread.is_alive()

    def reply(self):
        self._thread.join()
        if self._error:
            raise self._error
        return self._client.join(self._messages)[0]


def certificate(folder, name, authority=None):
    """Writes NAME.pem and NAME.key for 127.0.0.1: self-signed, or signed by an earlier one."""
    pem, key = folder / f"{name}.pem", folder / f"{name}.key"
    signer = ["-CA", folder / f"{authority}.pem", "-CAkey", folder / f"{authority}.key"] if authority else []
    subprocess.run(
        ["openssl", "req", "-x509", "-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-nodes", "-days", "2"]
        + ["-subj", f"/CN={name}", "-addext", "subjectAltName=IP:127.0.0.1", "-out", pem, "-keyout", key, *signer],
        check=True,
        capture_output=True,
    )
    return pem, key
