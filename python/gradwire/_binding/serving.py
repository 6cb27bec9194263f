"""Lets an unchanged script run on the ranks that GRADWIRE_SERVER_RANKS names. The library reads the list."""

from __future__ import annotations

import os
import sys

from gradwire._binding import abi


def ranks_are_divided() -> bool:
    return bool(os.environ.get("GRADWIRE_SERVER_RANKS"))


def serve_instead(store_type: str, options: abi.Options) -> None:
    """On a serving rank, serves the job that this store would have joined, and then exits. Elsewhere it returns."""
    joins_job = store_type != "local" and not options.private_job
    if ranks_are_divided() and joins_job and abi.role() == "server":
        abi.library().gw_run_server(options)
        sys.exit(0)
