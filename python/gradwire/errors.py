"""One exception for each failing status of the C ABI."""

import builtins


class Error(RuntimeError):
    """The base of every gradwire error. Scripts written for other backends catch RuntimeError."""


class ArgumentError(Error, ValueError):
    """A call was refused. Nothing was sent and no round was used."""


class ForkError(Error):
    """gradwire was called in a child that was forked after its first use."""


class CancelledError(Error):
    """A request was interrupted, or its store was closed first."""


class MismatchError(Error):
    """Workers disagree on a shape, dtype, operation or optimizer setting. The stored value is unchanged."""


class ConfigError(Error):
    """A setting of the job is wrong or missing."""


class AuthError(Error):
    """This process and the job do not share a token."""


class ResourceError(Error):
    """Memory, descriptors or disk ran out."""


class PeerLostError(Error):
    """A peer that the call needs has died or left."""


class TimeoutError(Error, builtins.TimeoutError):
    """A wait reached its deadline."""


class InternalError(Error):
    """A bug in gradwire."""
