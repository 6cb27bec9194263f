"""Copies a key's optimizer state from the servers, and back."""

from __future__ import annotations

import json
from collections.abc import Mapping
from typing import Any

from gradwire._binding import abi
from gradwire._binding.abi import View
from gradwire._binding.batch import Key, one_key
from gradwire._binding.customer import Customer
from gradwire._binding.memory import READ, WRITE, Loan, new_array
from gradwire.errors import ArgumentError

_VALUE = "value"
_MASTER = "master"
_ROW_WISE = "rowwise_adagrad"
_FIELDS = ("class", "steps", "planes")


def read(customer: Customer, key: Key) -> dict[str, Any]:
    library, key = abi.library(), one_key(key)

    def fill(planes: Mapping[str, Any]) -> None:
        loan = Loan()
        customer.tracker.run(loan, library.gw_read_state, customer.handle, key, *_lend(loan, key, planes, WRITE))

    # Reading nothing waits for this worker's earlier calls where Ctrl-C can end the wait. gw_state_info's cannot be.
    fill({})
    state: dict[str, Any] = json.loads(library.gw_state_info(customer.handle, key))
    dtype, shape = abi.key_info(customer.handle, key)
    plane_dtype = "float64" if dtype == "float64" else "float32"
    state_shape = shape[:-1] if state["class"] == _ROW_WISE else shape
    names = [name for name in state["planes"] or () if name != _VALUE]
    state["planes"] = {name: new_array(plane_dtype, shape if name == _MASTER else state_shape) for name in names}
    # Another thread may have pushed since the count above was read.
    steps = new_array("int64", ())
    fill({**state["planes"], "steps": steps})
    return state | {"steps": int(steps)}


def write(customer: Customer, key: Key, state: Mapping[str, Any], value: Any) -> None:
    if not (isinstance(state, Mapping) and set(_FIELDS) <= state.keys() and isinstance(state["planes"], Mapping)):
        raise ArgumentError(f"the state of key {key!r} must be a dict of {_FIELDS}, as optimizer_state returns")
    name = abi.c_string(state["class"], "a state's class") if state["class"] else None
    steps = abi.c_integer(state["steps"], "a state's steps", range(2**63))
    planes = state["planes"] if value is None else {**state["planes"], _VALUE: value}
    loan = Loan()
    arguments = one_key(key), name, steps, *_lend(loan, key, planes, READ)
    customer.tracker.run(loan, abi.library().gw_write_state, customer.handle, *arguments)


def _lend(loan: Loan, key: Key, planes: Mapping[str, Any], access: int) -> tuple[tuple[bytes, ...], list[View]]:
    names = tuple(abi.c_string(name, "a plane's name") for name in planes)
    views = []
    for name, plane in planes.items():
        try:
            views.append(loan.view(plane, access))
        except ArgumentError as refusal:
            raise ArgumentError(f"plane {name!r} of key {key!r} {refusal}") from refusal.__cause__
    return names, views
