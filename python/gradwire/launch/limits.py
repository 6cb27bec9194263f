"""The limit on open files. The library leaves it alone, so gradwire's own commands raise it where a job needs that."""

import os
import resource
from collections.abc import Mapping

# A control connection, a bell and a poller for each peer, on top of its data connections.
_PER_PEER = 3
_MOST_DEFAULT_LOOPS = 8
_FOR_THE_PROGRAM = 256
_ORIGINAL, _HARD = resource.getrlimit(resource.RLIMIT_NOFILE)


def raise_own() -> None:
    """For a command that starts no program of the user's."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (_HARD, _HARD))


def set_for_member(pid: int, variables: Mapping[str, str]) -> None:
    """Gives a process the limit that the launcher was started with, unless its job is too large for that."""

    def count(name: str, default: int) -> int:
        text = variables.get(name, "").strip()
        return int(text) if text.isdecimal() else default

    peers = count("GRADWIRE_MAX_WORKERS", count("GRADWIRE_NUM_WORKERS", 1)) + count("GRADWIRE_NUM_SERVERS", 0)
    # Each of a node's loops may have a link to each of a peer's. By default the host's nodes share its cores.
    share = len(os.sched_getaffinity(0)) // max(1, count("LOCAL_WORLD_SIZE", 1))
    loops = count("GRADWIRE_THREADS", min(_MOST_DEFAULT_LOOPS, max(1, share)))
    needed = peers * loops**2 * (_PER_PEER + count("GRADWIRE_CONNECTIONS", 1))
    soft = _ORIGINAL if needed + _FOR_THE_PROGRAM <= _ORIGINAL else _ORIGINAL + needed
    resource.prlimit(pid, resource.RLIMIT_NOFILE, (min(soft, _HARD), _HARD))
