"""Starts outer_member.py on the test hosts, and reads what it reports."""

import contextlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from harness import wait_until

MEMBER = Path(__file__).with_name("outer_member.py")


def require(found, what):
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def program(name):
    path = shutil.which(name, path=os.environ["PATH"] + ":/usr/sbin")
    require(path, name)
    return path


@contextlib.contextmanager
def outer_job(cluster):
    """The job's folder lies outside /tmp, which gradwire takes to be private to a host."""
    cache = Path.home() / ".cache"
    cache.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="gradwire-test-", dir=cache) as folder:
        job = OuterJob(cluster, Path(folder))
        try:
            yield job
        finally:
            for process in job.processes:
                process.kill()
                process.wait()


class OuterJob:
    def __init__(self, cluster, folder):
        self.cluster, self.folder, self.processes = cluster, folder, []
        self.environment = {"XDG_CACHE_HOME": str(folder), "GRADWIRE_TIMEOUT": "90", "OMP_NUM_THREADS": "1"}
        # mpirun forwards only what is named here, and other hosts must import the same gradwire.
        self.environment["PYTHONPATH"] = os.environ.get("PYTHONPATH", "")

    def member(self, kind):
        return [sys.executable, MEMBER, kind, self.folder]

    def start(self, host, *command, **variables):
        """Returns the number of the process, for `log`."""
        environment = self.environment | {name: str(value) for name, value in variables.items()}
        with open(self.folder / f"{len(self.processes)}.log", "w") as log:
            self.processes.append(
                self.cluster.start(
                    host, *command, env=environment, cwd=self.folder, stdout=log, stderr=subprocess.STDOUT
                )
            )
        return len(self.processes) - 1

    def log(self, number):
        return (self.folder / f"{number}.log").read_text()

    def await_log(self, number, text):
        wait_until(lambda: text in self.log(number) or self.processes[number].poll() is not None, text)
        assert text in self.log(number)

    def failure(self, number):
        assert self.processes[number].wait(60) != 0, self.log(number)
        return self.log(number)

    def assert_trained(self, hosts, servers=0):
        """Every process exits 0. `hosts` maps the launcher's rank of each worker, in order, to its host."""
        statuses = lambda: {process.poll() for process in self.processes}  # noqa: E731
        wait_until(lambda: None not in statuses() or statuses() - {None, 0}, "the job to end")
        assert statuses() == {0}, "\n---\n".join(map(self.log, range(len(self.processes))))
        reports = {path.name: json.loads(path.read_text()) for path in self.folder.glob("report*.json")}
        shared = {"size": len(hosts), "servers": servers, "sums": [2 ** len(hosts) - 1]}
        assert reports == {
            f"report{outer}.json": {"rank": rank, "host": f"node{host}", **shared}
            for rank, (outer, host) in enumerate(hosts.items())
        }
