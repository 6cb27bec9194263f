"""Surveys and `gradwire top`, on real jobs."""

import json
import os
import pty
import select
import signal
import stat
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from harness import wait_until

import gradwire as gw
from gradwire._binding.survey import survey
from gradwire._cli import commands, top_view

NASTY_KEY = "w\x1b[2J\n\u202e\x9b"
TOP = [sys.executable, "-m", "gradwire", "top"]


@pytest.fixture(autouse=True)
def records(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    return lambda: list((tmp_path / "cache").glob("gradwire/jobs/*/*"))


def seen(condition, rendezvous=None):
    """The first survey that meets the condition."""
    found = []

    def met():
        try:
            found.append(survey(rendezvous))
        except (gw.ConfigError, gw.PeerLostError):
            return False
        return condition(found[-1])

    wait_until(met, "a survey", 60)
    return found[-1]


def awaited(job):
    return {wait["what"]: wait["awaiting"] for wait in job["waiting"]}


def late_for_each_call():
    with gw.create("dist_sync") as kv:
        value = np.ones(4, np.float32)
        kv.init(NASTY_KEY, value)
        calls = [lambda: kv.pushpull(NASTY_KEY, value), lambda: kv.allreduce(value, name="loss"), kv.barrier]
        for late, call in enumerate(calls):
            if kv.rank == late:
                wait_until(Path(f"go{late}").exists, "the test")
            call()
        return value.tolist()


@pytest.mark.parametrize("servers", [0, 1])
def test_it_says_what_waits_for_whom_and_leaves_the_job_alone(new_job, records, servers, capfd):
    job = new_job().start(late_for_each_call, workers=3, servers=servers)
    key = r'key "w\x1b[2J\n\u202e\u009b"'
    state = seen(lambda state: awaited(state) == {key: [0]})
    names = [f"worker{rank}" for rank in range(3)] + ["server0"] * servers
    assert [node["pid"] for node in state["nodes"]] == [job.processes[name].pid for name in names]
    assert (state["workers"], state["servers"], state["elastic"]) == (3, servers, False)
    assert [stat.S_IMODE(path.stat().st_mode) for path in records()] == [0o600]

    assert commands.main(["top", "--once"]) == 0
    shown = capfd.readouterr().out
    assert f"rank 0  {key} in store 0" in shown
    assert all(line.isprintable() for line in shown.split("\n"))
    with pytest.raises(gw.AuthError, match="another token"):
        survey(state["rendezvous"], "wrong")

    for late, what in enumerate([key, 'allreduce "loss"', "barrier"]):
        seen(lambda state, expected={what: [late]}: awaited(state) == expected)
        (job.folder / f"go{late}").touch()
    job.wait()
    assert [job.result(rank) for rank in range(3)] == [[9.0] * 4] * 3
    assert records() == []
    with pytest.raises(gw.PeerLostError, match="no job is running"):
        survey(state["rendezvous"])


def train_with_a_straggler():
    with gw.create("dist_sync") as kv:
        kv.init("w", np.zeros(1000, np.float32))
        while True:
            time.sleep(0.03 if kv.rank == 1 else 0)
            if kv.pushpull("w", np.full(1000, Path("stop").exists(), np.float32))[0]:
                return


def read_until(terminal, wanted):
    text = b""
    while wanted not in text:
        assert select.select([terminal], [], [], 60)[0], text
        text += os.read(terminal, 1 << 16)
    return text


def test_it_follows_a_job_with_a_straggler_to_its_end(new_job):
    job = new_job().start(train_with_a_straggler, workers=3)
    state = seen(lambda state: state["slowest"] and state["slowest"]["seconds"] > 1)
    assert state["slowest"]["rank"] == 1
    assert all(node["report"]["sent_per_second"] > 0 for node in state["nodes"])

    ours, theirs = pty.openpty()
    terminal = subprocess.Popen(TOP, stdout=theirs, env=os.environ | {"TERM": "xterm"}, preexec_fn=heed_interrupts)
    piped = subprocess.Popen([*TOP, "--json", "--interval", "0.1"], stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    try:
        assert b"\x1b[?1049h" in read_until(ours, b"Slowest: rank 1")
        terminal.send_signal(signal.SIGINT)
        read_until(ours, b"\x1b[?1049l")
        assert terminal.wait(30) == -signal.SIGINT
        assert json.loads(piped.stdout.readline())["workers"] == 3

        for rank in (2, 0):
            os.kill(job.processes[f"worker{rank}"].pid, signal.SIGSTOP)
            try:
                if rank == 0:
                    with pytest.raises(gw.TimeoutError, match="frozen"):
                        survey(timeout=0.2)
                else:
                    seen(lambda state: [node["silent"] for node in state["nodes"]] == [False, False, True])
            finally:
                os.kill(job.processes[f"worker{rank}"].pid, signal.SIGCONT)

        (job.folder / "stop").touch()
        job.wait()
        assert (piped.communicate(timeout=60)[1], piped.returncode) == (b"The job has ended.\n", 0)
    finally:
        for process in (terminal, piped):
            process.kill()
            process.communicate()
        os.close(ours)
        os.close(theirs)


def heed_interrupts():
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def join_as_rank_0():
    if os.environ["GRADWIRE_RANK"] == "0":
        gw.create("dist_sync")


def test_it_lists_several_jobs_and_forgets_a_killed_one(new_job, records, capfd):
    assert commands.main(["top"]) == 1
    assert "found no running job" in capfd.readouterr().err
    first, second = (new_job().start(join_as_rank_0) for _ in range(2))
    wait_until(lambda: sum(path.suffix == ".json" for path in records()) == 2, "both records")
    assert commands.main(["top", "--once"]) == 1
    listing = capfd.readouterr().err
    assert "2 jobs are running" in listing
    assert all(f"file://{job.folder}/" in listing for job in (first, second))
    assert not any(json.loads(path.read_text())["token"] in listing for path in records())

    first.processes["worker0"].kill()
    first.processes["worker0"].wait()
    state = seen(lambda state: [node["state"] for node in state["nodes"]] == ["joining", "missing"])
    assert state["rendezvous"].startswith(f"file://{second.folder}/")
    assert not state["formed"]
    assert len(records()) == 1


def test_a_large_job_fits_the_screen_and_every_name_stays_text():
    node = {"host": "h\x1b]0;x\x07", "pid": 1, "state": "active", "silent": False, "report": None}
    nodes = [node | {"name": f"rank {rank}", "silent": rank == 90} for rank in range(100)]
    wait = {"what": NASTY_KEY, "in": "\r", "seconds": 2, "awaiting": list(range(16)), "more": 4}
    job = {"rendezvous": "file:///\n", "workers": 100, "servers": 0, "elastic": False, "formed": True, "nodes": nodes}
    lines = top_view.lines(job | {"slowest": {"rank": 70, "seconds": 3}, "waiting": [wait] * 50, "stores": []}, 24)
    assert len(lines) == 24
    assert all(line.isprintable() for line in lines)
    assert [line.split()[1] for line in lines[4:6]] == ["70", "90"]
    assert "rank 3, 16 more" in lines[-2]


def test_readers_are_summed_over_the_nodes_that_have_any():
    rates = dict.fromkeys(("sent_per_second", "received_per_second", "requests_per_second", "pending_requests"), 0)
    node = {"name": "server", "host": "h", "pid": 1, "state": "active", "silent": False}
    job = {"rendezvous": "", "workers": 1, "servers": 2, "elastic": False, "formed": True}
    job |= {"slowest": None, "waiting": [], "stores": []}

    def shown(*readers):
        nodes = [node | {"report": rates | {"readers": count, "reader_bytes_sent": 1500}} for count in readers]
        return [line for line in top_view.lines(job | {"nodes": nodes}) if line.startswith("Readers")]

    assert shown(0, 0) == []
    assert shown(2, 1) == ["Readers: 3 connections; 3.0 kB sent so far"]
