"""All-reduce between hosts whose links are the limit, beside Gloo's ring. The hosts are network namespaces."""

import functools
import os
import sys
from dataclasses import dataclass

from benchmarks import jobs
from benchmarks.compare import Scores, Versus, take_turns
from benchmarks.network import INTERFACE, Host, Network, NetworkError, private_network, unavailable
from benchmarks.report import Report, Settings, format_target
from gradwire.bench import MIB, Timing, format_size

MEGABITS = 400
WORKERS = 4
FIRST_PORT = 29500


@dataclass(frozen=True)
class Layout:
    backend: str
    servers: int = 0
    workers_per_host: int = 1


PEER = "Gloo"
PAIRS = "2 hosts of 2 workers"
LAYOUTS = {
    "4 workers, 4 servers": Layout("gradwire", servers=4),
    "4 workers, 2 servers": Layout("gradwire", servers=2),
    "4 workers, no servers": Layout("gradwire"),
    PAIRS: Layout("gradwire", workers_per_host=2),
    PEER: Layout("gloo"),
}
TARGETS = {"4 workers, 4 servers": 1.35, "4 workers, 2 servers": 1.12, "4 workers, no servers": 0.95}
LINK_BYTES_TOLERANCE = 0.10


def commands(network: Network, layout: Layout, port: int, program: str = "benchmarks.allreduce") -> list[list[str]]:
    """One for each process. The first host also runs torch's store and the scheduler."""
    first = network.hosts[0]
    shared = [
        f"MASTER_ADDR={first.address}",
        f"MASTER_PORT={port}",
        f"WORLD_SIZE={WORKERS}",
        f"GLOO_SOCKET_IFNAME={INTERFACE}",
        "TORCH_CPP_LOG_LEVEL=ERROR",  # It warns that these addresses have no names.
        "OMP_NUM_THREADS=1",
        f"GRADWIRE_RENDEZVOUS=tcp://{first.address}:{port + 1}",
        f"GRADWIRE_NUM_WORKERS={WORKERS}",
        f"GRADWIRE_NUM_SERVERS={layout.servers}",
    ]

    def on(host: Host, rank: int, *module: str) -> list[str]:
        return host.command("env", *shared, f"RANK={rank}", f"GRADWIRE_RANK={rank}", sys.executable, "-m", *module)

    return [
        *(on(network.hosts[rank // layout.workers_per_host], rank, program, layout.backend) for rank in range(WORKERS)),
        *(on(network.hosts[WORKERS + rank], rank, "gradwire", "server") for rank in range(layout.servers)),
        *([on(first, 0, "gradwire", "scheduler")] if layout.servers else []),
    ]


def link_loads(job: jobs.Job, hosts: list[Host], size: int) -> list[float]:
    """The tensors that each host's interface sends, and receives, for one all-reduce."""
    calls = 2
    before = [count for host in hosts for count in host.counters()]
    job.seconds(size, calls)
    after = [count for host in hosts for count in host.counters()]
    return [(new - old) / calls / size for old, new in zip(before, after, strict=True)]


def run(settings: Settings) -> Report:
    if (reason := unavailable()) and not os.environ.get("CI"):
        return Report(f"Skipped: {reason}.", [])
    size = (2 if settings.quick else 16) * MIB
    layouts = {name: LAYOUTS[name] for name in ("4 workers, 2 servers", PAIRS, PEER)} if settings.quick else LAYOUTS
    try:
        with private_network(2 * WORKERS, MEGABITS) as network:
            plans = {name: commands(network, layouts[name], FIRST_PORT + 2 * i) for i, name in enumerate(layouts)}
            with jobs.start_by_hand(plans, WORKERS) as started:
                contenders = {name: functools.partial(job.seconds, size) for name, job in started.items()}
                timings = take_turns(contenders, 1, settings)
                loads = link_loads(started[PAIRS], network.hosts[:2], size)
    except NetworkError as error:
        raise jobs.BenchmarkError(f"{error}; name the other sections to leave this one out") from error
    return report(size, timings, loads, settings)


def report(size: int, timings: dict[str, Timing], loads: list[float], settings: Settings) -> Report:
    scores = Scores(settings)
    pairs = {name: Versus(PEER, target) for name, target in TARGETS.items()}
    scores.add(f"{format_size(size)}, {MEGABITS} Mbit/s", timings, pairs, bytes=size)
    speeds = scores.report()
    met = settings.judge(all(abs(load - 1) <= LINK_BYTES_TOLERANCE for load in loads))
    record = {"name": f"{PAIRS}, tensors on each link", "loads": loads, "met": met}
    goal = format_target(f"within {LINK_BYTES_TOLERANCE:.0%} of 1", met)
    summary = f"With {PAIRS}, each link carried {min(loads):.3f} to {max(loads):.3f} tensors each way ({goal})."
    return Report(f"{speeds.text}\n{summary}", [*speeds.records, record])
