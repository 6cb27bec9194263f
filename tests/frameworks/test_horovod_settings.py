"""Horovod's and BytePS's arguments and variables that change results are honoured, or else refused."""

import itertools
import os
from pathlib import Path
from unittest import mock

import pytest
import torch
from harness import wait_until
from torch import nn
from torch.testing import assert_close

import gradwire as gw
import gradwire.torch as hvd
from gradwire.torch.parallel import DistributedDataParallel

TOP_ONE = {"compressor": "topk", "k": 1}


def environment(**variables):
    return mock.patch.dict(os.environ, variables)


def check_sparse_as_dense(rank):
    def fit(make, ranks, wrap):
        torch.manual_seed(0)
        table = nn.Embedding(6, 2, sparse=make is not torch.optim.Adam or len(ranks) == 1)
        optimizer = wrap(table, make(table.parameters(), lr=0.1))
        for step in range(4):
            optimizer.zero_grad()
            # Rank 1 has no gradient in step 2. Momentum must not move the rows that a step leaves alone.
            for each in set(ranks) - ({1} if step == 2 else set()):
                (table(torch.tensor([step, step + each])).square().sum() / len(ranks)).backward()
            optimizer.step()
        return table.weight

    def distributed(table, optimizer):
        return hvd.DistributedOptimizer(optimizer, sparse_as_dense=True)

    for make in (torch.optim.SparseAdam, torch.optim.Adam):
        assert_close(fit(make, [rank], distributed), fit(make, [0, 1], lambda table, optimizer: optimizer))

    table = nn.Embedding(3, 1, sparse=rank == 0)
    optimizer = hvd.DistributedOptimizer(torch.optim.SGD(table.parameters()))
    table(torch.tensor(rank)).backward()
    with pytest.raises(gw.MismatchError):
        optimizer.step()

    # As in one process, the sum of a sparse and a dense gradient is dense.
    table.zero_grad()
    optimizer = distributed(table, torch.optim.SparseAdam(table.parameters()))
    table(torch.tensor(rank)).backward()
    optimizer.synchronize()
    assert_close(table.weight.grad, torch.tensor([[0.5], [0.5], [0]]))


def check_third_arguments(rank):
    model = nn.Linear(1, 1)
    model.extra_repr = lambda: f"on rank {rank}"
    nn.init.constant_(model.weight, rank)
    optimizer = torch.optim.SGD(model.parameters(), lr=1 + rank)
    hvd.broadcast_optimizer_state(optimizer, 1, model)
    hvd.broadcast_parameters(model.state_dict(), 1, hvd.global_process_set)
    assert (optimizer.param_groups[0]["lr"], model.weight.item()) == (2, 1)


def check_horovods_error(rank):
    with pytest.raises(hvd.HorovodInternalError, match="uneven"):
        hvd.allreduce(torch.ones(1 + rank), name="uneven")


def check_variables_of_codecs(rank):
    values = torch.tensor([1.0, 2.0, 3.0])
    with environment(BYTEPS_MIN_COMPRESS_BYTES="16"):
        assert hvd.push_pull(values, name="small", compression=TOP_ONE).tolist() == [1, 2, 3]
        assert hvd.push_pull(values.repeat(2), name="large", compression=TOP_ONE).count_nonzero() == 1
    with environment(BYTEPS_PARTITION_BYTES="4096"):
        assert hvd.push_pull(values, name="whole").tolist() == [1, 2, 3]
        with pytest.raises(gw.ConfigError, match="BYTEPS_PARTITION_BYTES"):
            hvd.push_pull(values, name="parts", compression=TOP_ONE)


def check_refusals(rank):
    model = nn.Linear(1, 1)
    optimizer = torch.optim.SGD(model.parameters())
    for variables, call, message in [
        ({"BYTEPS_ENABLE_ASYNC": "yes"}, lambda: hvd.DistributedOptimizer(optimizer), "whole number"),
        ({"BYTEPS_ENABLE_ASYNC": "1"}, lambda: hvd.DistributedOptimizer(optimizer, op=hvd.Sum), "op=Sum"),
        ({"BYTEPS_ENABLE_ASYNC": "1"}, lambda: hvd.CrossBarrier(model, optimizer), "is synchronous"),
        ({"BYTEPS_ENABLE_ASYNC": "1"}, lambda: DistributedDataParallel(model), "is synchronous"),
    ]:
        with environment(**variables), pytest.raises(gw.Error, match=message):
            call()


def check_a_scaler_without_synchronize(rank):
    """The loop of torch's own documentation. Rank 1 overflows in the second step, which both must skip."""
    for fused, clips in itertools.product((False, True), repeat=2):
        weight, scaler = nn.Parameter(torch.zeros(2)), torch.amp.GradScaler("cpu")
        optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1, fused=fused), op=hvd.Sum)
        for slope in (1 + rank, torch.inf if rank else 1, 10 * rank):
            weight.grad = None
            scaler.scale(weight.sum() * slope).backward()
            if clips:
                scaler.unscale_(optimizer)
                nn.utils.clip_grad_value_([weight], 4)
            scaler.step(optimizer)
            scaler.update()
        assert weight.tolist() == [-7 if clips else -13] * 2


def check_asynchronous_training(rank):
    """Rank 0 takes all its steps before rank 1 takes any, which synchronous training cannot do."""

    def step(slope):
        optimizer.zero_grad()
        (weight @ torch.tensor(slope)).backward()
        optimizer.step()

    # Rank 0 moves by (-1, -2), then by (-1.5, -3). Rank 1 moves by (-4, 0).
    for case, (codec, want) in enumerate([(None, [3.5, 5]), (TOP_ONE, [6, 5])]):
        weight = nn.Parameter(torch.zeros(2))
        with environment(BYTEPS_ENABLE_ASYNC="1"):
            optimizer = hvd.DistributedOptimizer(torch.optim.SGD([weight], lr=1, momentum=0.5), compression=codec)
        weight.data.fill_(10 - rank)
        hvd.broadcast_parameters([weight], 0)
        if rank == 0:
            step([1.0, 2.0])
            step([1.0, 2.0])
            Path(f"stepped{case}").touch()
        else:
            wait_until(Path(f"stepped{case}").exists, "rank 0's steps", 30)
            step([4.0, 0.0])
            assert weight.tolist() == want
        hvd.barrier()
    assert optimizer.state_dict()["param_groups"][0]["gradwire_residuals"]["0"]["data"].numel()
    weight.data.add_(1)
    with pytest.raises(gw.ArgumentError, match="changed outside step"):
        step([1.0, 1.0])


class Normalized(torch.optim.SGD):
    def step(self):
        nn.utils.clip_grad_norm_(self.param_groups[0]["params"], 0.1)
        super().step()


def check_crossing_with_a_rule_over_all_gradients(rank):
    def hooked(parameters):
        optimizer = torch.optim.SGD(parameters, lr=1)
        optimizer.register_step_pre_hook(lambda *_: nn.utils.clip_grad_norm_(parameters, 0.1) and None)
        return optimizer

    def fit(make, inputs, wrap):
        torch.manual_seed(0)
        model = nn.Sequential(nn.Linear(1, 2), nn.Linear(2, 1))
        optimizer = wrap(model, make(list(model.parameters())))
        for _ in range(3):
            optimizer.zero_grad()
            model(torch.tensor(inputs)).mean().backward()
            optimizer.step()
        return model.state_dict()

    def compare(make):
        assert_close(fit(make, [[1.0 + rank]], hvd.CrossBarrier), fit(make, [[1.0], [2.0]], lambda _, plain: plain))

    compare(hooked)
    with pytest.warns(UserWarning, match="per_parameter=True"):
        compare(lambda parameters: Normalized(parameters, lr=1))

    layer = nn.Linear(1, 1)
    vouched = hvd.CrossBarrier(layer, Normalized(layer.parameters(), momentum=0.5), per_parameter=True)
    layer(torch.ones(1)).backward()
    vouched.step()
    assert not vouched.state
    vouched.wait()
    assert len(vouched.state) == 2


CHECKS = [check for name, check in list(globals().items()) if name.startswith("check_")]


def every_check():
    hvd.init()
    for check in CHECKS:
        check(hvd.rank())


def test_settings(new_job):
    new_job().start(every_check).wait()
