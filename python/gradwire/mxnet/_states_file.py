"""MXNet's file of optimizer states, which is one pickle, followed by a second with what compression carries.

MXNet stops reading at the end of the first, so it opens these files too.
"""

from __future__ import annotations

import os
import pickle
import pickletools
import secrets
from collections import deque
from pathlib import Path
from typing import Any


def write(path: str | os.PathLike[str], states: bytes, extras: dict[str, Any]) -> None:
    """Replaces the file atomically, since workers that share a disk often all save to one name."""
    target = Path(path)
    draft = target.with_name(f".{target.name}.{secrets.token_hex(8)}")
    try:
        with draft.open("wb") as file:
            file.write(states)
            if any(extras.values()):
                pickle.dump(extras, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)


def read_extras(path: str | os.PathLike[str]) -> dict[str, Any]:
    with Path(path).open("rb") as file:
        deque(pickletools.genops(file), maxlen=0)  # Skips MXNet's pickle.
        rest = file.read()
    return pickle.loads(rest) if rest else {}
