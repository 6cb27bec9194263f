"""What the launcher knows of a running job from the inside, and its end of the `monitor` that tells it."""

import json
import os
import select
import signal
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from gradwire.launch import link
from gradwire.launch.machine import Machine, Order

_END_SECONDS = 2.0


class View(NamedTuple):
    elastic: bool = False
    replicated: bool = False
    broken: bool = False
    """Whether the job needs a server that it has lost, or that does not answer."""
    present: Sequence[int] = ()
    """Workers' ranks, as are the rest."""
    silent: Sequence[int] = ()
    """Present, but not answering."""
    lost: Sequence[int] = ()
    servers: Sequence[int] = ()
    """The ranks of the dedicated servers that are present."""
    lost_servers: Sequence[int] = ()
    drained_servers: Sequence[int] = ()

    @staticmethod
    def of(survey: Mapping[str, Any]) -> "View":
        workers, servers = survey["nodes"][: survey["workers"]], survey["nodes"][survey["workers"] :]
        replicated = survey["replicated"]
        return View(
            elastic=survey["elastic"],
            replicated=replicated,
            broken=not replicated and any(node["state"] == "lost" or node["silent"] for node in servers),
            present=[rank for rank, node in enumerate(workers) if node["state"] == "active"],
            silent=[rank for rank, node in enumerate(workers) if node["state"] == "active" and node["silent"]],
            lost=[rank for rank, node in enumerate(workers) if node["state"] == "lost"],
            servers=[rank for rank, node in enumerate(servers) if node["state"] in ("active", "draining")],
            lost_servers=[rank for rank, node in enumerate(servers) if node["state"] == "lost"],
            drained_servers=[rank for rank, node in enumerate(servers) if node["state"] == "drained"],
        )


class Monitor:
    def __init__(self, machine: Machine, member: Order) -> None:
        self.view = View()
        self.machines: list[Machine] = []
        """Where it has run."""
        self._start(machine, member)

    def move(self, machine: Machine, member: Order) -> None:
        """Goes on from another host, once it has ended."""
        self.close()
        self._start(machine, member)

    def _start(self, machine: Machine, member: Order) -> None:
        order = member.copy()
        order["command"], order["in_python"], order["reads_input"] = ["-m", "gradwire.launch.monitor"], True, False
        self._child = machine.start(order)
        self._held = b""
        self.machines.append(machine)
        self.ended = False

    def fileno(self) -> int:
        """Becomes readable when `update` has something to learn."""
        return self._child.stdout.fileno()

    def update(self) -> None:
        data = os.read(self.fileno(), link.BLOCK_BYTES)
        self.ended = not data
        *lines, self._held = (self._held + data).split(b"\n")
        # Python's start-up hooks may print too.
        if views := [line for line in lines if line.startswith((b"[true", b"[false"))]:
            self.view = View(*json.loads(views[-1]))

    def close(self) -> None:
        child = self._child
        child.stop(signal.SIGKILL)
        poller = select.poll()
        poller.register(child.channel, select.POLLIN)
        while poller.poll(_END_SECONDS * 1000) and child.channel.receive():
            pass
        child.reap()
        for end in (child.channel, child.stdout, child.stderr):
            end.close()
