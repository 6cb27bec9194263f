"""A training loop that outlives its workers. Weights, optimizer state and the step are on the servers."""

from __future__ import annotations

import os
import warnings
from collections.abc import Iterator
from typing import Any, NoReturn

import numpy as np
from torch import nn
from torch.amp.grad_scaler import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from gradwire._binding import abi
from gradwire._binding.launcher_status import set_essential
from gradwire.errors import ArgumentError, PeerLostError
from gradwire.torch._common import loss_scale
from gradwire.torch._common.codecs import Directory
from gradwire.torch._common.untraced import untraced
from gradwire.torch._servers.loop_state import Plateau, Scaling
from gradwire.torch._servers.optimizer import ServerOptimizer
from gradwire.torch._servers.replicas import equalize

__all__ = ["ElasticJob"]

_MANIFEST = "gradwire-checkpoint.json"
# The sum of every worker's (steps taken, 1). Its ratio is the step, however many contributed.
_PROGRESS = "gradwire/progress"
# The last step after which the workers have chosen a leader to end the program's loop.
_ENDED_AT = "gradwire/ended at"
_ABSENT, _NEWCOMER, _VETERAN = range(3)


@untraced
class ElasticJob:
    """Trains `model` with whichever workers are present. The loop computes gradients, and the job applies them.

        job = ElasticJob(model, optimizer, scheduler, checkpoint="run/latest")
        for step in job.steps(10_000):
            loss_of(model, batch_for(step, job.rank)).backward()

    It resumes from `checkpoint` if there is one, and replaces that every `checkpoint_every` steps and at the end.
    It steps and updates `scaler`. The loop steps a ReduceLROnPlateau itself, and no other scheduler.
    `settings` are ServerOptimizer's keywords and gradwire.create's.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        scheduler: LRScheduler | None = None,
        *,
        scaler: GradScaler | None = None,
        checkpoint: Directory | None = None,
        checkpoint_every: int = 100,
        **settings: Any,
    ) -> None:
        _check_scheduler(scheduler, optimizer)
        if not (scaler is None or isinstance(scaler, GradScaler)):
            raise ArgumentError(f"scaler must be a torch.amp.GradScaler or None, not a {type(scaler).__name__}")
        self._scheduler = None if isinstance(scheduler, ReduceLROnPlateau) else scheduler
        self._scheduled = 0
        self._checkpoint = None if checkpoint is None else os.fsdecode(abi.c_path(checkpoint))
        self._checkpoint_every = abi.c_integer(checkpoint_every, "checkpoint_every", range(1, 2**63))
        self._optimizer = ServerOptimizer(optimizer, "sync", model=model, **{"elastic": True, **settings})
        self._guard = optimizer.register_step_pre_hook(_refuse_step)
        self.store = self._optimizer.store
        self.replacement: bool = self.store.membership()["replacement"]
        """Whether this worker came to a running job: in place of one that was lost, or to make it larger."""
        self.present: list[int] = []
        """The ranks that began this step, in order. It is the same list on all of them."""
        self.step = 0
        """The number of steps that the job has taken."""
        self._newcomer = self.replacement
        self._too_late = False
        self._called_at: int | None = None
        self._saved_at: int | None = None
        self._scaling = Scaling(self.store, scaler, optimizer) if scaler and scaler.is_enabled() else None
        plateau = Plateau(self.store, scheduler) if isinstance(scheduler, ReduceLROnPlateau) else None
        self._loop_state = [state for state in (self._scaling, plateau) if state is not None]
        loss_scale.watch_scalers()
        self._start()
        # Whether the program is repeating, between loops, what it did before this process began.
        self._repeating = self.step > 0

    @property
    def rank(self) -> int:
        return self.store.rank

    @property
    def num_workers(self) -> int:
        """The most workers that the job may have, which never changes."""
        return self.store.num_workers

    @property
    def is_leader(self) -> bool:
        """True on one of the workers that began this step: the one that should log, and save the final model."""
        return not self._too_late and self.present[:1] == [self.rank]

    def steps(self, total: int) -> Iterator[int]:
        """Yields each step's number, from where the job is until it has taken `total`.

        After the loop's body it steps the optimizer and the scheduler, and clears the gradients.
        """
        total = abi.c_integer(total, "the number of steps", range(2**63))
        if self._newcomer:
            self._join()
        elif self._repeating:
            self._restore_loop_state()
        self._repeating = self.step > total
        # A replacement enters here at any step, so what the workers do together depends on nothing but the step.
        while True:
            if self._called_at != self.step:
                self._call_roll()
            if self.step >= total and self._too_late:
                return
            if self.step == total or self.step % self._checkpoint_every == 0:
                self._save()
            if self.step == total:
                self._confirm_leader()
            if self.step >= total:
                return
            self._too_late = False
            set_essential(False)
            self._optimizer.zero_grad()
            scaled_before = loss_scale.latest()
            yield self.step
            if self._scaling is None and loss_scale.latest() is not scaled_before:
                raise ArgumentError("the loss was scaled by a GradScaler that the job lacks; pass it as scaler=")
            self._take_step()

    def synchronize(self) -> None:
        """Replaces every worker's gradients with their mean. Call it in the loop, before reading or changing them."""
        self._optimizer.synchronize()

    def close(self) -> None:
        """Leaves the job, which goes on with the others. Exiting does too."""
        self._guard.remove()
        self._optimizer.close()

    def _start(self) -> None:
        counters = [np.array([0, 1], np.int64), np.array([-1], np.int64)]
        self.store.init([_PROGRESS, _ENDED_AT], counters)
        if self._checkpoint is not None and not self.replacement:
            # If only some workers see it, loading says so. Starting afresh would overwrite it.
            found = np.array([self._sees_checkpoint()], np.int32)
            if self.store.allreduce(found, "max")[0]:
                self._optimizer.load(self._checkpoint)
        # A replacement replays most of its schedule now, while nobody waits for it.
        self._catch_up()
        if not self.replacement:
            self._saved_at = self.step

    def _sees_checkpoint(self) -> bool:
        return self._checkpoint is not None and os.path.exists(os.path.join(self._checkpoint, _MANIFEST))

    def _join(self) -> None:
        self._optimizer.join()
        self._catch_up()
        # Training on from new weights would overwrite the checkpoint.
        if self.step == 0 and self._sees_checkpoint():
            raise PeerLostError(f"every worker was lost before it had loaded {self._checkpoint!r}; start the job again")

    def _catch_up(self) -> None:
        total, contributors = self.store.pull(_PROGRESS)
        self.step = int(total // contributors)
        self._follow_schedule()
        self._restore_loop_state()

    def _restore_loop_state(self) -> None:
        for state in self._loop_state:
            state.restore()

    def _follow_schedule(self) -> None:
        """Steps one by one, since a closed form would round differently from the workers that never stopped."""
        if self._scheduler is None:
            return
        if getattr(self._scheduler, "last_epoch", self._scheduled) != self._scheduled:
            raise ArgumentError("the job steps the scheduler itself; remove scheduler.step() from the loop")
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", r".*`optimizer\.step\(\)`")
            for _ in range(self._scheduled, self.step):
                self._scheduler.step()
        self._scheduled = max(self._scheduled, self.step)

    def _call_roll(self) -> None:
        roll = np.full(self.num_workers, _ABSENT, np.int32)
        roll[self.rank] = _NEWCOMER if self._newcomer else _VETERAN
        self.store.allreduce(roll, "max")
        self.present = np.flatnonzero(roll).tolist()
        is_veteran = not self._newcomer
        self._called_at, self._newcomer = self.step, False
        if _NEWCOMER in roll:
            self._optimizer._buffers.share()
            equalize(self.store, self._optimizer._buffers.other_parameters(), priority=is_veteran)
        if _VETERAN not in roll:
            self._too_late = int(self.store.pull(_ENDED_AT)[0]) == self.step

    def _confirm_leader(self) -> None:
        """Ends the loop with one leader, whose failure from now on fails the job, since no other would do its work."""
        while True:
            leader = self.present[0]
            if leader == self.rank:
                set_essential(True)
                ended_at = np.array([self.step], np.int64)
                self.store.set_optimizer_state(_ENDED_AT, {"class": "", "steps": 0, "planes": {}}, ended_at)
            self._call_roll()
            if self.present[0] == leader:
                return

    def _take_step(self) -> None:
        pushes = [state.agree() for state in self._loop_state]
        pushes.append(self.store.push_async(_PROGRESS, np.array([self.step + 1, 1], np.int64)))
        if self._scaling is None:
            self._optimizer.step()
        else:
            self._scaling.step(self._optimizer)
        for push in pushes:
            push.wait()
        self.step += 1
        self._follow_schedule()

    def _save(self) -> None:
        if self._checkpoint is not None and self._saved_at != self.step:
            self._optimizer.save(self._checkpoint)
            self._saved_at = self.step


def _check_scheduler(scheduler: LRScheduler | None, optimizer: Optimizer) -> None:
    if scheduler is None:
        return
    if not isinstance(scheduler, LRScheduler):
        raise ArgumentError(
            f"a replacement could not replay {type(scheduler).__name__}; "
            "use a scheduler of torch.optim.lr_scheduler, such as LambdaLR"
        )
    if scheduler.optimizer is not optimizer or getattr(scheduler, "last_epoch", 0) != 0:
        raise ArgumentError("the scheduler must be a new one, made from the optimizer that is passed with it")


def _refuse_step(*_: object) -> NoReturn:
    raise ArgumentError(
        "the job steps the optimizer itself, on the servers; "
        "remove optimizer.step(), or scaler.step() and scaler.update(), from the loop"
    )
