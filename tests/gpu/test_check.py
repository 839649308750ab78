import subprocess
import sys

import pytest

from tests.support.server import ROOT


@pytest.mark.full
def test_the_gpu_check_runs_on_host_fibers():
    command = [sys.executable, "-m", "tests.gpu.check", "--fibers", "twins", "nccl", "tower", "peers"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    for op in "Step", "Linear", "Experts", "Attention", "GatedDelta":
        assert f"\n  {op}" in result.stdout
