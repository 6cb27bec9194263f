"""The binding of include/gradwire.h. No other module knows the library's layouts or numbers."""

from __future__ import annotations

import ctypes
import enum
import functools
import json
import os
import struct
from collections.abc import Callable
from ctypes import POINTER, c_char_p, c_double, c_int32, c_int64, c_size_t, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from gradwire import errors

LIBRARY_PATH = Path(__file__).parent / "lib" / "libgradwire.so"
_SONAME = "libgradwire.so.0"

OK = 0
PENDING = 1
CANCELLED = 4
UNSET = -1
ALL_SERVERS = -1
MAX_NDIM = 32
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


class Options(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("rendezvous", c_char_p),
        ("token", c_char_p),
        ("timeout", c_double),
        ("rank", c_int32),
        ("num_workers", c_int32),
        ("num_servers", c_int32),
        ("private_job", c_int32),
        ("parent", c_uint64),
        ("customer_id", c_int64),
        ("ranks", POINTER(c_int32)),
        ("num_ranks", c_size_t),
        ("group_name", c_char_p),
        ("deterministic", c_int32),
        ("staleness", c_int32),
        ("elastic", c_int32),
    )


class CollectiveArgs(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("kind", c_int32),
        ("op", c_int32),
        ("root", c_int32),
        ("priority", c_int32),
        ("name", c_char_p),
        ("inputs", c_char_p),
        ("num_inputs", c_size_t),
        ("outputs", c_char_p),
        ("num_outputs", c_size_t),
    )


class TableOptions(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("dim", c_int64),
        ("height", c_int64),
        ("mean", c_double),
        ("scale", c_double),
        ("seed", c_uint64),
        ("initializer", c_int32),
        ("evict", c_int32),
        ("max_rows", c_int64),
        ("max_bytes", c_int64),
        ("max_age", c_int64),
        ("admit_after", c_int64),
    )


class Setting(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("name", c_char_p), ("value", c_double))


class Parameter(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("name", c_char_p), ("value", c_char_p))


class Key(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("name", c_char_p), ("number", c_int64))


class Tensor(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("data", c_void_p),
        ("shape", POINTER(c_int64)),
        ("ndim", c_int32),
        ("dtype", c_int32),
    )


class Event(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("id", c_uint64),
        ("customer_id", c_int64),
        ("kind", c_int32),
        ("sender", c_int32),
        ("key", Key),
        ("offset", c_int64),
        ("gradient", Tensor),
        ("value", Tensor),
        ("head", c_int32),
        ("body", c_void_p),
        ("body_size", c_size_t),
    )


# Arrays of tensors and keys are passed as bytes: packing is several times faster than filling ctypes structures.
TENSOR = struct.Struct("NPPii")  # struct_size, data, shape, ndim, dtype
KEY = struct.Struct("NPq")  # struct_size, name, number

_COLLECTIVE_ARGS_SIZE = ctypes.sizeof(CollectiveArgs)
_HANDLE = c_uint64
_NEW_HANDLE = POINTER(c_uint64)
_TEXT = (c_char_p, c_size_t, POINTER(c_size_t))
_KEYS = (_HANDLE, c_size_t, c_char_p)

SIGNATURES: dict[str, tuple[Any, ...]] = {
    "gw_build_info": _TEXT,
    "gw_wait": (_HANDLE, c_double),
    "gw_test": (_HANDLE,),
    "gw_cancel": (_HANDLE,),
    "gw_release": (_HANDLE,),
    "gw_queue_create": (_NEW_HANDLE,),
    "gw_queue_destroy": (_HANDLE,),
    "gw_queue_watch": (_HANDLE, _HANDLE),
    "gw_queue_next": (_HANDLE, c_double, _NEW_HANDLE),
    "gw_store_open": (c_char_p, POINTER(Options), _NEW_HANDLE, _NEW_HANDLE),
    "gw_store_close": (_HANDLE,),
    "gw_store_leave": (_HANDLE, _NEW_HANDLE),
    "gw_store_abort": (_HANDLE, c_char_p),
    "gw_set_timeout": (_HANDLE, c_double),
    "gw_rank": (_HANDLE, POINTER(c_int32)),
    "gw_num_workers": (_HANDLE, POINTER(c_int32)),
    "gw_num_servers": (_HANDLE, POINTER(c_int32)),
    "gw_customer_id": (_HANDLE, POINTER(c_int64)),
    "gw_store_rendezvous": (_HANDLE, *_TEXT),
    "gw_stats": (_HANDLE, *_TEXT),
    "gw_init": (*_KEYS, c_char_p, _NEW_HANDLE),
    "gw_push": (*_KEYS, c_char_p, c_int32, _NEW_HANDLE),
    "gw_pull": (*_KEYS, c_char_p, c_int32, _NEW_HANDLE),
    "gw_pushpull": (*_KEYS, c_char_p, c_char_p, c_int32, _NEW_HANDLE),
    "gw_key_info": (_HANDLE, c_char_p, POINTER(c_int32), POINTER(c_int32), c_void_p),
    "gw_barrier": (_HANDLE, _NEW_HANDLE),
    "gw_send_barrier": (_HANDLE, _NEW_HANDLE),
    "gw_fetch_barrier": (_HANDLE, _NEW_HANDLE),
    "gw_init_table": (_HANDLE, c_char_p, POINTER(TableOptions), _NEW_HANDLE),
    "gw_row_sparse_push": (*_KEYS, c_char_p, c_char_p, c_int32, _NEW_HANDLE),
    "gw_row_sparse_pull": (*_KEYS, c_char_p, c_char_p, c_int32, _NEW_HANDLE),
    "gw_table_info": (_HANDLE, c_char_p, *_TEXT),
    "gw_set_optimizer": (_HANDLE, c_char_p, POINTER(Setting), c_size_t, c_char_p, c_size_t),
    "gw_set_learning_rate": (_HANDLE, c_double, c_char_p, c_size_t),
    "gw_get_optimizer": (_HANDLE, c_char_p, *_TEXT),
    "gw_state_info": (_HANDLE, c_char_p, *_TEXT),
    "gw_read_state": (_HANDLE, c_char_p, c_size_t, POINTER(c_char_p), c_char_p, _NEW_HANDLE),
    "gw_write_state": (_HANDLE, c_char_p, c_char_p, c_int64, c_size_t, POINTER(c_char_p), c_char_p, _NEW_HANDLE),
    "gw_set_gradient_compression": (_HANDLE, POINTER(Parameter), c_size_t, c_char_p, c_size_t),
    "gw_save": (_HANDLE, c_char_p, _NEW_HANDLE),
    "gw_load": (_HANDLE, c_char_p, _NEW_HANDLE),
    "gw_collective": (_HANDLE, POINTER(CollectiveArgs), _NEW_HANDLE),
    "gw_source": (_HANDLE, POINTER(c_int32)),
    "gw_join": (_HANDLE, _NEW_HANDLE),
    "gw_membership": (_HANDLE, *_TEXT),
    "gw_role": (POINTER(c_int32),),
    "gw_num_dead_nodes": (_HANDLE, c_int32, POINTER(c_int32)),
    "gw_survey": (POINTER(Options), *_TEXT),
    "gw_run_scheduler": (POINTER(Options), _NEW_HANDLE),
    "gw_run_server": (POINTER(Options), _NEW_HANDLE),
    "gw_server_open": (POINTER(Options), c_int32, _NEW_HANDLE),
    "gw_server_next": (_HANDLE, c_double, POINTER(Event)),
    "gw_server_answer": (_HANDLE, _HANDLE, c_char_p, c_size_t, c_char_p),
    "gw_server_close": (_HANDLE,),
    "gw_send_command": (_HANDLE, c_int32, c_int32, c_char_p, c_size_t, _NEW_HANDLE),
    "gw_command_reply": (_HANDLE, c_int32, *_TEXT),
    "gw_shutdown": (_NEW_HANDLE,),
    "gw_quiesce": (c_int32,),
}

# These return at once. Giving up the GIL for them would cost two thread switches whenever another thread wants it.
_BRIEF = ("gw_test", "gw_release", "gw_queue_watch")

_library: ctypes.CDLL | None = None
_forked = False


def library() -> ctypes.CDLL:
    """Returns the library, whose calls release the GIL unless they are brief.

    Call this before taking any lock: it raises in a forked child, where a lock's owner may no longer exist.
    """
    return _library or _load()


def in_use() -> bool:
    """Whether this very process has loaded the library. Finalizers and exit hooks do nothing otherwise."""
    return _library is not None


def never_loaded() -> bool:
    return _library is None and not _forked


def _load() -> ctypes.CDLL:
    global _library
    if _forked:
        raise errors.ForkError(
            "this process was forked after its parent first used gradwire, so it cannot call gradwire; "
            "make the call in the parent, or start this process with multiprocessing's 'spawn' method"
        )
    try:
        loaded = _open_library()
        for name, parameters in SIGNATURES.items():
            getattr(loaded, name).argtypes = parameters
        for name in _BRIEF:
            setattr(loaded, name, keeping_gil(loaded, name))
    except (OSError, AttributeError) as cause:
        raise errors.ConfigError(
            f"cannot load gradwire's library: {cause}; reinstall gradwire, or run `make lib` in a source checkout"
        ) from None
    loaded.gw_last_error.restype = c_char_p
    _library = loaded
    return loaded


def keeping_gil(loaded: ctypes.CDLL, name: str) -> Callable[..., int]:
    """A function of the library, for calls that will not wait."""
    return ctypes.PYFUNCTYPE(c_int32, *SIGNATURES[name])((name, loaded))


def _open_library() -> ctypes.CDLL:
    """A host program that links gradwire has a copy already, and a second Go runtime must not start."""
    try:
        return ctypes.CDLL(_SONAME, os.RTLD_NOLOAD)
    except OSError:
        return ctypes.CDLL(str(LIBRARY_PATH))


def _forget_library() -> None:
    global _library, _forked
    _forked = _forked or _library is not None
    _library = None


os.register_at_fork(after_in_child=_forget_library)


def error(status: int) -> errors.Error:
    """The exception for a status that this thread's latest call returned."""
    return ERRORS.get(status, errors.InternalError)(library().gw_last_error().decode(errors="replace"))


def check(status: int) -> None:
    if status != OK:
        raise error(status)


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
    """Checks a number, which ctypes would silently truncate."""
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


def command_reply(request: c_uint64, server: int) -> bytes:
    read, size = library().gw_command_reply, c_size_t()
    reply = ctypes.create_string_buffer(MAX_COMMAND_BYTES)
    check(read(request, server, reply, len(reply), size))
    return ctypes.string_at(reply, size.value)


def settings_array(settings: dict[str, float]) -> ctypes.Array[Setting]:
    size = ctypes.sizeof(Setting)
    return (Setting * len(settings))(*(Setting(size, name.encode(), value) for name, value in settings.items()))


def parameters_array(parameters: dict[bytes, bytes]) -> ctypes.Array[Parameter]:
    size = ctypes.sizeof(Parameter)
    return (Parameter * len(parameters))(*(Parameter(size, name, value) for name, value in parameters.items()))


def read_text(function: Callable[..., int], *arguments: object, capacity: int = 1024) -> str:
    length = c_size_t()
    while True:
        text = ctypes.create_string_buffer(capacity)
        check(function(*arguments, text, capacity, length))
        if length.value < capacity:
            return text.value.decode(errors="surrogateescape")
        capacity = 2 * length.value


def read_number(function: Callable[..., int], kind: type[c_int32 | c_int64 | c_uint64], *arguments: object) -> int:
    number = kind()
    check(function(*arguments, number))
    return number.value


def key_info(store: int, key: bytes) -> tuple[str, tuple[int, ...]]:
    """The dtype and shape of a packed key."""
    dtype, ndim, shape = c_int32(), c_int32(), (c_int64 * MAX_NDIM)()
    check(library().gw_key_info(store, key, dtype, ndim, shape))
    return dtype_name(dtype.value), tuple(shape[: ndim.value])


@functools.cache
def dtype_name(code: int) -> str:
    return next(name for name in DTYPES if DTYPES[name] == code)


def collective_args(
    kind: Kind, inputs: bytes, outputs: bytes, op: int = 0, root: int = 0, priority: int = 0, name: bytes | None = None
) -> CollectiveArgs:
    size = TENSOR.size
    return CollectiveArgs(
        _COLLECTIVE_ARGS_SIZE,
        kind,
        op,
        root,
        priority,
        name,
        inputs,
        len(inputs) // size,
        outputs,
        len(outputs) // size,
    )


def build_info() -> dict[str, Any]:
    """The library's "version", its wire "protocol", and the "kernels" that it chose for this CPU."""
    info: dict[str, Any] = json.loads(read_text(library().gw_build_info))
    return info
