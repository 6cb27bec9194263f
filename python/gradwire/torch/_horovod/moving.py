"""Horovod's calls that move rows between ranks: allgather, broadcast, alltoall and reducescatter.

Their gradients are Horovod's, which are those of the ranks' mean loss.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from gradwire.errors import ArgumentError
from gradwire.torch._common.codecs import as_compressor, is_codec
from gradwire.torch._common.collectives import Handle, ReduceOp, choose_op, gather, plain, root_in, spread
from gradwire.torch._common.session import Session, current, global_process_set
from gradwire.torch._common.untraced import untraced
from gradwire.torch._horovod import names
from gradwire.torch._horovod.autograd import differentiable, differentiable_compressed, gradient_name
from gradwire.torch._horovod.ops import allreduce, grouped_allreduce
from gradwire.torch._horovod.scattering import all_to_all, reduce_scatter
from gradwire.torch.compression import Compression, Compressor


def _begin(call: str, name: str | None, process_set: object, start: Callable[..., Handle[Any]]) -> Handle[Any]:
    session = current(process_set)
    names.check(session, call, name)
    return names.hold(session, call, name, start(session))


def _gather_each(tensors: Sequence[Tensor], name: str | None, process_set: object) -> Handle[list[Any]]:
    for tensor in tensors:
        plain(tensor)
    return _begin("allgather", name, process_set, lambda on: Handle.all([gather(on, each, name) for each in tensors]))


@untraced
def allgather(tensor: Tensor, name: str | None = None, process_set: object = global_process_set) -> Tensor:
    """The ranks' tensors joined along the first dimension, in which they may differ."""
    return grouped_allgather([tensor], name, process_set)[0]


@untraced
def allgather_async(
    tensor: Tensor, name: str | None = None, process_set: object = global_process_set
) -> Handle[Tensor]:
    return grouped_allgather_async([tensor], name, process_set).then(lambda outputs: outputs[0])


@untraced
def grouped_allgather(
    tensors: Sequence[Tensor], name: str | None = None, process_set: object = global_process_set
) -> list[Tensor]:
    rank = current(process_set).rank
    layouts: list[tuple[list[int], torch.Size]] = []

    def forward(values: Sequence[Tensor]) -> list[Tensor]:
        gathered = _gather_each(values, name, process_set).wait()
        layouts.extend((counts, value.shape) for value, (_, counts) in zip(values, gathered, strict=True))
        return [output for output, _ in gathered]

    def backward(gradients: Sequence[Tensor]) -> list[Tensor]:
        means = grouped_allreduce(gradients, name=gradient_name(name), process_set=process_set)
        pairs = zip(means, layouts, strict=True)
        return [mean.split_with_sizes(counts)[rank].reshape(shape) for mean, (counts, shape) in pairs]

    return differentiable(tensors, forward, backward)


@untraced
def grouped_allgather_async(
    tensors: Sequence[Tensor], name: str | None = None, process_set: object = global_process_set
) -> Handle[list[Tensor]]:
    return _gather_each(tensors, name, process_set).then(lambda gathered: [output for output, _ in gathered])


@untraced
def broadcast(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: object = global_process_set
) -> Tensor:
    """A copy of the root's tensor. `root_rank` is a rank of the job, even in a process set."""
    is_root = current().rank == root_rank

    def forward(values: Sequence[Tensor]) -> list[Tensor]:
        return [broadcast_async(values[0], root_rank, name, process_set).wait()]

    def backward(gradients: Sequence[Tensor]) -> list[Tensor]:
        mean = allreduce(gradients[0], name=gradient_name(name), process_set=process_set)
        return [mean if is_root else torch.zeros_like(mean)]

    return differentiable([tensor], forward, backward)[0]


@untraced
def broadcast_async(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: object = global_process_set
) -> Handle[Tensor]:
    root = root_in(process_set, root_rank)
    return _begin("broadcast", name, process_set, lambda on: spread(on, tensor, root, name, in_place=False))


@untraced
def broadcast_async_(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: object = global_process_set
) -> Handle[Tensor]:
    root = root_in(process_set, root_rank)
    return _begin("broadcast", name, process_set, lambda on: spread(on, tensor, root, name, in_place=True))


@untraced
def broadcast_(
    tensor: Tensor, root_rank: int, name: str | None = None, process_set: object = global_process_set
) -> Tensor:
    return broadcast_async_(tensor, root_rank, name, process_set).wait()


@untraced
def alltoall(
    tensor: Tensor, splits: object = None, name: str | None = None, process_set: object = global_process_set
) -> Any:
    """Sends splits[r] rows to rank r, by default equally many. With `splits`, it also returns the counts that came."""
    received: list[Tensor] = []

    def forward(values: Sequence[Tensor]) -> list[Tensor]:
        output, counts = alltoall_async(values[0], splits, name, process_set).wait()
        received.append(counts)
        return [output]

    def backward(gradients: Sequence[Tensor]) -> list[Tensor]:
        return [alltoall(gradients[0], received[0], gradient_name(name), process_set)[0]]

    (output,) = differentiable([tensor], forward, backward)
    return output if splits is None else (output, received[0].clone())


@untraced
def alltoall_async(
    tensor: Tensor, splits: object = None, name: str | None = None, process_set: object = global_process_set
) -> Handle[tuple[Tensor, Tensor]]:
    """Its result always has the counts."""
    return _begin("alltoall", name, process_set, lambda on: all_to_all(on, tensor, splits, name))


@untraced
def reducescatter(
    tensor: Tensor,
    name: str | None = None,
    compression: Compressor | None = Compression.none,
    op: ReduceOp = ReduceOp.Average,
    process_set: object = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Tensor:
    """This rank's rows of the allreduce. The first ranks get one more if they do not divide evenly."""
    return grouped_reducescatter([tensor], name, compression, op, process_set, prescale_factor, postscale_factor)[0]


@untraced
def reducescatter_async(
    tensor: Tensor,
    name: str | None = None,
    op: ReduceOp = ReduceOp.Average,
    process_set: object = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Handle[Tensor]:
    handle = grouped_reducescatter_async([tensor], name, op, process_set, prescale_factor, postscale_factor)
    return handle.then(lambda outputs: outputs[0])


@untraced
def grouped_reducescatter(
    tensors: Sequence[Tensor],
    name: str | None = None,
    compression: Compressor | None = Compression.none,
    op: ReduceOp = ReduceOp.Average,
    process_set: object = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> list[Tensor]:
    if is_codec(compression):
        raise ArgumentError("a codec compresses only an allreduce; pass Compression.fp16 or bf16 to reducescatter")
    factor = prescale_factor * postscale_factor * (current(process_set).size if op is ReduceOp.Sum else 1)

    def forward(values: Sequence[Tensor]) -> list[Tensor]:
        return grouped_reducescatter_async(values, name, op, process_set, prescale_factor, postscale_factor).wait()

    def backward(gradients: Sequence[Tensor]) -> list[Tensor]:
        return grouped_allgather([gradient * factor for gradient in gradients], gradient_name(name), process_set)

    for tensor in tensors:
        plain(tensor)
    return differentiable_compressed(tensors, as_compressor(compression), forward, backward)


@untraced
def grouped_reducescatter_async(
    tensors: Sequence[Tensor],
    name: str | None = None,
    op: ReduceOp = ReduceOp.Average,
    process_set: object = global_process_set,
    prescale_factor: float = 1.0,
    postscale_factor: float = 1.0,
) -> Handle[list[Tensor]]:
    if any(plain(tensor).ndim == 0 for tensor in tensors):
        raise ArgumentError("reducescatter splits the first dimension, and a scalar has none; use allreduce")
    how = choose_op(None, op), prescale_factor, postscale_factor

    def start(session: Session) -> Handle[list[Tensor]]:
        return Handle.all([reduce_scatter(session, tensor, name, *how) for tensor in tensors])

    return _begin("reducescatter", name, process_set, start)
