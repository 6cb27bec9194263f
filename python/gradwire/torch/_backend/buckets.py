"""Has DistributedDataParallel keep a gradwire group's CPU buckets in the arena, where they are reduced in place.

DDP takes its buckets from its group's default backend only if DDP_DISABLE_COMM_MEM is 0 at that moment, and has no
other switch. Left set, the variable would also change what DDP does with NCCL, and child processes would inherit it. So
the two methods that make buckets are wrapped, and the variable is set only while they run for one of our groups.
A bucket is thus born in the arena, and no memory ever moves.
"""

from __future__ import annotations

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend
from torch.nn.parallel import DistributedDataParallel

from gradwire._binding import arena
from gradwire._binding.customer import Customer
from gradwire.torch._common.untraced import untraced

_SWITCH = "DDP_DISABLE_COMM_MEM"
_BackendType = dist.ProcessGroup.BackendType

# The groups whose CPU tensors are ours, and the reducers of those that have yet to rebuild their buckets.
_groups: weakref.WeakSet[dist.ProcessGroup] = weakref.WeakSet()
_rebuilding: weakref.WeakKeyDictionary[Any, dist.ProcessGroup] = weakref.WeakKeyDictionary()
_lock = threading.Lock()
_askers = 0


@untraced
class Allocator(Backend):
    """The part of a Backend that DDP asks for memory."""

    def __init__(self, group: dist.ProcessGroup, customer: Customer) -> None:
        super().__init__(group.rank(), group.size())
        self._customer = customer
        self._name = group.name()

    def getBackendName(self) -> str:
        """torch needs it to say that a backend lacks something."""
        return self._name

    def _enable_collectives_timing(self) -> None:
        """torch asks every backend of a group, and one that lacks this raises."""

    def supports_tensor_alloc(self, device_index: Any) -> bool:
        # torch passes the index alone, and the CPU has none.
        return bool(device_index == -1) and not self._customer.closed

    def allocate_tensor(self, size: int, *, dtype: torch.dtype, device: torch.device) -> torch.Tensor:
        if device.type != "cpu" or size == 0:
            return torch.empty(size, dtype=dtype, device=device)
        memory = torch.from_numpy(arena.allocate(self._customer.handle, size * dtype.itemsize))
        # Unlike a view, this has no base of another dtype for autograd to trip over.
        return torch.empty(0, dtype=dtype, device=device).set_(memory.untyped_storage(), 0, (size,), (1,))


@functools.cache
def python_may_subclass_backend() -> bool:
    """It may from torch 2.16 on."""
    try:
        type("Trial", (Backend,), {})(0, 1)
    except TypeError:
        return False
    return True


def add_allocator(group: dist.ProcessGroup, customer: Customer) -> Allocator | None:
    """For a group that has no backends of its own. The caller keeps the result alive."""
    if not python_may_subclass_backend():
        return None
    allocator = Allocator(group, customer)
    group._register_backend(torch.device("cpu"), _BackendType.CUSTOM, allocator)
    serve(group)
    return allocator


def serve(group: dist.ProcessGroup) -> None:
    """For a group whose custom backend is an Allocator."""
    _wrap_ddp()
    _groups.add(group)


@functools.cache
def _wrap_ddp() -> None:
    for owner, name, wrapper in (
        (DistributedDataParallel, "_ddp_init_helper", _make_reducer),
        (dist.Reducer, "_rebuild_buckets", _rebuild_buckets),
    ):
        # With a release that has renamed one, buckets are in ordinary memory.
        if (original := getattr(owner, name, None)) is not None:
            setattr(owner, name, _wrapped(original, wrapper))


def _wrapped(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @untraced
    def method(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    return method


def _make_reducer(original: Callable[..., Any], ddp: Any, *arguments: Any, **keywords: Any) -> Any:
    # A program that sets the variable has chosen for itself.
    if ddp.process_group not in _groups or ddp.device_type != "cpu" or os.environ.get(_SWITCH, "0") != "0":
        return original(ddp, *arguments, **keywords)
    with _asking(ddp.process_group):
        result = original(ddp, *arguments, **keywords)
    if ddp.static_graph or not ddp.find_unused_parameters:
        _rebuilding[ddp.reducer] = ddp.process_group
    return result


def _rebuild_buckets(original: Callable[..., Any], reducer: Any) -> Any:
    """DDP calls it before every forward pass, and it rebuilds once, after the first backward pass."""
    if (group := _rebuilding.get(reducer)) is None:
        return original(reducer)
    with _asking(group):
        rebuilt = original(reducer)
    if rebuilt:
        del _rebuilding[reducer]
    return rebuilt


@contextlib.contextmanager
def _asking(group: dist.ProcessGroup) -> Iterator[None]:
    """Beside another backend ours is not the default, even for a model on the CPU."""
    # A group is named after the type of its default backend, unless it is ours alone.
    default = _BackendType.__members__.get(group.name().upper(), _BackendType.CUSTOM)
    _count_asker(1)
    try:
        group._set_default_backend(_BackendType.CUSTOM)
        yield
    finally:
        group._set_default_backend(default)
        _count_asker(-1)


def _count_asker(change: int) -> None:
    """Only C's environment is touched, so os.environ stays as the program left it."""
    global _askers
    with _lock:
        _askers += change
        if _SWITCH in os.environ:
            return
        if _askers:
            os.putenv(_SWITCH, "0")
        else:
            os.unsetenv(_SWITCH)
