"""`gradwire inspect`: verifies a checkpoint, and lists what it holds."""

import base64
import json
import signal
from collections.abc import Iterator
from typing import Any

from gradwire._binding import abi


def run(directory: str, as_json: bool) -> int:
    # The library reads every byte in one call, during which no Python handler could run.
    earlier = signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        text = abi.library().gw_inspect(abi.c_path(directory))
    finally:
        signal.signal(signal.SIGINT, earlier)
    print(text if as_json else "\n".join(_lines(json.loads(text))))
    return 0


def _lines(summary: dict[str, Any]) -> Iterator[str]:
    rows = [("KEY", "KIND", "DTYPE", "SHAPE", "ROWS", "STEPS", "OPTIMIZER"), *map(_row, summary["keys"])]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()
    yield ""
    yield f"Default optimizer: {_optimizer(summary['default_optimizer'])}"
    if summary["compression"]:
        yield "Default codec: " + ", ".join(f"{name}={value}" for name, value in summary["compression"].items())
    yield (
        f"Verified: format {summary['version']}, {_count(len(summary['keys']), 'key')}, "
        f"{_count(summary['deltas'], 'delta')}, {summary['bytes']:,} bytes in {summary['files']} files"
    )


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def _row(key: dict[str, Any]) -> tuple[str, ...]:
    name = base64.b64decode(key["name_base64"]) if "name_base64" in key else key.get("name", key.get("number"))
    shape = tuple(key["shape"])
    rows = f"{shape[0]:,}" if len(shape) == 2 else "-"
    kind = "table" if "table" in key else "dense"
    return repr(name), kind, key["dtype"], str(shape), rows, str(key["steps"]), _optimizer(key["optimizer"])


def _optimizer(saved: dict[str, Any] | None) -> str:
    if saved is None:
        return "none"
    return f"{saved['class']}({', '.join(f'{name}={value:g}' for name, value in saved['settings'].items())})"
