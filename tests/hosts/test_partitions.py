"""Each role is cut off, from everyone or from one peer alone. Every process has a host to itself."""

import os
import sys
import time
from pathlib import Path

import pytest
from cables import Cables, private_network, unavailable
from harness import Job, wait_until

sys.path.append(str(Path(__file__).parents[1] / "cluster"))

import moments
from moments import SHORT_TIMEOUT, SILENCE_SECONDS, assert_told, await_ready
from roster import Roster, announce, await_job, failing_roles
from test_any_moment import fail_to_join

NAMES = {f"worker{rank}": f"rank {rank}" for rank in range(3)} | {"server0": "server 0", "scheduler0": "the scheduler"}


class SpreadJob(Job):
    def __init__(self, folder, cables):
        super().__init__(folder)
        self.cables, self.hosts = cables, dict(zip(NAMES, cables.hosts, strict=True))

    def spawn(self, name, command, env=None):
        return super().spawn(name, self.hosts[name].command(*command), env | SHORT_TIMEOUT)

    def cut(self, name, other=None):
        """Returns the times just before and after."""
        before = time.monotonic()
        self.cables.cut(self.hosts[name], other and [self.hosts[other]])
        return before, time.monotonic()


@pytest.fixture
def job(tmp_path):
    if reason := unavailable():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(reason)
    with private_network(len(NAMES)) as wires:
        made = SpreadJob(tmp_path / "job", Cables(wires.hosts))
        yield made
        made.stop()


@pytest.mark.parametrize(
    ("servers", "victim", "other"),
    [
        (0, "worker0", None),
        (1, "worker2", None),
        (1, "server0", None),
        (1, "scheduler0", None),
        (0, "worker2", "worker1"),
        (1, "worker2", "server0"),
        (1, "worker2", "scheduler0"),
        (1, "server0", "scheduler0"),
    ],
)
def test_both_sides_are_told_in_time(job, servers, victim, other):
    await_ready(job.start(moments.fail_at_every_moment, workers=3, servers=servers))
    _, cut = job.cut(victim, other)
    # The scheduler loses nobody to a cut between two others, and these workers catch their errors.
    job.wait(expect=failing_roles(job) if other in (None, "scheduler0") else {})
    for rank in range(3):
        # One that hears nobody may blame anybody.
        blamed = NAMES if victim == f"worker{rank}" and not other else {victim, other or victim}
        assert_told(job, [rank], [NAMES[name] for name in blamed], cut + SILENCE_SECONDS)


@pytest.mark.parametrize("victim", ["server0", "scheduler0"])
def test_a_cut_while_the_job_forms(job, victim):
    rendezvous = f"tcp://{job.hosts['scheduler0'].address}:29400"
    Roster(job, fail_to_join, servers=1, log="debug", rendezvous=rendezvous).start_dedicated().start("worker")
    wait_until(lambda: 'awaiting="rank 1"' in job.log("worker0"), "all but rank 1 to apply")
    _, cut = job.cut(victim)
    job.wait(expect=failing_roles(job))
    assert_told(job, [0], [NAMES[victim]], cut + SILENCE_SECONDS)


@pytest.mark.parametrize(("victim", "other"), [(0, None), (2, "scheduler0"), (2, "server0")])
def test_an_elastic_job_drops_a_worker_that_is_cut_off(job, victim, other):
    await_ready(job.start(moments.wait_for_the_victim, victim, workers=3, servers=1, env={"VICTIM_RETURNS": "1"}))
    before, after = job.cut(f"worker{victim}", other)
    if other == "server0":
        announce("wake", job.folder)  # a link between two live nodes is found cut when it is used
    await_job(job, *(f"done{rank}" for rank in moments.survivors(victim)))
    job.cables.mend()
    announce("wake", job.folder)
    moments.assert_went_on(job.wait(), victim, before, after + SILENCE_SECONDS)
    moments.assert_fenced(job, victim)
