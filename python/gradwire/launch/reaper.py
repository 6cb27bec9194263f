"""Runs one command, and sees to it that nothing it started outlives the job.

A killed launcher cannot clean up, so each command has this program as its parent, in a session of its own. Orphans
are handed to it by the kernel, even those that left the session. It signals only its own process group and its own
unreaped children, whose IDs cannot have been reused.

It talks to the launcher over one socket, in lines of JSON:

    launcher: {"command": [...], "scratch": FOLDER or ""}
    reaper:   {"reports": TEXT}               what the command has written to its status pipe
    reaper:   {"status": N, "error": TEXT}    when the command ends; a negative status is a signal
    launcher: {"signal": N}                   to stop; the socket's closing means the same

It exits once it has no descendant. It is run by path and imports only the standard library, to start quickly.
"""

import contextlib
import ctypes
import json
import os
import resource
import select
import shutil
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from typing import Any

GRACE_SECONDS = 4.0
_PIPE_VARIABLE = "GRADWIRE_LAUNCHER_PIPE"
_SWEEP_SECONDS = 0.05
_DESCRIPTORS_PER_PROCESS = 11
_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36


class Channel:
    """One end of the socket between the launcher and a reaper."""

    def __init__(self, connection: socket.socket) -> None:
        self._connection = connection
        # Unbuffered, so that poll sees every message that has not been received.
        self._reader = connection.makefile("rb", buffering=0)

    def fileno(self) -> int:
        return self._connection.fileno()

    def send(self, **message: object) -> None:
        """Does nothing if the other end has gone, which `receive` reports."""
        with contextlib.suppress(ConnectionError):
            self._connection.sendall(json.dumps(message).encode() + b"\n", socket.MSG_NOSIGNAL)

    def receive(self) -> dict[str, Any] | None:
        try:
            line = self._reader.readline()
        except ConnectionError:
            return None
        return json.loads(line) if line.endswith(b"\n") else None

    def close(self) -> None:
        self._reader.close()
        self._connection.close()


@contextlib.contextmanager
def signals_as_bytes(numbers: Iterable[int]) -> Iterator[int]:
    """Yields a descriptor from which each of these signals is read as one byte, in place of its usual effect."""
    reader, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    previous_writer = signal.set_wakeup_fd(writer, warn_on_full_buffer=False)
    # A hangup that nohup has turned off stays off.
    wanted = [n for n in numbers if n != signal.SIGHUP or signal.getsignal(n) != signal.SIG_IGN]
    previous = {number: signal.signal(number, lambda *_: None) for number in wanted}
    try:
        yield reader
    finally:
        for number, handler in previous.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        signal.set_wakeup_fd(previous_writer)
        os.close(reader)
        os.close(writer)


def _prctl(option: int, value: int) -> None:
    if ctypes.CDLL(None, use_errno=True).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))) != 0:
        raise OSError(ctypes.get_errno(), f"prctl({option}) failed")


def die_with_parent() -> None:
    _prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)


def allow_descriptors(processes: int) -> None:
    """Raises the soft limit on open files if watching this many needs it. The usual 1024 would stop near 100."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = 2 * processes * _DESCRIPTORS_PER_PROCESS
    if wanted > soft:
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(wanted + soft, hard), hard))


def _children() -> Iterator[tuple[int, int]]:
    """Yields each child's process ID and group ID."""
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb") as file:
                _state, parent, group = file.read().rpartition(b")")[2].split()[:3]
        except (OSError, ValueError):
            continue
        if int(parent) == os.getpid():
            yield int(name), int(group)


def _report_leftovers() -> None:
    """The command has succeeded, so nothing else would show that a copy or an upload of its making was cut short."""
    for pid, _ in _children():
        with contextlib.suppress(OSError), open(f"/proc/{pid}/comm", "rb") as file:
            advice = b"which the command left running; make it wait for any process whose work matters"
            os.write(2, b"gradwire: stopping %s (pid %d), %s\n" % (file.read().strip(), pid, advice))


class _Reaper:
    def __init__(self, channel: Channel, signals: int, command: list[str]) -> None:
        self.launcher_alive = True
        self._channel = channel
        self._signals = signals
        self._poller = select.poll()
        self._poller.register(channel, select.POLLIN)
        self._poller.register(signals, select.POLLIN)
        # The command opens this pipe by path, since a program in between may close inherited descriptors.
        self._statuses, writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._poller.register(self._statuses, select.POLLIN)
        path = f"/proc/{os.getpid()}/fd/{writer}"
        os.environ[_PIPE_VARIABLE] = f"{path} pipe:[{os.fstat(writer).st_ino}]"
        # Should the reaper itself be killed, the command goes with it.
        self._command = subprocess.Popen(command, preexec_fn=die_with_parent)

    def run(self) -> None:
        while self._reap():
            if number := self._next_request(timeout=None):
                self._stop(number)

    def _reap(self) -> bool:
        """Collects the children that have ended, and returns whether any is left."""
        while True:
            try:
                pid, status = os.waitpid(-1, os.WNOHANG)
            except ChildProcessError:
                return False
            if pid == 0:
                return True
            if pid == self._command.pid and self._command.returncode is None:
                self._command.returncode = os.waitstatus_to_exitcode(status)
                self._forward_statuses()
                self._channel.send(status=self._command.returncode, error="")

    def _forward_statuses(self) -> None:
        with contextlib.suppress(BlockingIOError):
            self._channel.send(reports=os.read(self._statuses, 65536).decode(errors="replace"))

    def _next_request(self, timeout: float | None) -> int | None:
        """Waits for any event, and returns a signal's number if the event asks for a stop."""
        ready = dict(self._poller.poll(None if timeout is None else timeout * 1000))
        if self._statuses in ready:
            self._forward_statuses()
        if self._channel.fileno() in ready:
            if message := self._channel.receive():
                return int(message["signal"])
            self._poller.unregister(self._channel)
            self.launcher_alive = False
            return signal.SIGTERM
        if self._signals in ready:
            return next((number for number in os.read(self._signals, 4096) if number != signal.SIGCHLD), None)
        return None

    def _stop(self, number: int) -> None:
        """Sends every descendant the signal once, and kills those that remain after the grace period."""
        deadline = time.monotonic()
        if number != signal.SIGKILL:
            deadline += GRACE_SECONDS
            if self._command.returncode == 0:
                _report_leftovers()
            os.killpg(0, number)
        warned: set[int] = set()
        # Ending a child makes its children ours, so this works down the tree.
        while self._reap():
            for pid, group in _children():
                with contextlib.suppress(PermissionError):
                    if time.monotonic() >= deadline:
                        os.kill(pid, signal.SIGKILL)
                    elif group != os.getpgrp() and pid not in warned:
                        warned.add(pid)
                        os.kill(pid, number)
            if self._next_request(_SWEEP_SECONDS) == signal.SIGKILL:
                deadline = time.monotonic()


def _report_start_failure(channel: Channel, program: str, error: OSError) -> None:
    text = f"cannot run {program!r}: {error.strerror}"
    if program.endswith(".py"):
        text += "; put python before a script's name"
    # A shell's statuses for the same two cases.
    channel.send(status=127 if isinstance(error, FileNotFoundError) else 126, error=text)


def main() -> None:
    channel = Channel(socket.socket(fileno=int(sys.argv[1])))
    order = channel.receive()
    if order is None:
        return
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)
    with signals_as_bytes([signal.SIGCHLD, signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT]) as signals:
        try:
            reaper = _Reaper(channel, signals, order["command"])
        except OSError as error:
            _report_start_failure(channel, order["command"][0], error)
            return
        reaper.run()
        if order["scratch"] and not reaper.launcher_alive:
            shutil.rmtree(order["scratch"], ignore_errors=True)


if __name__ == "__main__":
    main()
