"""Lays a survey out as lines of plain text."""

import collections
from collections.abc import Sequence
from typing import Any

Survey = dict[str, Any]

_NODE_TITLES = ("NODE", "HOST", "PID", "STATE", "SENT/s", "RECEIVED/s", "CALLS/s", "PENDING")
_NODE_ALIGNMENT = "<<><>>>>"
_LONGEST_HOST = 20
_NAMED_NODES = 4
_COPY_TITLES = ("PRIMARY", "BACKUP", "FILLING")
_NAMED_STORES = 3


def printable(text: str) -> str:
    """Spells out what a terminal would act on: escape sequences, line breaks and bidirectional controls."""
    return "".join(each if each.isprintable() else each.encode("unicode_escape").decode() for each in text)


def lines(job: Survey, height: int | None = None) -> list[str]:
    """With a height, the tables are cut to fit, and the nodes that need attention stay."""
    heading, waits = _heading(job), job["waiting"]
    node_rows, wait_rows = len(job["nodes"]), len(waits)
    if height is not None:
        # Each table has a blank line and its titles above it.
        room = max(height - len(heading) - 4, 4)
        wait_rows = min(wait_rows, max(room - node_rows, room // 2))
        node_rows = min(node_rows, room - wait_rows)
    nodes = _node_table(job, node_rows)
    waiting = _table(("WAITED", "FOR", "WHAT"), "><<", [_wait_row(job, wait) for wait in waits], wait_rows)
    return [*heading, "", *nodes, "", *(waiting if waits else ["Nothing is waiting."])]


def partition_lines(job: Survey) -> list[str]:
    """Where each partition's copies are."""

    def names(nodes: Sequence[int]) -> str:
        return ", ".join(job["nodes"][node]["name"] for node in nodes) or "-"

    rows = [
        [store["label"], str(number), names([each["primary"]]), names(each["backups"]), names(each["learners"])]
        for store in job["stores"]
        for number, each in enumerate(store["partitions"])
    ]
    table = _table(("STORE", "PARTITION", *_COPY_TITLES), "<><<<", rows, len(rows))
    return [*_heading(job), "", *(table if rows else ["No store is replicated."])]


def _node_table(job: Survey, rows: int) -> list[str]:
    nodes = _ordered(job, rows)
    if not job["stores"]:
        return _table(_NODE_TITLES, _NODE_ALIGNMENT, list(map(_node_row, nodes)), rows)
    partitions = [partition for store in job["stores"] for partition in store["partitions"]]
    holders = [[each["primary"] for each in partitions]]
    holders += [[node for each in partitions for node in each[kind]] for kind in ("backups", "learners")]
    counts = [collections.Counter(job["nodes"][node]["name"] for node in each) for each in holders]
    cells = [_node_row(node) + [str(count[node["name"]] or "-") for count in counts] for node in nodes]
    return _table(_NODE_TITLES + _COPY_TITLES, _NODE_ALIGNMENT + ">>>", cells, rows)


def _copies(job: Survey) -> list[str]:
    """A line for each replicated store, and first for those that lack copies."""

    def by_copies(store: Survey) -> list[tuple[int, int]]:
        return sorted(collections.Counter(1 + len(each["backups"]) for each in store["partitions"]).items())

    stores = sorted(job["stores"], key=lambda store: by_copies(store)[0][0] - store["replicas"])
    found = []
    for store in stores[:_NAMED_STORES]:
        groups = [f"{_count(number, 'partition')} with {copies}" for copies, number in by_copies(store)]
        summary = f"{', '.join(groups)} of {store['replicas']}; {_count(store['failovers'], 'failover')}"
        found.append(f"Copies in {printable(store['label'])}: {summary}")
    return found + ([f"and {_count(len(stores) - len(found), 'more store')}"] if len(found) < len(stores) else [])


def _readers(job: Survey) -> list[str]:
    reports = [node["report"] for node in job["nodes"] if node["report"]]
    connections, sent = (sum(report[field] for report in reports) for field in ("readers", "reader_bytes_sent"))
    return [f"Readers: {_count(connections, 'connection')}; {_bytes(sent)} sent so far"] if connections else []


def _heading(job: Survey) -> list[str]:
    traits = [_count(job["workers"], "worker"), _count(job["servers"], "server")]
    traits += ["elastic"] if job["elastic"] else []
    traits += [] if job["formed"] else ["still forming"]
    heading = [f"Job: {', '.join(traits)}, at {printable(job['rendezvous'])}"]
    if slowest := job["slowest"]:
        heading.append(f"Slowest: rank {slowest['rank']}, awaited for {slowest['seconds']:.1f} s of the last 10 s")
    else:
        heading.append("Slowest: nobody has been awaited lately")
    heading += _copies(job) + _readers(job)
    if job.get("stale"):
        heading.append("The scheduler is frozen or cut off. This is its last answer.")
    return heading


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"


def _ordered(job: Survey, rows: int) -> list[Survey]:
    nodes: list[Survey] = job["nodes"]
    if rows >= len(nodes):
        return nodes
    slowest = nodes[job["slowest"]["rank"]] if job["slowest"] else None
    return sorted(nodes, key=lambda node: (node is not slowest, _state(node) not in ("silent", "lost", "missing")))


def _state(node: Survey) -> str:
    return "silent" if node["silent"] else str(node["state"])


def _node_row(node: Survey) -> list[str]:
    row = [node["name"], node["host"][:_LONGEST_HOST] or "-", str(node["pid"] or "-"), _state(node)]
    if (report := node["report"]) is None:
        return row + ["-"] * (len(_NODE_TITLES) - len(row))
    rates = [_bytes(report["sent_per_second"]), _bytes(report["received_per_second"])]
    return [*row, *rates, f"{report['requests_per_second']:.1f}", str(report["pending_requests"])]


def _wait_row(job: Survey, wait: Survey) -> list[str]:
    names = [job["nodes"][node]["name"] for node in wait["awaiting"][:_NAMED_NODES]]
    if more := len(wait["awaiting"]) - len(names) + wait.get("more", 0):
        names.append(f"{more} more")
    waited = f"{wait['seconds']:.1f} s" if wait["seconds"] else "-"
    return [waited, ", ".join(names) or "its peers", f"{wait['what']} in {wait['in']}"]


def _bytes(count: float) -> str:
    for unit in ("B", "kB", "MB"):
        if count < 999.95:
            return f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:.1f} GB"


def _table(titles: Sequence[str], alignment: str, rows: list[list[str]], most: int) -> list[str]:
    shown = rows if len(rows) <= most else rows[: most - 1]
    cells = [titles, *([printable(cell) for cell in row] for row in shown)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    text = [
        "  ".join(f"{cell:{side}{width}}" for cell, side, width in zip(row, alignment, widths, strict=True)).rstrip()
        for row in cells
    ]
    return text + ([f"and {len(rows) - len(shown)} more"] if len(shown) < len(rows) else [])
