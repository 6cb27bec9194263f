"""The torch.distributed process group: each method is one collective of the core."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from gradwire import _abi
from gradwire._abi import Kind
from gradwire._customer import Customer
from gradwire._memory import READ, UPDATE, WRITE, Layout, Loan, View
from gradwire.errors import ArgumentError
from gradwire.torch import _job
from gradwire.torch._work import Tensors, Work

BACKEND = "gradwire"

_OPS = {
    dist.ReduceOp.SUM: _abi.OPS["sum"],
    dist.ReduceOp.AVG: _abi.OPS["mean"],
    dist.ReduceOp.MIN: _abi.OPS["min"],
    dist.ReduceOp.MAX: _abi.OPS["max"],
    dist.ReduceOp.PRODUCT: _abi.OPS["prod"],
    dist.ReduceOp.BAND: _abi.OPS["band"],
    dist.ReduceOp.BOR: _abi.OPS["bor"],
    dist.ReduceOp.BXOR: _abi.OPS["bxor"],
}
_NATIVE_DTYPES = frozenset(getattr(torch, name) for name in _abi.DTYPES)
_INTEGERS_BY_SIZE = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def create_group(description: Any, backend_options: object) -> ProcessGroupGradwire:
    default = dist.group.WORLD
    is_subgroup = bool(description.global_ranks_in_group)
    parent = default._customer if is_subgroup and isinstance(default, ProcessGroupGradwire) else None
    customer = _job.join(description, parent)
    return ProcessGroupGradwire(description.group_rank, description.group_size, description.group_id, customer)


def _unsupported(call: str) -> Callable[..., NoReturn]:
    """Left undefined, a method would fail with torch's misleading "No backend type associated"."""

    def refuse(*arguments: object, **keywords: object) -> NoReturn:
        raise NotImplementedError(
            f"the gradwire backend does not support {call}; it has all_reduce, broadcast, all_gather and barrier. "
            'Make this call on a group from new_group(backend="gloo")'
        )

    return refuse


class ProcessGroupGradwire(dist.ProcessGroup):
    """What init_process_group("gradwire") and new_group(backend="gradwire") make."""

    def __init__(self, rank: int, size: int, name: str, customer: Customer) -> None:
        super().__init__(rank, size)
        self._customer = customer
        self._rank = rank
        self._size = size
        self._name = name
        self._description = ""

    def allreduce(self, tensors: Any, opts: Any = None) -> Work:  # type: ignore[override]
        tensor, loan = _single(tensors), Loan()
        packed = loan.pack([_view(loan, tensor, UPDATE, "all_reduce")])
        return self._run(loan, _abi.collective_args(Kind.ALLREDUCE, packed, packed, _reduction(opts)), [tensor], opts)

    def broadcast(self, tensors: Any, opts: Any = 0) -> Work:  # type: ignore[override]
        tensor, loan = _single(tensors), Loan()
        root = _abi.c_integer(getattr(opts, "rootRank", opts), "the source of a broadcast", range(self._size))
        is_root = root == self._rank
        packed = loan.pack([_view(loan, _as_bits(tensor), READ if is_root else WRITE, "broadcast")])
        arguments = _abi.collective_args(Kind.BROADCAST, packed if is_root else b"", packed, root=root)
        return self._run(loan, arguments, [tensor], opts)

    def allgather(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Work:
        outputs = list(output_tensors if isinstance(input_tensors, torch.Tensor) else _single(output_tensors))
        if len(outputs) != self._size:
            raise ArgumentError(f"all_gather needs {self._size} output tensors, one a rank, but got {len(outputs)}")
        loan = Loan()
        source = _view(loan, _as_bits(_single(input_tensors)), READ, "all_gather")
        targets = [_view(loan, _as_bits(output), WRITE, "all_gather") for output in outputs]
        return self._gather(loan, source, targets, outputs, opts)

    def all_gather_single(self, output: torch.Tensor, input: torch.Tensor, opts: Any = None) -> Work:
        if output.dtype != input.dtype or output.numel() != self._size * input.numel():
            raise ArgumentError(
                f"all_gather needs an output of {self._size} x {input.numel()} elements of {input.dtype}, "
                f"but got {output.numel()} of {output.dtype}"
            )
        loan = Loan()
        address, shaped = _view(loan, _as_bits(input), READ, "all_gather")
        start, _ = _view(loan, _as_bits(output), WRITE, "all_gather")
        # This form matches by element count alone.
        flat = Layout(shaped.dtype, shaped.itemsize, (shaped.nbytes // shaped.itemsize,))
        targets = [(start + rank * flat.nbytes, flat) for rank in range(self._size)]
        return self._gather(loan, (address, flat), targets, [output], opts)

    _allgather_base = all_gather_single  # The name in older releases of torch.

    def barrier(self, opts: Any = None) -> Work:
        if _is_async(opts):
            return Work(self._customer.ledger.start(None, _abi.library().gw_barrier, self._customer.handle), [])
        self._customer.barrier()
        return Work(None, [])

    def _gather(self, loan: Loan, source: View, targets: list[View], outputs: Tensors, opts: Any) -> Work:
        arguments = _abi.collective_args(Kind.ALLGATHER, loan.pack([source]), loan.pack(targets))
        return self._run(loan, arguments, outputs, opts)

    def _run(self, loan: Loan, arguments: _abi.CollectiveArgs, outputs: Tensors, opts: Any) -> Work:
        start, customer = _abi.library().gw_collective, self._customer
        if _is_async(opts):
            return Work(customer.ledger.start(loan, start, customer.handle, arguments), outputs)
        customer.ledger.run(loan, start, customer.handle, arguments)
        return Work(None, outputs)

    def shutdown(self) -> None:
        # An exception would leave destroy_process_group half done.
        if _abi.in_use():
            self._customer.close_or_warn()

    def abort(self) -> None:
        self._customer.abort("its process group was aborted")
        self.shutdown()

    # torch keeps the rest on a group's backends, and a group written in Python has none.

    def getBackendName(self) -> str:
        return BACKEND

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    reduce = _unsupported("reduce")
    gather = gather_single = gather_into_tensor = _unsupported("gather")
    scatter = _unsupported("scatter")
    reduce_scatter = reduce_scatter_single = _reduce_scatter_base = _unsupported("reduce_scatter")
    alltoall = alltoall_base = all_to_all_single = _unsupported("all_to_all")
    send = _unsupported("send")
    recv = recv_anysource = _unsupported("recv")
    monitored_barrier = _unsupported("monitored_barrier")
    allreduce_coalesced = allgather_coalesced = _start_coalescing = _unsupported("coalesced calls")
    all_gather_single_coalesced = allgather_into_tensor_coalesced = _unsupported("coalesced calls")
    reduce_scatter_single_coalesced = reduce_scatter_tensor_coalesced = _unsupported("coalesced calls")


def _is_async(opts: Any) -> bool:
    return getattr(opts, "asyncOp", True)


def _reduction(opts: Any) -> int:
    """torch's own methods take a bare operation in place of their options."""
    op = dist.ReduceOp.SUM if opts is None else getattr(opts, "reduceOp", opts)
    op = getattr(op, "op", op)
    code = _OPS.get(op)
    if code is None:
        raise NotImplementedError(f"the gradwire backend does not support {op}; scale the tensor, then use SUM")
    return code


def _single(items: torch.Tensor | Sequence[Any]) -> Any:
    if isinstance(items, torch.Tensor):
        return items
    if len(items) != 1:
        raise ArgumentError(f"the gradwire backend supports one tensor a call, not {len(items)}; make a call for each")
    return items[0]


def _view(loan: Loan, tensor: torch.Tensor, access: int, call: str) -> View:
    try:
        return loan.view_tensor(tensor, access)
    except ArgumentError as refusal:
        raise ArgumentError(f"a tensor given to gradwire's {call} {refusal}") from None


def _as_bits(tensor: torch.Tensor) -> torch.Tensor:
    """A collective that only moves data can carry any dtype, as another of the same size."""
    if tensor.dtype in _NATIVE_DTYPES or tensor.is_quantized or tensor.layout != torch.strided:
        return tensor
    if tensor.is_complex():
        return torch.view_as_real(tensor.detach())
    return tensor.detach().view(_INTEGERS_BY_SIZE[tensor.element_size()])
