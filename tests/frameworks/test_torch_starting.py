"""How init_process_group finds its job, under torchrun's restarts and beside other launchers' variables."""

import contextlib
import os
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from harness import wait_until

import gradwire as gw
import gradwire.torch


def fail_halfway_through_the_first_meeting():
    rank = int(os.environ["RANK"])
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        # Rank 1 gives up before rank 0 begins, so whatever rank 0 writes for it stays in torchrun's store.
        wait_until(lambda: rank == 1 or Path("gave-up").exists(), "rank 1")
        with contextlib.suppress(gw.TimeoutError):
            dist.init_process_group("gradwire", timeout=timedelta(seconds=1))
        Path("gave-up").touch()
        time.sleep(600 * rank)
        sys.exit(1)
    if rank == 1:
        Path("second-attempt").touch()
    else:
        wait_until(Path("second-attempt").exists, "rank 1")
        time.sleep(0.5)
    dist.init_process_group("gradwire", timeout=timedelta(seconds=30))
    total = torch.tensor(rank + 1)
    dist.all_reduce(total)
    dist.destroy_process_group()
    return total.item()


def test_an_attempt_ignores_what_the_last_left_in_the_store(new_job):
    job = new_job()
    meeting = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *meeting, "--nproc-per-node=2", "--max-restarts=1"]
    job.spawn("torchrun", [*torchrun, "--no-python", *job.command(fail_halfway_through_the_first_meeting)])
    job.wait()
    assert [job.result(rank) for rank in range(2)] == [3, 3]


@pytest.mark.parametrize(
    "launched",
    [
        {"OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "2"},
        {"GRADWIRE_RANK": "0", "GRADWIRE_NUM_WORKERS": "2"},
        {"DMLC_WORKER_ID": "0", "DMLC_NUM_WORKER": "2"},
    ],
    ids=["mpirun", "gradwire", "dmlc"],
)
def test_a_preset_world_of_one_is_refused_among_many(monkeypatch, launched):
    preset = {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
    for name, value in (preset | launched).items():
        monkeypatch.setenv(name, value)
    with pytest.raises(gw.ConfigError, match=f'WORLD_SIZE="1".*{list(launched)[1]}="2".*GRADWIRE_NUM_WORKERS=1'):
        dist.init_process_group("gradwire")

    monkeypatch.setenv("GRADWIRE_NUM_WORKERS", "1")
    dist.init_process_group("gradwire")
    try:
        assert dist.get_world_size() == 1
    finally:
        dist.destroy_process_group()
