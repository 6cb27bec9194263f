"""A group for collectives has no keys, so whatever it compresses goes through a store beside it."""

from __future__ import annotations

import contextlib
import hashlib
import weakref
from collections.abc import Callable

from gradwire._binding import abi
from gradwire._binding.customer import Customer
from gradwire._binding.options import make_options
from gradwire.store import Store

STORE_TYPE = "dist_sync"


class Group(Customer):
    """A customer with a group name. Closing it closes the stores that it opened."""

    def __init__(self, options: abi.Options, on_open: Callable[[str], None] | None = None) -> None:
        self.options = options
        self._stores: weakref.WeakSet[Customer] = weakref.WeakSet()
        super().__init__(STORE_TYPE, options, on_open)

    def rank_in_job(self, member: int) -> int:
        return self.options.ranks[member] if self.options.ranks else member

    def open_store(self, purpose: str, store_type: str = STORE_TYPE) -> Store:
        """A store with the same members. Its ID comes from `purpose`, so ranks may open theirs in any order."""
        own = self.options
        assert own.group_name is not None
        digest = hashlib.sha256(own.group_name + b"\0" + purpose.encode()).digest()
        options = make_options(
            parent=self.handle,
            customer_id=int.from_bytes(digest[:6], "big"),
            ranks=own.ranks or None,
            timeout=own.timeout if own.timeout > 0 else None,
            deterministic=bool(own.deterministic),
        )
        customer = Customer(store_type, options)
        self._stores.add(customer)
        return Store(store_type, customer)

    def close(self) -> None:
        with contextlib.ExitStack() as closing:
            closing.callback(super().close)
            for store in self._stores:
                closing.callback(store.close)
