"""A worker of two that prints a digest of each kind of result, which must not depend on any process's CPU."""

import hashlib
import json
import sys
import tempfile
from pathlib import Path

import numpy as np

import gradwire as gw
from gradwire import optim

FIXTURES = Path(__file__).parents[1] / "fixtures"
CHECKPOINTS = ["checkpoint-v1", "checkpoint-v1-tables", "checkpoint-v1-residuals", "checkpoint-v2/chain"]
# Each worker serves some chunks of such a key, and the last ends in part of a vector.
ELEMENTS = 4 * 4096 + 3
OPTIMIZERS = [
    optim.SGD(lr=0.1, weight_decay=0.1),
    optim.SGD(lr=0.1, momentum=0.9, nesterov=True, average=True),
    optim.SGD(lr=0.1, rescale_grad=0.3, max_grad_norm=0.7),
    optim.Adam(amsgrad=True, weight_decay=0.1),
    optim.AdamW(),
    optim.Adagrad(lr_decay=0.1),
    optim.RMSprop(centered=True, momentum=0.5),
    optim.FTRL(l1=0.1, l2=0.3),
]
CODECS = [
    {"type": "2bit"},
    {"type": "onebit"},
    {"type": "topk", "k": 50, "momentum": 0.9},
    {"type": "randomk", "k": 50},
    {"type": "dithering", "k": 7, "normalize": "l2"},
    {"type": "dithering", "k": 7, "partition": "natural"},
    {"type": "int8"},
    {"type": "bf16"},
]
digests = {}


def record(name, *arrays):
    # A NaN's bits do depend on the CPU, and would hide every other difference.
    assert all(isinstance(array, bytes) or np.isfinite(array).all() for array in arrays), name
    digests[name] = hashlib.sha256(b"".join(map(bytes, arrays))).hexdigest()[:16]


def draw(shape=ELEMENTS, dtype="float32"):
    """NumPy's own normal draws depend on the CPU."""
    return (random.integers(-(2**40), 2**40, shape) / 3**25).astype(dtype)


def train(kv, name, dtype, configure, setting):
    kv.init(name, draw(dtype=dtype))
    configure(setting, name)
    record(name, *(kv.pushpull(name, draw(dtype=dtype)) for _ in range(3)))
    configure(None, name)


def train_table(kv, optimizer, dtype):
    name = f"{dtype} table {optimizer}"
    kv.init_table(name, 19, "normal", mean=0.1, scale=0.3, seed=5, dtype=dtype)
    kv.set_optimizer(optimizer, name)
    for _ in range(3):
        kv.row_sparse_push(name, random.integers(0, 200, 100), draw((100, 19)))
    record(name, kv.row_sparse_pull(name, np.arange(1000)))


with gw.create("dist_sync") as kv:
    random = np.random.default_rng(kv.rank)
    for dtype in ("float16", "float32", "float64"):
        for number, optimizer in enumerate(OPTIMIZERS):
            train(kv, f"{dtype} {number} {type(optimizer).__name__}", dtype, kv.set_optimizer, optimizer)
        for elements in (7, 300_001):
            record(f"{dtype} all-reduce of {elements}", kv.allreduce(draw(elements, dtype)))
    for codec in CODECS:
        train(kv, " ".join(map(str, codec.values())), "float32", kv.set_gradient_compression, codec)
    train_table(kv, optim.RowWiseAdagrad(), "float32")
    train_table(kv, optim.SparseAdam(), "bfloat16")

for name in CHECKPOINTS:
    with gw.create("local") as local, tempfile.TemporaryDirectory() as folder:
        local.load(FIXTURES / name)
        local.save(folder)
        files = sorted(Path(folder).glob("*.safetensors"), key=lambda file: file.suffixes)
        assert files
        record(name, *(file.read_bytes() for file in files))

json.dump({"kernels": gw.build_info()["kernels"], "digests": digests}, sys.stdout)
