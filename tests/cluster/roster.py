"""Starts a job's processes one at a time, signals them, and orders events between them."""

import os
import signal
import socket
import sys
import time
from pathlib import Path

import harness
import numpy as np
import pytest
from harness import job_settings, wait_until

import gradwire as gw

# The contract's bound on naming a dead peer or a disagreement.
NOTICE_SECONDS = 2

layouts = pytest.mark.parametrize("servers", [0, 2], ids=["embedded", "dedicated"])


class Roster:
    """The settings of one job, whose processes the test starts itself."""

    def __init__(self, job, function, *arguments, workers=2, servers=0, **settings):
        self.job = job
        self.settings = job_settings(job.folder, workers, servers) | settings
        self.worker_command = job.command(function, *arguments)

    def start(self, role, rank=0, name=None, **overrides):
        settings = self.settings | {"rank": rank} | overrides
        env = {f"GRADWIRE_{key.upper()}": str(value) for key, value in settings.items() if value is not None}
        command = self.worker_command if role == "worker" else [sys.executable, harness.__file__, role]
        return self.job.spawn(name or f"{role}{rank}", command, env)

    def start_dedicated(self):
        servers = self.settings["num_servers"]
        if servers:
            self.start("scheduler")
        for rank in range(servers):
            self.start("server", rank)
        return self


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return f"tcp://127.0.0.1:{probe.getsockname()[1]}"


def announce(event, folder=Path()):
    (folder / event).touch()


def await_events(*events):
    wait_until(lambda: all(Path(event).exists() for event in events), events)


def await_job(job, *events):
    """Waits for workers' events, and stops waiting if a process fails first."""

    def happened():
        for name, process in job.processes.items():
            assert (process.poll() or 0) <= 0, job.log(name)
        return all((job.folder / event).exists() for event in events)

    wait_until(happened, events)


def send_signal(job, name, number):
    """Returns the time, on a clock that every process of the host shares."""
    sent = time.monotonic()
    os.kill(job.processes[name].pid, number)
    return sent


def kill(job, name):
    return send_signal(job, name, signal.SIGKILL)


def failing_roles(job):
    """For Job.wait: dedicated roles fail when their job does."""
    return {name: 1 for name in job.processes if name.startswith(("server", "scheduler"))}


def failure_of(call, *arguments):
    """The error that a call must raise, and when it did."""
    with pytest.raises(gw.Error) as failure:
        call(*arguments)
    return failure.value, time.monotonic()


def sum_ranks(offset=0):
    """A whole job: both kinds of exchange, each of which gives the sum of offset + rank."""
    kv = gw.create("dist_sync")
    kv.init("k", np.zeros(1 << 17))
    pushed = kv.pushpull("k", np.full(1 << 17, float(offset + kv.rank)))
    return {*pushed, *kv.allreduce(np.full(3, offset + kv.rank))}
