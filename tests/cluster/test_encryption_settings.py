"""GRADWIRE_ENCRYPTION on one host."""

import re

import numpy as np
import pytest
from roster import Roster, failure_of

import gradwire as gw


def describe_links():
    kv, ramp = gw.create("dist_sync"), np.arange(1 << 20, dtype=np.float64)
    kv.init("k", ramp)
    assert np.array_equal(kv.pushpull("k", ramp + kv.rank), 2 * ramp + 1)
    stats = kv.stats()
    kv.barrier()
    return stats["links"], stats["encrypted"]


@pytest.mark.parametrize(
    ("encryption", "transport", "used", "encrypted"),
    [("auto", "tcp", "tcp", False), ("always", "tcp", "tcp", True), ("always", "auto", "shm", False)],
)
def test_stats_say_whether_each_link_is_encrypted(run_workers, encryption, transport, used, encrypted):
    env = {"GRADWIRE_ENCRYPTION": encryption, "GRADWIRE_TRANSPORT": transport, "GRADWIRE_THREADS": "2"}
    for links, sealed in run_workers(describe_links, servers=1, env=env):
        assert links.keys() >= {"server 0", "server 0 #2"} and set(links.values()) == {used}
        assert sealed == dict.fromkeys(links, encrypted)


def fail_to_join():
    return failure_of(gw.create, "dist_sync")[0]


def test_workers_that_disagree_refuse_each_other_by_name(new_job):
    job = new_job()
    roster = Roster(job, fail_to_join)
    roster.start("worker", 0)
    roster.start("worker", 1, encryption="off")
    job.wait()
    for rank in range(2):
        assert isinstance(job.result(rank), gw.ConfigError)
        assert re.search("rank 1 .* has GRADWIRE_ENCRYPTION=off, but rank 0, .* has auto", str(job.result(rank)))
