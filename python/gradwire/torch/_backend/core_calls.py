"""Turns the arguments of torch's collectives into the core's. Nothing here sends anything."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from gradwire._binding import abi
from gradwire._binding.abi import Kind, Layout, View
from gradwire._binding.memory import READ, UPDATE, WRITE, Loan
from gradwire.errors import ArgumentError

Call = tuple[Loan, abi.CollectiveArgs]
# One tensor for each rank, or one tensor that holds every rank's part, end to end.
Parts = torch.Tensor | Sequence[torch.Tensor]

PLAIN_OPS = {
    dist.ReduceOp.SUM: abi.OPS["sum"],
    dist.ReduceOp.AVG: abi.OPS["mean"],
    dist.ReduceOp.MIN: abi.OPS["min"],
    dist.ReduceOp.MAX: abi.OPS["max"],
    dist.ReduceOp.PRODUCT: abi.OPS["prod"],
    dist.ReduceOp.BAND: abi.OPS["band"],
    dist.ReduceOp.BOR: abi.OPS["bor"],
    dist.ReduceOp.BXOR: abi.OPS["bxor"],
}
_SUM = abi.OPS["sum"]
_LINEAR_OPS = (_SUM, abi.OPS["mean"])
_NATIVE_DTYPES = frozenset(getattr(torch, name) for name in abi.DTYPES)
_INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


class Reduction:
    """One of the core's operations, and for PREMUL_SUM the factor that this rank applies first."""

    __slots__ = ("code", "factor")

    def __init__(self, code: int, factor: float | torch.Tensor | None = None) -> None:
        self.code = code
        self.factor = factor

    def contribution(self, tensor: torch.Tensor) -> torch.Tensor:
        """A scaled tensor is a copy, so that a call that fails leaves the caller's as it was."""
        if self.factor is None:
            return tensor
        if not (tensor.is_floating_point() or tensor.is_complex()):
            raise ArgumentError(f"PREMUL_SUM takes floats, not {tensor.dtype}; scale the tensor, then use SUM")
        factor = self.factor.reshape(()) if isinstance(self.factor, torch.Tensor) else self.factor
        return (tensor.detach() * factor).to(tensor.dtype)


_PLAIN_REDUCTIONS = {op: Reduction(code) for op, code in PLAIN_OPS.items()}


def reduction(opts: Any) -> Reduction:
    """torch's own methods take a bare operation in place of their options."""
    op = dist.ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)
    kind = getattr(op, "op", op)
    if (plain := _PLAIN_REDUCTIONS.get(kind)) is not None:
        return plain
    if kind is op or kind != dist.ReduceOp.PREMUL_SUM:
        raise NotImplementedError(f"the gradwire backend does not support {kind}, or it was given without its factor")
    # Older releases reveal the factor to pickle alone.
    state: Any = op.__getstate__()
    return Reduction(_SUM, state[1])


def all_reduce(tensor: torch.Tensor, how: Reduction) -> Call:
    loan = Loan()
    if how.factor is None:
        source = target = [_view(loan, tensor, UPDATE, "all_reduce", how)]
    else:
        target = [_view(loan, tensor, WRITE, "all_reduce", how)]
        source = [_view(loan, how.contribution(tensor), READ, "all_reduce", how)]
    return loan, abi.collective_args(Kind.ALLREDUCE, source, target, how.code)


def send(tensor: torch.Tensor, peer: int, name: bytes) -> Call:
    loan = Loan()
    return loan, abi.collective_args(Kind.SEND, [_view(loan, tensor, READ, "send")], (), 0, peer, 0, name)


def receive(tensor: torch.Tensor, peer: int, name: bytes) -> Call:
    loan = Loan()
    return loan, abi.collective_args(Kind.RECV, (), [_view(loan, tensor, WRITE, "recv")], 0, peer, 0, name)


class Member:
    """Makes the calls that depend on a rank's place in its group. Those with parts match by element count."""

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size

    def peer(self, rank: object, what: str) -> int:
        return abi.c_integer(rank, what, range(self.size))

    def broadcast(self, tensor: torch.Tensor, root: int) -> Call:
        loan, is_root = Loan(), root == self.rank
        views = [_view(loan, tensor, READ if is_root else WRITE, "broadcast")]
        return loan, abi.collective_args(Kind.BROADCAST, views if is_root else (), views, root=root)

    def reduce(self, tensor: torch.Tensor, how: Reduction, root: int) -> Call:
        loan, is_root = Loan(), root == self.rank
        if is_root and how.factor is None:
            sources = targets = [_view(loan, tensor, UPDATE, "reduce", how)]
        else:
            targets = [_view(loan, tensor, WRITE, "reduce", how)] if is_root else []
            sources = [_view(loan, how.contribution(tensor), READ, "reduce", how)]
        return self._call(loan, Kind.REDUCE, sources, targets, how.code, root)

    def all_gather(self, outputs: Parts, tensor: torch.Tensor) -> Call:
        loan = Loan()
        sources = [_flat(_view(loan, tensor, READ, "all_gather"))]
        return self._call(loan, Kind.ALLGATHER, sources, self._parts(loan, outputs, WRITE, "all_gather", tensor))

    def gather(self, outputs: Parts, tensor: torch.Tensor, root: int) -> Call:
        loan = Loan()
        sources = [_flat(_view(loan, tensor, READ, "gather"))]
        targets = self._parts(loan, outputs, WRITE, "gather", tensor) if root == self.rank else []
        return self._call(loan, Kind.GATHER, sources, targets, root=root)

    def scatter(self, tensor: torch.Tensor, inputs: Parts, root: int) -> Call:
        loan = Loan()
        targets = [_flat(_view(loan, tensor, WRITE, "scatter"))]
        sources = self._parts(loan, inputs, READ, "scatter", tensor) if root == self.rank else []
        return self._call(loan, Kind.SCATTER, sources, targets, root=root)

    def reduce_scatter(self, tensor: torch.Tensor, inputs: Parts, how: Reduction) -> Call:
        loan = Loan()
        targets = [_flat(_view(loan, tensor, WRITE, "reduce_scatter", how))]
        scaled = how.contribution(inputs) if isinstance(inputs, torch.Tensor) else list(map(how.contribution, inputs))
        sources = self._parts(loan, scaled, READ, "reduce_scatter", tensor)
        return self._call(loan, Kind.REDUCE_SCATTER, sources, targets, how.code)

    def all_to_all(self, outputs: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]) -> Call:
        loan = Loan()
        sources = self._listed(loan, inputs, READ, "all_to_all")
        return self._call(loan, Kind.ALLTOALL, sources, self._listed(loan, outputs, WRITE, "all_to_all"))

    def all_to_all_single(
        self, output: torch.Tensor, input: torch.Tensor, output_rows: Sequence[int], input_rows: Sequence[int]
    ) -> Call:
        loan = Loan()
        sources = _split(_view(loan, input, READ, "all_to_all"), self._split_bytes(input, input_rows, "input"))
        targets = _split(_view(loan, output, WRITE, "all_to_all"), self._split_bytes(output, output_rows, "output"))
        return self._call(loan, Kind.ALLTOALL, sources, targets)

    def splits_evenly(self, tensor: torch.Tensor, rows: Sequence[int]) -> bool:
        return not rows and tensor.ndim > 0 and tensor.shape[0] % self.size == 0

    def _split_bytes(self, tensor: torch.Tensor, rows: Sequence[int], side: str) -> list[int]:
        length = tensor.shape[0] if tensor.ndim else 1
        shares = list(rows) or [length // self.size] * self.size
        if len(shares) != self.size or min(shares) < 0 or sum(shares) != length:
            raise ArgumentError(
                f"all_to_all cannot split the {length} rows of its {side} {f'as {shares}' if rows else 'evenly'}; "
                f"give {self.size} split sizes that add up to {length}"
            )
        row_bytes = math.prod(tensor.shape[1:]) * tensor.element_size()
        return [share * row_bytes for share in shares]

    def _parts(self, loan: Loan, parts: Parts, access: int, call: str, own: torch.Tensor) -> list[View]:
        if not isinstance(parts, torch.Tensor):
            return self._listed(loan, parts, access, call)
        if parts.dtype != own.dtype or parts.numel() != self.size * own.numel():
            raise ArgumentError(
                f"{call} needs an {_side(access)} of {self.size} x {own.numel()} elements of {own.dtype}, "
                f"but got {parts.numel()} of {parts.dtype}"
            )
        return _split(_view(loan, parts, access, call), [own.numel() * own.element_size()] * self.size)

    def _listed(self, loan: Loan, tensors: Sequence[torch.Tensor], access: int, call: str) -> list[View]:
        if len(tensors) != self.size:
            raise ArgumentError(f"{call} needs {self.size} {_side(access)} tensors, one a rank, but got {len(tensors)}")
        return [_flat(_view(loan, tensor, access, call)) for tensor in tensors]

    def _call(
        self, loan: Loan, kind: Kind, sources: list[View], targets: list[View], op: int = 0, root: int = 0
    ) -> Call:
        sources = self._apart_from(targets, sources, loan)
        return loan, abi.collective_args(kind, sources, targets, op, root)

    def _apart_from(self, targets: list[View], sources: list[View], loan: Loan) -> list[View]:
        """Gloo lets inputs and outputs overlap anyhow, and the core only in a rank's own part. This copies the rest."""
        spans = [(address, address + layout.nbytes) for address, layout in targets]
        if not spans or not sources:
            return sources
        lowest, highest = min(start for start, _ in spans), max(end for _, end in spans)
        own = (self.rank if len(sources) > 1 else 0, self.rank if len(targets) > 1 else 0)
        apart = list(sources)
        for i, (address, layout) in enumerate(sources):
            limit = address + layout.nbytes
            if address >= highest or limit <= lowest:
                continue
            others = (span for j, span in enumerate(spans) if (i, j) != own or span != (address, limit))
            if any(max(start, address) < min(end, limit) for start, end in others):
                copy = torch.empty(layout.nbytes, dtype=torch.uint8, device="cpu")
                abi.library().copy_memory(copy.data_ptr(), address, layout.nbytes)
                loan.keep(copy)
                apart[i] = copy.data_ptr(), layout
        return apart


def _side(access: int) -> str:
    return "input" if access == READ else "output"


def _view(loan: Loan, tensor: torch.Tensor, access: int, call: str, how: Reduction | None = None) -> View:
    if tensor.dtype not in _NATIVE_DTYPES and tensor.layout == torch.strided and not tensor.is_quantized:
        tensor = _as_native(tensor, access, call, how)
    try:
        return loan.view_tensor(tensor, access)
    except ArgumentError as refusal:
        raise ArgumentError(f"a tensor given to gradwire's {call} {refusal}") from None


def _as_native(tensor: torch.Tensor, access: int, call: str, how: Reduction | None) -> torch.Tensor:
    """A collective that only moves data can carry any dtype, as another of the same size."""
    if not tensor.is_complex():
        return tensor if how is not None else tensor.detach().view(_INTEGERS_BY_SIZE[tensor.element_size()])
    if how is not None and how.code not in _LINEAR_OPS:
        raise ArgumentError(f"{call} of {tensor.dtype} takes SUM, AVG or PREMUL_SUM only")
    return torch.view_as_real(tensor.detach().resolve_conj() if access == READ else tensor.detach())


@functools.lru_cache(maxsize=4096)
def _flat_layout(dtype: str, itemsize: int, nbytes: int) -> Layout:
    return Layout.of(dtype, itemsize, (nbytes // itemsize,))


def _flat(view: View) -> View:
    address, layout = view
    return address, _flat_layout(layout.dtype, layout.itemsize, layout.nbytes)


def _split(view: View, sizes_in_bytes: list[int]) -> list[View]:
    address, layout = view
    starts = itertools.accumulate(sizes_in_bytes, initial=address)
    return [(next(starts), _flat_layout(layout.dtype, layout.itemsize, size)) for size in sizes_in_bytes]
