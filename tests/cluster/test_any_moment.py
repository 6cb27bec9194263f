"""Each role is killed or frozen while the job joins, pushes, waits in a barrier, saves and closes."""

import contextlib
import signal

import pytest
from harness import wait_until
from moments import SHORT_TIMEOUT, SILENCE_SECONDS, assert_told, await_ready, fail_at_every_moment
from roster import NOTICE_SECONDS, Roster, failing_roles, failure_of, send_signal

import gradwire as gw

NAMES = {"worker0": "rank 0", "worker1": "rank 1", "server1": "server 1", "scheduler0": "the scheduler"}
KILL, STOP = signal.SIGKILL, signal.SIGSTOP


@contextlib.contextmanager
def struck(job, victim, number):
    """Gives the time by which all must know. The job no longer lists the victim."""
    sent = send_signal(job, victim, number)
    process = job.processes.pop(victim)
    try:
        yield sent + (NOTICE_SECONDS if number == KILL else SILENCE_SECONDS)
    finally:
        if number == STOP:
            process.kill()


def settings(number, links="auto"):
    return {"GRADWIRE_TRANSPORT": links} | (SHORT_TIMEOUT if number == STOP else {})


@pytest.mark.parametrize(
    ("servers", "victim", "number", "links"),
    [
        (0, "worker0", KILL, "tcp"),
        (0, "worker1", KILL, "auto"),
        (2, "worker0", KILL, "auto"),
        (2, "server1", KILL, "tcp"),
        (2, "scheduler0", KILL, "auto"),
        (2, "worker1", STOP, "tcp"),
        (2, "server1", STOP, "auto"),
    ],
)
def test_everyone_is_told_in_time(new_job, local, servers, victim, number, links):
    job = new_job().start(fail_at_every_moment, workers=3, servers=servers, env=settings(number, links))
    with struck(await_ready(job), victim, number) as deadline:
        job.wait(expect=failing_roles(job))
    assert_told(job, [rank for rank in range(3) if victim != f"worker{rank}"], [NAMES[victim]], deadline)
    local.load(job.folder / "saved")
    assert not local.pull("k").any()


def fail_to_join():
    return {"joining": failure_of(gw.create, "dist_sync")}


@pytest.mark.parametrize(("victim", "number"), [("server1", KILL), ("scheduler0", KILL), ("worker1", STOP)])
def test_a_peer_lost_while_the_job_forms(new_job, victim, number):
    job = new_job()
    timeout = SHORT_TIMEOUT["GRADWIRE_PEER_TIMEOUT"] if number == STOP else None
    roster = Roster(job, fail_to_join, workers=3, servers=2, log="debug", peer_timeout=timeout).start_dedicated()
    for rank in range(2):
        roster.start("worker", rank)
    wait_until(lambda: 'awaiting="rank 2"' in job.log("worker0"), "all but rank 2 to apply")
    with struck(job, victim, number) as deadline:
        job.wait(expect=failing_roles(job))
    assert_told(job, [0], [NAMES[victim]], deadline)
