"""How an ElasticJob ends: with equal models, one leader, and a failure if that leader fails."""

import os
import sys
from pathlib import Path

import torch
from harness import job_settings, wait_until
from test_elastic_job import loss, training
from torch.testing import assert_close

from gradwire.torch import ElasticJob

STEPS, FATAL_STEP, LIMIT = 5, 2, 0.1


def fail_to_save_once():
    model, optimizer, scheduler = training()
    job = ElasticJob(model, optimizer, scheduler, checkpoint="run")
    for step in job.steps(STEPS):
        loss(model, step, job.rank).backward()
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        if job.is_leader:
            sys.exit(3)
        # This worker outlives the leader, until the launcher stops it or has given the leader up.
        wait_until(lambda: "exited with status 3" in Path("launcher.log").read_text(), "the launcher")
    elif job.is_leader:
        torch.save(model.state_dict(), "final.pt")


def launch(job, restarts):
    options = ["-n", "2", "-s", "1", "--max-restarts", str(restarts), "--"]
    job.spawn("launcher", [sys.executable, "-m", "gradwire", "launch", *options, *job.command(fail_to_save_once)])
    return job


def test_a_leader_that_fails_after_the_last_step_fails_the_job(new_job):
    job = launch(new_job(), restarts=0).wait({"launcher": 3})
    assert "the job failed because worker 0" in job.log("launcher")


def test_with_a_restart_left_the_final_model_is_saved(new_job):
    job = launch(new_job(), restarts=1).wait()
    assert "starting the job again" in job.log("launcher")
    assert torch.load(job.folder / "final.pt")["1.num_batches_tracked"] == STEPS


def lose_rank_0():
    model, optimizer, scheduler = training()
    job = ElasticJob(model, optimizer, scheduler, max_grad_norm=LIMIT)
    if job.replacement:
        Path("joining").touch()
    for step in job.steps(STEPS):
        loss(model, step, job.rank).backward()
        if step == FATAL_STEP and job.rank == 0:
            os._exit(1)
        model[2].weight.data.mul_(0.9)
    if not job.replacement:
        Path(f"ended{job.rank}").touch()
        wait_until(Path("joining").exists, "a replacement")
    return job.is_leader, model.state_dict()


def test_survivors_end_equal_and_a_replacement_after_the_last_step_does_not_lead(new_job):
    job = new_job()
    settings = {f"GRADWIRE_{name.upper()}": str(value) for name, value in job_settings(job.folder, 3, 1).items()}
    job.start(lose_rank_0, workers=3, servers=1, env=settings)
    wait_until(lambda: (job.folder / "ended1").exists() or job.processes["worker1"].poll(), "the last step")
    job.spawn("replacement", job.command(lose_rank_0), settings | {"GRADWIRE_RANK": "0"})
    job.wait(expect={"worker0": 1})
    leaders, (late, first, second) = zip(*map(job.result, range(3)), strict=True)
    assert leaders == (False, True, False)
    assert_close(first, second, rtol=0, atol=0)

    model, optimizer, scheduler = training()
    for step in range(STEPS):
        optimizer.zero_grad()
        torch.stack([loss(model, step, rank) for rank in range(step >= FATAL_STEP, 3)]).mean().backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), LIMIT) > LIMIT
        model[2].weight.data.mul_(0.9)
        optimizer.step()
        scheduler.step()
    for name, parameter in model.named_parameters():
        assert_close([first[name], late[name]], [parameter.detach()] * 2)
