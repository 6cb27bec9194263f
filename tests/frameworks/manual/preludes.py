"""What the manual's Python fragments take for granted.

A section's blocks run in order, on every worker of a job of their own. Its prelude yields the names that they lack,
and then checks the names that they leave. A section with no prelude must be a whole program.
"""

import contextlib
import functools
import os
from types import SimpleNamespace

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import gradwire as gw
import gradwire.torch as hvd

PRELUDES = {}


def prelude(*sections):
    def register(function):
        PRELUDES.update(dict.fromkeys(sections, contextlib.contextmanager(function)))

    return register


def run_section(blocks):
    names = {"__name__": "__main__"}
    given = PRELUDES.get(blocks[0].section, lambda _: contextlib.nullcontext({}))
    left = SimpleNamespace()
    with given(left) as extra:
        names.update(extra)
        for block in blocks:
            exec(block.compile(), names)
        vars(left).update(names)


def batch():
    """It differs between ranks."""
    generator = torch.Generator().manual_seed(int(os.environ["RANK"]))
    return torch.randn(8, 4, generator=generator), torch.randint(3, (8,), generator=generator)


def new_model():
    torch.manual_seed(0)
    return nn.Linear(4, 3)


def loss_of(model):
    inputs, labels = batch()
    return nn.functional.cross_entropy(model(inputs), labels)


def step(model, optimizer):
    loss_of(model).backward()
    optimizer.step()


def assert_alike_on_every_rank(tensor):
    with gw.create("dist_sync", customer_id=99) as kv:
        assert torch.equal(kv.allreduce(tensor.detach().clone(), "max"), kv.allreduce(tensor.detach().clone(), "min"))


def assert_trained_together(model):
    weight = next(model.parameters())
    assert not torch.equal(weight, new_model().weight)
    assert_alike_on_every_rank(weight)


def torch_names(**more):
    return {"torch": torch, "gradwire": gw, "gw": gw, "model": new_model()} | more


@prelude("README.md#use-the-store")
def _(left):
    yield {}
    np.testing.assert_allclose(left.weight, -0.1)


@prelude("docs/store.md#the-store")
def _(left):
    yield {}
    np.testing.assert_array_equal(left.grad, 0 + 1)


@prelude("docs/store.md#steps")
def _(left):
    yield torch_names(kv=gw.create("dist_sync"), functools=functools, batches=[batch()[0]] * 3)
    assert_trained_together(left.model)


@prelude("docs/readers.md#readers")
def _(left):
    yield torch_names()
    assert left.version >= 1 and torch.equal(left.policy.weight, left.model.weight)
    left.kv.barrier()


@prelude("docs/readers.md#keys-and-rows")
def _(left):
    bags = hvd.EmbeddingBagCollection({"users": {"embedding_dim": 4}}, name="tables")
    with gw.connect() as reader:
        yield {"reader": reader}
    np.testing.assert_array_equal(left.rows, bags.embedding_bags["users"].rows(torch.tensor([7, 12, 7])))
    bags.store.barrier()


@prelude("docs/sparse.md#rows-and-tables")
def _(left):
    yield {}
    assert left.rows.shape == (4, 64)


@prelude("docs/optimizers.md#optimizers")
def _(left):
    arrays = {name: np.ones(3, np.float32) for name in ("weight", "bias", "weight_gradient", "bias_gradient")}
    yield {"gw": gw, "kv": gw.create("dist_sync"), **arrays}
    np.testing.assert_allclose(left.bias, 1 - 1e-3, rtol=1e-6)
    assert (left.weight < left.bias).all()


@prelude("docs/optimizers.md#clipping")
def _(left):
    kv, weights = gw.create("dist_sync"), [np.zeros(2, np.float32) for _ in range(2)]
    kv.init(["a", "b"], weights)
    yield {"gw": gw, "kv": kv, "keys": ["a", "b"], "weights": weights, "gradients": [np.ones(2, np.float32)] * 2}
    np.testing.assert_allclose(weights, -0.1 / 2, rtol=1e-5)


@prelude("docs/compression.md#gradient-compression")
def _(left):
    gradient, other = np.random.default_rng(0).standard_normal((2, 1_000_000), np.float32)
    yield {"gw": gw, "np": np, "gradient": gradient, "other": other}
    assert 0 < np.count_nonzero(gradient) < 11_000 and 0 < np.count_nonzero(other) < 11_000


@prelude(
    "docs/checkpoints.md#checkpoints",
    "docs/checkpoints.md#saving-while-training-goes-on",
    "docs/checkpoints.md#incremental-saves",
)
def _(left):
    kv = gw.create("dist_sync")
    kv.init("w", np.arange(3.0))
    yield {"kv": kv}
    np.testing.assert_array_equal(kv.pull("w"), [0, 1, 2])


@prelude("docs/checkpoints.md#reading-the-weights-with-other-tools")
def _(left):
    with gw.create("dist_sync") as kv:
        kv.init_table("items", 2)
        kv.row_sparse_push("items", [5 + kv.rank], np.full((1, 2), 5 + kv.rank, np.float32))
        kv.save("run/latest")
    yield {}
    assert dict(zip(left.ids.tolist(), left.rows.tolist(), strict=True)) == {5: [5, 5], 6: [6, 6]}


@prelude("docs/algorithms.md#downpour-elastic-averaging-and-diloco")
def _(left):
    yield torch_names(my_share_of_the_data=[batch()] * 60, loss_of=nn.functional.cross_entropy)
    assert_trained_together(left.model)


@prelude("docs/elastic.md#pytorch", "docs/elastic.md#loss-scaling-and-plateaus")
def _(left):
    data = batch()
    yield torch_names(batch_for=lambda step, rank: data, criterion=nn.functional.cross_entropy)
    assert_trained_together(left.model)


@prelude("docs/elastic.md#any-store")
def _(left):
    yield {"gradwire": gw, "weights": np.ones(3), "gradient": lambda weights, step, rank: weights.copy()}
    np.testing.assert_allclose(left.kv.pull("w"), 0.9**1000, rtol=1e-3)


@prelude("docs/embeddings.md#embeddings-on-the-servers")
def _(left):
    batches = [(torch.arange(16).view(8, 2), batch()[1])] * 3
    modules = {"torch": torch, "dist": dist, "nn": nn, "DistributedDataParallel": DistributedDataParallel}
    yield modules | {"batches": batches, "loss_function": nn.functional.cross_entropy}
    assert_alike_on_every_rank(left.model.module[0].rows(torch.arange(16)))


@prelude("docs/embeddings.md#many-tables")
def _(left):
    ids = torch.arange(6)
    yield {"ids": ids, "offsets": torch.tensor([0, 1, 1, 2, 4, 5]), "weights": torch.ones(6)}
    assert_alike_on_every_rank(left.pooled["clicked"])


@prelude("docs/embeddings.md#clipping", "docs/embeddings.md#prefetch", "docs/embeddings.md#checkpoints")
def _(left):
    dist.init_process_group("gradwire")
    layers = nn.Sequential()
    layers.features, layers.head = hvd.EmbeddingBag(None, 4), new_model()
    model, ids = DistributedDataParallel(layers), torch.arange(16).view(8, 2)
    dense, sparse = torch.optim.SGD(model.parameters()), hvd.EmbeddingOptimizer(model, gw.optim.SGD())
    yield torch_names(model=model, dense=dense, sparse=sparse, loss=model(ids).sum(), next_ids=ids)
    assert_alike_on_every_rank(layers.features(ids))


@prelude("docs/horovod.md#horovod-and-byteps-scripts")
def _(left):
    model = new_model()
    yield {"model": model, "optimizer": torch.optim.SGD(model.parameters(), lr=0.1)}
    step(model, left.optimizer)
    assert_trained_together(model)


@prelude("docs/horovod.md#distributedoptimizer")
def _(left):
    hvd.init()
    model = new_model()
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(model.parameters(), lr=0.1), model.named_parameters())
    yield torch_names(model=model, optimizer=optimizer, scaler=torch.amp.GradScaler("cpu"), loss=loss_of(model))
    assert_trained_together(model)


@prelude("docs/horovod.md#codecs", "docs/horovod.md#cross-barrier-mode")
def _(left):
    hvd.init()
    model = new_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    yield torch_names(hvd=hvd, bps=hvd, model=model, optimizer=optimizer, weights=[model.weight], biases=[model.bias])
    step(model, left.optimizer)
    assert_trained_together(model)


@prelude("docs/pytorch.md#pytorch", "docs/pytorch.md#beside-another-backend")
def _(left):
    yield torch_names(dist=dist, DistributedDataParallel=DistributedDataParallel)
    assert dist.get_backend(left.model.process_group) == "gradwire"
    step(left.model, torch.optim.SGD(left.model.parameters(), lr=0.1))
    assert_trained_together(left.model)


@prelude("docs/pytorch-extras.md#will-gradwire-help-my-model")
def _(left):
    inputs, labels = batch()
    yield torch_names(inputs=inputs, labels=labels, loss_function=nn.functional.cross_entropy)
    assert torch.equal(left.model.weight, new_model().weight)


@prelude("docs/pytorch-extras.md#a-ddp-communication-hook", "docs/pytorch-extras.md#a-hook-that-compresses")
def _(left):
    dist.init_process_group("gloo")
    yield torch_names(model=DistributedDataParallel(new_model()))
    step(left.model, torch.optim.SGD(left.model.parameters(), lr=0.1))
    assert_trained_together(left.model)


@prelude("docs/pytorch-extras.md#an-optimizer-that-steps-on-the-servers")
def _(left):
    yield torch_names()
    step(left.model, left.optimizer)
    assert_trained_together(left.model)
