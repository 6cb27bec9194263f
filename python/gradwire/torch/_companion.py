"""A group for collectives has no keys, so whatever it compresses goes through a store beside it."""

from __future__ import annotations

import contextlib
import hashlib
import weakref
from collections.abc import Callable

from gradwire import _abi
from gradwire._customer import Customer
from gradwire._options import make_options
from gradwire.store import Store

STORE_TYPE = "dist_sync"


class Group(Customer):
    """A customer with a group name. Closing it closes the stores that it opened."""

    def __init__(self, options: _abi.Options, on_open: Callable[[str], None] | None = None) -> None:
        self._options = options
        self._companions: weakref.WeakSet[Customer] = weakref.WeakSet()
        super().__init__(STORE_TYPE, options, on_open)

    def open_store(self, purpose: str) -> Store:
        """A store with the same members. Its ID comes from `purpose`, so ranks may open theirs in any order."""
        own = self._options
        digest = hashlib.sha256(own.group_name + b"\0" + purpose.encode()).digest()
        options = make_options(
            parent=self.handle,
            customer_id=int.from_bytes(digest[:6], "big"),
            ranks=own.ranks[: own.num_ranks] if own.num_ranks else None,
            timeout=own.timeout if own.timeout > 0 else None,
            deterministic=bool(own.deterministic),
        )
        customer = Customer(STORE_TYPE, options)
        self._companions.add(customer)
        return Store(STORE_TYPE, customer)

    def close(self) -> None:
        with contextlib.ExitStack() as closing:
            closing.callback(super().close)
            for companion in self._companions:
                closing.callback(companion.close)
