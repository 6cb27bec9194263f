"""What an ElasticJob carries besides weights, through deaths and a resume, against plain PyTorch in one process."""

import os
import time
from pathlib import Path

import pytest
import torch
from harness import job_settings, wait_until
from test_elastic_job import loss, training
from torch.amp import GradScaler
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.testing import assert_close

import gradwire as gw
from gradwire.torch import ElasticJob
from gradwire.torch._servers import replicas

EPOCHS, STEPS_PER_EPOCH, FATAL_STEP = 10, 3, 4
STEPS = EPOCHS * STEPS_PER_EPOCH
METRICS = [5.0, 4.0, 4.5, 4.1, 4.2, 3.3, 3.4, 3.5, 3.6, 3.7]


def scaled_training():
    model, optimizer, _ = training()
    plateau = ReduceLROnPlateau(optimizer, factor=0.7, patience=1, cooldown=1)
    return model, optimizer, plateau, GradScaler("cpu", init_scale=1024, growth_interval=3)


def overflowing_loss(model, step, rank):
    """Only rank 1's gradient ever overflows."""
    return loss(model, step, rank) * (torch.inf if rank == 1 and step % 7 in (1, 2) else 1)


def summary(model, optimizer, plateau, scaler):
    return dict(model.named_parameters()), optimizer.param_groups[0]["lr"], plateau.state_dict(), scaler.state_dict()


def in_one_process(teams):
    model, optimizer, plateau, scaler = parts = scaled_training()
    for step, team in enumerate(teams):
        optimizer.zero_grad()
        scaler.scale(torch.stack([overflowing_loss(model, step, rank) for rank in team]).mean()).backward()
        scaler.step(optimizer)
        scaler.update()
        if (step + 1) % STEPS_PER_EPOCH == 0:
            plateau.step(METRICS[step // STEPS_PER_EPOCH])
    assert optimizer.param_groups[0]["lr"] < 0.05 and scaler.get_scale() != 1024
    return summary(*parts)


def assert_same(found, expected):
    assert_close(found[0], expected[0])
    assert found[1:] == expected[1:]


def die_while_sharing():
    """Rank 0 dies once the others have chosen it as the source of their buffers. Then it returns, and rank 3 comes."""
    model, optimizer, plateau, scaler = parts = scaled_training()
    job = ElasticJob(model, optimizer, plateau, scaler=scaler)
    if job.replacement:
        Path(f"joining{job.rank}").touch()
    teams, before, own = {}, {}, {}
    for epoch in range(EPOCHS):
        for step in job.steps((epoch + 1) * STEPS_PER_EPOCH):
            if step > 3 * STEPS_PER_EPOCH and len(job.present) < 4:
                Path("short").touch()
                wait_until(lambda: Path("joining0").exists() and Path("joining3").exists(), "two newcomers")
                time.sleep(0.2)
            teams[step], before[step] = job.present, model[1].running_mean.clone()
            scaler.scale(overflowing_loss(model, step, job.rank)).backward()
            own[step] = model[1].running_mean.clone()
            if step == FATAL_STEP and job.rank == 0:
                replicas._broadcast = lambda *_: os._exit(1)
        plateau.step(METRICS[epoch])
    return teams, before, own, summary(*parts)


def test_survivors_and_newcomers_have_the_present_buffers_scale_and_plateau(new_job):
    job = new_job()
    settings = {f"GRADWIRE_{name.upper()}": str(value) for name, value in job_settings(job.folder, 3).items()}
    settings["GRADWIRE_MAX_WORKERS"] = "4"
    job.start(die_while_sharing, workers=3, env=settings)
    wait_until(lambda: (job.folder / "short").exists() or job.processes["worker1"].poll(), "steps without rank 0")
    for rank in "03":
        job.spawn(f"newcomer{rank}", job.command(die_while_sharing), settings | {"GRADWIRE_RANK": rank})
    teams, before, own, summaries = zip(*map(job.wait(expect={"worker0": 1}).result, range(4)), strict=True)

    assert not own[1][FATAL_STEP].equal(own[2][FATAL_STEP])
    for rank, step in ((1, FATAL_STEP + 1), (2, FATAL_STEP + 1), (0, min(teams[0])), (3, min(teams[3]))):
        leader = 1 if step == FATAL_STEP + 1 else teams[1][step - 1][0]
        assert before[rank][step].equal(own[leader][step - 1])
    expected = in_one_process((teams[1] | {FATAL_STEP: [1, 2]}).values())
    for found in summaries:
        assert_same(found, expected)


@pytest.mark.parametrize("stop", [4 * STEPS_PER_EPOCH, 5 * STEPS_PER_EPOCH + 1])
def test_a_resume_restores_the_scale_and_the_plateau(tmp_path, stop):
    def train_until(last):
        model, optimizer, plateau, scaler = parts = scaled_training()
        job = ElasticJob(model, optimizer, plateau, scaler=scaler, checkpoint=tmp_path, elastic=False)
        for epoch in range(EPOCHS):
            for step in job.steps(min(last, (epoch + 1) * STEPS_PER_EPOCH)):
                scaler.scale(overflowing_loss(model, step, 1)).backward()
                if step % 2:
                    scaler.unscale_(optimizer)
            plateau.step(METRICS[epoch])
        job.close()
        return summary(*parts)

    train_until(stop)
    assert_same(train_until(STEPS), in_one_process([[1]] * STEPS))


def test_a_scaler_is_the_jobs_to_step():
    model, optimizer, _, scaler = scaled_training()
    with pytest.raises(gw.ArgumentError, match="scaler must be"):
        ElasticJob(model, optimizer, scaler=2.0)
    job = ElasticJob(model, optimizer, elastic=False)
    with pytest.raises(gw.ArgumentError, match="pass it as scaler="):
        for step in job.steps(1):
            scaler.scale(loss(model, step, 0)).backward()
    with pytest.raises(gw.ArgumentError, match=r"scaler\.step\(\)"):
        scaler.step(optimizer)
    job.close()
