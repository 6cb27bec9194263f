"""Runs a test's function on every rank of a real job. Run as a script, this file is one process of such a job."""

import concurrent.futures
import contextlib
import ctypes
import errno
import importlib
import os
import pickle
import platform
import secrets
import signal
import struct
import subprocess
import sys
import threading
import time
from pathlib import Path

from gradwire import roles

DEADLINE_SECONDS = 180


def wait_until(condition, what, seconds=DEADLINE_SECONDS):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.02)


def interrupt_after(seconds):
    """Presses Ctrl-C on this process."""
    # A process that a script started in the background inherits an ignored SIGINT.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    threading.Timer(seconds, os.kill, (os.getpid(), signal.SIGINT)).start()


def forbid_direct_reads():
    """Makes process_vm_readv fail in this process and its children, by a seccomp filter as a container's does."""
    seccomp, process_vm_readv = {"x86_64": (317, 310), "aarch64": (277, 270)}[platform.machine()]
    load_number, skip_unless_equal, answer, refuse, allow = 0x20, 0x15, 0x06, 0x50000 | errno.EPERM, 0x7FFF0000
    steps = [
        (load_number, 0, 0, 0),
        (skip_unless_equal, 0, 1, process_vm_readv),
        (answer, 0, 0, refuse),
        (answer, 0, 0, allow),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *step) for step in steps))
    libc = ctypes.CDLL(None)
    set_no_new_privileges, set_filter, on_every_thread = 38, 1, 1
    assert libc.prctl(set_no_new_privileges, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0
    program = struct.pack("HP", len(steps), ctypes.addressof(code))
    assert libc.syscall(seccomp, set_filter, on_every_thread, program) == 0


def is_in_arena(address):
    """Whether this process maps the address from the memory that it shares with its job."""
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
        if start <= address < end:
            return "memfd:gradwire" in line and line.split()[1] == "rw-s"
    return False


def job_settings(folder, workers, servers=0):
    """The keywords that every role of a new job shares."""
    return {
        "num_workers": workers,
        "num_servers": servers,
        "rendezvous": f"file://{folder}/rendezvous-{secrets.token_hex(4)}",
        "token": secrets.token_hex(16),
        "timeout": DEADLINE_SECONDS // 2,
    }


def in_thread(function, *arguments, **keywords):
    """Returns a future. The thread is a daemon, so one that hangs fails its test and not the whole run."""
    future = concurrent.futures.Future()

    def run():
        try:
            future.set_result(function(*arguments, **keywords))
        except BaseException as failure:
            future.set_exception(failure)

    threading.Thread(target=run, daemon=True).start()
    return future


def gather(futures):
    """The futures' results. The first failure is raised at once, since it often leaves the others waiting."""
    for future in concurrent.futures.as_completed(futures, DEADLINE_SECONDS):
        future.result()
    return [future.result() for future in futures]


class Job:
    """The processes of one job. Functions must be at the top level of their module, and find their settings in the
    environment. Each process works in `folder`, so files there can order events between ranks."""

    def __init__(self, folder):
        folder.mkdir()
        self.folder = folder
        self.processes = {}

    def command(self, function, *arguments):
        """The command line of a worker, for use under any launcher."""
        call = self.folder / "call.pickle"
        call.write_bytes(pickle.dumps((function.__code__.co_filename, function.__name__, arguments)))
        return [sys.executable, __file__, "worker", str(call)]

    def spawn(self, name, command, env=None):
        with open(self.folder / f"{name}.log", "w") as log:
            self.processes[name] = subprocess.Popen(
                command,
                env={**os.environ, "OMP_NUM_THREADS": "1", **(env or {})},
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        return self.processes[name]

    def start(self, function, *arguments, workers=2, servers=0, env=None):
        """Starts processes named "worker0", ... and, with servers, "server0", ... and "scheduler0"."""
        settings = job_settings(self.folder, workers, servers)
        shared = {f"GRADWIRE_{name.upper()}": str(value) for name, value in settings.items()} | (env or {})
        worker = self.command(function, *arguments)
        for role, count in (("scheduler", min(servers, 1)), ("server", servers), ("worker", workers)):
            command = worker if role == "worker" else [sys.executable, __file__, role]
            for rank in range(count):
                self.spawn(f"{role}{rank}", command, shared | {"GRADWIRE_RANK": str(rank)})
        return self

    def wait(self, expect=None):
        """Waits for every process. Each must exit 0, or with the status that `expect` gives for its name."""
        expect = expect or {}

        def ended():
            statuses = {name: process.poll() for name, process in self.processes.items()}
            for name, status in statuses.items():
                assert status in (None, expect.get(name, 0)), f"{name} exited with {status}"
            return None not in statuses.values()

        try:
            wait_until(ended, "the job to end")
        except AssertionError as failure:
            logs = "".join(f"\n--- {name}\n{self.log(name)}" for name in self.processes)
            raise AssertionError(f"{failure}{logs}") from None
        return self

    def log(self, name):
        return (self.folder / f"{name}.log").read_text()

    def result(self, rank):
        return pickle.loads((self.folder / f"result{rank}.pickle").read_bytes())

    def stop(self):
        """Asks first, so that a launcher can take its workers with it."""
        for number in (signal.SIGTERM, signal.SIGKILL):
            running = [process for process in self.processes.values() if process.poll() is None]
            for process in running:
                os.killpg(process.pid, number)
            for process in running:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(10)


def _work(call):
    path, name, arguments = pickle.loads(call.read_bytes())
    sys.path.insert(0, str(Path(path).parent))
    module = importlib.import_module(Path(path).stem)
    rank = os.environ.get("GRADWIRE_RANK") or os.environ.get("RANK", "0")
    result = getattr(module, name)(*arguments)
    (call.parent / f"result{rank}.pickle").write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    if sys.argv[1] == "worker":
        _work(Path(sys.argv[2]))
    else:
        {"server": roles.run_server, "scheduler": roles.run_scheduler}[sys.argv[1]]()
