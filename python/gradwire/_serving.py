"""Lets an unchanged script run on the ranks that GRADWIRE_SERVER_RANKS names. The library reads the list."""

from __future__ import annotations

import os
import sys

from gradwire import _abi, _requests, roles


def ranks_are_divided() -> bool:
    return bool(os.environ.get("GRADWIRE_SERVER_RANKS"))


def serve_instead(store_type: str, options: _abi.Options) -> None:
    """On a serving rank, serves the job that this store would have joined, and then exits. Elsewhere it returns."""
    joins_job = store_type != "local" and not options.private_job
    if ranks_are_divided() and joins_job and roles.role() == "server":
        _requests.run(_abi.library().gw_run_server, options)
        sys.exit(0)
