"""The torch.distributed process group: each method is one collective of the core, or one for each coalesced tensor."""

from __future__ import annotations

import math
import sys
import traceback
from collections.abc import Sequence
from ctypes import c_int32, c_uint64
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from _gradwire_torch_backend import BACKEND as BACKEND
from gradwire import _abi
from gradwire._requests import Request
from gradwire.errors import ArgumentError, ConfigError
from gradwire.torch import _calls, _job, _monitor
from gradwire.torch._calls import Call, reduction
from gradwire.torch._collectives import ReduceOp, reduce_sparse
from gradwire.torch._companion import Group
from gradwire.torch._session import Channel
from gradwire.torch._sparse_work import SparseWork
from gradwire.torch._work import Pending, Tensors, Work

_NO_TIME = timedelta(0)
_SPARSE_OPS = {_abi.OPS[op.value]: op for op in (ReduceOp.Sum, ReduceOp.Average)}


def create_group(description: Any, backend_options: object) -> ProcessGroupGradwire:
    _refuse_mixed_backends()
    default = dist.group.WORLD
    is_subgroup = bool(description.global_ranks_in_group)
    parent = default._customer if is_subgroup and isinstance(default, ProcessGroupGradwire) else None
    return ProcessGroupGradwire(description, _job.join(description, parent))


def _refuse_mixed_backends() -> None:
    """torch would give this group every device's tensors in silence. Only its own frame knows what was asked for."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        config = frame.f_locals.get("backend_config") if frame.f_globals is vars(distributed_c10d) else None
        if isinstance(config, distributed_c10d.BackendConfig):
            if others := sorted(set(config.get_device_backend_map().values()) - {BACKEND}):
                raise ConfigError(
                    f'gradwire cannot share a process group with another backend, as "{config}" asks; use "gradwire" '
                    f'alone, which takes CPU and CUDA tensors, or "{others[0]}" with new_group(backend="gradwire")'
                )
            return


class ProcessGroupGradwire(dist.ProcessGroup):
    """What init_process_group("gradwire") and new_group(backend="gradwire") make.

    Where a method has two names, the second is the one in older releases of torch.
    """

    def __init__(self, description: Any, customer: Group) -> None:
        super().__init__(description.group_rank, description.group_size)
        self._customer = customer
        self._member = _calls.Member(description.group_rank, description.group_size)
        self._store: dist.Store = description.store
        self._name: str = description.group_id
        self._description = ""
        self._timeout: timedelta = description.timeout
        self._coalescing: list[Request] | None = None
        self._sparse_works: list[SparseWork] = []

    def allreduce(self, tensors: Any, opts: Any = None) -> Work:  # type: ignore[override]
        tensor = _single(tensors)
        if tensor.is_sparse:
            return self._allreduce_sparse(tensor, opts)
        return self._run([_calls.all_reduce(tensor, reduction(opts))], [tensor], opts)

    def _allreduce_sparse(self, tensor: torch.Tensor, opts: Any) -> Work:
        how = reduction(opts)
        if how.factor is not None or how.code not in _SPARSE_OPS:
            raise ArgumentError("all_reduce of a sparse tensor takes SUM or AVG only; call to_dense() first")
        handle = reduce_sparse(Channel(self._customer), tensor, None, _SPARSE_OPS[how.code], in_place=True)
        work = SparseWork(handle, tensor)
        self._sparse_works = [*(earlier for earlier in self._sparse_works if not earlier.is_completed()), work]
        if not _is_async(opts):
            work.wait()
        return work

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        how = reduction(opts)
        return self._run([_calls.all_reduce(tensor, how) for tensor in tensors], tensors, opts)

    def broadcast(self, tensors: Any, opts: Any = 0) -> Work:  # type: ignore[override]
        tensor = _single(tensors)
        return self._run([self._member.broadcast(tensor, self._root(opts))], [tensor], opts)

    def reduce(self, tensors: Any, opts: Any = 0, op: Any = None) -> Work:  # type: ignore[override]
        tensor, how = _single(tensors), reduction(op if isinstance(opts, int) else opts)
        return self._run([self._member.reduce(tensor, how, self._root(opts))], [tensor], opts)

    def allgather(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Work:
        outputs = _single_list(output_tensors)
        return self._run([self._member.all_gather(outputs, _single(input_tensors))], outputs, opts)

    def all_gather_single(self, output: torch.Tensor, input: torch.Tensor, opts: Any = None) -> Work:
        return self._run([self._member.all_gather(output, input)], [output], opts)

    _allgather_base = all_gather_single

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        return self._run([self._member.all_gather(*pair) for pair in _pairs(outputs, inputs)], outputs, opts)

    allgather_into_tensor_coalesced = all_gather_single_coalesced  # type: ignore[assignment]

    def allgather_coalesced(self, output_lists: list[Tensors], input_list: Tensors, opts: Any = None) -> Work:
        by_rank = [_pairs(outputs, input_list) for outputs in output_lists]
        calls = [self._member.all_gather([row[i][0] for row in by_rank], input) for i, input in enumerate(input_list)]
        return self._run(calls, [output for outputs in output_lists for output in outputs], opts)

    def gather(self, output_tensors: Any, input_tensors: Any, opts: Any = 0) -> Work:  # type: ignore[override]
        outputs = _single_list(output_tensors)
        return self._run([self._member.gather(outputs, _single(input_tensors), self._root(opts))], outputs, opts)

    def gather_single(self, output: torch.Tensor, input: torch.Tensor, opts: Any = 0) -> Work:
        return self._run([self._member.gather(output, input, self._root(opts))], [output], opts)

    gather_into_tensor = gather_single

    def scatter(self, output_tensors: Any, input_tensors: Any, opts: Any = 0) -> Work:  # type: ignore[override]
        output = _single(output_tensors)
        return self._run([self._member.scatter(output, _single_list(input_tensors), self._root(opts))], [output], opts)

    def reduce_scatter(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Work:  # type: ignore[override]
        output, inputs = _single(output_tensors), _single_list(input_tensors)
        return self._run([self._member.reduce_scatter(output, inputs, reduction(opts))], [output], opts)

    def reduce_scatter_single(self, output: torch.Tensor, input: torch.Tensor, opts: Any = None) -> Work:
        return self._run([self._member.reduce_scatter(output, input, reduction(opts))], [output], opts)

    _reduce_scatter_base = reduce_scatter_single  # type: ignore[assignment]

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        how = reduction(opts)
        return self._run([self._member.reduce_scatter(*pair, how) for pair in _pairs(outputs, inputs)], outputs, opts)

    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced  # type: ignore[assignment]

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        return self._run([self._member.all_to_all(outputs, inputs)], outputs, opts)

    def all_to_all_single(
        self, output: torch.Tensor, input: torch.Tensor, output_rows: list[int], input_rows: list[int], opts: Any = None
    ) -> Work:
        return self._run([self._member.all_to_all_single(output, input, output_rows, input_rows)], [output], opts)

    alltoall_base = all_to_all_single  # type: ignore[assignment]

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        call = _calls.send(_single(tensors), self._member.peer(peer, "the destination of a send"), _tag_name(tag))
        return self._run([call], [], None)

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        return self._receive(_single(tensors), self._member.peer(peer, "the source of a recv"), tag)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self._receive(_single(tensors), _abi.UNSET, tag)

    recvAnysource = recv_anysource  # What C++ looks for.

    def _receive(self, tensor: torch.Tensor, peer: int, tag: int) -> Work:
        loan, arguments = _calls.receive(tensor, peer, _tag_name(tag))
        library, source = _abi.library(), list[int]()

        def start(handle: c_uint64) -> int:
            # Copy-backs run after a success and before the handle is released, which is when the source is known.
            loan.copy_backs.append(lambda: source.append(_abi.read_number(library.gw_source, c_int32, handle)))
            return int(library.gw_collective(self._customer.handle, arguments, handle))

        if peer == _abi.UNSET:
            request = self._customer.ledger.start(loan, start)
        else:
            source.append(peer)
            request = self._customer.ledger.start(loan, library.gw_collective, self._customer.handle, arguments)
        return Work(self._pending([request], math.inf), [tensor], source)

    def barrier(self, opts: Any = None, timeout: timedelta | None = None) -> Work:  # type: ignore[override]
        limit, customer = _limit_for(timeout or opts), self._customer
        # The core cannot complete these for us: it may not have their second request yet.
        while self._sparse_works and not _is_async(opts):
            self._sparse_works.pop().join(None if limit == math.inf else limit)
        if not _is_async(opts) and limit == math.inf:
            customer.barrier()
            return Work(None, [])
        return self._begun([customer.ledger.start(None, _abi.library().gw_barrier, customer.handle)], [], opts, limit)

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        seconds = (self._timeout if timeout is None else timeout).total_seconds()
        _monitor.monitored_barrier(self._customer, self._member, seconds, wait_all_ranks)

    def _run(self, calls: list[Call], outputs: Tensors, opts: Any) -> Work:
        start, customer, limit = _abi.library().gw_collective, self._customer, _limit_for(opts)
        if len(calls) == 1 and limit == math.inf and not _is_async(opts):
            loan, arguments = calls[0]
            customer.ledger.run(loan, start, customer.handle, arguments)
            return Work(None, outputs)
        requests = [customer.ledger.start(loan, start, customer.handle, arguments) for loan, arguments in calls]
        return self._begun(requests, outputs, opts, limit)

    def _begun(self, requests: list[Request], outputs: Tensors, opts: Any, limit: float) -> Work:
        work = Work(self._pending(requests, limit), outputs)
        if not _is_async(opts):
            try:
                work.wait()
            finally:
                # After an interrupt, the caller has no handle by which to learn when its tensors are free.
                for request in requests:
                    request.cancel()
        return work

    def _pending(self, requests: list[Request], limit: float) -> Pending:
        if self._coalescing is not None:
            self._coalescing += requests
        return Pending(requests, limit)

    def _root(self, opts: Any) -> int:
        """torch's own methods take a bare rank in place of their options."""
        return self._member.peer(getattr(opts, "rootRank", opts), "the root of a collective")

    def _start_coalescing(self, device: torch.device) -> None:
        self._coalescing = []

    def _end_coalescing(self, device: torch.device) -> Work:
        requests, self._coalescing = self._coalescing or [], None
        return Work(Pending(requests), [])

    start_coalescing, end_coalescing = _start_coalescing, _end_coalescing  # What C++ looks for.

    def set_timeout(self, timeout: timedelta) -> None:
        _abi.check(_abi.library().gw_set_timeout(self._customer.handle, timeout.total_seconds()))
        self._timeout = timeout

    def shutdown(self) -> None:
        # An exception would leave destroy_process_group half done.
        if _abi.in_use():
            self._customer.close_or_warn()

    def abort(self) -> None:
        self._customer.abort("its process group was aborted")
        self.shutdown()

    # torch keeps the rest on a group's backends. A group written in Python has none, so it stands in for them.

    supports_splitting = supports_coalescing = _supports_time_estimate = False

    def get_backend(self, device: torch.device) -> Any:
        return self

    _get_backend = get_backend

    @property
    def _device_types(self) -> list[torch.device]:
        # While torch makes a group, it attaches its flight recorder to any that has devices, and that needs a backend.
        return [torch.device("cpu"), torch.device("cuda")] if self in distributed_c10d._world.pg_map else []

    def get_group_store(self) -> dist.Store:
        return self._store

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


def _limit_for(opts: Any) -> float:
    """A call's own timeout, in seconds. The core keeps the group's."""
    timeout = getattr(opts, "timeout", opts)
    return timeout.total_seconds() if type(timeout) is timedelta and timeout > _NO_TIME else math.inf


def _is_async(opts: Any) -> bool:
    return getattr(opts, "asyncOp", True)


def _tag_name(tag: int) -> bytes:
    return b"%d" % _abi.c_integer(tag, "a tag", _abi.INT32)


def _single(items: torch.Tensor | Sequence[Any]) -> Any:
    if isinstance(items, torch.Tensor):
        return items
    if len(items) != 1:
        raise ArgumentError(f"the gradwire backend supports one tensor a call, not {len(items)}; make a call for each")
    return items[0]


def _single_list(items: Sequence[Any]) -> Tensors:
    """torch passes a list of tensors bare or inside another list, and a rank that needs none passes an empty one."""
    return list(items if not items or isinstance(items[0], torch.Tensor) else _single(items))


def _pairs(outputs: Tensors, inputs: Tensors) -> list[tuple[torch.Tensor, torch.Tensor]]:
    if len(outputs) != len(inputs):
        raise ArgumentError(f"a coalesced call needs an output for each input, not {len(outputs)} for {len(inputs)}")
    return list(zip(outputs, inputs, strict=True))
