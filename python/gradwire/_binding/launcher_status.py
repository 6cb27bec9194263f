"""Tells `gradwire launch` what this process's exit status cannot. Under another launcher it does nothing.

Each report is one byte, written to a pipe of the process's reaper.
"""

import contextlib
import os

# launch/reaper.py sets this, and spells it again since it may import nothing of gradwire.
_PIPE_VARIABLE = "GRADWIRE_LAUNCHER_PIPE"
ESSENTIAL, INESSENTIAL, LOST_A_PEER, DROPPED = "E", "e", "L", "D"

_essential = False


def set_essential(essential: bool) -> None:
    """While it is set, this process's failure fails an elastic job."""
    global _essential
    if essential != _essential:
        _essential = essential
        _report(ESSENTIAL if essential else INESSENTIAL)


def report_peer_loss() -> None:
    """Says that if this process fails, another is the likelier cause. The library does so itself for its own calls."""
    _report(LOST_A_PEER)


def _report(status: str) -> None:
    path, _, pipe_name = os.environ.get(_PIPE_VARIABLE, "").partition(" ")
    with contextlib.suppress(OSError):
        # Inside a container, the path may lead to another process's file.
        if os.readlink(path) == pipe_name:
            with open(path, "wb", buffering=0) as pipe:
                pipe.write(status.encode())
