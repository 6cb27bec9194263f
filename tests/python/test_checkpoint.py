"""Saving and loading: training resumes bit for bit, and other tools and later releases read the files."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import gradwire as gw

VERSION_1 = Path(__file__).parents[1] / "fixtures" / "checkpoint-v1"

MODEL = {
    "large": (np.float32, (300, 1001)),
    "large half": (ml_dtypes.bfloat16, (200_001,)),
    "half": (np.float16, (5, 7)),
    "double": (np.float64, (33,)),
    "scalar": (np.float32, ()),
    "empty": (np.float32, (0, 4)),
    3: (np.float32, (9,)),
    "3": (np.float32, (10,)),
    "no optimizer": (np.float32, (6,)),
}


def noise(key, *seed):
    dtype, shape = MODEL[key]
    uniform = np.random.default_rng([list(MODEL).index(key), *seed]).random(shape, np.float32)
    return np.asarray(uniform - 0.5).astype(dtype)


def set_up(kv):
    for key in MODEL:
        kv.init(key, noise(key))
    kv.set_optimizer(gw.optim.Adam(lr=0.01, average=True))
    kv.set_optimizer(gw.optim.SGD(lr=0.1, momentum=0.9, dampening=0.5), keys=[3])
    kv.set_optimizer(gw.optim.AdamW(lr=0.02, amsgrad=True), keys=["3", "half"])
    kv.set_optimizer(None, keys=["no optimizer"])


def train(kv, steps):
    """Returns the bytes of every key. Workers of an async store take turns, so that its history repeats."""
    for step in steps:
        if step == 5:
            kv.set_learning_rate(0.003, keys=["large"])
        for key in MODEL:
            if kv.type != "dist_async" or step % kv.num_workers == kv.rank:
                kv.push(key, noise(key, step + 1, kv.rank))
        kv.barrier()
    values = {key: kv.pull(key).tobytes() for key in MODEL}
    kv.barrier()
    return values


def differing(got, want):
    return [key for key in want if got[key] != want[key]]


def first_run(mode, folder):
    with gw.create(mode) as straight:
        set_up(straight)
        want = train(straight, range(20))
    with gw.create(mode) as kv:
        set_up(kv)
        train(kv, range(10))
        kv.save(folder)
        assert not differing(train(kv, range(10, 20)), want), "saving changed the store"
        kv.load(folder)
        assert not differing(train(kv, range(10, 20)), want), "loading did not roll the store back"
    return want


def second_run(mode, folder):
    with gw.create(mode) as kv:
        kv.load(folder)
        return train(kv, range(10, 20))


@pytest.mark.parametrize(("mode", "before", "after"), [("dist_sync", 0, 3), ("dist_sync", 2, 1), ("dist_async", 1, 0)])
def test_a_restart_on_other_servers_equals_straight_training(run_workers, tmp_path, mode, before, after):
    want, _ = run_workers(first_run, mode, tmp_path / "checkpoint", servers=before)
    for got in run_workers(second_run, mode, tmp_path / "checkpoint", servers=after):
        assert not differing(got, want)


@pytest.mark.parametrize(
    "optimizer",
    [
        gw.optim.SGD(lr=0.1),
        gw.optim.Adagrad(lr_decay=0.1, initial_accumulator_value=0.5),
        gw.optim.RMSprop(momentum=0.9, centered=True),
        gw.optim.FTRL(l1=0.1),
    ],
    ids=lambda optimizer: type(optimizer).__name__,
)
@pytest.mark.parametrize("saved_at", [0, 2])
def test_every_class_resumes(local, tmp_path, optimizer, saved_at):
    set_up(local)
    local.set_optimizer(optimizer)
    train(local, range(saved_at))
    local.save(tmp_path)
    with gw.create("local") as restored:
        restored.load(tmp_path)
        assert not differing(train(restored, range(2, 4)), train(local, range(2, 4)))


@pytest.mark.parametrize(
    "change", [gw.optim.RMSprop(), gw.optim.Adam(lr=0.5, amsgrad=True), None], ids=["class", "settings", "none"]
)
def test_a_change_of_optimizer_just_before_saving_is_kept(local, tmp_path, change):
    set_up(local)
    train(local, range(2))
    local.set_optimizer(change)
    local.save(tmp_path)
    with gw.create("local") as restored:
        restored.load(tmp_path)
        assert restored.get_optimizer("large") == restored.get_optimizer() == change
        assert not differing(train(restored, range(2, 4)), train(local, range(2, 4)))


def test_load_creates_missing_keys_and_leaves_the_rest(run_threads, local, tmp_path):
    local.set_optimizer(gw.optim.SGD(lr=0.5))
    local.init(["both", "saved only"], [np.full(2, 1.0), np.full(3, 2.0)])
    local.save(tmp_path / "checkpoint")

    def work(create):
        kv = create()
        kv.init(["both", "store only"], [np.zeros(2), np.full(1, 3.0)])
        kv.set_optimizer(gw.optim.Adam())
        kv.push("both", np.ones(2))
        kv.load(tmp_path / "checkpoint" if kv.rank == 0 else tmp_path / "not on this host")
        kv.init(["saved only", "later"], [np.zeros(3), np.zeros(1)])
        assert kv.get_optimizer("store only") == gw.optim.Adam()
        assert_array_equal(kv.pull("store only"), [3])
        return [
            kv.pushpull(key, np.ones(size)).tolist() for key, size in (("both", 2), ("saved only", 3), ("later", 1))
        ]

    assert run_threads(work, workers=3, servers=2) == [[[-0.5] * 2, [0.5] * 3, [-1.5]]] * 3


def test_save_covers_pushes_still_in_flight(run_threads, tmp_path):
    keys = list(range(300))

    def work(create):
        kv = create()
        kv.init(keys, [np.zeros(5, np.int32)] * len(keys))
        handles = [kv.push_async(key, np.full(5, key, np.int32)) for key in keys]
        kv.save(tmp_path / "checkpoint")
        return all(handle.done() for handle in handles)

    assert run_threads(work) == [True, True]
    with gw.create("local") as kv:
        kv.load(tmp_path / "checkpoint")
        assert [kv.pull(key).tolist() for key in keys] == [[2 * key] * 5 for key in keys]


def test_a_key_that_streams_in_several_batches(local, tmp_path):
    start, first, second = np.random.default_rng(0).random((3, 4_300_001), np.float32).astype(ml_dtypes.bfloat16)
    local.init("k", start)
    local.set_optimizer(gw.optim.SGD(lr=0.001, momentum=0.9))
    local.push("k", first)
    local.save(tmp_path)
    with gw.create("local") as restored:
        restored.load(tmp_path)
        got, want = (kv.pushpull("k", second.copy()).view(np.uint16) for kv in (restored, local))
    assert_array_equal(got, want)


def test_an_empty_store_replaces_a_checkpoint(local, tmp_path):
    with gw.create("local") as earlier:
        earlier.init("gone", np.ones(1))
        earlier.save(tmp_path)
    local.save(tmp_path)
    local.load(tmp_path)
    with pytest.raises(gw.ArgumentError, match="gone"):
        local.pull("gone")


@pytest.mark.parametrize("table", [False, True])
def test_a_renamed_key_is_refused_and_a_new_one_is_not(local, tmp_path, table):
    def make(kv, name):
        kv.init_table(name, 3) if table else kv.init(name, np.ones(3))

    for name in ("first", "second"):
        with gw.create("local") as earlier:
            make(earlier, name)
            earlier.save(tmp_path / name)
    with gw.create("local") as renamed:
        make(renamed, "other")
        with pytest.raises(gw.MismatchError, match=r"lacks key .other., but has key .first."):
            renamed.load(tmp_path / "first")
        renamed.save(tmp_path / "unchanged")
    assert b"first" not in next((tmp_path / "unchanged").glob("*.keys.jsonl")).read_bytes()
    local.init("new head", np.full(4, 2.0))
    local.load(tmp_path / "first")
    local.load(tmp_path / "second")
    assert_array_equal(local.pull("new head"), np.full(4, 2.0))


def test_safetensors_reads_the_files(local, tmp_path):
    import torch
    from safetensors.torch import load_file

    dtypes = "float32 float64 float16 bfloat16 int8 uint8 int16 int32 int64".split()  # noqa: SIM905
    tensors = {name: torch.arange(15).reshape(3, 5).to(getattr(torch, name)) for name in dtypes}
    tensors |= {"layer.0/wéight": torch.tensor(1.5), "empty": torch.zeros(0, 2), "3": torch.ones(1)}
    renamed = {3: "3#1", -7: "-7", "__metadata__": "__metadata__#1"}
    tensors |= {key: torch.full((2,), float(i)) for i, key in enumerate(renamed)}
    local.init(list(tensors), list(tensors.values()))
    local.set_optimizer(gw.optim.SGD(lr=0, momentum=0.5), keys=["bfloat16"])
    local.push("bfloat16", torch.ones(3, 5, dtype=torch.bfloat16))
    local.save(tmp_path)

    files = json.loads((tmp_path / "gradwire-checkpoint.json").read_bytes())["files"]
    weights, state = (load_file(tmp_path / files[role]["name"]) for role in ("weights", "state"))
    torch.testing.assert_close(weights, {renamed.get(key, key): tensors[key] for key in tensors}, rtol=0, atol=0)
    want = {"bfloat16/master": tensors["float32"], "bfloat16/momentum_buffer": torch.ones(3, 5)}
    torch.testing.assert_close(state, want, rtol=0, atol=0)
    with gw.create("local") as restored:
        restored.load(tmp_path)
        assert all(torch.equal(restored.pull(key, torch.empty_like(tensors[key])), tensors[key]) for key in tensors)


def test_format_version_1_opens_for_ever(local):
    """The fixture was saved after two pushes of ones. It is never regenerated: a new version gets a new one."""
    local.load(VERSION_1)
    assert local.get_optimizer() == local.get_optimizer("adam") == gw.optim.Adam(lr=0.125)
    assert local.get_optimizer("half/sgd") == gw.optim.SGD(lr=0.25, momentum=0.5)
    assert_array_equal(local.pull(3), np.array([[1, 2], [3, 2**40]], np.int64), strict=True)
    assert_array_equal(local.pull("3"), np.array(7, np.uint8), strict=True)
    assert_array_equal(local.pull("__metadata__"), np.zeros((0, 2), np.float64), strict=True)

    # Under a constant gradient, each step of Adam is its rate, but only with the right moments and step count.
    assert_allclose(local.pushpull("adam", np.ones(3, np.float32)), np.array([1, 2, 3]) - 3 * 0.125, rtol=1e-6)
    # The momentum goes 1, 1.5, 1.75. Near 512 a bfloat16 moves in twos: only the master weights reach 510.9375.
    assert_array_equal(local.pushpull("half/sgd", np.ones(2, ml_dtypes.bfloat16)).astype(float), [-1.0625, 510])
