"""Horovod's elastic.run."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from gradwire.errors import Error, PeerLostError, TimeoutError
from gradwire.torch._common.collectives import ReduceOp, reduce
from gradwire.torch._common.session import current, is_initialized
from gradwire.torch._horovod import lifecycle
from gradwire.torch._horovod.elastic_state import HostsUpdatedInterrupt, State

T = TypeVar("T")


def run(func: Callable[..., T]) -> Callable[..., T]:
    """Wraps a function whose first argument is a State. It is called again whenever the job's workers change.

    After a failure the state goes back to its last commit. In a job that is not elastic, a failure is raised.
    """

    @functools.wraps(func)
    def train(state: State, *arguments: Any, **keywords: Any) -> T:
        must_reset = False
        failure: Error | None = None
        while True:
            try:
                if must_reset:
                    _reset(state, failure)
                _sync(state)
                return func(state, *arguments, **keywords)
            except HostsUpdatedInterrupt:
                failure = None
            except Error as cause:
                if not _is_survivable(cause):
                    raise
                failure = cause
            must_reset = True

    return train


def _is_survivable(failure: Error) -> bool:
    """A mistake in the program would only repeat. A script may raise HorovodInternalError itself, to roll back."""
    is_loss = isinstance(failure, PeerLostError | TimeoutError) or type(failure) is Error
    # With no session, it is the roll call that has failed, and so the job itself.
    return is_loss and lifecycle.members() is not None and is_initialized()


def _reset(state: State, failure: Error | None) -> None:
    lifecycle.reset(failure)
    if failure is not None:
        state.restore()
    state.on_reset()


def _sync(state: State) -> None:
    if (members := lifecycle.members()) is not None:
        # A function that makes its own optimizer has made more of them on the older workers.
        session = current()
        number = torch.tensor(next(session.optimizer_numbers), device="cpu")
        reduce(session, number, "(optimizers)", ReduceOp.Max, in_place=True).wait()
        lifecycle.number_optimizers(itertools.count(int(number)))
    state.sync()
    if members is not None:
        # Or a failure before the next commit would take a newcomer back to its own first weights.
        state.save()
        members.note_synced()
