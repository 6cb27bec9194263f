"""The soak's job: its processes, and the checks that run whenever it is waited for."""

import json
import os
import secrets
import subprocess
import sys
import time
from pathlib import Path

PEER_TIMEOUT_SECONDS = 4
PATIENCE_SECONDS = 60
# Two workers share a server's host, so shared memory is soaked too.
HOSTS = {"scheduler0": 0, "server0": 1, "server1": 2, "server2": 5}
HOSTS |= {"worker0": 3, "worker1": 1, "worker2": 4, "worker3": 2}
WORKERS = [name for name in HOSTS if name.startswith("worker")]
SERVERS = [name for name in HOSTS if name.startswith("server")]
NODES = [*WORKERS, *SERVERS, "scheduler0"]
FIRST_METRICS_PORT = 9400
LONG_LIVED = ["server0", "worker1"]


class SoakError(Exception):
    pass


class Process:
    def __init__(self, name, host, stem, shared):
        self.name, self.host, self.step = name, host, -1
        self.metrics_address = f"127.0.0.1:{FIRST_METRICS_PORT + NODES.index(name)}"
        role, rank = name[:-1], name[-1]
        program = [str(Path(__file__).with_name("worker.py"))] if role == "worker" else ["-m", "gradwire", role]
        env = shared | {"GRADWIRE_RANK": rank}
        self.log = stem.with_suffix(".log")
        with open(self.log, "w") as log:
            self.child = subprocess.Popen(
                host.command(sys.executable, *program), env=env, cwd=stem.parent, stdout=subprocess.PIPE, stderr=log
            )
        os.set_blocking(self.child.stdout.fileno(), False)
        self._unfinished = b""

    def new_digests(self):
        *lines, self._unfinished = (self._unfinished + (self.child.stdout.read() or b"")).split(b"\n")
        for line in lines:
            self.step, digest = map(int, line.split())
            yield self.step, digest

    def end(self):
        self.child.kill()
        self.child.wait()


class Job:
    def __init__(self, hosts, folder):
        self.hosts, self.folder = hosts, folder
        self.processes, self.doomed = {}, set()
        self.digests, self.comparisons, self._starts = {}, 0, 0
        self._shared = {name: value for name, value in os.environ.items() if not name.startswith("GRADWIRE_")} | {
            "GRADWIRE_NUM_WORKERS": str(len(WORKERS)),
            "GRADWIRE_NUM_SERVERS": str(len(SERVERS)),
            "GRADWIRE_RENDEZVOUS": f"tcp://{hosts[HOSTS['scheduler0']].address}:29400",
            "GRADWIRE_TOKEN": secrets.token_hex(16),
            "GRADWIRE_PEER_TIMEOUT": str(PEER_TIMEOUT_SECONDS),
            "GRADWIRE_METRICS": str(FIRST_METRICS_PORT),
            "OMP_NUM_THREADS": "1",
        }

    def start(self, name):
        """Starts a process, in place of any that had its name."""
        if name in self.processes:
            self.processes[name].end()
            self.check()
            self.processes[name].child.stdout.close()
        self._starts += 1
        stem = self.folder / f"{self._starts}-{name}"
        self.processes[name] = Process(name, self.hosts[HOSTS[name]], stem, self._shared)
        self.doomed.discard(name)

    def check(self):
        """Workers agree on every step, and only a doomed process has ended."""
        for name, process in self.processes.items():
            for step, digest in process.new_digests():
                self.comparisons += step in self.digests
                first, expected = self.digests.setdefault(step, (name, digest))
                if digest != expected:
                    raise SoakError(f"{first} and {name} hold different bytes after step {step}")
            if name not in self.doomed and process.child.poll() is not None:
                raise SoakError(f"{name} exited with {process.child.returncode}:\n{process.log.read_text()[-2000:]}")

    def wait_until(self, condition, what):
        deadline = time.monotonic() + PATIENCE_SECONDS
        while self.check() or not condition():
            if time.monotonic() > deadline:
                raise SoakError(f"gave up waiting for {what}")
            time.sleep(0.05)

    def await_steps(self, count=3):
        """Waits until every worker that is not doomed has got further than any is now."""
        self.check()
        goal = max(self.digests, default=0) + count
        names = sorted(set(WORKERS) - self.doomed)
        self.wait_until(lambda: all(self.processes[name].step >= goal for name in names), f"{names} to take steps")

    def await_copies(self, servers):
        """Waits until that many servers lead partitions, each of which has its backup."""
        top = self.hosts[HOSTS["server0"]].command(sys.executable, "-m", "gradwire", "top", "--once", "--json")

        def filled():
            answer = subprocess.run(top, env=self._shared, capture_output=True, text=True).stdout
            partitions = json.loads(answer)["stores"][0]["partitions"] if answer else []
            whole = all(each["backups"] and not each["learners"] for each in partitions)
            return whole and len({each["primary"] for each in partitions}) == servers

        self.wait_until(filled, f"copies on {servers} servers")

    def await_exit(self, name, status):
        process = self.processes[name]
        self.wait_until(lambda: process.child.poll() is not None, f"{name} to exit")
        if process.child.returncode != status:
            ending = process.log.read_text()[-2000:]
            raise SoakError(f"{name} exited with {process.child.returncode}, not {status}:\n{ending}")

    def finish(self):
        self.doomed = set(HOSTS)
        (self.folder / "stop").touch()
        for name in HOSTS:
            self.await_exit(name, 0)

    def end(self):
        for process in self.processes.values():
            process.end()
