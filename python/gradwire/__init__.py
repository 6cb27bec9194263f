"""A parameter server for distributed training.

Importing this package imports no framework, and the Go library is loaded at first use.
"""

from gradwire import optim
from gradwire._binding.abi import build_info
from gradwire._binding.customer import shutdown
from gradwire.errors import (
    ArgumentError,
    AuthError,
    CancelledError,
    ConfigError,
    Error,
    ForkError,
    InternalError,
    MismatchError,
    PeerLostError,
    ResourceError,
    TimeoutError,
)
from gradwire.reader import Reader, connect, reader_token
from gradwire.roles import ServerEvent, current_event, role, run_scheduler, run_server
from gradwire.store import Handle, Store, create

__all__ = [
    "ArgumentError",
    "AuthError",
    "CancelledError",
    "ConfigError",
    "Error",
    "ForkError",
    "Handle",
    "InternalError",
    "MismatchError",
    "PeerLostError",
    "Reader",
    "ResourceError",
    "ServerEvent",
    "Store",
    "TimeoutError",
    "build_info",
    "connect",
    "create",
    "current_event",
    "optim",
    "reader_token",
    "role",
    "run_scheduler",
    "run_server",
    "shutdown",
]

__version__: str


def __getattr__(name: str) -> str:
    if name != "__version__":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # Reading package metadata is slow, so only those who ask pay for it.
    from importlib import metadata

    try:
        return metadata.version(__name__)
    except metadata.PackageNotFoundError:
        return str(build_info()["version"])
