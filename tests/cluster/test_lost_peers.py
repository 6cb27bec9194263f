"""A peer that is killed, frozen or merely late."""

import os
import signal
import time

import numpy as np
import pytest
from harness import gather, in_thread, wait_until
from roster import (
    NOTICE_SECONDS,
    Roster,
    announce,
    await_events,
    await_job,
    failing_roles,
    failure_of,
    kill,
    layouts,
    send_signal,
    sum_ranks,
)

import gradwire as gw

SIZE = 1 << 19
PEER_TIMEOUT_SECONDS = 2

victims = pytest.mark.parametrize(
    ("servers", "victim", "name"),
    [
        (0, "worker2", "rank 2"),
        (0, "worker0", "rank 0"),
        (2, "worker2", "rank 2"),
        (2, "server1", "server 1"),
        (2, "scheduler0", "the scheduler"),
    ],
)

CALLS = {
    "allreduce": lambda kv: kv.allreduce(np.ones(SIZE)),
    "pushpull": lambda kv: kv.pushpull("k", np.ones(SIZE)),
    "barrier": lambda kv: kv.barrier(),
    "init": lambda kv: kv.init("never sent by rank 0", np.ones(3)),
}


def new_store(**options):
    kv = gw.create("dist_sync", **options)
    kv.init("k", np.zeros(SIZE))
    kv.barrier()
    return kv


def repeat(kv, name):
    while True:
        CALLS[name](kv)
        announce(f"{name}{kv.rank}")


def be_in_every_call():
    """Every rank streams tensors. Rank 1 also waits in each kind of call, which the others never make."""
    streaming = {name: new_store() for name in ("allreduce", "pushpull")}
    waiting = {name: new_store() for name in CALLS}
    calls = {}
    if waiting["init"].rank == 1:
        calls = {f"waiting in {name}": in_thread(failure_of, CALLS[name], kv) for name, kv in waiting.items()}
    calls |= {f"repeating {name}": in_thread(failure_of, repeat, kv, name) for name, kv in streaming.items()}
    failures = dict(zip(calls, gather(list(calls.values())), strict=True))
    return failures | {f"a later {name}": failure_of(call, streaming["pushpull"]) for name, call in CALLS.items()}


def start_busy_job(job, servers, env=None):
    job.start(be_in_every_call, workers=3, servers=servers, env=env)
    await_job(job, *(f"{name}{rank}" for name in ("allreduce", "pushpull") for rank in range(3)))
    return job


def survivors(victim):
    return [rank for rank in range(3) if victim != f"worker{rank}"]


def assert_lost(failures, name, deadline):
    for call, (error, when) in failures.items():
        assert isinstance(error, gw.PeerLostError), (call, error)
        assert name in str(error), (call, error)
        assert when < deadline, (call, error)


@victims
def test_a_killed_peer_fails_every_call_by_name(new_job, transport, servers, victim, name):
    job = start_busy_job(new_job(), servers)
    killed = kill(job, victim)
    job.wait(expect=failing_roles(job) | {victim: -signal.SIGKILL})
    for rank in survivors(victim):
        assert_lost(job.result(rank), name, killed + NOTICE_SECONDS)
    for role in failing_roles(job).keys() - {victim}:
        assert name in job.log(role).splitlines()[-1]


@pytest.mark.parametrize(
    ("servers", "victim", "name", "links"),
    [(0, "worker0", "rank 0", "auto"), (2, "server1", "server 1", "tcp"), (1, "scheduler0", "the scheduler", "auto")],
)
def test_a_stopped_peer_is_lost_after_the_peer_timeout(new_job, servers, victim, name, links):
    env = {"GRADWIRE_PEER_TIMEOUT": str(PEER_TIMEOUT_SECONDS), "GRADWIRE_TRANSPORT": links}
    job = start_busy_job(new_job(), servers, env)
    stopped = send_signal(job, victim, signal.SIGSTOP)
    frozen = job.processes.pop(victim)
    try:
        job.wait(expect=failing_roles(job))
    finally:
        frozen.kill()
        frozen.wait()
    for rank in survivors(victim):
        assert_lost(job.result(rank), name, stopped + PEER_TIMEOUT_SECONDS + NOTICE_SECONDS)
        for error, when in job.result(rank).values():
            assert "GRADWIRE_PEER_TIMEOUT" in str(error)
            assert when > stopped + PEER_TIMEOUT_SECONDS / 2


def test_a_worker_that_wakes_too_late_learns_that_it_was_dropped(new_job):
    job = start_busy_job(new_job(), 0, {"GRADWIRE_PEER_TIMEOUT": str(PEER_TIMEOUT_SECONDS)})
    stopped = send_signal(job, "worker2", signal.SIGSTOP)
    await_job(job, "result0.pickle", "result1.pickle")
    send_signal(job, "worker2", signal.SIGCONT)
    job.wait()
    for rank in (0, 1):
        assert_lost(job.result(rank), "rank 2", stopped + PEER_TIMEOUT_SECONDS + NOTICE_SECONDS)
    for error, _ in job.result(2).values():
        assert "rank 2" in str(error) and "GRADWIRE_PEER_TIMEOUT" in str(error)


def pull_after_the_restart():
    kv = gw.create("dist_sync")
    kv.init("k", np.ones(SIZE))
    kv.barrier()
    announce("ready")
    await_events("restarted")
    return failure_of(kv.pull, "k")[0]


def test_a_restarted_server_never_serves_zeros(new_job):
    job = new_job()
    roster = Roster(job, pull_after_the_restart, workers=1, servers=2).start_dedicated()
    roster.start("worker")
    await_job(job, "ready")
    kill(job, "server1")
    assert roster.start("server", 1, name="server1-again", timeout=0.5).wait() == 1
    announce("restarted", job.folder)
    job.wait(expect=failing_roles(job) | {"server1": -signal.SIGKILL})
    assert isinstance(job.result(0), gw.PeerLostError) and "server 1" in str(job.result(0))


@pytest.mark.parametrize(("victim", "name"), [(0, "rank 0"), (1, "rank 1")])
def test_a_peer_killed_while_the_job_forms_is_named(new_job, victim, name):
    job = new_job()
    roster = Roster(job, sum_ranks, workers=3, log="debug")
    for rank in range(2):
        roster.start("worker", rank)
    wait_until(lambda: all('awaiting="rank 2"' in job.log(worker) for worker in job.processes), "both to apply")
    kill(job, f"worker{victim}")
    job.wait(expect={f"worker{victim}": -signal.SIGKILL, f"worker{1 - victim}": 1})
    message = job.log(f"worker{1 - victim}").splitlines()[-1]
    assert "PeerLostError" in message and name in message


def wait_for_a_late_rank():
    rank = int(os.environ["GRADWIRE_RANK"])
    first = new_store()
    stores = {name: gw.create("dist_sync", timeout=1.5) for name in CALLS}
    for kv in stores.values():
        kv.init("k", np.zeros(SIZE))
    failures = {}
    if rank != 0:
        calls = [in_thread(failure_of, CALLS[name], kv) for name, kv in stores.items()]
        failures = {name: error for name, (error, _) in zip(stores, gather(calls), strict=True)}
    first.barrier()
    return failures


@layouts
def test_a_timeout_names_the_call_and_the_ranks_awaited(run_workers, servers):
    _, *waiters = run_workers(wait_for_a_late_rank, workers=3, servers=servers)
    subjects = {"allreduce": "reduce", "pushpull": '"k"', "barrier": "barrier", "init": "never sent by rank 0"}
    for name, subject in subjects.items():
        # The first to give up leaves the store, so the other may hear of that before its own deadline.
        errors = [failures[name] for failures in waiters]
        assert any(isinstance(error, gw.TimeoutError) for error in errors), errors
        for error in errors:
            assert subject in str(error) and "waiting for rank 0;" in str(error)


def die_beside_a_forked_child():
    kv = new_store()
    if kv.rank == int(os.environ["VICTIM"]) and os.fork() == 0:
        announce("forked")
        wait_until(lambda: os.path.exists("done"), "the test", seconds=20)
        os._exit(0)
    if kv.rank == int(os.environ["VICTIM"]):
        time.sleep(60)
    return {"allreduce": failure_of(CALLS["allreduce"], kv)}


@pytest.mark.parametrize("victim", [0, 1])
def test_a_forked_child_does_not_hide_its_parents_death(new_job, transport, victim):
    job = new_job().start(die_beside_a_forked_child, env={"VICTIM": str(victim)})
    try:
        await_job(job, "forked")
        killed = kill(job, f"worker{victim}")
        job.wait(expect={f"worker{victim}": -signal.SIGKILL})
    finally:
        announce("done", job.folder)
    assert_lost(job.result(1 - victim), f"rank {victim}", killed + NOTICE_SECONDS)
