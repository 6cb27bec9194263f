"""Training with top-k and error feedback, computed in one process with nothing from gradwire."""

import collections

import torch
from torch import nn

WORKERS = 2
KEPT = 4
TOPK = {"type": "topk", "k": KEPT}


class Network(nn.Module):
    """Its layers have one shape, so a residual that strayed to another parameter would still fit."""

    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.first, self.middle, self.last = (nn.Linear(16, 16) for _ in range(3))

    def forward(self, inputs, skip=False):
        hidden = self.first(inputs).tanh()
        return self.last(hidden if skip else self.middle(hidden).tanh())


def loss_of(model, step, rank, **keywords):
    inputs = torch.randn(8, 16, generator=torch.Generator().manual_seed(100 * step + rank))
    return model(inputs, **keywords).square().mean()


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.5, momentum=0.5)


def slow_down(optimizer):
    for group in optimizer.param_groups:
        group["lr"] *= 0.5


class TopK:
    """One sender's residual for one tensor."""

    def __init__(self):
        self.residual, self.lr = 0, None

    def __call__(self, values, lr=None):
        if not values.isfinite().all():
            return values
        carry, self.lr = (self.lr / lr if self.lr else 1), lr
        corrected = (values + carry * self.residual).flatten()
        kept = corrected.abs().sort(descending=True, stable=True).indices[:KEPT]
        sent = torch.zeros_like(corrected).index_copy(0, kept, corrected[kept])
        self.residual = (corrected - sent).view_as(values)
        return sent.view_as(values)


class Rule:
    """`whole` names the parameters without a codec. `back` says whether the sum is compressed too."""

    def __init__(self, model, *, whole=(), back=True, knows_lr=False):
        self.model, self.optimizer = model, sgd(model.parameters())
        self.whole, self.back, self.knows_lr = whole, back, knows_lr
        self.senders = collections.defaultdict(TopK)

    def mean(self, name, parts, lr=None):
        if name in self.whole:
            return sum(parts) / WORKERS
        total = sum(self.senders[name, rank](part, lr) for rank, part in enumerate(parts))
        return (self.senders[name, "server"](total, lr) if self.back else total) / WORKERS

    def backward(self, loss):
        """`loss(model, rank)` is None on a rank that has run out of data."""
        named = dict(self.model.named_parameters())
        losses = [loss(self.model, rank) for rank in range(WORKERS)]
        gradients = [
            [None] * len(named) if one is None else torch.autograd.grad(one, named.values(), allow_unused=True)
            for one in losses
        ]
        lr = self.optimizer.param_groups[0]["lr"] if self.knows_lr else None
        for (name, parameter), *parts in zip(named.items(), *gradients, strict=True):
            filled = [torch.zeros_like(parameter) if part is None else part for part in parts]
            parameter.grad = None if all(part is None for part in parts) else self.mean(name, filled, lr)
        if not all(parameter.grad is None or parameter.grad.isfinite().all() for parameter in named.values()):
            self.senders.clear()

    def step(self, loss):
        self.backward(loss)
        self.optimizer.step()

    def train(self, steps, *, slowing=False):
        for step in steps:
            self.step(lambda model, rank, step=step: loss_of(model, step, rank))
            if slowing:
                slow_down(self.optimizer)
        return self.model.state_dict()
