"""Draws all-reduce speed against size, from the file that `python -m benchmarks --json` wrote."""

import argparse
import json
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.figure import Figure

from benchmarks.curves import STYLE
from benchmarks.floor import NAME as FLOOR
from gradwire.bench import format_size

PANELS = {"allreduce": "Through PyTorch", "allreduce_c": "From C"}
COLORS = {"gradwire": "C0", "gradwire, TCP": "C9", "Gloo": "C1", "Open MPI": "C3", FLOOR: "gray"}
COLORS |= {"gradwire, gw_alloc": "C2", "MPICH": "C4", "gradwire, encrypted TCP": "C5"}


def draw_panel(axes: Any, records: list[dict[str, Any]]) -> None:
    sizes = sorted({record["bytes"] for record in records})
    for name in dict.fromkeys(record["name"] for record in records):
        seconds = {record["bytes"]: record["seconds"]["median"] for record in records if record["name"] == name}
        rates = [size / seconds[size] / 1e9 for size in sizes]
        axes.loglog(sizes, rates, "--" if name == FLOOR else "o-", color=COLORS[name], markersize=4, label=name)
    axes.set_xticks(sizes, [format_size(size) for size in sizes], fontsize=8)
    axes.yaxis.set_major_formatter("{x:g}")
    axes.minorticks_off()
    axes.grid(alpha=0.25)
    axes.legend(loc="lower right", frameon=False)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.plot", description=__doc__)
    parser.add_argument("figures", type=Path, help="the JSON file of a run of allreduce, allreduce_c or both")
    parser.add_argument("picture", type=Path, help="the .svg or .png file to write")
    arguments = parser.parse_args()
    try:
        document = json.loads(arguments.figures.read_text())
        panels = {title: document["sections"][name] for name, title in PANELS.items() if name in document["sections"]}
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"cannot read figures from {arguments.figures} ({error}); write them with --json")
    if not panels:
        parser.error(f"{arguments.figures} has no all-reduce; run the section {' or '.join(PANELS)}")
    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(8, 3.2), layout="constrained")
        row = figure.subplots(1, len(panels), sharey=True, squeeze=False)[0]
        for axes, (title, records) in zip(row, panels.items(), strict=True):
            draw_panel(axes, records)
            axes.set_title(f"{title}, {document['workers']} workers", loc="left", fontweight="bold")
        row[0].set_ylabel("all-reduce, GB/s of one worker's tensor")
        try:
            figure.savefig(arguments.picture, metadata={"Date": None})
        except (OSError, ValueError) as error:
            parser.error(f"cannot draw {arguments.picture}: {error}")


if __name__ == "__main__":
    main()
