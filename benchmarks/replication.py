"""A step with two copies of the state beside one, between hosts whose links are the limit."""

import functools
import os

import gradwire as gw
from benchmarks import hosts, jobs
from benchmarks.compare import Scores, Versus, take_turns
from benchmarks.network import NetworkError, private_network, unavailable
from benchmarks.pushpull_worker import NumPyWorker
from benchmarks.report import Report, Settings
from gradwire.bench import MIB, format_size

KEYS, MOST_TIME = 4, 1.35
VARIABLES = {
    "1 copy": ["GRADWIRE_REPLICAS=1"],
    "2 copies": ["GRADWIRE_REPLICAS=2"],
    "elastic, 1 copy": ["GRADWIRE_REPLICAS=1", "GRADWIRE_ELASTIC=1"],
    "elastic, 2 copies": ["GRADWIRE_REPLICAS=2", "GRADWIRE_ELASTIC=1"],
}
PAIRS = {
    "2 copies": Versus("1 copy", most_time=MOST_TIME),
    "elastic, 2 copies": Versus("elastic, 1 copy", most_time=MOST_TIME),
}


def run(settings: Settings) -> Report:
    if (reason := unavailable()) and not os.environ.get("CI"):
        return Report(f"Skipped: {reason}.", [])
    each, size, names = (2, MIB // 4, list(VARIABLES)[:2]) if settings.quick else (4, 4 * MIB, list(VARIABLES))
    layout, scores = hosts.Layout("gradwire", servers=each, workers=each), Scores(settings)
    try:
        with private_network(layout.hosts, hosts.MEGABITS) as network:
            plans = {}
            for index, name in enumerate(names):
                commands = hosts.commands(network, layout, hosts.FIRST_PORT + 2 * index, __name__)
                plans[name] = [["env", *VARIABLES[name], *command] for command in commands]
            with jobs.start_by_hand(plans, layout.workers) as started:
                steps = {name: functools.partial(job.seconds, KEYS, size, False) for name, job in started.items()}
                timings = take_turns(steps, 1, settings)
    except NetworkError as error:
        raise jobs.BenchmarkError(f"{error}; name the other sections to leave this one out") from error
    scores.add(f"{format_size(KEYS * size)}, {hosts.MEGABITS} Mbit/s", timings, PAIRS, bytes=KEYS * size)
    report = scores.report()
    note = f"A step is a pushpull of {KEYS} keys. Each of {each} workers and {each} servers has a host."
    return Report(f"{report.text}\n{note}", report.records)


if __name__ == "__main__":
    jobs.serve(NumPyWorker(gw.create("dist_sync")).measure)
