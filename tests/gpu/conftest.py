"""Tests of CUDA tensors. They run on a real GPU, and tests/frameworks/test_cuda.py runs them on the stand-in."""

import pytest
import torch
from devices import ON_STAND_IN, RAMP, open_device


@pytest.fixture
def cuda():
    if not ON_STAND_IN and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    gpu = open_device()
    yield gpu
    torch.cuda.synchronize()
    gpu.check()


@pytest.fixture
def kv(local):
    local.init(["a", "b"], [RAMP, -RAMP])
    return local
