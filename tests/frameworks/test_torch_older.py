"""The backend's tests again, on the PyTorch of a year ago."""

import os
import subprocess
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TESTS = [
    "tests/python/test_torch_collectives.py",
    "tests/python/test_torch_order.py",
    "tests/frameworks/test_torch_compile.py",
    "tests/frameworks/test_torch_surface.py",
    "tests/python/test_torch.py::test_groups_beside_gloo_and_after_destroy",
    "tests/python/test_torch.py::test_overlap_refusals_timeouts_and_hooks",
    "tests/python/test_torch.py::test_a_killed_peer_is_an_exception_from_backward",
    "tests/python/test_torch.py::test_ctrl_c_ends_a_backward_that_waits",
    "tests/frameworks/test_torch_training.py::test_ddp",
    "tests/frameworks/test_torch_training.py::test_fsdp2_and_distributed_checkpoints",
]


@pytest.mark.skipif(not os.environ.get("OLDER_TORCH"), reason="set OLDER_TORCH to a folder for an older PyTorch")
@pytest.mark.timeout(900)
def test_an_older_torch(tmp_path):
    python = Path(os.environ["OLDER_TORCH"], "bin/python")
    command = [python, "-m", "pytest", "-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path}/run", *TESTS]
    subprocess.run(command, cwd=ROOT, check=True)
