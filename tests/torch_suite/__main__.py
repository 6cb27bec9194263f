"""Runs the installed torch's own distributed cases on Gloo and on gradwire, which must pass all that Gloo passes.

torch's cases are imported once, as Gloo's, so that both backends get the same ones. Each rank of each case is a fork.
"""

import argparse
import collections
import gc
import importlib
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import time
import unittest
from pathlib import Path

CONTROL, SUBJECT = "gloo", "gradwire"
PASSED, FAILED, SKIPPED = "passed", "failed", "skipped"

# Cases that assert Gloo's own name or wording: the reason, and words that gradwire's failure must have.
LATE_RANK = "rank 1 of the group failed to pass monitored_barrier"
GLOO_ONLY = {
    "test_monitored_barrier_gloo": ('it expects "Rank 1 failed to pass monitoredBarrier"', LATE_RANK),
    "test_monitored_barrier_gloo_subgroup": ('it expects "Rank 1 failed to pass monitoredBarrier"', LATE_RANK),
    "test_monitored_barrier_gloo_rank_0_timeout": ('it expects "Rank 0 timed out in monitoredBarrier"', LATE_RANK),
}


class TakenForGloo(str):
    """A backend's name, for the cases that build their model only `if BACKEND == "gloo"`."""

    __hash__ = str.__hash__

    def __eq__(self, other):
        return other in (CONTROL, str(self))


class Suite:
    def __init__(self, ranks):
        # A process that has touched CUDA, or started OpenMP's threads, cannot fork.
        os.environ.update(BACKEND=CONTROL, WORLD_SIZE=str(ranks), CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
        os.environ.update(MASTER_ADDR="127.0.0.1", GLOO_SOCKET_IFNAME="lo")
        self.ranks = ranks
        self._module = importlib.import_module("torch.testing._internal.distributed.distributed_test")
        # Every fork would otherwise import these for itself. gradwire's library is loaded only by a group.
        for name in ("torch._dynamo", "gradwire.torch"):
            importlib.import_module(name)

        class Cases(self._module.TestDistBackend, self._module.DistributedTest._DistTestBase):
            def run_test(self, *arguments):
                assert sys.modules["torch.distributed"].group.WORLD.name() == os.environ["BACKEND"]
                super().run_test(*arguments)

        self._class = Cases
        self.names = unittest.defaultTestLoader.getTestCaseNames(self._class)
        self.skip_codes = {skip.exit_code for skip in self._module.TEST_SKIPS.values()}

    def is_skipped(self, name):
        case = getattr(self._class, name)
        return getattr(case, "__unittest_skip__", False) or getattr(case, "_skipped_reason", None) is not None

    def run_rank(self, name, backend, rank, folder):
        log = os.open(folder / f"rank{rank}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(log, 1)
        os.dup2(log, 2)
        os.environ.update(BACKEND=backend, TEMP_DIR=str(folder), INIT_METHOD=f"file://{folder}/second_store")
        self._module.BACKEND, self._module.INIT_METHOD = TakenForGloo(backend), os.environ["INIT_METHOD"]
        # A failure is also in the log, so nobody reads the pipe.
        _unread, pipe = multiprocessing.Pipe()
        self._class._run(rank, name, str(folder / "store"), pipe)


class Run:
    """One case on one backend."""

    def __init__(self, suite, name, backend, folder, seconds):
        self.name, self.backend = name, backend
        self._suite, self._folder, self._deadline = suite, folder, time.monotonic() + seconds
        for part in ("barrier", "test_dir"):
            (folder / part).mkdir(parents=True)
        fork = multiprocessing.get_context("fork").Process
        self.ranks = [fork(target=suite.run_rank, args=(name, backend, rank, folder)) for rank in range(suite.ranks)]
        for process in self.ranks:
            process.start()

    def outcome(self):
        """None while it runs. The first failure ends the other ranks."""
        codes = {process.exitcode for process in self.ranks}
        has_failed = bool(codes - {None, 0} - self._suite.skip_codes)
        if None in codes and not has_failed and time.monotonic() < self._deadline:
            return None
        self.stop()
        return FAILED if has_failed or None in codes else PASSED if codes == {0} else SKIPPED

    def stop(self):
        for process in self.ranks:
            process.kill()
            process.join()

    def output(self):
        logs = [f"{log.stem}: {log.read_text()[-3000:]}" for log in sorted(self._folder.glob("rank*.log"))]
        overdue = ["It ran out of time."] if time.monotonic() >= self._deadline else []
        return "\n".join([*overdue, f"Exit codes: {[process.exitcode for process in self.ranks]}", *logs])


def run_all(suite, cases, options):
    """Yields the name, backend, outcome and output of each case."""
    waiting, running = collections.deque(cases), []
    # A collection in a fork would copy all of torch's pages.
    gc.freeze()
    with tempfile.TemporaryDirectory(prefix="gradwire-torch-suite-") as root:
        try:
            while waiting or running:
                while waiting and len(running) < options.jobs:
                    name, backend = waiting.popleft()
                    running.append(Run(suite, name, backend, Path(root, backend, name), options.timeout))
                alive = [process.sentinel for run in running for process in run.ranks if process.exitcode is None]
                multiprocessing.connection.wait(alive, 0.2)
                for run in list(running):
                    if (outcome := run.outcome()) is not None:
                        running.remove(run)
                        yield run.name, run.backend, outcome, run.output()
        finally:
            gc.unfreeze()
            for run in running:
                run.stop()


def fault_of(name, control, outcome, output):
    if name in GLOO_ONLY and outcome == PASSED:
        return "passes, so take it out of GLOO_ONLY"
    if control != PASSED or outcome == PASSED or (name in GLOO_ONLY and GLOO_ONLY[name][1] in output):
        return None
    return f"passes on Gloo, but {outcome} on gradwire\n{output}"


def main():
    parser = argparse.ArgumentParser(prog="make test-torch-suite ARGS=", description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the cases whose names have one of these")
    parser.add_argument("--ranks", type=int, default=3, help="default: 3, the fewest that torch's subgroup cases take")
    parser.add_argument("--jobs", type=int, default=4, help="cases at a time, since many of them sleep; default: 4")
    parser.add_argument("--timeout", type=float, default=120, help="seconds for each case; default: 120")
    options, started = parser.parse_args(), time.monotonic()

    suite = Suite(options.ranks)
    names = [name for name in suite.names if any(word in name for word in options.words or [""])]
    outcomes = {backend: dict.fromkeys(names, SKIPPED) for backend in (CONTROL, SUBJECT)}
    outputs = collections.defaultdict(str)
    cases = [(name, backend) for name in names if not suite.is_skipped(name) for backend in outcomes]
    for name, backend, outcome, output in run_all(suite, cases, options):
        outcomes[backend][name], outputs[backend, name] = outcome, output
        if outcome == FAILED:
            reason = f", as expected: {GLOO_ONLY[name][0]}" if backend == SUBJECT and name in GLOO_ONLY else ""
            print(f"{name} failed on {backend}{reason}", flush=True)

    faults = []
    for name in names:
        if fault := fault_of(name, outcomes[CONTROL][name], outcomes[SUBJECT][name], outputs[SUBJECT, name]):
            faults.append(f"==== {name} {fault}")
    if PASSED not in outcomes[CONTROL].values():
        faults.append(f"==== Gloo passed no case, so nothing was checked\n{next(iter(outputs.values()), '')}")
    print(*faults, sep="\n")
    print(f"torch {sys.modules['torch'].__version__}, {suite.ranks} ranks, {time.monotonic() - started:.0f} s")
    for backend, by_name in outcomes.items():
        counts = collections.Counter(by_name.values())
        print(f"{backend:>8}:", ", ".join(f"{counts[kind]} {kind}" for kind in (PASSED, FAILED, SKIPPED)))
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
