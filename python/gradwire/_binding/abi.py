"""Loads the C extension, and holds the numbers and records that go with its functions."""

from __future__ import annotations

import enum
import functools
import importlib.util
import json
import math
import os
import threading
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from gradwire import errors

if TYPE_CHECKING:
    from gradwire._binding.extension import Library

LIBRARY_PATH = Path(__file__).parent.parent / "lib" / "libgradwire.so"
EXTENSION_PATH = LIBRARY_PATH.with_name("extension.abi3.so")

# A function of the extension that starts a request. It waits, unless a handle follows its other arguments.
Start = Callable[..., None]

OK = 0
PENDING = 1
CANCELLED = 4
UNSET = -1
ALL_SERVERS = -1
RANDOM_SEED = 0xFFFFFFFF7FFFFFFF
MAX_ROW_ELEMENTS = 16384
MAX_COMMAND_BYTES = 262144
EVENT_UPDATE = 1
EVENT_COMMAND = 2
INT32 = range(-(2**31), 2**31)

ERRORS: dict[int, type[errors.Error]] = {
    2: errors.ArgumentError,
    3: errors.ForkError,
    CANCELLED: errors.CancelledError,
    5: errors.MismatchError,
    6: errors.ConfigError,
    7: errors.AuthError,
    8: errors.ResourceError,
    9: errors.PeerLostError,
    10: errors.TimeoutError,
    11: errors.InternalError,
}

# NumPy and PyTorch both use these names.
DTYPES = {
    "float32": 1,
    "float64": 2,
    "float16": 3,
    "bfloat16": 4,
    "int8": 5,
    "uint8": 6,
    "int32": 7,
    "int64": 8,
    "int16": 9,
    "bool": 10,
}
OPS = {"sum": 0, "mean": 1, "min": 2, "max": 3, "prod": 4, "band": 5, "bor": 6, "bxor": 7}
INITIALIZERS = {"zeros": 0, "uniform": 1, "normal": 2}
ROLES = {"worker": 1, "server": 2, "scheduler": 4}


class Kind(enum.IntEnum):
    ALLREDUCE = 1
    BROADCAST = 2
    ALLGATHER = 3
    REDUCE = 4
    REDUCE_SCATTER = 5
    GATHER = 6
    SCATTER = 7
    ALLTOALL = 8
    SEND = 9
    RECV = 10
    STAND_IN = 11


class Options(NamedTuple):
    """gw_options. The extension reads this and the next record by position."""

    rendezvous: bytes | None
    token: bytes | None
    timeout: float
    rank: int
    num_workers: int
    num_servers: int
    private_job: int
    parent: int
    customer_id: int
    ranks: tuple[int, ...]
    group_name: bytes | None
    deterministic: int
    staleness: int
    elastic: int


class TableOptions(NamedTuple):
    """gw_table_options."""

    dim: int
    height: int
    mean: float
    scale: float
    seed: int
    initializer: int
    evict: int
    max_rows: int
    max_bytes: int
    max_age: int
    admit_after: int
    dtype: int
    max_memory: int


class Event(NamedTuple):
    """gw_event. What it points to is reached through `raw`, and only while its server is open."""

    id: int
    customer_id: int
    kind: int
    sender: int
    offset: int
    head: int
    raw: bytes


class Layout(NamedTuple):
    """A dtype and a shape. The extension reads the first two fields."""

    code: int
    shape: tuple[int, ...]
    dtype: str
    itemsize: int
    nbytes: int

    @staticmethod
    def of(dtype: str, itemsize: int, shape: Sequence[int]) -> Layout:
        if dtype not in DTYPES:
            raise errors.ArgumentError(f"has the unsupported dtype {dtype}; convert it to one of {', '.join(DTYPES)}")
        return Layout(DTYPES[dtype], tuple(shape), dtype, itemsize, itemsize * math.prod(shape))

    def __str__(self) -> str:
        return f"{self.dtype} {self.shape}"


# Contiguous, aligned memory: its address and its layout.
View = tuple[int, Layout]
# gw_collective_args: the kind, inputs, outputs, op, root, priority and name.
CollectiveArgs = tuple[Kind, Sequence[Any], Sequence[Any], int, int, int, bytes | None]


class NotPlain(Exception):
    """The extension cannot use an argument as it is, and has started nothing."""


_library: Library | None = None
_forked = False
_loading = threading.RLock()


def library() -> Library:
    """Returns the extension.

    Call this before taking any lock: it raises in a forked child, where a lock's owner may no longer exist.
    """
    return _library or _load()


def in_use() -> bool:
    """Whether this very process has loaded the library. Finalizers and exit hooks do nothing otherwise."""
    return _library is not None


def never_loaded() -> bool:
    return _library is None and not _forked


def _load() -> Library:
    global _library
    if _forked:
        raise errors.ForkError(
            "this process was forked after its parent first used gradwire, so it cannot call gradwire; "
            "make the call in the parent, or start this process with multiprocessing's 'spawn' method"
        )
    with _loading:
        _library = _library or _import_extension()
        return _library


def _import_extension() -> Library:
    """It names the library by its soname, so it shares the copy of a host program that links gradwire."""
    spec = importlib.util.spec_from_file_location("gradwire._binding.extension", EXTENSION_PATH)
    assert spec is not None
    try:
        loaded = cast("Library", importlib.util.module_from_spec(spec))
    except ImportError as cause:
        raise errors.ConfigError(
            f"cannot load gradwire's library: {cause}; reinstall gradwire, or run `make extension` in a source checkout"
        ) from None
    loaded.bind(ERRORS, NotPlain, Layout)
    return loaded


def _forget_library() -> None:
    global _library, _forked, _loading
    _forked = _forked or _library is not None
    _loading = threading.RLock()
    _library = None


os.register_at_fork(after_in_child=_forget_library)


def c_string(text: object, what: str, refusal: type[errors.Error] = errors.ArgumentError) -> bytes:
    """Encodes text that C must see whole. The message leaves the text out, since it may be a token."""
    if not isinstance(text, str):
        raise refusal(f"{what} must be a str, not {type(text).__name__}")
    if "\0" in text:
        raise refusal(f"{what} must not contain a NUL character")
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        raise refusal(f"{what} must be text that UTF-8 can encode") from None


def c_integer(number: Any, what: str, allowed: range, refusal: type[errors.Error] = errors.ArgumentError) -> int:
    """Checks a number, and returns it as a plain int."""
    if type(number) is not int:
        if type(number).__name__ in ("bool", "bool_") or not hasattr(number, "__index__"):
            raise refusal(f"{what} must be an int, not {type(number).__name__}")
        try:
            number = number.__index__()
        except TypeError as cause:
            raise refusal(f"{what} must be an int: {cause}") from None
    if number not in allowed:
        raise refusal(f"{what} must be from {allowed[0]} to {allowed[-1]}, not {number}")
    return int(number)


def c_priority(priority: int) -> int:
    return c_integer(priority, "priority", INT32)


def c_path(path: str | os.PathLike[str]) -> bytes:
    try:
        text = os.fsdecode(path)
    except TypeError:
        raise errors.ArgumentError(f"the directory must be a str or a path, not {type(path).__name__}") from None
    c_string(text, "the directory")
    return os.fsencode(text)


def command_bytes(body: Any, what: str) -> bytes:
    try:
        view = memoryview(body)
    except (TypeError, ValueError):
        raise errors.ArgumentError(f"{what} must be bytes, not {type(body).__name__}; encode it first") from None
    if view.nbytes > MAX_COMMAND_BYTES:
        raise errors.ArgumentError(
            f"{what} has {view.nbytes} bytes, and the most is {MAX_COMMAND_BYTES}; put bulk data in a key"
        )
    return view.tobytes()


def role() -> str:
    number = library().gw_role()
    return next(name for name in ROLES if ROLES[name] == number)


def key_info(store: int, key: int | str) -> tuple[str, tuple[int, ...]]:
    """The dtype and shape of a key."""
    code, shape = library().gw_key_info(store, key)
    return dtype_name(code), shape


@functools.cache
def dtype_name(code: int) -> str:
    return next(name for name in DTYPES if DTYPES[name] == code)


def collective_args(
    kind: Kind,
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    op: int = 0,
    root: int = 0,
    priority: int = 0,
    name: bytes | None = None,
) -> CollectiveArgs:
    return kind, inputs, outputs, op, root, priority, name


def build_info() -> dict[str, Any]:
    """The library's "version", its wire "protocol", and the "kernels" that it chose for this CPU."""
    info: dict[str, Any] = json.loads(library().gw_build_info())
    return info
