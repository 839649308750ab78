"""Runs `mekong` to its end."""

import os
import subprocess

from tests.support.server import MEKONG

SUM = ("--temperature", 0, "What is 47 + 38?")


def start(*arguments, env=None, **options):
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    command = [MEKONG, *map(str, arguments)]
    return subprocess.Popen(command, env={**os.environ, **(env or {})}, text=True, start_new_session=True, **options)


def finish(process):
    try:
        out, log = process.communicate(timeout=120)
    finally:
        process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, out, log)


def output(*arguments, **options):
    result = finish(start(*arguments, **options))
    assert result.returncode == 0, result.stderr
    return result.stdout


def refusal(*arguments, **options):
    """The one line with which the command fails."""
    result = finish(start(*arguments, **options))
    assert result.returncode == 1, result.stderr
    (line,) = result.stderr.splitlines()
    return line
