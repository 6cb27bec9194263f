"""Translates MXNet's optimizers to the servers' classes, and their state to and from MXNet's own format."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import mxnet as mx
import numpy as np

from gradwire import optim
from gradwire._binding import abi
from gradwire._binding.batch import Key
from gradwire.errors import ArgumentError
from gradwire.mxnet._engine import Form
from gradwire.store import Store

# The servers' class and its settings.
Settings = tuple[str, dict[str, float]]


class _Class(NamedTuple):
    name: str
    # The servers' settings beyond the common ones. They are the optimizer's attributes too.
    settings: tuple[str, ...]
    # The servers' planes, in the order of MXNet's state.
    planes: tuple[str, ...]


_CLASSES = {
    mx.optimizer.SGD: _Class("mxnet.sgd", ("momentum",), ("mom",)),
    mx.optimizer.NAG: _Class("mxnet.nag", ("momentum",), ("mom",)),
    mx.optimizer.Adam: _Class("mxnet.adam", ("beta1", "beta2", "epsilon", "begin_num_update"), ("mean", "var")),
    mx.optimizer.AdaGrad: _Class("mxnet.adagrad", ("eps",), ("history",)),
    mx.optimizer.RMSProp: _Class(
        "mxnet.rmsprop", ("gamma1", "gamma2", "epsilon", "centered", "clip_weights"), ("n", "g", "delta")
    ),
    mx.optimizer.Ftrl: _Class("mxnet.ftrl", ("lamda1", "beta"), ("z", "n")),
}
_ATTRIBUTES = {"eps": "float_stable_eps"}
_BOUNDS = ("clip_gradient", "clip_weights")
# These put the master copy after their state, and the others before.
_MASTER_LAST = (mx.optimizer.SGD, mx.optimizer.NAG)


def runs_on_servers(optimizer: object) -> bool:
    """A subclass may have changed the formula, so it is never taken for its base."""
    return type(optimizer) in _CLASSES


def is_deterministic(optimizer: object) -> bool:
    """Whether every worker surely gets the same weights from it. Any class but MXNet's own may draw random numbers."""
    kind = type(optimizer)
    return kind.__module__.startswith("mxnet.optimizer.") and kind is not mx.optimizer.SGLD


def is_lazy(optimizer: Any, weight: Form, sparse_weight: bool) -> bool:
    """Whether MXNet leaves alone the rows that a row_sparse gradient lacks. Otherwise it takes them for zeros."""
    kind, precise = type(optimizer), _keeps_master(optimizer, weight)
    if kind is mx.optimizer.SGD:
        return bool(optimizer.lazy_update) and not precise
    if kind is mx.optimizer.NAG:
        return not optimizer.momentum and not precise
    if kind is mx.optimizer.Adam:
        return bool(optimizer.lazy_update)
    return kind is mx.optimizer.AdaGrad or (kind is mx.optimizer.Ftrl and sparse_weight)


def refusal(updater: object) -> ArgumentError:
    kind = updater if hasattr(updater, "__qualname__") else type(updater)
    return ArgumentError(
        f"the servers do not have the optimizer {kind.__module__}.{getattr(kind, '__qualname__', '')}, and in async "
        f"mode it cannot run on the workers; use one of MXNet's {', '.join(known.__name__ for known in _CLASSES)} "
        "(not a subclass), or a dist_sync store"
    )


def settings_for(optimizer: Any, key: Key | None) -> Settings:
    """The settings as they are now, with the schedule and the key's multipliers applied."""
    kind = _CLASSES[type(optimizer)]
    given = {"lr": optimizer._get_lr(key), "wd": optimizer._get_wd(key)}
    for name in ("rescale_grad", "clip_gradient", *kind.settings):
        value = getattr(optimizer, _ATTRIBUTES.get(name, name))
        # To MXNet's kernels, a negative bound is none.
        given[name] = max(value or 0, 0) if name in _BOUNDS else value
    return kind.name, {
        name: value if type(value) is float else optim.to_number(value, f"the optimizer's {name}")
        for name, value in given.items()
    }


def configure(store: Store, settings: Settings | None, keys: Sequence[Key]) -> None:
    """Applies from the keys' next push. With no keys, it only has the library judge the settings."""
    name, values = settings or (None, {})
    store._configure(abi.library().gw_set_optimizer, keys, name, tuple(values.items()))


def export_state(optimizer: Any, key: Key, weight: Form, sparse_weight: bool, planes: Mapping[str, Any]) -> Any:
    """What MXNet's Updater would hold for the key."""
    precise = _keeps_master(optimizer, weight)
    stype = "row_sparse" if sparse_weight else "default"
    template = optimizer.create_state(key, mx.nd.zeros((1,), None, np.float32 if precise else weight.dtype, stype))
    slots = [
        _to_mxnet(
            planes[name] if name in planes else np.zeros(weight.shape), Form(weight.shape, slot.dtype), slot.stype
        )
        for name, slot in zip(_CLASSES[type(optimizer)].planes, _as_tuple(template), strict=False)
    ]
    state = tuple(slots) if isinstance(template, tuple) else next(iter(slots), None)
    if not precise:
        return state
    master = _to_mxnet(planes["master"], Form(weight.shape, np.dtype(np.float32)), stype)
    return (state, master) if isinstance(optimizer, _MASTER_LAST) else (master, state)


def _to_mxnet(plane: Any, form: Form, stype: str) -> Any:
    array = mx.nd.array(plane.reshape(form.shape), mx.cpu(), form.dtype)
    return array if stype == "default" else with_every_row(array)


def with_every_row(dense: Any) -> Any:
    """MXNet's sparse optimizers need every row to be present, and tostype would drop those of zeros."""
    return mx.nd.sparse.row_sparse_array((dense, np.arange(len(dense))), dense.shape, mx.cpu(), dense.dtype)


def import_state(optimizer: Any, key: Key, weight: Form, state: Any, steps: int) -> dict[str, Any]:
    """The reverse of export_state, in the form that Store.set_optimizer_state takes."""
    kind, planes = _CLASSES[type(optimizer)], {}
    if _keeps_master(optimizer, weight) and isinstance(state, tuple) and len(state) == 2:
        state, planes["master"] = state if isinstance(optimizer, _MASTER_LAST) else state[::-1]
    slots, wanted = _as_tuple(state), _as_tuple(optimizer.create_state(key, mx.nd.zeros(1)))
    planes.update(zip(kind.planes, slots, strict=False))
    if len(slots) != len(wanted) or any(getattr(plane, "shape", None) != weight.shape for plane in planes.values()):
        raise ArgumentError(
            f"the saved state of key {key!r} does not fit {type(optimizer).__name__} on {weight}; "
            "load it into the model and optimizer that saved it"
        )
    dtype = np.float64 if weight.dtype == np.float64 else np.float32
    arrays = {name: plane.asnumpy().astype(dtype, copy=False) for name, plane in planes.items()}
    return {"class": kind.name, "steps": steps, "planes": arrays}


def made_by(optimizer: Any, state: Mapping[str, Any]) -> bool:
    return bool(state["class"] == _CLASSES[type(optimizer)].name)


def _keeps_master(optimizer: Any, weight: Form) -> bool:
    return bool(optimizer.multi_precision and weight.dtype == np.float16)


def _as_tuple(state: Any) -> tuple[Any, ...]:
    return state if isinstance(state, tuple) else () if state is None else (state,)
