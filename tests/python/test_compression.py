"""Each codec's results over several rounds, against NumPy."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradwire as gw

CHUNK, WORKERS, ROUNDS = 4096, 3, 5
SMALL, LARGE = 1000, 2 * CHUNK + 1024
F32 = np.float32


def two_bit(values, threshold=0.5):
    return F32(threshold) * (np.sign(values) * (np.abs(values) >= F32(threshold)))


def one_bit(values, threshold=0.5):
    return np.where(values > F32(threshold), F32(1), F32(-1))


def signs(values, scaling=True):
    scale = F32(np.abs(values).mean(dtype=np.float64) if scaling else 1)
    return np.where(values >= 0, scale, -scale)


def largest(values, k):
    kept = np.argsort(-np.abs(values), kind="stable")[: int(k if k >= 1 else k * len(values))]
    sent = np.zeros_like(values)
    sent[kept] = values[kept]
    return sent


def int8(values, block=256):
    blocks = np.split(values, range(block, len(values), block))
    steps = [np.abs(one).max() / F32(127) for one in blocks]
    return np.concatenate([np.rint(one / step) * step for one, step in zip(blocks, steps, strict=True)])


# For each type: what arrives for a chunk, and whether error feedback is on by default.
CODECS = {
    "2bit": (two_bit, True),
    "1bit": (one_bit, True),
    "onebit": (signs, True),
    "topk": (largest, True),
    "int8": (int8, True),
    "fp16": (lambda values: values.astype(np.float16).astype(F32), False),
    "bf16": (lambda values: values.astype(ml_dtypes.bfloat16).astype(F32), False),
}


class Sender:
    """One end's state for one key."""

    def __init__(self, type, ef=None, momentum=0, **own):
        codec, feedback = CODECS[type]
        self.codec, self.mu = lambda values: codec(values, **own), F32(momentum)
        self.feedback = feedback if ef is None else ef
        self.residuals, self.velocities = {}, {}

    def send(self, values):
        return np.concatenate([self.chunk(at, values[at : at + CHUNK]) for at in range(0, len(values), CHUNK)])

    def chunk(self, at, values):
        if not np.isfinite(values).all():
            return values
        self.velocities[at] = self.mu * self.velocities.get(at, F32(0)) + values
        values = values + self.mu * self.velocities[at] + self.residuals.get(at, F32(0))
        sent = self.codec(values)
        if self.feedback:
            self.residuals[at] = values - sent
        return sent


class Model:
    def __init__(self, params, both_ways=True):
        self.workers = [Sender(**params) for _ in range(WORKERS)]
        both_ways = both_ways and params["type"] not in ("2bit", "1bit")
        self.server = Sender(**params | {"momentum": 0}) if both_ways else None

    def round(self, gradients, divisor=1):
        total = sum(worker.send(one.astype(F32)) for worker, one in zip(self.workers, gradients, strict=True))
        total /= F32(divisor)
        return self.server.send(total) if self.server else total


def gradient(step, rank, size=SMALL, dtype=F32):
    return np.random.default_rng([step, rank]).standard_normal(size, F32).astype(dtype)


def gradients(step, *form):
    return [gradient(step, rank, *form) for rank in range(WORKERS)]


def sums(params, *form, both_ways=True, divisor=1):
    model = Model(params, both_ways)
    return np.array([model.round(gradients(step, *form), divisor) for step in range(ROUNDS)])


def agreed(results):
    assert len({np.asarray(result).tobytes() for result in results}) == 1, "the workers' bytes differ"
    return np.asarray(results[0])


def label(params):
    return " ".join(map(str, params.values()))


CASES = [
    {"type": "2bit"},
    {"type": "2bit", "threshold": 1.3},
    {"type": "1bit"},
    {"type": "1bit", "threshold": 0},
    {"type": "onebit"},
    {"type": "onebit", "scaling": False, "ef": False},
    {"type": "onebit", "momentum": 0.9},
    {"type": "topk", "k": 0.125},
    {"type": "topk", "k": 7, "ef": False},
    {"type": "topk", "k": 50, "momentum": 0.5},
    {"type": "int8"},
    {"type": "int8", "block": 64, "ef": False},
    {"type": "fp16"},
    {"type": "bf16"},
    {"type": "bf16", "ef": True},
]


@pytest.mark.parametrize("params", CASES, ids=label)
def test_every_kind_of_call(run_threads, params):
    def work(create):
        kv, results = create(), []
        kv.set_gradient_compression(params)
        kv.init(["together", "apart"], [gradient(9, 0)] * 2)
        assert_array_equal(kv.pull("apart"), gradient(9, 0))
        for step in range(ROUNDS):
            mine = gradient(step, kv.rank)
            mean = kv.allreduce_async(mine.copy(), "mean", "mean")
            kv.push("apart", mine)
            together = kv.pushpull("together", mine, np.empty_like(mine))
            assert_array_equal(mine, gradient(step, kv.rank))
            results.append([together, kv.pull("apart"), kv.allreduce(mine, name="sum"), mean.wait()])
        return results

    expected = [sums(params)] * 3 + [sums(params, divisor=WORKERS)]
    assert_allclose(agreed(run_threads(work, WORKERS)).swapaxes(0, 1), expected, atol=1e-5)


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_16_bit_values_have_float32_residuals(run_threads, dtype):
    params = {"type": "onebit"}

    def work(create):
        kv = create()
        kv.set_gradient_compression(params)
        kv.init("w", np.zeros(SMALL, dtype))
        values = ([gradient(step, kv.rank, SMALL, dtype) for _ in range(2)] for step in range(ROUNDS))
        return [[kv.pushpull("w", first), kv.allreduce(second, name="sum")] for first, second in values]

    for results in agreed(run_threads(work, WORKERS)).swapaxes(0, 1):
        assert_array_equal(results.astype(F32), sums(params, SMALL, dtype).astype(dtype).astype(F32))


@pytest.mark.parametrize("params", [{"type": "2bit"}, {"type": "topk", "k": 50, "momentum": 0.5}], ids=label)
def test_weights_come_back_whole(run_threads, params):
    """From a server's optimizer, and from an asynchronous store, whose named allreduce is still a round."""

    def work(create):
        results = []
        for kv, rate in [(create(), 0.5), (create("dist_async"), 0.5), (create("dist_async"), None)]:
            kv.init("w", np.ones(SMALL, F32))
            kv.set_optimizer(rate and gw.optim.SGD(lr=rate))
            kv.set_gradient_compression(params)
            for step in range(ROUNDS):
                kv.push("w", gradient(step, kv.rank))
            kv.barrier()
            results.append(kv.pull("w"))
        return results + [kv.allreduce(gradient(step, kv.rank), name="sum") for step in range(ROUNDS)]

    total = sums(params, both_ways=False).sum(0)
    expected = [1 - total / 2, 1 - total / 2, 1 + total, *sums(params)]
    assert_allclose(agreed(run_threads(work, WORKERS)), expected, atol=1e-4)


def test_a_new_rate_rescales_residuals_and_a_new_codec_drops_them(run_threads):
    params, rates = {"type": "topk", "k": 50}, [1, 1, 0.25, 0.5, 0.5]

    def work(create):
        kv, results = create(), []
        kv.init("w", np.zeros(SMALL, F32))
        for step, rate in enumerate(rates):
            kv.set_gradient_compression(params | {"lr": rate})
            results.append(kv.pushpull("w", gradient(step, kv.rank)))
        kv.set_gradient_compression({"type": "onebit"})
        return [*results, kv.pushpull("w", gradient(0, kv.rank))]

    model, expected = Model(params), []
    for step, rate in enumerate(rates):
        for sender in (*model.workers, model.server) if step else ():
            sender.residuals[0] *= rates[step - 1] / rate
        expected.append(model.round(gradients(step)))
    assert_allclose(agreed(run_threads(work, WORKERS)), [*expected, sums({"type": "onebit"})[0]], atol=1e-5)


@pytest.mark.parametrize("poison", [np.inf, -np.inf, np.nan])
@pytest.mark.parametrize("params", [{"type": "2bit"}, {"type": "topk", "k": 1 / 64, "momentum": 0.5}], ids=label)
def test_a_chunk_that_is_not_finite_arrives_and_leaves_no_trace(run_threads, params, poison):
    def poisoned(step, rank):
        values = gradient(step, rank, LARGE)
        if (step, rank) == (1, 2):
            values[CHUNK + 5] = poison
        return values

    def work(create):
        kv = create()
        kv.set_gradient_compression(params)
        kv.init("w", np.zeros(LARGE, F32))
        return [kv.pushpull("w", poisoned(step, kv.rank)) for step in range(4)]

    results, model = agreed(run_threads(work, WORKERS)), Model(params)
    assert_array_equal(results[~np.isfinite(results)], [poison])
    assert_array_equal(results, [model.round([poisoned(step, rank) for rank in range(WORKERS)]) for step in range(4)])


def one_way(params, values):
    """What a server decodes from each push."""
    with gw.create("dist_async") as kv:
        kv.set_gradient_compression(params)
        kv.init("w", total := np.zeros_like(values[0]))
        results = []
        for value in values:
            results.append(kv.pushpull("w", value, np.empty_like(value)))
            kv.set_optimizer_state("w", {"class": "", "steps": 0, "planes": {}}, total)
        return np.array(results)


def test_randomk_sends_k_corrected_values_from_new_places():
    values = [gradient(step, 0) for step in range(200)]
    results, residual = one_way({"type": "randomk", "k": 100, "seed": 1}, values), 0
    for value, sent in zip(values, results, strict=True):
        corrected, kept = value + residual, sent != 0
        assert 85 <= kept.sum() <= 100
        assert_array_equal(sent[kept], corrected[kept])
        residual = corrected - sent
    assert (results != 0).any(0).all()
    assert_array_equal(one_way({"type": "randomk", "k": 100, "seed": 1}, values[:2]), results[:2])
    assert (one_way({"type": "randomk", "k": 100, "seed": 2}, values[:2]) != results[:2]).any()


@pytest.mark.parametrize("normalize", ["max", "l2"])
@pytest.mark.parametrize(
    ("partition", "levels"), [("linear", [0, 1 / 4, 2 / 4, 3 / 4, 1]), ("natural", [0, 1 / 8, 1 / 4, 1 / 2, 1])]
)
def test_dithering_rounds_to_a_neighboring_level_without_bias(partition, levels, normalize):
    value, draws = gradient(0, 0, 50), 400
    results = one_way({"type": "dithering", "k": 4, "partition": partition, "normalize": normalize}, [value] * draws)
    levels = np.array(levels) * np.linalg.norm(value, np.inf if normalize == "max" else 2)
    above = np.searchsorted(levels, np.abs(value)).clip(1, 4)
    low, high = np.sign(value) * levels[above - 1], np.sign(value) * levels[above]
    assert (np.isclose(results, low) | np.isclose(results, high)).all()
    assert (np.abs(results.mean(0) - value) < 2.5 * np.abs(high - low) / np.sqrt(draws)).all()


def test_what_is_below_min_bytes_travels_whole_with_its_momentum(run_threads):
    params = {"type": "onebit", "momentum": 0.5, "min_bytes": 4 * SMALL + 1}

    def work(create):
        kv, results = create(), []
        kv.set_gradient_compression(params)
        kv.set_gradient_compression(params, ["listed"])
        kv.init("w", np.zeros(SMALL, F32))
        for step in range(ROUNDS):
            pushed, *reduced = (gradient(step, kv.rank) for _ in range(3))
            results.append([kv.pushpull("w", pushed), *map(kv.allreduce, reduced, ["sum"] * 2, ["listed", "metric"])])
        return results

    velocity, expected = 0, []
    for total in (sum(gradients(step)) for step in range(ROUNDS)):
        velocity = velocity / 2 + total
        expected.append([total + velocity / 2, total + velocity / 2, total])
    assert_allclose(agreed(run_threads(work, WORKERS)), expected, atol=1e-5)


def test_what_is_left_whole(local):
    value = gradient(0, 0)
    local.init(["large", "small", "other"], [value, value[:10], value])
    local.init("rows", np.zeros((10, 100), F32))
    local.set_gradient_compression({"compressor": "onebit", "min_bytes": 41}, ["large", "small", "rows", "name"])
    local.row_sparse_push("rows", np.arange(10), value.reshape(10, 100))
    assert_array_equal(local.pull("rows").ravel(), value)
    for key, size in [("small", 10), ("other", SMALL)]:
        assert_array_equal(local.pushpull(key, value[:size].copy()), value[:size])
    assert_allclose(local.pushpull("large", value.copy()), signs(value), rtol=1e-6)
    assert_allclose(local.allreduce(value.copy(), name="name"), signs(value), rtol=1e-6)
    local.set_gradient_compression({"type": "onebit"})
    for op, name, dtype in [("sum", None, F32), ("max", "max", F32), ("sum", "double", np.float64)]:
        assert_array_equal(local.allreduce(value.astype(dtype), op, name), value)
    local.set_gradient_compression({"type": "float16"})
    assert_array_equal(local.pushpull("large", value * 1e5), value * 1e5)
    local.set_gradient_compression(None)
    assert_array_equal(local.pushpull("large", value.copy()), value)
