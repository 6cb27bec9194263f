"""What gradwire costs a worker besides time, through torch.distributed. Memory is the worst worker's."""

import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

import gradwire as gw
import gradwire.torch
from benchmarks import jobs
from benchmarks.report import Report, Settings, format_target
from gradwire.bench import GIB, KIB, MIB, format_size, format_table


def run(settings: Settings) -> Report:
    size, calls, seconds = (64 * MIB, 1000, 1) if settings.quick else (GIB, 100_000, 10)
    # The peak comes first, so that it includes whatever the first call allocates. "Flat" allows for Go's collector.
    probes = [
        (f"peak added by an all-reduce of {format_size(size)}", "peak", size, "MiB", 128),
        (f"growth over {calls:,} calls", "growth", calls, "MiB", 4),
        (f"growth over {calls:,} compressed calls under new names", "names", calls, "MiB", 16),
        (f"CPU of all workers, idle for {seconds} s", "idle", seconds, "% of a core", 1),
    ]
    rows = [["", "", "measured", "target"]]
    records: list[dict[str, Any]] = []
    for name, transport in jobs.TRANSPORTS.items():
        command = jobs.launched_module(settings.workers, __name__, transport=transport)
        with jobs.start({name: command}, settings.workers) as started:
            for title, probe, amount, unit, limit in probes:
                answers = started[name].ask(probe, amount)
                value = sum(answers) if probe == "idle" else max(answers)
                met = settings.judge(value < limit)
                rows.append([name, title, f"{value:.2f} {unit}", format_target(f"under {limit}", met)])
                records.append(
                    {"name": name, "measure": title, "value": value, "unit": unit, "target": limit, "met": met}
                )
    return Report(format_table(rows), records)


def status_mib(field: str, process: int | str = "self") -> float:
    """Resident memory, shared segments included."""
    return jobs.proc_bytes(f"{process}/status", field) / MIB


def checked_sum(tensor: torch.Tensor) -> None:
    workers = dist.get_world_size()
    dist.all_reduce(tensor.fill_(dist.get_rank() + 1))
    # Comparing element by element would itself allocate a tensor.
    lowest, highest = map(float, torch.aminmax(tensor))
    if not lowest == highest == workers * (workers + 1) / 2:
        raise jobs.BenchmarkError(f"the sum is wrong: its elements lie between {lowest} and {highest}")


def peak(size: int) -> float:
    tensor = torch.ones(size // 4)
    # This resets VmHWM, the peak, to the present figure.
    Path("/proc/self/clear_refs").write_text("5")
    before = status_mib("VmRSS")
    checked_sum(tensor)
    return status_mib("VmHWM") - before


def growth(calls: int) -> float:
    tensor = torch.ones(KIB)

    def resident_after(count: int) -> float:
        for _ in range(count):
            checked_sum(tensor)
        return status_mib("VmRSS")

    # Pools and Go's heap first reach their working size.
    before = resident_after(calls // 5)
    return resident_after(calls) - before


def names(calls: int) -> float:
    values = np.ones(KIB, np.float32)
    with gw.create("dist_sync") as kv:
        kv.set_gradient_compression({"type": "fp16"})

        def resident_after(turns: range) -> float:
            for turn in turns:
                if kv.allreduce(values.copy(), name=f"call {turn}")[-1] != kv.num_workers:
                    raise jobs.BenchmarkError("the sum is wrong")
            return status_mib("VmRSS")

        before = resident_after(range(calls // 5))
        return resident_after(range(-calls, 0)) - before


def idle(seconds: float) -> float:
    dist.barrier()
    before = time.process_time()
    time.sleep(seconds)
    return 100 * (time.process_time() - before) / seconds


def work() -> None:
    probes: dict[str, Any] = {"peak": peak, "growth": growth, "names": names, "idle": idle}
    dist.init_process_group("gradwire")
    jobs.serve(lambda probe, amount: probes[probe](amount))
    dist.destroy_process_group()


if __name__ == "__main__":
    work()
