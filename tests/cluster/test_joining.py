"""How a job forms, and what it says when it cannot."""

import os
import signal
import socket
from pathlib import Path

import pytest
from harness import wait_until
from roster import Roster, announce, await_events, await_job, free_address, kill, sum_ranks

import gradwire as gw
from gradwire import roles

one_server_or_none = pytest.mark.parametrize("servers", [0, 1], ids=["embedded", "dedicated"])


def last_line(job, name):
    return job.log(name).splitlines()[-1]


def assert_all_fail(job, *words):
    job.wait(expect=dict.fromkeys(job.processes, 1))
    for name in job.processes:
        for word in words:
            assert word in last_line(job, name), name


def start_and_await(roster, role, rank=0, name=None, **overrides):
    """Returns once the process has tried to join, or, for a scheduler, once it listens."""
    process = roster.start(role, rank, name, log="debug", **overrides)
    rendezvous = Path(roster.settings["rendezvous"].removeprefix("file://"))
    wait_until(
        lambda: (
            process.poll() is not None
            or (rendezvous.exists() if role == "scheduler" else roster.job.log(name or f"{role}{rank}"))
        ),
        f"{role} {rank} to start",
    )


@pytest.mark.parametrize(
    "order",
    [
        "worker1 worker0",
        "worker0 worker1",
        "worker1 worker0 server0 scheduler0",
        "server0 worker0 scheduler0 worker1",
        "scheduler0 worker1 worker0 server0",
    ],
)
def test_roles_start_in_any_order(new_job, order):
    job = new_job()
    roster = Roster(job, sum_ranks, servers=order.count("server"))
    for name in order.split():
        start_and_await(roster, name[:-1], int(name[-1]))
    job.wait()
    assert job.result(0) == job.result(1) == {1}


@one_server_or_none
def test_a_worker_that_never_starts_is_named(new_job, servers):
    job = new_job()
    roster = Roster(job, sum_ranks, workers=3, servers=servers, log="debug").start_dedicated()
    roster.start("worker", 0)
    wait_until(lambda: 'awaiting="rank 1, rank 2"' in job.log("worker0"), "the others to apply")
    roster.start("worker", 2, timeout=0.5)
    assert_all_fail(job, "for rank 1")
    assert "TimeoutError" in last_line(job, "worker2")


def test_a_scheduler_that_never_starts_is_named(new_job):
    job, address = new_job(), free_address()
    Roster(job, sum_ranks, rendezvous=address, timeout=0.3).start("worker", 1)
    assert_all_fail(job, "TimeoutError", "rank 0", address)


@pytest.mark.parametrize(("servers", "rank"), [(0, 0), (0, 1), (1, 1)])
def test_two_processes_that_claim_one_rank_are_named(new_job, servers, rank):
    job = new_job()
    roster = Roster(job, sum_ranks, workers=3, servers=servers, log="debug").start_dedicated()
    for first in range(2):
        roster.start("worker", first)
    wait_until(lambda: 'awaiting="rank 2"' in job.log("worker1"), "the others to apply")
    twin = roster.start("worker", rank, name="twin")
    assert_all_fail(job, "ConfigError", f"rank {rank}", f"pid {twin.pid}", f"pid {job.processes[f'worker{rank}'].pid}")


@one_server_or_none
def test_sizes_that_differ_are_named(new_job, servers):
    job = new_job()
    roster = Roster(job, sum_ranks, servers=servers, log="debug").start_dedicated()
    roster.start("worker", 0)
    wait_until(lambda: 'awaiting="rank 1"' in job.log("worker0"), "the others to apply")
    roster.start("worker", 1, num_workers=3)
    assert_all_fail(job, "ConfigError", "rank 1", "3 workers", "2 workers")


def pause_once_formed():
    kv = gw.create("dist_sync")
    announce(f"formed{kv.rank}")
    await_events("go")
    return sum_ranks()


def test_a_latecomer_is_refused_and_the_job_goes_on(new_job):
    job = new_job()
    roster = Roster(job, pause_once_formed)
    for rank in range(2):
        roster.start("worker", rank)
    await_job(job, "formed0", "formed1")
    for twin in [roster.start("worker", rank, name=f"twin{rank}") for rank in range(2)]:
        twin.wait()
    announce("go", job.folder)
    job.wait(expect={"twin0": 1, "twin1": 1})
    for rank in range(2):
        assert f"two processes claim rank {rank}" in last_line(job, f"twin{rank}")
        assert job.result(rank) == {1}


def test_a_port_that_is_taken_is_an_error_with_a_remedy(new_job):
    job = new_job()
    with socket.create_server(("127.0.0.1", 0)) as holder:
        address = f"127.0.0.1:{holder.getsockname()[1]}"
        roster = Roster(job, sum_ranks, rendezvous=f"tcp://{address}")
        roster.start("worker", 0)
        roster.start("scheduler", num_servers=1)
        assert_all_fail(job, "ConfigError", address, "already in use", "GRADWIRE_RENDEZVOUS")


def test_a_port_that_its_last_holder_is_letting_go_is_used(new_job):
    job = new_job()
    with socket.create_server(("127.0.0.1", 0)) as holder:
        roster = Roster(job, sum_ranks, rendezvous=f"tcp://127.0.0.1:{holder.getsockname()[1]}")
        roster.start("worker", 0)
        holder.settimeout(60)
        question, _ = holder.accept()
    question.close()
    roster.start("worker", 1)
    assert job.wait().result(0) == {1}


def restart(times):
    """Each role joins the next job as soon as it has left the last, so the two overlap."""
    role = os.environ["GRADWIRE_TEST_ROLE"]
    results = []
    for number in range(times):
        if role == "worker":
            results.append(sum_ranks(number))
            gw.shutdown()
        else:
            getattr(roles, f"run_{role}")()
    return results


@one_server_or_none
@pytest.mark.parametrize("kind", ["tcp", "file"])
def test_twenty_restarts_in_a_row(new_job, servers, kind):
    job = new_job()
    roster = Roster(job, restart, 20, servers=servers, **({"rendezvous": free_address()} if kind == "tcp" else {}))
    for role in ("scheduler", "server") * servers:
        roster.start("worker", 0, name=role, test_role=role)
    for rank in range(2):
        roster.start("worker", rank, test_role="worker")
    assert job.wait().result(1) == [{2 * number + 1} for number in range(20)]


def overlap_with_another_job(offset):
    kv = gw.create("dist_sync")
    announce(f"formed{kv.rank}")
    await_events("go")
    return sum_ranks(offset)


@one_server_or_none
def test_two_jobs_share_a_host(new_job, servers):
    env = {"GRADWIRE_TOKEN": "one user's token"}
    jobs = {offset: new_job().start(overlap_with_another_job, offset, servers=servers, env=env) for offset in (0, 100)}
    for job in jobs.values():
        await_job(job, "formed0", "formed1")
    for job in jobs.values():
        announce("go", job.folder)
    for offset, job in jobs.items():
        assert job.wait().result(0) == job.result(1) == {2 * offset + 1}


def test_a_stale_rendezvous_file_is_replaced(new_job, tmp_path):
    path = tmp_path / "rendezvous"
    settings = {"rendezvous": f"file://{path}", "token": "the same in both jobs"}
    crashed = new_job()
    Roster(crashed, sum_ranks, **settings).start("worker", 0)
    wait_until(lambda: path.exists() and path.read_text(), "the file")
    kill(crashed, "worker0")
    crashed.wait(expect={"worker0": -signal.SIGKILL})

    job = new_job()
    roster = Roster(job, sum_ranks, **settings)
    for rank in (1, 0):
        start_and_await(roster, "worker", rank)
    assert job.wait().result(1) == {1}
    assert not path.exists()


def join_at(paths):
    messages = []
    for path in paths:
        with pytest.raises(gw.ConfigError) as failure:
            gw.create("dist_sync", rendezvous=f"file://{path}")
        messages.append(str(failure.value))
    return messages


def test_a_foreign_rendezvous_file_is_refused_and_left_alone(run_workers, tmp_path):
    paths = notes, folder, pipe = [tmp_path / name for name in ("notes", "folder", "pipe")]
    notes.write_text("a year of results")
    folder.mkdir()
    os.mkfifo(pipe)
    for messages in run_workers(join_at, paths):
        for path, message in zip(paths, messages, strict=True):
            assert str(path) in message and "GRADWIRE_RENDEZVOUS" in message
    assert notes.read_text() == "a year of results" and folder.is_dir() and pipe.is_fifo()
