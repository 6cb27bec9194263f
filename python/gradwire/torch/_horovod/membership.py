"""Who is in an elastic Horovod job.

Horovod's ranks are always 0 to size - 1, and any collective may run among them. So each generation of workers forms a
private job of its own, and an elastic store of the real job, which outlives them, only says who is there. Each of its
steps is one roll call, and then the leader's address if a generation is to be formed.
"""

from __future__ import annotations

import contextlib
import os
import socket
import time
import urllib.parse
from typing import Any

import numpy as np

from gradwire._binding import abi, host_info
from gradwire._binding.customer import Customer
from gradwire._binding.options import make_options
from gradwire.errors import ConfigError, Error, PeerLostError, TimeoutError
from gradwire.store import Store
from gradwire.torch._common.session import Session

# Beyond those that stores count through, and those that Group.open_store derives.
_CUSTOMER_ID = 2**48
# All have just answered the roll call, so one that takes longer than this has probably died since.
_FORMING_SECONDS = 60.0
_PAUSE_SECONDS = 0.2
_ADDRESS_BYTES = 512
_ANY_PORT = 9  # For route look-ups, which send nothing.


def is_requested(elastic: bool | None) -> bool:
    variables = (os.environ.get(name, "").strip().lower() for name in ("HOROVOD_ELASTIC", "GRADWIRE_ELASTIC"))
    return any(value in ("1", "true", "on", "yes") for value in variables) if elastic is None else elastic


class Membership:
    def __init__(self, settings: dict[str, Any]) -> None:
        self._fewest = _whole_number("GRADWIRE_MIN_WORKERS", 1)
        self._patience = _whole_number("HOROVOD_ELASTIC_TIMEOUT", 600)
        self._passed_on = {name: settings[name] for name in ("token", "deterministic") if name in settings}
        self._customer = Customer("dist_sync", make_options(**{"customer_id": _CUSTOMER_ID, **settings}, elastic=True))
        self._store = Store("dist_sync", self._customer)
        self._is_newcomer: bool = self._store.membership()["replacement"]
        # The oldest worker becomes rank 0, whose state the others take. A newcomer has none until it has been synced.
        self._age = 1 if self._is_newcomer else 2
        self._has_stepped = False
        self._members: list[int] = []
        # The answer to a roll call that asks for a new generation, until that is formed.
        self._due: list[int] | None = None

    def note_synced(self) -> None:
        self._age += 1

    def has_changed(self) -> bool:
        """Every worker calls it, and all get the same answer."""
        present, wanted = self._call_roll(wants_change=False)
        if wanted or set(present) != set(self._members):
            self._due = present
        return self._due is not None

    def form(self) -> Session:
        """Waits for enough workers, and joins their next generation."""
        deadline, failure = time.monotonic() + self._patience, ""
        while True:
            present, self._due = self._due or self._call_roll(wants_change=True)[0], None
            if len(present) >= self._fewest:
                try:
                    session = self._open(present)
                except (PeerLostError, TimeoutError) as cause:
                    failure = f" ({cause})"
                else:
                    self._members = present
                    return session
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"{len(present)} worker(s) could not form a job of at least {self._fewest} in {self._patience} s"
                    f"{failure}; add workers, lower --min-np, or raise HOROVOD_ELASTIC_TIMEOUT"
                )
            time.sleep(_PAUSE_SECONDS)

    def close(self) -> None:
        self._store.close()

    def _call_roll(self, *, wants_change: bool) -> tuple[list[int], bool]:
        """The workers that are present, oldest first, and whether any of them asks for a new generation."""
        if self._has_stepped:
            self._store.send_barrier()
        elif self._is_newcomer:
            self._store.join()
        self._has_stepped = True
        roll = np.zeros(self._store.num_workers + 2, np.int64)
        roll[self._store.rank], roll[-2], roll[-1] = self._age, self._fewest, wants_change
        self._store.allreduce(roll, "max")
        # A worker that another launcher added may not have been told the minimum.
        ages, self._fewest = roll[:-2], int(roll[-2])
        if ages.max() == 1:
            raise PeerLostError("every worker that had the job's state has finished or been lost; start the job again")
        return sorted(np.flatnonzero(ages).tolist(), key=lambda worker: -ages[worker]), bool(roll[-1])

    def _open(self, present: list[int]) -> Session:
        rank, told = present.index(self._store.rank), []

        def share(address: str) -> str:
            told.append(address)
            text = np.frombuffer(address.encode().ljust(_ADDRESS_BYTES, b"\0"), np.uint8).copy()
            self._store.allreduce(text, "max")
            return text.tobytes().rstrip(b"\0").decode()

        def announce(address: str) -> None:
            share(address)

        if len(present) == 1:
            rendezvous = None
        elif rank == 0:
            rendezvous = host_info.tcp_url(self._own_address(), 0)
        elif not (rendezvous := share("")):
            raise PeerLostError(f"worker {present[0]} did not start the next generation")
        library = abi.library()
        timeout = library.gw_get_timeout(self._customer.handle)
        options = make_options(
            private_job=True,
            group_name="horovod",
            rank=rank,
            num_workers=len(present),
            num_servers=0,
            rendezvous=rendezvous,
            timeout=timeout,
            **self._passed_on,
        )
        leads = rank == 0 and len(present) > 1
        try:
            session = Session(options._replace(timeout=min(timeout, _FORMING_SECONDS)), announce if leads else None)
        except Error:
            if leads and not told:
                share("")
            raise
        library.gw_set_timeout(session.customer.handle, timeout)
        session.options = session.group.options = options
        return session

    def _own_address(self) -> str:
        """That by which this host reaches the scheduler, which is loopback only if the whole job is on this host."""
        rendezvous = urllib.parse.urlsplit(abi.library().gw_store_rendezvous(self._customer.handle))
        host = rendezvous.hostname if rendezvous.scheme == "tcp" else None
        host = host if host and host not in ("0.0.0.0", "::") else socket.gethostname()
        with contextlib.suppress(OSError):
            for family, kind, _, _, target in socket.getaddrinfo(host, _ANY_PORT, type=socket.SOCK_DGRAM):
                with contextlib.suppress(OSError), socket.socket(family, kind) as probe:
                    probe.connect(target)
                    return str(probe.getsockname()[0])
        raise ConfigError(f"this host has no route to {host!r}; set GRADWIRE_RENDEZVOUS to tcp://ADDRESS:PORT")


def _whole_number(variable: str, default: int) -> int:
    text = os.environ.get(variable, "").strip() or str(default)
    if not text.isdecimal():
        raise ConfigError(f'{variable}="{text}" is not valid; use a whole number')
    return int(text)
