"""What a section is given, and what it hands back."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Settings:
    quick: bool
    workers: int
    plot: Path | None = None
    # In place of the sections' own, if there are any.
    sizes: tuple[int, ...] = ()
    # The seconds for which the chaos section kills processes.
    duration: int = 600

    def judge(self, met: bool) -> bool | None:
        """Targets are set for a full run of 2 workers, and say nothing of any other."""
        return met if self.workers == 2 and not self.quick else None


@dataclass(frozen=True)
class Report:
    text: str
    records: list[dict[str, Any]]


def format_target(target: str, met: bool | None) -> str:
    return target + {None: "", True: ": met", False: ": MISSED"}[met]
