"""Runs a job's dedicated roles in this process. Each keyword defaults to the environment."""

from __future__ import annotations

from gradwire import _abi, _requests
from gradwire._options import make_options

__all__ = ["run_scheduler", "run_server"]


def run_server(
    *,
    rank: int | None = None,
    num_workers: int | None = None,
    num_servers: int | None = None,
    rendezvous: str | None = None,
    token: str | None = None,
    timeout: float | None = None,
) -> None:
    """Serves until every worker has finished. Raises gradwire.Error if the job fails. Ctrl-C stops it."""
    options = make_options(
        rank=rank, num_workers=num_workers, num_servers=num_servers, rendezvous=rendezvous, token=token, timeout=timeout
    )
    _requests.run(_abi.library().gw_run_server, options)


def run_scheduler(
    *,
    rank: int | None = None,
    num_workers: int | None = None,
    num_servers: int | None = None,
    rendezvous: str | None = None,
    token: str | None = None,
    timeout: float | None = None,
) -> None:
    """Like run_server, for the scheduler. It listens at the rendezvous address."""
    options = make_options(
        rank=rank, num_workers=num_workers, num_servers=num_servers, rendezvous=rendezvous, token=token, timeout=timeout
    )
    _requests.run(_abi.library().gw_run_scheduler, options)
