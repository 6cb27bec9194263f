"""Optimizers on the servers, checked against torch.optim, and FTRL against its paper."""

import dataclasses
import inspect
import math

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import gradwire as gw

SIZE = 70_001  # Two chunks, so a key spans two servers.
STEPS = 100
START = np.random.default_rng(0).standard_normal(SIZE, np.float32)
NOISE = np.random.default_rng(1).standard_normal(SIZE + 4096, np.float32)
TORCH_CLASSES = ["SGD", "Adam", "AdamW", "Adagrad", "RMSprop"]

VARIANTS = [
    *((name, {}) for name in TORCH_CLASSES),
    ("SGD", {"lr": 0.01, "momentum": 0.9}),
    ("SGD", {"lr": 0.01, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    ("SGD", {"lr": 0.01, "momentum": 0.8, "nesterov": True, "weight_decay": 0.01, "maximize": True}),
    ("Adam", {"lr": 0.01, "betas": (0.8, 0.9), "eps": 1e-3, "weight_decay": 0.1}),
    ("Adam", {"lr": 0.01, "betas": (0.3, 0.9), "amsgrad": True, "maximize": True}),
    ("Adam", {"lr": 0.01, "weight_decay": 0.1, "decoupled_weight_decay": True}),
    ("AdamW", {"lr": 0.01, "betas": (0.9, 0.95), "weight_decay": 0.2, "amsgrad": True}),
    ("Adagrad", {"lr": 0.1, "lr_decay": 0.05, "weight_decay": 0.1, "initial_accumulator_value": 0.5, "maximize": True}),
    ("RMSprop", {"alpha": 0.9, "eps": 1e-3, "weight_decay": 0.1, "maximize": True}),
    ("RMSprop", {"lr": 1e-3, "momentum": 0.9, "centered": True}),
]


@pytest.fixture(autouse=True, scope="module")
def _one_torch_thread():
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def gradient(step, rank):
    first = 17 * step + 2000 * rank
    return NOISE[first : first + SIZE]


def total(step):
    return gradient(step, 0) + gradient(step, 1)


class Reference:
    """One tensor under torch.optim."""

    def __init__(self, name, start=START, **settings):
        self.weight = torch.tensor(start)
        self.optimizer = getattr(torch.optim, name)([self.weight], **settings)
        self.settings = self.optimizer.param_groups[0]

    def run(self, steps, gradient_of=total):
        for step in steps:
            self.weight.grad = torch.tensor(gradient_of(step))
            self.optimizer.step()
        return self.weight.numpy().copy()


def train(kv, steps, key="w"):
    for step in steps:
        kv.push(key, gradient(step, kv.rank))
    return kv.pull(key)


def assert_trained(results, expected):
    for result in results:
        assert_allclose(result, expected, rtol=1e-5, atol=1e-5)
        assert_array_equal(result, results[0])


@pytest.mark.parametrize(("name", "settings"), VARIANTS, ids=[f"{name}-{'-'.join(given)}" for name, given in VARIANTS])
def test_matches_torch(run_threads, name, settings):
    def work(create):
        kv = create()
        kv.init("w", START)
        kv.set_optimizer(getattr(gw.optim, name)(**settings))
        weights = train(kv, range(STEPS))
        assert 0 < kv.stats()["stored_bytes"] < START.nbytes
        return weights

    assert_trained(run_threads(work), Reference(name, **settings).run(range(STEPS)))


@pytest.mark.parametrize("settings", [{}, {"lr": 0.5, "beta": 0.3, "l1": 6.0, "l2": 0.7}], ids=["plain", "sparse"])
def test_ftrl_matches_its_paper(run_threads, settings):
    """Algorithm 1 of McMahan et al., "Ad Click Prediction: a View from the Trenches"."""
    ftrl = gw.optim.FTRL(**settings)
    w, z, n = np.zeros((3, SIZE))
    for step in range(STEPS):
        g = total(step).astype(float)
        z += g - (np.sqrt(n + g * g) - np.sqrt(n)) / ftrl.lr * w
        n += g * g
        w = np.where(abs(z) <= ftrl.l1, 0, -(z - np.sign(z) * ftrl.l1) / ((ftrl.beta + np.sqrt(n)) / ftrl.lr + ftrl.l2))

    def work(create):
        kv = create()
        kv.init("w", np.zeros(SIZE, np.float32))
        kv.set_optimizer(ftrl)
        return train(kv, range(STEPS))

    results = run_threads(work, servers=2)
    assert_trained(results, w)
    assert not results[0][abs(z) < ftrl.l1 - 1e-3].any()


def test_rescale_average_and_float64(run_threads):
    def work(create):
        kv = create()
        kv.set_optimizer(gw.optim.Adam(0.01, eps=1.0, rescale_grad=0.25, average=True))
        kv.init("w", START.astype(float))
        for step in range(20):
            kv.push("w", gradient(step, kv.rank).astype(float))
        return kv.pull("w")

    reference = Reference("Adam", START.astype(float), lr=0.01, eps=1.0)
    expected = reference.run(range(20), lambda step: (gradient(step, 0).astype(float) + gradient(step, 1)) / 8)
    assert_allclose(run_threads(work), [expected] * 2, rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("store_type", ["dist_sync", "dist_async"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_16_bit_keys_have_float32_masters(run_threads, store_type, dtype):
    lr = 2.0**-14  # One step is too small to move a 16-bit 1.

    def work(create):
        kv, ones = create(store_type), torch.ones(SIZE, dtype=dtype)
        kv.init("w", ones)
        kv.set_optimizer(gw.optim.SGD(lr))
        for _ in range(STEPS):
            kv.push("w", ones)
        kv.barrier()
        return kv.pull("w", torch.empty_like(ones))

    for weights in run_threads(work):
        assert torch.equal(weights, torch.full((SIZE,), 1 - 2 * STEPS * lr).to(dtype))
        assert weights[0] < 1


def test_key_groups_and_later_keys(run_threads):
    def work(create):
        kv = create()
        kv.init(["w", "bias", 3], [START] * 3)
        kv.set_optimizer(gw.optim.Adam(0.01))
        kv.set_optimizer(gw.optim.SGD(0.1, 0.5), keys="bias")
        kv.set_optimizer(None, keys=[3])
        kv.set_optimizer(gw.optim.FTRL(), keys=[])
        kv.init("late", START)
        adam, sgd = gw.optim.Adam(0.01), gw.optim.SGD(0.1, 0.5)
        assert [kv.get_optimizer(key) for key in (None, "w", "late", "bias", 3)] == [adam, adam, adam, sgd, None]
        return [train(kv, range(5), key) for key in ("w", "late", "bias", 3)]

    adam, sgd = Reference("Adam", lr=0.01).run(range(5)), Reference("SGD", lr=0.1, momentum=0.5).run(range(5))
    assert_trained(run_threads(work, servers=2), [adam, adam, sgd, total(4)])


def test_new_settings_keep_state_and_a_new_class_resets_it(run_threads):
    def work(create):
        kv = create()
        kv.init("w", START)
        phases = [gw.optim.Adam(0.01), gw.optim.Adam(0.03, (0.7, 0.9)), gw.optim.AdamW(0.01), gw.optim.Adam(0.01)]
        for phase, optimizer in enumerate(phases):
            kv.set_optimizer(optimizer)
            weights = train(kv, range(5 * phase, 5 * phase + 5))
        return weights

    adam = Reference("Adam", lr=0.01)
    adam.run(range(5))
    adam.settings.update(lr=0.03, betas=(0.7, 0.9))
    expected = Reference("AdamW", adam.run(range(5, 10)), lr=0.01).run(range(10, 15))
    assert_trained(run_threads(work), Reference("Adam", expected, lr=0.01).run(range(15, 20)))


def test_a_zero_learning_rate_freezes_weights_at_exactly_that_step(run_threads):
    def work(create):
        kv = create()
        kv.init("w", START)
        kv.set_optimizer(gw.optim.Adam(0.01))
        pulls = []
        for step in range(10):  # Nothing waits, so the change overtakes pushes that are still queued.
            if step == 5:
                kv.set_learning_rate(0)
            pulls.append(kv.pushpull_async("w", gradient(step, kv.rank), np.empty_like(START)))
        return [pull.wait() for pull in pulls]

    results, reference = run_threads(work, servers=2), Reference("Adam", lr=0.01)
    assert_trained([history[:5] for history in results], [reference.run([step]) for step in range(5)])
    assert_array_equal(results[0][5:], [results[0][4]] * 5)


def test_a_cosine_schedule_with_two_groups(run_threads):
    peaks, steps = {"body": 0.1, "head": 0.01}, 30

    def work(create):
        kv = create()
        kv.init(list(peaks), [START] * 2)
        kv.set_optimizer(gw.optim.SGD(momentum=0.9))
        for step in range(steps):
            for key, peak in peaks.items():
                kv.set_learning_rate(peak * (1 + math.cos(math.pi * step / steps)) / 2, keys=[key])
                kv.push(key, gradient(step, kv.rank))
        return kv.pull(list(peaks))

    weights = [torch.tensor(START) for _ in peaks]
    groups = [{"params": [weight], "lr": peak} for weight, peak in zip(weights, peaks.values(), strict=True)]
    optimizer = torch.optim.SGD(groups, momentum=0.9)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
    for step in range(steps):
        for weight in weights:
            weight.grad = torch.tensor(total(step))
        optimizer.step()
        schedule.step()
    assert_trained(run_threads(work, servers=2), torch.stack(weights).numpy())


def test_async_sgd_with_one_worker_is_local_sgd(run_threads):
    def work(create):
        kv = create("dist_async")
        kv.init("w", START)
        kv.set_optimizer(gw.optim.SGD(0.01, 0.9))
        return train(kv, range(STEPS))

    expected = Reference("SGD", lr=0.01, momentum=0.9).run(range(STEPS), lambda step: gradient(step, 0))
    assert_trained(run_threads(work, workers=1, servers=2), expected)


@pytest.mark.parametrize("other", [gw.optim.Adam(0.02), gw.optim.SGD(0.01), None], ids=["setting", "class", "none"])
def test_disagreeing_settings_fail_everyone_and_change_nothing(run_threads, other):
    def work(create):
        kv, agreed = create(), gw.optim.Adam(0.01)
        kv.init("w", START)
        kv.set_optimizer(agreed)
        before = train(kv, range(3))
        kv.set_optimizer(other if kv.rank else agreed)
        with pytest.raises(gw.MismatchError, match=r"""['"]w['"]"""):
            kv.pushpull("w", gradient(50, kv.rank), np.empty_like(START))
        assert_array_equal(kv.pull("w"), before)
        kv.set_optimizer(agreed)
        return train(kv, range(3, 6))

    assert_trained(run_threads(work, servers=2), Reference("Adam", lr=0.01).run(range(6)))


@pytest.mark.parametrize("name", [*TORCH_CLASSES, "SparseAdam"])
def test_arguments_are_torchs(name):
    def described(kind, *left_out):
        found = [one for one in inspect.signature(kind).parameters.values() if one.name not in left_out]
        return {one.name: one.default for one in found}, [one.name for one in found if one.kind != one.KEYWORD_ONLY]

    ours = described(getattr(gw.optim, name).__init__, "self", "rescale_grad", "average", "max_grad_norm")
    assert ours == described(getattr(torch.optim, name), "params")


def test_settings_come_back_as_they_were_set(local):
    assert local.get_optimizer() is None
    for optimizer in [getattr(gw.optim, name)(**settings) for name, settings in VARIANTS] + [gw.optim.FTRL(l1=2)]:
        local.set_optimizer(optimizer)
        assert local.get_optimizer() == optimizer
        local.set_learning_rate(torch.tensor(0.5))
        assert local.get_optimizer() == dataclasses.replace(optimizer, lr=0.5)
    local.set_optimizer(gw.optim.Adam(np.float32(0.25), fused=True, foreach=False))
    assert local.get_optimizer() == gw.optim.Adam(0.25)


class Lookahead(gw.optim.SGD):
    pass


class Lamb:
    lr = 0.1


def test_bad_optimizers_are_refused_at_once_and_change_nothing(local):
    local.init(["w", "counts"], [np.ones(3, np.float32), np.ones(3, np.int32)])
    local.set_optimizer(gw.optim.SGD(0.5), keys="w")
    for optimizer, keys, message in [
        (Lookahead(0.1), None, "Lookahead"),
        (Lamb(), None, "Lamb"),
        (torch.optim.Adam([torch.ones(1)]), None, r"torch\.optim\.adam\.Adam"),
        (gw.optim.Adam, None, "pass an instance"),
        (gw.optim.SGD(-1), None, "lr"),
        (gw.optim.SGD(math.nan), None, "lr"),
        (gw.optim.SGD("0.1"), None, "lr must be a number"),
        (gw.optim.SGD(nesterov=True), None, "(?i)nesterov"),
        (gw.optim.Adam(betas=0.9), None, "two numbers"),
        (gw.optim.Adam(betas=(0.9, 1.0)), None, "beta"),
        (gw.optim.Adam(), ["w", "missing"], "missing"),
        (gw.optim.Adam(), ["w", "counts"], "counts"),
    ]:
        with pytest.raises(gw.ArgumentError, match=message):
            local.set_optimizer(optimizer, keys)
    with pytest.raises(gw.ArgumentError):
        local.set_learning_rate(-1, "w")
    with pytest.raises(gw.ArgumentError, match="takes no params"):
        gw.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=0.1)
    assert_array_equal(local.pushpull("w", np.ones(3, np.float32)), [0.5] * 3)


def test_max_grad_norm_is_torchs_clipping_of_the_mean(run_threads, tmp_path):
    with pytest.raises(gw.ArgumentError, match=r"global_clipnorm.*pass max_grad_norm"):
        gw.optim.SGD(0.1, global_clipnorm=1.0)
    optimizer, cut = gw.optim.AdamW(0.1, eps=0.1, average=True, max_grad_norm=10.0), [7]
    weights = [torch.tensor(part) for part in np.split(START, cut)]
    reference = torch.optim.AdamW(weights, 0.1, eps=0.1)
    for step in range(3):
        for weight, part in zip(weights, np.split(total(step) / 2, cut), strict=True):
            weight.grad = torch.tensor(part)
        assert torch.nn.utils.clip_grad_norm_(weights, 10.0) > 10
        reference.step()

    def work(create):
        kv = create()
        kv.init(["a", "b"], np.split(START, cut))
        kv.set_optimizer(optimizer)
        for step in range(3):
            kv.push(["a", "b"], np.split(gradient(step, kv.rank), cut))
            kv.save(tmp_path)
            kv.load(tmp_path)
        assert kv.get_optimizer("a") == optimizer
        trained, some = kv.pull(["a", "b"]), np.split(gradient(0, kv.rank), cut)[0]
        with pytest.raises(gw.ArgumentError, match=r'holds key "a" until this worker has pushed key "b"'):
            kv.pushpull("a", some)
        kv.push("a", some)
        with pytest.raises(gw.ArgumentError, match="send_barrier"):
            kv.pull("a")
        kv.save(tmp_path)
        assert np.all(kv.pull("a") != trained[0])
        assert np.array_equal(kv.pull("b"), trained[1])
        return np.concatenate(trained)

    assert_trained(run_threads(work, servers=2), torch.cat(weights).numpy())
