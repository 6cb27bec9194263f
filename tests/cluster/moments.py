"""Jobs of 3 workers that are at every kind of moment at once, each on a store and a thread of its own."""

import itertools
import os
import time
import zlib
from pathlib import Path

import numpy as np
from harness import gather, in_thread
from roster import NOTICE_SECONDS, announce, await_events, await_job, failure_of

import gradwire as gw

SIZE = 1 << 17
PEER_TIMEOUT_SECONDS = 2
SHORT_TIMEOUT = {"GRADWIRE_PEER_TIMEOUT": str(PEER_TIMEOUT_SECONDS)}
SILENCE_SECONDS = PEER_TIMEOUT_SECONDS + NOTICE_SECONDS
VALUES = [1, 2, 8]


def new_store(type="dist_sync", **options):
    kv = gw.create(type, **options)
    kv.init("k", np.zeros(SIZE, np.float32))
    kv.barrier()
    return kv


def own(kv, *shape):
    """A value that tells, from a sum or a mean, which ranks are in it."""
    return np.full(shape or SIZE, VALUES[kv.rank], np.float32)


def on_threads(calls):
    return dict(zip(calls, gather([in_thread(call) for call in calls.values()]), strict=True))


def await_ready(job):
    await_job(job, "ready0", "ready1", "ready2")
    return job


# ---- A job that fails fast ----


def open_and_close(kv, turn):
    with new_store(customer_id=100 + turn) as brief:
        brief.push_async("k", own(kv))


REPEATED = {
    "pushing": lambda kv, turn: kv.pushpull("k", own(kv)),
    "reducing": lambda kv, turn: kv.allreduce(own(kv)),
    "in a barrier": lambda kv, turn: kv.barrier(),
    "saving": lambda kv, turn: kv.save("saved"),
    "closing": open_and_close,
}


def fail_at_every_moment():
    """Returns the error that ended each moment's loop, and its time."""
    stores = {moment: new_store() for moment in REPEATED}
    begun = set()

    def repeat(moment):
        for turn in itertools.count():
            REPEATED[moment](stores[moment], turn)
            begun.add(moment)
            if turn == 0 and len(begun) == len(REPEATED):
                announce(f"ready{stores[moment].rank}")
            time.sleep(0.002)

    return on_threads({moment: lambda moment=moment: failure_of(repeat, moment) for moment in REPEATED})


def assert_told(job, ranks, names, deadline):
    """Every moment of these ranks ended in time, with an error that has one of the names."""
    for rank in ranks:
        for moment, (error, when) in job.result(rank).items():
            assert isinstance(error, gw.PeerLostError), (rank, moment, error)
            assert any(name in str(error) for name in names), (rank, moment, error)
            assert when < deadline, (rank, moment, error, when - deadline)


# ---- An elastic job ----


def averaged(kv):
    kv.set_optimizer(gw.optim.SGD(lr=1, average=True))
    return -kv.pushpull("k", own(kv))


def compressed(kv):
    kv.set_gradient_compression({"type": "2bit", "threshold": 0.5})
    return kv.pushpull("k", own(kv))


def ended_step(kv):
    kv.push("k", own(kv))
    kv.send_barrier()
    return kv.pull("k")


def initialized(kv):
    kv.init("new", own(kv))
    kv.barrier()
    return kv.pull("new")


def rows_of(key):
    def call(kv):
        kv.set_optimizer(gw.optim.SGD(lr=1, average=True), keys=[key])
        kv.row_sparse_push(key, np.arange(8), own(kv, 8, 4))
        return -kv.row_sparse_pull(key, np.arange(8))

    return call


def saved_and_loaded(kv):
    kv.save("new")
    kv.pushpull("k", own(kv))
    kv.load("new")
    return kv.pull("k")


def loaded(kv):
    kv.load("old")
    return kv.pull("k")


def unstale(kv):
    for _ in range(2):
        kv.push("k", own(kv))
    kv.pull("k")
    kv.barrier()
    return kv.pull("k")


# Each call, and what it must give for the survivors' values.
AWAITED = {
    "pushpull": (lambda kv: kv.pushpull("k", own(kv)), sum),
    "average": (averaged, np.mean),
    "allreduce": (lambda kv: kv.allreduce(own(kv), "mean"), np.mean),
    "small allreduce": (lambda kv: kv.allreduce(own(kv, 3), "max"), max),
    "codec": (compressed, lambda values: 0.5 * len(values)),
    "step": (ended_step, sum),
    "barrier": (lambda kv: kv.barrier() or kv.pull("k"), lambda values: 0),
    "init": (initialized, lambda values: values[0]),
    "rows": (rows_of("rows"), np.mean),
    "table": (rows_of("table"), np.mean),
    "save": (saved_and_loaded, lambda values: 0),
    "load": (loaded, lambda values: sum(VALUES)),
    "staleness": (unstale, lambda values: 2 * sum(values)),
}


def prepare_stores():
    stores = {name: new_store(elastic=True) for name in AWAITED if name != "staleness"}
    stores["staleness"] = new_store("dist_async", elastic=True, staleness=0)
    stores["rows"].init("rows", np.zeros((8, 4), np.float32))
    stores["table"].init_table("table", 4)
    kv = stores["load"]
    kv.pushpull("k", own(kv))
    kv.save("old")
    kv.pushpull("k", np.zeros(SIZE, np.float32))
    return stores


def wait_for_the_victim(victim):
    """The others wait in every call. The victim makes none until "wake", and leaves at "leave"."""
    stores = prepare_stores()
    rank = stores["load"].rank
    if rank == victim:
        announce(f"ready{rank}")
        while not Path("wake").exists():
            if Path("leave").exists():
                return [kv.close() for kv in stores.values()]
            time.sleep(0.02)
        failures = {name: failure_of(call, stores[name]) for name, (call, _) in AWAITED.items()}
        announce("refused")
        return failures

    def timed(name):
        return np.unique(AWAITED[name][0](stores[name])).tolist(), time.monotonic()

    calls = in_thread(on_threads, {name: lambda name=name: timed(name) for name in AWAITED})
    time.sleep(0.2)
    announce(f"ready{rank}")
    results = calls.result()
    announce(f"done{rank}")
    if os.environ.get("VICTIM_RETURNS"):
        await_events("refused")
        stores["pushpull"].barrier()
        assert stores["pushpull"].pull("k")[0] == results["pushpull"][0][0], "a dropped worker's push was applied"
    return results, stores["pushpull"].membership()["present"]


def survivors(victim):
    return [rank for rank in range(3) if rank != victim]


def assert_went_on(job, victim, gone, deadline):
    values = [VALUES[rank] for rank in survivors(victim)]
    for rank in survivors(victim):
        results, present = job.result(rank)
        assert set(present) <= set(survivors(victim))
        for name, (distinct, when) in results.items():
            assert distinct == [AWAITED[name][1](values)], (rank, name)
            assert gone < when < deadline, (rank, name, when - gone)


def assert_fenced(job, victim):
    for name, (error, _) in job.result(victim).items():
        assert isinstance(error, gw.PeerLostError), (name, error)


def go_on_at_every_moment():
    """Repeats each call until a rank has gone. Returns the digest of every result."""
    stores = prepare_stores()
    calls = {name: call for name, (call, _) in AWAITED.items() if name != "staleness"}
    begun = set()

    def repeat(name):
        kv, digests, members = stores[name], [], 3
        while members == 3:
            members = kv.allreduce(np.ones(1))[0]
            if name == "init":
                kv.init(len(digests), np.ones(SIZE, np.float32))
                assert kv.pull(len(digests)).all()
            digests.append(zlib.crc32(calls[name](kv).tobytes()))
            begun.add(name)
            if len(begun) == len(calls):
                announce(f"ready{kv.rank}")
            time.sleep(0.005)
        return digests

    return on_threads({name: lambda name=name: repeat(name) for name in calls})
