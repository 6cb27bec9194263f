"""`gradwire bench`, and the check of results that it shares with `make bench`."""

import argparse
import json
import subprocess
import sys

import numpy as np
import pytest

import gradwire as gw
from gradwire import bench

GRADWIRE = [sys.executable, "-m", "gradwire"]


def test_bench_starts_a_job_of_its_own():
    output = subprocess.check_output([*GRADWIRE, "bench", "--quick", "--json", "--sizes", "12", "1MiB"], timeout=120)
    document = json.loads(output)
    assert (document["num_workers"], document["num_servers"]) == (2, 0)
    measured = [(result["operation"], result["bytes"]) for result in document["results"]]
    assert measured == [(name, size) for name in ("allreduce", "pushpull") for size in (12, 1 << 20)]
    for seconds in (result["seconds"] for result in document["results"]):
        assert 0 < seconds["lower_quartile"] <= seconds["median"] <= seconds["upper_quartile"]


def test_bench_joins_the_job_that_started_it():
    command = [*GRADWIRE, "launch", "-n", "3", "-s", "1", "--", *GRADWIRE, "bench", "--quick", "--sizes", "4K"]
    lines = subprocess.check_output(command, text=True, timeout=120).splitlines()
    assert all(line.startswith("[worker 0] ") for line in lines)
    assert "3 workers, 1 dedicated servers" in lines[1]
    assert [line.split()[2:5] for line in lines[-2:]] == [["allreduce", "4", "KiB"], ["pushpull", "4", "KiB"]]


@pytest.mark.parametrize("workers", [2, 3, 64])
@pytest.mark.parametrize("fault", [None, "skipped call", "last element", "shifted", "nan"])
def test_the_check_passes_right_sums_only(workers, fault):
    size = 400_000
    calls = bench.calls_per_batch(size, workers)
    workload = bench.Workload(size, 0, workers)
    buffer, made = workload.buffer, 0

    def add_up():
        nonlocal made
        made += 1
        if made == 1:
            buffer[:] = sum(buffer + rank for rank in range(workers))
        elif not (fault == "skipped call" and made == 2):
            buffer[:] *= workers
        if made == calls and fault in ("last element", "nan"):
            buffer[-1] *= np.nan if fault == "nan" else 1.001
        if made == calls and fault == "shifted":
            buffer[:] = np.roll(buffer, 65536)

    if fault is None:
        assert workload.time(calls, add_up, lambda: None) > 0
        assert np.isfinite(buffer).all()
    else:
        with pytest.raises(gw.Error, match="wrong sum"):
            workload.time(calls, add_up, lambda: None)


def test_sizes():
    assert [bench.parse_size(text) for text in ("8", "8B", "4k", "3 MiB", "2GiB")] == [8, 8, 4096, 3 << 20, 2 << 30]
    for text in ("0", "6", "-4", "1.5MiB", "4MB", ""):
        with pytest.raises(argparse.ArgumentTypeError, match="multiple of 4 bytes"):
            bench.parse_size(text)
