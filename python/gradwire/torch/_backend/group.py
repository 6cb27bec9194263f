"""The torch.distributed process group: each method is one collective of the core, or one for each coalesced tensor."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch.autograd import profiler
from torch.distributed import distributed_c10d

from gradwire._binding import abi
from gradwire._binding.abi import Kind
from gradwire._binding.overlap import Use, refuse_shared
from gradwire._binding.requests import Request
from gradwire.errors import ArgumentError
from gradwire.torch._backend import buckets, core_calls, job, monitored_barrier
from gradwire.torch._backend.core_calls import PLAIN_OPS, Call, Parts, Reduction, reduction
from gradwire.torch._backend.flight_recorder import Identity
from gradwire.torch._backend.observer import Observer, observed
from gradwire.torch._backend.thread_work import ThreadWork, finish_within
from gradwire.torch._backend.work import NO_TIME, Pending, PendingBarrier, Tensors, Work, limit_for
from gradwire.torch._common.collectives import ReduceOp, reduce_sparse
from gradwire.torch._common.group_customer import Group
from gradwire.torch._common.session import Channel
from gradwire.torch._common.untraced import untraced

BACKEND = "gradwire"
# Looking a member up on its enum is slow beside a small call.
_ALLREDUCE = Kind.ALLREDUCE
_SPARSE_OPS = {abi.OPS[op.value]: op for op in (ReduceOp.Sum, ReduceOp.Average)}


@untraced
class ProcessGroupGradwire(dist.ProcessGroup):
    """What init_process_group("gradwire") and new_group(backend="gradwire") make.

    Where a method has two names, the second is the one in older releases of torch.
    """

    def __init__(self, identity: Identity, customer: Group, store: dist.Store, timeout: timedelta) -> None:
        super().__init__(identity.rank, len(identity.global_ranks))
        self._customer = customer
        self._member = core_calls.Member(identity.rank, len(identity.global_ranks))
        self._global_ranks = identity.global_ranks
        self._observer = Observer(identity, customer)
        self._is_watched = self._observer.wants_every_call
        self._store = store
        self._name = identity.name
        self._description = ""
        self._timeout = timeout
        self._coalescing: list[Request] | None = None
        self._sparse_works: list[ThreadWork] = []
        self._overlaps = customer.tracker.overlaps
        self._allocator = buckets.add_allocator(self, customer)

    def allreduce(self, tensors: Any, opts: Any = None) -> Work | None:  # type: ignore[override]
        """A blocking call may return None, as NCCL's does: making a Work takes longer than a small exchange."""
        is_observed = self._is_watched or profiler._is_profiler_enabled
        if not is_observed and type(opts) is dist.AllreduceOptions and not opts.asyncOp and opts.timeout <= NO_TIME:
            code, customer = PLAIN_OPS.get(opts.reduceOp.op), self._customer  # type: ignore[union-attr]
            if code is not None and type(tensors) is list and len(tensors) == 1 and not self._overlaps.outcomes:
                arguments = _ALLREDUCE, tensors, tensors, code, 0, 0, None
                if customer.tracker.try_run(abi.library().gw_collective, customer.handle, arguments):
                    return None
        return self._allreduce(tensors, opts)

    @observed("all_reduce", "tensors", "tensors", alike="tensors")
    def _allreduce(self, tensors: Any, opts: Any) -> Work:
        tensor, how = _single(tensors), reduction(opts)
        if tensor.is_sparse:
            return self._allreduce_sparse(tensor, how, opts)
        tensors = [tensor]
        use = self._admit(Kind.ALLREDUCE, [], tensors, how)
        plain = None if how.factor is not None else self._try_whole(use, tensors, tensors, opts, how.code)
        return plain or self._run(use, [core_calls.all_reduce(tensor, how)], tensors, opts)

    def _allreduce_sparse(self, tensor: torch.Tensor, how: Reduction, opts: Any) -> Work:
        if how.factor is not None or how.code not in _SPARSE_OPS:
            raise ArgumentError("all_reduce of a sparse tensor takes SUM or AVG only; call to_dense() first")
        handle = reduce_sparse(Channel(self._customer), tensor, None, _SPARSE_OPS[how.code], in_place=True)
        work = self._on_thread(handle.wait, [tensor], limit_for(opts))
        self._overlaps.track(Use(Kind.ALLREDUCE, None, [], [tensor]), work)
        self._sparse_works = [*self._running_sparse_works(), work]
        if not _is_async(opts):
            work.wait()
        return work

    def _running_sparse_works(self) -> list[ThreadWork]:
        self._sparse_works = [work for work in self._sparse_works if not work.settled]
        return self._sparse_works

    def _on_thread(self, finish: Callable[[], object], outputs: Tensors, limit: float) -> ThreadWork:
        if limit == math.inf:
            return ThreadWork(finish, outputs)
        return ThreadWork(functools.partial(finish_within, limit, self._customer, finish), outputs)

    @observed("allreduce_coalesced", "tensors", "tensors", alike="tensors")
    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        how = reduction(opts)
        refuse_shared(tensors, "coalesced all_reduce")
        use = self._admit(Kind.ALLREDUCE, [], tensors, how)
        return self._run(use, [core_calls.all_reduce(tensor, how) for tensor in tensors], tensors, opts)

    @observed("broadcast", "tensors", "tensors", alike="tensors")
    def broadcast(self, tensors: Any, opts: Any = 0) -> Work:  # type: ignore[override]
        tensor, root = _single(tensors), self._root(opts)
        reads, writes = ([tensor], []) if root == self._member.rank else ([], [tensor])
        use = self._admit(Kind.BROADCAST, reads, writes)
        plain = self._try_whole(use, reads, reads or writes, opts, root=root)
        return plain or self._run(use, [self._member.broadcast(tensor, root)], [tensor], opts)

    @observed("reduce", "tensors", "tensors", alike="tensors")
    def reduce(self, tensors: Any, opts: Any = 0, op: Any = None) -> Work:  # type: ignore[override]
        tensor, how, root = _single(tensors), reduction(op if isinstance(opts, int) else opts), self._root(opts)
        reads, writes = ([], [tensor]) if root == self._member.rank else ([tensor], [])
        use = self._admit(Kind.REDUCE, reads, writes, how)
        return self._run(use, [self._member.reduce(tensor, how, root)], [tensor], opts)

    @observed("all_gather", "input_tensors", "output_tensors", alike="output_tensors")
    def allgather(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Work:
        outputs, input = _single_list(output_tensors), _single(input_tensors)
        use = self._admit(Kind.ALLGATHER, [input], outputs)
        plain = self._try_parts(use, input, outputs, opts)
        return plain or self._run(use, [self._member.all_gather(outputs, input)], outputs, opts)

    @observed("all_gather", "input", "output", alike="input")
    def all_gather_single(self, output: torch.Tensor, input: torch.Tensor, opts: Any = None) -> Work:
        use = self._admit(Kind.ALLGATHER, [input], [output])
        plain = self._try_parts(use, input, output, opts)
        return plain or self._run(use, [self._member.all_gather(output, input)], [output], opts)

    _allgather_base = all_gather_single

    @observed("all_gather_into_tensor_coalesced", "inputs", "outputs", alike="inputs")
    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        use = self._admit(Kind.ALLGATHER, inputs, outputs)
        return self._run(use, [self._member.all_gather(*pair) for pair in _pairs(outputs, inputs)], outputs, opts)

    allgather_into_tensor_coalesced = all_gather_single_coalesced  # type: ignore[assignment]

    @observed("allgather_coalesced", "input_list", "output_lists", alike="output_lists")
    def allgather_coalesced(self, output_lists: list[Tensors], input_list: Tensors, opts: Any = None) -> Work:
        by_rank = [_pairs(outputs, input_list) for outputs in output_lists]
        outputs = [output for outputs in output_lists for output in outputs]
        use = self._admit(Kind.ALLGATHER, input_list, outputs)
        calls = [self._member.all_gather([row[i][0] for row in by_rank], input) for i, input in enumerate(input_list)]
        return self._run(use, calls, outputs, opts)

    @observed("gather", "input_tensors", "output_tensors", alike="input_tensors")
    def gather(self, output_tensors: Any, input_tensors: Any, opts: Any = 0) -> Work:  # type: ignore[override]
        outputs, input = _single_list(output_tensors), _single(input_tensors)
        use = self._admit(Kind.GATHER, [input], outputs)
        return self._run(use, [self._member.gather(outputs, input, self._root(opts))], outputs, opts)

    @observed("gather", "input", "output", alike="input")
    def gather_single(self, output: torch.Tensor, input: torch.Tensor, opts: Any = 0) -> Work:
        root = self._root(opts)
        use = self._admit(Kind.GATHER, [input], [output] if root == self._member.rank else [])
        return self._run(use, [self._member.gather(output, input, root)], [output], opts)

    gather_into_tensor = gather_single

    @observed("scatter", "input_tensors", "output_tensors", alike="output_tensors")
    def scatter(self, output_tensors: Any, input_tensors: Any, opts: Any = 0) -> Work:  # type: ignore[override]
        output, inputs = _single(output_tensors), _single_list(input_tensors)
        use = self._admit(Kind.SCATTER, inputs, [output])
        return self._run(use, [self._member.scatter(output, inputs, self._root(opts))], [output], opts)

    @observed("reduce_scatter", "input_tensors", "output_tensors", alike="input_tensors")
    def reduce_scatter(self, output_tensors: Any, input_tensors: Any, opts: Any = None) -> Work:  # type: ignore[override]
        output, inputs, how = _single(output_tensors), _single_list(input_tensors), reduction(opts)
        use = self._admit(Kind.REDUCE_SCATTER, inputs, [output], how)
        plain = None if how.factor is not None else self._try_parts(use, inputs, output, opts, how.code)
        return plain or self._run(use, [self._member.reduce_scatter(output, inputs, how)], [output], opts)

    @observed("reduce_scatter", "input", "output", alike="input")
    def reduce_scatter_single(self, output: torch.Tensor, input: torch.Tensor, opts: Any = None) -> Work:
        how = reduction(opts)
        use = self._admit(Kind.REDUCE_SCATTER, [input], [output], how)
        plain = None if how.factor is not None else self._try_parts(use, input, output, opts, how.code)
        return plain or self._run(use, [self._member.reduce_scatter(output, input, how)], [output], opts)

    _reduce_scatter_base = reduce_scatter_single  # type: ignore[assignment]

    @observed("reduce_scatter_tensor_coalesced", "inputs", "outputs", alike="inputs")
    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        how = reduction(opts)
        use = self._admit(Kind.REDUCE_SCATTER, inputs, outputs, how)
        calls = [self._member.reduce_scatter(*pair, how) for pair in _pairs(outputs, inputs)]
        return self._run(use, calls, outputs, opts)

    reduce_scatter_tensor_coalesced = reduce_scatter_single_coalesced  # type: ignore[assignment]

    @observed("all_to_all", "inputs", "outputs")
    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        use = self._admit(Kind.ALLTOALL, inputs, outputs)
        plain = self._try_parts(use, inputs, outputs, opts)
        return plain or self._run(use, [self._member.all_to_all(outputs, inputs)], outputs, opts)

    @observed("all_to_all", "input", "output")
    def all_to_all_single(
        self, output: torch.Tensor, input: torch.Tensor, output_rows: list[int], input_rows: list[int], opts: Any = None
    ) -> Work:
        use = self._admit(Kind.ALLTOALL, [input], [output])
        is_even = self._member.splits_evenly(input, input_rows) and self._member.splits_evenly(output, output_rows)
        if is_even and (plain := self._try_parts(use, input, output, opts)) is not None:
            return plain
        return self._run(use, [self._member.all_to_all_single(output, input, output_rows, input_rows)], [output], opts)

    alltoall_base = all_to_all_single  # type: ignore[assignment]

    @observed("send", inputs="tensors")
    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        tensor, peer = _single(tensors), self._member.peer(peer, "the destination of a send")
        use = self._admit(Kind.SEND, [tensor], [])
        return self._run(use, [core_calls.send(tensor, peer, _tag_name(tag))], [], None)

    @observed("recv", outputs="tensors")
    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Work:
        return self._receive(_single(tensors), self._member.peer(peer, "the source of a recv"), tag)

    @observed("recv", outputs="tensors")
    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        return self._receive(_single(tensors), abi.UNSET, tag)

    recvAnysource = recv_anysource  # What C++ looks for.

    def _receive(self, tensor: torch.Tensor, peer: int, tag: int) -> Work:
        use = self._admit(Kind.RECV, [], [tensor])
        loan, arguments = core_calls.receive(tensor, peer, _tag_name(tag))
        library, source = abi.library(), list[int]()

        def start(handle: Any) -> None:
            # Copy-backs run after a success and before the handle is released, which is when the source is known.
            loan.copy_backs.append(lambda: source.append(library.gw_source(handle)))
            library.gw_collective(self._customer.handle, arguments, handle)

        if peer == abi.UNSET:
            request = self._customer.tracker.start(loan, start)
        else:
            source.append(peer)
            request = self._customer.tracker.start(loan, library.gw_collective, self._customer.handle, arguments)
        self._overlaps.track(use, request)
        return Work(self._pending([request], math.inf), [tensor], source)

    @observed("barrier")
    def barrier(self, opts: Any = None, timeout: timedelta | None = None) -> Work:  # type: ignore[override]
        limit, customer = limit_for(timeout or opts), self._customer
        sparse_works = self._running_sparse_works()
        if not _is_async(opts) and limit == math.inf:
            _join_all(sparse_works, customer.barrier)
            return Work(None, [])
        request = customer.tracker.start(None, abi.library().gw_barrier, customer.handle)
        work = Work(PendingBarrier(customer.tracker, request, limit), [])
        if sparse_works:
            # The library cannot wait for these: it may not have their second request yet.
            work = self._on_thread(functools.partial(_join_all, sparse_works, work.wait), [], limit)
        if self._coalescing is not None:
            self._coalescing.append(request)
        return self._begun(work, [request], opts)

    def monitored_barrier(self, timeout: timedelta | None = None, wait_all_ranks: bool = False) -> None:
        seconds = (self._timeout if timeout is None else timeout).total_seconds()
        monitored_barrier.monitored_barrier(self._customer, self._member, seconds, wait_all_ranks)

    def _admit(self, kind: Kind, reads: Tensors, writes: Tensors, how: Reduction | None = None) -> Use:
        """It precedes the making of a call's arguments, which may copy its tensors."""
        use = Use(kind, None, reads, writes)
        self._overlaps.admit(use if how is None or how.factor is None else use._replace(copies=True))
        return use

    def _try_whole(
        self, use: Use, inputs: Tensors, outputs: Tensors, opts: Any, op: int = 0, root: int = 0
    ) -> Work | None:
        """Offers a call's tensors to the extension as they are. If that declines, the result is None."""
        arguments = abi.collective_args(use.kind, inputs, outputs, op, root)
        return self._try(use, outputs, opts, abi.library().gw_collective, arguments)

    def _try_parts(self, use: Use, inputs: Parts, outputs: Parts, opts: Any, op: int = 0) -> Work | None:
        """The same, for a call whose parts may all be alike."""
        start, member = abi.library().collective_of_parts, self._member
        return self._try(use, list(use.writes), opts, start, use.kind, inputs, outputs, op, member.rank, member.size)

    def _try(self, use: Use, outputs: Tensors, opts: Any, start: abi.Start, *arguments: object) -> Work | None:
        customer, limit = self._customer, limit_for(opts)
        if limit == math.inf and not _is_async(opts):
            return Work(None, outputs) if customer.tracker.try_run(start, customer.handle, *arguments) else None
        request = customer.tracker.try_start(start, customer.handle, *arguments)
        return None if request is None else self._track(use, [request], outputs, opts)

    def _run(self, use: Use, calls: list[Call], outputs: Tensors, opts: Any) -> Work:
        start, customer, limit = abi.library().gw_collective, self._customer, limit_for(opts)
        if len(calls) == 1 and limit == math.inf and not _is_async(opts):
            loan, arguments = calls[0]
            customer.tracker.run(loan, start, customer.handle, arguments)
            return Work(None, outputs)
        requests = [customer.tracker.start(loan, start, customer.handle, arguments) for loan, arguments in calls]
        return self._track(use, requests, outputs, opts)

    def _track(self, use: Use, requests: list[Request], outputs: Tensors, opts: Any) -> Work:
        pending = self._pending(requests, limit_for(opts))
        self._overlaps.track(use, requests[0] if len(requests) == 1 else pending)
        return self._begun(Work(pending, outputs), requests, opts)

    def _begun(self, work: Work, requests: list[Request], opts: Any) -> Work:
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

    def split_group(
        self,
        ranks: list[int],
        timeout: timedelta | None = None,
        opts: Any = None,
        group_name: str | None = None,
        group_desc: str | None = None,
        device_types: Any = None,
    ) -> ProcessGroupGradwire | None:
        """`ranks` are this group's, in their new order. Only they take part, and any other gets None."""
        members = [self._member.peer(rank, "each rank of a split") for rank in ranks]
        if self._member.rank not in members:
            return None
        name, timeout = group_name or f"{self._name}:split:{members}", timeout or self._timeout
        identity = Identity(name, members.index(self._member.rank), [self._global_ranks[rank] for rank in members])
        customer = job.split(self._customer, members, name, timeout)
        group = ProcessGroupGradwire(identity, customer, dist.PrefixStore(f"{name}/", self._store), timeout)
        group.setGroupDesc(group_desc or f"{self._description}:split")
        return group

    def set_timeout(self, timeout: timedelta) -> None:
        abi.library().gw_set_timeout(self._customer.handle, timeout.total_seconds())
        self._timeout = timeout

    def shutdown(self) -> None:
        # An exception would leave destroy_process_group half done.
        if abi.in_use():
            self._customer.close_or_warn()

    def abort(self) -> None:
        self._customer.abort("its process group was aborted")
        self.shutdown()

    # torch keeps the rest on a group's backends. A group written in Python has none, so it stands in for them.

    supports_coalescing = _supports_time_estimate = False

    @property
    def supports_splitting(self) -> bool:
        # torch has new_group split a default group that is bound to a device, and that takes a real Backend.
        return self.bound_device_id is None

    def eager_connect_single_device(self, device: torch.device) -> None:
        """torch calls it on whatever can split, if it was given a device."""

    def _get_sequence_number_for_group(self) -> int:
        return self._observer.collectives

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

    def _get_backend_name(self) -> str:
        """Only Python calls this. ShardedTensor puts a rank that has no shard on a GPU, unless the answer is Gloo."""
        return BACKEND if torch.cuda.device_count() else "gloo"

    def getGroupName(self) -> str:
        return self._name

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupDesc(self) -> str:
        return self._description

    def setGroupDesc(self, description: str) -> None:
        self._description = description
        self._observer.describe(description)


def _join_all(works: list[ThreadWork], then: Callable[[], object]) -> None:
    for work in works:
        work.join()
    then()


def _is_async(opts: Any) -> bool:
    return getattr(opts, "asyncOp", True)


def _tag_name(tag: int) -> bytes:
    return b"%d" % abi.c_integer(tag, "a tag", abi.INT32)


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
