"""Compression in whole jobs: any number of servers, bytes on the wire, checkpoints and errors."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import gradwire as gw

SHAPE = (200, 1001)


def dithering_ratio(levels):
    """For normal values: a sign and two Elias delta codes, of the gap and the level, for each that is not zero."""
    random = np.random.default_rng(1)
    sizes = np.abs(random.standard_normal((16, 65536)))
    rounded = np.floor(sizes / sizes.max(1, keepdims=True) * levels + random.random(sizes.shape)).ravel()
    places = np.flatnonzero(rounded)
    exponents = np.floor(np.log2([np.diff(places, prepend=-1), rounded[places]]))
    return 32 * sizes.size / (len(places) + (exponents + 2 * np.floor(np.log2(exponents + 1)) + 1).sum())


# Each codec, and how many times smaller than float32 it is.
CODECS = {
    "2bit": ({}, 16),
    "1bit": ({}, 32),
    "onebit": ({"momentum": "nesterov", "ef": "vanilla"}, 32),
    "topk": ({"k": 0.01, "lr": 0.1}, 4 / (6 * 0.01)),
    "randomk": ({"k": 0.02, "seed": 7}, 50),
    "dithering": ({"k": 7, "ef": False}, dithering_ratio(7)),
    "fp16": ({}, 2),
    "bf16": ({"momentum": 0.5}, 2),
    "int8": ({}, 4),
}


def set_up(kv):
    for codec, (params, _) in CODECS.items():
        kv.init(codec, np.zeros(SHAPE, np.float32))
        kv.set_gradient_compression({"type": codec, **params}, [codec])
    kv.init("weights", np.zeros(SHAPE, np.float16))
    kv.set_optimizer(gw.optim.Adam(lr=0.1), ["weights"])
    kv.set_gradient_compression({"type": "topk", "k": 999, "momentum": 0.9}, ["weights", "named"])


def train(kv, steps):
    """The bytes of the last step's results."""
    for step in steps:
        gradient = np.random.default_rng([step, kv.rank]).standard_normal(SHAPE, np.float32)
        results = {codec: kv.pushpull(codec, gradient.copy()) for codec in CODECS}
        results["weights"] = kv.pushpull("weights", gradient.astype(np.float16))
        results["named"] = kv.allreduce(gradient, "mean", "named")
    assert all(result.any() for result in results.values())
    return {key: result.tobytes() for key, result in results.items()}


def differing(results, want):
    return {key for got in results for key in want if got[key] != want[key]}


def test_results_and_checkpoints_do_not_depend_on_the_servers(run_threads, tmp_path):
    def unbroken(create):
        set_up(kv := create())
        return train(kv, range(4))

    def saving(create):
        set_up(kv := create())
        train(kv, range(2))
        kv.save(tmp_path / "checkpoint")
        straight = train(kv, range(2, 4))
        kv.load(tmp_path / "checkpoint")
        assert not differing([train(kv, range(2, 4))], straight), "loading kept later residuals"
        return straight

    def resuming(create):
        (kv := create()).load(tmp_path / "checkpoint")
        return train(kv, range(2, 4))

    want, *others = run_threads(unbroken, 3, 0)
    assert not differing(others, want)
    for work, servers in [(unbroken, 1), (saving, 3), (resuming, 1), (resuming, 0)]:
        assert not differing(run_threads(work, 3, servers), want), f"{work.__name__} on {servers} servers"


def measure():
    kv, value = gw.create("dist_sync"), np.random.default_rng(0).standard_normal(1 << 20, np.float32)

    def ratios(call):
        call()  # The first round also carries the settings.
        before = kv.stats()
        call()
        after = kv.stats()
        return [value.nbytes / (after[name] - before[name]) for name in ("bytes_sent", "bytes_received")]

    kv.init("key", value)
    results = {}
    for codec, (params, _) in CODECS.items():
        kv.set_gradient_compression({"type": codec, **params})
        results[codec] = [
            ratios(lambda: kv.pushpull("key", value.copy())),
            ratios(lambda: (kv.push("key", value), kv.pull("key"))),
            ratios(lambda: kv.allreduce(value.copy(), name="name")),
        ]
    return results


def test_wire_bytes_are_near_the_nominal_ratios(run_workers):
    for results in run_workers(measure, servers=1, env={"GRADWIRE_TRANSPORT": "tcp"}):
        for codec, (_, ratio) in CODECS.items():
            both_ways = [ratio, 1 if codec in ("2bit", "1bit") else ratio]
            np.testing.assert_allclose(results[codec], [both_ways] * 3, rtol=0.1, err_msg=codec)


@pytest.mark.parametrize(
    ("params", "words"),
    [
        ({"type": "zip"}, "zip.*topk"),
        ({"k": 3}, "type"),
        ({"type": "topk", "compressor": "onebit", "k": 1}, "compressor"),
        ({"type": "2bit", "threshold": 0}, "threshold"),
        ({"type": "2bit", "threshold": float("nan")}, "threshold"),
        ({"type": "2bit", "threshold": "high"}, "threshold"),
        ({"type": "2bit", "momentum": 0.9}, "momentum"),
        ({"type": "onebit", "scaling": "maybe"}, "scaling"),
        ({"type": "onebit", "treshold": 1}, "treshold"),
        ({"type": "onebit", "ef": "strawberry"}, "ef"),
        ({"type": "onebit", "momentum": -1}, "momentum"),
        ({"type": "onebit", "lr": -1}, "lr"),
        ({"type": "onebit", "min_bytes": -1}, "min_bytes"),
        ({"type": "topk"}, r"\bk\b"),
        ({"type": "topk", "k": 0}, r"\bk\b"),
        ({"type": "randomk", "k": 2.5}, r"\bk\b"),
        ({"type": "dithering", "k": 0.5}, r"\bk\b"),
        ({"type": "dithering", "k": 2, "partition": "even"}, "partition"),
        ({"type": "dithering", "k": 2, "normalize": "l1"}, "normalize"),
        ({"type": "int8", "block": 0}, "block"),
        ("topk", "dict"),
        ({1: "topk"}, "name must be a str"),
        ({"type": "topk", "k": [1]}, "'k' must be a str, a number or a bool"),
        ({"type": "2bit\0"}, "NUL"),
    ],
)
def test_bad_parameters_change_nothing(local, params, words):
    local.init("w", np.zeros(2, np.float32))
    local.set_gradient_compression({"type": "2bit", "threshold": np.float32(2)})
    local.push("w", np.ones(2, np.float32))
    with pytest.raises(gw.ArgumentError, match=words):
        local.set_gradient_compression(params)
    assert_array_equal(local.pushpull("w", np.ones(2, np.float32)), 2)


@pytest.mark.parametrize("dtype", ["int32", "float64"])
def test_keys_that_cannot_be_compressed(local, dtype):
    local.init(["w", "counter"], [np.zeros(2, np.float32), ones := np.ones(2, dtype)])
    with pytest.raises(gw.ArgumentError, match=f"counter.*{dtype}"):
        local.set_gradient_compression({"type": "2bit"}, ["w", "counter"])
    with pytest.raises(gw.ArgumentError, match="key 7"):
        local.set_gradient_compression({"type": "2bit"}, ["w", 7])
    assert_array_equal(local.pushpull("w", np.ones(2, np.float32)), 1)
    local.set_gradient_compression({"type": "2bit"})
    with pytest.raises(gw.ArgumentError, match=f"counter.*{dtype}"):
        local.push("counter", ones)
    local.set_gradient_compression(None, ["counter"])
    assert_array_equal(local.pushpull("counter", ones * 3), 3)


@pytest.mark.parametrize("other", [None, {"type": "onebit"}, {"type": "topk", "k": 2, "ef": False}], ids=str)
def test_workers_that_disagree_are_told_and_go_on(run_threads, other):
    params, value = {"type": "topk", "k": 1, "ef": False}, np.array([1, -3, 2, 0], np.float32)

    def work(create):
        kv = create()
        kv.init("w", value)
        calls = [lambda: kv.pushpull("w", value.copy()), lambda: kv.allreduce(value.copy(), name="name")]
        kv.set_gradient_compression(other if kv.rank else params)
        for call in calls:
            with pytest.raises(gw.MismatchError, match="topk"):
                call()
        assert_array_equal(kv.pull("w"), value)
        kv.set_gradient_compression(params)
        with pytest.raises(gw.MismatchError):
            kv.allreduce(np.ones(4 + kv.rank, np.float32), name="name")
        for call in calls:
            assert_array_equal(call(), [0, -6, 0, 0])
        kv.barrier()

    run_threads(work)
