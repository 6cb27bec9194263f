"""Test accuracy against training time, and its plot."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

# Text stays text and IDs are fixed, so that a file is small and changes only with its data.
STYLE: dict[Any, Any] = {"svg.fonttype": "none", "svg.hashsalt": "gradwire", "font.size": 9}


class Point(NamedTuple):
    steps: int
    seconds: float
    accuracy: float


@dataclass(frozen=True)
class Curve:
    points: list[Point]

    @property
    def last(self) -> Point:
        return self.points[-1] if self.points else Point(0, 0.0, 0.0)

    @property
    def best(self) -> float:
        return max(point.accuracy for point in self.points)

    def reaching(self, accuracy: float) -> Point | None:
        return next((point for point in self.points if point.accuracy >= accuracy), None)


def draw(panels: Mapping[str, Mapping[str, Curve]], goal: float, file: Path) -> None:
    """The first curve of each panel is the reference. A dot marks where a curve reaches the goal."""
    import matplotlib
    from matplotlib.figure import Figure

    with matplotlib.rc_context(STYLE):
        figure = Figure(figsize=(8, 2.7 * len(panels)), layout="constrained")
        column = figure.subplots(len(panels), sharex=True, sharey=True, squeeze=False)[:, 0]
        for axes, (title, curves) in zip(column, panels.items(), strict=True):
            axes.axhline(100 * goal, color="gray", linestyle="--", linewidth=0.8)
            for index, (name, curve) in enumerate(curves.items()):
                color = f"C{index - 1}" if index else "black"
                seconds, percents = zip(*((point.seconds, 100 * point.accuracy) for point in curve.points), strict=True)
                axes.plot(seconds, percents, color=color, linewidth=1.2, label=name)
                if point := curve.reaching(goal):
                    axes.plot(point.seconds, 100 * point.accuracy, "o", color=color, markersize=5)
            axes.set(xscale="log", ylim=(100 * goal - 8, 100 * goal + 2), ylabel="test accuracy, %")
            axes.set_title(title, loc="left", fontweight="bold")
            axes.legend(loc="center left", bbox_to_anchor=(1, 0.5), frameon=False)
            axes.grid(alpha=0.25)
        left, right = column[-1].get_xlim()
        ticks = [tick for tick in (0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100) if left <= tick <= right]
        column[-1].set_xticks(ticks, [f"{tick:g}" for tick in ticks])
        column[-1].minorticks_off()
        column[-1].set_xlabel("training time, seconds (log scale); the dashed line is the target")
        figure.savefig(file, metadata={"Date": None})
