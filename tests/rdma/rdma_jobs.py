"""The workers of checks.py. They are apart so that none imports pytest, which is slow under emulation."""

import os
import resource
import signal
import time
from pathlib import Path

import numpy as np

import gradwire as gw

SIZE = 1_000_003
ROOM_FOR_ONE_LINK = 4 << 20


def values(rank):
    return (np.arange(SIZE, dtype=np.int32) % 1021 * (rank + 1)).astype(np.float32)


def links(kv):
    """The transports in use. A peer has a link for each of its loops."""
    return sorted(set(kv.stats()["links"].values()))


def check_sums(kv):
    expected = sum(values(rank) for rank in range(kv.num_workers))
    assert np.array_equal(kv.allreduce(values(kv.rank)), expected)
    kv.init("k", np.zeros(SIZE, np.float32))
    assert np.array_equal(kv.pushpull("k", values(kv.rank)), expected)
    kv.barrier()
    return links(kv)


def failure_of(call, kind):
    try:
        call()
    except kind as failure:
        return str(failure)
    raise AssertionError(f"no {kind.__name__} was raised")


def another_job(name):
    return gw.create("dist_sync", rendezvous=f"file://{Path.cwd()}/{name}")


def refusal_of_rdma():
    """Rank 1 requires RDMA in a further job, whose scheduler rank 0 runs."""
    if os.environ["GRADWIRE_RANK"] == "1":
        os.environ["GRADWIRE_TRANSPORT"] = "rdma"
        refusal = failure_of(lambda: another_job("last"), gw.ConfigError)
    else:
        refusal = None
    os.environ["GRADWIRE_TRANSPORT"] = "tcp"
    another_job("last").barrier()
    return refusal


def sum_idle_and_lose_a_peer():
    kv = gw.create("dist_sync")
    check_sums(kv)
    stats, started = kv.stats(), time.process_time()
    time.sleep(2)
    idle_share = (time.process_time() - started) / 2
    kv.barrier()
    if kv.rank == 2:
        time.sleep(1)
        os.kill(os.getpid(), signal.SIGKILL)
    loss = failure_of(lambda: kv.allreduce(values(kv.rank)), gw.PeerLostError)
    return {"stats": stats, "idle_share": idle_share, "loss": loss}


def use_up_locked_memory():
    if os.environ["GRADWIRE_RANK"] == "1":
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (ROOM_FOR_ONE_LINK, ROOM_FOR_ONE_LINK))
    stores = [another_job("first"), another_job("second")]
    return {"links": [check_sums(kv) for kv in stores], "refusal": refusal_of_rdma()}


def cross_cables():
    """The first job may choose its ports. The second has only the cable that loses full-sized packets."""
    chosen = check_sums(another_job("first"))
    os.environ["GRADWIRE_RDMA_DEVICE"] = "cable2" + "ab"[int(os.environ["GRADWIRE_RANK"])]
    return [chosen, check_sums(another_job("second"))]


def go_without_verbs():
    kv = gw.create("dist_sync")
    return {"links": check_sums(kv), "info": gw.build_info()["rdma"], "refusal": refusal_of_rdma()}


def collate_in_the_child(samples):
    held = [os.path.realpath(descriptor) for descriptor in Path("/proc/self/fd").iterdir()]
    assert not [name for name in held if "infiniband" in name], held
    return sum(samples)


def fork_beside_transfers():
    epochs = 2
    kv = gw.create("dist_sync", timeout=600)
    if kv.rank == 0:
        from torch.utils.data import DataLoader

        loader = DataLoader(range(8), 2, num_workers=2, collate_fn=collate_in_the_child, multiprocessing_context="fork")
    check_sums(kv)
    mine, expected = values(kv.rank), values(0) + values(1)
    for _ in range(epochs):
        handles = [kv.pushpull_async("k", mine.copy()) for _ in range(8)]
        if kv.rank == 0:
            assert not handles[-1].done()
            assert list(loader) == [1, 5, 9, 13]
        assert all(np.array_equal(handle.wait(), expected) for handle in handles)
    return links(kv)
