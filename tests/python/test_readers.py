"""What a reader sees of a store, and what publish and fetch do with every kind of array."""

import os
import pickle
import subprocess
import sys
import textwrap
import time

import ml_dtypes
import numpy as np
import pytest
import torch
from harness import gather, in_thread, interrupt_after, job_settings
from numpy.testing import assert_array_equal
from torch import nn

import gradwire as gw


@pytest.fixture
def address(tmp_path):
    settings = job_settings(tmp_path, 1)
    return {"rendezvous": settings["rendezvous"], "token": settings["token"]}


@pytest.fixture
def kv(address):
    with gw.create("dist_sync", **address) as store:
        yield store
    gw.shutdown()


@pytest.fixture
def reader(kv, address):
    with gw.connect(address["rendezvous"], token=gw.reader_token(token=address["token"]), timeout=60) as connected:
        yield connected


def bits(tensor):
    return tensor.detach().resolve_conj().contiguous().reshape(-1).view(torch.uint8).tolist()


def model_with_everything(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(
        nn.Embedding(9, 4), nn.Linear(4, 9), nn.Conv2d(3, 5, 2), nn.Conv2d(3, 5, 2), nn.BatchNorm1d(4)
    )
    model.to(memory_format=torch.channels_last)
    model[1].weight, model[3].weight = model[0].weight, model[2].weight
    model[4].num_batches_tracked += seed
    dtypes = [torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2, torch.complex64, torch.complex128, torch.uint16]
    buffers = [(9 * torch.rand(4, 6)).to(dtype) for dtype in dtypes]
    buffers += [buffer.clone().T for buffer in buffers] + [torch.rand(40) < 0.5, torch.empty(0, 3), torch.empty(0)]
    buffers += [torch.randn(5, dtype=torch.complex64).conj(), torch.randn(8)[::2], torch.randn(()).half()]
    for number, buffer in enumerate(buffers):
        model.register_buffer(f"buffer{number}", buffer)
    return model


@pytest.mark.parametrize("keep_vars", [False, True])
def test_a_state_dict_of_anything_arrives_bit_for_bit(kv, reader, keep_vars):
    ours, theirs = model_with_everything(1), model_with_everything(2)
    assert not ours[2].weight.is_contiguous()
    assert kv.publish(ours.state_dict(keep_vars=keep_vars)) == 1
    assert reader.fetch(theirs.state_dict(keep_vars=keep_vars)) == 1
    for name, tensor in model_with_everything(1).state_dict().items():
        assert bits(theirs.state_dict()[name]) == bits(tensor) == bits(ours.state_dict()[name]), name
    described = {array["name"]: (array["dtype"], array["shape"]) for array in reader.describe()["arrays"]}
    assert described == {name: (str(t.dtype)[6:], t.shape) for name, t in ours.state_dict().items()}


def test_tied_weights_travel_once_even_through_a_copy(kv, reader):
    def tied(weight):
        return {f"head{number}": weight.T for number in range(8)}

    weight, out = torch.randn(512, 512), torch.zeros(512, 512)
    kv.publish(tied(weight))
    reader.fetch(tied(out))
    assert torch.equal(out, weight) and reader.stats()["bytes_received"] < 1.5 * weight.nbytes


def test_frameworks_agree_on_dtypes(kv, reader):
    dtypes = {"bfloat16": ml_dtypes.bfloat16, "float8_e4m3fn": ml_dtypes.float8_e4m3fn, "bool": bool}
    dtypes |= {"complex64": np.complex64, "uint32": np.uint32, "float64": ">f8"}
    arrays = {name: np.arange(6).reshape(3, 2).astype(dtype).T for name, dtype in dtypes.items()}
    kv.publish(arrays | {"step": np.int64(7), "text": b"abc"})
    tensors = {name: torch.zeros(2, 3, dtype=getattr(torch, name)) for name in dtypes}
    step, text = np.zeros((), np.int64), bytearray(3)
    reader.fetch({"text": text, "step": step} | tensors)
    assert (step, text) == (7, b"abc")
    for name, tensor in tensors.items():
        assert tensor.to(torch.complex64).tolist() == arrays[name].astype(np.complex64).tolist()


@pytest.mark.filterwarnings("ignore")
def test_an_entry_that_cannot_be_used_is_named_before_anything_is_written(kv, reader):
    kv.publish({"good": np.ones(2, np.float32), "bad": np.ones(2, np.float32)})
    unusable = {
        "meta": torch.empty(2, device="meta"),
        "no dense memory": torch.ones(2).to_sparse(),
        "quantized": torch.quantize_per_tensor(torch.ones(2), 0.1, 0, torch.qint8),
        "of type dict": {"an": "_extra_state"},
        "of type NoneType": None,
        "objects": np.array([None, 1]),
        "uninitialized": nn.UninitializedParameter(),
    }
    unwritable = {"read-only": np.broadcast_to(np.float32(0), 2), "share memory": torch.zeros(1).expand(2)}
    good = np.zeros(2, np.float32)
    for words, bad in (unusable | unwritable).items():
        for call in [reader.fetch, kv.publish] if words in unusable else [reader.fetch]:
            with pytest.raises(gw.ArgumentError, match=f"entry 'bad'.*{words}"):
                call({"good": good, "bad": bad})
    for call in (reader.fetch, kv.publish):
        with pytest.raises(gw.ArgumentError, match="name 3 must be a str"):
            call({"good": good, 3: good})
        with pytest.raises(gw.ArgumentError, match=r"state_dict.*not a Linear"):
            call(nn.Linear(1, 1))
    for other in ({}, {"bad": np.zeros(3, np.float32)}, {"bad": np.zeros(2, np.int32)}):
        with pytest.raises(gw.MismatchError, match="bad"):
            reader.fetch({"good": good} | other)
    assert not good.any() and reader.describe()["version"] == 1


def test_torch_learns_that_a_fetch_has_changed_its_weights(kv, reader):
    ours, theirs, inputs = nn.Linear(4, 4), nn.Linear(4, 4), torch.ones(1, 4, requires_grad=True)
    kv.publish(ours.state_dict())
    stale = theirs(inputs).sum()
    with torch.autocast("cpu"):
        theirs(inputs)
        reader.fetch(theirs.state_dict())
        assert torch.equal(theirs(inputs), ours(inputs))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        stale.backward()

    fresh = theirs(inputs).sum()
    with pytest.raises(gw.TimeoutError):
        reader.fetch(theirs.state_dict(), newer_than=1, timeout=0)
    fresh.backward()
    with torch.inference_mode():
        frozen = nn.Linear(4, 4)
    reader.fetch(frozen.state_dict())
    assert torch.equal(frozen.weight, ours.weight)


def test_keys_and_rows_take_the_forms_of_the_store(kv, reader):
    grid = np.arange(12, dtype=np.float32).reshape(4, 3)
    kv.init([3, "3"], [grid, np.arange(5)])
    kv.init_table("table", 2, "normal", seed=1)
    assert sorted(reader.keys(), key=repr) == ["3", "table", 3]
    for pulled, expected in zip(reader.pull([3, "3"]), (grid, np.arange(5)), strict=True):
        assert_array_equal(pulled, expected, strict=True)
    assert_array_equal(reader.pull(3, torch.zeros(3, 4).T), grid)
    ids = np.array([[3, 0], [3, 1]])
    for given in (ids, ids, ids.T.copy().T, ids.tolist(), torch.from_numpy(ids), ids.astype(np.int32)):
        assert_array_equal(reader.row_sparse_pull(3, given), grid[ids], strict=True)
    outs = [torch.zeros(2, 2, 3), np.zeros((2, 2, 2), np.float32).T]
    assert reader.row_sparse_pull([3, "table"], [ids, ids], outs) is outs
    assert_array_equal(outs[0], grid[ids])
    assert kv.table_info("table")["rows"] == 0
    assert_array_equal(outs[1], kv.row_sparse_pull("table", ids))
    for words, key, given in [
        ("missing", "missing", ids),
        ("4", 3, np.array([4])),
        ("integers", 3, grid),
        ("2-D", "3", ids),
    ]:
        with pytest.raises(gw.ArgumentError, match=words):
            reader.row_sparse_pull(key, given)
    assert_array_equal(reader.row_sparse_pull(3, ids[:0]), grid[ids[:0]], strict=True)


def test_threads_share_a_reader_and_each_sees_whole_versions(kv, reader):
    kv.init("rows", np.eye(8))

    def follow():
        arrays, version = {name: np.zeros(200_000) for name in "ab"}, 0
        while version < 20:
            version = reader.fetch(arrays, version)
            assert all((array == version).all() for array in arrays.values())
            assert reader.row_sparse_pull("rows", [version % 8]).argmax() == version % 8

    followers = [in_thread(follow) for _ in range(3)]
    for version in range(1, 21):
        assert kv.publish({name: np.full(200_000, float(version)) for name in "ab"}) == version
    gather(followers)


def test_ctrl_c_and_close_end_every_wait(kv, reader, address):
    waits = [reader.describe, lambda: reader.fetch({"w": np.zeros(1)})]
    for wait in [*waits, lambda: gw.connect(**address, customer_id=5)]:
        began = time.monotonic()
        with pytest.raises(KeyboardInterrupt):
            interrupt_after(0.1)
            wait()
        assert time.monotonic() - began < 30
    assert reader.keys() == []
    waiting = [in_thread(wait) for wait in waits]
    time.sleep(0.05)
    reader.close()
    for future in waiting:
        assert isinstance(future.exception(30), gw.Error) and "closed" in str(future.exception())
    for call in (reader.keys, reader.stats, lambda: reader.pull("w", np.zeros(1)), waits[1]):
        with pytest.raises(gw.ArgumentError, match="reader is closed"):
            call()
    with pytest.raises(TypeError, match="each process"):
        pickle.dumps(reader)


def test_connecting_names_what_is_wrong(kv, address):
    with pytest.raises(gw.TimeoutError, match="store 5 is not open; the job has store 0"):
        gw.connect(**address, customer_id=5, timeout=0.5)
    with pytest.raises(gw.AuthError):
        gw.connect(address["rendezvous"], token="another job's token")


def test_a_fork_is_refused_and_an_exit_in_mid_fetch_is_quiet(kv, address):
    kv.publish({"w": np.ones(1 << 20)})
    source = """
        import os, threading, numpy as np, gradwire as gw
        reader, fetched = gw.connect(), threading.Event()
        if os.fork() == 0:
            try:
                reader.keys()
            except gw.ForkError:
                raise SystemExit(7)
        assert os.waitstatus_to_exitcode(os.wait()[1]) == 7

        def fetch(newer_than):
            while reader.fetch({"w": np.zeros(1 << 20)}, newer_than):
                fetched.set()

        for newer_than in (0, 1):
            threading.Thread(target=fetch, args=(newer_than,), daemon=True).start()
        fetched.wait()
    """
    env = os.environ | {f"GRADWIRE_{name.upper()}": value for name, value in address.items()}
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", textwrap.dedent(source)]
    run = subprocess.run(command, env=env, capture_output=True, text=True, timeout=120)
    assert (run.returncode, run.stderr) == (0, "")
