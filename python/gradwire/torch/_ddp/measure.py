"""Measures how much of a training step is communication, and how much of that gradwire removes."""

# No `from __future__ import annotations`: DistributedDataParallel compares a hook's annotations as objects.

import copy
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from gradwire._binding import abi, cuda
from gradwire.bench import Timing, format_seconds, format_table
from gradwire.errors import ArgumentError
from gradwire.torch._backend.group import BACKEND

Step = Callable[[], object]


@dataclass(frozen=True)
class Measurement:
    """Seconds a step on the slowest rank. Print it for a table and a verdict."""

    gloo: Timing
    gradwire: Timing
    no_exchange: Timing

    @property
    def speedup(self) -> float:
        return self.gloo.median / self.gradwire.median

    @property
    def removed(self) -> float | None:
        """The share of Gloo's added time that gradwire removes. None if what Gloo adds is within the noise."""
        if self.gloo.lower_quartile <= self.no_exchange.upper_quartile:
            return None
        return (self.gloo.median - self.gradwire.median) / (self.gloo.median - self.no_exchange.median)

    def __str__(self) -> str:
        rows = [["", *Timing.HEADINGS, "added by exchange"]]
        for name, timing in (("Gloo", self.gloo), ("gradwire", self.gradwire)):
            added = timing.median - self.no_exchange.median
            rows.append([name, *timing.cells(), format_seconds(added) if added > 0 else "within noise"])
        rows.append(["no exchange", *self.no_exchange.cells(), ""])
        if self.removed is None:
            verdict = "The time that Gloo adds is within the noise, so a faster exchange would not show."
        elif self.removed <= 0:
            verdict = f"gradwire does not help here: it runs at {self.speedup:.2f}x Gloo's speed."
        else:
            verdict = f"gradwire removes {self.removed:.0%} of the time that Gloo adds: {self.speedup:.2f}x as fast."
        return f"{format_table(rows)}\n{verdict}"


def measure_ddp(
    model: nn.Module,
    make_step: Callable[[DistributedDataParallel], Step],
    *,
    rounds: int = 8,
    steps: int = 3,
    **ddp_options: Any,
) -> Measurement:
    """Times three copies of `model` in turn: on Gloo, on gradwire, and with a hook that exchanges nothing.

    Every rank calls it, after init_process_group, and all get the same result. `make_step` gets each wrapped copy, in
    that order, and returns a function that trains it for one step. Each round times `steps` steps of every copy.
    """
    rounds = abi.c_integer(rounds, "rounds", range(1, 2**31))
    steps = abi.c_integer(steps, "steps", range(2, 2**31))
    if not dist.is_initialized():
        raise ArgumentError("measure_ddp needs a job; call torch.distributed.init_process_group first")
    if isinstance(model, DistributedDataParallel):
        raise ArgumentError("measure_ddp wraps the model itself; pass model.module")
    gloo, ours = dist.new_group(backend="gloo"), dist.new_group(backend=BACKEND)
    assert isinstance(gloo, dist.ProcessGroup) and isinstance(ours, dist.ProcessGroup)
    try:
        copies = [
            DistributedDataParallel(copy.deepcopy(model), process_group=group, **ddp_options)
            for group in (gloo, ours, gloo)
        ]
        copies[-1].register_comm_hook(None, _keep_local)
        contenders = [make_step(wrapped) for wrapped in copies]
        if not all(map(callable, contenders)):
            raise ArgumentError("make_step must return a function that runs one step, and not run it")
        seconds = torch.tensor(_take_turns(contenders, rounds, steps, gloo), dtype=torch.float64, device="cpu")
        dist.all_reduce(seconds, dist.ReduceOp.MAX, gloo)
    finally:
        dist.destroy_process_group(ours)
        dist.destroy_process_group(gloo)
    return Measurement(*(Timing.of(first, samples) for first, *samples in seconds.tolist()))


def _take_turns(contenders: list[Step], rounds: int, steps: int, group: dist.ProcessGroup) -> list[list[float]]:
    """Each contender's first time, then its samples. Turns make a noisy moment fall on all alike."""
    seconds = [[_time(step, group)] for step in contenders]
    for first in range(rounds):
        for turn in range(first, first + len(contenders)):
            index = turn % len(contenders)
            # Not counted: the last contender has emptied the caches, and the second step of all rebuilds the buckets.
            contenders[index]()
            seconds[index] += [_time(contenders[index], group) for _ in range(steps)]
    return seconds


def _time(step: Step, group: dist.ProcessGroup) -> float:
    _await_device()
    dist.barrier(group)
    started = time.perf_counter()
    step()
    _await_device()
    return time.perf_counter() - started


def _await_device() -> None:
    if torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        torch.cuda.synchronize()


def _keep_local(state: object, bucket: dist.GradBucket) -> Future[torch.Tensor]:
    done: Future[torch.Tensor] = Future(devices=cuda.devices_of([bucket.buffer()]))
    done.set_result(bucket.buffer())
    return done
