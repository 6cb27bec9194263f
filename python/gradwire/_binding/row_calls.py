"""The arguments of calls on rows and tables."""

from __future__ import annotations

import json
import numbers
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradwire._binding import abi, id_arrays
from gradwire._binding.abi import Layout, View
from gradwire._binding.batch import LISTS, Batch, Key, one_key
from gradwire._binding.customer import Customer
from gradwire._binding.memory import READ, WRITE, new_array
from gradwire.errors import ArgumentError
from gradwire.optim import to_number

_POSITIVE = range(1, 2**63)
_SEEDS = range(-(2**63), 2**64)
_SCAN_BYTES = 4 << 20
_LIMITS = ("height", "admit_after", "max_age", "max_rows", "max_bytes", "max_memory")
_DTYPES = ("float32", "float16", "bfloat16")

# Keys, ids and rows.
_Arguments = tuple[list[Key], list[View], list[View]]


class RowBatch(Batch):
    """The keys of a call on rows. A key's rows may be a list of arrays, which share its ids or have a list of ids."""

    __slots__ = ()

    def pushed(self, store: int, row_ids: Any, rows: Any) -> _Arguments:
        return self._row_arguments(store, row_ids, rows, READ, "rows")

    def pulled(self, store: int, row_ids: Any, out: Any) -> tuple[_Arguments, Any]:
        if out is not None:
            return self._row_arguments(store, row_ids, out, WRITE, "out"), out
        ids = [self._id_view(index, given) for index, given in enumerate(self._each(row_ids, "row_ids"))]
        arrays = [new_array(*self._form(store, index, view)) for index, view in enumerate(ids)]
        out = arrays if self._many else arrays[0]
        keys, outs = self.outs(out)
        return (keys, ids, outs), out

    def ids(self, row_ids: Any) -> View:
        """Those of a batch of one key."""
        return self._id_view(0, row_ids[0])

    def _row_arguments(self, store: int, row_ids: Any, rows: Any, access: int, role: str) -> _Arguments:
        ids: list[View] = []
        views: list[View] = []
        counts: list[int] = []
        for index, (given, item) in enumerate(zip(self._each(row_ids, "row_ids"), self._each(rows, role), strict=True)):
            arrays = item if isinstance(item, LISTS) else (item,)
            ids += self._id_views(index, given, len(item)) if arrays is item and item else [self._id_view(index, given)]
            try:
                views += [self.loan.view(array, access) for array in arrays]
            except ArgumentError as refusal:
                raise ArgumentError(f"{role} of key {self.keys[index]!r} {refusal}") from refusal.__cause__
            if not arrays:
                views.append(self._no_rows(store, index, ids[-1], role))
            counts.append(len(arrays) or 1)
        keys, views = self._arguments(views, counts)
        return keys, ids, views

    def _id_view(self, index: int, ids: Any) -> View:
        try:
            return id_arrays.view(self.loan, ids)
        except ArgumentError as refusal:
            raise ArgumentError(f"row_ids of key {self.keys[index]!r} {refusal}") from refusal.__cause__

    def _id_views(self, index: int, ids: Any, count: int) -> list[View]:
        if not (isinstance(ids, LISTS) and ids) or isinstance(ids[0], numbers.Number):
            return [self._id_view(index, ids)] * count
        if len(ids) != count:
            raise ArgumentError(
                f"key {self.keys[index]!r} has a list of {count} arrays of rows, but row_ids is a list of {len(ids)}; "
                "give each array its own ids, or all of them one array of ids"
            )
        return [self._id_view(index, part) for part in ids]

    def _no_rows(self, store: int, index: int, ids: View, role: str) -> View:
        if ids[1].nbytes:
            raise ArgumentError(f"{role} of key {self.keys[index]!r} is an empty list, but row_ids is not empty")
        dtype, shape = self._form(store, index, ids)
        return 0, Layout.of(dtype, 0, shape)

    def _form(self, store: int, index: int, ids: View) -> tuple[str, tuple[int, ...]]:
        """The dtype and shape of the rows that these ids name."""
        dtype, shape = self._key_info(store, self.keys[index])
        if len(shape) != 2:
            raise ArgumentError(f"key {self.keys[index]!r} has shape {shape}; only 2-D keys and tables have rows")
        return dtype, (*ids[1].shape, shape[1])


def table_options(
    dim: int,
    initializer: str,
    mean: float,
    scale: float,
    seed: int | None,
    evict: bool,
    dtype: Any = "float32",
    **limits: int | None,
) -> abi.TableOptions:
    """The library judges the whole. To it a limit of 0 is no limit, which Python spells None."""
    if not (isinstance(initializer, str) and initializer in abi.INITIALIZERS):
        raise ArgumentError(f"initializer must be one of {', '.join(abi.INITIALIZERS)}, not {initializer!r}")
    if not isinstance(evict, bool | np.bool_):
        raise ArgumentError(f"evict must be True or False, not {evict!r}; max_age, max_rows and max_bytes say when")
    return abi.TableOptions(
        dim=abi.c_integer(dim, "a table's dim", range(1, abi.MAX_ROW_ELEMENTS + 1)),
        initializer=abi.INITIALIZERS[initializer],
        mean=to_number(mean, "a table's mean"),
        scale=to_number(scale, "a table's scale"),
        seed=abi.RANDOM_SEED if seed is None else abi.c_integer(seed, "a table's seed", _SEEDS) % 2**64,
        evict=bool(evict),
        dtype=_stored_type(dtype),
        **{name: _limit(name, limits.get(name)) for name in _LIMITS},
    )


def _stored_type(dtype: Any) -> int:
    """Takes a name, or NumPy's or torch's type."""
    name = str(getattr(dtype, "__name__", dtype)).removeprefix("torch.")
    if name not in _DTYPES:
        raise ArgumentError(f"a table's dtype must be one of {', '.join(_DTYPES)}, not {dtype!r}")
    return abi.DTYPES[name]


def _limit(name: str, limit: int | None) -> int:
    return 0 if limit is None else abi.c_integer(limit, f"a table's {name}", _POSITIVE)


def write(customer: Customer, key: Any, row_ids: Any, rows: Any) -> None:
    library, batch = abi.library(), RowBatch([key])
    keys, ids, values = batch.pushed(customer.handle, [row_ids], [rows])
    if len(values) != 1:
        raise ArgumentError(f"set_rows of key {key!r} takes one array of rows, not a list of {len(values)}")
    customer.tracker.run(batch.loan, library.gw_set_rows, customer.handle, keys[0], ids[0], values[0])


def delete(customer: Customer, key: Any, row_ids: Any) -> None:
    library, batch = abi.library(), RowBatch([key])
    customer.tracker.run(batch.loan, library.gw_delete_rows, customer.handle, batch.keys[0], batch.ids([row_ids]))


def scan(customer: Customer, key: Any) -> Iterator[tuple[NDArray[np.int64], NDArray[Any]]]:
    library, cursor = abi.library(), 0
    while True:
        # Pulling no rows waits for the other workers where Ctrl-C can end the wait. gw_scan_rows's cannot be.
        batch = RowBatch([key])
        arguments, (none,) = batch.pulled(customer.handle, [[]], None)
        customer.tracker.run(batch.loan, library.gw_row_sparse_pull, customer.handle, *arguments, 0)
        customer.tracker.await_earlier()

        width = none.shape[1]
        most = _SCAN_BYTES // (8 + width * none.itemsize)
        ids, rows = np.empty(most, np.int64), np.empty((most, width), none.dtype)
        views = [batch.loan.view(array, WRITE) for array in (ids, rows)]
        cursor, count = library.gw_scan_rows(customer.handle, batch.keys[0], cursor, *views)
        if not count:
            return
        yield ids[:count], rows[:count]


def table_info(customer: Customer, key: Any) -> dict[str, Any]:
    library, key = abi.library(), one_key(key)
    customer.tracker.await_earlier()
    info: dict[str, Any] = json.loads(library.gw_table_info(customer.handle, key))
    # In init_table's own terms, so that they can be passed back to it.
    options = info["options"]
    options |= {name: options.get(name) or None for name in _LIMITS} | {"dtype": options.get("dtype", "float32")}
    options |= {"admit_after": options.get("admit_after") or 1, "evict": bool(options.get("evict"))}
    return info
