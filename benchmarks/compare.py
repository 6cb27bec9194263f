"""Times contenders in turn, so that a noisy moment falls on all of them alike, and judges them against a peer."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any

from benchmarks import floor
from benchmarks.jobs import Job
from benchmarks.report import Report, Settings, format_target
from gradwire.bench import QUICK_SIZES, SIZES, Timing, calls_per_batch, format_size, format_table

# Slow work gets fewer rounds: none starts after this many seconds, once the fewest are done.
_BUDGET_SECONDS, _FEWEST_ROUNDS = 18, 3

# Makes that many calls back to back, and returns the mean seconds of one.
Contender = Callable[[int], float]


def take_turns(contenders: Mapping[str, Contender], calls: int, settings: Settings) -> dict[str, Timing]:
    rounds, batches = (1, 2) if settings.quick else (8, 3)
    first = {name: measure(1) for name, measure in contenders.items()}
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    names, deadline = list(contenders), time.monotonic() + _BUDGET_SECONDS
    for done in range(rounds):
        if done >= _FEWEST_ROUNDS and time.monotonic() > deadline:
            break
        for name in names:
            if not settings.quick:
                # Not counted: the last contender has emptied the caches.
                contenders[name](calls)
            samples[name] += [contenders[name](calls) for _ in range(batches)]
        names.append(names.pop(0))
    return {name: Timing.of(first[name], samples[name]) for name in contenders}


@dataclass(frozen=True)
class Versus:
    """A contender's peer, and the least speed or the most time that it may have, as a multiple of the peer's."""

    peer: str
    least_speed: float | None = None
    most_time: float | None = None
    # How many times the peer's work the contender does.
    work: float = 1

    def verdict(self, speedup: float, settings: Settings) -> tuple[list[str], bool | None]:
        """The ratio and the target as cells of a table, and whether the target is met."""
        if self.most_time:
            met = settings.judge(1 / speedup <= self.most_time)
            return [f"{1 / speedup:.2f}x the time", format_target(f"at most {self.most_time:g}x", met)], met
        met = settings.judge(speedup >= self.least_speed) if self.least_speed else None
        target = format_target(f"{self.least_speed:g}x", met) if self.least_speed else ""
        return [f"{speedup:.2f}x the speed", target], met


class Scores:
    """A table of comparisons, and a record for each of its rows."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self._rows = [["", "", *Timing.HEADINGS, "beside", "ratio", "target"]]
        self._records: list[dict[str, Any]] = []

    def add(self, work: str, timings: Mapping[str, Timing], pairs: Mapping[str, Versus], **facts: object) -> None:
        """The timings come from one call of take_turns. The facts go into each record."""
        for name, timing in timings.items():
            cells, record = ["", "", ""], {"work": work, "name": name, **facts, "seconds": asdict(timing)}
            if versus := pairs.get(name):
                speedup = versus.work * timings[versus.peer].median / timing.median
                verdict, met = versus.verdict(speedup, self._settings)
                cells = [versus.peer, *verdict]
                record |= {"versus": asdict(versus), "speedup": speedup, "met": met}
            self._rows.append([work, name, *timing.cells(), *cells])
            self._records.append(record)

    def report(self) -> Report:
        return Report(format_table(self._rows), self._records)


def compare_allreduce(
    jobs: Mapping[str, Job],
    peer: str | list[str],
    targets: Mapping[tuple[str, int], Versus],
    settings: Settings,
    sizes: Sequence[int] = (),
    cores: int | None = None,
) -> Report:
    """The jobs answer (bytes, calls). Targets are for a job's name and a size. Of several peers, the fastest counts."""
    peers = [peer] if isinstance(peer, str) else peer
    scores, workers = Scores(settings), jobs[peers[0]].num_workers
    with floor.start(workers, cores) as time_floor:
        for size in settings.sizes or sizes or (QUICK_SIZES if settings.quick else SIZES):
            contenders: dict[str, Contender] = {name: partial(job.seconds, size) for name, job in jobs.items()}
            contenders[floor.NAME] = partial(time_floor, size)
            timings = take_turns(contenders, calls_per_batch(size, workers), settings)
            _, fastest = min((timings[name].median, name) for name in peers)
            ours = (name for name in contenders if name not in peers)
            pairs = {name: replace(targets.get((name, size), Versus(fastest)), peer=fastest) for name in ours}
            scores.add(format_size(size), timings, pairs, bytes=size)
    return scores.report()
