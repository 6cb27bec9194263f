"""The examples of readers, run as their first lines say."""

import contextlib
import os
import re
import signal
import sys
from pathlib import Path

import torch
from harness import job_settings, wait_until
from torch.testing import assert_close

EXAMPLES = Path(__file__).parents[2] / "examples"
GRADWIRE = [sys.executable, "-m", "gradwire"]


def example(name, *arguments):
    return [sys.executable, str(EXAMPLES / name), *arguments]


def await_text(job, name, text):
    wait_until(lambda: job.processes[name].poll() is not None or text in job.log(name), text)
    assert text in job.log(name)


def test_the_policy_learns_though_its_rollouts_are_frozen_and_killed(new_job):
    job = new_job()
    job.spawn("trainer", [*GRADWIRE, "launch", "-n", "1", "--", *example("policy_gradient.py")])
    await_text(job, "trainer", "update 5:")
    for pid, number in zip(re.findall(r"process (\d+)", job.log("trainer"))[-2:], ("SIGKILL", "SIGSTOP"), strict=True):
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid), getattr(signal, number))
    assert "update 80:" not in job.log("trainer")
    lengths = [int(length) for length in re.findall(r"stood for (\d+)", job.wait().log("trainer"))]
    assert len(lengths) == 16 and lengths[0] < 60 and max(lengths[-6:]) > 130, lengths


def test_the_scorer_follows_the_dlrm_and_then_its_checkpoint(new_job):
    job = new_job()
    settings = job_settings(job.folder, 2)
    env = {"GRADWIRE_RENDEZVOUS": settings["rendezvous"], "GRADWIRE_TOKEN": settings["token"]}
    job.spawn("scorer", example("dlrm_scorer.py", "--scores", "live.pt"), env)
    trainer = example("dlrm.py", "--steps", "70", "--checkpoint", "saved", "--scores", "own.pt", "--stay", "600")
    job.spawn("trainer", [*GRADWIRE, "launch", "-n", "2", "-s", "1", "--", *trainer], env)
    await_text(job, "scorer", "step 70:")
    wait_until((job.folder / "saved/dense.pt").exists, "the checkpoint")
    job.processes["trainer"].terminate()
    ended = {"trainer": -signal.SIGTERM}
    job.wait(ended)
    aucs = [float(auc) for auc in re.findall(r"AUC ([\d.]+)", job.log("scorer"))]
    assert aucs[0] < aucs[-1] > 0.7, aucs

    job.spawn("serve", [*GRADWIRE, "serve", "saved/tables-70"], env)
    job.spawn("later", example("dlrm_scorer.py", "--dense", "saved/dense.pt", "--scores", "served.pt"), env)
    job.spawn("no launcher", example("dlrm.py", "--steps", "2"))
    await_text(job, "later", "step 70:")
    await_text(job, "no launcher", "step 2:")
    for name in ("live.pt", "served.pt"):
        assert_close(torch.load(job.folder / name), torch.load(job.folder / "own.pt"))
