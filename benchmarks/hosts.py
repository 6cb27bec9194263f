"""All-reduce between hosts whose links' rate or delay is the limit, beside Gloo. The hosts are network namespaces."""

import functools
import os
import sys
from dataclasses import dataclass

from benchmarks import jobs
from benchmarks.compare import Scores, Versus, take_turns
from benchmarks.network import INTERFACE, Host, Network, NetworkError, distant_network, private_network, unavailable
from benchmarks.report import Report, Settings, format_target
from gradwire.bench import KIB, MIB, Timing, format_seconds, format_size

MEGABITS = 400
DELAY = 0.001  # seconds, each way
WORKERS = 4
FIRST_PORT = 29500


@dataclass(frozen=True)
class Layout:
    backend: str
    servers: int = 0
    workers_per_host: int = 1
    workers: int = WORKERS

    @property
    def hosts(self) -> int:
        return self.workers // self.workers_per_host + self.servers


PEER = "Gloo"
PAIRS = "2 hosts of 2 workers"
LAYOUTS = {
    "4 workers, 4 servers": Layout("gradwire", servers=4),
    "4 workers, 2 servers": Layout("gradwire", servers=2),
    "4 workers, no servers": Layout("gradwire"),
    PAIRS: Layout("gradwire", workers_per_host=2),
    PEER: Layout("gloo"),
}
TARGETS = {"4 workers, 4 servers": 1.45, "4 workers, 2 servers": 1.12, "4 workers, no servers": 0.95}
LINK_BYTES_TOLERANCE = 0.10
RING_HOSTS, RING_TARGET = 8, 0.92
DISTANT_HOSTS, DISTANT_SIZE, DISTANT_CALLS, DISTANT_TARGET = 16, 4 * KIB, 10, 3

# Each job's timing, and the links' loads under the job of pairs, if that ran.
Measured = tuple[dict[str, Timing], list[float]]


def commands(network: Network, layout: Layout, port: int, program: str = "benchmarks.allreduce") -> list[list[str]]:
    """One for all the workers, and one for each other process. The first host runs torch's store and the scheduler."""
    first = network.hosts[0]
    shared = [
        f"MASTER_ADDR={first.address}",
        f"MASTER_PORT={port}",
        f"WORLD_SIZE={layout.workers}",
        f"GLOO_SOCKET_IFNAME={INTERFACE}",
        "TORCH_CPP_LOG_LEVEL=ERROR",  # It warns that these addresses have no names.
        "OMP_NUM_THREADS=1",
        f"GRADWIRE_RENDEZVOUS=tcp://{first.address}:{port + 1}",
        f"GRADWIRE_NUM_WORKERS={layout.workers}",
        f"GRADWIRE_NUM_SERVERS={layout.servers}",
    ]

    def on(host: Host, rank: int, *module: str) -> list[str]:
        return host.command("env", *shared, f"GRADWIRE_RANK={rank}", sys.executable, "-m", *module)

    namespaces = ",".join(network.hosts[rank // layout.workers_per_host].namespace for rank in range(layout.workers))
    serving = network.hosts[layout.hosts - layout.servers : layout.hosts]
    return [
        on(first, 0, "benchmarks.forker", namespaces, program, layout.backend),
        *(on(host, rank, "gradwire", "server") for rank, host in enumerate(serving)),
        *([on(first, 0, "gradwire", "scheduler")] if layout.servers else []),
    ]


def link_loads(job: jobs.Job, hosts: list[Host], size: int) -> list[float]:
    """The tensors that each host's interface sends, and receives, for one all-reduce."""
    calls = 2
    before = [count for host in hosts for count in host.counters()]
    job.seconds(size, calls)
    after = [count for host in hosts for count in host.counters()]
    return [(new - old) / calls / size for old, new in zip(before, after, strict=True)]


def compare(network: Network, layouts: dict[str, Layout], size: int, calls: int, settings: Settings) -> Measured:
    plans = {name: commands(network, layouts[name], FIRST_PORT + 2 * i) for i, name in enumerate(layouts)}
    (workers,) = {layout.workers for layout in layouts.values()}
    with jobs.start_by_hand(plans, workers) as started:
        contenders = {name: functools.partial(job.seconds, size) for name, job in started.items()}
        timings = take_turns(contenders, calls, settings)
        return timings, link_loads(started[PAIRS], network.hosts[:2], size) if PAIRS in started else []


def measure_servers(scores: Scores, settings: Settings) -> Report:
    size = (2 if settings.quick else 16) * MIB
    layouts = {name: LAYOUTS[name] for name in ("4 workers, 2 servers", PAIRS, PEER)} if settings.quick else LAYOUTS
    with private_network(2 * WORKERS, MEGABITS) as network:
        timings, loads = compare(network, layouts, size, 1, settings)
    pairs = {name: Versus(PEER, target) for name, target in TARGETS.items()}
    scores.add(f"{format_size(size)}, {MEGABITS} Mbit/s", timings, pairs, bytes=size)
    met = settings.judge(all(abs(load - 1) <= LINK_BYTES_TOLERANCE for load in loads))
    record = {"name": f"{PAIRS}, tensors on each link", "loads": loads, "met": met}
    goal = format_target(f"within {LINK_BYTES_TOLERANCE:.0%} of 1", met)
    summary = f"With {PAIRS}, each link carried {min(loads):.3f} to {max(loads):.3f} tensors each way ({goal})."
    return Report(summary, [record])


def measure_ring(scores: Scores, settings: Settings) -> None:
    """The bound is the time of 2(n-1)/n tensors at the link's whole rate, of which TCP's headers take 4.4%."""
    hosts, size = (3, 2 * MIB) if settings.quick else (RING_HOSTS, 16 * MIB)
    name, peer = f"{hosts} workers, no servers", "the ring's bound"
    with private_network(hosts, MEGABITS) as network:
        timings, _ = compare(network, {name: Layout("gradwire", workers=hosts)}, size, 1, settings)
    bound = 2 * (hosts - 1) / hosts * size * 8 / (MEGABITS * 1e6)
    timings[peer] = Timing.of(bound, [bound, bound])
    scores.add(f"{format_size(size)}, {MEGABITS} Mbit/s", timings, {name: Versus(peer, RING_TARGET)}, bytes=size)


def measure_distant(scores: Scores, settings: Settings) -> None:
    hosts = 2 if settings.quick else DISTANT_HOSTS
    name = f"{hosts} workers, no servers"
    layouts = {name: Layout("gradwire", workers=hosts), PEER: Layout("gloo", workers=hosts)}
    with distant_network(hosts, DELAY) as network:
        timings, _ = compare(network, layouts, DISTANT_SIZE, DISTANT_CALLS, settings)
    work = f"{format_size(DISTANT_SIZE)}, {format_seconds(DELAY)} apart"
    scores.add(work, timings, {name: Versus(PEER, DISTANT_TARGET)}, bytes=DISTANT_SIZE)


def run(settings: Settings) -> Report:
    if (reason := unavailable()) and not os.environ.get("CI"):
        return Report(f"Skipped: {reason}.", [])
    scores = Scores(settings)
    try:
        loads = measure_servers(scores, settings)
        measure_ring(scores, settings)
        measure_distant(scores, settings)
    except NetworkError as error:
        raise jobs.BenchmarkError(f"{error}; name the other sections to leave this one out") from error
    speeds = scores.report()
    return Report(f"{speeds.text}\n{loads.text}", [*speeds.records, *loads.records])
