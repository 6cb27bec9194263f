"""`gradwire launch --max-restarts`: real jobs whose processes are killed and frozen."""

import contextlib
import json
import os
import signal
import time
from pathlib import Path

import pytest
from test_launch import after_the_greeting, python, read_until
from test_launch import launcher as launcher

# Steps until the file "finish" exists, and says who took part whenever that changes. Each line is one write.
WORKER = """
import signal, numpy as np, gradwire as gw
leaving, pauses = [], [0.02]
signal.signal(signal.SIGUSR1, lambda *_: leaving.append(True))
signal.signal(signal.SIGUSR2, lambda *_: pauses.append(600))
count = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
def say(text): os.write(1, f"{text}\\n".encode())
say(f"start {count} of {os.environ['TORCHELASTIC_MAX_RESTARTS']} pid {os.getpid()}")
while count and os.path.exists("hold"): time.sleep(0.05)
kv = gw.create("dist_sync", elastic={elastic})
kv.join()
before = None
while not leaving:
    roll = np.zeros(kv.num_workers + 1, np.int32)
    roll[rank], roll[-1] = 1 + count, os.path.exists("finish")
    *counts, finish = kv.allreduce(roll, "max").tolist()
    if counts != before: say(f"roll {counts}")
    before = counts
    if finish: break
    kv.send_barrier()
    time.sleep(pauses[-1])
say("done")
"""


class Running:
    def __init__(self, launcher, options, elastic=None, env=None, prelude=""):
        self.launcher, self.output, self.notices = launcher, b"", b""
        *interpreter, program = python(WORKER.replace("{elastic}", str(elastic)))
        self.process = launcher.start(options, [*interpreter, prelude + program], env=env)

    def expect(self, text, count=1):
        while self.output.count(text.encode()) < count:
            self.output += read_until(self.process.stdout.fileno(), b"\n")

    def expect_notice(self, text):
        while text.encode() not in self.notices:
            self.notices += read_until(self.process.stderr.fileno(), b"\n")

    def signal(self, role, rank=0, number=signal.SIGKILL):
        os.kill(self.pid_of(role, rank), number)

    def pid_of(self, role, rank):
        wanted = {f"GRADWIRE_ROLE={role}".encode(), f"GRADWIRE_RANK={rank}".encode()}
        for pid in self.launcher.alive():
            with contextlib.suppress(OSError):
                command, variables = (Path(f"/proc/{pid}/{name}").read_bytes() for name in ("cmdline", "environ"))
                if (
                    b"reaper.py" not in command
                    and b"launch.monitor" not in command
                    and wanted <= set(variables.split(b"\0"))
                ):
                    return pid
        raise AssertionError(f"{role} {rank} is not running")

    def finish(self):
        (self.launcher.folder / "finish").touch()
        return self.wait()

    def wait(self):
        stdout, stderr = self.process.communicate(timeout=60)
        self.output += stdout
        self.errors = (self.notices + stderr).decode()
        assert self.launcher.alive() == []
        return self.process.returncode

    def starts(self, rank):
        return self.output.count(f"[worker {rank}] start".encode())


@pytest.fixture
def start(launcher):
    return lambda *arguments, **options: Running(launcher, *arguments, **options)


def test_workers_are_replaced_until_no_restart_is_left_and_then_the_job_goes_on(start):
    job = start("-n 3 -s 1 --max-restarts 1", elastic=True)
    job.expect("roll [1, 1, 1]", 3)
    job.signal("worker", 0)
    job.expect("roll [2, 1, 1]", 3)
    job.signal("worker", 1)
    job.expect("roll [2, 0, 1]", 2)
    job.expect_notice("worker 1 was killed by SIGKILL, which often means that memory ran out; no restarts are left")
    assert job.finish() == 0, job.errors
    assert [job.starts(rank) for rank in range(3)] == [2, 1, 1]
    assert "replacing it (restart 1 of 1)" in job.errors
    assert job.output.count(b"done") == 2


def test_a_frozen_worker_is_killed_and_a_late_replacement_is_no_failure(start, tmp_path):
    job = start("-n 2 -s 1 --elastic --max-restarts 3", env={"GRADWIRE_PEER_TIMEOUT": "3"})
    job.expect("roll [1, 1]", 2)
    (tmp_path / "hold").touch()
    job.signal("worker", 1, signal.SIGSTOP)
    job.expect("[worker 1] start 1 of 3")
    assert job.finish() == 0, job.errors
    assert "killing worker 1, which the job has dropped" in job.errors
    assert "worker 1 was killed; replacing it" in job.errors
    assert (job.starts(0), job.starts(1), job.output.count(b"done")) == (1, 2, 1)


def test_losing_the_last_worker_at_work_is_a_failure(start):
    job = start("-n 2 -s 1 --elastic --max-restarts 1")
    job.expect("roll [1, 1]", 2)
    job.signal("worker", 1)
    job.expect("roll [1, 2]", 2)
    leaver = job.pid_of("worker", 0)
    os.kill(leaver, signal.SIGUSR1)
    job.expect("[worker 1] roll [0, 2]")
    while Path(f"/proc/{leaver}").exists():
        time.sleep(0.05)
    job.signal("worker", 1)
    assert job.wait() == 128 + signal.SIGKILL, job.errors


def test_the_job_starts_again_without_its_server_its_scheduler_or_its_workers(start, tmp_path):
    # The user's rendezvous and token are the same in every attempt.
    settings = {"GRADWIRE_RENDEZVOUS": f"file://{tmp_path}/meet", "GRADWIRE_TOKEN": "kept for every attempt"}
    job = start("-n 2 -s 1 --elastic --max-restarts 3", env=settings)
    for count, victims in enumerate([[("server", 0)], [("scheduler", 0)], [("worker", 0), ("worker", 1)]], 1):
        job.expect(f"roll [{count}, {count}]", 2)
        for pid in [job.pid_of(*victim) for victim in victims]:
            os.kill(pid, signal.SIGKILL)
    job.expect("roll [4, 4]", 2)
    job.signal("server")
    assert job.wait() == 128 + signal.SIGKILL
    assert job.errors.count("starting the job again") == 3
    assert "the job failed because server 0 was killed" in job.errors.splitlines()[-1]


def test_a_job_that_is_not_elastic_starts_again_when_a_worker_dies(start):
    job = start("-n 2 -s 1 --max-restarts 1")
    job.expect("roll [1, 1]", 2)
    job.signal("worker", 1)
    job.expect("roll [2, 2]", 2)
    assert job.finish() == 0, job.errors
    assert "replacing" not in job.errors


def test_each_attempt_has_its_own_token_and_rendezvous(launcher):
    names = ["TORCHELASTIC_RESTART_COUNT", "TORCHELASTIC_RUN_ID", "GRADWIRE_TOKEN", "GRADWIRE_RENDEZVOUS"]
    script = f"print(json.dumps([os.environ[name] for name in {names}])); sys.exit(7)"
    result = launcher.run("-n 1 --max-restarts 2", python(script))
    counts, *others = zip(*(json.loads(line.partition(b"] ")[2]) for line in result.stdout.splitlines()), strict=True)
    assert (result.returncode, counts) == (7, ("0", "1", "2"))
    assert [len(set(values)) for values in others] == [1, 3, 3]


def test_a_signal_never_restarts(launcher):
    process = launcher.start("-n 1 --max-restarts 5", python("print('ready'); time.sleep(600)"))
    read_until(process.stdout.fileno(), b"ready")
    process.terminate()
    stdout, stderr = process.communicate(timeout=60)
    assert (stdout, after_the_greeting(stderr)) == (b"", [])
    assert process.returncode == -signal.SIGTERM


def test_an_elastic_job_that_never_forms_fails(launcher):
    result = launcher.run(
        "-n 2 -s 1 --elastic", python("import gradwire; rank and sys.exit(3); gradwire.create('dist_sync')")
    )
    assert result.returncode == 3


@pytest.mark.parametrize(
    ("options", "env", "status", "message"),
    [
        ("-n 1 --max-restarts x", {}, 2, "use a whole number, 0 or more"),
        ("-n 2 --elastic", {}, 2, "an elastic job needs dedicated servers"),
        ("--max-restarts 1", {"DMLC_ROLE": "worker"}, 1, "needs a launcher of the whole job"),
        ("-n 1 --max-restarts 9", {}, 127, "cannot run"),
    ],
)
def test_what_no_restart_can_mend_is_refused(launcher, options, env, status, message):
    result = launcher.run(options, ["./missing"], env=env)
    assert (result.returncode, b"starting the job again" in result.stderr) == (status, False)
    assert message in result.stderr.decode()
