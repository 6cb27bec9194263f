"""Tells hosts apart and spells their addresses, for the launcher and the frameworks alike."""

import os
import socket
from pathlib import Path


def identity() -> str:
    """Equal for processes that share a loopback interface."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/net")
    except OSError:
        return socket.gethostname()


def tcp_url(address: str, port: int | str) -> str:
    return f"tcp://[{address}]:{port}" if ":" in address else f"tcp://{address}:{port}"
