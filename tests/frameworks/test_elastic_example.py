"""examples/elastic.py under the launcher, with its processes killed."""

import os
import re
import signal
import sys
from pathlib import Path

from harness import wait_until

EXAMPLE = Path(__file__).parents[2] / "examples" / "elastic.py"


def launch(job, *arguments, servers=1):
    options = ["-n", "2", "-s", str(servers), "--max-restarts", "1"]
    command = [sys.executable, str(EXAMPLE), "--checkpoint", "run", *arguments]
    return job.spawn("launcher", [sys.executable, "-m", "gradwire", "launch", *options, "--", *command])


def outcome(job):
    log = job.wait().log("launcher")
    ((accuracy, weights),) = re.findall(r"Test accuracy: ([\d.]+)% after 600 steps, weights (\w+)", log)
    assert float(accuracy) > 95
    return log, weights


def children(pid):
    return [int(child) for child in Path(f"/proc/{pid}/task/{pid}/children").read_text().split()]


def kill(job, role):
    processes = [pid for reaper in children(job.processes["launcher"].pid) for pid in children(reaper)]
    ending = f"\0{role}\0".encode()
    os.kill(min(pid for pid in processes if Path(f"/proc/{pid}/cmdline").read_bytes().endswith(ending)), signal.SIGKILL)


def test_it_loses_rank_0_regains_it_and_converges(new_job):
    job = new_job()
    launch(job, "--crash-at", "70", "--pause", "0.3")
    log, _ = outcome(job)
    lines = re.findall(r"\[worker (\d)\] step +(\d+) .* workers (.*)", log)
    alone = [int(step) for rank, step, present in lines if (rank, present) == ("1", "[1]")]
    together = [int(step) for rank, step, present in lines if (rank, present) == ("0", "[0, 1]")]
    assert alone[0] == 71 and together[-1] > alone[-1]
    assert "starting the job again" not in log


def test_it_reaches_the_weights_of_an_unbroken_run_by_resuming_or_by_failing_over(new_job):
    unbroken, broken, replicated = new_job(), new_job(), new_job()
    launch(unbroken)
    _, expected = outcome(unbroken)

    launch(replicated, servers=2)
    for step, role in ((100, "server"), (200, "scheduler")):
        wait_until(lambda step=step: f"step  {step}" in replicated.log("launcher"), f"step {step}")
        kill(replicated, role)
    log, weights = outcome(replicated)
    assert weights == expected and "starting the job again" not in log

    launch(broken)
    wait_until(lambda: "step  100" in broken.log("launcher"), "a checkpoint")
    kill(broken, "server")
    log, weights = outcome(broken)
    assert int(re.search(r"starting the job again.*?step +(\d+)", log, re.DOTALL)[1]) >= 100
    assert weights == expected
