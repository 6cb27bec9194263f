"""Translates a parameter's optimizer state between torch.optim's format and the servers'."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from gradwire import optim
from gradwire.errors import ArgumentError

MASTER = "master"

_PLANES = {
    "SGD": {"momentum_buffer"},
    "Adam": {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"},
    "AdamW": {"exp_avg", "exp_avg_sq", "max_exp_avg_sq"},
    "SparseAdam": {"exp_avg", "exp_avg_sq"},
    "Adagrad": {"sum"},
    "RMSprop": {"square_avg", "momentum_buffer", "grad_avg"},
}


def server_class(optimizer: object) -> type[optim.Optimizer]:
    name = type(optimizer).__name__
    if name not in _PLANES or type(optimizer) is not getattr(torch.optim, name):
        raise ArgumentError(
            f"the servers do not have the optimizer {type(optimizer).__module__}.{name}; pass an instance of "
            f"torch.optim's {', '.join(_PLANES)}, or step it on the workers with DistributedOptimizer"
        )
    kind: type[optim.Optimizer] = getattr(optim, name)
    return kind


def settings_of(kind: type[optim.Optimizer], group: Mapping[str, Any], average: bool) -> optim.Optimizer:
    """A snapshot: a scheduler changes a learning rate that is a tensor in place."""
    given = {field.name: group[field.name] for field in dataclasses.fields(kind) if field.name in group}
    return optim.from_settings(*optim.to_settings(kind(**{**given, "average": average})))


def to_torch(settings: optim.Optimizer, state: Mapping[str, Any], parameter: Tensor) -> dict[str, Tensor]:
    entry = {name: torch.from_numpy(plane) for name, plane in state["planes"].items()}
    if not state["steps"]:
        if not isinstance(settings, optim.Adagrad):
            return {}
        # torch makes Adagrad's state before the first step, and expects to find it.
        entry = {"sum": torch.full_like(parameter, settings.initial_accumulator_value)}
    if isinstance(settings, optim.SparseAdam):
        return {"step": state["steps"], **entry}
    return entry if isinstance(settings, optim.SGD) else {"step": torch.tensor(float(state["steps"])), **entry}


def from_torch(kind: type[optim.Optimizer], entry: Mapping[str, Any], parameter: Tensor, index: int) -> dict[str, Any]:
    planes = {name: plane for name, plane in entry.items() if name != "step" and plane is not None}
    for name, plane in planes.items():
        if name not in _PLANES[kind.__name__] | {MASTER}:
            raise ArgumentError(f"the state of parameter {index} has {name!r}, which {kind.__name__} does not keep")
        if not isinstance(plane, Tensor) or plane.shape != parameter.shape:
            raise ArgumentError(f"{name!r} of parameter {index} must be a tensor of shape {tuple(parameter.shape)}")
    dtype = torch.promote_types(parameter.dtype, torch.float32)
    planes = {name: plane.detach().to("cpu", dtype) for name, plane in planes.items()}
    # Master weights hold only for the 16-bit weights that they round to.
    if MASTER in planes and (dtype == parameter.dtype or not planes[MASTER].to(parameter).equal(parameter)):
        del planes[MASTER]
    # SGD counts no steps. All that matters is whether its momentum has begun.
    steps = int(entry.get("step", "momentum_buffer" in planes))
    return {"class": optim.to_settings(kind())[0], "steps": steps, "planes": planes}
