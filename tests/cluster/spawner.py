"""Starts the harness's processes by forking one that has made their imports, which cost more than most tests do.

That process never loads the library, and its children leave through the interpreter's exit hooks as any script does.
"""

import contextlib
import gc
import importlib
import json
import os
import runpy
import signal
import subprocess
import sys
from pathlib import Path

from harness import DEADLINE_SECONDS, wait_until


class Process:
    """The part of subprocess.Popen that jobs use."""

    def __init__(self, pid, status_path):
        self.pid, self.status_path = pid, status_path

    def poll(self):
        with contextlib.suppress(FileNotFoundError, ValueError):
            return int(self.status_path.read_text())

    def wait(self, timeout=DEADLINE_SECONDS):
        try:
            wait_until(lambda: self.poll() is not None, "an exit", timeout)
        except AssertionError:
            raise subprocess.TimeoutExpired(f"pid {self.pid}", timeout) from None
        return self.poll()

    def kill(self):
        os.kill(self.pid, signal.SIGKILL)


class Spawner(subprocess.Popen):
    def __init__(self):
        here = Path(__file__).parent
        path = os.pathsep.join(filter(None, [str(here.parent), os.environ.get("PYTHONPATH")]))
        env = os.environ | {"OMP_NUM_THREADS": "1", "PYTHONPATH": path}
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        super().__init__([sys.executable, __file__], env=env, start_new_session=True, **pipes)

    def spawn(self, job, name, command, env=None):
        """Stands in for Job.spawn, for a command that runs a Python script."""
        stem = job.folder / name
        Path(f"{stem}.log").touch()
        print(json.dumps([str(stem), command[1:], os.environ | (env or {})]), file=self.stdin, flush=True)
        job.processes[name] = Process(int(self.stdout.readline()), Path(f"{stem}.status"))
        return job.processes[name]


def _serve():
    """Returns in each child, with its request. Ends the children that outlive the test run."""
    stems = {}

    def reap(*_):
        for pid, stem in list(stems.items()):
            with contextlib.suppress(ChildProcessError):
                ended, status = os.waitpid(pid, os.WNOHANG)
                if ended:
                    del stems[pid]
                    Path(f"{stem}.status").write_text(str(os.waitstatus_to_exitcode(status)))

    signal.signal(signal.SIGCHLD, reap)
    for request in map(json.loads, sys.stdin):
        if (pid := os.fork()) == 0:
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            os.setpgid(0, 0)
            return request
        os.setpgid(pid, pid)
        stems[pid] = request[0]
        reap()
        print(pid, flush=True)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for pid in stems:
        os.killpg(pid, signal.SIGKILL)
    sys.exit()


def _become(stem, argv, env):
    with open(os.devnull) as nothing, open(f"{stem}.log", "w") as log:
        for descriptor, file in enumerate((nothing, log, log)):
            os.dup2(file.fileno(), descriptor)
    os.chdir(Path(stem).parent)
    os.environ.clear()
    os.environ.update(env)
    sys.argv = argv
    runpy.run_path(argv[0], run_name="__main__")


if __name__ == "__main__":
    for module in Path(__file__).parent.glob("test_*.py"):
        importlib.import_module(module.stem)
    gc.freeze()  # Or each child's last collection would copy every page.
    _become(*_serve())
