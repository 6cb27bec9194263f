"""A checkpoint of a store together with one file from each worker.

The workers' files are named by a stamp, which the store holds as a key. They are written first, so the store's atomic
save commits them too.
"""

from __future__ import annotations

import contextlib
import os
import secrets
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gradwire.errors import ArgumentError, Error, ResourceError
from gradwire.store import Store

_STAMP_KEY = "algorithm/stamp"


def claim(store: Store) -> None:
    """Refuses a store that holds an algorithm's keys already, since init would keep their values."""
    stamp = _new_stamp(store)
    store.init(_STAMP_KEY, stamp)
    if not store.pull(_STAMP_KEY, torch.empty_like(stamp)).equal(stamp):
        raise ArgumentError(
            "this store already holds another optimizer's model; give each a new store, and resume with its load()"
        )


def save(store: Store, directory: Path, part: dict[str, Any]) -> None:
    stamp = _new_stamp(store)
    path = directory / _file_name(store, f"{int(stamp):016x}")
    try:
        with _together(store, ResourceError, f"write its part of the checkpoint in {directory}"):
            directory.mkdir(parents=True, exist_ok=True)
            with path.open("wb") as file:
                torch.save(part, file)
                file.flush()
                os.fsync(file.fileno())
    except ResourceError:
        with contextlib.suppress(OSError):
            path.unlink()
        raise
    if store.rank == 0:
        store.set_optimizer_state(_STAMP_KEY, {"class": "", "steps": 0, "planes": {}}, stamp)
    store.save(directory)
    for earlier in set(directory.glob(f"worker-{store.rank}-of-*.pt")) - {path}:
        earlier.unlink(missing_ok=True)


def load(store: Store, directory: Path, check: Callable[[dict[str, Any]], None]) -> dict[str, Any]:
    """Loads the store and returns this worker's part. The store is touched only once every worker has a good part."""
    with _together(store, ArgumentError, f"read its part of the checkpoint in {directory}"):
        parts = _read_parts(store, directory, check)
    store.load(directory)
    name = _file_name(store, f"{int(store.pull(_STAMP_KEY)[0]):016x}")
    with _together(store, ArgumentError, f"match its part to the store that was just loaded from {directory}"):
        if name not in parts:
            raise ArgumentError(f"{name} is missing or damaged; load a whole checkpoint before training")
    return parts[name]


def _read_parts(store: Store, directory: Path, check: Callable[[dict[str, Any]], None]) -> dict[str, dict[str, Any]]:
    """A save that was cut short leaves a second file, which may be incomplete."""
    pattern = _file_name(store, "*")
    parts, fault = {}, f"there is no {pattern}; load what save() wrote, on as many workers"
    for path in directory.glob(pattern):
        try:
            part = torch.load(path, map_location="cpu", weights_only=True)
            check(part)
            parts[path.name] = part
        except Exception as failure:  # torch.load raises many kinds.
            fault = f"{path.name}: {failure}"
    if not parts:
        raise ArgumentError(fault)
    return parts


def _file_name(store: Store, stamp: str) -> str:
    return f"worker-{store.rank}-of-{store.num_workers}-{stamp}.pt"


def _new_stamp(store: Store) -> Tensor:
    return store.allreduce(torch.tensor([secrets.randbits(63)], device="cpu"), "max")


@contextlib.contextmanager
def _together(store: Store, error: type[Error], action: str) -> Iterator[None]:
    """If the block fails on one worker it fails on all, so that none is left waiting."""
    failed = torch.zeros(store.num_workers, dtype=torch.int32, device="cpu")
    try:
        yield
    except Exception as failure:
        failed[store.rank] = 1
        store.allreduce(failed)
        raise error(f"rank {store.rank} could not {action}: {failure}") from failure
    if store.allreduce(failed).any():
        raise error(f"rank {int(failed.argmax())} could not {action}; its own error says why")
