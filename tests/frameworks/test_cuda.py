"""Runs tests/gpu on the stand-in for the CUDA runtime, which a process can load only as it starts."""

import os
import subprocess
import sys
from pathlib import Path

import cuda_standin
import pytest

SUITE = Path(__file__).parents[1] / "gpu"


@pytest.mark.timeout(900)
def test_the_gpu_suite_passes_on_the_stand_in():
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", SUITE]
    environment = os.environ | cuda_standin.environment()
    run = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert run.returncode == 0, run.stdout
    assert "skipped" not in run.stdout.splitlines()[-1], run.stdout
