"""Horovod's and BytePS's calls on tensors, with their signatures.

Named calls match across ranks by name, and unnamed ones by order. The blocking forms that return a new tensor are
differentiable. Leave a tensor alone until its handle has been synchronized. A call whose `compression` is a codec needs
a name, to which its residual belongs.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from gradwire.errors import ArgumentError
from gradwire.torch._common.codecs import Choice, as_codec, as_compressor, is_codec
from gradwire.torch._common.collectives import Handle, ReduceOp, check_reducible, choose_op, gather, spread
from gradwire.torch._common.session import current, global_process_set
from gradwire.torch._common.untraced import untraced
from gradwire.torch._horovod.compressed import reducer_of_calls
from gradwire.torch.compression import Codec, Compression, Compressor

T = TypeVar("T")
_Step = Callable[[Tensor], Tensor]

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
    current(process_set).customer.barrier()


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
    reducer, chosen = reducer_of_calls(current(process_set)), choose_op(average, op)

    def forward(value: Tensor) -> Tensor:
        scales: dict[str, Any] = {"prescale": prescale_factor, "postscale": postscale_factor}
        return reducer.reduce(
            value, name, chosen, Choice(compression), in_place=False, priority=priority, **scales
        ).wait()

    def backward(gradient: Tensor) -> Tensor:
        if chosen not in (Average, Sum):
            raise NotImplementedError(f"gradwire does not support the gradient of an allreduce with op={chosen.name}")
        scale = prescale_factor * postscale_factor
        return allreduce(gradient, name=_gradient_name(name), op=chosen, postscale_factor=scale, priority=priority)

    check_reducible(tensor)
    compressor = as_compressor(compression)
    compressed, context = compressor.compress(tensor)
    return compressor.decompress(_differentiable(compressed, forward, backward), context)


def _reducer(*, in_place: bool) -> Callable[..., Handle[Tensor]]:
    @untraced
    def start(
        tensor: Tensor,
        average: bool | None = None,
        name: str | None = None,
        op: ReduceOp | None = None,
        prescale_factor: float = 1.0,
        postscale_factor: float = 1.0,
        process_set: object = global_process_set,
        *,
        priority: int = 0,
        compression: Codec | None = None,
    ) -> Handle[Tensor]:
        """Starts an allreduce. The form whose name ends in an underscore writes over `tensor`."""
        return reducer_of_calls(current(process_set)).reduce(
            tensor,
            name,
            choose_op(average, op),
            Choice(as_codec(compression)),
            in_place=in_place,
            prescale=prescale_factor,
            postscale=postscale_factor,
            priority=priority,
        )

    return start


allreduce_async = _reducer(in_place=False)
allreduce_async_ = _reducer(in_place=True)


@untraced
def allreduce_(tensor: Tensor, *arguments: Any, **keywords: Any) -> Tensor:
    """allreduce_async_, then synchronize."""
    return allreduce_async_(tensor, *arguments, **keywords).wait()


@untraced
def sparse_allreduce_async(
    tensor: Tensor, name: str | None = None, op: ReduceOp = Average, process_set: object = global_process_set
) -> Handle[Tensor]:
    """Horovod's name for the allreduce_async of a sparse tensor. Call the handle, or synchronize it."""
    return allreduce_async(tensor, name=name, op=op, process_set=process_set)


def _call_on_each(
    call: Callable[..., T], tensors: Sequence[Tensor], arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> list[T]:
    """With a codec, each tensor gets a name of its own, or those of one shape would share a residual."""
    if not any(map(is_codec, [*arguments, keywords.get("compression")])):
        return [call(tensor, *arguments, **keywords) for tensor in tensors]
    given = dict(inspect.signature(call).bind_partial(None, *arguments, **keywords).arguments)
    name = given.get("name")
    return [
        call(**{**given, "tensor": tensor, "name": None if name is None else f"{name} [{position}]"})
        for position, tensor in enumerate(tensors)
    ]


def _grouped(start: Callable[..., Handle[Tensor]]) -> Callable[..., Handle[list[Tensor]]]:
    @untraced
    def start_all(tensors: Sequence[Tensor], *arguments: Any, **keywords: Any) -> Handle[list[Tensor]]:
        """Starts an allreduce of each tensor. Calls that share a name match by order."""
        for tensor in tensors:
            check_reducible(tensor)
        handles = _call_on_each(start, tensors, arguments, keywords)
        return Handle(lambda: all(map(poll, handles)), lambda: list(map(synchronize, handles)))

    return start_all


grouped_allreduce_async = _grouped(allreduce_async)
grouped_allreduce_async_ = _grouped(allreduce_async_)


@untraced
def grouped_allreduce(tensors: Sequence[Tensor], *arguments: Any, **keywords: Any) -> list[Tensor]:
    return _call_on_each(allreduce, tensors, arguments, keywords)


@untraced
def grouped_allreduce_(tensors: Sequence[Tensor], *arguments: Any, **keywords: Any) -> list[Tensor]:
    return grouped_allreduce_async_(tensors, *arguments, **keywords).wait()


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


@untraced
def allgather(tensor: Tensor, name: str | None = None, process_set: object = global_process_set) -> Tensor:
    """The ranks' tensors joined along the first dimension, in which they may differ."""
    session = current(process_set)
    counts: list[int] = []

    def forward(value: Tensor) -> Tensor:
        output, counts[:] = gather(session, value, name).wait()
        return output

    def backward(gradient: Tensor) -> Tensor:
        mean = allreduce(gradient, name=_gradient_name(name))
        return mean.split_with_sizes(counts)[session.rank].reshape(tensor.shape)

    return _differentiable(tensor, forward, backward)


@untraced
def allgather_async(
    tensor: Tensor, name: str | None = None, process_set: object = global_process_set
) -> Handle[Tensor]:
    handle = gather(current(process_set), tensor, name)
    return Handle(handle.done, lambda: handle.wait()[0])


@untraced
def broadcast(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: object = global_process_set
) -> Tensor:
    """A copy of the root's tensor."""
    is_root = current(process_set).rank == root_rank

    def backward(gradient: Tensor) -> Tensor:
        mean = allreduce(gradient, name=_gradient_name(name))
        return mean if is_root else torch.zeros_like(mean)

    return _differentiable(tensor, lambda value: broadcast_async(value, root_rank, name).wait(), backward)


@untraced
def broadcast_async(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: object = global_process_set
) -> Handle[Tensor]:
    return spread(current(process_set), tensor, root_rank, name, in_place=False)


@untraced
def broadcast_async_(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: object = global_process_set
) -> Handle[Tensor]:
    return spread(current(process_set), tensor, root_rank, name, in_place=True)


@untraced
def broadcast_(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: object = global_process_set
) -> Tensor:
    return broadcast_async_(tensor, root_rank, name, process_set).wait()


@untraced
class _Collective(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, tensor: Tensor, forward: _Step, backward: _Step) -> Tensor:
        context.reverse = backward
        return forward(tensor)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return context.reverse(gradient), None, None


def _differentiable(tensor: Tensor, forward: _Step, backward: _Step) -> Tensor:
    output: Tensor = _Collective.apply(tensor, forward, backward)
    return output


def _gradient_name(name: str | None) -> str | None:
    return None if name is None else f"{name} (backward)"


def _checked(handle: Handle[T]) -> Handle[T]:
    if not isinstance(handle, Handle):
        raise ArgumentError(f"expected the handle that an async call returned, not {type(handle).__name__}")
    return handle
