"""Whether a byte of an all-reduce, and a key of a pushpull, cost the same when there are ten times as many."""

from collections.abc import Mapping

from benchmarks import allreduce, jobs, pushpull_worker
from benchmarks.compare import Contender, Scores, Versus, take_turns
from benchmarks.report import Report, Settings
from gradwire.bench import GIB, KIB, MIB, format_size

MOST_TIME_PER_BYTE, MOST_TIME_PER_KEY = 1.3, 1.5
KEY_BYTES = 4 * KIB


def run(settings: Settings) -> Report:
    scores, workers = Scores(settings), settings.workers
    sizes, counts = ((MIB, 10 * MIB), (100, 1000)) if settings.quick else ((100 * MIB, GIB), (1000, 10_000))

    def compare(work: str, job: jobs.Job, amounts: Mapping[str, int], rest: tuple[object, ...], limit: float) -> None:
        """The job answers (amount, *rest, calls)."""

        def contender(amount: int) -> Contender:
            return lambda calls: job.seconds(amount, *rest, calls)

        less, more = amounts
        timings = take_turns({name: contender(amount) for name, amount in amounts.items()}, 1, settings)
        scores.add(work, timings, {more: Versus(less, most_time=limit, work=amounts[more] / amounts[less])})

    for medium, transport in jobs.TRANSPORTS.items():
        with jobs.start({medium: allreduce.launched(workers, transport=transport)}, workers) as started:
            amounts = {format_size(size): size for size in sizes}
            compare(f"all-reduce, {medium}", started[medium], amounts, (), MOST_TIME_PER_BYTE)
    for medium, transport in jobs.TRANSPORTS.items():
        command = jobs.launched_module(workers, pushpull_worker.__name__, transport=transport, servers=1)
        with jobs.start({medium: command}, workers) as started:
            amounts = {f"{count:,} keys": count for count in counts}
            for style, listed in pushpull_worker.STYLES.items():
                work = f"pushpull, {medium}, {style}"
                compare(work, started[medium], amounts, (KEY_BYTES, listed), MOST_TIME_PER_KEY)
    report = scores.report()
    note = f"Ratios are per byte or per key. Keys hold {format_size(KEY_BYTES)}, on one dedicated server."
    return Report(f"{report.text}\n{note}", report.records)
