"""Gives torch.distributed the name "gradwire".

Every `import torch` in this environment runs this module, so it imports nothing of gradwire until a group is made.
"""

from typing import Any

BACKEND = "gradwire"


def register() -> None:
    import torch.distributed as dist

    dist.Backend.register_backend(BACKEND, _create_group, extended_api=True, devices=["cpu", "cuda"])


def autoload() -> None:
    """An exception here would fail `import torch`. `import gradwire.torch` raises whatever this hides."""
    try:  # noqa: SIM105
        register()
    except Exception:
        pass


def _create_group(description: object, backend_options: object) -> Any:
    from gradwire.torch._group import create_group

    return create_group(description, backend_options)
