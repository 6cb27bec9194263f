"""Flattens the keys and values of one call into the parallel lists that the library takes."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

from gradwire._binding import abi
from gradwire._binding.abi import View
from gradwire._binding.memory import READ, UPDATE, WRITE, Loan, new_array
from gradwire.errors import ArgumentError

Key = int | str
# Gives a key's dtype and shape, from a store's handle or a reader's.
KeyInfo = Callable[[int, Key], tuple[str, tuple[int, ...]]]

LISTS = (list, tuple)
KEY_LISTS = (list, tuple, range)
_KEY_NUMBERS = range(-(2**63), 2**63)


# Typed, or True would find the entry of 1.
@functools.lru_cache(maxsize=65536, typed=True)
def _checked_key(key: object) -> Key:
    if isinstance(key, str):
        abi.c_string(key, f"the key {key!r}")
        return key
    return abi.c_integer(key, "a key that is not a str", _KEY_NUMBERS)


def checked_keys(keys: Sequence[Any]) -> list[Key]:
    try:
        return list(map(_checked_key, keys))
    except TypeError as cause:
        raise ArgumentError(f"a key must be an int or a str: {cause}") from None


def one_key(key: Any) -> Key:
    return checked_keys([key])[0]


class Batch:
    """The keys of one call. Its methods return the arguments that follow the store: keys and views."""

    __slots__ = ("_key_info", "_many", "keys", "loan")

    def __init__(self, key: Any, key_info: KeyInfo = abi.key_info) -> None:
        self._key_info = key_info
        self._many = isinstance(key, KEY_LISTS)
        self.keys = checked_keys(key if self._many else (key,))
        self.loan = Loan()

    def first_values(self, value: Any) -> tuple[list[Key], list[View]]:
        views, counts = self._views(value, READ, "value")
        return self._arguments([group[0] for group in _grouped(views, counts)], [1] * len(counts))

    def values(self, value: Any) -> tuple[list[Key], list[View]]:
        return self._arguments(*self._views(value, READ, "value"))

    def outs(self, out: Any) -> tuple[list[Key], list[View]]:
        return self._arguments(*self._views(out, WRITE, "out"))

    def values_and_outs(self, value: Any, out: Any) -> tuple[list[Key], list[View], list[View]]:
        if out is value:
            keys, views = self._arguments(*self._views(value, UPDATE, "value"))
            return keys, views, views
        values, counts = self._views(value, READ, "value")
        outs, out_counts = self._views(out, WRITE, "out")
        if out_counts != counts:
            pairs = map(self._pair, self.keys, counts, _grouped(outs, out_counts))
            outs = list(itertools.chain.from_iterable(pairs))
        return *self._arguments(values, counts), outs

    def new_outs(self, store: int) -> Any:
        arrays = [new_array(*self._key_info(store, key)) for key in self.keys]
        return arrays if self._many else arrays[0]

    def _pair(self, key: Key, count: int, outs: list[View]) -> list[View]:
        """The library takes as many outputs as values, while a caller may have more or fewer."""
        if len(outs) <= count:
            return outs + outs[:1] * (count - len(outs))
        try:
            for extra in outs[count:]:
                self.loan.mirror(outs[0], extra)
        except ArgumentError as refusal:
            raise ArgumentError(f"an out of key {key!r} {refusal}") from None
        return outs[:count]

    def _each(self, given: Any, role: str) -> Sequence[Any]:
        """What was given for each key."""
        if not self._many:
            return (given,)
        if not isinstance(given, LISTS) or len(given) != len(self.keys):
            found = f"a list of {len(given)}" if isinstance(given, LISTS) else f"of type {type(given).__name__}"
            raise ArgumentError(f"{len(self.keys)} keys need a list of as many, but {role} is {found}")
        return given

    def _views(self, given: Any, access: int, role: str) -> tuple[list[View], list[int]]:
        """Every view in the keys' order, and how many of them each key has."""
        given = self._each(given, role)
        view = self.loan.view
        views: list[View] = []
        counts: list[int] = []
        try:
            for item in given:
                if not isinstance(item, LISTS):
                    views.append(view(item, access))
                    counts.append(1)
                elif item:
                    views += [view(one, access) for one in item]
                    counts.append(len(item))
                else:
                    raise ArgumentError("is an empty list; pass at least one array")
        except ArgumentError as refusal:
            raise ArgumentError(f"the {role} of key {self.keys[len(counts)]!r} {refusal}") from refusal.__cause__
        return views, counts

    def _arguments(self, views: list[View], counts: list[int]) -> tuple[list[Key], list[View]]:
        if len(views) == len(counts):
            return self.keys, views
        return [key for key, count in zip(self.keys, counts, strict=True) for _ in range(count)], views


def _grouped(views: list[View], counts: list[int]) -> list[list[View]]:
    return [views[end - count : end] for count, end in zip(counts, itertools.accumulate(counts), strict=True)]
