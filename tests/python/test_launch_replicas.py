"""`gradwire launch` of replicated jobs: it replaces any process, and others add to the job."""

import json
import re
import signal
import subprocess
from unittest.mock import Mock

import pytest
from harness import wait_until
from test_launch import GRADWIRE
from test_launch import launcher as launcher
from test_launch_restarts import start as start

from gradwire.launch.plan import Role
from gradwire.launch.replicated import ReplicatedRoles
from gradwire.launch.view import View


@pytest.fixture(autouse=True)
def _own_records(launcher):
    """Commands that name no job must find only this test's."""
    launcher.environment["XDG_CACHE_HOME"] = str(launcher.folder / "cache")


def top(launcher, *options):
    return subprocess.run([*GRADWIRE, "top", *options], env=launcher.environment, capture_output=True, text=True).stdout


def await_copies(launcher, holders, failovers):
    def settled():
        stores = json.loads(top(launcher, "--once", "--json") or '{"stores": []}')["stores"]
        partitions = [each for store in stores if store["failovers"] == failovers for each in store["partitions"]]
        return len({each["primary"] for each in partitions}) == holders and all(each["backups"] for each in partitions)

    wait_until(settled, f"copies on {holders} nodes", 60)


def test_servers_and_the_scheduler_are_replaced_and_others_join(start, launcher):
    job = start("-n 2 -s 2 --elastic --max-workers 3")
    job.expect("roll [1, 1, 0]", 2)
    await_copies(launcher, 2, failovers=0)
    job.signal("scheduler")
    job.expect_notice("scheduler was killed by SIGKILL, which often means that memory ran out; replacing it")
    job.signal("server", 1)
    job.expect_notice("server 1 was killed by SIGKILL, which often means that memory ran out; replacing it")
    await_copies(launcher, 2, failovers=1)

    added = start("--join")
    server = subprocess.Popen([*GRADWIRE, "server", "--join"], env=launcher.environment)
    job.expect("roll [1, 1, 1]", 2)
    await_copies(launcher, 3, failovers=1)
    assert re.search(r"Copies in store 0: \d+ partitions with 2 of 2; 1 failover\n", top(launcher, "--once"))
    assert re.search(r"store 0 +\d+  server 2  server [01] +-\n", top(launcher, "--partitions"))
    assert b"room for 0 more" in start("--join").process.communicate(timeout=60)[1]
    server.terminate()
    assert server.wait(60) == 0

    (launcher.folder / "finish").touch()
    assert b"[worker 2] done" in added.process.communicate(timeout=60)[0] and added.process.returncode == 0
    assert job.wait() == 0, job.errors
    assert (job.starts(0), job.starts(1), job.output.count(b"done")) == (1, 1, 2)


def test_workers_alone_replace_rank_0_and_one_that_hangs(start, launcher):
    job = start("-n 3 --elastic --max-restarts 2", env={"GRADWIRE_STEP_TIMEOUT": "2"})
    job.expect("roll [1, 1, 1]", 3)
    job.signal("worker", 0)
    job.expect("roll [2, 1, 1]", 3)
    job.signal("worker", 1, signal.SIGUSR2)
    job.expect("roll [2, 3, 1]", 3)
    assert job.finish() == 0, job.errors
    assert "killing worker 1, which the job has dropped" in job.errors and "starting the job again" not in job.errors


def test_a_server_that_keeps_failing_is_given_up(start):
    roles = """import os, sys, gradwire as gw
if os.environ.get("GRADWIRE_JOIN"): sys.exit(9)
if gw.role() != "worker": sys.exit({"server": gw.run_server, "scheduler": gw.run_scheduler}[gw.role()]())
"""
    job = start("-n 1 -s 2 --replicas 2 --all-roles", prelude=roles)
    job.expect("roll [1]")
    job.signal("server", 0)
    job.expect_notice("server 0 exited with status 9; it keeps failing, so the job goes on without it")
    assert job.finish() == 0, job.errors
    assert job.errors.count("replacing it") == 3


def test_a_server_that_handed_over_does_not_vouch_for_the_job():
    def ended(role, rank, status):
        return Mock(slot=Mock(role=role, rank=rank), status=status, host_lost=False)

    scheduler, servers = ended(Role.SCHEDULER, 0, 1), [ended(Role.SERVER, 0, 0), ended(Role.SERVER, 1, 1)]
    for drained, excused in ([], [scheduler, servers[1]]), ([0], []):
        monitor = Mock(view=View(replicated=True, drained_servers=drained))
        roles = ReplicatedRoles([scheduler, *servers], monitor, Mock(), Mock())
        roles.review([])
        assert roles.needless() == excused


@pytest.mark.parametrize(
    ("options", "status", "message"),
    [
        ("-n 4 -s 1 --replicas 2", 2, "1 dedicated server(s) cannot hold 2 copies"),
        ("-n 4 --max-workers 3", 2, "--max-workers must be at least the 4 workers"),
        ("-n 2 --max-workers 3", 2, "needs dedicated servers, or 3 workers"),
        ("--join -s 1", 2, "--join adds only workers"),
        ("--join", 1, "found no running job"),
    ],
)
def test_what_cannot_work_is_refused(launcher, options, status, message):
    result = launcher.run(options, ["true"])
    assert result.returncode == status and message in result.stderr.decode()
