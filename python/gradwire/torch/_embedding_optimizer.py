"""The torch optimizer for embeddings whose weights are on the servers."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.join import Join, Joinable, JoinHook
from torch.optim import Optimizer

from gradwire import optim
from gradwire.errors import ArgumentError
from gradwire.torch._server_state import settings_of
from gradwire.torch._table import Table
from gradwire.torch.embedding import store_of, tables_in


class EmbeddingOptimizer(Optimizer, Joinable):
    """Has the servers apply `optimizer`, one of gradwire.optim's, to every Embedding and EmbeddingBag in `model`.

    `model` may also be a list of modules, or of groups such as {"params": module, "lr": 0.1}. In a sync store every
    rank calls step equally often, and the servers step on the ranks' mean gradient.
    """

    # GradScaler then calls step whatever it found, and step can refuse on every rank alike.
    _step_supports_amp_scaling = True

    def __init__(self, model: nn.Module | Iterable[nn.Module | dict[str, Any]], optimizer: optim.Optimizer) -> None:
        optim.to_settings(optimizer)  # Refuses what the servers do not have.
        self._kind = type(optimizer)
        self._tables: dict[Tensor, Table] = {}
        names = [field.name for field in dataclasses.fields(optimizer) if field.compare and field.name != "average"]
        items = list(model) if isinstance(model, Iterable) and not isinstance(model, nn.Module) else [model]
        groups: Any = items if items and all(isinstance(item, dict) for item in items) else [{"params": items}]
        Optimizer.__init__(self, groups, {name: getattr(optimizer, name) for name in names})
        Joinable.__init__(self)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """The group's "params" are a model or a list of modules."""
        tables = tables_in(param_group["params"])
        together = [*self._tables.values(), *tables]
        self.store = store_of(together)
        if len({table.name for table in together}) < len(together):
            raise ArgumentError("a table appears twice; to share one, use one module in both places, in one group")
        self._apply_settings({**self.defaults, **param_group}, tables)
        super().add_param_group({**param_group, "params": [table.anchor for table in tables]})
        for table in tables:
            self._tables[table.anchor] = table
            table.has_optimizer = True

    def step(self, closure: Callable[[], Any] | None = None, *, scaler: torch.amp.GradScaler | None = None) -> Any:
        """Pushes the gradients since the last step, which uses them up, and starts the prefetches.

        It waits for no other rank, unless the loss was scaled by `scaler`: then all skip the step if one overflowed.
        """
        if hasattr(self, "found_inf"):
            del self.found_inf  # GradScaler removes it only after a step that returns.
            raise ArgumentError(
                "scaler.step(optimizer) would see this rank's overflows alone, and the ranks' scales would drift "
                "apart; for an EmbeddingOptimizer, call optimizer.step(scaler=scaler)"
            )
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        Join.notify_join_context(self)
        for group in self.param_groups:
            self._apply_settings(group, [self._tables[anchor] for anchor in group["params"]])
        if scaler is None or not scaler.is_enabled():
            self._exchange(1.0)
        else:
            self._drop_if_overflowed(scaler)
            self._exchange(scaler.get_scale())
        return loss

    def zero_grad(self, set_to_none: bool = True) -> None:
        for table in self._tables.values():
            table.drop_gradients()

    def join_hook(self, **keywords: Any) -> JoinHook:
        return _StepWithoutGradients(self)

    @property
    def join_device(self) -> torch.device:
        return torch.device("cpu")

    @property
    def join_process_group(self) -> Any:
        return dist.group.WORLD

    def _apply_settings(self, group: dict[str, Any], tables: list[Table]) -> None:
        settings = settings_of(self._kind, group, average=self.store.type != "dist_async")
        self.store.set_optimizer(settings, [table.name for table in tables])

    def _drop_if_overflowed(self, scaler: torch.amp.GradScaler) -> None:
        overflowed = torch.tensor(float(any(table.has_overflowed() for table in self._tables.values())), device="cpu")
        if self.store.type != "dist_async":
            self.store.allreduce(overflowed, "max", "embeddings overflowed")
        if overflowed:
            self.zero_grad()
        # The scaler learns of an overflow only by finding one in a gradient.
        anchor = next(iter(self._tables))
        anchor.grad = torch.full_like(anchor, math.inf if overflowed else 0)
        scaler.unscale_(self)
        anchor.grad = None

    def _exchange(self, scale: float) -> None:
        pushes = [table.push(scale) for table in self._tables.values()]
        try:
            # Tables that this rank did not use count it as zeros, and those that no rank used are not stepped.
            if self.store.type != "dist_async":
                self.store.send_barrier()
        finally:
            for table in self._tables.values():
                table.end_step()
        for push in filter(None, pushes):
            push.wait()


class _StepWithoutGradients(JoinHook):
    """Lets the others' rounds close after this rank has run out of batches."""

    def __init__(self, optimizer: EmbeddingOptimizer) -> None:
        self._optimizer = optimizer

    def main_hook(self) -> None:
        self._optimizer.zero_grad()
        self._optimizer._exchange(1.0)
