"""Ordinary training loops under ServerOptimizer, against the same loop in one process on the ranks' mean gradient."""

import copy
import os
import traceback
from functools import partial

import pytest
import torch
from harness import Job
from torch import nn
from torch.nn.utils import clip_grad_norm_, clip_grad_value_
from torch.optim.lr_scheduler import ChainedScheduler, ExponentialLR, LinearLR, SequentialLR
from torch.testing import assert_close

import gradwire as gw
from gradwire.torch import ServerOptimizer

RANKS, STEPS = (0, 1), 4
CHECKS = {}


def check(function):
    CHECKS[function.__name__] = function
    return function


class Network(nn.Module):
    """Each rank uses its own head, and none uses the third."""

    def __init__(self, seed=0, norm=nn.Identity):
        super().__init__()
        torch.manual_seed(seed)
        self.body = nn.Sequential(nn.Linear(40, 60), norm(60), nn.Tanh())
        self.heads = nn.ModuleList(nn.Linear(60, 1) for _ in range(3))

    def loss(self, step, rank):
        inputs = torch.randn(8, 40, generator=torch.Generator().manual_seed(2 * step + rank))
        return (self.heads[rank](self.body(inputs)) - 3 * rank - inputs[:, :1]).square().mean()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9, weight_decay=0.01)


def nothing(_):
    pass


def train(model, optimizer, ranks, on_gradients=nothing, on_weights=nothing, steps=range(STEPS)):
    for step in steps:
        optimizer.zero_grad()
        for rank in ranks:
            # As under DistributedDataParallel, only the first rank's batch counts in the buffers.
            buffers = copy.deepcopy(list(model.buffers()))
            (model.loss(step, rank) / len(ranks)).backward()
            for buffer, before in zip(model.buffers(), buffers, strict=True):
                buffer.copy_(buffer if rank == ranks[0] else before)
        on_gradients(model)
        optimizer.step()
        on_weights(model)
    return model.state_dict()


def expected(norm=nn.Identity, **loop):
    model = Network(norm=norm)
    return train(model, sgd(model), RANKS, **loop)


def trained(rank, settings=None, **loop):
    model = Network(rank)
    return train(model, ServerOptimizer(sgd(model), **(settings or {})), [rank], **loop)


def each_gradient(change):
    return lambda model: [change(parameter) for parameter in model.body.parameters()]


def clip_to(limit):
    return lambda model: clip_grad_norm_(model.parameters(), limit)


def limit_for_rank_1():
    """A norm that only rank 1's first gradient exceeds."""
    norms = []
    for rank in RANKS:
        model = Network()
        model.loss(0, rank).backward()
        norms.append(float(clip_grad_norm_(model.parameters(), torch.inf)))
    assert norms[0] < norms[1]
    return sum(norms) / 2


def clamp_one_element(model):
    largest = model.body[0].weight.grad.abs().flatten().topk(2).values
    clip_grad_value_(model.body[0].weight, float(largest.mean()))


@check
def max_grad_norm_clips_the_mean(rank):
    for limit in (0.5, limit_for_rank_1(), 1e4):
        assert_close(trained(rank, {"max_grad_norm": limit}), expected(on_gradients=clip_to(limit)))
    assert_close(trained(rank, {"max_grad_norm": 0.5, "overlap": True}), expected(on_gradients=clip_to(0.5)))


@check
def clipping_a_ranks_own_gradient_is_refused(rank):
    for clip in (
        clip_to(0.5),
        clip_to(limit_for_rank_1()),
        lambda model: clip_grad_norm_(model.heads.parameters(), 0.1),
        lambda model: clip_grad_value_(model.parameters(), 0.05),
        clamp_one_element,
        each_gradient(lambda parameter: parameter.grad.data.clamp_(-0.05, 0.05)),
        each_gradient(lambda parameter: setattr(parameter, "grad", parameter.grad.clamp(-0.05, 0.05))),
    ):
        model = Network()
        optimizer = ServerOptimizer(sgd(model))
        with pytest.raises(gw.ArgumentError, match="max_grad_norm"):
            train(model, optimizer, [rank], on_gradients=clip)
        assert_close(train(model, optimizer, [rank]), expected())


@check
def changes_that_commute_with_the_mean_go_through(rank):
    for change in (
        clip_to(1e4),
        lambda model: [p.grad.div_(3) for p in model.parameters() if p.grad is not None],
        each_gradient(lambda parameter: parameter.grad.data.mul_(-0.1)),
        each_gradient(lambda parameter: parameter.grad[::2].zero_()),
        each_gradient(lambda parameter: parameter.grad.add_(parameter.detach(), alpha=0.1)),
    ):
        assert_close(trained(rank, on_gradients=change), expected(on_gradients=change))


@check
def any_change_may_follow_synchronize(rank):
    def clamp(model):
        clip_grad_value_(model.parameters(), 0.05)

    model = Network()
    optimizer = ServerOptimizer(sgd(model))
    result = train(model, optimizer, [rank], on_gradients=lambda model: (optimizer.synchronize(), clamp(model)))
    assert_close(result, expected(on_gradients=clamp))


@check
def a_grad_scaler_works_when_one_rank_overflows(rank):
    for limit, unscale in ((None, True), (0.5, True), (0.5, False)):
        model, scaler = Network(), torch.amp.GradScaler("cpu", init_scale=1000, growth_interval=2)
        optimizer = ServerOptimizer(sgd(model), **({"max_grad_norm": limit} if limit else {}))
        for step in range(STEPS + 1):
            optimizer.zero_grad()
            scaler.scale(model.loss(step, rank) * (torch.inf if step == rank == 1 else 1)).backward()
            if unscale:
                scaler.unscale_(optimizer)
            scaler.step(optimizer)
            scaler.update()
        assert_close(model.state_dict(), expected(on_gradients=clip_to(limit or 1e9), steps=[0, 2, 3, 4]))


@check
def only_the_rows_that_changed_travel(rank):
    def run(ranks, kind, wrap):
        torch.manual_seed(0)
        table = nn.Embedding(20_000, 8, sparse=True)
        optimizer = wrap(kind(table.parameters(), lr=0.1))
        before = optimizer.store.stats()["bytes_received"] if len(ranks) == 1 else None
        for step in range(STEPS):
            optimizer.zero_grad()
            for own in ranks:
                if (step, own) != (1, 0):
                    (table(torch.tensor([own, 19_999 - step, 5, 5])).square().sum() / len(ranks)).backward()
            optimizer.step()
        assert before is None or optimizer.store.stats()["bytes_received"] - before < table.weight.nbytes / 10
        if kind is torch.optim.SGD:
            # One rank's gradient is dense, so every row changes.
            optimizer.zero_grad()
            for own in ranks:
                ((table.weight if own else table(torch.tensor([3]))).sum() / len(ranks)).backward()
            optimizer.step()
        return table.weight

    for kind, overlap in ((torch.optim.SGD, False), (torch.optim.Adagrad, False), (torch.optim.SparseAdam, True)):
        served = run([rank], kind, partial(ServerOptimizer, overlap=overlap))
        with torch.sparse.check_sparse_tensor_invariants():
            assert_close(served, run(RANKS, kind, lambda optimizer: optimizer))


@check
def sparse_rows_are_clipped(rank):
    def run(ranks, wrap, clip):
        torch.manual_seed(0)
        table = nn.Embedding(6, 2, sparse=True)
        optimizer = wrap(torch.optim.SparseAdam(table.parameters(), lr=0.1, eps=0.1))
        for step in range(STEPS):
            optimizer.zero_grad()
            for own in ranks:
                (table(torch.tensor([own, step, step])).square().sum() / len(ranks)).backward()
            if clip:
                table.weight.grad.mul_(min(1, 0.5 / table.weight.grad.to_dense().norm()))
            optimizer.step()
        return table.weight

    clipped = run([rank], lambda optimizer: ServerOptimizer(optimizer, max_grad_norm=0.5), clip=False)
    assert_close(clipped, run(RANKS, lambda optimizer: optimizer, clip=True))
    with pytest.raises(gw.ArgumentError, match="max_grad_norm"):
        run([rank], ServerOptimizer, clip=True)


@check
def changed_weights_hold(rank):
    for change in (
        lambda model: [parameter.data.mul_(0.5) for parameter in model.parameters()],
        lambda model: model.body[0].weight.data.clamp_(-0.15, 0.15),
        lambda model: model.body[0].weight.data[17, 3].zero_(),
        lambda model: model.body[0].weight.data.neg_(),
        lambda model: model.body[0].weight.detach().numpy()[30].fill(0),
        lambda model: setattr(model.body[0].weight, "data", model.body[0].weight.data.flip(0)),
    ):
        for settings in ({}, {"overlap": True}):
            assert_close(trained(rank, settings, on_weights=change), expected(on_weights=change))


@check
def a_change_on_any_one_rank_holds(rank):
    for owner in RANKS:
        weight = nn.Parameter(torch.ones(5000))
        optimizer = ServerOptimizer(torch.optim.SGD([weight], lr=1))
        if rank == owner:
            weight.data[1234] = 7
        weight.sum().backward()
        optimizer.step()
        assert (weight[1234], weight.count_nonzero()) == (6, 1)


@check
def different_changes_are_merged_unless_they_conflict(rank):
    weight = nn.Parameter(torch.ones(3))
    optimizer = ServerOptimizer(torch.optim.SGD([weight], lr=1))
    weight.data[rank] = 5 + rank
    weight.sum().backward()
    optimizer.step()
    assert weight.tolist() == [4, 5, 0]
    weight.data[2] = 5 + rank
    with pytest.raises(gw.MismatchError, match="different values"):
        optimizer.step()
    assert optimizer.store.pull(0).tolist() == [4, 5, 0]


@check
def a_change_that_cannot_hold_is_refused(rank):
    weight = nn.Parameter(torch.ones(3))
    optimizer = ServerOptimizer(torch.optim.SGD([weight], lr=1), "async")
    weight.sum().backward()
    weight.data.mul_(5)
    with pytest.raises(gw.ArgumentError, match="async mode"):
        optimizer.step()
    optimizer.finish()
    optimizer.step()
    optimizer.finish()
    assert weight.tolist() == [3, 3, 3]

    weight = nn.Parameter(torch.ones(3))
    optimizer = ServerOptimizer(torch.optim.SGD([weight], lr=1), overlap=True)
    weight.sum().backward()
    weight.data.mul_(5)
    with pytest.raises(gw.ArgumentError, match="overlap=False"):
        optimizer.step()


@check
def a_change_keeps_the_other_master_weights(rank):
    """Each step is too small to change a bfloat16 weight."""
    weight = nn.Parameter(torch.ones(2, dtype=torch.bfloat16))
    optimizer = ServerOptimizer(torch.optim.SGD([weight], lr=2**-10))
    for step in range(16):
        weight.grad = torch.ones_like(weight)
        optimizer.step()
        weight.data[0] = step
    assert weight.tolist() == [15, 1 - 2**-6]


@check
def buffers_are_shared_and_saved_without_being_named(rank):
    for index, norm in enumerate((nn.BatchNorm1d, lambda size: nn.BatchNorm1d(size, affine=False))):
        model, resumed = Network(rank, norm), Network(7, norm)
        optimizer = ServerOptimizer(sgd(model))
        assert_close(train(model, optimizer, [rank], steps=range(2)), expected(norm, steps=range(2)))
        optimizer.save(f"buffers{index}")
        optimizer = ServerOptimizer(sgd(resumed))
        optimizer.load(f"buffers{index}")
        assert_close(train(resumed, optimizer, [rank], steps=range(2, STEPS)), expected(norm))


@check
def a_named_model_starts_from_rank_0s(rank):
    def new_model():
        model = Network(rank, nn.BatchNorm1d)
        model.register_buffer("phases", torch.randn(3, 2, dtype=torch.complex64).t())
        model.register_buffer("own", torch.full([rank + 1], rank), persistent=False)
        return model

    model = new_model()
    with pytest.raises(gw.MismatchError, match=r"'phases' differs.*model="):
        ServerOptimizer(sgd(model))
    optimizer = ServerOptimizer(sgd(model.heads), model=model)
    assert model.own.tolist() == [rank] * (rank + 1)
    rank = 0
    assert_close(model.state_dict(), new_model().state_dict())

    optimizer.save("named")
    with pytest.raises(gw.MismatchError, match="renamed"):
        ServerOptimizer(sgd(model.heads), model=model.body).load("named")


@check
def a_state_dict_carries_residuals(rank):
    def run(model, steps, state=None):
        optimizer = ServerOptimizer(sgd(model), compression={"type": "topk", "k": 0.1})
        scaler = torch.amp.GradScaler("cpu", growth_interval=1)
        if state is not None:
            optimizer.load_state_dict(state)
        for step in steps:
            optimizer.zero_grad()
            scaler.scale(model.loss(step, rank)).backward()
            scaler.step(optimizer)
            scaler.update()
        return optimizer.state_dict()

    unbroken, resumed = Network(), Network()
    run(unbroken, range(STEPS))
    torch.save(run(resumed, range(2)), f"state{rank}.pt")
    run(resumed, range(2, STEPS), torch.load(f"state{rank}.pt"))
    assert_close(resumed.state_dict(), unbroken.state_dict())
    sgd(resumed).load_state_dict(torch.load(f"state{rank}.pt"))


def every_check():
    rank, failures = int(os.environ["GRADWIRE_RANK"]), {}
    for name, function in CHECKS.items():
        try:
            function(rank)
        except (Exception, pytest.fail.Exception):
            failures[name] = traceback.format_exc()
    return failures


@pytest.fixture(scope="module")
def failures(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("loops") / "job")
    try:
        job.start(every_check).wait()
        return [job.result(rank) for rank in RANKS]
    finally:
        job.stop()


@pytest.mark.parametrize("name", CHECKS)
def test_on_two_workers(failures, name):
    for of_rank in failures:
        assert name not in of_rank, of_rank[name]


@pytest.mark.parametrize(
    "schedule",
    [
        lambda optimizer: ExponentialLR(optimizer, 0.5),
        lambda optimizer: SequentialLR(optimizer, [LinearLR(optimizer), ExponentialLR(optimizer, 0.5)], [1]),
        lambda optimizer: ChainedScheduler([LinearLR(optimizer), ExponentialLR(optimizer, 0.5)]),
    ],
    ids=["exponential", "sequential", "chained"],
)
def test_a_resumed_scheduler_goes_on_at_its_rate(tmp_path, schedule):
    def start(wrap):
        model = Network()
        optimizer = wrap(sgd(model))
        scheduler = schedule(optimizer)
        return optimizer, scheduler, partial(train, model, optimizer, [0], on_weights=lambda _: scheduler.step())

    first, its_scheduler, run = start(ServerOptimizer)
    run(steps=range(2))
    first.save(tmp_path)
    first.close()
    resumed, scheduler, run = start(ServerOptimizer)
    resumed.load(tmp_path)
    scheduler.load_state_dict(its_scheduler.state_dict())
    weights = run(steps=range(2, STEPS))
    resumed.close()
    assert_close(weights, start(lambda optimizer: optimizer)[2]())


def test_a_resume_restores_parameters_that_the_optimizer_lacks(tmp_path):
    model, resumed = Network(), Network(seed=1)
    first, second = (ServerOptimizer(sgd(each.heads), model=each) for each in (model, resumed))
    train(model, first, [0], on_weights=lambda _: model.body[0].weight.data.mul_(0.9))
    first.save(tmp_path)
    second.load(tmp_path)
    assert_close(resumed.state_dict(), model.state_dict())
    first.close()
    second.close()


def test_bad_arguments_are_named():
    for settings, message in (
        ({"max_grad_norm": 0}, "max_grad_norm must be"),
        ({"max_grad_norm": "1"}, "max_grad_norm must be"),
        ({"max_grad_norm": 1, "overlap": True, "mode": "async"}, "overlap=False"),
        ({"model": [1]}, "nn.Module"),
    ):
        with pytest.raises(gw.ArgumentError, match=message):
            ServerOptimizer(sgd(Network()), **settings)


def test_a_buffer_that_changed_shape_is_not_saved_in_silence(tmp_path):
    model = Network(norm=nn.BatchNorm1d)
    optimizer = ServerOptimizer(sgd(model))
    model.body[1].running_mean = torch.zeros(3)
    with pytest.raises(gw.ArgumentError, match=r"'body\.1\.running_mean' has changed shape"):
        optimizer.save(tmp_path)
    optimizer.close()
