"""Turns keywords into gw_options. The library fills in the rest from the environment, and judges the whole."""

from __future__ import annotations

import numbers
from collections.abc import Iterable

from gradwire._binding import abi
from gradwire.errors import ConfigError

_COUNTS = range(2**31)
_CUSTOMER_IDS = range(2**63)


def make_options(
    *,
    rank: int | None = None,
    num_workers: int | None = None,
    num_servers: int | None = None,
    rendezvous: str | None = None,
    token: str | None = None,
    timeout: float | None = None,
    customer_id: int | None = None,
    ranks: Iterable[int] | None = None,
    deterministic: bool = False,
    staleness: int | None = None,
    elastic: bool | None = None,
    private_job: bool = False,
    parent: int = 0,
    group_name: str | None = None,
) -> abi.Options:
    return abi.Options(
        rendezvous=_text(rendezvous, "rendezvous"),
        token=_text(token, "token"),
        timeout=_seconds(timeout),
        rank=_number(rank, "rank"),
        num_workers=_number(num_workers, "num_workers"),
        num_servers=_number(num_servers, "num_servers"),
        private_job=private_job,
        parent=parent,
        customer_id=_number(customer_id, "customer_id", _CUSTOMER_IDS),
        group_name=_text(group_name, "group_name"),
        deterministic=bool(deterministic),
        staleness=_number(staleness, "staleness"),
        elastic=_switch(elastic, "elastic"),
        ranks=() if ranks is None else tuple(_members(ranks)),
    )


def _text(text: str | None, name: str) -> bytes | None:
    return None if text is None else abi.c_string(text, name, ConfigError)


def _number(number: int | None, name: str, allowed: range = _COUNTS) -> int:
    return abi.UNSET if number is None else abi.c_integer(number, name, allowed, ConfigError)


def _switch(value: object, name: str) -> int:
    if value is None:
        return abi.UNSET
    if value not in (True, False):
        raise ConfigError(f"{name} must be True, False or None, not {value!r}")
    return int(bool(value))


def _seconds(timeout: object) -> float:
    if timeout is None:
        return abi.UNSET
    if isinstance(timeout, bool) or not isinstance(timeout, numbers.Real) or not float(timeout) > 0:
        raise ConfigError(f"timeout must be a number of seconds above 0, not {timeout!r}")
    return float(timeout)


def _members(ranks: object) -> list[int]:
    members = list(ranks) if isinstance(ranks, Iterable) else []
    if not members:
        raise ConfigError(f"ranks must list at least one rank, not {ranks!r}; leave it out to mean every worker")
    return [abi.c_integer(member, "each of ranks", _COUNTS, ConfigError) for member in members]
