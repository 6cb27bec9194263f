"""Jobs that train until they are told to stop, and the independent answers that they must reach."""

import itertools
import json
import os
import sys
import time
import zlib
from pathlib import Path

import numpy as np
from harness import wait_until

import gradwire as gw
from gradwire._binding.survey import survey

# As a script, which is all that the spawner can start.
GRADWIRE = [sys.executable, str(Path(gw.__file__).with_name("__main__.py"))]
SIZE, ROWS, WIDTH, RATE = 70_000, 512, 8, 0.05
SAMPLED = np.r_[0:SIZE:997, -5:0]
OPTIMIZED = {
    "adam": gw.optim.Adam(lr=0.01, average=True),
    "half": gw.optim.SGD(lr=0.01, momentum=0.9),
    "topk": gw.optim.AdamW(lr=0.01),
    "rows": gw.optim.Adagrad(lr=0.1),
    "table": gw.optim.Adam(lr=0.01),
}
CODECS = {"2bit": {"type": "2bit", "threshold": 0.5}, "topk": {"type": "topk", "k": 0.05}}


def report_step(rank, step):
    Path(f"step{rank}.new").write_text(str(step))
    os.replace(f"step{rank}.new", f"step{rank}")


def open_every_kind():
    kv = gw.create("dist_sync", deterministic=True)
    kv.init(["adam", "2bit", "topk"], [np.zeros(SIZE, np.float32)] * 3)
    kv.init(["half", "rows", "stop"], [np.zeros(SIZE, np.float16), np.zeros((ROWS, WIDTH), np.float32), np.zeros(1)])
    kv.init_table("table", WIDTH, "normal", seed=1, admit_after=2, max_age=20)
    for key, optimizer in OPTIMIZED.items():
        kv.set_optimizer(optimizer, keys=[key])
    for key, codec in CODECS.items():
        kv.set_gradient_compression(codec, keys=[key])
    counts = gw.create("dist_async")
    counts.init("counts", np.zeros((kv.num_workers, SIZE), np.float32))
    counts.init_table("hits", 1)
    return kv, counts


def step_in_sync(kv, random):
    """Returns a digest of all that the step read."""
    dense = {key: random.standard_normal(SIZE, np.float32) for key in ("adam", "2bit", "topk", "half")}
    dense["half"] = dense["half"].astype(np.float16)
    handles = [kv.pushpull_async(key, gradient) for key, gradient in dense.items()]
    for key in ("rows", "table"):
        kv.row_sparse_push(key, random.integers(ROWS, size=64), random.standard_normal((64, WIDTH), np.float32))
        handles.append(kv.row_sparse_pull_async(key, np.arange(ROWS)))
    return zlib.crc32(b"".join(handle.wait().tobytes() for handle in handles))


def count_once_more(counts, step):
    """Each worker counts its steps in a row of its own, so a push that was lost or doubled shows at once."""
    ones = np.zeros((counts.num_workers, SIZE), np.float32)
    ones[counts.rank] = 1
    ids = np.arange(64) * counts.num_workers + counts.rank
    counts.row_sparse_push("hits", ids, np.ones((64, 1), np.float32))
    for counted in (counts.pushpull("counts", ones)[counts.rank], counts.row_sparse_pull("hits", ids)):
        assert (counted == step + 1).all(), f"step {step} counted {np.unique(counted)}"


def train_every_kind(steps=None):
    """Takes that many steps, or goes on until "stop". Returns each step's digest, and last that of the state."""
    kv, counts = open_every_kind()
    random, digests = np.random.default_rng(kv.rank), []
    for step in itertools.count():
        digests.append(step_in_sync(kv, random))
        count_once_more(counts, step)
        report_step(kv.rank, step)
        if kv.pushpull("stop", np.array([float(step + 1 == steps or Path("stop").exists())]))[0]:
            break
        kv.send_barrier()
        time.sleep(0 if steps else 0.03)
    counts.barrier()
    assert (counts.pull("counts") == len(digests)).all()
    planes = [plane for key in ("adam", "half", "topk", "rows") for plane in kv.optimizer_state(key)["planes"].values()]
    return [*digests, zlib.crc32(b"".join(plane.tobytes() for plane in planes))]


def gradient(weights, step, rank):
    return weights - np.sin(np.arange(len(weights)) * (rank + 1) + step)


def train_with_whoever_is_there():
    """Returns, for each step, the ranks whose gradients counted and the weights after it. "hang{rank}" hangs it."""
    kv = gw.create("dist_sync", elastic=True)
    # One key has both, so that a dying worker is in the roll exactly if its gradient counted.
    kv.init("w", np.concatenate([np.ones(SIZE), np.zeros(kv.num_workers)]))
    kv.set_optimizer(gw.optim.SGD(lr=RATE, momentum=0.5, average=True))
    history = {}
    for step in itertools.count(kv.join()):
        before = kv.pull("w")
        wait_until(lambda: not Path(f"hang{kv.rank}").exists(), "the end of a hang")
        mark = np.arange(kv.num_workers) == kv.rank
        history[step] = kv.pushpull("w", np.concatenate([gradient(before[:SIZE], step, kv.rank), mark]))[SAMPLED]
        report_step(kv.rank, step)
        if kv.allreduce(np.array([int(Path("stop").exists())]), "max")[0]:
            return history
        kv.send_barrier()
        time.sleep(0.03)


def replay_in_one_process(history, ranks):
    """Checks a whole history against plain NumPy, and returns the teams that it had, in order."""
    weights, velocity, teams = np.concatenate([np.ones(SIZE), np.zeros(ranks)]), np.zeros(SIZE + ranks), []
    assert list(history) == list(range(len(history)))
    for step, sample in history.items():
        shares = ((weights[SIZE:] - sample[-ranks:]) / RATE - 0.5 * velocity[SIZE:]).round(6)
        team = np.flatnonzero(shares).tolist()
        pushes = [np.concatenate([gradient(weights[:SIZE], step, rank), np.arange(ranks) == rank]) for rank in team]
        velocity = 0.5 * velocity + np.mean(pushes, axis=0)
        weights = weights - RATE * velocity
        np.testing.assert_allclose(sample, weights[SAMPLED], atol=1e-9, err_msg=f"step {step} of {team}")
        teams.append(team)
    return [team for team, _ in itertools.groupby(teams)]


class Watcher:
    """Waits for a job to get somewhere, and stops waiting if one of its processes fails unexpectedly."""

    def __init__(self, job, settings):
        self.job, self.expected = job, {}
        self._address = settings["rendezvous"], settings["token"], 2

    def until(self, condition, what):
        def reached():
            for name, process in self.job.processes.items():
                assert process.poll() in (None, self.expected.get(name, 0)), f"{name}: {self.job.log(name)}"
            return condition()

        wait_until(reached, what, 60)

    def step(self, rank):
        path = self.job.folder / f"step{rank}"
        return int(path.read_text()) if path.exists() else -1

    def await_steps(self, *ranks):
        goal = max(map(self.step, ranks)) + 3
        self.until(lambda: all(self.step(rank) >= goal for rank in ranks), f"steps of ranks {ranks}")

    def await_copies(self, holders, copies=2):
        """Waits until that many nodes lead partitions, and all copies are filled. Returns the survey."""
        seen = [None]

        def settled():
            try:
                job = seen[0] = survey(*self._address)
            except (gw.PeerLostError, gw.TimeoutError):
                return False
            stores = [store["partitions"] for store in job["stores"]]
            filled = all(len(each["backups"]) == copies - 1 and not each["learners"] for one in stores for each in one)
            return filled and {len({each["primary"] for each in one}) for one in stores} == {holders}

        try:
            self.until(settled, f"{copies} copies on {holders} nodes")
        except AssertionError as failure:
            raise AssertionError(f"{failure}\n{json.dumps(seen[0] and seen[0]['stores'])}") from None
        return seen[0]

    def finish(self):
        (self.job.folder / "stop").touch()
        return self.job.wait(self.expected)
