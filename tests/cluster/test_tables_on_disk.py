"""A table that is mostly on disk, while its servers die and drain."""

import os
import signal
from pathlib import Path

import numpy as np
from harness import wait_until

import gradwire as gw

ROWS, DIM = 20_000, 64
TABLES = {"in memory": {}, "on disk": {"max_memory": 2 << 20}}


def train_until_told():
    kv, keys = gw.create("dist_sync"), list(TABLES)
    for key, options in TABLES.items():
        kv.init_table(key, DIM, "normal", seed=1, dtype="bfloat16", **options)
    kv.set_optimizer(gw.optim.Adam(lr=0.01))
    random, steps = np.random.default_rng(0), 0
    while not Path("enough").exists():
        ids = random.integers(0, ROWS, 2000)
        plain, tiered = kv.row_sparse_pull(keys, [ids, ids])
        np.testing.assert_array_equal(tiered, plain)
        kv.row_sparse_push(keys, [ids, ids], [plain + 1, plain + 1])
        steps += 1
        if steps > 15:
            Path("training").touch()
    np.testing.assert_array_equal(*kv.row_sparse_pull(keys, [range(ROWS)] * 2))
    return kv.table_info("on disk")


def test_copies_are_filled_moved_and_promoted(new_job, tmp_path):
    storage = tmp_path / "rows"
    env = {"GRADWIRE_REPLICAS": "2", "GRADWIRE_STORAGE": str(storage)}
    job = new_job().start(train_until_told, workers=1, servers=4, env=env)

    def await_a_step():
        marker = job.folder / "training"
        marker.unlink(missing_ok=True)
        wait_until(lambda: marker.exists() or job.processes["worker0"].poll() is not None, "a step")

    for name, number in (("server3", signal.SIGKILL), ("server2", signal.SIGTERM), ("server1", signal.SIGKILL)):
        await_a_step()
        os.kill(job.processes[name].pid, number)
        wait_until(lambda name=name: job.processes[name].poll() is not None, f"{name} to end")
    await_a_step()
    (job.folder / "enough").touch()
    job.wait({"server3": -signal.SIGKILL, "server1": -signal.SIGKILL})
    assert job.result(0)["fetched"] > 1000
    assert not os.listdir(storage)
