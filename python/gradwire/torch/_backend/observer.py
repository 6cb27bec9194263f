"""Shows a group's calls to torch's profiler and to the flight recorder, and compares them under DETAIL."""

from __future__ import annotations

import contextlib
import functools
import inspect
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist
from torch.autograd import profiler

from gradwire._binding import abi
from gradwire._binding.abi import Kind
from gradwire._binding.customer import Customer
from gradwire._binding.memory import READ, WRITE, Loan
from gradwire.errors import MismatchError
from gradwire.torch._backend import flight_recorder
from gradwire.torch._backend.flight_recorder import Identity
from gradwire.torch._backend.work import Pending, Tensors, Work, limit_for
from gradwire.torch._common.untraced import untraced

Method = TypeVar("Method", bound=Callable[..., Work])

_SUMMARY_BYTES = 256
_CHECK_NAME = b"torch_distributed_debug"  # It keeps the checks out of the order of the program's own calls.


class Signature(NamedTuple):
    """A method's title, and which of its parameters are the inputs, the outputs, and alike on every rank."""

    title: str
    inputs: str
    outputs: str
    alike: str


def observed(title: str, inputs: str = "", outputs: str = "", alike: str = "") -> Callable[[Method], Method]:
    """Marks a method of the process group. `title` is the name that torchfrtrace knows the call by."""
    signature = Signature(title, inputs, outputs, alike)

    def decorate(method: Method) -> Method:
        names = list(inspect.signature(method).parameters)[1:]

        @untraced
        def call(group: Any, *arguments: Any, **keywords: Any) -> Any:
            if not (group._is_watched or profiler._is_profiler_enabled):
                return method(group, *arguments, **keywords)
            given = dict(zip(names, arguments, strict=False), **keywords)
            return group._observer.observe(signature, given, functools.partial(method, group, *arguments, **keywords))

        return cast(Method, functools.wraps(untraced(method))(call))

    return decorate


@untraced
class Observer:
    def __init__(self, group: Identity, customer: Customer) -> None:
        self._group = group
        self._customer = customer
        self._recorder = flight_recorder.recorder()
        self._compares = dist.get_debug_level() == dist.DebugLevel.DETAIL
        # Only calls that are observed count.
        self.collectives = 0
        self._messages = 0
        self.describe("undefined")

    @property
    def wants_every_call(self) -> bool:
        return self._compares or self._recorder is not None

    def describe(self, description: str) -> None:
        if self._recorder is not None:
            self._recorder.add_group(self._group, description)

    def observe(self, signature: Signature, given: dict[str, Any], start: Callable[[], Work]) -> Work:
        inputs, outputs = _tensors(given.get(signature.inputs)), _tensors(given.get(signature.outputs))
        title, rank, peer = signature.title, self._group.rank, given.get("peer", "?")
        if title in ("send", "recv"):
            self._messages += 1
            title = f"send {rank}->{peer}" if title == "send" else f"recv {rank}<-{peer}"
        else:
            self.collectives += 1
            if self._compares:
                start = functools.partial(self._compare_and_start, signature, given, start)
        with self._event(signature.title, inputs or outputs):
            if self._recorder is None:
                return start()
            entry = self._recorder.begin(self._group, title, (self.collectives, self._messages), inputs, outputs)
            try:
                work = start()
            except BaseException:
                self._recorder.fail(entry)
                raise
            self._recorder.follow(entry, work.probe())
            return work

    def _event(self, title: str, tensors: Tensors) -> contextlib.AbstractContextManager[None]:
        """It ends with the method. One that ended with an asynchronous call could outlive the profiler's memory."""
        if not profiler._is_profiler_enabled:
            return contextlib.nullcontext()
        size = sum((tensor._values() if tensor.is_sparse else tensor).nbytes for tensor in tensors)
        details = {"bytes": size, "group": self._group.name, "group_size": len(self._group.global_ranks)}
        return torch._C._profiler._RecordFunctionFast(f"gradwire:{title}", tensors, details)

    def _compare_and_start(self, signature: Signature, given: dict[str, Any], start: Callable[[], Work]) -> Work:
        """The core compares kinds, dtypes and counts by itself. This adds shapes, and barriers."""
        alike = _tensors(given.get(signature.alike))
        call = f"{signature.title}({', '.join(f'{tensor.dtype}{list(tensor.shape)}' for tensor in alike)})"
        if len(call) > _SUMMARY_BYTES:
            call = f"{call[: _SUMMARY_BYTES - 32]}... with checksum {zlib.crc32(call.encode()):08x}"
        ranks_by_call: dict[str, list[int]] = {}
        calls = self._gather(call, limit_for(given.get("timeout") or given.get("opts")))
        for rank, theirs in zip(self._group.global_ranks, calls, strict=True):
            ranks_by_call.setdefault(theirs, []).append(rank)
        if len(ranks_by_call) > 1:
            found = "; ".join(f"ranks {ranks} call {theirs}" for theirs, ranks in ranks_by_call.items())
            raise MismatchError(
                f"the ranks disagree on collective {self.collectives} of process group {self._group.name}: {found}; "
                "every rank must make the same calls in the same order"
            )
        return start()

    def _gather(self, text: str, limit: float) -> list[str]:
        own = torch.frombuffer(bytearray(text.encode().ljust(_SUMMARY_BYTES)), dtype=torch.uint8)
        rows, loan = own.new_empty(len(self._group.global_ranks), _SUMMARY_BYTES), Loan()
        views = [loan.view_tensor(own, READ)], [loan.view_tensor(row, WRITE) for row in rows]
        arguments = abi.collective_args(Kind.ALLGATHER, *views, name=_CHECK_NAME)
        request = self._customer.tracker.start(loan, abi.library().gw_collective, self._customer.handle, arguments)
        try:
            Work(Pending([request], limit), []).wait()
        finally:
            request.cancel()
        return [bytes(row).decode().rstrip() for row in rows.tolist()]


def _tensors(argument: object) -> Tensors:
    if isinstance(argument, torch.Tensor):
        return [argument]
    return [tensor for item in argument for tensor in _tensors(item)] if isinstance(argument, list | tuple) else []
