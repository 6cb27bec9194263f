"""The count that --max-restarts bounds."""

from dataclasses import dataclass

COUNT_VARIABLE = "TORCHELASTIC_RESTART_COUNT"


@dataclass
class Restarts:
    """Replacing a worker uses one, and so does starting the whole job again."""

    limit: int = 0
    used: int = 0
    futile: bool = False
    """Set when the job failed in a way that starting it again cannot mend."""

    def take(self) -> bool:
        if self.futile or self.used >= self.limit:
            return False
        self.used += 1
        return True

    def __str__(self) -> str:
        return f"restart {self.used} of {self.limit}"
