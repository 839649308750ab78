"""The launch scripts, through a real sshd and a real Slurm, on hosts made of network namespaces."""

import contextlib
import itertools
import os
import shutil
import signal
import subprocess

import psutil
import pytest

from tests.support.cluster import DEMO, Program, is_alive, wait_for
from tests.support.network import completion, network
from tests.support.server import BIN, ROOT

pytestmark = pytest.mark.full
SERVE_FLAGS = [*DEMO, "--host", "0.0.0.0"]


def is_ready(client, host):
    return client.status(host.address, 8000, "/ready") == 200


@pytest.fixture
def ssh_hosts(tmp_path):
    """A launching host, three hosts that run sshd, and the environment that reaches them."""
    for name in "host_key", "user_key":
        subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / name], check=True)
    (tmp_path / "known_hosts").write_text("* " + (tmp_path / "host_key.pub").read_text())
    (tmp_path / "sshd_config").write_text(
        f"HostKey {tmp_path}/host_key\nAuthorizedKeysFile {tmp_path}/user_key.pub\nStrictModes no\nPidFile none\n"
        "PasswordAuthentication no\n"
    )
    ssh = f"ssh -F none -i {tmp_path}/user_key -o UserKnownHostsFile={tmp_path}/known_hosts"
    with network(4, tmp_path) as (launcher, *hosts), contextlib.ExitStack() as stack:
        for host in hosts:
            sshd = stack.enter_context(
                Program(*host.command(shutil.which("sshd"), "-De", "-f", tmp_path / "sshd_config"))
            )
            wait_for(lambda: "listening" in sshd.log(), timeout=10)  # noqa: B023
        yield launcher, hosts, {"MEKONG_SSH": ssh, "MEKONG_BIN": str(BIN)}


def test_three_hosts_over_ssh_survive_a_partition(ssh_hosts, tmp_path):
    launcher, hosts, env = ssh_hosts
    first, second, third = hosts
    lines = f"root@{first.name}  # the coordinator\r\n\r\n{second.name} slots=1\r\n{third.address} 1"
    (tmp_path / "hosts").write_text(lines, encoding="utf-8-sig")
    env |= {"NCCL_DEBUG": "it's $quoted; well", "MEKONG_API_KEY": "the-key"}
    env["UCX_TLS"] = "tcp"  # these hosts could share memory, which no partition would cut
    key = {"Authorization": "Bearer the-key"}
    with Program(*launcher.command(ROOT / "deploy/ssh.sh", tmp_path / "hosts", *SERVE_FLAGS), env=env) as script:
        wait_for(lambda: is_ready(launcher, first))
        processes = [process for host in hosts for process in host.mekong_processes()]
        assert [process.environ()["NCCL_DEBUG"] for process in processes] == [env["NCCL_DEBUG"]] * 6
        token = second.mekong_processes()[0].environ()["MEKONG_CLUSTER_TOKEN"]
        arguments = " ".join(" ".join(process.info["cmdline"] or []) for process in psutil.process_iter(["cmdline"]))
        assert "mekong-worker" in arguments and token not in arguments and "the-key" not in arguments

        expected = list(completion(launcher, first.address, key, max_tokens=300))
        stream = completion(launcher, first.address, key, max_tokens=300)
        received = list(itertools.islice(stream, 5))
        third.cut_off()
        wait_for(lambda: not is_ready(launcher, first), timeout=10)
        wait_for(lambda: "does not answer" in script.log() or "waiting for rank 2" in script.log())
        third.reconnect()
        assert received + list(stream) == expected
        assert [process for host in hosts for process in host.mekong_processes()] == processes
        assert "rank 2 of 3: keeping the weights" in script.log()

        script.process.send_signal(signal.SIGINT)
        assert script.process.wait(30) == 0
        wait_for(lambda: not any(host.mekong_processes() for host in hosts), timeout=2)


def test_the_ssh_script_dials_a_lost_host_again_and_leaves_nothing_behind(ssh_hosts, tmp_path):
    launcher, hosts, env = ssh_hosts
    (tmp_path / "hosts").write_text(f"{hosts[0].address}\n{hosts[1].address} 2\n")
    command = launcher.command(ROOT / "deploy/ssh.sh", tmp_path / "hosts")
    with Program(*command, "--model", "/no/such/folder", env=env) as script:
        assert script.process.wait(30) == 1 and "/no/such/folder" in script.log()
        wait_for(lambda: not any(host.mekong_processes() for host in hosts), timeout=2)
    with Program(*command, *SERVE_FLAGS, env=env) as script:
        wait_for(lambda: is_ready(launcher, hosts[0]))
        before = hosts[1].mekong_processes()
        for session in hosts[1].processes():
            if session.name() == "sshd-session":
                session.kill()
        wait_for(lambda: not any(map(is_alive, before)))
        wait_for(lambda: "formed again" in script.log())
        script.process.kill()
        wait_for(lambda: not any(host.mekong_processes() for host in hosts), timeout=10)


@pytest.mark.skipif(not shutil.which("slurmd"), reason="needs Debian's slurmctld, slurmd and slurm-client")
def test_a_slurm_job_serves_and_drains(tmp_path):
    with network(1, tmp_path) as (host,):
        (tmp_path / "slurm.conf").write_text(f"""
            ClusterName=test
            SlurmctldHost={host.name}({host.address})
            AuthType=auth/none
            CredType=cred/none
            SlurmUser=root
            ProctrackType=proctrack/linuxproc
            StateSaveLocation={tmp_path}
            SlurmdSpoolDir={tmp_path}
            SlurmctldPidFile={tmp_path}/slurmctld.pid
            SlurmdPidFile={tmp_path}/slurmd.pid
            SlurmdParameters=config_overrides
            NodeName={host.name} NodeAddr={host.address} CPUs={os.cpu_count()}
            PartitionName=all Nodes=ALL Default=YES
        """)
        (tmp_path / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # unused, and then asks nothing of the host
        env = {"SLURM_CONF": str(tmp_path / "slurm.conf"), "MEKONG_BIN": str(BIN), "MEKONG_WORKERS_PER_NODE": "2"}
        env["NCCL_DEBUG"] = "INFO"

        def slurm(*command):
            words = [str(word) for word in host.command(*command)]
            return subprocess.run(words, env=os.environ | env, cwd=tmp_path, check=True, capture_output=True, text=True)

        with Program(*host.command("slurmctld", "-D"), env=env), Program(*host.command("slurmd", "-D"), env=env):
            job = slurm("sbatch", "--parsable", ROOT / "deploy/slurm.sh", *SERVE_FLAGS).stdout.strip()
            wait_for(lambda: is_ready(host, host))
            assert [process.environ()["NCCL_DEBUG"] for process in host.mekong_processes()] == ["INFO"] * 4
            stream = completion(host, host.address, max_tokens=1000)
            next(stream)
            slurm("scancel", "--batch", "--signal", "TERM", job)
            assert len(list(stream)) == 999
            wait_for(lambda: "JobState=COMPLETED" in slurm("scontrol", "show", "job", job).stdout)
            assert not host.mekong_processes()
