"""Reads Open MPI's, MPICH's and plain hostfiles. No name is resolved."""

import ipaddress
import re
from dataclasses import dataclass, field
from pathlib import Path

from gradwire.errors import ConfigError

# BytePS's hostfiles have an ssh port where MPICH's have slots.
_LOWEST_LIKELY_PORT = 1024
_LARGEST_NUMBER = 65535
# Neither can begin with a dash, or hold anything that means something to ssh or to a shell.
_NAME = re.compile(r"\w[\w.-]*", re.ASCII)
_USER = re.compile(r"\w[\w.@-]*", re.ASCII)
_ADDRESS_AND_COUNT = re.compile(r"(?:\[(?P<bracketed>.*)\]|(?P<plain>[^:]*))(?::(?P<count>[^:]*))?")
_SETTINGS = {
    **dict.fromkeys(("slots", "cpu", "count"), "slots"),
    **dict.fromkeys(("max_slots", "max-slots"), "max_slots"),
    **dict.fromkeys(("user", "username"), "user"),
    "port": "port",
    # MPICH's choice of cores. Workers are pinned by NUMA node instead.
    "binding": "binding",
}


@dataclass(frozen=True)
class Host:
    """A host, and how to log in to it."""

    name: str
    user: str | None = None
    port: int | None = None
    spelling: str = field(default="", compare=False)
    """The name as it was written. Names ignore case, but the aliases in ssh's configuration do not."""


def read(path: str) -> list[Host]:
    """One entry for each slot. Hosts are in order of first appearance, so a host's ranks are consecutive.

    In place of a file, `path` may be horovodrun's list, such as node1:2,node2:2.
    """
    try:
        # A comment may be in any encoding, and a replaced byte is valid nowhere else.
        text = Path(path).read_text(encoding="utf-8-sig", errors="replace")
    except OSError as error:
        if "/" in path or not {":", ","} & set(path):
            raise ConfigError(f"cannot read the hostfile {path!r}: {error.strerror}") from None
        text = path.replace(",", "\n")
    slots: dict[Host, int] = {}
    for number, line in enumerate(text.split("\n"), start=1):
        if words := re.sub(r"\s*=\s*", "=", line.partition("#")[0]).split():
            try:
                host, count = _parse_line(words)
            except ValueError as error:
                raise ConfigError(f"{path}, line {number}: {error}") from None
            slots[host] = slots.get(host, 0) + count
    if not slots:
        raise ConfigError(f"{path} lists no host; write one on each line, as in: node1 slots=2")
    return [host for host, count in slots.items() for _ in range(count)]


def _parse_line(words: list[str]) -> tuple[Host, int]:
    if any("\0" in word for word in words):
        raise ValueError("this is not UTF-8 text; save the file as UTF-8")
    user, at, address = words[0].rpartition("@")
    name, count = _split_address(address)
    settings = {"user": user} if at else {}
    if count is not None:
        if _number("slots", count) >= _LOWEST_LIKELY_PORT:
            raise ValueError(f"after a colon comes a count of slots, but {count} may be a port; use port= or slots=")
        settings["slots"] = count
    for word in words[1:]:
        key, equals, value = word.partition("=")
        setting = _SETTINGS.get(key.lower())
        if not equals or setting is None:
            raise ValueError(
                f"{word!r} is not a setting; after the host, use slots=N, max_slots=N, user=NAME or port=N"
            )
        if setting in settings:
            raise ValueError(f"{setting} is given twice; remove one")
        settings[setting] = value
    if "user" in settings and not _USER.fullmatch(settings["user"]):
        raise ValueError(f"{settings['user']!r} is not a user's name; use USER@HOST")
    numbers = {key: _number(key, settings[key]) for key in ("slots", "max_slots", "port") if key in settings}
    slots = numbers.get("slots", numbers.get("max_slots", 1))
    if slots > numbers.get("max_slots", slots):
        raise ValueError("slots is above max_slots; lower it")
    return Host(name.lower(), settings.get("user"), numbers.get("port"), name), slots


def _split_address(text: str) -> tuple[str, str | None]:
    """Splits HOST[:SLOTS]. An IPv6 address has a count only if it is in brackets."""
    match = _ADDRESS_AND_COUNT.fullmatch(text)
    name, count = (match["bracketed"] or match["plain"] or "", match["count"]) if match else (text, None)
    if _NAME.fullmatch(name):
        return name, count
    try:
        address = ipaddress.IPv6Address(name)
    except ValueError:
        raise ValueError(f"{text!r} is not a host; use a name or an IP address, one on each line") from None
    if address.scope_id:
        raise ValueError(f"{text!r} has a zone, which holds on one host only; use a name or another address")
    return str(address), count


def _number(setting: str, text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", text) or not 1 <= int(text) <= _LARGEST_NUMBER:
        raise ValueError(f"{text!r} is not valid for {setting}; use a whole number from 1 to {_LARGEST_NUMBER}")
    return int(text)
