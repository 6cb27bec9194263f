"""What error feedback holds back can be flushed, taken back, read and restored."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradwire as gw

SHAPE = (70, 1001)
TOPK = {"type": "topk", "k": 0.01}


def gradient(step, rank):
    return np.random.default_rng([step, rank]).standard_normal(SHAPE, np.float32)


@pytest.mark.parametrize("kind", ["dist_sync", "dist_async"])
@pytest.mark.parametrize("codec", [TOPK, {"type": "2bit"}], ids=["topk", "2bit"])
def test_a_flush_delivers_all_that_was_held_back(run_threads, kind, codec):
    def work(create):
        kv = create(kind)
        kv.init("key", np.zeros(SHAPE, np.float32))
        totals = np.zeros((2, *SHAPE))
        for step in range(5):
            # The second flush would deliver again whatever the first had kept.
            kv.set_gradient_compression({**codec, "flush": step >= 3})
            totals[0] += kv.allreduce(gradient(step, kv.rank), "sum", "named")
            totals[1] += kv.pushpull("key", gradient(step, kv.rank))
        kv.barrier()
        return totals[0], kv.pull("key") if kind == "dist_async" else totals[1]

    want = sum(gradient(step, rank) for step in range(5) for rank in range(2))
    for totals in run_threads(work, 2, 0):
        assert_allclose(totals, [want, want], atol=1e-4)


def start(create, **codec):
    kv = create()
    kv.init("key", np.zeros(SHAPE, np.float32))
    kv.set_gradient_compression({**TOPK, "momentum": 0.5, **codec})
    return kv


def train(kv, steps):
    return [
        [kv.pushpull("key", gradient(step, kv.rank)), kv.allreduce(gradient(step, kv.rank), "mean", "named")]
        for step in steps
    ]


@pytest.mark.parametrize("keeps_copy", [True, False])
def test_undo_takes_back_a_push_or_else_drops_the_residuals(run_threads, keeps_copy):
    def work(create):
        kv, unbroken = start(create, undo=keeps_copy), start(create)
        train(kv, range(2))
        for skipped in (8, 9):
            train(kv, [skipped])
            kv.undo_push(["key", "named"])
        train(unbroken, range(2 if keeps_copy else 0))
        assert_array_equal(train(kv, range(2, 4)), train(unbroken, range(2, 4)))

    run_threads(work, 2, 0)


@pytest.mark.parametrize("codec", [{}, {"type": "randomk", "lr": 0.1}], ids=["topk", "randomk"])
def test_each_workers_residuals_resume_exactly(run_threads, codec):
    def saving(create):
        train(kv := start(create, **codec), range(2))
        assert kv.residual_keys() == {"key": SHAPE, "named": SHAPE}
        return {key: kv.residuals(key) for key in ("key", "named")}, train(kv, range(2, 4))

    def resuming(create):
        saved, want = results[create.rank]
        kv = start(create, **codec)
        # The second time goes back, in a store that has later residuals.
        for _ in range(2):
            for key, data in saved.items():
                kv.set_residuals(key, data)
                kv.set_residuals(key, kv.residuals(key))
            assert_array_equal(train(kv, range(2, 4)), want)

    results = run_threads(saving, 2, 0)
    run_threads(resuming, 2, 2)


def test_one_workers_residuals_count_once_however_many_load_them(run_threads):
    saved = []

    def work(create):
        old, new = start(create, momentum=0), start(create, momentum=0, flush=True)
        # Rank 1 sends zeros, so all that is held back is with rank 0 and the servers.
        sent = old.pushpull("key", gradient(0, 0) * (old.rank == 0))
        if old.rank == 0:
            saved.append(old.residuals("key"))
        old.barrier()
        new.set_residuals("key", saved[0])
        assert_allclose(sent + new.pushpull("key", np.zeros(SHAPE, np.float32)), gradient(0, 0), atol=1e-5)

    run_threads(work, 2, 0)


def test_residuals_that_do_not_fit_are_refused_and_change_nothing(local):
    local.init(["key", "small"], [np.zeros(SHAPE, np.float32), np.zeros(3, np.float32)])
    local.set_gradient_compression(TOPK)
    assert local.residuals("key") == b""
    local.pushpull("key", gradient(0, 0))
    data = local.residuals("key")
    for key, given, error, message in [
        ("small", data, gw.MismatchError, "for another"),
        ("absent", data, gw.ArgumentError, "unknown"),
        ("key", data[:-9], gw.ArgumentError, "damaged"),
        ("key", "text", gw.ArgumentError, "bytes"),
    ]:
        with pytest.raises(error, match=message):
            local.set_residuals(key, given)
    assert local.residuals("key") == data
