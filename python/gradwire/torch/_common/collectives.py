"""The collectives beneath Horovod's and BytePS's calls. Each returns a handle at once."""

from __future__ import annotations

import concurrent.futures
import contextlib
import enum
import itertools
import weakref
from collections.abc import Callable
from typing import Generic, TypeVar

import torch
from torch import Tensor

from gradwire._binding import abi, cuda
from gradwire._binding.abi import Kind
from gradwire._binding.completion import completions
from gradwire._binding.overlap import Use
from gradwire._binding.requests import Request
from gradwire.errors import ArgumentError, Error
from gradwire.torch._common import sparse
from gradwire.torch._common.session import Channel, ProcessSet, Session, current
from gradwire.torch._common.untraced import untraced

T = TypeVar("T")
U = TypeVar("U")

_gather_numbers = itertools.count()


class ReduceOp(enum.Enum):
    Average = "mean"
    Sum = "sum"
    Min = "min"
    Max = "max"
    Product = "prod"
    Adasum = "adasum"


@untraced
class Handle(Generic[T]):
    """A call in progress, for poll and synchronize."""

    def __init__(self, done: Callable[[], bool], wait: Callable[[], T]) -> None:
        self.done = done
        self._wait = wait
        self._results: list[T] = []

    @staticmethod
    def of(request: Request, finish: Callable[[], T]) -> Handle[T]:
        def wait() -> T:
            request.wait()
            return finish()

        return Handle(request.poll, wait)

    @staticmethod
    def all(handles: list[Handle[T]]) -> Handle[list[T]]:
        def wait() -> list[T]:
            # One exception reports them all, and no call may still be writing when it is raised.
            for handle in handles[1:]:
                with contextlib.suppress(Error):
                    handle.wait()
            return [handle.wait() for handle in handles]

        return Handle(lambda: all(handle.done() for handle in handles), wait)

    def then(self, finish: Callable[[T], U]) -> Handle[U]:
        return Handle(self.done, lambda: finish(self.wait()))

    def wait(self) -> T:
        if not self._results:
            self._results.append(self._wait())
        return self._results[0]

    __call__ = wait  # The handle of Horovod's sparse_allreduce_async is a function.


class _Unfinished:
    """The outcome of a call that writes its tensor when its handle is awaited. A dropped handle never does."""

    def __init__(self, handle: Handle[Tensor]) -> None:
        self._handle = weakref.ref(handle)

    @property
    def settled(self) -> bool:
        handle = self._handle()
        return handle is None or bool(handle._results)

    def advance(self) -> bool:
        if (handle := self._handle()) is not None and not handle.done():
            return False
        self.join()
        return True

    def join(self) -> None:
        if (handle := self._handle()) is not None:
            with contextlib.suppress(Error):
                handle.wait()


def choose_op(average: bool | None, op: ReduceOp | None) -> ReduceOp:
    if op is None:
        if isinstance(average, ReduceOp):
            raise ArgumentError(f"average must be True or False; pass op={average.name}")
        return ReduceOp.Average if average is None or average else ReduceOp.Sum
    if average is not None:
        raise ArgumentError("op replaces average; pass only one of them")
    if not isinstance(op, ReduceOp):
        raise ArgumentError(f"op must be gradwire.torch's Average, Sum, Adasum, Min, Max or Product, not {op!r}")
    return op


def root_in(process_set: object, root_rank: int) -> int:
    """The position in a process set of one of the job's ranks."""
    session, job = current(process_set), current()
    root = abi.c_integer(root_rank, "root_rank", range(job.size))
    if session is job:
        return root
    assert isinstance(process_set, ProcessSet) and process_set.ranks is not None
    if root not in process_set.ranks:
        raise ArgumentError(f"root_rank {root} is not a member of {process_set}; name the root by its rank in the job")
    return process_set.ranks.index(root)


def scaled(tensor: Tensor, factor: float) -> Tensor:
    """Integers are scaled in float64, as in Horovod. torch would choose float32."""
    return (tensor if tensor.is_floating_point() or tensor.is_complex() else tensor.double()) * factor


def plain(tensor: object) -> Tensor:
    """The tensor's memory, apart from autograd and its count of changes."""
    if not isinstance(tensor, Tensor):
        raise ArgumentError(f"expected a torch tensor, not {type(tensor).__name__}; convert it with torch.as_tensor")
    if tensor.layout != torch.strided:
        raise ArgumentError(f"this call takes a dense tensor, not a {tensor.layout} one; call to_dense() first")
    return tensor.data


def check_reducible(tensor: object) -> None:
    if not (isinstance(tensor, Tensor) and tensor.is_sparse):
        plain(tensor)


@untraced
def reduce(
    session: Channel,
    tensor: Tensor,
    name: str | None,
    op: ReduceOp,
    *,
    in_place: bool,
    prescale: float = 1.0,
    postscale: float = 1.0,
    priority: int = 0,
) -> Handle[Tensor]:
    check_reducible(tensor)
    overlaps, use = session.customer.tracker.overlaps, _use(Kind.ALLREDUCE, name, tensor, in_place)
    if tensor.is_sparse:
        handle = reduce_sparse(session, tensor, name, op, in_place=in_place, factor=prescale * postscale)
        if in_place:
            overlaps.track(use, _Unfinished(handle))
        return handle
    source = plain(tensor)
    if source.is_complex() and op not in (ReduceOp.Sum, ReduceOp.Average):
        raise ArgumentError(f"complex tensors can be summed or averaged, but have no {op.name}")
    overlaps.admit(use._replace(copies=True) if prescale != 1 else use)
    target = source if in_place else source.new_empty(source.shape)
    if prescale != 1:
        source = target.copy_(scaled(source, prescale))
    inputs = [source]
    outputs = inputs if source is target else [target]
    request = session.start(Kind.ALLREDUCE, inputs, outputs, name, op=abi.OPS[op.value], priority=priority)
    if in_place or prescale == 1:
        overlaps.track(use, request)

    def finish() -> Tensor:
        if postscale != 1:
            target.copy_(scaled(target, postscale))
        return tensor if in_place else target

    handle = Handle.of(request, finish)
    if in_place and postscale != 1:
        overlaps.track(use._replace(copies=True), _Unfinished(handle))
    return handle


def _use(kind: Kind, name: str | None, tensor: Tensor, writes: bool) -> Use:
    """A new output is left out, since no other call can have it yet."""
    return Use(kind, name, (), (tensor,)) if writes else Use(kind, name, (tensor,), ())


def reduce_sparse(
    channel: Channel, tensor: Tensor, name: str | None, op: ReduceOp, *, in_place: bool, factor: float = 1.0
) -> Handle[Tensor]:
    """The result is coalesced, and has an entry wherever any rank has one."""
    if op not in (ReduceOp.Sum, ReduceOp.Average):
        raise ArgumentError(f"sparse tensors can be summed or averaged, but have no {op.name}; call to_dense() first")
    channel.customer.tracker.overlaps.admit(_use(Kind.ALLREDUCE, name, tensor, in_place))
    gathered = _gather(channel, sparse.pack(tensor), name)

    def finish() -> Tensor:
        joined, sizes = gathered.wait()
        divisor = channel.size if op is ReduceOp.Average else 1
        total = sparse.add_up(list(joined.split_with_sizes(sizes)), tensor, factor, divisor)
        # In this order, since leaving inference mode turns gradients on.
        with torch.inference_mode(tensor.is_inference()), torch.no_grad():
            return tensor.copy_(total) if in_place else total

    return Handle(gathered.done, finish)


@untraced
def spread(session: Session, tensor: Tensor, root: int, name: str | None, *, in_place: bool) -> Handle[Tensor]:
    root = abi.c_integer(root, "root_rank", range(session.size))
    memory, overlaps = plain(tensor), session.customer.tracker.overlaps
    use = _use(Kind.BROADCAST, name, memory, in_place and session.rank != root)
    overlaps.admit(use._replace(copies=not in_place))
    outputs = [memory if in_place else memory.clone(memory_format=torch.contiguous_format)]
    request = session.start(Kind.BROADCAST, outputs if session.rank == root else [], outputs, name, root=root)
    if in_place:
        overlaps.track(use, request)

    def finish() -> Tensor:
        if not in_place:
            return outputs[0]
        if not tensor.is_inference():
            torch.autograd.graph.increment_version(tensor)
        return tensor

    return Handle.of(request, finish)


@untraced
def gather(session: Channel, tensor: Tensor, name: str | None) -> Handle[tuple[Tensor, list[int]]]:
    """The ranks' tensors joined along the first dimension, and how many rows each gave."""
    source = plain(tensor)
    session.customer.tracker.overlaps.admit(Use(Kind.ALLGATHER, name, (source,), (), copies=True))
    # A copy, since the rows leave only once their counts are known, and a later call may write the tensor before that.
    return _gather(session, source.clone(memory_format=torch.contiguous_format).reshape(source.shape or (1,)), name)


def _gather(session: Channel, source: Tensor, name: str | None) -> Handle[tuple[Tensor, list[int]]]:
    headers = torch.empty(session.size, 2, dtype=torch.int64, device="cpu")
    header = torch.tensor([next(_gather_numbers), len(source)], device="cpu")
    counted = session.start(Kind.ALLGATHER, [header], headers.unbind(), name)
    rows: concurrent.futures.Future[Handle[tuple[Tensor, list[int]]]] = concurrent.futures.Future()
    # The rows are sent from another thread, and must follow the caller's work on the device.
    streams = cuda.current_streams([source])

    def send_rows() -> None:
        try:
            counted.wait()
            counts = headers[:, 1].tolist()
            # Ranks reach this point in any order, so rank 0's number for the call is what matches them.
            second_name = f"{name or 'allgather'} (rows, call {int(headers[0, 0])})"
            with cuda.using(streams):
                output = source.new_empty(sum(counts), *source.shape[1:])
                request = session.start(Kind.ALLGATHER, [source], output.split_with_sizes(counts), second_name)
            rows.set_result(Handle.of(request, lambda: (output, counts)))
        except Exception as failure:
            rows.set_exception(failure)

    # Not left to the wait: ranks may wait for their handles in different orders.
    completions.watch(counted, send_rows)
    return Handle(
        lambda: rows.done() and (rows.exception() is not None or rows.result().done()), lambda: rows.result().wait()
    )
