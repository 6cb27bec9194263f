"""Tells hosts apart and spells their addresses, for the launcher and the frameworks alike."""

import os
import socket
from pathlib import Path

# BytePS's and Horovod's settings that change results, so every host of a job must get them.
BORROWED_SETTINGS = ("BYTEPS_ENABLE_ASYNC", "BYTEPS_MIN_COMPRESS_BYTES", "BYTEPS_PARTITION_BYTES", "HOROVOD_ELASTIC")


def identity() -> str:
    """Equal for processes that share a loopback interface."""
    try:
        return Path("/proc/sys/kernel/random/boot_id").read_text().strip() + os.readlink("/proc/self/ns/net")
    except OSError:
        return socket.gethostname()


def tcp_url(address: str, port: int | str) -> str:
    return f"tcp://[{address}]:{port}" if ":" in address else f"tcp://{address}:{port}"
