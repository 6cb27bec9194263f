"""Gives torch.distributed the name "gradwire".

Every `import torch` in this environment runs this module, so it imports nothing of gradwire until a group is made.
"""

import atexit
import re
import sys
from typing import Any

import _gradwire_torch_rendezvous

BACKEND = "gradwire"


def register() -> None:
    import torch.distributed as dist

    dist.Backend.register_backend(BACKEND, _create_group, extended_api=True, devices=["cpu", "cuda"])
    _gradwire_torch_rendezvous.install(BACKEND, _meet)


def autoload() -> None:
    """An exception here would fail `import torch`. `import gradwire.torch` raises whatever this hides."""
    atexit.register(_report_gloo_peer_loss)
    try:  # noqa: SIM105
        register()
    except Exception:
        pass


def _report_gloo_peer_loss() -> None:
    """Tells `gradwire launch` if this process is dying because Gloo lost a peer, which has no exception of its own."""
    if re.search(r"gloo.*Connection (closed|reset) by peer", str(getattr(sys, "last_value", ""))):
        from gradwire._binding import launcher_status

        launcher_status.report_peer_loss()


def _meet(timeout: Any) -> Any:
    from gradwire.torch._backend.launcher_store import meet

    return meet(timeout)


def _create_group(description: object, backend_options: object) -> Any:
    from gradwire.torch._backend.creation import create_group

    return create_group(description, backend_options)
