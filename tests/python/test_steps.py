"""send_barrier and fetch_barrier: skipped rounds, and sending while the backward pass runs."""

import copy
import threading
import time

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import gradwire as gw

ONES = np.ones(70_001, np.float32)


@pytest.mark.parametrize("servers", [0, 2])
def test_a_skipped_round_counts_as_zeros(run_threads, servers):
    def work(create):
        kv = create()
        kv.init(["all", "odd", "twice", "never"], [8 * ONES] * 4)
        kv.set_optimizer(gw.optim.SGD(1, average=True))
        kv.set_optimizer(gw.optim.SGD(1, weight_decay=0.5), keys="never")
        for step in range(4):
            kv.push_async("all", ONES)
            if kv.rank == 1 and step % 2:
                kv.push_async("odd", ONES)
            for _ in range(1 + kv.rank):
                kv.push_async("twice", ONES)
            kv.send_barrier()
            expected = {"all": 7 - step, "odd": 8 - (step + 1) // 2 / 2, "twice": 6.5 - 1.5 * step, "never": 8}
            outs = {key: np.zeros(2 * ONES.size, np.float32)[::2] for key in expected}  # Strided, so staged.
            for key, out in outs.items():
                kv.pull_async(key, out)
            kv.fetch_barrier()
            for key, out in outs.items():
                assert_array_equal(out, expected[key] * ONES, f"{key} at step {step}")
        kv.barrier()

    run_threads(work, servers=servers)


def test_send_barrier_waits_for_no_other_worker_but_the_next_pull_does(run_threads):
    ended = threading.Event()

    def work(create):
        kv = create()
        kv.init("k", 0 * ONES)
        if kv.rank == 1:
            assert ended.wait(60)
            kv.push("k", 5 * ONES)
        kv.send_barrier()
        pull = kv.pull_async("k")
        if kv.rank == 0:
            with pytest.raises(gw.TimeoutError):
                pull.wait(0.2)
            ended.set()
        kv.fetch_barrier()
        assert pull.done()
        return pull.wait()

    assert_array_equal(run_threads(work), [5 * ONES] * 2)


def test_fetch_barrier_raises_a_dropped_failure_once(run_threads):
    def work(create):
        kv = create()
        kv.init("k", ONES)
        kv.set_optimizer(gw.optim.SGD(1 + kv.rank))
        kv.pushpull_async("k", ONES.copy())
        with pytest.raises(gw.MismatchError):
            kv.fetch_barrier()
        kv.fetch_barrier()
        return kv.pull("k")

    assert_array_equal(run_threads(work), [ONES] * 2)


def test_sending_overlaps_the_backward_pass(run_threads):
    keys, width, updated_at = 500, 16, {}
    torch.manual_seed(0)
    model = torch.nn.Sequential(*(torch.nn.Linear(width, width, bias=False) for _ in range(keys)))
    for weight in model.parameters():
        torch.nn.init.orthogonal_(weight)
    inputs = torch.randn(2, 4, width)

    def updater(key, offset, gradient, value):
        value -= gradient
        updated_at[key] = time.monotonic()

    def work(create):
        kv, replica, computed_at = create(), copy.deepcopy(model), {}
        weights = list(replica.parameters())
        key_of = {weight: key for key, weight in enumerate(weights)}
        kv.init(range(keys), weights)

        def on_gradient(weight):
            key = key_of[weight]
            computed_at[key] = time.monotonic()
            kv.push_async(key, weight.grad, priority=-key)
            # Two layers are as heavy as this machine's load requires. They never call the store.
            while key in (100, 300) and len(updated_at) < keys - key and time.monotonic() < computed_at[key] + 20:
                torch.ones(64, 64) @ torch.ones(64, 64)
                time.sleep(0.002)

        for weight in weights:
            weight.register_post_accumulate_grad_hook(on_gradient)
        replica(inputs[kv.rank]).sum().backward()
        kv.send_barrier()
        kv.pull_async(range(keys), weights)
        kv.fetch_barrier()
        return computed_at, torch.stack(weights).detach()

    results = run_threads(work, servers=1, updater=updater)
    model(inputs).sum().backward()
    expected = torch.stack([weight - weight.grad for weight in model.parameters()]).detach()
    for computed_at, weights in results:
        assert max(updated_at[key] for key in range(300, keys)) < computed_at[299]
        assert max(updated_at[key] for key in range(100, keys)) < computed_at[99]
        torch.testing.assert_close(weights, expected, rtol=1e-4, atol=1e-4)
