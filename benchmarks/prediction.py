"""Measures all-reduce on 2 to 16 emulated hosts, fits tests/sim/timing to that, and predicts 1,024 workers."""

import json
import os
from typing import Any

import gradwire as gw
from benchmarks import hosts, jobs
from benchmarks.network import BURST_BYTES, Network, NetworkError, distant_network, private_network, unavailable
from benchmarks.report import Report, Settings, format_target
from gradwire.bench import KIB, MIB, Workload, format_seconds, format_size, format_table

TOLERANCE = 0.15
# The links are slow enough that 16 hosts on two cores mostly wait for them, as hosts with their own cores would.
MEGABITS, DELAY = 100, 0.01
CALLS, BATCHES = {4 * KIB: 12, MIB: 2, 8 * MIB: 2}, 3

LONE = [hosts.Layout("gradwire", workers=count) for count in (2, 4, 8, 16)]
CROWDED = hosts.Layout("gradwire", workers=16, workers_per_host=4)
PAIRS = hosts.Layout("gradwire", workers_per_host=2)
SERVED = hosts.Layout("gradwire", servers=4)
# By a link's megabits and delay. Each kind of network shows other costs: the links', the hops' and the cores'.
CASES = {
    (MEGABITS, 0.0): ([*LONE, CROWDED, SERVED], [MIB]),
    (0, DELAY): ([*LONE, CROWDED], [4 * KIB]),
    (0, 0.0): ([*LONE[:2], PAIRS], [8 * MIB]),
}
QUICK_CASES = {(MEGABITS, 0.0): (LONE[:2], [MIB]), (0, DELAY): (LONE[:2], [4 * KIB])}


def measure(network: Network, layout: hosts.Layout, port: int, sizes: list[int]) -> dict[int, float]:
    """The seconds of a call of each size in the fastest batch, since the model has no other work on the machine."""
    seconds = {}
    with jobs.start_by_hand({"job": hosts.commands(network, layout, port, __name__)}, layout.workers) as started:
        job = started["job"]
        for size in sizes:
            job.seconds(size, 1)  # Links open, and windows grow.
            # Workers leave the barrier before a batch at different times, which several calls spread thin.
            seconds[size] = min(job.seconds(size, CALLS[size]) for _ in range(BATCHES))
    return seconds


def measure_all(settings: Settings) -> list[dict[str, Any]]:
    runs = []
    for (megabits, delay), (layouts, sizes) in (QUICK_CASES if settings.quick else CASES).items():
        count = max(layout.hosts for layout in layouts)
        with distant_network(count, delay) if delay else private_network(count, megabits) as network:
            for i, layout in enumerate(layouts):
                setup = {
                    "hosts": layout.hosts - layout.servers,
                    "workers_per_host": layout.workers_per_host,
                    "serving_hosts": layout.servers,
                    "megabits": megabits,
                    "burst_bytes": BURST_BYTES if megabits else 0,
                    "delay": delay,
                    "cores": len(os.sched_getaffinity(0)),
                }
                measured = measure(network, layout, hosts.FIRST_PORT + 2 * i, sizes)
                runs += [{**setup, "bytes": size, "seconds": seconds} for size, seconds in measured.items()]
    return runs


def run(settings: Settings) -> Report:
    if (reason := unavailable()) and not os.environ.get("CI"):
        return Report(f"Skipped: {reason}.", [])
    try:
        runs = measure_all(settings)
    except NetworkError as error:
        raise jobs.BenchmarkError(f"{error}; name the other sections to leave this one out") from error
    flags = ["-predict=false"] if settings.quick else []
    with jobs.built("tests/sim/timing") as program:
        return report(json.loads(jobs.output_of([program, *flags], json.dumps(runs).encode())), settings)


def describe(setup: dict[str, Any]) -> list[str]:
    servers = f" + {setup['serving_hosts']} serving" if setup["serving_hosts"] else ""
    links = [f"{setup['megabits']:,g} Mbit/s" if setup["megabits"] else "unshaped"]
    links += [f"{format_seconds(setup['delay'])} apart"] if setup["delay"] else []
    return [f"{setup['hosts']} x {setup['workers_per_host']}{servers}", ", ".join(links), format_size(setup["bytes"])]


def report(fitted: dict[str, Any], settings: Settings) -> Report:
    headings = ["hosts x workers", "links", "size"]
    rows, errors = [[*headings, "measured", "model", "error"]], []
    for each in fitted["runs"]:
        errors.append(each["model"] / each["seconds"] - 1)
        rows.append([*describe(each), *map(format_seconds, (each["seconds"], each["model"])), f"{errors[-1]:+.0%}"])
    worst = max(map(abs, errors))
    met = settings.judge(worst <= TOLERANCE)
    lines = [format_table(rows), f"The worst error is {worst:.0%} ({format_target(f'within {TOLERANCE:.0%}', met)})."]
    if predictions := fitted["predictions"]:
        rows = [[*describe(each), format_seconds(each["seconds"])] for each in predictions]
        lines += ["A prediction, not a measurement:", format_table([[*headings, "predicted"], *rows])]
    return Report("\n".join(lines), [{**fitted, "worst_error": worst, "met": met}])


def work() -> None:
    with gw.create("dist_sync") as store:

        def answer(size: int, calls: int) -> float:
            workload = Workload(size, store.rank, store.num_workers)
            return workload.time(calls, lambda: store.allreduce(workload.buffer), store.barrier)

        jobs.serve(answer)


if __name__ == "__main__":
    work()
