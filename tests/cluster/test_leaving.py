"""Close, exit and Ctrl-C."""

import os
import signal
import time

import numpy as np
import pytest
from harness import wait_until
from roster import Roster, announce, await_events, await_job, failure_of, layouts, send_signal

import gradwire as gw

SIZE = 1 << 19


def return_without_closing():
    global kept_open
    kept_open = kv = gw.create("dist_sync")
    kv.init("k", np.zeros(SIZE))
    kv.pushpull("k", np.ones(SIZE))
    return time.monotonic()


@layouts
def test_every_role_exits_when_workers_return_without_closing(new_job, servers):
    job = new_job().start(return_without_closing, servers=servers).wait()
    assert time.monotonic() - max(job.result(0), job.result(1)) < 5
    assert {job.log(name) for name in job.processes} == {""}


def close_before_the_peer_pushes():
    kv = gw.create("dist_sync")
    kv.init("k", np.zeros(SIZE))
    kv.barrier()
    if kv.rank == 0:
        for step in (1, 2):
            kv.push_async("k", np.full(SIZE, 10.0 * step))
        kv.close()
        announce("closed")
        return None
    await_events("closed")
    return [set(np.unique(kv.pushpull("k", np.ones(SIZE)))) for _ in range(2)], failure_of(kv.barrier)[0]


@layouts
def test_close_waits_for_no_peer_and_its_pushes_survive(run_workers, transport, servers):
    sums, error = run_workers(close_before_the_peer_pushes, servers=servers)[1]
    assert sums == [{11}, {21}]
    assert isinstance(error, gw.PeerLostError) and "rank 0 has finished" in str(error)


def outlive_a_peer(leaver):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    kv = gw.create("dist_sync")
    kv.init("k", np.arange(SIZE))
    kv.barrier()
    if kv.rank == leaver:
        return None
    failure_of(gw.create("dist_sync").barrier)
    announce("left")
    await_events("go")
    return np.array_equal(kv.pull("k"), np.arange(SIZE))


@pytest.mark.parametrize(("servers", "leaver"), [(0, 0), (0, 1), (1, 0)])
def test_a_worker_that_exits_first_stays_only_while_it_serves(new_job, servers, leaver):
    job = new_job().start(outlive_a_peer, leaver, servers=servers)
    await_job(job, "left")
    process = job.processes[f"worker{leaver}"]
    if servers:
        assert process.wait(60) == 0
    else:
        assert process.poll() is None
    announce("go", job.folder)
    assert job.wait().result(1 - leaver)


def test_ctrl_c_ends_a_worker_that_only_serves(new_job):
    job = new_job().start(outlive_a_peer, 0)
    await_job(job, "left")
    send_signal(job, "worker0", signal.SIGINT)
    assert job.processes["worker0"].wait(1) == -signal.SIGINT


WAITS = {
    "allreduce": lambda kv: kv.allreduce(np.ones(SIZE)),
    "pushpull": lambda kv: kv.pushpull("k", np.ones(SIZE)),
    "barrier": lambda kv: kv.barrier(),
    "handle": lambda kv: kv.pushpull_async("k", np.ones(SIZE)).wait(),
}


def interrupted(name, call, *arguments):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(KeyboardInterrupt):
        announce(name)
        call(*arguments)
    return time.monotonic()


def wait_for_an_idle_peer():
    stores = {name: gw.create("dist_sync") for name in WAITS}
    for kv in stores.values():
        kv.init("k", np.zeros(SIZE))
    if kv.rank == 0:
        return await_events("result1.pickle")
    return {name: interrupted(name, call, stores[name]) for name, call in WAITS.items()}


def press_ctrl_c(job, name):
    time.sleep(0.1)  # Lets the call block. The outcome is the same if it has yet to.
    return send_signal(job, name, signal.SIGINT)


@layouts
def test_ctrl_c_ends_each_wait(new_job, servers):
    job = new_job().start(wait_for_an_idle_peer, servers=servers)
    pressed = {}
    for name in WAITS:
        await_job(job, name)
        pressed[name] = press_ctrl_c(job, "worker1")
    for name, ended in job.wait().result(1).items():
        assert ended - pressed[name] < 1, name


def close_beside_a_frozen_peer():
    kv = gw.create("dist_sync")
    kv.allreduce(np.ones(4))
    if kv.rank == 0:
        announce("linked")
        return await_events("result1.pickle")
    await_events("frozen")
    return interrupted("closing", kv.close)


def test_ctrl_c_ends_close(new_job):
    job = new_job().start(close_beside_a_frozen_peer)
    await_job(job, "linked")
    send_signal(job, "worker0", signal.SIGSTOP)
    announce("frozen", job.folder)
    await_job(job, "closing")
    pressed = press_ctrl_c(job, "worker1")
    await_job(job, "result1.pickle")
    send_signal(job, "worker0", signal.SIGCONT)
    assert job.wait().result(1) - pressed < 1


def create_alone():
    return interrupted("creating", gw.create, "dist_sync")


@pytest.mark.parametrize("rank", [0, 1], ids=["awaiting a worker", "awaiting the scheduler"])
def test_ctrl_c_ends_create(new_job, rank):
    job = new_job()
    Roster(job, create_alone, log="debug").start("worker", rank)
    wait_until(lambda: "awaiting" in job.log(f"worker{rank}"), "the worker to wait")
    pressed = press_ctrl_c(job, f"worker{rank}")
    assert job.wait().result(rank) - pressed < 1
    assert not [name for name in os.listdir(job.folder) if name.startswith("rendezvous")]
