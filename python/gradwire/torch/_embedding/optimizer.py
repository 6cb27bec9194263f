"""The torch optimizer for embeddings whose weights are on the servers."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.join import Joinable, JoinHook
from torch.optim import Optimizer

from gradwire import optim
from gradwire.errors import ArgumentError
from gradwire.store import Handle
from gradwire.torch._common import loss_scale
from gradwire.torch._common.untraced import untraced
from gradwire.torch._embedding import exchange
from gradwire.torch._embedding.clipping import clip_on_worker
from gradwire.torch._embedding.joining import Call, Joining
from gradwire.torch._embedding.modules import store_of, tables_in
from gradwire.torch._embedding.placeholder import USE_THE_SCALER_KEYWORD
from gradwire.torch._embedding.table import Table, check_shared_by_all
from gradwire.torch._servers.optimizer_state import settings_of

_HAS_SERVER_STATE = "has_server_state"


@untraced
class EmbeddingOptimizer(Optimizer, Joinable, loss_scale.UnscalesItself):
    """Has the servers apply `optimizer`, one of gradwire.optim's, to every Embedding and EmbeddingBag in `model`.

    `model` may also be a list of modules, or of groups such as {"params": module, "lr": 0.1}. In a sync store every
    rank calls step equally often, and the servers step on the ranks' mean gradient.
    """

    # A scaler that has methods of its own then calls step whatever it found, and step can refuse on every rank alike.
    _step_supports_amp_scaling = True
    _takes_placeholders = True

    def __init__(self, model: nn.Module | Iterable[nn.Module | dict[str, Any]], optimizer: optim.Optimizer) -> None:
        optim.to_settings(optimizer)  # Refuses what the servers do not have.
        self._kind = type(optimizer)
        self._tables: list[Table] = []
        # A scaler knows an optimizer by its id, so this one lives as long as we do.
        self._overflow_carrier = torch.optim.SGD([{"params": []}])
        self._is_unscaled = False
        self._awaits_server_state = False
        # The last step's calls. The next step waits for them, so a rank holds the gradients of two steps at most.
        self._in_flight: list[Handle[None]] = []
        loss_scale.watch_scalers()
        names = [field.name for field in dataclasses.fields(optimizer) if field.compare and field.name != "average"]
        items = list(model) if isinstance(model, Iterable) and not isinstance(model, nn.Module) else [model]
        groups: Any = items if items and all(isinstance(item, dict) for item in items) else [{"params": items}]
        Optimizer.__init__(self, groups, {name: getattr(optimizer, name) for name in names})
        Joinable.__init__(self)
        # Where the job outlives a worker, a step that has returned must count even if that worker then dies.
        self._sends_in_background = self.store.type != "dist_async" and not self.store.membership()["elastic"]

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """The group's "params" are a model or a list of modules."""
        tables = tables_in(param_group["params"])
        together = [*self._tables, *tables]
        if copies := [table.name for table in tables if table.is_copy]:
            raise ArgumentError(
                f"the tables {copies} are copies that only this process has; to train them, "
                "make new modules on every rank and load the copy's state_dict() into those"
            )
        self.store = store_of(together)
        if len({table.name for table in together}) < len(together):
            raise ArgumentError("a table appears twice; to share one, use one module in both places, in one group")
        self._apply_settings({**self.defaults, **param_group}, tables)
        super().add_param_group({**param_group, "params": [table.placeholder for table in tables]})
        if not self._tables:
            resume = functools.partial(exchange.end_step, self._tables)
            self._joining = Joining(self, self.store, self._push_nothing, resume)
        for table in tables:
            self._tables.append(table)
            table.has_optimizer = True
            table.joining = self._joining

    def step(self, closure: Callable[[], Any] | None = None, *, scaler: torch.amp.GradScaler | None = None) -> Any:
        """Pushes the gradients since the last step, which uses them up, and starts the prefetches.

        It waits for no other rank, unless the loss was scaled by `scaler`: then all skip the step if one overflowed.
        """
        if hasattr(self, "found_inf"):
            del self.found_inf  # GradScaler removes it only after a step that returns.
            raise ArgumentError(USE_THE_SCALER_KEYWORD)
        check_shared_by_all(self.store)
        self._check_resumed_whole()
        loss = None
        if closure is not None:
            with torch.enable_grad():
                loss = closure()
        for group in self.param_groups:
            self._apply_settings({**self.defaults, **group}, [placeholder.table for placeholder in group["params"]])
        if scaler is not None and scaler.is_enabled() and not self._was_unscaled_by(scaler):
            self._unscale_by(scaler)
        self._is_unscaled = False
        if self.store.type == "dist_async":
            self._clip_on_worker()
        self._joining.announce(Call.STEP)
        self._exchange()
        self._awaits_server_state = False
        return loss

    def state_dict(self) -> dict[str, Any]:
        """The groups' settings. The state of the rows, such as momentum, is in what save_embeddings writes."""
        keeps_state = self._kind is not optim.SGD or any(group["momentum"] for group in self.param_groups)
        has_stepped = self._awaits_server_state or any(table.has_stepped for table in self._tables)
        return {**super().state_dict(), _HAS_SERVER_STATE: keeps_state and has_stepped}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self._awaits_server_state = bool(state_dict.get(_HAS_SERVER_STATE))

    def zero_grad(self, set_to_none: bool = True) -> None:
        for table in self._tables:
            table.gradient.drop()
            table.clipped_at_scale = None

    def join_hook(self, **keywords: Any) -> JoinHook:
        self._joining.is_in_use = True
        return self._joining

    @property
    def join_device(self) -> torch.device:
        return torch.device("cpu")

    @property
    def join_process_group(self) -> Any:
        return dist.group.WORLD

    def _apply_settings(self, group: dict[str, Any], tables: list[Table]) -> None:
        if self.store.type == "dist_async":
            optim.check_max_grad_norm(group["max_grad_norm"])
            group = {**group, "max_grad_norm": None}
        settings = settings_of(self._kind, group, average=self.store.type != "dist_async")
        self.store.set_optimizer(settings, [table.name for table in tables])

    def _check_resumed_whole(self) -> None:
        partial = [table.name for table in self._tables if table.loaded_by == {"load_state_dict"}]
        if self._awaits_server_state and partial:
            raise ArgumentError(
                f"the state_dicts restored the rows of {partial} and the settings of {self._kind.__name__}, but its "
                "state was on the servers; resume with save_embeddings and load_embeddings, or to start that state "
                "afresh, do not load this optimizer's state_dict"
            )

    def _check_scaled_step(self, scale: float) -> None:
        for table in self._tables:
            if table.gradient.was_clipped or table.clipped_at_scale not in (None, scale):
                raise ArgumentError(
                    f"the gradient of the table {table.name!r} was clipped while it was still scaled; "
                    "call scaler.unscale_ on this optimizer first, "
                    "or gradwire.torch.clip_grad_norm_(model.parameters(), max_norm, scaler=scaler)"
                )

    def _unscale_by(self, scaler: torch.amp.GradScaler) -> None:
        """Every rank calls it. If one has a gradient that overflowed, all discard theirs."""
        scale = scaler.get_scale()
        self._check_scaled_step(scale)
        here = any(not table.gradient.is_finite() for table in self._tables)
        overflowed = bool(self._joining.announce(Call.OVERFLOW, here)[0])
        _tell(scaler, self._overflow_carrier, overflowed)
        if overflowed:
            self.zero_grad()
        for table in self._tables:
            table.gradient.unscale(scale)
        self._is_unscaled = True

    def _was_unscaled_by(self, scaler: torch.amp.GradScaler) -> bool:
        """The program may have left out the step after that. The scaler's update has then forgotten the carrier."""
        return self._is_unscaled and id(self._overflow_carrier) in scaler._per_optimizer_states

    def _clip_on_worker(self) -> None:
        limits = {}
        for group in self.param_groups:
            settings = {**self.defaults, **group}
            if settings["max_grad_norm"] is not None:
                for placeholder in group["params"]:
                    limits[placeholder.table] = settings["max_grad_norm"], settings["rescale_grad"]
        clip_on_worker(limits)

    def _push_nothing(self) -> None:
        self.zero_grad()
        if (push := exchange.push(self.store, self._tables)) is not None:
            push.wait()

    def _exchange(self) -> None:
        push = exchange.push(self.store, self._tables)
        try:
            # Tables that this rank did not use count it as zeros, and those that no rank used are not stepped.
            barrier = None if self.store.type == "dist_async" else self.store._send_barrier_async()
        finally:
            exchange.end_step(self._tables)
        awaited = [call for call in (barrier, push) if call is not None]
        if self._sends_in_background:
            awaited, self._in_flight = self._in_flight, awaited
        for call in awaited:
            call.wait()


def _tell(scaler: torch.amp.GradScaler, carrier: Optimizer, overflowed: bool) -> None:
    """A scaler learns of an overflow only by finding one in an optimizer's gradients.

    The gradient must be on the scaler's own device. For one on the CPU, a CUDA scaler copies its flag there without
    waiting, and that copy lands on top of the finding.
    """
    if scaler._scale is None:
        scaler.scale(torch.zeros((), device=scaler._device))  # This rank has had no loss to scale yet.
    assert scaler._scale is not None
    parameter = torch.zeros_like(scaler._scale)
    parameter.grad = torch.full_like(parameter, math.inf if overflowed else 0)
    carrier.param_groups[0]["params"] = [parameter]
    scaler.unscale_(carrier)
