"""A rank that is interrupted or killed while its peers read and write its memory."""

import signal
import time

import numpy as np
import pytest
from harness import gather, in_thread
from roster import announce, await_events, await_job, kill, send_signal

import gradwire as gw

# A call's size, and whether its memory is from kv.empty, decide how the others read it.
WAYS = {"slot": (1 << 10, False), "staged": (1 << 20, False), "in place": (1 << 20, True)}
# The last call that a rank announces. Earlier ones set the group up.
WARM_CALLS = 5


def open_way(way):
    kv = gw.create("dist_sync")
    count, shared = WAYS[way]
    return kv, kv.empty(count) if shared else np.empty(count, "float32")


def average_for_ever(kv, values, event):
    """Spends nearly all its time in calls, each of which must leave the same mean."""
    mean = np.arange(values.size, dtype="float32") % 251
    values[:] = mean + (kv.rank - 1)
    for call in range(1 << 60):
        kv.allreduce(values, op="mean")
        checked = slice(None) if call < WARM_CALLS else slice(None, None, 997)
        assert np.array_equal(values[checked], mean[checked])
        if call == WARM_CALLS:
            announce(f"{event}{kv.rank}")


def survive(kv, values, event):
    with pytest.raises(gw.PeerLostError, match="rank 2"):
        average_for_ever(kv, values, event)
    announce(f"{event} survived by {kv.rank}")


def be_interrupted_and_then_killed():
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for way in WAYS:
        kv, values = open_way(way)
        if kv.rank != 2:
            survive(kv, values, way)
            continue
        with pytest.raises(KeyboardInterrupt):
            average_for_ever(kv, values, way)
        values[:] = np.nan
        announce(f"{way} reused")
        kv._customer.abort("interrupted")
        await_events(f"{way} survived by 0", f"{way} survived by 1")
        assert np.isnan(values).all()
    opened = {way: open_way(way) for way in WAYS}
    gather([in_thread(survive, *opened[way], f"all of {way}") for way in WAYS])


def test_peers_fail_by_name_and_never_return_a_wrong_sum(new_job):
    job = new_job().start(be_interrupted_and_then_killed, workers=3)
    for way in WAYS:
        await_job(job, *(f"{way}{rank}" for rank in range(3)))
        # Rank 1 stops somewhere in a call, and goes on once rank 2 has left that call and overwritten its tensor.
        send_signal(job, "worker1", signal.SIGSTOP)
        time.sleep(0.05)
        send_signal(job, "worker2", signal.SIGINT)
        await_job(job, f"{way} reused")
        send_signal(job, "worker1", signal.SIGCONT)
    await_job(job, *(f"all of {way}{rank}" for way in WAYS for rank in range(3)))
    kill(job, "worker2")
    job.wait({"worker2": -signal.SIGKILL})
