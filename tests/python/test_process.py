"""Ctrl-C, fork and exit, in real processes."""

import gc
import os
import signal
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from harness import interrupt_after, job_settings, wait_until
from numpy.testing import assert_array_equal

import gradwire as gw
from gradwire import roles


def interrupt_waits_for_a_job():
    settings = job_settings(Path.cwd(), workers=2, servers=1)
    for call in (
        lambda: gw.create("dist_sync", **job_settings(Path.cwd(), workers=2), rank=0),
        lambda: roles.run_server(**settings, rank=0),
        lambda: roles.run_scheduler(**settings),
    ):
        interrupt_after(0.3)
        with pytest.raises(KeyboardInterrupt):
            call()
    return gw.create("local").allreduce(np.array(3))


def test_ctrl_c_ends_create_and_the_roles(run_workers):
    assert run_workers(interrupt_waits_for_a_job, workers=1) == [3]


def test_a_role_raises_when_its_job_never_forms(tmp_path):
    with pytest.raises(gw.TimeoutError):
        roles.run_scheduler(**job_settings(tmp_path, workers=1, servers=1) | {"timeout": 0.2})


def interrupt_calls():
    kv, second = gw.create("dist_sync"), gw.create("dist_sync")
    kv.init("k", np.zeros(3))
    second.init("k", np.zeros(3))
    if kv.rank == 1:
        wait_until(Path("pull-interrupted").exists, "rank 0")
        result = kv.pushpull("k", np.ones(3))
        wait_until(Path("all-interrupted").exists, "rank 0")
        return result

    kv.push("k", np.ones(3))
    out, handle = np.full(3, -1.0), kv.pull_async("k")
    for call in (lambda: kv.pull("k", out), handle.wait):
        interrupt_after(0.3)
        with pytest.raises(KeyboardInterrupt):
            call()
    Path("pull-interrupted").touch()
    result = handle.wait()
    kv.pull("k")
    assert_array_equal(out, np.full(3, -1), "the cancelled pull wrote to its output")

    for _ in range(8):
        second.push_async("k", np.ones(3))
    second.close()  # Many rounds ahead of rank 1, and yet it waits for nothing.
    interrupt_after(0.3)
    with pytest.raises(KeyboardInterrupt):
        kv.allreduce(np.ones(3))
    with pytest.raises(gw.Error):
        kv.pull("k")
    Path("all-interrupted").touch()
    return result


def test_ctrl_c_cancels_a_blocking_call_but_not_a_handle(run_workers):
    assert_array_equal(run_workers(interrupt_calls), np.full((2, 3), 2))


def fork_with_requests_in_flight():
    kv, spare = gw.create("dist_sync"), gw.create("local")
    kv.init("k", np.zeros(1 << 18))
    handle = kv.pushpull_async("k", np.ones(1 << 18))
    child = os.fork()
    if child == 0:
        calls = [lambda: kv.pull("k"), lambda: kv.allreduce(np.ones(1)), kv.barrier, kv.stats, kv.close]
        for call in (*calls, handle.wait, handle.done, gw.create, gw.shutdown, gw.build_info):
            with pytest.raises(gw.ForkError):
                call()
        del spare
        gc.collect()
        sys.exit(7)  # Through the exit hooks.
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7
    return kv.pushpull("k", handle.wait())


def test_a_forked_child_is_refused_and_the_parent_unharmed(new_job):
    job = new_job().start(fork_with_requests_in_flight).wait()
    for rank in range(2):
        assert_array_equal(job.result(rank), np.full(1 << 18, 4))
        assert "Traceback" not in job.log(f"worker{rank}")


def leave_early(how):
    kv = gw.create("dist_sync")
    kv.init("k", np.zeros(1 << 21))
    kv.barrier()
    if kv.rank == 1:
        wait_until(Path("leaving").exists, "rank 0")
        time.sleep(0.5)
        return set(kv.pushpull("k", np.ones(1 << 21)))
    kv.push_async("k", np.full(1 << 21, 2.0))
    Path("leaving").touch()
    if how == "shutdown":
        gw.shutdown()
        os._exit(0)


@pytest.mark.parametrize(("how", "servers"), [("return", 0), ("return", 1), ("shutdown", 0)])
def test_a_worker_that_leaves_delivers_its_pushes_and_keeps_serving(new_job, how, servers):
    assert new_job().start(leave_early, how, servers=servers).wait().result(1) == {3}


def lose_a_peer(how):
    kv = gw.create("dist_sync")
    kv.init("k", np.zeros(3))
    kv.barrier()
    if kv.rank == 1:
        wait_until(Path("ready").exists, "rank 0")
        if how == "kill":
            os.kill(os.getpid(), signal.SIGKILL)
        for _ in range(8):
            kv.push_async("k", np.ones(3))
        raise RuntimeError("these pushes must not delay the exit")
    Path("ready").touch()
    with pytest.raises(gw.PeerLostError) as failure:
        kv.allreduce(np.ones(3))
    return str(failure.value)


@pytest.mark.parametrize(("how", "status"), [("kill", -signal.SIGKILL), ("raise", 1)])
def test_a_lost_peer_is_named(new_job, how, status):
    message = new_job().start(lose_a_peer, how).wait(expect={"worker1": status}).result(0)
    assert "worker 1" in message or "rank 1" in message
