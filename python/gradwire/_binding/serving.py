"""Runs a dedicated server, also in an unchanged script on the ranks that GRADWIRE_SERVER_RANKS names."""

from __future__ import annotations

import os
import signal
import sys
import threading

from gradwire._binding import abi
from gradwire.errors import CancelledError


def serve(options: abi.Options) -> None:
    """SIGTERM makes it hand its state over and return, unless the program has its own use for that signal."""
    library, terminated = abi.library(), False
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGTERM) != signal.SIG_DFL:
        library.gw_run_server(options)
        return

    def hand_over(*_: object) -> None:
        nonlocal terminated
        terminated = True
        library.gw_drain()

    signal.signal(signal.SIGTERM, hand_over)
    try:
        library.gw_run_server(options)
    except CancelledError:
        if terminated:
            # The job keeps no copies, so the signal has its usual effect.
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            signal.raise_signal(signal.SIGTERM)
        raise
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)


def ranks_are_divided() -> bool:
    return bool(os.environ.get("GRADWIRE_SERVER_RANKS"))


def serve_instead(store_type: str, options: abi.Options) -> None:
    """On a serving rank, serves the job that this store would have joined, and then exits. Elsewhere it returns."""
    joins_job = store_type != "local" and not options.private_job
    if ranks_are_divided() and joins_job and abi.role() == "server":
        serve(options)
        sys.exit(0)
