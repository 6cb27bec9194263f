"""What a store takes as keys and values, and what it refuses."""

import array
import gc
import pickle
import tracemalloc
import weakref

import ml_dtypes
import numpy as np
import pytest
import torch
from harness import wait_until
from numpy.testing import assert_array_equal

import gradwire as gw

DTYPES = ["float32", "float64", "float16", "bfloat16", "int8", "uint8", "int16", "int32", "int64", "bool"]


def numbers():
    return np.arange(12, dtype=np.float32).reshape(3, 4)


def unaligned():
    return np.zeros(49, np.uint8)[1:].view(np.float32).reshape(3, 4)


class OnlyDLPack:
    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack__(self, **options):
        return self.tensor.__dlpack__(**options)


class OldDLPack(OnlyDLPack):
    def __dlpack__(self):
        return self.tensor.__dlpack__()


LAYOUTS = {
    "fortran": lambda: np.zeros((3, 4), np.float32, order="F"),
    "strided": lambda: np.zeros((6, 8), np.float32)[::2, ::2],
    "reversed": lambda: np.zeros((3, 4), np.float32)[::-1, ::-1],
    "swapped": lambda: np.zeros((3, 4), np.dtype(np.float32).newbyteorder()),
    "unaligned": unaligned,
    "subclass": lambda: np.zeros((3, 4), np.float32).view(np.recarray),
}


@pytest.mark.parametrize("make", LAYOUTS.values(), ids=LAYOUTS)
def test_elements_match_by_logical_index(local, make):
    value, out = make(), make()
    value[...] = numbers()
    local.init("k", value)
    assert_array_equal(local.pull("k"), numbers())
    assert local.pull("k", out) is out
    assert_array_equal(out, numbers())
    local.pushpull("k", [value, numbers()], out)
    assert_array_equal(out, 2 * numbers())
    assert_array_equal(value, numbers())


@pytest.mark.parametrize("shape", [(), (0,), (2, 0, 3), (5, 7)])
def test_every_dtype_crosses_between_torch_and_numpy(local, shape):
    for dtype in DTYPES:
        tensor = torch.randint(0, 100, shape).to(getattr(torch, dtype))
        local.init(dtype, tensor)
        pulled = local.pull(dtype)
        assert (pulled.dtype.name, pulled.shape) == (dtype, shape)
        assert_array_equal(pulled.astype(np.float64), tensor.double().numpy())
        assert torch.equal(local.pushpull(dtype, pulled, torch.zeros_like(tensor)), tensor)
        assert torch.equal(local.pull(dtype, OnlyDLPack(torch.zeros_like(tensor))).tensor, tensor)


def test_strided_bfloat16_array(local):
    value = numbers().astype(ml_dtypes.bfloat16).T
    local.init("k", value)
    assert_array_equal(local.pull("k", np.zeros((3, 4), ml_dtypes.bfloat16).T), value)


def test_parameters_and_inference_tensors(local):
    local.init("k", torch.nn.Parameter(torch.from_numpy(numbers())))
    with torch.inference_mode():
        inference = torch.zeros(4, 3).T
    for out in (torch.nn.Parameter(torch.zeros(3, 4)), torch.nn.Parameter(torch.zeros(4, 3).T), inference):
        local.pull("k", out)
        assert out.tolist() == numbers().tolist()
        assert out.grad_fn is None


def test_a_lazily_negated_tensor_is_read_as_it_prints(local):
    value = torch.tensor(1 + 2j).conj().imag
    local.init("k", value)
    assert local.pull("k") == -2


@pytest.mark.parametrize("wrap", [OnlyDLPack, OldDLPack])
def test_dlpack(local, wrap):
    local.init("k", wrap(numbers()[:, 1:]))
    out = torch.zeros(3, 3).T
    local.pull("k", wrap(out))
    assert_array_equal(out.numpy(), numbers()[:, 1:])


def test_buffer_protocol(local):
    local.init(["doubles", "bytes", "scalar"], [array.array("d", [1, 2]), b"abc", np.int64(7)])
    outs = local.pull(["doubles", "bytes", "scalar"], [array.array("d", [0, 0]), bytearray(3), np.zeros((), "q")])
    assert outs == [array.array("d", [1, 2]), b"abc", 7]


def test_contiguous_arrays_are_not_copied(local):
    value = np.ones(1 << 20, np.float32)
    local.init("k", value)
    tracemalloc.start()
    try:
        local.pushpull("k", value)
        in_place = tracemalloc.get_traced_memory()[1]
        local.pushpull("k", value[::-1])
        staged = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert in_place < value.nbytes // 8
    assert staged >= value.nbytes


def test_keys_are_identified_by_value(local):
    keys = [3, "3", -1, 2**63 - 1, "", "poids/é 权重\n"]
    local.init(keys, [np.full(2, index) for index in range(len(keys))])
    assert [out[0] for out in local.pull(keys[::-1])] == [5, 4, 3, 2, 1, 0]
    assert local.pull(np.int32(3))[0] == 0
    assert local.pull([]) == []


@pytest.mark.parametrize(("values", "outs"), [(3, 1), (1, 3), (2, 2), (2, 3)])
def test_lists_for_one_key_are_summed_and_filled(local, values, outs):
    local.init("k", [numbers(), -numbers()])
    assert_array_equal(local.pull("k"), numbers())
    results = local.pushpull("k", [numbers() for _ in range(values)], [LAYOUTS["strided"]() for _ in range(outs)])
    assert_array_equal(results, [values * numbers()] * outs)


def test_lists_of_lists_in_place(local):
    local.init([0, 1], [np.zeros(2), np.zeros(3)])
    values = [[np.ones(2), np.full(2, 2.0)], np.full(3, 5.0)]
    assert local.pushpull([0, 1], values) is values
    assert_array_equal(values[0], np.full((2, 2), 3))
    assert_array_equal(values[1], np.full(3, 5))


def read_only():
    value = numbers()
    value.flags.writeable = False
    return value


BAD_CALLS = {
    "unknown key": (lambda kv: kv.push("missing", numbers()), "missing"),
    "unknown key, new out": (lambda kv: kv.pull("missing"), "missing"),
    "unknown key in a list": (lambda kv: kv.push(["k", "missing"], [numbers() + 1] * 2), "missing"),
    "bool key": (lambda kv: kv.pull(True), "bool"),
    "float key": (lambda kv: kv.pull(1.0), "float"),
    "nested key": (lambda kv: kv.pull([["k"]]), "int or a str"),
    "huge key": (lambda kv: kv.pull(2**64 + 1), "must be from"),
    "NUL in key": (lambda kv: kv.pull("k\0x"), "NUL"),
    "long key": (lambda kv: kv.init("k" * 2000, numbers()), "1024"),
    "out's shape": (lambda kv: kv.pushpull("k", numbers() + 1, np.zeros((4, 3), np.float32)), "k"),
    "out's dtype": (lambda kv: kv.pull("k", np.zeros((3, 4))), "float64"),
    "extra out's shape": (lambda kv: kv.pushpull("k", numbers() + 1, [numbers(), numbers().T]), "alike"),
    "read-only out": (lambda kv: kv.pull("k", read_only()), "'k' is read-only"),
    "read-only in place": (lambda kv: kv.pushpull("k", read_only()), "read-only"),
    "read-only allreduce": (lambda kv: kv.allreduce(read_only()), "read-only"),
    "read-only DLPack": (lambda kv: kv.pull("k", OnlyDLPack(read_only())), "read-only|DLPack"),
    "scalar out": (lambda kv: kv.allreduce(np.float32(1)), "read-only"),
    "expanded out": (lambda kv: kv.pull("k", torch.zeros(4).expand(3, 4)), "share memory"),
    "not an array": (lambda kv: kv.push("k", 1.5), "type float"),
    "no values": (lambda kv: kv.push("k", []), "empty list"),
    "too few values": (lambda kv: kv.push(["k", 1], [numbers()]), "2 keys"),
    "complex": (lambda kv: kv.init("c", np.zeros(2, complex)), "complex128"),
    "objects": (lambda kv: kv.init("o", np.array([None])), "object"),
    "sparse": (lambda kv: kv.push("k", torch.zeros(3, 4).to_sparse()), "sparse"),
    "other device": (lambda kv: kv.push("k", torch.zeros(3, 4, device="meta")), "meta"),
    "priority": (lambda kv: kv.push("k", numbers() + 1, priority=2**31), "priority"),
    "op": (lambda kv: kv.allreduce(numbers(), op="median"), "median"),
    "timeout": (lambda kv: kv.pull_async("k").wait(-1), "timeout"),
}


@pytest.mark.parametrize(("call", "message"), BAD_CALLS.values(), ids=BAD_CALLS)
def test_bad_input_is_refused_and_loses_nothing(local, call, message):
    local.init(["k", 1], [read_only(), numbers()])
    with pytest.raises(gw.ArgumentError, match=message):
        call(local)
    local.barrier()
    assert_array_equal(local.pull("k"), numbers())


@pytest.mark.parametrize(
    "options",
    [{"rank": -1}, {"rank": 2**32}, {"num_workers": "2"}, {"timeout": -1}, {"ranks": []}, {"rendezvous": "nowhere"}],
    ids=str,
)
def test_bad_settings_are_named(options):
    with pytest.raises(gw.ConfigError, match=next(iter(options))):
        gw.create("dist_sync", **options)


def test_unknown_type():
    with pytest.raises(gw.Error, match="dist_magic"):
        gw.create("dist_magic")


def test_use_after_close():
    with gw.create("local") as kv:
        kv.init("k", numbers())
        handle = kv.pull_async("k")
        kv.barrier()
    kv.close()
    assert_array_equal(handle.wait(), numbers())
    for call in (lambda: kv.pull("k"), lambda: kv.push_async("k", numbers()), kv.barrier, kv.stats):
        with pytest.raises(gw.ArgumentError, match="closed"):
            call()


def test_a_store_cannot_be_pickled(local):
    with pytest.raises(TypeError, match="each process"):
        pickle.dumps(local)


def test_dropped_handles_do_not_pile_up(local):
    local.init("k", numbers())
    lent = []
    for _ in range(200):
        value = numbers().copy()
        lent.append(weakref.ref(value))
        local.push_async("k", value)
    del value

    def all_freed():
        local.pull("k")
        return not any(reference() is not None for reference in lent)

    wait_until(all_freed, "later calls to free the arrays")


def test_a_dropped_staged_pull_never_overwrites_a_later_one(local):
    local.init("k", numbers())
    out = LAYOUTS["strided"]()
    local.pull_async("k", out)
    local.pushpull_async("k", numbers() + 1, out).wait()
    local.barrier()
    assert_array_equal(out, numbers() + 1)


def test_a_handle_keeps_its_store_open():
    kv = gw.create("local")
    kv.init("k", numbers())
    handle, store = kv.pull_async("k"), weakref.ref(kv)
    del kv
    assert_array_equal(handle.wait(), numbers())
    assert store() is not None
    del handle
    gc.collect()
    assert store() is None
