"""Time to a test accuracy between hosts with slow links: our codecs and algorithms, beside Gloo and PyTorch's hooks.

One job trains by each method in turn, from the same weights and on the same batches. The clock runs while the workers
train, and stops while they are evaluated.
"""

import itertools
import os
import sys
import time
from dataclasses import asdict
from typing import Any

import torch.distributed as dist

from benchmarks import hosts, jobs, training
from benchmarks.curves import Curve, Point, draw
from benchmarks.network import NetworkError, private_network, unavailable
from benchmarks.report import Report, Settings, format_target
from benchmarks.training import SCHEDULE_STEPS, WORKERS, Method, Trainer
from gradwire.bench import format_table

MEGABITS = 100
ACCURACY_MARGIN = 0.01
TARGET = 5
STEPS_BETWEEN_TESTS = 10
QUICK_STEPS, QUICK_WIDTH = 40, 16
# Below these, a method is broken rather than slow. Guessing scores 0.1.
LEAST_ACCURACY, LEAST_QUICK_ACCURACY = 0.6, 0.3

PLAIN = "Gloo DDP"
PEERS = {
    PLAIN: Method("ddp"),
    "Gloo, fp16 hook": Method("fp16 hook"),
    # PyTorch advises plain all-reduce for the first tenth of the steps. The second entry starts as early as it can.
    "Gloo, PowerSGD": Method(
        "powersgd hook", {"matrix_approximation_rank": 2, "start_powerSGD_iter": SCHEDULE_STEPS // 10}
    ),
    "Gloo, PowerSGD at once": Method("powersgd hook", {"matrix_approximation_rank": 2, "start_powerSGD_iter": 2}),
}
CODECS = {
    "fp16": Method("codec", {"type": "fp16"}),
    "bf16": Method("codec", {"type": "bf16"}),
    "int8": Method("codec", {"type": "int8"}),
    "2bit": Method("codec", {"type": "2bit", "threshold": 0.025}),
    "1bit": Method("codec", {"type": "1bit", "threshold": 0}, loss_scale=128),
    # Error feedback delays updates, so these three need smaller steps, and no momentum after the exchange.
    "onebit": Method("codec", {"type": "onebit", "momentum": 0.9}, lr=0.03, momentum=0, schedule_steps=720),
    "topk": Method("codec", {"type": "topk", "k": 0.02, "momentum": 0.9}, lr=0.05, momentum=0, schedule_steps=400),
    "randomk": Method("codec", {"type": "randomk", "k": 0.1}, lr=0.2, momentum=0, schedule_steps=960),
    "dithering": Method("codec", {"type": "dithering", "k": 4}),
}
DILOCO = {"period": 20, "outer_lr": 1.0, "outer_momentum": 0.5}
ALGORITHMS = {
    "Downpour": Method("downpour", {"period": 2}, schedule_steps=480),
    "EASGD": Method("elastic", {"period": 10, "moving_rate": 0.225}, lr=0.3, momentum=0, schedule_steps=720),
    "EAMSGD": Method("elastic", {"period": 10, "moving_rate": 0.225}, schedule_steps=320),
    "DiLoCo": Method("diloco", DILOCO),
    "DiLoCo, int8": Method("diloco", {**DILOCO, "compression": {"type": "int8"}}),
}
QUICK_METHODS = (PLAIN, "Gloo, PowerSGD at once", "topk", "EAMSGD", "DiLoCo, int8")
GROUPS = {"PyTorch on Gloo": PEERS, "gradwire's codecs": CODECS, "gradwire's algorithms": ALGORITHMS}


def run(settings: Settings) -> Report:
    if reason := unavailable() or training.missing_data():
        if os.environ.get("CI"):
            raise jobs.BenchmarkError(reason)
        return Report(f"Skipped: {reason}.", [])
    try:
        with private_network(WORKERS, MEGABITS) as network:
            commands = hosts.commands(network, hosts.Layout("gloo"), hosts.FIRST_PORT, __name__)
            with jobs.start_by_hand({"slow links": commands}, WORKERS) as started:
                curves, goal = race(started["slow links"], settings)
    except NetworkError as error:
        raise jobs.BenchmarkError(f"{error}; name the other sections to leave this one out") from error
    if settings.plot:
        panels = {
            title: {name: curves[name] for name in curves if name in (PLAIN, *group)} for title, group in GROUPS.items()
        }
        draw(panels, goal, settings.plot)
    return report(curves, goal, settings)


def race(job: jobs.Job, settings: Settings) -> tuple[dict[str, Curve], float]:
    """Plain DDP runs its whole schedule, which sets the goal of the others and the time that they have."""
    curves: dict[str, Curve] = {}
    for name, method in {**PEERS, **CODECS, **ALGORITHMS}.items():
        if settings.quick and name not in QUICK_METHODS:
            continue
        job.ask("start", asdict(method), QUICK_WIDTH if settings.quick else training.WIDTH)
        curve = curves[name] = Curve([])
        while not (curve.points and is_finished(curve, curves[PLAIN], settings)):
            curve.points.append(advance(job, name, method, curve.last))
        job.ask("close")
        print(f"{name}: {curve.last.accuracy:.1%} after {curve.last.seconds:.1f} s", file=sys.stderr, flush=True)
        if curve.best < (LEAST_QUICK_ACCURACY if settings.quick else LEAST_ACCURACY):
            raise jobs.BenchmarkError(f"{name} did not learn: its best accuracy was {curve.best:.1%}")
    return curves, goal_of(curves[PLAIN])


def goal_of(plain: Curve) -> float:
    return plain.last.accuracy - ACCURACY_MARGIN


def is_finished(curve: Curve, plain: Curve, settings: Settings) -> bool:
    if settings.quick:
        return curve.last.steps >= QUICK_STEPS
    if curve is plain:
        return curve.last.steps >= SCHEDULE_STEPS
    return curve.last.accuracy >= goal_of(plain) or curve.last.seconds >= plain.last.seconds


def advance(job: jobs.Job, name: str, method: Method, last: Point) -> Point:
    """Tests come just after an exchange, and thin out once the schedule is over, since they take time too."""
    least = STEPS_BETWEEN_TESTS * (1 + last.steps // SCHEDULE_STEPS)
    steps = next(count for count in itertools.count(least) if count % method.period == 0)
    seconds = job.seconds("train", steps)
    accuracy = training.checked_accuracy(name, method, job.ask("inspect"))
    return Point(last.steps + steps, last.seconds + seconds, accuracy)


def report(curves: dict[str, Curve], goal: float, settings: Settings) -> Report:
    rows = [[f"{WORKERS} workers, {MEGABITS} Mbit/s", "a step", "best", f"steps to {goal:.1%}", "time", "vs plain DDP"]]
    records: list[dict[str, Any]] = []
    plain = curves[PLAIN].reaching(goal)
    assert plain
    speedups = {}
    for name, curve in curves.items():
        cells = ["not reached", "", ""]
        if point := curve.reaching(goal):
            speedups[name] = plain.seconds / point.seconds
            cells = [str(point.steps), f"{point.seconds:.2f} s", f"{speedups[name]:.1f}x"]
        rows.append([name, f"{curve.last.seconds / curve.last.steps * 1e3:.1f} ms", f"{curve.best:.1%}", *cells])
        records.append({"name": name, "speedup": speedups.get(name), **asdict(curve)})

    def best_of(names: list[str]) -> tuple[str, float]:
        return max(((name, speedups.get(name, 0.0)) for name in names), key=lambda pair: pair[1])

    ours, speedup = best_of([*CODECS, *ALGORITHMS])
    _, powersgd = best_of([name for name, method in PEERS.items() if method.exchange == "powersgd hook"])
    met = settings.judge(speedup >= TARGET)
    records.append(
        {
            "name": "best",
            "method": ours if speedup else None,
            "goal": goal,
            "speedup": speedup,
            "target": TARGET,
            "met": met,
        }
    )
    target = format_target(f"target {TARGET}x", met)
    summary = f"Our best is {ours}, at {speedup:.1f}x" if speedup else f"None of ours reached {goal:.1%}"
    summary += f" ({target}). " + (f"PowerSGD's best is {powersgd:.1f}x." if powersgd else "PowerSGD did not reach it.")
    return Report(f"{format_table(rows)}\n{summary}", records)


class Worker:
    """The driver's requests name these methods."""

    def start(self, method: dict[str, Any], width: int) -> None:
        self._trainer = Trainer(Method(**method), width)

    def train(self, steps: int) -> float:
        started = time.perf_counter()
        for _ in range(steps):
            self._trainer.step()
        self._trainer.drain()
        return time.perf_counter() - started

    def inspect(self) -> dict[str, Any]:
        return self._trainer.inspect()

    def close(self) -> None:
        self._trainer.close()


if __name__ == "__main__":
    dist.init_process_group("gloo")
    worker = Worker()
    jobs.serve(lambda request, *arguments: getattr(worker, request)(*arguments))
    dist.destroy_process_group()
