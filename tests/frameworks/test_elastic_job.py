"""ElasticJob against plain PyTorch, which replays the same steps with the same workers in one process."""

import os
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from harness import job_settings, wait_until

import gradwire as gw
from gradwire.torch import ElasticJob

STEPS, FATAL_STEP = 30, 3


def training():
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3), torch.nn.Linear(3, 1)).double()
    # Adagrad has state before its first step, which a replacement of rank 0 must not give to the servers.
    optimizer = torch.optim.Adagrad(model.parameters(), lr=0.1, initial_accumulator_value=0.1)
    # The optimizer lacks this one, as it does a teacher that the loop updates by itself.
    model.teacher = torch.nn.Parameter(torch.zeros(1), requires_grad=False)
    return model, optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)


def loss(model, step, rank):
    inputs = torch.from_numpy(np.random.default_rng([step, rank]).normal(size=(8, 4)))
    return (model(inputs) - inputs[:, :1]).square().mean()


def work():
    model, optimizer, scheduler = training()
    job = ElasticJob(model, optimizer, scheduler, checkpoint="run", checkpoint_every=1)
    if job.replacement:
        Path("joining").touch()
    rolls = {}
    for step in job.steps(STEPS):
        if step == FATAL_STEP and job.rank == 0:
            os._exit(1)
        if step > FATAL_STEP + 2 and job.present == [1]:
            wait_until(Path("joining").exists, "a replacement")
            time.sleep(0.3)
        assert int(model[1].num_batches_tracked) == int(model.teacher) == step
        model.teacher += 1
        assert job.is_leader == (job.rank == job.present[0])
        rolls[step] = job.present
        loss(model, step, job.rank).backward()
        with pytest.raises(gw.ArgumentError, match=r"remove optimizer\.step"):
            optimizer.step()
    return rolls, [parameter.detach().numpy() for parameter in model.parameters()]


def test_a_replacement_trains_on_as_if_it_had_only_missed_some_batches(new_job):
    job = new_job()
    launch = [sys.executable, "-m", "gradwire", "launch", "-n", "2", "-s", "2", "--max-restarts", "1", "--"]
    job.spawn("launcher", [*launch, *job.command(work)])
    (later_rolls, replacements), (rolls, survivors) = job.wait().result(0), job.result(1)
    assert later_rolls and later_rolls == {step: rolls[step] for step in range(min(later_rolls), STEPS)}

    model, optimizer, scheduler = training()
    for step, ranks in (rolls | {FATAL_STEP: [1]}).items():
        optimizer.zero_grad()
        torch.stack([loss(model, step, rank) for rank in ranks]).mean().backward()
        optimizer.step()
        scheduler.step()
        model.teacher += 1
    for expected, survivor, replacement in zip(model.parameters(), survivors, replacements, strict=True):
        assert survivor.tobytes() == replacement.tobytes()
        np.testing.assert_allclose(survivor, expected.detach(), atol=1e-9)


def test_a_resume_restores_parameters_that_the_optimizer_lacks(tmp_path):
    for total in (2, 5):
        model, optimizer, scheduler = training()
        model.append(gw.torch.Embedding(3, 2, store=gw.create("local")))
        job = ElasticJob(model, optimizer, scheduler, checkpoint=tmp_path, elastic=False)
        for _ in job.steps(total):
            model.teacher += 1
        job.close()
        assert model.teacher == total


def die_instead_of_loading():
    def die(optimizer, _):
        if optimizer.store.rank == 0:
            wait_until(Path("joining").exists, "a replacement")
        os._exit(1)

    gw.torch.ServerOptimizer.load = die
    job = ElasticJob(*training(), checkpoint="run")
    Path("joining").touch()
    with pytest.raises(gw.PeerLostError, match="before it had loaded 'run'"):
        next(job.steps(1))


def test_a_replacement_that_is_left_alone_spares_a_checkpoint_that_nobody_loaded(new_job):
    job = new_job()
    earlier = ElasticJob(*training(), checkpoint=job.folder / "run", elastic=False)
    assert list(earlier.steps(2)) == [0, 1]
    earlier.close()
    settings = {f"GRADWIRE_{name.upper()}": str(value) for name, value in job_settings(job.folder, 2, 1).items()}
    job.start(die_instead_of_loading, servers=1, env=settings)
    wait_until(lambda: job.processes["worker1"].poll() is not None, "the first death")
    job.spawn("replacement", job.command(die_instead_of_loading), settings | {"GRADWIRE_RANK": "1"})
    job.wait(expect={"worker0": 1, "worker1": 1})


def test_what_cannot_be_replayed_is_refused():
    model, optimizer, scheduler = training()
    with pytest.raises(gw.ArgumentError, match="could not replay function"):
        ElasticJob(model, optimizer, lambda step: 0.9**step)
    with pytest.raises(gw.ArgumentError, match="made from the optimizer"):
        ElasticJob(model, optimizer, training()[2])
    with pytest.raises(gw.ArgumentError, match="checkpoint_every"):
        ElasticJob(model, optimizer, checkpoint_every=0)
    with pytest.raises(gw.ConfigError, match="server"):
        ElasticJob(model, optimizer, scheduler)
    job = ElasticJob(model, optimizer, scheduler, elastic=False)
    with pytest.raises(gw.ArgumentError, match=r"remove scheduler\.step"), pytest.warns(UserWarning):
        for _ in job.steps(2):
            scheduler.step()
    job.close()
