"""Sparse gradients give Gloo's results: through the backend, the DDP hook, Horovod's API and ServerOptimizer."""

import copy
import os

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import gradwire as gw
import gradwire.torch as hvd
from gradwire.torch import parallel

SIZE = 2
STEPS = 4


def random_sparse(seed, count, shape, sparse_dim, dtype=torch.float32):
    generator = torch.Generator().manual_seed(seed)
    indices = torch.stack([torch.randint(side, (count,), generator=generator) for side in shape[:sparse_dim]])
    values = torch.randint(-9, 9, (count, *shape[sparse_dim:]), generator=generator).to(dtype)
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=True)


def check_all_reduce(rank, group):
    cases = [(9 + rank, (5, 3), 1), (7 * rank, (4, 6), 2), (0, (4, 2), 1), (5, (3, 4, 2), 2), (50, (2**40, 3), 1)]
    for dtype in (torch.float32, torch.float64, torch.int64, torch.bfloat16):
        ours = [random_sparse(rank, *case, dtype) for case in cases]
        gloos = [tensor.clone() for tensor in ours]
        works = [dist.all_reduce(tensor, group=group, async_op=True) for tensor in ours]
        dist.all_reduce(torch.ones(3), group=group)
        dist.barrier(group)
        for work, tensor, expected in zip(works, ours, gloos, strict=True):
            assert work.is_completed() and tensor.is_coalesced()
            dist.all_reduce(expected)
            assert_close(tensor, expected.coalesce(), rtol=0, atol=0)
            assert_close(work.get_future().wait()[0], tensor)

    mean = random_sparse(rank, 6, (5, 3), 1)
    dist.all_reduce(mean, dist.ReduceOp.AVG, group)
    assert_close(mean.to_dense(), sum(random_sparse(other, 6, (5, 3), 1).to_dense() for other in range(SIZE)) / SIZE)

    odd = random_sparse(0, 3, (5 + rank, 3), 1)
    with pytest.raises(gw.MismatchError, match=rf"\({6 - rank}, 3\).* rank {1 - rank}"):
        dist.all_reduce(odd, group=group)
    with pytest.raises(RuntimeError, match="MismatchError"):
        dist.all_reduce(odd, group=group, async_op=True).get_future().wait()
    assert_close(odd, random_sparse(0, 3, (5 + rank, 3), 1))


def check_an_async_call_waits_for_nobody(rank, group):
    tensor, signal = random_sparse(0, 4, (5, 2), 1), torch.zeros(1)
    if rank == 1:
        dist.recv(signal, 0)
    work = dist.all_reduce(tensor, group=group, async_op=True)
    if rank == 0:
        assert not work.is_completed()
        dist.send(signal, 1)
    work.wait()
    assert_close(tensor.to_dense(), SIZE * random_sparse(0, 4, (5, 2), 1).to_dense())


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.words, self.bags = nn.Embedding(30, 4, sparse=True), nn.EmbeddingBag(20, 4, sparse=True)
        self.head = nn.Linear(4, 1)

    def forward(self, step, rank, bags=True):
        ids = torch.randint(20, (6, 3), generator=torch.Generator().manual_seed(10 * step + rank))
        return self.head(self.words(ids[:, 0]) + (self.bags(ids) if bags else 0)).square().mean()


def train(model, optimizer, loss):
    for step in range(STEPS):
        optimizer.zero_grad()
        loss(step).backward()
        optimizer.step()
    return [parameter.detach() for parameter in model.parameters()]


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.1)


def check_ddp(rank, group):
    models = [DistributedDataParallel(Model(), process_group=choice) for choice in (None, group, None)]
    models[2].register_comm_hook(hvd.HookState(compression=hvd.Compression.none), hvd.allreduce_hook)
    models.append(parallel.DistributedDataParallel(Model()))
    gloo, *others = [train(model, sgd(model), lambda step, model=model: model(step, rank)) for model in models]
    for model, weights in zip(models[1:], others, strict=True):
        assert model.module.words.weight.grad.is_sparse
        assert_close(weights, gloo)


def uneven_loss(model, ranks):
    """Only rank 1 uses the bags, and only on odd steps."""
    return lambda step: sum(model(step, rank, rank == 1 and step % 2 == 1) for rank in ranks) / len(ranks)


def check_horovod(rank):
    tensors = [random_sparse(other, 5, (6, 2), 1) for other in range(SIZE)]
    total = sum(tensor.to_dense() for tensor in tensors)
    assert_close(hvd.allreduce(tensors[rank]).to_dense(), total / SIZE)
    assert_close(hvd.sparse_allreduce_async(tensors[rank], "named", hvd.Sum)().to_dense(), total)
    assert hvd.allreduce_(tensors[rank], op=hvd.Sum, prescale_factor=2) is tensors[rank]
    assert_close(tensors[rank].to_dense(), 2 * total)
    with pytest.raises(gw.ArgumentError, match="no Max"):
        hvd.allreduce(tensors[rank], op=hvd.Max)

    alone = Model()
    expected = train(alone, sgd(alone), uneven_loss(alone, range(SIZE)))
    for as_dense in (False, True):
        model = Model()
        optimizer = hvd.DistributedOptimizer(sgd(model), model.named_parameters(), sparse_as_dense=as_dense)
        assert_close(train(model, optimizer, uneven_loss(model, [rank])), expected)
        assert model.bags.weight.grad.is_sparse != as_dense


def check_server_optimizer(rank):
    def sparse_adam(model):
        return torch.optim.SparseAdam([model.words.weight, model.bags.weight], lr=0.1)

    for make, overlap in ((sgd, False), (sparse_adam, False), (sparse_adam, True)):
        alone, model = Model(), Model()
        local, served = make(alone), hvd.ServerOptimizer(make(model), overlap=overlap)
        for _ in range(2):
            expected = train(alone, local, uneven_loss(alone, range(SIZE)))
            assert_close(train(model, served, uneven_loss(model, [rank])), expected)
            assert_close(served.state_dict()["state"], local.state_dict()["state"])
            served.load_state_dict(copy.deepcopy(local.state_dict()))

    model = Model()
    served = hvd.ServerOptimizer(torch.optim.SparseAdam(model.parameters()))
    model(0, rank).backward()
    with pytest.raises(gw.ArgumentError, match="parameter 2 has another kind"):
        served.step()


def everything():
    rank = int(os.environ["GRADWIRE_RANK"])
    dist.init_process_group("gloo", store=dist.FileStore("store", SIZE), rank=rank, world_size=SIZE)
    group = dist.new_group(backend="gradwire")
    hvd.init()
    check_all_reduce(rank, group)
    check_an_async_call_waits_for_nobody(rank, group)
    check_ddp(rank, group)
    check_horovod(rank)
    check_server_optimizer(rank)
    dist.destroy_process_group()


def test_sparse_gradients(run_workers):
    run_workers(everything, workers=SIZE)
