"""Calls that cross one another: a load and an open round, threads, Ctrl-C, and workers at different calls."""

import fcntl
import threading
import time
from pathlib import Path

import numpy as np
import pytest
from harness import in_thread, interrupt_after, wait_until

import gradwire as gw

LARGE = 200_000  # elements, in several chunks


def full(value, size=LARGE):
    return np.full(size, value, np.float32)


@pytest.mark.parametrize(("servers", "elastic"), [(0, False), (2, True)])
def test_a_load_discards_rounds_that_only_some_have_pushed_to(run_threads, tmp_path, servers, elastic):
    def work(create):
        kv = create(elastic=elastic)
        kv.init("w", full(0))
        kv.init_table("t", 1)
        kv.set_optimizer(gw.optim.SGD(lr=1))
        kv.save(tmp_path / "saved")
        for stale_pushes in (1, 2):
            for _ in range(stale_pushes if kv.rank == 1 else 0):
                kv.push("w", full(100))
                kv.row_sparse_push("t", [5], full(100, (1, 1)))
            kv.load(tmp_path / "saved")
            for step in (1, 2, 3):
                np.testing.assert_array_equal(kv.pushpull("w", full(1)), full(-2 * step))
                kv.row_sparse_push("t", [5], full(1, (1, 1)))
                assert kv.row_sparse_pull("t", [5]).item() == -2 * step
        kv.barrier()

    run_threads(work, servers=servers)


def test_a_read_of_state_holds_up_only_its_own_key(run_threads):
    reading = threading.Event()

    def work(create):
        kv = create()
        kv.init(["w", "other"], [full(0), full(0)])
        kv.set_optimizer(gw.optim.SGD(lr=1, momentum=1))
        if kv.rank == 0:
            kv.push("w", full(1))
            # The read waits for rank 1's push, which comes only after the round of the other key.
            state = in_thread(kv.optimizer_state, "w")
            time.sleep(0.2)
            reading.set()
            np.testing.assert_array_equal(kv.pushpull("other", full(1)), full(-2))
            np.testing.assert_array_equal(state.result(60)["planes"]["momentum_buffer"], full(2))
        else:
            reading.wait()
            kv.pushpull("other", full(1))
            kv.push("w", full(1))
        kv.barrier()

    run_threads(work)


def test_threads_may_read_state_and_save_while_another_trains(local, tmp_path):
    local.init(["w", "other"], [full(0), full(0)])
    local.set_optimizer(gw.optim.SGD(lr=1, momentum=1))
    local.push(["w", "other"], [full(1), full(1)])

    def look():
        for _ in range(20):
            state = local.optimizer_state("w")
            np.testing.assert_array_equal(state["planes"]["momentum_buffer"], full(state["steps"]))
            local.save(tmp_path)

    looking, steps = in_thread(look), 1
    while not looking.done():
        local.pushpull(["w", "other"], [full(1), full(1)])
        steps += 1
    looking.result()
    assert local.optimizer_state("other")["steps"] == steps


def interrupted_saves():
    kv = gw.create("dist_sync")
    kv.init("w", full(1))
    kv.save("saved")

    def saved():
        with gw.create("local") as reader:
            reader.load("saved")
            return reader.pull("w")[0]

    # Each rank in turn is interrupted while it waits for the other, whose only save is the one that counts.
    for early in (0, 1):
        before = saved()
        kv.pushpull("w", full(5 + early))
        if kv.rank == early:
            interrupt_after(0.2)
            with pytest.raises(KeyboardInterrupt):
                kv.save("saved")
            assert saved() == before
            with pytest.raises(gw.ArgumentError, match=r"interrupted.*call save again"):
                kv.pull("w")
            Path(f"interrupted{early}").touch()
        wait_until(Path(f"interrupted{early}").exists, "the interrupt")
        kv.save("saved")
        assert saved() == 2 * (5 + early)

    # Both are interrupted while rank 0 waits for its turn at the folder.
    kv.pushpull("w", full(9))
    with open("saved/.gradwire-lock") as lock:
        if kv.rank == 0:
            fcntl.flock(lock, fcntl.LOCK_EX)
        kv.barrier()
        interrupt_after(0.5)
        with pytest.raises(KeyboardInterrupt):
            kv.save("saved")
        assert saved() == 12
    kv.save("saved")
    assert saved() == 18
    np.testing.assert_array_equal(kv.pushpull("w", full(1)), full(2))


def test_a_handler_can_save_again_after_an_interrupted_save(run_workers):
    run_workers(interrupted_saves)


@pytest.mark.parametrize("theirs", [None, gw.optim.Adam()])
@pytest.mark.parametrize("before_init", [False, True])
def test_an_asynchronous_push_without_the_others_optimizer_changes_nothing(run_threads, theirs, before_init):
    ours = gw.optim.SGD(lr=1, momentum=1)

    def work(create):
        kv = create("dist_async")
        if before_init and kv.rank == 0:
            kv.set_optimizer(ours)
        kv.init("w", full(0))
        kv.init_table("t", 1)
        if kv.rank == 0:
            kv.set_optimizer(ours)
        kv.barrier()
        # The second time, rank 0 has pushed.
        for weight in (0, -1):
            if kv.rank == 1:
                kv.set_optimizer(theirs)
                gradient = full(50)
                for push in (
                    lambda gradient=gradient: kv.pushpull("w", gradient),
                    lambda: kv.row_sparse_push("t", [5], full(50, (1, 1))),
                ):
                    with pytest.raises(gw.MismatchError, match=r"rank 1 pushed with .*rank 0 has set sgd"):
                        push()
                np.testing.assert_array_equal(gradient, full(50))
                np.testing.assert_array_equal(kv.pull("w"), full(weight))
                assert kv.row_sparse_pull("t", [5]).item() == weight
            kv.barrier()
            if kv.rank == 0:
                kv.push("w", full(1))
                kv.row_sparse_push("t", [5], full(1, (1, 1)))
            kv.barrier()
        if kv.rank == 1:
            kv.set_optimizer(ours)
            np.testing.assert_array_equal(kv.pushpull("w", full(1)), full(-6))
        kv.barrier()

    run_threads(work, servers=2)


def test_asynchronous_workers_may_change_optimizer_at_different_times(run_threads):
    def work(create):
        kv = create("dist_async")
        kv.init("w", full(0, 3))
        kv.set_optimizer(gw.optim.SGD(lr=1))
        for turn in (0, 1):
            if kv.rank == turn:
                kv.push("w", full(1, 3))
                kv.set_optimizer(None)
                kv.push("w", full(10, 3))
            kv.barrier()
        np.testing.assert_array_equal(kv.pull("w"), full(18, 3))

    run_threads(work)


def test_a_call_on_memory_that_a_pending_one_uses_is_refused(run_threads):
    refused = threading.Event()

    def work(create):
        kv, x, y = create(), full(1 + create.rank), full(5)
        kv.init(["a", "b"], [full(0), full(0)])
        if kv.rank == 1:
            refused.wait()
        kv.pushpull_async("a", x)
        kv.allreduce_async(y)
        racing = [(kv.pushpull, "a", x), (kv.pull, "b", x), (kv.allreduce, x[:1]), (kv.push, "b", y)]
        for call in [] if kv.rank else racing:
            with pytest.raises(gw.ArgumentError, match="shares memory"):
                call[0](*call[1:])
        refused.set()
        kv.barrier()
        np.testing.assert_array_equal([x, y], [full(3), full(10)])
        # A key's pull may follow its push into the same array.
        kv.push_async("a", x)
        np.testing.assert_array_equal(kv.pull("a", x), full(6))

    run_threads(work)


def test_a_second_broadcast_of_a_key_is_refused(local):
    local.broadcast("k", full(1), None)
    with pytest.raises(gw.ArgumentError, match="'k' has been broadcast"):
        local.broadcast(["other", "k"], [full(2), full(2)], None)
