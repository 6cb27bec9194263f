"""ServerOptimizer, against torch's own optimizers in one process."""

import copy
import functools
import os
import signal
from pathlib import Path

import pytest
import torch
from harness import wait_until
from test_horovod import Network, adamw, sgd, train
from torch import nn
from torch.testing import assert_close

import gradwire as gw
from gradwire.torch import ServerOptimizer

MAKERS = (
    sgd,
    adamw,
    functools.partial(torch.optim.Adam, amsgrad=True),
    functools.partial(torch.optim.Adagrad, initial_accumulator_value=0.1),
    functools.partial(torch.optim.RMSprop, lr=1e-3, momentum=0.5, centered=True),
)


def check_training(rank):
    for index, make in enumerate(MAKERS):
        passes = 4 if index > 2 else 1
        reference, model = Network(), Network(seed=rank)
        local = make(reference.parameters())
        remote = ServerOptimizer(make(model.parameters()), overlap=index % 2 == 1, backward_passes_per_step=passes)
        assert_close(train(model, remote, [rank], passes), train(reference, local, [0, 1], passes))
        if rank == 1:
            assert_close(remote.state_dict()["state"], local.state_dict()["state"])
            assert remote.state_dict()["param_groups"] == local.state_dict()["param_groups"]

        # Each continues from the other's state, and the weights are loaded last.
        local_state, weights = copy.deepcopy((local.state_dict(), reference.state_dict()))
        local.load_state_dict(remote.state_dict())
        model = Network(seed=7)
        resumed = ServerOptimizer(make(model.parameters()))
        resumed.load_state_dict(local_state)
        model.load_state_dict(weights)
        assert_close(train(model, resumed, [rank]), train(reference, local, [0, 1]))


def check_overlap(rank):
    weight = nn.Parameter(torch.zeros(3))
    optimizer = ServerOptimizer(torch.optim.SGD([weight], lr=1), overlap=True)
    (weight.sum() * (rank + 1)).backward()
    assert optimizer.store.pull(0).tolist() == [-1.5] * 3 and not weight.any()
    optimizer.param_groups[0]["lr"] = 2
    with pytest.raises(gw.ArgumentError, match="overlap=False"):
        optimizer.step()


def check_different_heads_and_overflow(rank):
    heads = [nn.Parameter(torch.zeros(300_000)) for _ in range(2)]
    optimizer, scaler = ServerOptimizer(torch.optim.SGD(heads, lr=1)), torch.amp.GradScaler("cpu")
    for slope in (torch.inf if rank else 1, 4):
        optimizer.zero_grad()
        scaler.scale(heads[rank].sum() * slope).backward()
        scaler.step(optimizer)
        scaler.update()
    assert all(head.eq(-2).all() for head in heads)


def check_async(rank):
    weight = nn.Parameter(torch.zeros(3))
    optimizer = ServerOptimizer(torch.optim.SGD([weight], lr=0.5), "async")
    for turn, steps in enumerate((3, 2)):
        for _ in range(steps if rank == turn else 0):
            optimizer.zero_grad()
            weight.sum().backward()
            optimizer.step()
        optimizer.store.barrier()
    assert weight.tolist() == [[-1.5, -2.5][rank]] * 3


def every_check():
    rank = int(os.environ["GRADWIRE_RANK"])
    for check in (check_training, check_overlap, check_different_heads_and_overflow, check_async):
        check(rank)
    weight = nn.Parameter(torch.zeros(3))
    optimizer = ServerOptimizer(sgd([weight]))
    weight.sum().backward()
    if rank == 1:
        wait_until(Path("ready").exists, "rank 0's optimizer")
        os.kill(os.getpid(), signal.SIGKILL)
    Path("ready").touch()
    with pytest.raises(gw.PeerLostError):
        optimizer.step()


def test_two_workers_match_one_process(new_job):
    new_job().start(every_check).wait({"worker1": -signal.SIGKILL})


def descend(optimizer, steps):
    for _ in range(steps):
        for group in optimizer.param_groups:
            for weight in group["params"]:
                weight.grad = torch.ones_like(weight)
        optimizer.step()


def test_master_weights_survive_a_state_dict():
    """Each step is too small to change a bfloat16 weight."""
    weight = nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
    optimizer = ServerOptimizer(torch.optim.SGD([weight], lr=2**-10))
    for _ in range(16):
        descend(optimizer, 1)
        optimizer.load_state_dict(optimizer.state_dict())
    assert weight.tolist() == [1 - 2**-6] * 2
    optimizer.close()


def test_it_takes_over_state_and_new_groups():
    def run(wrap):
        first, second = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(3))
        optimizer = sgd([first])
        descend(optimizer, 2)
        optimizer = wrap(optimizer)
        optimizer.add_param_group({"params": second, "lr": 0.3})
        descend(optimizer, 2)
        return first, second

    assert_close(run(ServerOptimizer), run(lambda optimizer: optimizer))


def test_refusals_change_nothing():
    weight, other = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(3))
    with pytest.raises(gw.ArgumentError, match="NAdam"):
        ServerOptimizer(torch.optim.NAdam([weight]))
    with pytest.raises(gw.ArgumentError, match="mode"):
        ServerOptimizer(sgd([weight]), "dist_sync")
    optimizer = ServerOptimizer(sgd([weight]))
    descend(optimizer, 1)
    before = optimizer.state_dict()
    for wrong, message in ((sgd([other]), "shape"), (sgd([weight, other]), "groups"), (MAKERS[2]([weight]), "exp_avg")):
        descend(wrong, 1)
        with pytest.raises(gw.ArgumentError, match=message):
            optimizer.load_state_dict(wrong.state_dict())
    assert_close(optimizer.state_dict(), before)
    optimizer.close()
