"""Readers on emulated hosts fetch a version, beside one reader and beside a Gloo broadcast.

Rank 0 is a job of one worker, which holds the store and publishes. The other ranks are readers. All are in one Gloo
group too, and share a clock.
"""

import gc
import os
import secrets
import sys
import time
import zlib
from dataclasses import dataclass

import numpy as np
import torch
import torch.distributed as dist

import gradwire as gw
from benchmarks import hosts, jobs
from benchmarks.compare import Scores, Versus
from benchmarks.network import INTERFACE, Host, Network, NetworkError, private_network, unavailable
from benchmarks.report import Report, Settings
from gradwire.bench import MIB, Timing, format_size

READERS, ARRAYS, CHANGED = 8, 32, 0.01
MOST_TIME, LEAST_SPEED = 1.5, 10
ROUNDS = 2
ONE, ALL, DELTA, PEER = "1 reader", "all readers", "all readers, 1% changed", "Gloo broadcast"
# The samples of each in a round.
TURNS = {ONE: 2, ALL: 3, DELTA: 6, PEER: 1}
# Long enough for every reader to be waiting when a version is published.
SETTLE_SECONDS = 0.05


@dataclass(frozen=True)
class Sample:
    seconds: float
    # What the publisher's interface sent, headers included.
    sent: int


def command(network: Network, size: int) -> list[str]:
    first = network.hosts[0]
    variables = [
        f"MASTER_ADDR={first.address}",
        f"MASTER_PORT={hosts.FIRST_PORT}",
        f"WORLD_SIZE={len(network.hosts)}",
        f"GLOO_SOCKET_IFNAME={INTERFACE}",
        "TORCH_CPP_LOG_LEVEL=ERROR",  # It warns that these addresses have no names.
        "OMP_NUM_THREADS=1",
        f"GRADWIRE_RENDEZVOUS=tcp://{first.address}:{hosts.FIRST_PORT + 1}",
        "GRADWIRE_NUM_WORKERS=1",
    ]
    namespaces = ",".join(host.namespace for host in network.hosts)
    return first.command("env", *variables, sys.executable, "-m", "benchmarks.forker", namespaces, __name__, str(size))


def sample(job: jobs.Job, publisher: Host, name: str) -> Sample:
    before, _ = publisher.counters()
    answers = [answer for answer in job.ask(name) if answer]
    after, _ = publisher.counters()
    if len({answer["checksum"] for answer in answers}) != 1:
        raise jobs.BenchmarkError(f"with {name}, a reader's weights differ from the publisher's")
    began = min(answer["began"] for answer in answers if "began" in answer)
    return Sample(max(answer["ended"] for answer in answers if "ended" in answer) - began, after - before)


def run(settings: Settings) -> Report:
    if (reason := unavailable()) and not os.environ.get("CI"):
        return Report(f"Skipped: {reason}.", [])
    readers, size = (2, 2 * MIB) if settings.quick else (READERS, 64 * MIB)
    turns = [name for name, count in TURNS.items() for _ in range(1 if settings.quick else count)]
    samples: dict[str, list[Sample]] = {name: [] for name in TURNS}
    os.environ.setdefault("GRADWIRE_TOKEN", secrets.token_hex(16))
    try:
        with (
            private_network(1 + readers, hosts.MEGABITS) as network,
            jobs.start({"readers": command(network, size)}, 1 + readers) as started,
        ):
            for name in [*TURNS, *turns * (2 if settings.quick else ROUNDS)]:
                samples[name].append(sample(started["readers"], network.hosts[0], name))
    except NetworkError as error:
        raise jobs.BenchmarkError(f"{error}; name the other sections to leave this one out") from error
    timings = {
        name: Timing.of(first.seconds, [each.seconds for each in rest]) for name, (first, *rest) in samples.items()
    }
    copies = {name: float(np.median([each.sent for each in taken])) / size for name, taken in samples.items()}
    scores = Scores(settings)
    pairs = {ALL: Versus(ONE, most_time=MOST_TIME), DELTA: Versus(PEER, LEAST_SPEED)}
    scores.add(f"{format_size(size)}, {hosts.MEGABITS} Mbit/s", timings, pairs, bytes=size, readers=readers)
    report = scores.report()
    sent = "; ".join(f"{name}: {count:.3f}" for name, count in copies.items())
    note = f"Each of {readers} readers has a host. Copies that the publisher's link sent, for {sent}."
    return Report(f"{report.text}\n{note}", [*report.records, {"name": "copies sent", "copies": copies}])


class Rank:
    def __init__(self, size: int) -> None:
        self._rank, self._version = dist.get_rank(), 0
        self._random = np.random.default_rng(0)
        self._weights = torch.zeros(size // 2, dtype=torch.bfloat16)
        self._bits = self._weights.view(torch.int16).numpy()
        self._model = {f"layer{i}": part for i, part in enumerate(self._weights.chunk(ARRAYS))}
        if self._rank == 0:
            self._weights.normal_()
            self._store = gw.create("dist_sync")
        else:
            self._reader = gw.connect(token=gw.reader_token())

    def answer(self, name: str) -> dict[str, float] | None:
        times = {ONE: self._whole, ALL: self._whole, DELTA: self._delta, PEER: self._broadcast}[name](name)
        dist.barrier()  # or checking would slow those that are still timed
        return None if times is None else {**times, "checksum": zlib.crc32(self._bits.data)}

    def _whole(self, name: str) -> dict[str, float] | None:
        """Every weight has changed. It counts from when the readers ask."""
        self._version += 1
        if self._rank == 0:
            self._bits += 257
            self._store.publish(self._model)
        dist.barrier()
        if self._rank == 0:
            return {}
        return None if name == ONE and self._rank > 1 else {"began": time.monotonic(), **self._fetch()}

    def _delta(self, _: str) -> dict[str, float]:
        """The readers hold the last version, and are waiting for the next. It counts from the call of publish."""
        self._version += 1
        if self._rank == 0:
            self._bits[self._random.choice(self._bits.size, int(CHANGED * self._bits.size), replace=False)] += 257
        dist.barrier()
        if self._rank > 0:
            return self._fetch()
        time.sleep(SETTLE_SECONDS)
        began = time.monotonic()
        self._store.publish(self._model)
        return {"began": began}

    def _broadcast(self, _: str) -> dict[str, float]:
        if self._rank > 0:
            self._weights.zero_()
        dist.barrier()
        began = time.monotonic()
        dist.broadcast(self._weights.view(torch.uint8), 0)
        return {"began": began} if self._rank == 0 else {"ended": time.monotonic()}

    def _fetch(self) -> dict[str, float]:
        self._reader.fetch(self._model, newer_than=self._version - 1)
        return {"ended": time.monotonic()}


if __name__ == "__main__":
    gc.freeze()  # Otherwise each rank copies all the objects that it shares with the forker, as it exits.
    dist.init_process_group("gloo")
    jobs.serve(Rank(int(sys.argv[1])).answer)
    dist.destroy_process_group()
