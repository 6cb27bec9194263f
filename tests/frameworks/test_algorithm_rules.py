"""Each algorithm on three worker processes, against its update rule worked out here in NumPy."""

import os

import numpy as np
import pytest
import torch
from harness import Job

from gradwire.torch.algorithms import DiLoCo, Downpour, ElasticAveraging

WORKERS, SIZE, SPLIT = 3, 10, 6
# Who steps at each turn. Workers take unequal numbers of steps, and end part of the way through a period.
TURNS = np.random.default_rng(0).choice(WORKERS, 41, p=[0.5, 0.3, 0.2]).tolist()
DOWNPOUR = [{"period": 1}, {"period": 3, "lr_decay": 0.1, "weight_decay": 0.05}]
ELASTIC = [
    {"period": 1, "moving_rate": 0.3},
    {"period": 3, "moving_rate": 0.2, "momentum": 0.8, "lr_decay": 0.1, "lr_decay_power": 0.5, "weight_decay": 0.05},
]
DILOCO = [
    ((11, 11, 11), {"period": 4}),
    ((13, 8, 2), {"period": 4, "outer_lr": 0.5, "outer_momentum": 0.6}),
    ((3, 3, 3), {"period": 1, "outer_lr": 1.0, "outer_momentum": 0.0}),
]


def first_weights(rank):
    return np.random.default_rng(rank).normal(size=SIZE)


def gradient(weights, rank, step):
    """It depends on the weights, so taking it at the wrong point shows."""
    return np.tanh(weights - np.random.default_rng([rank, step]).normal(size=SIZE))


def rates(step):
    """Two groups, under a scheduler."""
    return np.where(np.arange(SIZE) < SPLIT, 0.1, 0.03) * 0.95**step


class Model:
    def __init__(self, rank):
        first = torch.tensor(first_weights(rank))
        # The transpose is not contiguous.
        self.parts = [first[:SPLIT].view(2, 3).t().contiguous().t().requires_grad_(), first[SPLIT:].requires_grad_()]
        self.groups = [{"params": self.parts[:1]}, {"params": self.parts[1:], "lr": 0.03}]

    def weights(self):
        return np.concatenate([part.detach().numpy().ravel() for part in self.parts])

    def step(self, optimizer, schedule):
        optimizer.zero_grad()
        wanted = torch.tensor(gradient(self.weights(), optimizer.store.rank, optimizer.steps))
        torch.cat([part.flatten() for part in self.parts]).dot(wanted).backward()
        optimizer.step()
        schedule.step()


def ending(model, optimizer):
    with optimizer.shared_model():
        centre = model.weights()
    own = model.weights()
    optimizer.store.barrier()
    optimizer.finish()
    optimizer.close()
    return {"own": own, "centre": centre, "final": model.weights()}


def take_turns(rank, kind, settings):
    model = Model(rank)
    optimizer = kind(model.groups, 0.1, **settings)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
    for turn in TURNS:
        if turn == rank:
            model.step(optimizer, schedule)
        optimizer.store.barrier()
    return ending(model, optimizer)


def take_local_steps(rank, steps, settings):
    model = Model(rank)
    optimizer = DiLoCo(torch.optim.SGD(model.groups, 0.1, momentum=0.5), **settings)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.95)
    for _ in range(steps[rank]):
        model.step(optimizer, schedule)
    optimizer.finish()
    return ending(model, optimizer)


def run_all():
    rank = int(os.environ["GRADWIRE_RANK"])
    return {
        "downpour": [take_turns(rank, Downpour, settings) for settings in DOWNPOUR],
        "elastic": [take_turns(rank, ElasticAveraging, settings) for settings in ELASTIC],
        "diloco": [take_local_steps(rank, *case) for case in DILOCO],
    }


@pytest.fixture(scope="module")
def results(tmp_path_factory):
    job = Job(tmp_path_factory.mktemp("algorithms") / "job")
    try:
        job.start(run_all, workers=WORKERS, servers=2).wait()
        return [job.result(rank) for rank in range(WORKERS)]
    finally:
        job.stop()


def assert_ending(results, name, case, own, centre, final):
    for rank, result in enumerate(results):
        for what, expected in {"own": own[rank], "centre": centre, "final": final}.items():
            np.testing.assert_allclose(result[name][case][what], expected, atol=1e-12, err_msg=f"{what} of {rank}")
        assert result[name][case]["final"].tobytes() == results[0][name][case]["final"].tobytes()


def downpour(period, lr_decay=0, weight_decay=0):
    centre = first_weights(0)
    weights, unsent, steps = np.tile(centre, (WORKERS, 1)), np.zeros((WORKERS, SIZE)), [0] * WORKERS
    for rank in TURNS:
        w, t = weights[rank], steps[rank]
        update = -rates(t) / (1 + t * lr_decay) * (gradient(w, rank, t) + weight_decay * w)
        unsent[rank] += update
        if t % period == 0:
            centre += unsent[rank]
            weights[rank], unsent[rank] = centre, 0
        else:
            w += update
        steps[rank] += 1
    assert period == 1 or unsent.any()
    return weights, centre, centre + unsent.sum(0)


def elastic(period, moving_rate, momentum=0, lr_decay=0, lr_decay_power=1, weight_decay=0):
    centre = first_weights(0)
    weights, velocities, steps = np.tile(centre, (WORKERS, 1)), np.zeros((WORKERS, SIZE)), [0] * WORKERS
    for rank in TURNS:
        w, v, t = weights[rank], velocities[rank], steps[rank]
        move = moving_rate * (w - centre) if t % period == 0 else 0
        centre += move
        v *= momentum
        w += v
        descent = rates(t) / (1 + t * lr_decay) ** lr_decay_power * (gradient(w, rank, t) + weight_decay * w)
        w -= descent + move
        v -= descent
        steps[rank] += 1
    # The parameters hold the point at which the next gradient is taken.
    return weights + momentum * velocities, centre, centre


def diloco(steps, period, outer_lr=0.7, outer_momentum=0.9):
    centre = torch.tensor(first_weights(0))
    outer = torch.optim.SGD([centre], outer_lr, momentum=outer_momentum, nesterov=outer_momentum > 0)
    velocities = np.zeros((WORKERS, SIZE))
    for start in range(0, max(steps), period):
        deltas = []
        for rank in (rank for rank in range(WORKERS) if steps[rank] > start):
            w = centre.numpy().copy()
            for t in range(start, min(start + period, steps[rank])):
                velocities[rank] = 0.5 * velocities[rank] + gradient(w, rank, t)
                w -= rates(t) * velocities[rank]
            deltas.append(centre.numpy() - w)
        centre.grad = torch.tensor(np.mean(deltas, 0))
        outer.step()
    return [centre.numpy()] * WORKERS, centre.numpy(), centre.numpy()


@pytest.mark.parametrize("case", range(len(DOWNPOUR)))
def test_downpour(results, case):
    assert_ending(results, "downpour", case, *downpour(**DOWNPOUR[case]))


@pytest.mark.parametrize("case", range(len(ELASTIC)))
def test_elastic_averaging(results, case):
    assert_ending(results, "elastic", case, *elastic(**ELASTIC[case]))


@pytest.mark.parametrize("case", range(len(DILOCO)))
def test_diloco(results, case):
    steps, settings = DILOCO[case]
    assert_ending(results, "diloco", case, *diloco(steps, **settings))
