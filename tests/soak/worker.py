"""A worker of the soak. It checks what it can alone, and prints a digest of each step for comparing with the others."""

import os
import sys
import time
import zlib
from pathlib import Path

import numpy as np

import gradwire as gw

# Several chunks, so that a key lies on both servers and a worker can die halfway through it.
SIZE = 70_000
ROWS, WIDTH = 64, 8
PAUSE_SECONDS = 0.04
DROPPED_STATUS = 3


def open_store():
    kv = gw.create("dist_sync", elastic=True)
    kv.init(["count", "noise", "packed"], [np.zeros(SIZE), np.zeros(SIZE, np.float32), np.zeros(SIZE, np.float32)])
    kv.init_table("table", WIDTH)
    kv.set_optimizer(gw.optim.SGD(lr=1, average=True), keys=["count"])
    kv.set_optimizer(gw.optim.Adam(lr=0.01, average=True), keys=["noise", "table"])
    kv.set_gradient_compression({"type": "2bit", "threshold": 0.5}, keys=["packed"])
    kv.join()
    return kv


def take_step(kv, step, random):
    """Returns the digest of the results that depend on who took part."""
    # Each step takes away a mean of minus ones. A wrong divisor, or a push lost or doubled, would show for ever.
    count = kv.pushpull("count", np.full(SIZE, -1.0))
    assert (count == step + 1).all(), f"step {step} counted {np.unique(count)}"
    mean = kv.allreduce(np.ones(SIZE, np.float32), "mean")
    assert (mean == 1).all(), f"in step {step} a mean of ones is {np.unique(mean)}"
    results = [kv.pushpull(key, random.random(SIZE, np.float32)) for key in ("noise", "packed")]
    results.append(kv.allreduce(random.random(100)))
    kv.row_sparse_push("table", random.integers(ROWS, size=4), random.random((4, WIDTH), np.float32))
    results.append(kv.row_sparse_pull("table", np.arange(ROWS)))
    if step % 5 == 0:
        kv.barrier()
    if step % 100 == 0:
        kv.save("checkpoint")
    return zlib.crc32(b"".join(result.tobytes() for result in results))


def train():
    kv = open_store()
    random = np.random.default_rng(os.getpid())
    while True:
        step = kv.membership()["step"]
        print(step, take_step(kv, step, random), flush=True)
        if kv.allreduce(np.array([int(Path("stop").exists())]), "max")[0]:
            return kv.close()
        kv.send_barrier()
        time.sleep(PAUSE_SECONDS)


if __name__ == "__main__":
    try:
        train()
    except gw.PeerLostError as error:
        print(error, file=sys.stderr)
        sys.exit(DROPPED_STATUS)
