"""Several hosts on one machine: network namespaces on a private bridge. The tests of many hosts use it too."""

from __future__ import annotations

import contextlib
import os
import secrets
import shutil
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks import jobs

INTERFACE = "eth0"
BURST_BYTES = 128 << 10


class NetworkError(Exception):
    pass


@dataclass(frozen=True)
class Host:
    namespace: str
    address: str

    def command(self, *words: str) -> list[str]:
        """The command that runs `words` on this host, as the same process."""
        return ["ip", "netns", "exec", self.namespace, *words]

    def counters(self, interface: str = INTERFACE) -> tuple[int, int]:
        """The bytes that an interface has sent and received, headers included."""
        files = [str(Path("/sys/class/net", interface, "statistics", name)) for name in ("tx_bytes", "rx_bytes")]
        sent, received = _run(*self.command("cat", *files)).split()
        return int(sent), int(received)


@dataclass(frozen=True)
class Network:
    switch: str
    hosts: list[Host]

    def wire(self, interface: str, subnet: int, megabits: int | None = None) -> list[str]:
        """Joins every host to a new bridge, and returns their addresses. A rate shapes each link both ways."""
        bridge, addresses = f"bridge{subnet}", []
        _run("ip", "-n", self.switch, "link", "add", bridge, "up", "type", "bridge")
        for index, host in enumerate(self.hosts):
            port, address = f"port{subnet}-{index}", _address(subnet, index)
            peer = ("peer", "name", interface, "netns", host.namespace)
            _run("ip", "-n", self.switch, "link", "add", port, "up", "master", bridge, "type", "veth", *peer)
            _run("ip", "-n", host.namespace, "address", "add", f"{address}/24", "dev", interface)
            _run("ip", "-n", host.namespace, "link", "set", interface, "up")
            for namespace, device in ((self.switch, port), (host.namespace, interface)) if megabits else ():
                shape = ("tbf", "rate", f"{megabits}mbit", "burst", str(BURST_BYTES), "latency", "100ms")
                _run("tc", "-n", namespace, "qdisc", "add", "dev", device, "root", *shape)
            addresses.append(address)
        return addresses


def unavailable() -> str | None:
    """Why this machine cannot make a network, or None if it can."""
    if os.geteuid() != 0 or not (shutil.which("ip") and shutil.which("tc")):
        return "network namespaces need root and iproute2"
    return None


@contextlib.contextmanager
def private_network(hosts: int, megabits: int | None = None) -> Iterator[Network]:
    """The bridge has a namespace of its own, so no packet can reach the machine's real network."""
    with _namespaces(hosts) as network:
        network.wire(INTERFACE, 0, megabits)
        yield network


@contextlib.contextmanager
def distant_network(hosts: int, delay: float) -> Iterator[Network]:
    """Each packet takes `delay` seconds from one host to another, in benchmarks/delay. The rate has no limit."""
    with _namespaces(hosts) as network, jobs.built("benchmarks/delay") as program:
        command = ["ip", "netns", "exec", network.switch, program, f"-hosts={hosts}", f"-delay={delay:f}s"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as router:
            if not (router.stdout and router.stdout.readline()):
                raise NetworkError("benchmarks/delay did not start")
            for index, host in enumerate(network.hosts):
                _run("ip", "-n", network.switch, "link", "set", f"port{index}", "netns", host.namespace)
                # Jumbo frames, since every packet costs the router some of the cores that the hosts share.
                _run("ip", "-n", host.namespace, "link", "set", f"port{index}", "name", INTERFACE, "mtu", "9000", "up")
                _run("ip", "-n", host.namespace, "address", "add", f"{host.address}/24", "dev", INTERFACE)
            yield network


@contextlib.contextmanager
def _namespaces(hosts: int) -> Iterator[Network]:
    if reason := unavailable():
        raise NetworkError(reason)
    prefix = f"gradwire-{secrets.token_hex(4)}"
    network = Network(f"{prefix}-switch", [Host(f"{prefix}-{index}", _address(0, index)) for index in range(hosts)])
    with contextlib.ExitStack() as made:
        for namespace in (network.switch, *(host.namespace for host in network.hosts)):
            _run("ip", "netns", "add", namespace)
            made.callback(_run, "ip", "netns", "delete", namespace)
            _run("ip", "-n", namespace, "link", "set", "lo", "up")
        yield network


def _address(subnet: int, index: int) -> str:
    return f"10.77.{subnet}.{index + 1}"


def _run(*command: str) -> str:
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode != 0:
        raise NetworkError(f"{' '.join(command)} failed: {done.stderr.strip()}")
    return done.stdout
