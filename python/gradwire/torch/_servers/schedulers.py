"""Gives an optimizer the learning rates of a scheduler that the program has resumed.

torch restores the rates with the optimizer's state_dict, and a scheduler's own load_state_dict leaves them alone. A
store's checkpoint has no such state_dict, so without this a resumed schedule would start again from its first rate.
"""

from __future__ import annotations

from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from gradwire.torch._common.residuals import instances, live_objects, parameters_of


def follow_scheduler(optimizer: Optimizer, rates_at_load: list[float]) -> None:
    """A rate that the program has set since the load stays, and so do all under a new schedule."""
    scheduler = _scheduler_of(optimizer)
    if scheduler is None or getattr(scheduler, "last_epoch", None) == 0:
        return
    for group, at_load, latest in zip(optimizer.param_groups, rates_at_load, scheduler.get_last_lr(), strict=False):
        if float(group["lr"]) == at_load:
            group["lr"] = latest.clone() if isinstance(latest, Tensor) else latest


def _scheduler_of(optimizer: Optimizer) -> LRScheduler | None:
    """An optimizer does not know its schedulers. Of several, this is the outermost that has come furthest."""
    found = [
        scheduler
        for scheduler in instances(live_objects(parameters_of(optimizer)[0]), LRScheduler)
        # It may have been made for the optimizer that this one took over, whose groups are the same objects.
        if "_last_lr" in vars(scheduler) and scheduler.optimizer.param_groups[0] is optimizer.param_groups[0]
    ]
    inner = [part for scheduler in found for part in getattr(scheduler, "_schedulers", ())]
    outermost = [scheduler for scheduler in found if scheduler not in inner]
    return max(outermost, key=lambda scheduler: getattr(scheduler, "last_epoch", 0), default=None)
