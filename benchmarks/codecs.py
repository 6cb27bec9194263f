"""Each codec's bytes on the wire in a real job, its speed on one core, and the link speed above which it stops paying.

A byte of gradient takes 1/B seconds on a link of B bytes a second. A codec of ratio r saves (1 - 1/r)/B of that, and
costs 1/E + 1/D at its speeds of encoding and decoding. So it pays while B < (1 - 1/r) / (1/E + 1/D). That is for one
core at each end and no overlap with the transfer, so spare cores raise it.
"""

import hashlib
import re
import shutil
import statistics
import subprocess
from dataclasses import dataclass
from typing import Any

import numpy as np

import gradwire as gw
from benchmarks import jobs
from benchmarks.report import Report, Settings, format_target
from gradwire.bench import MIB, format_table

TOLERANCE = 0.10
CHUNK_ELEMENTS = 1 << 16
ROUNDS = 4


@dataclass(frozen=True)
class Codec:
    parameters: dict[str, Any]
    # Float32 bytes over payload bytes, from the format alone.
    ratio: float
    # The least correlation between the first round's result and the true sum of normally distributed gradients.
    likeness: float
    both_ways: bool = True

    @property
    def round_trip_ratio(self) -> float:
        return self.ratio if self.both_ways else 2 / (1 / self.ratio + 1)


def dithering_ratio(levels: int) -> float:
    """For normal values. Each that is not rounded to zero takes a sign, and Elias delta codes of a gap and a level."""
    random = np.random.default_rng(0)
    sizes = np.abs(random.standard_normal((16, CHUNK_ELEMENTS)))
    rounded = np.floor(levels * sizes / sizes.max(axis=1, keepdims=True) + random.random(sizes.shape)).ravel()
    (kept,) = rounded.nonzero()
    lengths = np.floor(np.log2(np.concatenate([np.diff(kept, prepend=-1), rounded[kept]])))
    return float(32 * sizes.size / (kept.size + (lengths + 2 * np.floor(np.log2(lengths + 1)) + 1).sum()))


# Each has a Go benchmark in kvstore/compress, with the same name and ratio.
CODECS = {
    "fp16": Codec({"type": "fp16"}, 2, 0.9999),
    "bf16": Codec({"type": "bf16"}, 2, 0.9999),
    "int8": Codec({"type": "int8"}, 4 * 256 / (256 + 4), 0.999),
    "2bit": Codec({"type": "2bit", "threshold": 0.5}, 16, 0.8, both_ways=False),
    "1bit": Codec({"type": "1bit", "threshold": 0}, 32, 0.7, both_ways=False),
    "onebit": Codec({"type": "onebit"}, 32, 0.5),
    "topk": Codec({"type": "topk", "k": 0.01}, 4 / (0.01 * 6), 0.1),
    "randomk": Codec({"type": "randomk", "k": 0.01}, 100, 0.08),
    "dithering": Codec({"type": "dithering", "k": 4}, dithering_ratio(4), 0.7),
}


def run(settings: Settings) -> Report:
    speeds = kernel_speeds(settings)
    ratios = wire_ratios(settings)
    rows = [["", "one way", "both ways", "on the wire", "target", "encode GB/s", "decode GB/s", "pays below"]]
    records: list[dict[str, Any]] = []
    for name, codec in CODECS.items():
        encode, decode = speeds["Encode", name], speeds["Add", name]
        gigabits = 8 * (1 - 1 / codec.ratio) / (1 / encode + 1 / decode)
        met = settings.judge(abs(codec.round_trip_ratio / ratios[name] - 1) <= TOLERANCE)
        sizes = [f"{ratio:.2f}x" for ratio in (codec.ratio, codec.round_trip_ratio, ratios[name])]
        target = format_target(f"within {TOLERANCE:.0%}", met)
        rows.append([name, *sizes, target, f"{encode:.2f}", f"{decode:.2f}", f"{gigabits:.1f} Gbit/s"])
        records.append(
            {
                "name": name,
                "parameters": codec.parameters,
                "nominal_ratio": codec.round_trip_ratio,
                "wire_ratio": ratios[name],
                "met": met,
                "encode_gigabytes_per_second": encode,
                "decode_gigabytes_per_second": decode,
                "break_even_gigabits_per_second": gigabits,
            }
        )
    notes = (
        "The first two ratios are nominal. The third is from the workers' counters, both ways, with our headers.\n"
        "A codec pays below (1 - 1/ratio) / (1/encode + 1/decode): one way, one core at each end, no overlap."
    )
    return Report(f"{format_table(rows)}\n{notes}", records)


def kernel_speeds(settings: Settings) -> dict[tuple[str, str], float]:
    """The median GB/s of float32 for each Go benchmark and codec."""
    if not shutil.which("go"):
        raise jobs.BenchmarkError("it needs Go, to run the codecs' benchmarks; install it, or name the other sections")
    effort = ["-benchtime=5x"] if settings.quick else ["-benchtime=100ms", "-count=5"]
    command = ["go", "test", "-run=^$", "-bench=^Benchmark(Encode|Add)$", "-cpu=1", *effort, "./kvstore/compress"]
    done = subprocess.run(command, cwd=jobs.ROOT, capture_output=True, text=True)
    speeds = {}
    for kernel in ("Encode", "Add"):
        for name in CODECS:
            samples = re.findall(rf"^Benchmark{kernel}/{name}\s.*?([\d.]+) MB/s", done.stdout, re.MULTILINE)
            if done.returncode != 0 or not samples:
                raise jobs.BenchmarkError(f"go test gave no Benchmark{kernel}/{name}:\n{done.stdout}{done.stderr}")
            speeds[kernel, name] = statistics.median(map(float, samples)) / 1000
    return speeds


def wire_ratios(settings: Settings) -> dict[str, float]:
    """The server is a process of its own, so every byte of every push and reply crosses a socket."""
    size = (2 if settings.quick else 16) * MIB
    command = jobs.launched_module(settings.workers, __name__, transport="tcp", servers=1)
    ratios = {}
    with jobs.start({"codecs": command}, settings.workers) as started:
        for name, codec in CODECS.items():
            answers = started["codecs"].ask(name, size // 4)
            if len({answer["digest"] for answer in answers}) > 1:
                raise jobs.BenchmarkError(f"with {name}, the workers' results differ")
            if not (likeness := answers[0]["likeness"]) >= codec.likeness:
                raise jobs.BenchmarkError(f"{name}'s result has a correlation of only {likeness:.4f} with the true sum")
            ratios[name] = 2 * size * ROUNDS / statistics.mean(answer["bytes"] for answer in answers)
    return ratios


def exchange(kv: gw.Store, name: str, elements: int) -> dict[str, Any]:
    def wire_bytes() -> int:
        kv.barrier()
        stats = kv.stats()
        return int(stats["bytes_sent"] + stats["bytes_received"])

    gradients = np.random.default_rng(1).standard_normal((kv.num_workers, elements), np.float32)
    results = np.zeros((ROUNDS, elements), np.float32)
    kv.init(name, results[0])
    kv.set_gradient_compression(CODECS[name].parameters, [name])
    before = wire_bytes()
    for result in results:
        kv.pushpull(name, gradients[kv.rank], result)
    return {
        "bytes": wire_bytes() - before,
        "digest": hashlib.sha256(results.tobytes()).hexdigest(),
        "likeness": float(np.corrcoef(results[0], gradients.sum(axis=0))[0, 1]),
    }


if __name__ == "__main__":
    with gw.create("dist_sync") as store:
        jobs.serve(lambda name, elements: exchange(store, name, elements))
