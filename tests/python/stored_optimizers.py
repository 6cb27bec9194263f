"""The runs behind tests/fixtures/optimizers-v1. Run as a script, it writes that folder's files to its argument."""

import sys
from pathlib import Path

import torch
from torch import nn

from gradwire.torch import ElasticJob, ServerOptimizer
from gradwire.torch.algorithms import DiLoCo, Downpour, ElasticAveraging

SAVED_AT, TOTAL = 3, 7
MAKERS = {
    "server": lambda params: ServerOptimizer(torch.optim.Adam(params, 0.1)),
    "downpour": lambda params: Downpour(params, 0.1, period=2),
    "eamsgd": lambda params: ElasticAveraging(params, 0.1, period=2, moving_rate=0.4, momentum=0.5),
    "diloco": lambda params: DiLoCo(torch.optim.Adam(params, 0.1), period=2),
}


def new_model(start=0.0):
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 1))
    for parameter in model.parameters():
        parameter.detach().copy_(torch.linspace(start + 0.2, 1, parameter.numel()).view_as(parameter))
    return model


def backward(model, step):
    inputs = torch.arange(8.0).view(4, 2).add(step).sin()
    (model(inputs) - inputs[:, :1]).square().mean().backward()


def train(model, optimizer, steps):
    for step in steps:
        optimizer.zero_grad()
        backward(model, step)
        optimizer.step()


def train_job(model, checkpoint, total):
    job = ElasticJob(model, torch.optim.Adam(model.parameters(), 0.1), checkpoint=checkpoint, elastic=False)
    for step in job.steps(total):
        backward(model, step)
    job.close()


def write(folder):
    for name, make in MAKERS.items():
        model = new_model()
        optimizer = make(model.parameters())
        train(model, optimizer, range(SAVED_AT))
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, folder / f"{name}.pt")
        optimizer.save(folder / name)
        optimizer.close()
    train_job(new_model(), folder / "job", SAVED_AT)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
