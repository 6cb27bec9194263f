"""Runs an elastic job under random faults. Its results must stay right, and its long-lived processes must not grow."""

import argparse
import secrets
import shutil
import signal
import sys
import tempfile
import time
from pathlib import Path
from random import Random

sys.path.insert(1, str(Path(__file__).parents[1]))

import faults
import gauges
from cables import Cables, private_network, unavailable
from job import HOSTS, LONG_LIVED, Job, SoakError

MOST_SAMPLES = 40


def soak(job, random, seconds):
    """Returns the samples of each long-lived process. All are taken while the job is whole."""
    cables, samples = Cables(job.hosts), {name: [] for name in LONG_LIVED}
    for name in HOSTS:
        job.start(name)
    job.await_steps(20)
    started = time.monotonic()
    for count, fault in enumerate(faults.schedule(random), start=1):
        time.sleep(random.uniform(0, 0.5))
        print(f"{time.monotonic() - started:6.1f} s  {fault.__name__}: ", end="", flush=True)
        print(fault(job, cables, random), flush=True)
        job.await_steps()
        elapsed = time.monotonic() - started
        if elapsed >= seconds * len(samples[LONG_LIVED[0]]) / MOST_SAMPLES:
            for name, taken in samples.items():
                taken.append(gauges.sample(job.processes[name]))
        if elapsed >= seconds and count >= len(faults.FAULTS):
            break
    job.finish()
    print(f"{count} faults in {len(job.digests)} steps; {job.comparisons} comparisons between workers were equal")
    return samples


def require_flat(samples):
    grown = []
    for name, taken in samples.items():
        for gauge, early, late, flat in gauges.trends(taken):
            print(f"{name:<11}{gauge:<13}{early:>8.0f} ->{late:>8.0f}")
            grown += [] if flat else [f"the {gauge} of {name}"]
    if grown:
        raise SoakError(f"these grew: {', '.join(grown)}")


def main():
    parser = argparse.ArgumentParser(prog="make soak", description=__doc__)
    parser.add_argument("--duration", type=float, default=600, help="seconds; every kind of fault runs at least once")
    parser.add_argument("--seed", type=int, default=secrets.randbelow(1 << 32), help="chooses the faults")
    options = parser.parse_args()
    if reason := unavailable():
        sys.exit(reason)
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    folder = Path(tempfile.mkdtemp(prefix="gradwire-soak-"))
    print(f"SEED={options.seed}", flush=True)
    with private_network(len(set(HOSTS.values()))) as wires:
        job = Job(wires.hosts, folder)
        try:
            require_flat(soak(job, Random(options.seed), options.duration))
        except SoakError as failure:
            sys.exit(f"\n{failure}\nThe logs are in {folder}. SEED={options.seed} repeats these faults.")
        finally:
            job.end()
    shutil.rmtree(folder)


if __name__ == "__main__":
    main()
