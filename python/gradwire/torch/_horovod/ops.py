"""Horovod's and BytePS's all-reduces and waits, with their signatures.

Named calls match across ranks by name, and unnamed ones by order. The blocking forms that return a new tensor are
differentiable. Leave a tensor alone until its handle has been synchronized. A call whose `compression` is a codec needs
a name, to which its residual belongs.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from gradwire._binding import abi
from gradwire._binding.abi import Kind
from gradwire.errors import ArgumentError
from gradwire.torch._common.codecs import Choice, as_codec, as_compressor, is_codec
from gradwire.torch._common.collectives import Handle, ReduceOp, check_reducible, choose_op, reduce
from gradwire.torch._common.session import current, global_process_set
from gradwire.torch._common.untraced import untraced
from gradwire.torch._horovod import names
from gradwire.torch._horovod.autograd import differentiable_compressed, gradient_name
from gradwire.torch._horovod.compressed import reducer_of_calls
from gradwire.torch._horovod.scattering import adasum
from gradwire.torch.compression import Codec, Compression, Compressor

T = TypeVar("T")

Average, Sum, Adasum = ReduceOp.Average, ReduceOp.Sum, ReduceOp.Adasum
Min, Max, Product = ReduceOp.Min, ReduceOp.Max, ReduceOp.Product


@untraced
def poll(handle: Handle[Any]) -> bool:
    """Whether synchronize would return, or raise, at once."""
    return _checked(handle).done()


@untraced
def synchronize(handle: Handle[T]) -> T:
    """Waits for a call, and returns its output."""
    return _checked(handle).wait()


@untraced
def barrier(process_set: object = global_process_set) -> None:
    """Waits for every rank. Calls that only some of them have begun stay in flight."""
    session = current(process_set)
    reduce(session, torch.zeros(1, dtype=torch.uint8, device="cpu"), "(barrier)", Max, in_place=True).wait()
    if (failure := session.customer.tracker.take_failure()) is not None:
        raise failure


@untraced
def join(device: int = -1) -> int:
    """For a rank that has run out of data: gives zeros to the others' allreduces until all have called it.

    Returns the last rank to do so, which has the newest model.
    """
    session = current()
    session.finish()
    arrivals = torch.zeros(session.size, 2, dtype=torch.int64, device="cpu")
    # Hosts' clocks may differ, so they decide only between ranks that have done equally much.
    arrivals[session.rank] = torch.tensor([session.calls - session.calls_at_join, time.time_ns()], device="cpu")
    both = [arrivals]
    request = session.start(Kind.STAND_IN, both, both, None, op=abi.OPS["max"])
    session.calls_at_join = session.calls
    request.wait()
    order: list[list[int]] = arrivals.tolist()
    return order.index(max(order))


def _reduce_each(
    tensors: Sequence[Tensor],
    name: str | None,
    op: ReduceOp,
    compression: Any,
    process_set: object,
    *,
    grouped: bool,
    priority: int,
    **options: Any,
) -> Handle[list[Tensor]]:
    session = current(process_set)
    reducer, choice = reducer_of_calls(session), Choice(compression)
    for tensor in tensors:
        check_reducible(tensor)
    if op is Adasum:
        reducer.check(compression, op)
    names.check(session, "allreduce", name)
    handles = []
    for position, tensor in enumerate(tensors):
        # Calls of one name match by order, but those of one shape would share a codec's residual.
        own_name = f"{name} [{position}]" if grouped and name is not None and is_codec(compression) else name
        if op is Adasum:
            handles.append(adasum(session, tensor, name, **options))
        else:
            handles.append(reducer.reduce(tensor, own_name, op, choice, priority=priority, **options))
    return names.hold(session, "allreduce", name, Handle.all(handles))


def _reduce_with_gradient(
    tensors: Sequence[Tensor], name: str | None, op: ReduceOp, compression: Any, process_set: object, **options: Any
) -> list[Tensor]:
    """As in Horovod, the gradient is the same reduction of the outputs' gradients."""

    def forward(values: Sequence[Tensor]) -> list[Tensor]:
        return _reduce_each(values, name, op, compression, process_set, in_place=False, **options).wait()

    def backward(gradients: Sequence[Tensor]) -> list[Tensor]:
        return _reduce_with_gradient(gradients, gradient_name(name), op, None, process_set, **options)

    for tensor in tensors:
        check_reducible(tensor)
    return differentiable_compressed(tensors, as_compressor(compression), forward, backward)


@untraced
def allreduce(
    tensor: Tensor,
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor | Codec | None = Compression.none,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: object = global_process_set,
    *,
    priority: int = 0,
) -> Tensor:
    """The ranks' mean, or what `op` makes of their tensors."""
    options = {"prescale": prescale_factor, "postscale": postscale_factor, "priority": priority, "grouped": False}
    return _reduce_with_gradient([tensor], name, choose_op(average, op), compression, process_set, **options)[0]


@untraced
def grouped_allreduce(
    tensors: Sequence[Tensor],
    average: bool | None = None,
    name: str | None = None,
    compression: Compressor | Codec | None = Compression.none,
    op: ReduceOp | None = None,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
    process_set: object = global_process_set,
    *,
    priority: int = 0,
) -> list[Tensor]:
    options = {"prescale": prescale_factor, "postscale": postscale_factor, "priority": priority, "grouped": True}
    return _reduce_with_gradient(tensors, name, choose_op(average, op), compression, process_set, **options)


def _reducer(*, in_place: bool, grouped: bool) -> Callable[..., Handle[Any]]:
    @untraced
    def start(
        tensor: Any = None,
        average: bool | None = None,
        name: str | None = None,
        op: ReduceOp | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: object = global_process_set,
        *,
        priority: int = 0,
        compression: Codec | None = None,
        tensors: Sequence[Tensor] = (),
    ) -> Handle[Any]:
        """Starts an allreduce, or one of each tensor. The forms whose names end in an underscore write over them."""
        handle = _reduce_each(
            (tensors if tensor is None else tensor) if grouped else [tensor],
            name,
            choose_op(average, op),
            as_codec(compression),
            process_set,
            grouped=grouped,
            in_place=in_place,
            prescale=prescale_factor,
            postscale=postscale_factor,
            priority=priority,
        )
        return handle if grouped else handle.then(lambda outputs: outputs[0])

    return start


allreduce_async: Callable[..., Handle[Tensor]] = _reducer(in_place=False, grouped=False)
allreduce_async_: Callable[..., Handle[Tensor]] = _reducer(in_place=True, grouped=False)
grouped_allreduce_async: Callable[..., Handle[list[Tensor]]] = _reducer(in_place=False, grouped=True)
grouped_allreduce_async_: Callable[..., Handle[list[Tensor]]] = _reducer(in_place=True, grouped=True)


@untraced
def allreduce_(tensor: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    """allreduce_async_, then synchronize."""
    return allreduce_async_(tensor, *arguments, **keywords).wait()


@untraced
def grouped_allreduce_(tensors: Sequence[Tensor], *arguments: Any, **keywords: Any) -> list[Tensor]:
    return grouped_allreduce_async_(tensors, *arguments, **keywords).wait()


@untraced
def sparse_allreduce_async(
    tensor: Tensor, name: str | None = None, op: ReduceOp = Average, process_set: object = global_process_set
) -> Handle[Tensor]:
    """Horovod's name for the allreduce_async of a sparse tensor. Call the handle, or synchronize it."""
    return allreduce_async(tensor, name=name, op=op, process_set=process_set)


@untraced
def push_pull(
    tensor: Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
    compression: Compressor | Codec | None = Compression.none,
) -> Tensor:
    """BytePS's name for allreduce. `version` is accepted and ignored."""
    return allreduce(tensor, average, name, compression, priority=priority)


@untraced
def push_pull_async(
    tensor: Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
    compression: Codec | None = None,
) -> Handle[Tensor]:
    return allreduce_async(tensor, average, name, priority=priority, compression=compression)


@untraced
def push_pull_async_inplace(
    tensor: Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
    compression: Codec | None = None,
) -> Handle[Tensor]:
    return allreduce_async_(tensor, average, name, priority=priority, compression=compression)


@untraced
def push_pull_inplace(
    tensor: Tensor,
    average: bool = True,
    name: str | None = None,
    version: int = 0,
    priority: int = 0,
    compression: Codec | None = None,
) -> Tensor:
    return allreduce_(tensor, average, name, priority=priority, compression=compression)


byteps_push_pull = push_pull_async_inplace


def declare(name: str) -> None:
    """Does nothing. BytePS needs names declared in one order, and gradwire matches them by value."""


def _checked(handle: Handle[T]) -> Handle[T]:
    if not isinstance(handle, Handle):
        raise ArgumentError(f"expected the handle that an async call returned, not {type(handle).__name__}")
    return handle
