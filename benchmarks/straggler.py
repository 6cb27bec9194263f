"""Samples a second with one slow worker: Downpour, where nobody waits for it, beside DDP, where all do.

The links are unshaped loopback. Each step sleeps, so that the pace is set by the workers' speeds and not by the cores.
"""

import os
import time
from dataclasses import asdict
from typing import Any

import torch.distributed as dist

from benchmarks import jobs, training
from benchmarks.report import Report, Settings, format_target
from benchmarks.training import BATCH_SIZE, WORKERS, Method, Trainer
from gradwire.bench import format_table

STEP_SECONDS, SLOWDOWN = 0.025, 4
TARGET = 2
LEAST_ACCURACY = 0.3

SYNC, ASYNC = "sync (DDP)", "async (Downpour)"
METHODS = {SYNC: Method("ddp"), ASYNC: Method("downpour", {"period": 1}, lr=0.05)}


def run(settings: Settings) -> Report:
    if reason := training.missing_data():
        if os.environ.get("CI"):
            raise jobs.BenchmarkError(reason)
        return Report(f"Skipped: {reason}.", [])
    slow_steps = 10 if settings.quick else 80
    rows = [[f"1 of {WORKERS} workers {SLOWDOWN}x slower", "steps of each", "samples/s", "accuracy"]]
    records: list[dict[str, Any]] = []
    with jobs.start({"straggler": jobs.launched_module(WORKERS, __name__)}, WORKERS) as started:
        for name, method in METHODS.items():
            answers = started["straggler"].ask(asdict(method), slow_steps)
            accuracy = training.checked_accuracy(name, method, answers)
            if accuracy < LEAST_ACCURACY:
                raise jobs.BenchmarkError(f"{name} did not learn: its accuracy was {accuracy:.1%}")
            steps = sorted(answer["steps"] for answer in answers)
            rate = sum(steps) * BATCH_SIZE / max(answer["seconds"] for answer in answers)
            rows.append([name, ", ".join(map(str, steps)), f"{rate:,.0f}", f"{accuracy:.1%}"])
            records.append({"name": name, "steps": steps, "samples_per_second": rate, "accuracy": accuracy})
    speedup = records[1]["samples_per_second"] / records[0]["samples_per_second"]
    met = settings.judge(speedup >= TARGET)
    records.append({"name": "async over sync", "speedup": speedup, "target": TARGET, "met": met})
    target, ideal = format_target(f"target {TARGET}x", met), ((WORKERS - 1) * SLOWDOWN + 1) / WORKERS
    summary = f"Async handles {speedup:.2f}x the samples of sync ({target}). The sleeps alone allow {ideal:g}x."
    return Report(f"{format_table(rows)}\n{summary}", records)


def train(description: dict[str, Any], slow_steps: int) -> dict[str, Any]:
    """In sync, all take `slow_steps`. In async, all work for as long as the slow worker would sleep in that many."""
    method = Method(**description)
    trainer = Trainer(method)
    pause = STEP_SECONDS * (SLOWDOWN if dist.get_rank() == WORKERS - 1 else 1)
    trainer.step()  # Links open on first use.
    dist.barrier()
    steps, started = 0, time.perf_counter()
    deadline = started + slow_steps * STEP_SECONDS * SLOWDOWN
    while steps < slow_steps if method.keeps_replicas_equal else time.perf_counter() < deadline:
        trainer.step(pause)
        steps += 1
    trainer.drain()
    seconds = time.perf_counter() - started
    answer = {"steps": steps, "seconds": seconds, **trainer.inspect()}
    trainer.close()
    return answer


if __name__ == "__main__":
    dist.init_process_group("gradwire")
    jobs.serve(train)
    dist.destroy_process_group()
