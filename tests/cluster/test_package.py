"""The main job runs from an installed tree, from a package and from a fresh clone."""

import shutil
import subprocess
from pathlib import Path

import psutil
import pytest

from tests.support.cluster import DEMO, STORY, local_workers
from tests.support.server import BIN, ROOT, Server


def tells_a_story(program, folder, env=None):
    command = [program, "generate", "--model", "demo", "--tp", "2", "--seed", "1", STORY]
    return "fox" in subprocess.run(command, cwd=folder, env=env, check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.mark.full
def test_the_package_runs_anywhere_and_uses_nothing_of_the_checkout(tmp_path):
    subprocess.run(["cpack", "--config", BIN.parent / "CPackConfig.cmake", "-B", tmp_path], check=True)
    (archive,) = tmp_path.glob("mekong-*.tar.gz")
    shutil.unpack_archive(archive, tmp_path / "moved here", filter="data")
    (program,) = (tmp_path / "moved here").glob("*/bin/mekong")
    assert tells_a_story(program, tmp_path, env={})

    # UCX looks for optional transports where it was first installed, which other hosts lack.
    with Server(*DEMO, "--tp", 2, program=program, env={"UCX_MODULE_DIR": str(tmp_path)}) as server:
        processes = [psutil.Process(server.process.pid), *local_workers(server).values()]
        files = {Path(mapping.path) for process in processes for mapping in process.memory_maps()}
    assert not [file for file in files if file.is_relative_to(ROOT) or file.is_relative_to((ROOT / ".env").resolve())]


def test_an_installed_tree_runs(tmp_path):
    subprocess.run(["cmake", "--install", BIN.parent, "--prefix", tmp_path], check=True, stdout=subprocess.DEVNULL)
    assert tells_a_story(tmp_path / "bin/mekong", tmp_path, env={})
    licenses = tmp_path / "share/doc/mekong/licenses"
    for package in "libgrpc", "libstdcxx", "openssl", "ucx", "cli11", "xgrammar":
        assert list(licenses.glob(f"{package}*/*")), package
    assert not list(licenses.glob("cmake*"))


@pytest.mark.manual
@pytest.mark.timeout(1800)
def test_a_fresh_clone_runs(tmp_path):
    subprocess.run(["git", "clone", "--quiet", ROOT.as_uri(), tmp_path / "mekong"], check=True)
    assert tells_a_story(tmp_path / "mekong/run", tmp_path)
