"""Hosts on a private network, made of network namespaces."""

import contextlib
import http.client
import json
import os
import shutil
import signal
import subprocess

import psutil
import pytest

from tests.support.cluster import is_alive


def ip(*arguments):
    subprocess.run(["ip", *arguments], check=True, capture_output=True)


class Host:
    def __init__(self, network, number, etc):
        self.name, self.address = f"host{number}", f"192.0.2.{number + 1}"
        self.namespace, self._switch, self._etc = f"{network}-{number}", network, etc

    def command(self, *command):
        """Runs `command` on this host, which has its own name, /var, /etc/hosts and /etc/passwd."""
        steps = [f"mount --bind {self._etc}/{name} /etc/{name}" for name in ("hosts", "passwd")]
        steps += ["mount -t tmpfs -o mode=755 none /var", "mkdir /var/empty"]  # where sshd confines itself
        script = " && ".join([*steps, f"hostname {self.name}", 'exec "$@"'])
        return [
            "ip",
            "netns",
            "exec",
            self.namespace,
            "unshare",
            "--uts",
            "--mount",
            "sh",
            "-c",
            script,
            "sh",
            *command,
        ]

    def processes(self):
        pids = subprocess.run(["ip", "netns", "pids", self.namespace], capture_output=True).stdout.split()
        found = []
        for pid in {int(pid) for pid in pids} - {os.getpid()}:
            with contextlib.suppress(psutil.NoSuchProcess):
                found.append(psutil.Process(pid))
        return [process for process in found if is_alive(process)]

    def mekong_processes(self):
        found = []
        for process in self.processes():
            with contextlib.suppress(psutil.NoSuchProcess):
                found += [process] * process.name().startswith("mekong")
        return found

    def cut_off(self):
        """Its packets vanish, with no error on either side."""
        ip("-n", self._switch, "link", "set", self.name, "nomaster")

    def reconnect(self):
        ip("-n", self._switch, "link", "set", self.name, "master", "bridge0")

    def request(self, address, port, path, body=None, headers=None):
        """An HTTP request from this host. Returns the response, unread."""
        connection = http.client.HTTPConnection(address, port, timeout=120)
        with open("/proc/thread-self/ns/net") as home, open(f"/run/netns/{self.namespace}") as here:
            os.setns(here)
            try:
                connection.connect()
            finally:
                os.setns(home)
        headers = {"Content-Type": "application/json", "Connection": "close", **(headers or {})}
        connection.request("POST" if body else "GET", path, body and json.dumps(body), headers)
        return connection.getresponse()

    def status(self, address, port, path):
        """An HTTP status, or None where nothing listens."""
        with contextlib.suppress(OSError), self.request(address, port, path) as response:
            return response.status


@contextlib.contextmanager
def network(count, folder):
    """`count` hosts on one switch, with no route to anywhere else."""
    switch = f"mekong-test-{os.getpid()}"
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", switch], capture_output=True).returncode:
        pytest.skip("making network namespaces takes iproute2 and root")
    etc = folder / "etc"
    hosts = [Host(switch, number, etc) for number in range(count)]
    try:
        etc.mkdir()
        (etc / "hosts").write_text("127.0.0.1 localhost\n" + "".join(f"{h.address} {h.name}\n" for h in hosts))
        (etc / "passwd").write_text(f"root:*:0:0::{folder}:/bin/sh\nsshd:*:999:65534::/:/bin/false\n")
        ip("-n", switch, "link", "add", "bridge0", "up", "type", "bridge")
        for host in hosts:
            ip("netns", "add", host.namespace)
            ip("-n", switch, "link", "add", host.name, "up", "type", "veth", "peer", "eth0", "netns", host.namespace)
            ip("-n", host.namespace, "address", "add", f"{host.address}/24", "dev", "eth0")
            for link in "lo", "eth0":
                ip("-n", host.namespace, "link", "set", link, "up")
            host.reconnect()
        yield hosts
    finally:
        for host in hosts:
            for process in host.processes():
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.send_signal(signal.SIGKILL)
        for namespace in switch, *(host.namespace for host in hosts):
            subprocess.run(["ip", "netns", "delete", namespace], capture_output=True)


def completion(host, address, headers=None, max_tokens=24):
    """Yields each piece of a seeded, streamed completion, with its logprobs."""
    with host.request(address, 8000, "/v1/models", headers=headers) as response:
        model = json.load(response)["data"][0]["id"]
    body = {"model": model, "prompt": "Once upon a time", "seed": 7, "temperature": 1, "logprobs": 0, "stream": True}
    body |= {"max_tokens": max_tokens, "ignore_eos": True}
    with host.request(address, 8000, "/v1/completions", body, headers) as response:
        assert response.status == 200, response.read()
        for line in response:
            if line.startswith(b"data: {"):
                logprobs = json.loads(line[5:])["choices"][0]["logprobs"] or {"tokens": [], "token_logprobs": []}
                yield from zip(logprobs["tokens"], logprobs["token_logprobs"], strict=True)
