"""Faults on a private network. Every rule and reset applies inside one of that network's namespaces."""

import shutil
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1]))

from benchmarks import network

# Packets vanish on arrival, so a sender learns nothing, as with a dead switch.
RULES = """table ip faults {
    set unheard { type ipv4_addr; }
    chain input { type filter hook input priority 0; ip saddr @unheard drop; }
}"""


def unavailable():
    return network.unavailable() or (None if shutil.which("nft") else "partitions need nftables")


private_network = network.private_network


class Cables:
    """Cuts and mends the paths between the hosts of a private network."""

    def __init__(self, hosts):
        self.hosts, self._cut = hosts, set()
        for host in hosts:
            _run(host, "nft", RULES)

    def cut(self, host, others=None):
        """Parts a host from some others, or from all, in both directions."""
        others = others or [other for other in self.hosts if other != host]
        self._deafen(host, others)
        for other in others:
            self._deafen(other, [host])

    def mend(self):
        while self._cut:
            _run(self._cut.pop(), "nft", "flush set ip faults unheard")

    def reset(self, host, other):
        """Aborts the TCP connections between two hosts, and returns how many there were."""
        return len(_run(host, "ss", "-KHtn", "state", "established", "dst", other.address).splitlines())

    def _deafen(self, host, others):
        self._cut.add(host)
        _run(host, "nft", f"add element ip faults unheard {{ {', '.join(other.address for other in others)} }}")


def _run(host, *words):
    return subprocess.run(host.command(*words), check=True, stdout=subprocess.PIPE, text=True).stdout
