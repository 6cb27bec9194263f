"""Named all-reduces with a codec, for Horovod's and BytePS's calls."""

from __future__ import annotations

import functools
import weakref
from typing import Any

import torch
from torch import Tensor

from gradwire.errors import ArgumentError, MismatchError
from gradwire.torch._common.codecs import Choice, Directory, is_codec
from gradwire.torch._common.collectives import Handle, ReduceOp, reduce
from gradwire.torch._common.gradient_codecs import GradientCodecs
from gradwire.torch._common.session import Channel, Session, current


class Reducer:
    """Keeps one owner's residuals, in a store that is opened when it is first needed."""

    def __init__(self, session: Session, owner: str) -> None:
        self._session = session
        self._owner = owner

    @functools.cached_property
    def codecs(self) -> GradientCodecs:
        return GradientCodecs(self._session.group.open_store(self._owner), "allreduce")

    @property
    def is_open(self) -> bool:
        return "codecs" in vars(self)

    @functools.cached_property
    def _channel(self) -> Channel:
        return Channel(self.codecs.store._customer)

    def check(self, compression: Any, op: ReduceOp) -> None:
        if is_codec(compression):
            _check_op(op)
            self.codecs.check(compression)

    def reduce(
        self, tensor: Tensor, name: str | None, op: ReduceOp, choice: Choice, key: str | None = None, **options: Any
    ) -> Handle[Tensor]:
        """Like the plain reduce. The residual belongs to `key`, which must repeat in a later run, or else to `name`."""
        if not is_codec(choice.compression) or (isinstance(tensor, Tensor) and tensor.is_sparse):
            return reduce(self._session, tensor, name, op, **options)
        _check_op(op)
        if name is None:
            raise ArgumentError(
                "a codec's residual belongs to a name; pass name=, the same for the tensor at each step"
            )
        self.codecs.apply(key or name, choice)
        summed = reduce(self._channel, tensor, key or name, op, **options)
        # A rank without a codec is waiting on the session. This meets its call there, and both fail.
        # A rank that has joined gives a zero.
        marker = torch.ones(1, dtype=torch.uint8, device="cpu")
        agreed = reduce(self._session, marker, name, ReduceOp.Min, in_place=True, priority=options.get("priority", 0))

        def refusal() -> MismatchError | None:
            try:
                if agreed.wait().item():
                    return None
                complaint = f"{name!r} has a codec, which a rank that has called join cannot serve; use fp16 or bf16"
            except MismatchError:
                complaint = f"{name!r} has a codec on this rank but not on all; pass the same compression"
            # The compressed call is still pending, and would meet the others' next one.
            self.codecs.store._customer.abort(complaint)
            return MismatchError(complaint)

        def wait() -> Tensor:
            if (failure := refusal()) is not None:
                raise failure
            return summed.wait()

        return Handle(lambda: agreed.done() and (summed.done() or refusal() is not None), wait)


def _check_op(op: ReduceOp) -> None:
    if op not in (ReduceOp.Average, ReduceOp.Sum):
        raise ArgumentError(f"a codec compresses a Sum or an Average, not a {op.name}; leave compression out")


def reducer_of_calls(session: Session) -> Reducer:
    """What allreduce and push_pull share."""
    if session not in _of_calls:
        _of_calls[session] = Reducer(weakref.proxy(session), "named calls")
    return _of_calls[session]


_of_calls: weakref.WeakKeyDictionary[Session, Reducer] = weakref.WeakKeyDictionary()


def save_residuals(directory: Directory) -> None:
    """Writes the residuals of allreduce's and push_pull's codecs. Every rank calls it, and rank 0 writes."""
    reducer_of_calls(current()).codecs.store.save(directory)


def load_residuals(directory: Directory) -> None:
    """Restores what save_residuals wrote. Every rank calls it."""
    reducer_of_calls(current()).codecs.load(directory)
