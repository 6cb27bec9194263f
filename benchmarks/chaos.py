"""Steps a second of a launched ElasticJob while its processes are killed, beside the same job left alone.

Whoever is present shares a batch of fixed size, so every step is the same work.
"""

import hashlib
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

import torch
from torch import nn

from benchmarks import jobs, training
from benchmarks.report import Report, Settings, format_target
from gradwire.bench import format_table
from gradwire.torch import ElasticJob

WORKERS, SERVERS, BATCH_SIZE = 3, 2, 768
SECONDS_BETWEEN_KILLS, TARGET, LEAST_ACCURACY = 15.0, 0.85, 0.5
NAMES = ["scheduler 0", *(f"server {rank}" for rank in range(SERVERS)), *(f"worker {rank}" for rank in range(WORKERS))]
_PATIENCE_SECONDS = 120
_STEPS_BETWEEN_LOOKS = 10


class Run:
    """The launched job. Each worker appends a line to a file in `folder` for each step."""

    def __init__(self, folder: Path, restarts: int) -> None:
        self._folder = folder
        options = ["-n", str(WORKERS), "-s", str(SERVERS), "--max-restarts", str(restarts)]
        command = [sys.executable, "-m", "gradwire", "launch", *options, "--", sys.executable, "-m", __name__]
        (folder / "steps").touch()
        with open(folder / "log", "w") as log:
            self.launcher = subprocess.Popen([*command, str(folder)], cwd=jobs.ROOT, stdout=log, stderr=log)

    def progress(self) -> tuple[int, int]:
        """The latest step, and how many workers began it."""
        log = (self._folder / "log").read_text()
        if self.launcher.poll() is not None or "starting the job again" in log:
            raise jobs.BenchmarkError(f"the job did not survive:\n{log[-4000:]}")
        with open(self._folder / "steps", "rb") as steps:
            steps.seek(max(0, steps.seek(0, os.SEEK_END) - 256))
            lines = steps.read().splitlines()[1:]
        return max(((int(line.split()[0]), int(line.split()[1])) for line in lines), default=(0, 0))

    def await_whole(self) -> None:
        start, deadline = self.progress()[0], time.monotonic() + _PATIENCE_SECONDS
        while (now := self.progress())[1] < WORKERS or now[0] < start + _STEPS_BETWEEN_LOOKS:
            if time.monotonic() > deadline:
                raise jobs.BenchmarkError(f"the job stayed at step {now[0]}, with {now[1]} workers")
            time.sleep(0.1)

    def measure(self, victims: Sequence[str | None], seconds_each: float) -> tuple[int, float]:
        """Kills each in turn. Returns the steps that the job took meanwhile, and the seconds."""
        first, started = self.progress()[0], time.monotonic()
        for count, victim in enumerate(victims, 1):
            if victim is not None:
                if not (pid := jobs.members(self.launcher.pid).get(victim)):
                    raise jobs.BenchmarkError(f"{victim} was not replaced:\n{(self._folder / 'log').read_text()}")
                os.kill(pid, signal.SIGKILL)
            time.sleep(max(0, started + count * seconds_each - time.monotonic()))
            self.progress()
        return self.progress()[0] - first, time.monotonic() - started

    def finish(self) -> float:
        """Returns the test accuracy."""
        (self._folder / "stop").touch()
        if self.launcher.wait(_PATIENCE_SECONDS) != 0:
            raise jobs.BenchmarkError(f"the job failed:\n{(self._folder / 'log').read_text()[-4000:]}")
        results = [json.loads(path.read_text()) for path in self._folder.glob("result*")]
        if len(results) != WORKERS or any(result != results[0] for result in results):
            raise jobs.BenchmarkError(f"the workers ended with different models: {results}")
        return float(results[0]["accuracy"])


def run(settings: Settings) -> Report:
    if reason := training.missing_data():
        raise jobs.BenchmarkError(reason)
    kills = max(1, round(settings.duration / SECONDS_BETWEEN_KILLS))
    victims, interval = random.Random(0).choices(NAMES, k=kills), SECONDS_BETWEEN_KILLS
    if settings.quick:
        victims, interval = ["worker 0", "server 1", "scheduler 0"], 2.0
    calm_seconds = max(len(victims) / 10, 0.5) * interval
    with tempfile.TemporaryDirectory(prefix="gradwire-") as folder:
        job = Run(Path(folder), len(victims))
        try:
            job.await_whole()
            before = job.measure([None], calm_seconds)
            steps, seconds = job.measure(victims, interval)
            job.await_whole()
            after = job.measure([None], calm_seconds)
            accuracy = job.finish()
        finally:
            job.launcher.terminate()
            job.launcher.wait()
    if accuracy < LEAST_ACCURACY:
        raise jobs.BenchmarkError(f"the job did not learn: its accuracy was {accuracy:.1%}")
    phases = {
        "undisturbed, before": before,
        f"a kill every {interval:g} s": (steps, seconds),
        "undisturbed, after": after,
    }
    rows = [[name, f"{took:.0f} s", f"{count:,}", f"{count / took:.1f}"] for name, (count, took) in phases.items()]
    kept = steps / seconds / ((before[0] + after[0]) / (before[1] + after[1]))
    met, killed = settings.judge(kept >= TARGET), ", ".join(_by_role(victims))
    summary = (
        f"It kept {kept:.1%} of its steps a second ({format_target(f'target {TARGET:.0%}', met)}) through kills of "
        f"{killed}. All {WORKERS} workers ended with one model, of {accuracy:.1%} test accuracy."
    )
    record = {"name": "kept", "phases": phases, "victims": victims, "kept": kept, "accuracy": accuracy, "met": met}
    return Report(f"{format_table([['', 'time', 'steps', 'steps/s'], *rows])}\n{summary}", [record])


def _by_role(victims: Sequence[str]) -> list[str]:
    return [f"{sum(name.startswith(role) for name in victims)} {role}(s)" for role in ("worker", "server", "scheduler")]


def train(folder: Path) -> None:
    torch.manual_seed(0)
    images, labels = training.dataset("train")
    model = nn.Sequential(nn.Linear(28 * 28, training.WIDTH), nn.ReLU(), nn.Linear(training.WIDTH, 10))
    job = ElasticJob(model, torch.optim.Adam(model.parameters(), lr=1e-3))
    with open(folder / "steps", "ab", buffering=0) as steps:
        for step in job.steps(2**62):
            steps.write(b"%d %d\n" % (step, len(job.present)))
            stop = torch.tensor([int((folder / "stop").exists())])
            if step % _STEPS_BETWEEN_LOOKS == 0 and job.store.allreduce(stop, "max"):
                break
            batch = torch.randint(len(labels), (BATCH_SIZE,), generator=torch.Generator().manual_seed(step))
            own = batch[job.present.index(job.rank) :: len(job.present)]
            torch.autograd.backward(nn.functional.cross_entropy(model(training.standardize(images[own])), labels[own]))
    with torch.no_grad():
        test_images, test_labels = training.test_set()
        accuracy = float((model(test_images).argmax(1) == test_labels).float().mean())
        digest = hashlib.sha256(nn.utils.parameters_to_vector(model.parameters()).numpy().tobytes()).hexdigest()
    (folder / f"result{job.rank}").write_text(json.dumps({"digest": digest, "accuracy": accuracy}))


if __name__ == "__main__":
    train(Path(sys.argv[1]))
