"""An elastic job goes on without any worker, takes in a replacement, and refuses a worker that it has dropped."""

import os
import signal
import time

import numpy as np
import pytest
from harness import wait_until
from moments import (
    SHORT_TIMEOUT,
    SILENCE_SECONDS,
    VALUES,
    assert_fenced,
    assert_went_on,
    await_ready,
    go_on_at_every_moment,
    new_store,
    own,
    survivors,
    wait_for_the_victim,
)
from roster import (
    NOTICE_SECONDS,
    Roster,
    announce,
    await_events,
    await_job,
    failing_roles,
    failure_of,
    kill,
    send_signal,
)

import gradwire as gw

LARGE = 1 << 23
RATE = 0.05
each_victim = pytest.mark.parametrize(("victim", "links"), [(0, "auto"), (2, "tcp")])


def start(job, function, *arguments, links="auto", **env):
    return await_ready(job.start(function, *arguments, workers=3, servers=2, env={"GRADWIRE_TRANSPORT": links, **env}))


def killed(*ranks):
    return {f"worker{rank}": -signal.SIGKILL for rank in ranks}


@each_victim
def test_every_wait_ends_without_a_killed_worker(new_job, victim, links):
    job = start(new_job(), wait_for_the_victim, victim, links=links)
    gone = kill(job, f"worker{victim}")
    assert_went_on(job.wait(expect=killed(victim)), victim, gone, gone + NOTICE_SECONDS)


@pytest.mark.parametrize(("victim", "links"), [(0, "tcp"), (1, "auto")])
def test_every_wait_ends_without_a_worker_that_leaves(new_job, victim, links):
    job = start(new_job(), wait_for_the_victim, victim, links=links)
    gone = time.monotonic()
    announce("leave", job.folder)
    assert_went_on(job.wait(), victim, gone, gone + NOTICE_SECONDS)


@each_victim
def test_a_stopped_worker_is_dropped_and_fenced_off(new_job, victim, links):
    job = start(new_job(), wait_for_the_victim, victim, links=links, VICTIM_RETURNS="1", **SHORT_TIMEOUT)
    gone = send_signal(job, f"worker{victim}", signal.SIGSTOP)
    try:
        await_job(job, *(f"done{rank}" for rank in survivors(victim)))
        announce("wake", job.folder)
    finally:
        send_signal(job, f"worker{victim}", signal.SIGCONT)
    assert_went_on(job.wait(), victim, gone, gone + SILENCE_SECONDS)
    assert_fenced(job, victim)


@pytest.mark.parametrize(("victim", "links"), [(0, "auto"), (0, "tcp"), (1, "auto")])
def test_survivors_agree_after_a_kill_in_the_middle_of_every_call(new_job, victim, links):
    job = start(new_job(), go_on_at_every_moment, links=links)
    kill(job, f"worker{victim}")
    first, second = map(job.wait(expect=killed(victim)).result, survivors(victim))
    assert first == second


def average_with_half_a_push():
    kv = gw.create("dist_sync", elastic=True)
    kv.init("k", np.zeros(LARGE, np.float32))
    kv.set_optimizer(gw.optim.SGD(lr=1, average=True))
    kv.barrier()
    announce(f"ready{kv.rank}")
    if kv.rank == 2:
        await_events("frozen")
        kv.push_async("k", own(kv, LARGE))
        wait_until(lambda: kv.stats()["bytes_sent"] > 4 * LARGE // 2, "the running server's half to be sent")
        os.kill(os.getpid(), signal.SIGKILL)
    mean = -kv.pushpull("k", own(kv, LARGE))
    return np.unique(mean).tolist()


def test_a_push_that_reached_only_one_server_counts_on_neither(new_job, transport):
    job = await_ready(new_job().start(average_with_half_a_push, workers=3, servers=2))
    send_signal(job, "server1", signal.SIGSTOP)
    announce("frozen", job.folder)
    try:
        job.processes["worker2"].wait()
    finally:
        send_signal(job, "server1", signal.SIGCONT)
    job.wait(expect=killed(2))
    assert job.result(0) == job.result(1) == [np.mean(VALUES[:2])]


def gradient(weights, step, rank):
    return weights - np.sin(np.arange(len(weights)) * (rank + 1) + step)


def train_through_a_replacement(victim):
    """Returns the ranks that took each step and the weights after it. It ends when all have been back for 3 steps."""
    kv = gw.create("dist_sync", elastic=True)
    replacement = kv.membership()["replacement"]
    kv.init("w", np.full(40_000, 99.0 if replacement else 1.0))
    kv.set_optimizer(gw.optim.Adam(lr=RATE, average=True))
    kv.join()
    weights, history, own_steps = kv.pull("w"), {}, 0
    while True:
        step = kv.membership()["step"]
        if step == 3 and kv.rank == victim and not replacement:
            os.kill(os.getpid(), signal.SIGKILL)
        weights = kv.pushpull("w", gradient(weights, step, kv.rank))
        own_steps += replacement
        *present, steps_back = kv.allreduce(np.array([*(np.arange(3) == kv.rank), own_steps]))
        history[step] = np.flatnonzero(present).tolist(), weights[::97].tolist()
        if steps_back == 3:
            return history
        if step == 5:
            announce("short")
        kv.send_barrier()
        time.sleep(0.01)


def adam_in_one_process(teams):
    weights, mean, square = np.ones(40_000), 0, 0
    for step, team in enumerate(teams):
        average = np.mean([gradient(weights, step, rank) for rank in team], axis=0)
        mean, square = 0.9 * mean + 0.1 * average, 0.999 * square + 0.001 * average**2
        scale = np.sqrt(square / (1 - 0.999 ** (step + 1))) + 1e-8
        weights = weights - RATE * mean / (1 - 0.9 ** (step + 1)) / scale
        yield weights[::97]


@pytest.mark.parametrize(("victim", "claimed", "links"), [(0, None, "auto"), (2, 2, "tcp")])
def test_a_replacement_trains_on_with_the_weights_and_adams_state(new_job, victim, claimed, links):
    job = new_job()
    roster = Roster(job, train_through_a_replacement, victim, workers=3, servers=2, transport=links).start_dedicated()
    for rank in range(3):
        roster.start("worker", rank)
    await_job(job, "short")
    roster.start("worker", claimed, name="replacement")
    job.wait(expect=killed(victim))
    history = job.result(1)
    teams = [team for team, _ in history.values()]
    assert teams == [[0, 1, 2]] * 3 + [survivors(victim)] * (len(teams) - 6) + [[0, 1, 2]] * 3
    assert job.result(2 - victim) == history
    assert job.result(victim) == dict(list(history.items())[-3:])
    np.testing.assert_allclose([weights for _, weights in history.values()], [*adam_in_one_process(teams)], atol=1e-6)


def create_elastic():
    return failure_of(lambda: gw.create("dist_sync", elastic=True))[0]


def test_an_elastic_store_of_two_workers_needs_dedicated_servers(run_workers):
    for error in run_workers(create_elastic):
        assert isinstance(error, gw.ConfigError) and "dedicated servers" in str(error)


def misuse_a_replacement():
    kv = new_store(elastic=True)
    if kv.membership()["replacement"]:
        return failure_of(new_store)[0]
    other = gw.create("dist_async", elastic=True, customer_id=9)
    error, _ = failure_of(other.allreduce, np.ones(3))
    announce(f"ready{kv.rank}")
    await_events("finish")
    return error


def test_what_an_elastic_job_refuses(new_job):
    job = new_job()
    roster = Roster(job, misuse_a_replacement, workers=3, servers=1).start_dedicated()
    for rank in range(3):
        roster.start("worker", rank)
    await_ready(job)
    assert roster.start("worker", 1, name="twin", timeout=1).wait() == 1
    assert "still held by a running worker" in job.log("twin").splitlines()[-1]
    kill(job, "worker2")
    job.processes["worker2"].wait()
    assert roster.start("worker", 2, name="replacement").wait() == 0, job.log("replacement")
    announce("finish", job.folder)
    job.wait(expect=killed(2) | {"twin": 1})
    assert isinstance(job.result(0), gw.ArgumentError) and "only collective" in str(job.result(0))
    assert isinstance(job.result(2), gw.ConfigError) and "elastic" in str(job.result(2))


def push_until_failure():
    kv = new_store(elastic=True)
    announce(f"ready{kv.rank}")

    def repeat():
        while True:
            kv.pushpull("k", own(kv))
            time.sleep(0.005)

    return failure_of(repeat)


@pytest.mark.parametrize(("victim", "name"), [("server1", "server 1"), ("scheduler0", "the scheduler")])
def test_an_elastic_job_with_one_copy_fails_fast_without_a_dedicated_role(new_job, victim, name):
    job = start(new_job(), push_until_failure, GRADWIRE_REPLICAS="1")
    gone = kill(job, victim)
    job.wait(expect=failing_roles(job) | {victim: -signal.SIGKILL})
    for error, when in map(job.result, range(3)):
        assert isinstance(error, gw.PeerLostError) and name in str(error) and when < gone + NOTICE_SECONDS


def test_losing_every_worker_fails_the_dedicated_roles(new_job):
    job = start(new_job(), push_until_failure)
    for rank in range(3):
        kill(job, f"worker{rank}")
    job.wait(expect=failing_roles(job) | killed(0, 1, 2))
