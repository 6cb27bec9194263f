"""Publishing and reading CUDA tensors."""

import pytest
import torch
from devices import RAMP, ZEROS
from harness import job_settings
from torch.testing import assert_close

import gradwire as gw

pytestmark = pytest.mark.gpu


def test_versions_and_rows_go_from_and_to_the_device(cuda, tmp_path):
    def state(grid):
        on_device = cuda.tensor(grid)
        others = {"half": grid.bfloat16(), "complex": grid.to(torch.complex64), "step": grid[1, 1], "none": grid[:0]}
        return {"w": on_device.T, "tied": on_device.T} | {name: cuda.tensor(value) for name, value in others.items()}

    settings, grid = job_settings(tmp_path, 1), RAMP.reshape(60, 100)
    with (
        gw.create("dist_sync", **settings) as kv,
        gw.connect(settings["rendezvous"], token=settings["token"]) as reader,
    ):
        held = state(ZEROS.reshape(60, 100))
        for version in (1, 2):
            assert kv.publish(state(version * grid)) == reader.fetch(held, version - 1) == version
            for name, expected in state(version * grid).items():
                assert_close(held[name].cpu(), expected.cpu(), rtol=0, atol=0)
        with pytest.raises(gw.TimeoutError):
            reader.fetch(held, 2, timeout=0)
        kv.init("grid", grid)
        rows = reader.row_sparse_pull("grid", cuda.tensor(torch.tensor([5, 2])), cuda.tensor(torch.zeros(2, 100)))
        assert_close(rows.cpu(), grid[[5, 2]])
    gw.shutdown()
