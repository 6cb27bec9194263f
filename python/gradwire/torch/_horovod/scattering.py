"""The collectives that give each rank a part: all-to-all and reduce-scatter, and Adasum, built on the first."""

from __future__ import annotations

import itertools
import zlib

import torch
from torch import Tensor

from gradwire._binding import abi
from gradwire._binding.abi import Kind
from gradwire._binding.overlap import Use
from gradwire.errors import ArgumentError, MismatchError
from gradwire.torch._common.collectives import Handle, ReduceOp, plain, scaled
from gradwire.torch._common.session import Channel
from gradwire.torch._horovod import stages
from gradwire.torch._horovod.stages import Stages

_call_numbers = itertools.count()
# Below this squared norm, Horovod takes a tensor for zero.
_NEGLIGIBLE = 1.5e-154


def all_to_all(channel: Channel, tensor: Tensor, splits: object, name: str | None) -> Handle[tuple[Tensor, Tensor]]:
    """The rows that the ranks have for this one, and how many came from each."""
    source = _private_rows(channel, Kind.ALLTOALL, tensor, name)
    counts = _counts(splits, len(source), channel.size)

    def exchange() -> Stages[tuple[Tensor, Tensor]]:
        output, received, _ = yield from _exchange(channel, source, counts, source.shape[1:], "alltoall", name)
        device = splits.device if isinstance(splits, Tensor) else "cpu"
        return output, torch.tensor(received, dtype=torch.int32, device=device)

    return stages.run(exchange(), source)


def reduce_scatter(
    channel: Channel, tensor: Tensor, name: str | None, op: ReduceOp, prescale: float, postscale: float
) -> Handle[Tensor]:
    """This rank's rows of the reduction. The first ranks get one more if they do not divide evenly."""
    if op is ReduceOp.Adasum:
        raise ArgumentError("reducescatter has no Adasum; use allreduce")
    source = _private_rows(channel, Kind.REDUCE_SCATTER, tensor, name)
    if source.is_complex() and op not in (ReduceOp.Sum, ReduceOp.Average):
        raise ArgumentError(f"complex tensors can be summed or averaged, but have no {op.name}")
    if prescale != 1:
        source.copy_(scaled(source, prescale))
    parts = source.tensor_split(channel.size)
    output = torch.empty_like(parts[channel.rank])
    label = None if name is None else f"reducescatter.{name}"
    request = channel.start(Kind.REDUCE_SCATTER, parts, [output], label, op=abi.OPS[op.value])
    return Handle.of(request, lambda: output if postscale == 1 else output.copy_(scaled(output, postscale)))


def adasum(
    channel: Channel, tensor: Tensor, name: str | None, *, in_place: bool, prescale: float = 1, postscale: float = 1
) -> Handle[Tensor]:
    """Adds tensors that are orthogonal, and averages those that are parallel.

    The result is a weighted sum, whose weights depend only on the ranks' dot products. Each rank gets one segment of
    every tensor, and so finds its share of those products and then its segment of the result.
    """
    memory = plain(tensor)
    if not memory.is_floating_point():
        raise ArgumentError(f"Adasum takes floating-point tensors, not {memory.dtype}")
    channel.customer.tracker.overlaps.admit(Use(Kind.ALLREDUCE, name, (memory,), (), copies=True))
    source = (memory * prescale).contiguous().view(-1)
    counts = [len(part) for part in source.tensor_split(channel.size)]

    def combine() -> Stages[Tensor]:
        received, _, label = yield from _exchange(channel, source, counts, memory.shape, "adasum", name)
        segments = received.view(channel.size, counts[channel.rank]).double()
        products = [(segments @ segments.T).cpu()]
        yield channel.start(Kind.ALLREDUCE, products, products, f"{label} products", op=abi.OPS["sum"])
        own = (_weights(products[0]).to(segments.device) @ segments * postscale).to(source.dtype)
        yield channel.start(Kind.ALLGATHER, [own], source.split_with_sizes(counts), f"{label} result")
        return source.view(memory.shape)

    combined = stages.run(combine(), source)

    def overwrite() -> Tensor:
        memory.copy_(combined.wait())
        return tensor

    return Handle(combined.done, overwrite) if in_place else combined


def _weights(products: Tensor) -> Tensor:
    """Combines neighbors in pairs, then pairs of those, and so on. An odd one out waits for the next level."""

    def pair(first: Tensor, second: Tensor) -> Tensor:
        dot = first @ products @ second
        squares = first @ products @ first, second @ products @ second
        own, other = (1.0 if square < _NEGLIGIBLE else 1 - dot / (2 * square) for square in squares)
        combined: Tensor = own * first + other * second
        return combined

    level = list(torch.eye(len(products), dtype=products.dtype, device="cpu"))
    while len(level) > 1:
        level = [pair(*level[at : at + 2]) if at + 1 < len(level) else level[at] for at in range(0, len(level), 2)]
    weights: Tensor = level[0]
    return weights


def _exchange(
    channel: Channel, source: Tensor, counts: list[int], common_shape: torch.Size, call: str, name: str | None
) -> Stages[tuple[Tensor, list[int], str]]:
    """Sends each rank its count, and then its rows. Also returns a name that no other pending call has."""
    number, signature = next(_call_numbers), zlib.crc32(str((tuple(common_shape), source.dtype)).encode())
    headers = torch.tensor([[number, signature, count] for count in counts], device="cpu")
    answers, label = torch.empty_like(headers), call if name is None else f"{call}.{name}"
    yield channel.start(Kind.ALLTOALL, headers.unbind(), answers.unbind(), None if name is None else label)
    numbers, signatures, received = answers.T.tolist()
    if odd := [rank for rank, theirs in enumerate(signatures) if theirs != signature]:
        what = "rows" if call == "alltoall" else "a tensor"
        raise MismatchError(
            f"{label} has {what} of {source.dtype} and shape {tuple(common_shape)} here, but not on rank {odd[0]}; "
            "make them the same"
        )
    # Ranks reach this point in any order, so rank 0's number for the call is what matches them.
    label = f"{label} (call {numbers[0]})"
    output = source.new_empty(sum(received), *source.shape[1:])
    yield channel.start(Kind.ALLTOALL, source.split_with_sizes(counts), output.split_with_sizes(received), label)
    return output, received, label


def _private_rows(channel: Channel, kind: Kind, tensor: Tensor, name: str | None) -> Tensor:
    """A copy, since a later call may write the tensor before its rows have left."""
    source = plain(tensor)
    if source.ndim == 0:
        raise ArgumentError(f"{kind.name.lower()} splits the first dimension, and a scalar has none; reshape it")
    channel.customer.tracker.overlaps.admit(Use(kind, name, (source,), (), copies=True))
    return source.clone(memory_format=torch.contiguous_format)


def _counts(splits: object, rows: int, size: int) -> list[int]:
    given = torch.as_tensor(() if splits is None else splits)
    if given.numel() == 0:
        if rows % size:
            raise ArgumentError(f"alltoall cannot split {rows} rows evenly among {size} ranks; pass splits")
        return [rows // size] * size
    if given.is_floating_point() or given.is_complex() or given.shape != (size,):
        raise ArgumentError(f"splits must be {size} integers, one for each rank, not {splits!r}")
    counts: list[int] = given.tolist()
    if min(counts) < 0 or sum(counts) != rows:
        raise ArgumentError(f"splits must be counts that add up to the tensor's {rows} rows, not {counts}")
    return counts
