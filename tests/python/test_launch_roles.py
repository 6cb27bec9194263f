"""The launcher under ps-lite's variables, where it plays one role, and its pinning of workers."""

import json
import os
import signal
import socket
import subprocess
import sys

import pytest

from gradwire._cli import commands
from gradwire.launch import numa

WORKER = """
import json, os, sys, gradwire as gw, numpy as np
with gw.create("dist_sync") as kv:
    names = "RANK", "LOCAL_RANK", "BYTEPS_LOCAL_RANK", "BYTEPS_LOCAL_SIZE", "DMLC_WORKER_ID", "DMLC_NUM_WORKER"
    total = int(kv.allreduce(np.array(kv.rank + 1)))
    print(json.dumps([kv.rank, kv.num_servers, total, sys.argv[1], *map(os.environ.get, names)]))
"""
SETTINGS = {"DMLC_NUM_WORKER": "2", "DMLC_NUM_SERVER": "1", "DMLC_PS_ROOT_URI": "127.0.0.1", "DMLC_PS_ROOT_PORT": "9"}


@pytest.fixture
def launch(monkeypatch, capfd):
    def run(*arguments, **variables):
        for name, value in {**SETTINGS, "DMLC_ROLE": "worker", "CUDA_VISIBLE_DEVICES": "", **variables}.items():
            monkeypatch.setenv(name, value)
        return commands.main(["launch", *arguments]), *capfd.readouterr()

    return run


def test_four_launchers_form_one_job():
    roles = [
        {"DMLC_ROLE": "worker", "DMLC_WORKER_ID": "0", "CUDA_VISIBLE_DEVICES": "4,5"},
        {"DMLC_ROLE": "worker", "DMLC_WORKER_ID": "1", "BYTEPS_LOCAL_SIZE": "2", "CUDA_VISIBLE_DEVICES": "0"},
        {"DMLC_ROLE": "server", "BYTEPS_LOCAL_SIZE": "2"},
        {"DMLC_ROLE": "scheduler", "BYTEPS_LOCAL_SIZE": "2"},
    ]
    command = [sys.executable, "-m", "gradwire", "launch", sys.executable, "-c", WORKER, "two 'words'"]
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        shared = {**os.environ, **SETTINGS, "DMLC_PS_ROOT_PORT": str(holder.getsockname()[1]), "GRADWIRE_TOKEN": "t"}
        launchers = [subprocess.Popen(command, env={**shared, **role}, stdout=subprocess.PIPE) for role in roles]
        try:
            printed = b"".join(launcher.communicate(timeout=60)[0] for launcher in launchers)
        finally:
            for launcher in launchers:
                launcher.send_signal(signal.SIGTERM)
    assert [launcher.returncode for launcher in launchers] == [0] * 4
    assert [json.loads(line.partition(b"] ")[2]) for line in sorted(printed.splitlines())] == [
        [rank, 1, 10, "two 'words'", *map(str, [rank, rank % 2, rank % 2, 2, rank // 2, 2])] for rank in range(4)
    ]


def test_a_worker_with_no_id_leaves_its_rank_to_the_scheduler(launch):
    script = "echo ${GRADWIRE_RANK-none} $GRADWIRE_RENDEZVOUS $GRADWIRE_INTERFACE; exit 3"
    assert launch("sh", "-c", script, DMLC_INTERFACE="lo")[:2] == (3, "none tcp://127.0.0.1:9 lo\n")


def test_a_count_of_workers_overrides_the_role(launch):
    assert launch("-n", "1", "--dry-run", DMLC_ROLE="server")[1] == "worker 0 localhost\n"


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"DMLC_ROLE": "boss"}, "'boss' is not a role"),
        ({"DMLC_NUM_WORKER": ""}, "DMLC_NUM_WORKER is not"),
        ({"DMLC_PS_ROOT_URI": ""}, "DMLC_PS_ROOT_URI is not set"),
        ({"DMLC_PS_ROOT_PORT": "http"}, "DMLC_PS_ROOT_PORT='http' is not valid"),
        ({"DMLC_WORKER_ID": "2"}, "from 0 to 1"),
        ({"BYTEPS_LOCAL_SIZE": "2"}, "DMLC_WORKER_ID is not"),
        ({"DMLC_ROLE": "server", "DMLC_NUM_SERVER": "0"}, "a server needs DMLC_NUM_SERVER"),
    ],
)
def test_a_missing_or_bad_variable_fails(launch, variables, message):
    status, printed, complaint = launch("echo", "started", **variables)
    assert (status, printed) == (1, "")
    assert message in complaint


def test_workers_are_pinned_unless_told_not_to(launch, tmp_path, monkeypatch):
    allowed = sorted(os.sched_getaffinity(0))
    nodes = [allowed[0], allowed[-1]]
    for number, cpu in enumerate(nodes):
        (tmp_path / f"node{number}").mkdir()
        (tmp_path / f"node{number}" / "cpulist").write_text(f"{cpu}\n")
    monkeypatch.setattr(numa.cpus_of, "__defaults__", (tmp_path,))
    command = [sys.executable, "-Sc", "import os; print(sorted(os.sched_getaffinity(0)))"]
    for options, expected in ([], [[cpu] for cpu in nodes]), (["--no-pin"], [allowed] * 2):
        lines = launch("-n", "2", *options, *command)[1].splitlines()
        assert sorted(lines) == [f"[worker {rank}] {cpus}" for rank, cpus in enumerate(expected)]
