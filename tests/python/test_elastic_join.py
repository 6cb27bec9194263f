"""What Python adds to joining an elastic store."""

import os
import signal
from pathlib import Path

import numpy as np
import pytest
from harness import interrupt_after, wait_until

import gradwire as gw
from gradwire._binding.survey import survey


def wait_in_an_implicit_join():
    kv = gw.create("dist_sync", elastic=True)
    kv.init("w", np.zeros(1))
    if kv.membership()["replacement"]:
        server = survey(os.environ["GRADWIRE_RENDEZVOUS"])["nodes"][-1]["pid"]
        os.kill(server, signal.SIGSTOP)
        interrupt_after(0.5)
        with pytest.raises(KeyboardInterrupt):
            kv.push_async("w", np.ones(1))
        os.kill(server, signal.SIGCONT)
        Path("interrupted").touch()
        os._exit(0)
    assert kv.join() == 0
    kv.barrier()
    if kv.rank == 1:
        os._exit(1)
    wait_until(Path("interrupted").exists, "the replacement's Ctrl-C", 25)


def test_ctrl_c_ends_an_implicit_join(new_job):
    job = new_job()
    command = job.command(wait_in_an_implicit_join)
    launch = [command[0], "-m", "gradwire", "launch", "-n", "2", "-s", "1", "--max-restarts", "1", "--"]
    job.spawn("launcher", [*launch, *command])
    assert "replacing it" in job.wait().log("launcher")


def test_elastic_is_a_flag():
    with pytest.raises(gw.ConfigError, match="elastic must be True, False or None"):
        gw.create("dist_sync", elastic="no")
