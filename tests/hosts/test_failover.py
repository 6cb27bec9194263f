"""Replicated jobs that lose a whole host, are split in two, or have a server freeze."""

import contextlib
import os
import signal
import sys
import time
from pathlib import Path

import pytest
from cables import Cables, private_network, unavailable
from harness import Job, wait_until

sys.path.append(str(Path(__file__).parents[1] / "cluster"))

from replicas import Watcher, replay_in_one_process, train_with_whoever_is_there
from roster import Roster, free_address
from test_replication import disturb_in_every_way


class ThreeHosts(Job):
    def __init__(self, folder, cables):
        super().__init__(folder)
        self.cables, self.hosts = cables, cables.hosts

    def spawn(self, name, command, env=None):
        return super().spawn(name, self.hosts[int(name[-1])].command(*command), env)

    def train(self, servers, **settings):
        rendezvous = f"tcp://{self.hosts[0].address}:29400"
        roster = Roster(
            self, train_with_whoever_is_there, workers=3, servers=servers, rendezvous=rendezvous, **settings
        ).start_dedicated()
        for rank in range(3):
            roster.start("worker", rank)
        run = Watcher(self, roster.settings)
        run.await_steps(0, 1, 2)
        return run


@pytest.fixture
def job(tmp_path):
    if reason := unavailable():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    with private_network(3) as wires:
        made = ThreeHosts(tmp_path / "job", Cables(wires.hosts))
        yield made
        made.stop()


def test_over_tcp_and_through_a_freeze_training_is_bit_for_bit_the_same(new_job, run_workers):
    disturb_in_every_way(new_job, run_workers, True, transport="tcp", rendezvous=free_address(), peer_timeout=3)


def test_the_smaller_side_of_a_split_stops_although_it_has_the_scheduler(job):
    run = job.train(servers=3, peer_timeout=3)
    minority = ("scheduler0", "server0", "worker0")
    run.expected = dict.fromkeys(minority, 1)
    job.cables.cut(job.hosts[0])
    at_the_cut = run.step(0)
    run.await_steps(1, 2)
    for name in minority:
        assert job.processes[name].wait(60) == 1
        assert "majority" in job.log(name)
    assert run.step(0) <= at_the_cut + 1
    job.cables.mend()
    assert replay_in_one_process(run.finish().result(1), 3) == [[0, 1, 2], [1, 2]]


def test_a_reset_and_a_short_absence_are_no_death(job):
    run = job.train(servers=1, peer_timeout=15)
    job.cables.cut(job.hosts[2])
    assert job.cables.reset(job.hosts[0], job.hosts[2])
    time.sleep(2.5)
    job.cables.mend()
    run.await_steps(0, 1, 2)
    assert replay_in_one_process(run.finish().result(1), 3) == [[0, 1, 2]]


def test_a_launched_job_outlives_the_host_of_its_scheduler_a_server_and_a_worker(cluster, tmp_path):
    job = Job(tmp_path / "job")
    (job.folder / "hosts").write_text("node1\nnode2\nnode0\n")
    (job.folder / "spare").write_text("node1\n")
    run, worker = Watcher(job, {"rendezvous": None, "token": None}), job.command(train_with_whoever_is_there)

    def launch(name, *options):
        command = cluster.command(0, sys.executable, "-m", "gradwire", "launch", *options, "--", *worker)
        job.spawn(name, command, cluster.environment | {"PWD": str(job.folder)})

    def await_notice(text):
        run.until(lambda: text in job.log("launcher"), text)

    def kill_all(pids):
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, number)

    def top(host):
        return cluster.run(host, sys.executable, "-m", "gradwire", "top", "--once").stdout

    launch("launcher", "-H", "hosts", "-s", "2", "--max-workers", "4")
    run.await_steps(0, 1, 2)
    kill_all(cluster.processes(1))
    run.await_steps(1, 2)
    await_notice("replacing it on node0")
    # The new server must have found the job without its first address, or this loss would be that of the last copy.
    wait_until(lambda: "partitions with 2 of 2; 1 failover" in top(0) + top(2), "new copies", 60)
    servers = [pid for pid in cluster.processes(2) if Path(f"/proc/{pid}/cmdline").read_bytes().endswith(b"\0server\0")]
    kill_all(servers)
    await_notice("server 1 on node2 was killed by SIGKILL, which often means that memory ran out; replacing it")
    run.await_steps(1, 2)
    launch("second launcher", "--join", "-H", "spare")
    run.await_steps(1, 2, 3)
    assert replay_in_one_process(run.finish().result(1), 4) == [[0, 1, 2], [1, 2], [1, 2, 3]]
    assert cluster.is_idle_within(10)
