"""What a launcher asks of a host, done on this one. Other hosts run the same code, behind their agents."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
from typing import IO, Any, Protocol, TypedDict

from gradwire._binding import host_info
from gradwire.errors import ConfigError
from gradwire.launch import checkup, limits, network, numa, reaper


class Order(TypedDict):
    """How to start one process. It is plain data, so that it can be sent to another host."""

    command: list[str]
    in_python: bool
    # The host's own environment overrides the defaults, and the variables override that.
    defaults: dict[str, str]
    variables: dict[str, str]
    scratch: str
    reads_input: bool
    numa_share: tuple[int, int] | None


class Child(Protocol):
    """A started process. Its channel brings the reaper's message, and ends when the reaper has."""

    channel: reaper.Channel
    stdout: IO[bytes]
    stderr: IO[bytes]

    def stop(self, number: int) -> None: ...

    def reap(self) -> int:
        """Returns the reaper's own status, once the channel has ended."""


class Machine(Protocol):
    def ask(self, question: str, **arguments: Any) -> Any:
        """Calls one of LocalMachine's methods on that host."""

    def start(self, order: Order) -> Child: ...

    def close(self) -> None: ...


class LocalChild:
    def __init__(self, order: Order, stdin: int | None) -> None:
        ours, theirs = socket.socketpair()
        self.channel = reaper.Channel(ours)
        with theirs:
            self._reaper = subprocess.Popen(
                [sys.executable, "-I", "-S", reaper.__file__, str(theirs.fileno())],
                env={**order["defaults"], **os.environ, **order["variables"]},
                stdin=stdin if order["reads_input"] else subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        # The reaper starts the command only once it is told to, so the command inherits these.
        with contextlib.suppress(OSError):
            limits.set_for_member(self._reaper.pid, order["variables"])
        if share := order["numa_share"]:
            with contextlib.suppress(OSError):
                os.sched_setaffinity(self._reaper.pid, numa.cpus_of(*share, os.sched_getaffinity(0)))
        python = [sys.executable] if order["in_python"] else []
        self.channel.send(command=python + order["command"], scratch=order["scratch"])
        assert self._reaper.stdout and self._reaper.stderr
        self.stdout: IO[bytes] = self._reaper.stdout
        self.stderr: IO[bytes] = self._reaper.stderr

    def stop(self, number: int) -> None:
        self.channel.send(signal=number)

    def reap(self) -> int:
        # A reaper that was killed has left its group behind. Until it is reaped, the group's ID is still its own.
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self._reaper.pid, signal.SIGKILL)
        return self._reaper.wait()


class LocalMachine:
    def __init__(self) -> None:
        self._held_ports: list[socket.socket] = []

    def ask(self, question: str, **arguments: Any) -> Any:
        return getattr(self, question)(**arguments)

    def start(self, order: Order, stdin: int | None = None) -> LocalChild:
        return LocalChild(order, stdin)

    def close(self) -> None:
        for holder in self._held_ports:
            holder.close()

    def enter(self, folder: str) -> None:
        try:
            os.chdir(folder)
        except OSError as error:
            raise ConfigError(
                f"cannot enter the working folder {folder!r}: {error.strerror}; "
                "make it there, or launch from a folder that every host has"
            ) from None

    def identity(self) -> str:
        return host_info.identity()

    def resolve(self, name: str) -> list[str]:
        return network.resolve(name)

    def ssh_ends(self) -> list[str]:
        """The addresses of the client and of the server of the login that this runs in."""
        return os.environ.get("SSH_CONNECTION", "").split()[::2]

    def own_addresses(self, among: list[str]) -> list[str]:
        return [address for address in among if network.is_own_address(address)]

    def interface_toward(self, address: str) -> str | None:
        return network.interfaces().get(network.source_toward(address) or "")

    def reserve_port(self, address: str) -> int:
        """Keeps the kernel from handing a port to anyone else. Nothing listens on it, so the job can still bind."""
        holder = network.new_socket(address)
        self._held_ports.append(holder)
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind((address, 0))
        return int(holder.getsockname()[1])

    def examine(self, variables: dict[str, str], salt: str) -> checkup.Checkup:
        return checkup.examine(variables, salt)
