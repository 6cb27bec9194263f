"""Custom updaters, commands, roles and dead nodes."""

import os
import signal
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from harness import in_thread, interrupt_after, job_settings, wait_until
from numpy.testing import assert_array_equal

import gradwire as gw

RAMP = np.arange(150_000, dtype=np.float32)
ONE = np.ones(1, np.float32)


def add(key, offset, gradient, value):
    value += gradient


@pytest.mark.parametrize(("store_type", "pushes"), [("dist_sync", 1), ("dist_async", 2)])
def test_an_updater_sees_slices_and_may_keep_them(run_threads, store_type, pushes):
    kept = []

    def updater(key, offset, gradient, value):
        kept.append((key, offset, gradient, value[1:]))
        value -= 2 * gradient

    def work(create):
        kv, grid = create(store_type), RAMP.reshape(300, 500)
        kv.init(["größe", 7, "own"], [grid] * 3)
        kv.set_optimizer(gw.optim.SGD(1), keys="own")
        kv.push(["größe", 7, "own"], [grid] * 3)
        kv.barrier()
        assert_array_equal(kv.pull(["größe", 7, "own"]), [-3 * grid, -3 * grid, -grid])

    run_threads(work, servers=2, updater=updater, threads=2)
    # The servers have closed, and unmapped their memory.
    assert {key for key, *_ in kept} == {"größe", 7}
    assert sum(gradient.size for _, _, gradient, _ in kept) == 2 * pushes * RAMP.size
    for _, offset, gradient, value in kept:
        ramp = RAMP[offset : offset + gradient.size]
        assert_array_equal(gradient, 2 / pushes * ramp)
        assert np.array_equal(value, -3 * ramp[1:]) or np.array_equal(value, -ramp[1:])


def test_an_updater_gets_float32_masters_and_other_dtypes_as_they_are(run_threads):
    seen = {}

    def updater(key, offset, gradient, value):
        seen[key] = (gradient.dtype.name, value.dtype.name)
        value += gradient

    def work(create):
        kv = create()
        kv.init(["half", "long", "empty"], [np.full(3, 2048, np.float16), np.array(2**60), np.zeros(0)])
        for _ in range(4):
            kv.push(["half", "long", "empty"], [np.full(3, 0.5, np.float16), np.array(1), np.zeros(0)])
        return [value.tolist() for value in kv.pull(["half", "long", "empty"])]

    assert run_threads(work, workers=1, servers=1, updater=updater) == [[[2050] * 3, 2**60 + 4, []]]
    assert (seen["half"], seen["long"]) == (("float32", "float32"), ("int64", "int64"))


def test_a_slow_update_stalls_neither_other_keys_nor_heartbeats(run_threads, monkeypatch):
    monkeypatch.setenv("GRADWIRE_PEER_TIMEOUT", "2")
    started, others_done, span = threading.Event(), threading.Barrier(3), []

    def updater(key, offset, gradient, value):
        if key == "slow":
            span.append(time.monotonic())
            started.set()
            time.sleep(3)
            others_done.wait(30)
            span.append(time.monotonic())
        value += gradient

    def work(create):
        kv = create()
        kv.init(["slow", "custom", "built in"], [0 * ONE, 0 * RAMP, 0 * RAMP])
        kv.set_optimizer(gw.optim.SGD(1), keys="built in")
        slow = kv.pushpull_async("slow", ONE.copy())
        assert started.wait(60)
        for _ in range(10):
            values = kv.pushpull(["custom", "built in"], [RAMP.copy(), RAMP.copy()])
        finished = time.monotonic()
        assert not slow.done()
        others_done.wait(30)
        assert_array_equal(values, [20 * RAMP, -20 * RAMP])
        assert (slow.wait(), kv.num_dead_nodes()) == (2, 0)
        return finished

    for finished in run_threads(work, servers=1, updater=updater, threads=2):
        assert span[0] < finished < span[1]


@pytest.mark.parametrize(
    ("updater", "message"),
    [(lambda *_: 1 / 0, "ZeroDivisionError"), (lambda key, offset, gradient, value: value - gradient, "in place")],
    ids=["raises", "returns"],
)
def test_a_failed_update_fails_every_worker(tmp_path, updater, message):
    settings = job_settings(tmp_path, workers=2, servers=1)
    dedicated = [in_thread(gw.run_server, updater, rank=0, **settings), in_thread(gw.run_scheduler, **settings)]
    stores = [opening.result(60) for opening in [in_thread(gw.create, "dist_sync", rank=r, **settings) for r in (0, 1)]]
    for kv in stores:
        kv.init("k", ONE)
    for handle in [kv.pushpull_async("k", ONE.copy()) for kv in stores]:
        with pytest.raises(gw.Error, match=message):
            handle.wait(60)
    for kv in stores:
        with pytest.raises(gw.Error, match=message), kv:
            kv.pull("k")
    gw.shutdown()
    for role in dedicated:
        role.exception(60)


def test_commands_and_replies(run_threads):
    largest = bytes(range(256)) * 1024
    replies = {2: None, 3: "text", 4: largest + b"!"}

    def handler(head, body, sender):
        if head == 0:
            return body
        if head == -1:
            return f"{sender} {threading.get_ident()}".encode()
        return replies[head]

    def work(create):
        kv = create()
        for body in (b"", b"\0\xff\0", bytearray(b"mutable"), largest):
            assert kv.send_command(0, body) == [body] * 2
        both = kv.send_command(-1)
        assert both == [kv.send_command(-1, b"", server) for server in (0, 1)]
        assert both[0] != both[1]
        assert {int(reply.split()[0]) for reply in both} == {kv.rank}
        assert kv.send_command(2) == [b"", b""]
        for arguments, message in [
            ((3,), "reply must be bytes"),
            ((4,), "reply has 262145 bytes"),
            ((5,), "KeyError: 5"),
            ((0, largest + b"!"), "body has 262145 bytes"),
            ((0, "text"), "encode it"),
            ((2**31,), "head"),
            ((0, b"", 2), "server"),
            ((0, b"", -1), "server"),
        ]:
            with pytest.raises(gw.ArgumentError, match=message):
                kv.send_command(*arguments)
        kv.init("k", ONE)
        return kv.pushpull("k", ONE.copy())  # With no updater, the sum replaces the value.

    assert run_threads(work, servers=2, command_handler=handler) == [2, 2]


@pytest.mark.parametrize(("servers", "program"), [(0, {}), (1, {}), (1, {"updater": add})])
def test_a_command_that_nobody_handles_is_refused(run_threads, servers, program):
    def work(create):
        kv = create()
        with pytest.raises(gw.ArgumentError, match="server"):
            kv.send_command(1)
        kv.barrier()

    run_threads(work, workers=1, servers=servers, **program)


@pytest.mark.parametrize("arguments", [{"updater": 3}, {"command_handler": "f"}, {"updater": add, "threads": 0}])
def test_a_bad_program_is_refused(arguments):
    with pytest.raises(gw.ArgumentError, match=list(arguments)[-1]):
        gw.run_server(**arguments)


def interrupt_servers():
    """Returns how long Ctrl-C took, while the job forms and then while every thread is in a callback."""

    def serve(settings, updater):
        with pytest.raises(KeyboardInterrupt):
            gw.run_server(updater, threads=2, rank=0, **settings)
        return time.monotonic()

    def push(settings):
        with gw.create("dist_sync", rank=0, **settings) as kv:
            kv.init([0, 1], [ONE, ONE])
            kv.pushpull([0, 1], [ONE.copy(), ONE.copy()])

    def stall(*_):
        if both_busy.wait(60) == 0:
            pressed.append(time.monotonic())
            os.kill(os.getpid(), signal.SIGINT)
        for _ in range(600):  # The signal may land on another thread, which would not cut one long sleep short.
            time.sleep(0.1)

    pressed, both_busy = [time.monotonic() + 0.3], threading.Barrier(2)
    interrupt_after(0.3)
    forming = serve(job_settings(Path.cwd(), 1, 1), add) - pressed[0]

    settings = job_settings(Path.cwd(), 1, 1)
    in_thread(gw.run_scheduler, **settings)
    worker = in_thread(push, settings)
    updating = serve(settings, stall) - pressed[1]
    assert isinstance(worker.exception(60), gw.Error)
    return forming, updating


def test_ctrl_c_stops_a_server_program(run_workers):
    assert max(run_workers(interrupt_servers, workers=1)[0]) < 2


def test_role_comes_from_the_environment(monkeypatch):
    assert gw.role() == "worker"
    monkeypatch.setenv("DMLC_ROLE", "scheduler")
    assert gw.role() == "scheduler"
    monkeypatch.setenv("GRADWIRE_ROLE", "server")
    assert gw.role() == "server"
    monkeypatch.setenv("GRADWIRE_ROLE", "chief")
    with pytest.raises(gw.ConfigError, match="chief"):
        gw.role()


def count_the_dead():
    kv = gw.create("dist_sync")
    assert kv.num_dead_nodes() == 0
    kv.barrier()
    Path(f"ready{kv.rank}").touch()
    wait_until(kv.num_dead_nodes, "a death")
    with pytest.raises(gw.PeerLostError):
        kv.barrier()
    counts = [kv.num_dead_nodes(role) for role in (None, "worker", "server", "scheduler")]
    Path(f"counted{kv.rank}").touch()
    wait_until(lambda: Path("counted0").exists() and Path("counted1").exists(), "both counts")
    return counts


def test_a_killed_worker_is_counted(new_job):
    job = new_job().start(count_the_dead, workers=3)
    wait_until(lambda: len(list(job.folder.glob("ready*"))) == 3, "the workers")
    job.processes["worker2"].kill()
    job.wait(expect={"worker2": -signal.SIGKILL})
    assert [job.result(0), job.result(1)] == [[1, 1, 0, 0]] * 2


def test_a_killed_server_is_counted(new_job):
    job = new_job().start(count_the_dead, workers=2, servers=1)
    wait_until(lambda: len(list(job.folder.glob("ready*"))) == 2, "the workers")
    job.processes["server0"].kill()
    job.wait(expect={"server0": -signal.SIGKILL, "scheduler0": 1})
    # The scheduler ends with the job, so it may be counted too.
    assert [job.result(rank)[1:3] for rank in (0, 1)] == [[0, 1]] * 2


def test_an_unknown_role_is_refused(local):
    assert local.num_dead_nodes() == 0
    with pytest.raises(gw.ArgumentError, match="chief"):
        local.num_dead_nodes("chief")
