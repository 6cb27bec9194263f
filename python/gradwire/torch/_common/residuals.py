"""Puts codecs' residuals in an optimizer's state_dict, and takes them from one that is loaded.

Nothing here waits for another rank, since scripts often call state_dict or load_state_dict on some ranks only.
"""

from __future__ import annotations

import gc
import warnings
import weakref
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer

from gradwire._binding.batch import Key
from gradwire.errors import ArgumentError, Error, MismatchError
from gradwire.torch._common.codecs import Codecs

T = TypeVar("T")
KeyOf = Callable[[Tensor], Key | None]

# An entry of the first parameter group. Any torch optimizer keeps it when it loads a state_dict, so the residuals
# survive a load that comes before the optimizer is wrapped, or before a hook has met it.
ENTRY = "gradwire_residuals"


def parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def live_objects(parameter: Tensor) -> list[object]:
    """For code that is given a parameter, but not the model or the optimizers that hold it. It is slow."""
    found = gc.get_objects()
    if not any(each is parameter for each in found):
        # The program has called gc.freeze, which hides objects.
        gc.unfreeze()
        found = gc.get_objects()
        gc.freeze()
    return found


def instances(objects: list[Any], kind: type[T]) -> list[T]:
    # isinstance would run the code of proxies, and fail on dead ones.
    return [each for each in objects if issubclass(type(each), kind)]


def optimizers_of(objects: list[object], parameters: Container[Tensor]) -> list[Optimizer]:
    """Leaves out those that only wrap another, and so never made hooks of their own."""
    return [
        optimizer
        for optimizer in instances(objects, Optimizer)
        if {"param_groups", "_optimizer_state_dict_post_hooks"} <= vars(optimizer).keys()
        and any(parameter in parameters for parameter in parameters_of(optimizer))
    ]


def _keys(parameters: Sequence[Tensor], key_of: KeyOf) -> dict[int, Key]:
    return {position: key for position, parameter in enumerate(parameters) if (key := key_of(parameter)) is not None}


def _describe(parameter: Tensor, codecs: Codecs) -> str:
    return f"{parameter.dtype} {tuple(parameter.shape)}, by {codecs.exchange}"


def read_residuals(codecs: Codecs, parameters: Sequence[Tensor], key_of: KeyOf) -> dict[str, Any] | None:
    """Like torch's own state, they are numbered by position in the optimizer. None if no parameter has a key."""
    keys = _keys(parameters, key_of)
    if not keys:
        return None
    return {
        str(position): {
            "for": _describe(parameters[position], codecs),
            "scale": codecs.residual_scale,
            "data": torch.from_numpy(np.frombuffer(data, np.uint8).copy()),
        }
        for position, data in zip(keys, codecs.residuals(list(keys.values())), strict=True)
    }


def write_residuals(
    codecs: Codecs, parameters: Sequence[Tensor], key_of: KeyOf, saved: Mapping[str, Any]
) -> dict[str, Any]:
    """Returns the entries of the parameters that have no key."""
    left, residuals, scale = dict(saved), {}, codecs.residual_scale
    for position, key in _keys(parameters, key_of).items():
        entry = left.pop(str(position), None)
        if entry is None:
            continue
        if entry["data"].numel() and entry["for"] != (own := _describe(parameters[position], codecs)):
            raise MismatchError(
                f"the state_dict's residual of parameter {position} is for {entry['for']}, and not {own}; resume with "
                f"the same parameters and wrapper, or else delete state_dict['param_groups'][0][{ENTRY!r}]"
            )
        residuals[key] = entry["data"].cpu().numpy().tobytes()
        scale = entry["scale"]
    codecs.restore(residuals)
    codecs.residual_scale = scale
    return left


class Carrier:
    """Hooks one optimizer for as long as it is kept. `codecs` is called only if a parameter has a key.

    An optimizer over several models has one for each, so each leaves the others' parameters alone.
    """

    def __init__(self, optimizer: Optimizer, codecs: Callable[[], Codecs], key_of: KeyOf) -> None:
        self._optimizer = weakref.ref(optimizer)
        self._codecs = codecs
        self._key_of = key_of
        self.take_loaded()
        # The optimizer must not keep a model's store open.
        own = weakref.proxy(self)
        for hook in (
            optimizer.register_state_dict_post_hook(lambda optimizer, state: own._save(optimizer, state)),
            optimizer.register_load_state_dict_post_hook(lambda _: own.take_loaded()),
        ):
            weakref.finalize(self, hook.remove).atexit = False

    def take_loaded(self) -> None:
        """Moves the residuals that load_state_dict has left in the optimizer to the store."""
        optimizer = self._optimizer()
        if optimizer is None or ENTRY not in optimizer.param_groups[0]:
            return
        group, parameters = optimizer.param_groups[0], parameters_of(optimizer)
        if _keys(parameters, self._key_of):
            saved = group.pop(ENTRY)
            if left := write_residuals(self._codecs(), parameters, self._key_of, saved):
                group[ENTRY] = left

    def _save(self, optimizer: Optimizer, state: dict[str, Any]) -> None:
        parameters = parameters_of(optimizer)
        if not _keys(parameters, self._key_of):
            return
        codecs, group = self._codecs(), state["param_groups"][0]
        try:
            group[ENTRY] = {**group.get(ENTRY, {}), **(read_residuals(codecs, parameters, self._key_of) or {})}
        except Error as failure:
            if isinstance(failure, ArgumentError) and not codecs.store._customer.closed:
                raise
            # The residuals ended with the job. The rest must still be saved, as by a handler for a lost peer.
            warnings.warn(f"this state_dict lacks the codecs' residuals: {failure}", stacklevel=4)


def carry_residuals(optimizer: Optimizer, codecs: Codecs, key_of: KeyOf) -> Carrier:
    return Carrier(optimizer, lambda: codecs, key_of)
