"""Jobs that work only when asked, so that several can stay up and take turns on the same cores.

Each worker connects to the driver's Unix socket and sleeps in a read. A request is a line of JSON that goes to every
worker, and each answers with one. Closing the socket ends the job.
"""

import contextlib
import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

ROOT = Path(__file__).resolve().parent.parent
# The value of GRADWIRE_TRANSPORT that gives each, on one host.
TRANSPORTS = {"shared memory": "auto", "TCP": "tcp"}
_SOCKET_VARIABLE = "BENCHMARK_SOCKET"
_ANSWER_SECONDS = 600
_EXIT_SECONDS = 30


class BenchmarkError(Exception):
    """A result was wrong, or could not be had."""


class Job:
    def __init__(self, name: str, process: subprocess.Popen[bytes], workers: Sequence[TextIO]) -> None:
        self._name = name
        self._process = process
        self._workers = workers

    @property
    def pid(self) -> int:
        """That of its first command."""
        return self._process.pid

    @property
    def num_workers(self) -> int:
        return len(self._workers)

    def ask(self, *request: object) -> list[Any]:
        """Returns every worker's answer, in no particular order."""
        try:
            for worker in self._workers:
                print(json.dumps(request), file=worker, flush=True)
            return [json.loads(worker.readline()) for worker in self._workers]
        except (OSError, json.JSONDecodeError) as error:
            # Its launcher is about to say why.
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_SECONDS)
            raise BenchmarkError(f"a worker of {self._name!r} did not answer {request}") from error

    def seconds(self, *request: object) -> float:
        """Work is done when its slowest worker is."""
        return float(max(self.ask(*request)))


def proc_bytes(file: str, field: str) -> int:
    """A size from a file under /proc, such as "meminfo" or "self/status"."""
    match = re.search(rf"^{field}:\s*(\d+) kB", Path("/proc", file).read_text(), re.MULTILINE)
    assert match
    return int(match[1]) * 1024


def launched(
    workers: int, *command: str, transport: str = "auto", servers: int = 0, encryption: str = "auto"
) -> list[str]:
    """The command that runs another under `gradwire launch`. Gloo is kept to loopback, as gradwire is."""
    variables = [f"GRADWIRE_TRANSPORT={transport}", "GLOO_SOCKET_IFNAME=lo"]
    options = ["-n", str(workers), "-s", str(servers), "-x", f"GRADWIRE_ENCRYPTION={encryption}"]
    return [sys.executable, "-m", "gradwire", "launch", *options, "--", "env", *variables, *command]


def launched_module(workers: int, module: str, *arguments: str, **options: Any) -> list[str]:
    """The options are those of `launched`."""
    return launched(workers, sys.executable, "-m", module, *arguments, **options)


@contextlib.contextmanager
def start(commands: Mapping[str, Sequence[str]], workers: int) -> Iterator[dict[str, Job]]:
    """Yields the jobs once all are ready, so that none is timed while another is starting."""
    with start_by_hand({name: [command] for name, command in commands.items()}, workers) as started:
        yield started


@contextlib.contextmanager
def start_by_hand(commands: Mapping[str, Sequence[Sequence[str]]], workers: int) -> Iterator[dict[str, Job]]:
    """The same, for jobs that have no launcher: each has a list of commands, one for each process."""
    with contextlib.ExitStack() as stack:
        yield {name: stack.enter_context(_start(name, each, workers)) for name, each in commands.items()}


@contextlib.contextmanager
def _start(name: str, commands: Sequence[Sequence[str]], workers: int) -> Iterator[Job]:
    with tempfile.TemporaryDirectory(prefix="gradwire-") as folder, socket.socket(socket.AF_UNIX) as listener:
        address = f"{folder}/driver"
        listener.bind(address)
        listener.listen(workers)
        environment = {**os.environ, _SOCKET_VARIABLE: address}
        # The jobs run side by side, so they cannot share a place to meet.
        environment.pop("GRADWIRE_RENDEZVOUS", None)
        processes = [subprocess.Popen(each, cwd=ROOT, env=environment, stdin=subprocess.DEVNULL) for each in commands]
        streams: list[TextIO] = []
        try:
            while len(streams) < workers:
                streams.append(_accept(listener, processes, name))
            yield Job(name, processes[0], streams)
            _close(streams)
            for process in processes:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_EXIT_SECONDS)
                if process.returncode != 0:
                    raise BenchmarkError(f"{name!r} did not exit cleanly")
        finally:
            for process in processes:
                process.terminate()
                process.wait()
            _close(streams)


def _accept(listener: socket.socket, processes: Sequence[subprocess.Popen[bytes]], name: str) -> TextIO:
    listener.settimeout(1)
    for _ in range(_ANSWER_SECONDS):
        if any(process.poll() is not None for process in processes):
            break
        with contextlib.suppress(TimeoutError), listener.accept()[0] as connection:
            connection.settimeout(_ANSWER_SECONDS)
            return connection.makefile("rw")
    raise BenchmarkError(f"{name!r} did not start")


def _close(streams: Sequence[TextIO]) -> None:
    for stream in streams:
        with contextlib.suppress(OSError):
            stream.close()


def serve(answer: Callable[..., object]) -> None:
    """A worker's side: calls `answer` with each request's items, until the driver has no more."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.connect(os.environ[_SOCKET_VARIABLE])
        with connection.makefile("r") as requests:
            for line in requests:
                connection.sendall(json.dumps(answer(*json.loads(line))).encode() + b"\n")


def _find_go() -> str:
    if not (go := shutil.which("go")):
        raise BenchmarkError("it needs Go on PATH; put it there, or name the other sections")
    return go


def output_of(command: Sequence[str], given: bytes = b"") -> bytes:
    try:
        return subprocess.check_output(command, cwd=ROOT, input=given)
    except subprocess.CalledProcessError as error:
        raise BenchmarkError(f"{' '.join(command)} failed") from error


@contextlib.contextmanager
def built(package: str) -> Iterator[str]:
    """Yields the path of a Go program of this repository."""
    with tempfile.TemporaryDirectory(prefix="gradwire-") as folder:
        program = f"{folder}/{Path(package).name}"
        output_of([_find_go(), "build", "-o", program, f"./{package}"])
        yield program


def run_go(program: str, *flags: str, **variables: str) -> bytes:
    """Runs a Go program of this folder, which starts its own job, and returns what it printed."""
    environment = {**os.environ, "GRADWIRE_TOKEN": secrets.token_hex(16), **variables}
    with tempfile.TemporaryDirectory(prefix="gradwire-") as folder:
        command = [_find_go(), "run", f"./benchmarks/{program}", f"-rendezvous=file://{folder}/job", *flags]
        try:
            return subprocess.check_output(command, cwd=ROOT, env=environment)
        except subprocess.CalledProcessError as error:
            raise BenchmarkError(f"benchmarks/{program} failed") from error


def members(launcher: int) -> dict[str, int]:
    """The process IDs of a local launcher's job, by names such as "server 1"."""
    found = {}
    for pid in (member for reaper in _children(launcher) for member in _children(reaper)):
        with contextlib.suppress(OSError):
            role = re.search(rb"GRADWIRE_ROLE=(\w+)", variables := Path(f"/proc/{pid}/environ").read_bytes())
            rank = re.search(rb"GRADWIRE_RANK=(\d+)", variables)
            if role and rank and b"launch.monitor" not in Path(f"/proc/{pid}/cmdline").read_bytes():
                found[f"{role[1].decode()} {rank[1].decode()}"] = pid
    return found


def _children(pid: int) -> list[int]:
    try:
        return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))
    except OSError:
        return []
