"""Another host, reached through one ssh connection that carries all of its processes. See `link` for the messages."""

import base64
import contextlib
import json
import math
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO, Any

from gradwire.errors import ConfigError
from gradwire.launch import link, reaper
from gradwire.launch.hostfile import Host
from gradwire.launch.machine import Order

_CONNECT_SECONDS = 15
_ANSWER_SECONDS = 90
_DEFAULT_PEER_TIMEOUT_SECONDS = 30.0
_PATIENCE_RANGE_SECONDS = (3.0, 1e6)
_BEATS = 3
SSH_FAILED = 255
_LAST_LINES = 5
_SEARCH_PATHS = ("PATH", "PYTHONPATH", "LD_LIBRARY_PATH")


@dataclass(frozen=True)
class Ssh:
    """How to log in to other hosts."""

    options: tuple[str, ...] = ()
    python: str | None = None
    """gradwire's Python there. By default hosts are laid out like this one: the same Python and search paths."""

    def search_paths(self) -> dict[str, str]:
        return {} if self.python else {name: os.environ[name] for name in _SEARCH_PATHS if name in os.environ}

    def command(self, host: Host, patience: float) -> list[str]:
        program = shutil.which("ssh")
        if program is None:
            raise ConfigError(f"cannot reach {host.name}: there is no ssh on PATH; install OpenSSH's client")
        login = (["-l", host.user] if host.user else []) + (["-p", str(host.port)] if host.port else [])
        # ssh keeps the first value that it gets for an option, so the user's come before these.
        ours = ["BatchMode=yes", f"ConnectTimeout={_CONNECT_SECONDS}"]
        ours += [f"ServerAliveInterval={math.ceil(patience / _BEATS)}", f"ServerAliveCountMax={_BEATS}"]
        paths = [f"{name}={value}" for name, value in self.search_paths().items()]
        agent = shlex.join(["exec", "env", *paths, self.python or sys.executable, "-m", "gradwire.launch.agent"])
        options = [word for option in ours for word in ("-o", option)]
        return [program, *login, *self.options, *options, "-T", "--", host.spelling or host.name, agent]


def patience_of(variables: Mapping[str, str]) -> float:
    """The seconds of silence after which either end of a connection gives up, as the job's own processes do."""
    shortest, longest = _PATIENCE_RANGE_SECONDS
    try:
        return min(max(shortest, float(variables.get("GRADWIRE_PEER_TIMEOUT", ""))), longest)
    except ValueError:
        # The library reports a bad value.
        return _DEFAULT_PEER_TIMEOUT_SECONDS


class RemoteChild:
    """Replays the agent's messages through local sockets, so that the process looks like one on this host."""

    def __init__(self, machine: "RemoteMachine", number: int) -> None:
        self._machine, self._number = machine, number
        ours, theirs = socket.socketpair()
        self.channel, self._reaper_end = reaper.Channel(ours), reaper.Channel(theirs)
        readers, self._streams = zip(socket.socketpair(), socket.socketpair(), strict=True)
        self.stdout: IO[bytes] = os.fdopen(readers[0].detach(), "rb")
        self.stderr: IO[bytes] = os.fdopen(readers[1].detach(), "rb")
        self._reaper_status = SSH_FAILED
        self._ended = False

    def stop(self, number: int) -> None:
        self._machine.send(stop=self._number, signal=number)

    def reap(self) -> int:
        return self._reaper_status

    def deliver(self, message: dict[str, Any]) -> None:
        if "data" in message:
            with contextlib.suppress(ConnectionError):
                self._streams[message["stream"]].sendall(base64.b64decode(message["data"]), socket.MSG_NOSIGNAL)
        elif "reports" in message:
            self._reaper_end.send(reports=message["reports"])
        elif "status" in message:
            self._ended = True
            self._reaper_end.send(status=message["status"], error=message["error"])
        else:
            self._ended, self._reaper_status = True, message["gone"]
            self._close()

    def cut_off(self, reason: str) -> None:
        if not self._ended:
            self._reaper_end.send(status=SSH_FAILED, error=f"lost its ssh connection: {reason}")
        self._close()

    def _close(self) -> None:
        for end in (*self._streams, self._reaper_end):
            end.close()


class RemoteMachine:
    def __init__(self, host: Host, ssh: Ssh, patience: float) -> None:
        """Starts to log in. `greet` waits for that, so that many logins can overlap."""
        self._host, self._ssh, self._patience = host, ssh, patience
        command = ssh.command(host, patience)
        self._socket, theirs = socket.socketpair()
        self._complaints = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            # In its own session, ssh gets no Ctrl-C, and so lives to pass that on.
            self._process = subprocess.Popen(
                command,
                stdin=theirs.fileno(),
                stdout=theirs.fileno(),
                stderr=self._complaints,
                start_new_session=True,
                preexec_fn=reaper.die_with_parent,
            )
        self._reader = self._socket.makefile("rb")
        self._send_lock, self._children_lock = threading.Lock(), threading.Lock()
        self._children: list[RemoteChild] = []
        self._loss: str | None = None
        self._wants_input = threading.Semaphore()
        self._closed = threading.Event()

    def greet(self) -> None:
        while not (line := self._read_line()).startswith(link.GREETING):
            pass
        if line.removeprefix(link.GREETING).strip() != link.VERSION:
            raise ConfigError(f"{self._host.name} has another version of gradwire; install the same on every host")
        threading.Thread(target=self._beat, daemon=True).start()

    def ask(self, question: str, **arguments: Any) -> Any:
        """For use before any process has started."""
        self.send(ask=question, arguments=arguments)
        reply = json.loads(self._read_line())
        if "error" in reply:
            raise ConfigError(f"on {self._host.name}: {reply['error']}")
        return reply["answer"]

    def start(self, order: Order) -> RemoteChild:
        number = len(self._children)
        child = RemoteChild(self, number)
        with self._children_lock:
            self._children.append(child)
            if self._loss is not None:
                child.cut_off(self._loss)
        if number == 0:
            threading.Thread(target=self._dispatch, daemon=True).start()
        self.send(start=number, order={**order, "scratch": ""})
        if order["reads_input"]:
            threading.Thread(target=self._forward_input, daemon=True).start()
        return child

    def send(self, **message: object) -> None:
        """Does nothing if the connection has ended, which reading reports."""
        with self._send_lock, contextlib.suppress(OSError):
            self._socket.sendall(link.encode(**message), socket.MSG_NOSIGNAL)

    def close(self) -> None:
        self._closed.set()
        self._socket.shutdown(socket.SHUT_RDWR)
        self._process.kill()
        self._process.wait()

    def _read_line(self) -> bytes:
        self._socket.settimeout(_ANSWER_SECONDS)
        try:
            line = self._reader.readline()
        except OSError:
            line = b""
        self._socket.settimeout(None)
        if not line.endswith(b"\n"):
            raise ConfigError(self._explain_refusal())
        return line

    def _explain_refusal(self) -> str:
        said, name = self._last_words(), self._host.name
        if self._process.returncode in (None, SSH_FAILED):
            return (
                f"cannot reach {name} over ssh: {said}; check the name in the hostfile, "
                f"and that `ssh {name} true` succeeds without asking anything"
            )
        return (
            f"cannot start gradwire on {name}: {said}; install this version of gradwire for "
            f"{self._ssh.python or sys.executable} there, or name its Python with --remote-python"
        )

    def _last_words(self) -> str:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(1)
        self._complaints.seek(0)
        lines = self._complaints.read().decode(errors="replace").strip().splitlines()[-_LAST_LINES:]
        status = self._process.returncode
        return " ".join(lines).rstrip(".") or ("no answer" if status is None else f"ssh ended with status {status}")

    def _beat(self) -> None:
        while not self._closed.is_set():
            self.send(beat=self._patience)
            self._closed.wait(self._patience / _BEATS)

    def _dispatch(self) -> None:
        # A line that is not JSON was cut short with the connection.
        with contextlib.suppress(OSError, ValueError):
            for message in map(json.loads, self._reader):
                if "wants_input" in message:
                    self._wants_input.release()
                else:
                    self._children[message["id"]].deliver(message)
        reason = self._last_words()
        with self._children_lock:
            self._loss = reason
            for child in self._children:
                child.cut_off(reason)

    def _forward_input(self) -> None:
        # In the background, reading a terminal would suspend the launcher. This makes the read fail instead.
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTTIN])
        with contextlib.suppress(OSError):
            while self._wants_input.acquire() and (data := os.read(0, link.BLOCK_BYTES)):
                self.send(input=base64.b64encode(data).decode())
        self.send(input="")
