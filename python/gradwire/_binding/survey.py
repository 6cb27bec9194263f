"""Asks a running job what it is doing, without joining it."""

import json
from typing import Any

from gradwire._binding import abi
from gradwire._binding.options import make_options


def survey(rendezvous: str | None = None, token: str | None = None, timeout: float | None = None) -> dict[str, Any]:
    """The result of gw_survey, which docs/monitoring.md describes.

    It raises PeerLostError if no job is there, and TimeoutError if its scheduler does not answer.
    """
    options = make_options(rendezvous=rendezvous, token=token, timeout=timeout)
    taken: dict[str, Any] = json.loads(abi.library().gw_survey(options))
    return taken


def locate(rendezvous: str | None = None) -> dict[str, str]:
    """The "rendezvous" and the "token" that a survey would use."""
    found: dict[str, str] = json.loads(abi.library().gw_locate(make_options(rendezvous=rendezvous)))
    return found
