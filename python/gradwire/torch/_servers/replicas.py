"""Compares the workers' copies of tensors by checksum, and makes them equal."""

from __future__ import annotations

import zlib
from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from gradwire.errors import MismatchError
from gradwire.store import Store

# A prime number of 8-byte words, so that values which swap places seldom stay in their column.
_COLUMNS = 251
_ROW_BYTES = 8 * _COLUMNS


def checksum(tensor: Tensor) -> int:
    """A 32-bit hash of the tensor's bytes, from one pass that copies nothing.

    torch's version counter would cost less, but it misses every write through `.data` or NumPy.
    """
    in_memory_order = sorted(range(tensor.dim()), key=tensor.stride, reverse=True)
    data = as_bytes(tensor.detach().permute(in_memory_order))
    rows = len(data) // _ROW_BYTES
    if rows < 3:
        return _crc(data)
    if data.storage_offset() % 8:
        data = data.clone()
    # An even number of flipped sign bits would cancel in a column's sum, so the number of rows is odd.
    summed = (rows if rows % 2 else rows - 1) * _ROW_BYTES
    words = data[:summed].view(torch.int64).view(-1, _COLUMNS)
    # On a CPU, NumPy sums columns twice as fast as torch.
    sums = torch.from_numpy(np.from_dlpack(words).sum(0)) if words.is_cpu else words.sum(0)
    return _crc(torch.cat([sums.view(torch.uint8), data[summed:]]))


def as_bytes(tensor: Tensor) -> Tensor:
    """The elements in row-major order. It is a view if the tensor is contiguous."""
    flat = tensor.detach().contiguous().view(-1)
    # A tensor of one element or none counts as contiguous whatever its stride, which the view would refuse.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def is_member(store: Store) -> bool:
    """False in a replacement that has yet to join, where an all-reduce would make it join too early."""
    membership = store.membership()
    return bool(membership["joined"] or not membership["replacement"])


def differing(store: Store, tensors: Mapping[str, Tensor], priority: int = 0) -> tuple[list[str], int]:
    """The names of the tensors that differ among the workers, and the lowest rank of those with the highest priority.

    Every member calls it, with the same names in the same order.
    """
    facts = [fact for tensor in tensors.values() for fact in (tensor.nbytes, checksum(tensor))]
    claim = (priority + 1) * store.num_workers - 1 - store.rank
    extremes = torch.tensor([*facts, *(-fact for fact in facts), claim], device="cpu")
    store.allreduce(extremes, "max")
    highest, negated_lowest = extremes[:-1].view(2, len(tensors), 2)
    names = []
    for name, (size_differs, value_differs) in zip(tensors, (highest != -negated_lowest).tolist(), strict=True):
        if size_differs:
            raise MismatchError(
                f"the size of {name!r} differs among the workers; if it is a buffer that is each worker's own, "
                "register it with persistent=False"
            )
        if value_differs:
            names.append(name)
    return names, store.num_workers - 1 - int(extremes[-1]) % store.num_workers


def equalize(store: Store, tensors: Mapping[str, Tensor], priority: int = 0) -> None:
    """Gives every worker the tensors of the one that `differing` picks. Those that are equal already do not travel."""
    while tensors:
        names, source = differing(store, tensors, priority)
        if not names or _broadcast(store, [tensors[name] for name in names], source):
            return


def write_by_lowest(store: Store, values: Mapping[str, Tensor]) -> None:
    """Every member calls it, and the lowest rank sets the keys. If that one dies meanwhile, the next takes over."""
    while values and is_member(store):
        writer = _lowest_present(store)
        if writer == store.rank:
            for key, value in values.items():
                store.set_optimizer_state(key, {"class": "", "steps": 0, "planes": {}}, value)
        if _lowest_present(store) == writer:
            return


def _lowest_present(store: Store) -> int:
    return -int(store.allreduce(torch.tensor([-store.rank], device="cpu"), "max"))


def _broadcast(store: Store, tensors: list[Tensor], source: int) -> bool:
    """Returns False, and changes nothing, if the source left an elastic store before it had sent everything."""
    sizes = [tensor.nbytes for tensor in tensors]
    message = torch.zeros(8 + sum(sizes), dtype=torch.uint8, device="cpu")
    seal, body = message[:8].view(torch.int64), message[8:]
    if store.rank == source:
        torch.cat([as_bytes(tensor).cpu() for tensor in tensors], out=body)
        seal.fill_(1 + checksum(body))
    # An all-reduce is the only collective of an elastic store.
    store.allreduce(message, "max")
    if int(seal) != 1 + checksum(body):
        return False
    if store.rank != source:
        for tensor, part in zip(tensors, body.split(sizes), strict=True):  # type: ignore[no-untyped-call]
            tensor.data.copy_(part.clone().view(tensor.dtype).view(tensor.shape))
    return True


def _crc(data: Tensor) -> int:
    # Tensor.numpy would forbid resizing the tensor for good.
    return zlib.crc32(np.from_dlpack(data.cpu()).data)
