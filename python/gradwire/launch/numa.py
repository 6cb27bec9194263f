"""Deals a host's NUMA nodes out to its workers. Memory follows, since a page is placed where it is first touched."""

from pathlib import Path

_NODES = Path("/sys/devices/system/node")


def cpus_of(local_rank: int, local_size: int, allowed: set[int], nodes_folder: Path = _NODES) -> set[int]:
    """The CPUs of one worker. Neighbouring ranks share a node, and with fewer workers than nodes each has several."""
    folders = sorted(nodes_folder.glob("node[0-9]*"), key=lambda folder: int(folder.name.removeprefix("node")))
    nodes = [cpus for folder in folders if (cpus := _parse_list((folder / "cpulist").read_text()) & allowed)]
    if len(nodes) < 2:
        return allowed
    first = local_rank * len(nodes) // local_size
    end = max(first + 1, (local_rank + 1) * len(nodes) // local_size)
    return set().union(*nodes[first:end])


def _parse_list(text: str) -> set[int]:
    """Reads the kernel's form, as in 0-3,8. A node with only memory has an empty list."""
    spans = [part.split("-") for part in text.strip().split(",") if part]
    return {cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)}
