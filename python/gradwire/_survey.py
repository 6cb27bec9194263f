"""Asks a running job what it is doing, without joining it."""

import json
from typing import Any

from gradwire import _abi
from gradwire._options import make_options

# Text that does not fit costs a second survey.
_CAPACITY_BYTES = 1 << 20


def survey(rendezvous: str | None = None, token: str | None = None, timeout: float | None = None) -> dict[str, Any]:
    """The result of gw_survey, which docs/monitoring.md describes.

    It raises PeerLostError if no job is there, and TimeoutError if its scheduler does not answer.
    """
    options = make_options(rendezvous=rendezvous, token=token, timeout=timeout)
    taken: dict[str, Any] = json.loads(_abi.read_text(_abi.library().gw_survey, options, capacity=_CAPACITY_BYTES))
    return taken
