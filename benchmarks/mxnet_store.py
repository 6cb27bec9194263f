"""A pushpull of many keys, from MXNet and from NumPy, beside MXNet's native dist_sync with one server."""

from collections.abc import Mapping
from functools import partial

from benchmarks import jobs, mxnet_jobs, pushpull_worker
from benchmarks.compare import Scores, Versus, take_turns
from benchmarks.report import Report, Settings
from gradwire.bench import KIB, MIB, Timing, format_size

WORKER = pushpull_worker.__name__
NATIVE, NATIVE_LOCAL = "native, TCP", "native, Unix sockets"
TCP, SHARED, EMBEDDED = "TCP", "shared memory", "embedded servers"
# The transport, and the number of dedicated servers.
LAYOUTS = {TCP: ("tcp", 1), SHARED: ("auto", 1), EMBEDDED: ("auto", 0)}
# For a number of keys and the bytes in each: the layouts that run, with the least speed of each.
CASES: dict[tuple[int, int], dict[str, float | None]] = {
    (1000, 4 * KIB): {TCP: 4, SHARED: None},
    (25, 4 * MIB): {TCP: 1.7, SHARED: 4, EMBEDDED: 3},
}
# MXNet's Trainer makes a call for each key, and MXNet's own Python is then much of the time.
GLUON_CASE, GLUON_TARGET = (1000, 4 * KIB), 2
CONTENDERS = {
    f"{client}, {layout}": (client, layout)
    for layout in LAYOUTS
    for client in ("gradwire.mxnet", "gradwire.Store")
    if (client, layout) != ("gradwire.Store", EMBEDDED)
}
# MXNet takes seconds to import.
LEFT_OUT_OF_QUICK = (NATIVE_LOCAL, f"gradwire.mxnet, {SHARED}")


def commands(workers: int) -> dict[str, list[str]]:
    found = {
        NATIVE: mxnet_jobs.launched_native(workers, WORKER),
        NATIVE_LOCAL: mxnet_jobs.launched_native(workers, WORKER, local=True),
    }
    for name, (client, layout) in CONTENDERS.items():
        transport, servers = LAYOUTS[layout]
        if client == "gradwire.mxnet":
            program = mxnet_jobs.program(WORKER, "gradwire_dist_sync")
            found[name] = jobs.launched(workers, *program, transport=transport, servers=servers)
        else:
            found[name] = jobs.launched_module(workers, WORKER, transport=transport, servers=servers)
    return found


def pairs(timings: Mapping[str, Timing], targets: Mapping[str, float | None]) -> dict[str, Versus]:
    """TCP meets TCP. Shared memory meets the faster of the native store's two transports."""
    fastest = min(timings.keys() & {NATIVE, NATIVE_LOCAL}, key=lambda name: timings[name].median)
    return {
        name: Versus(NATIVE if layout == TCP else fastest, targets[layout])
        for name, (_, layout) in CONTENDERS.items()
        if name in timings
    }


def run(settings: Settings) -> Report:
    if not mxnet_jobs.PYTHON.exists():
        return Report(mxnet_jobs.SKIPPED, [])
    cases = [(keys, size) for keys, size in CASES if not settings.sizes or size in settings.sizes]
    if not cases:
        return Report(f"Skipped: its keys hold {' or '.join(format_size(size) for _, size in CASES)}.", [])
    scores, plans = Scores(settings), commands(settings.workers)
    plans = {name: plan for name, plan in plans.items() if not (settings.quick and name in LEFT_OUT_OF_QUICK)}
    with jobs.start(plans, settings.workers) as started:
        for keys, size in cases:
            targets, count = CASES[keys, size], keys // 5 if settings.quick else keys
            names = [name for name in started if name not in CONTENDERS or CONTENDERS[name][1] in targets]
            for style, listed in pushpull_worker.STYLES.items():
                contenders = {name: partial(started[name].seconds, count, size, listed) for name in names}
                timings = take_turns(contenders, 1, settings)
                work = f"{count:,} x {format_size(size)}, {style}"
                versus = pairs(timings, targets)
                if (keys, size) == GLUON_CASE and not listed:
                    versus |= {name: Versus(one.peer, GLUON_TARGET) for name, one in versus.items() if "mxnet" in name}
                scores.add(work, timings, versus, keys=count, bytes=size, one_call=listed)
    return scores.report()
