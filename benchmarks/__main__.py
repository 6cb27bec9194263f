"""Measures gradwire beside Gloo and MPI, in turn, and checks every result.

A wrong result fails the run. A missed target is printed, and does not.
"""

import argparse
import importlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import re
import sys
import time
from pathlib import Path
from typing import Any

import gradwire as gw
from benchmarks.jobs import BenchmarkError
from benchmarks.report import Report, Settings
from gradwire._cli.commands import at_least
from gradwire.bench import parse_size

# Each is a module of this package with `run(settings) -> Report`.
SECTIONS = {
    "allreduce": "all-reduce through torch.distributed, beside Gloo",
    "small_call": "a 4 KiB all-reduce through torch.distributed, beside Python backends that do nothing",
    "allreduce_c": "all-reduce from C, in ordinary and in gw_alloc memory, beside Open MPI and MPICH",
    "collectives": "broadcast, all-gather, reduce-scatter and all-to-all through torch.distributed, beside Gloo",
    "crowded": "all-reduce with 4 workers on 2 cores, beside Gloo",
    "bfloat16": "all-reduce of bfloat16, beside float32 of the same bytes",
    "linearity": "time per byte at 1 GiB beside 100 MiB, and per key at 10,000 keys beside 1,000",
    "allocations": "Go allocations for each chunk, in the steady state",
    "ddp": "a DistributedDataParallel step, beside Gloo and no exchange at all",
    "optimizer": "an Adam step on the servers, beside Gloo with fused Adam, and a server's peak memory",
    "loops": "a server's updates of dense keys and of rows, with 2 loops beside 1",
    "hosts": "all-reduce between shaped network namespaces, beside Gloo; needs root",
    "readers": "8 readers fetch a version over 400 Mbit/s links, beside 1 reader and a Gloo broadcast; needs root",
    "replication": "a step with 2 copies of the state beside 1, over 400 Mbit/s links; needs root",
    "failover": "the pause in training when a server or the scheduler is killed",
    "chaos": "steps a second with a process killed every 15 s, beside none; it runs only if it is named",
    "prediction": "a timing model fitted to 2 to 16 emulated hosts, and what it predicts for 1,024 workers; needs root",
    "slow_links": "time to a test accuracy over 100 Mbit/s links, beside Gloo's DDP, fp16 and PowerSGD; needs root",
    "fp16_hook": "a DDP step over 400 Mbit/s links with our fp16 codec, beside Gloo with PyTorch's hook; needs root",
    "codecs": "each codec's bytes on the wire, its speed, and the link speed above which it stops paying",
    "straggler": "samples a second of async and sync training, with one slow worker",
    "scale": "start-up, barrier and all-reduce times, and what a node holds and sends, from 8 members to 1,024",
    "mxnet_store": "a pushpull from MXNet and from NumPy, beside MXNet's native dist_sync",
    "sparse": "a pull and push of rows, beside MXNet's native dist_sync, on ten times the rows, and memory",
    "checkpoints": "the pause of save_async and the bytes of an incremental save, beside a plain save",
    "many_keys": "init, a step, a save and a load of a million small keys; needs 15 GB, and runs only if named",
    "embeddings": "a step of 26 embedding tables, beside TorchRec and beside DDP with sparse gradients",
    "live_rows": "a reader's pull of 1,000 rows, beside Redis's MGET, idle and during training; needs redis-server",
    "tiers": "a step on a table with a tenth of its bytes in memory, or with 16-bit rows, beside float32 in memory",
    "tiers_memory": "the server's peak while a table ten times max_memory trains, saves and loads; runs only if named",
    "huge_table": "a step at 100 million rows on disk, beside 10 million; needs 15 GB of disk, and runs only if named",
    "memory": "peak memory, growth over many calls, and CPU use when idle",
}
USUAL_SECTIONS = [name for name in SECTIONS if name not in ("chaos", "tiers_memory", "huge_table")]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="sections:\n" + "\n".join(f"  {name:14}{summary}" for name, summary in SECTIONS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("sections", nargs="*", metavar="SECTION", help="default: all but chaos")
    parser.add_argument("--quick", action="store_true", help="check results on less work, and judge no target")
    parser.add_argument("--workers", type=at_least(2), default=2, help="default: 2, for which the targets are set")
    parser.add_argument(
        "--sizes",
        type=parse_size,
        nargs="+",
        default=(),
        metavar="SIZE",
        help="only these, such as 16MiB, in the sections of collectives, for mxnet_store's keys and for huge_table",
    )
    duration = f"for how long chaos kills processes (default: {Settings.duration})"
    parser.add_argument("--duration", type=at_least(1), default=Settings.duration, metavar="SECONDS", help=duration)
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures there too")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw slow_links' curves in this .svg or .png file")
    arguments = parser.parse_args()
    for name in arguments.sections:
        if name not in SECTIONS:
            parser.error(f"there is no section {name!r}; choose from {', '.join(SECTIONS)}")
    for flag, file in (("--json", arguments.json), ("--plot", arguments.plot)):
        if file and (file.is_dir() or not os.access(file.parent, os.W_OK)):
            parser.error(f"cannot write {file}; give {flag} a file in a writable folder")
    if arguments.plot:
        if arguments.plot.suffix not in (".svg", ".png"):
            parser.error(f"cannot draw {arguments.plot}; give --plot a name that ends in .svg or .png")
        if arguments.sections and "slow_links" not in arguments.sections:
            parser.error("--plot draws the slow_links section; name that section too")
        if not importlib.util.find_spec("matplotlib"):
            parser.error("--plot needs matplotlib; install it")
    return arguments


def describe_machine() -> dict[str, Any]:
    model = re.search(r"^model name\s*: (.+)$", Path("/proc/cpuinfo").read_text(), re.MULTILINE)
    build = gw.build_info()
    return {
        "cpu": model[1] if model else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "load": round(os.getloadavg()[0], 2),
        "gradwire": build["version"],
        "kernels": build["kernels"],
        "torch": importlib.metadata.version("torch"),
    }


def main() -> None:
    arguments = parse_arguments()
    settings = Settings(arguments.quick, arguments.workers, arguments.plot, tuple(arguments.sizes), arguments.duration)
    machine = describe_machine()
    print(", ".join(f"{name}: {value}" for name, value in machine.items()))
    print(f"{settings.workers} workers, float32." + (" A quick run: its times are rough." if settings.quick else ""))
    sections: dict[str, Any] = {}
    for name in arguments.sections or USUAL_SECTIONS:
        print(f"\n== {name}: {SECTIONS[name]}", flush=True)
        started = time.monotonic()
        try:
            report: Report = importlib.import_module(f"benchmarks.{name}").run(settings)
        except BenchmarkError as error:
            sys.exit(f"The {name} section failed: {error}")
        print(f"{report.text}\nThis took {time.monotonic() - started:.0f} s.", flush=True)
        sections[name] = report.records
        if arguments.json:
            # Written after each section, so that a later failure loses nothing.
            document = {"machine": machine, "quick": settings.quick, "workers": settings.workers, "sections": sections}
            arguments.json.write_text(json.dumps(document, indent=2) + "\n")


if __name__ == "__main__":
    main()
