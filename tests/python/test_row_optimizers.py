"""Optimizers on rows, checked against torch.optim on sparse gradients, and else against their formulas."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import gradwire as gw

HEIGHT, WIDTH, STEPS = 10_000, 9, 12
IDS = np.arange(HEIGHT)


def batch(step, rank):
    random = np.random.default_rng([step, rank])
    count = 0 if step == 5 or (step + rank) % 5 == 4 else 60
    return random.choice(IDS[::99], count), random.standard_normal((count, WIDTH), np.float32)


def on_torch(name, **settings):
    def train(start, updates):
        weight = torch.nn.Parameter(torch.from_numpy(start))
        optimizer = getattr(torch.optim, name)([weight], **settings)
        for ids, rows in updates:
            with torch.sparse.check_sparse_tensor_invariants():
                weight.grad = torch.sparse_coo_tensor(ids[None], rows, start.shape, dtype=weight.dtype)
                optimizer.step()
        return start

    return getattr(gw.optim, name)(**settings), train


def by_formula(optimizer, update):
    """`update` maps the touched rows' weights, gradients and two planes of state to new weights and state."""

    def train(weights, updates):
        first, second = np.zeros_like(weights), np.zeros_like(weights)
        for ids, rows in updates:
            total, at = np.zeros_like(weights), np.unique(ids)
            np.add.at(total, ids, rows)
            weights[at], first[at], second[at] = update(weights[at], total[at], first[at], second[at])
        return weights

    return optimizer, train


def lazy_momentum(weights, gradient, velocity, unused):
    velocity = 0.9 * velocity + 0.5 * gradient + 0.1 * weights
    return weights - 0.1 * velocity, velocity, unused


def row_wise_adagrad(weights, gradient, squares, unused):
    squares = squares + (gradient**2).mean(1, keepdims=True)
    return weights - 0.2 * gradient / (np.sqrt(0.5 + squares) + 1e-3), squares, unused


def ftrl(weights, gradient, z, n):
    # The first proximal term, beta / (2 lr) * (w - start)**2, adds its linear part to z.
    z = np.where(n == 0, -1 / 0.3 * weights, z)
    z = z + gradient - (np.sqrt(n + gradient**2) - np.sqrt(n)) / 0.3 * weights
    n = n + gradient**2
    return -np.sign(z) * np.maximum(abs(z) - 0.5, 0) / ((1 + np.sqrt(n)) / 0.3 + 0.2), z, n


CASES = [
    on_torch("SGD", lr=0.1),
    on_torch("Adagrad"),
    on_torch("Adagrad", lr=0.1, lr_decay=0.05, initial_accumulator_value=0.5, maximize=True),
    on_torch("SparseAdam"),
    on_torch("SparseAdam", lr=0.05, betas=(0.8, 0.9), eps=0.1, maximize=True),
    by_formula(gw.optim.SGD(0.1, momentum=0.9, weight_decay=0.1, rescale_grad=0.5), lazy_momentum),
    by_formula(gw.optim.RowWiseAdagrad(0.2, initial_accumulator_value=0.5, eps=1e-3), row_wise_adagrad),
    by_formula(gw.optim.FTRL(0.3, l1=0.5, l2=0.2), ftrl),
]


@pytest.mark.parametrize(
    ("store_type", "workers", "servers"), [("dist_sync", 2, 0), ("dist_sync", 3, 2), ("dist_async", 1, 3)]
)
def test_keys_and_tables_match_one_process(run_threads, store_type, workers, servers):
    def work(create):
        kv, results = create(store_type), []
        for number, (optimizer, _) in enumerate(CASES):
            keys = [number, f"table {number}"]
            kv.init_table(keys[1], WIDTH, "normal", seed=number)
            start = kv.row_sparse_pull(keys[1], IDS)
            kv.init(number, start)
            kv.set_optimizer(optimizer, keys)
            assert kv.get_optimizer(keys[1]) == optimizer
            for step in range(STEPS):
                ids, rows = batch(step, kv.rank)
                kv.row_sparse_push(keys, [ids, ids], [rows, rows])
            results.append((start, kv.row_sparse_pull(keys, [IDS, IDS])))
        kv.barrier()
        return results

    rounds = [[batch(step, rank) for rank in range(workers)] for step in range(STEPS)]
    updates = [tuple(map(np.concatenate, zip(*pushes, strict=True))) for pushes in rounds]
    for (optimizer, train), (start, trained) in zip(CASES, run_threads(work, workers, servers)[-1], strict=True):
        expected = train(start.astype(np.float64), updates)
        for weights in trained:
            assert_allclose(weights, expected, 1e-5, 1e-5, err_msg=repr(optimizer))
            assert_array_equal(weights[IDS % 99 > 0], start[IDS % 99 > 0])


def test_average_divides_by_every_worker(run_threads):
    def work(create):
        kv = create()
        kv.init_table("table", 1)
        kv.set_optimizer(gw.optim.SGD(1, average=True))
        kv.row_sparse_push("table", [kv.rank, 9], np.full((2, 1), 4, np.float32))
        assert kv.row_sparse_pull("table", [0, 1, 9]).ravel().tolist() == [-2, -2, -4]
        kv.barrier()

    run_threads(work)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_rows_of_16_bits_have_master_weights(local, dtype):
    local.init("k", torch.full((3, 2), 2048, dtype=dtype))
    local.set_optimizer(gw.optim.SGD(0.25))
    for _ in range(64):
        local.row_sparse_push("k", [1], torch.ones(1, 2, dtype=dtype))
    assert local.row_sparse_pull("k", [1, 2], torch.empty(2, 2, dtype=dtype)).tolist() == [[2032] * 2, [2048] * 2]


@pytest.mark.parametrize("dtype", [np.float16, np.float32, np.float64])
def test_row_wise_state_has_one_number_a_row(local, dtype):
    local.init("k", np.zeros((3, 2), dtype))
    local.set_optimizer(gw.optim.RowWiseAdagrad(1, eps=0))
    local.row_sparse_push("k", [1], np.array([[1, 7]], dtype))
    local.push("k", np.array([[2, 2], [0, 0], [4, 4]], dtype))
    state = local.optimizer_state("k")
    assert (state["class"], state["steps"], state["planes"]["sum"].tolist()) == ("rowwise_adagrad", 2, [4, 25, 16])

    state["planes"]["sum"][0] = 7
    local.set_optimizer_state("k", state)
    local.row_sparse_push("k", [0], np.array([[3, 3]], dtype))
    assert_allclose(local.pull("k"), [[-1.75, -1.75], [-0.2, -1.4], [-1, -1]], 1e-3)


@pytest.mark.parametrize("by_rows", [False, True])
def test_ftrl_starts_from_the_weights_that_a_key_has(local, by_rows):
    random = np.random.default_rng(0)
    start = random.standard_normal((5, 3))
    weight = torch.tensor(start, requires_grad=True)
    # With no regularization, FTRL-Proximal is Adagrad whose eps is beta.
    reference = torch.optim.Adagrad([weight], lr=0.1, eps=0.5)
    local.init("w", start)
    local.set_optimizer(gw.optim.FTRL(lr=0.1, beta=0.5))
    for gradient in random.standard_normal((4, 5, 3)) * [0, 1, 1]:
        weight.grad = torch.tensor(gradient)
        reference.step()
        local.row_sparse_push("w", range(5), gradient) if by_rows else local.push("w", gradient)
        np.testing.assert_allclose(local.pull("w"), weight.detach(), rtol=1e-12)
