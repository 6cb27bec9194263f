"""What the tests run on every rank: outer_member.py KIND FOLDER. Each worker leaves a report in the folder."""

import json
import os
import random
import socket
import sys
import time
from pathlib import Path

import numpy as np

import gradwire as gw

ELEMENTS = 1 << 18


def outer_rank():
    names = ("GRADWIRE_RANK", "DMLC_WORKER_ID", "RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID")
    return next(int(os.environ[name]) for name in names if name in os.environ)


def store():
    """Sums 2**rank over the workers, through a key and through a collective."""
    with gw.create("dist_sync") as kv:
        kv.init("k", np.zeros(ELEMENTS, np.float32))
        pushed = kv.pushpull("k", np.full(ELEMENTS, 2**kv.rank, np.float32))
        reduced = kv.allreduce(np.full(ELEMENTS, 2**kv.rank, np.float32))
        sums = np.unique([pushed, reduced]).tolist()
        return {"rank": kv.rank, "size": kv.num_workers, "servers": kv.num_servers, "sums": sums}


def restarts():
    """Ten jobs in a row, which the ranks reach in a different order each time."""
    delays, reports = random.Random(outer_rank()), []
    for _ in range(10):
        time.sleep(delays.uniform(0, 0.15))
        reports.append(store())
        gw.shutdown()
    assert all(report == reports[0] for report in reports), reports
    return reports[0]


def backend():
    """The same sum through torch: as DDP's mean gradient, and in a new group of the whole world."""
    import torch
    import torch.distributed as dist

    import gradwire.torch  # noqa: F401

    dist.init_process_group("gradwire")
    rank, size = dist.get_rank(), dist.get_world_size()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1, bias=False))
    model(torch.full((1, 8), 2.0**rank)).sum().backward()
    total = torch.tensor([2.0**rank])
    dist.all_reduce(total, group=dist.new_group())
    report = store()
    assert (report["rank"], report["size"]) == (rank, size)
    sums = {*report["sums"], total.item(), *(model.module.weight.grad * size).round(decimals=3).flatten().tolist()}
    dist.destroy_process_group()
    return report | {"sums": sorted(sums)}


def beside_gloo():
    import torch.distributed as dist

    import gradwire.torch  # noqa: F401

    dist.init_process_group("gloo")
    dist.new_group(backend="gradwire")


def horovod():
    import torch

    import gradwire.torch as hvd

    hvd.init()
    total = hvd.allreduce(torch.tensor([2.0 ** hvd.rank()]), op=hvd.Sum)
    return store() | {"rank": hvd.rank(), "size": hvd.size(), "sums": total.tolist()}


def by_role():
    """A program in ps-lite's style, which plays whichever role it is given."""
    if gw.role() == "worker":
        return store()
    {"server": gw.run_server, "scheduler": gw.run_scheduler}[gw.role()]()
    sys.exit(0)


def alone():
    report = store()
    assert report["size"] == 1, report
    print("trained alone", flush=True)
    sys.exit(0)


def on_cue():
    print("ready", flush=True)
    while not Path("cue").exists():
        time.sleep(0.02)
    return store()


def forever():
    kv, value = gw.create("dist_sync"), np.zeros(4 * ELEMENTS, np.float32)
    kv.init("k", value)
    kv.pushpull("k", value)
    print("pushing", flush=True)
    while True:
        kv.pushpull("k", value)


if __name__ == "__main__":
    outcome = globals()[sys.argv[1]]() | {"host": socket.gethostname()}
    Path(sys.argv[2], f"report{outer_rank()}.json").write_text(json.dumps(outcome))
