"""Samples what long-lived processes hold, and says what has grown."""

import os
import re
import statistics
import subprocess
import sys
from pathlib import Path

# Growth that is not a leak: the collector's cycle and pooled buffers, or a connection that is still closing.
# A process may also come to hold a copy of the scheduler, or to lead those, with a connection to every other.
# Ten minutes replace over a hundred processes, so a connection or a ring left by each is beyond these.
SLACK = {"memory (KiB)": 12 << 10, "goroutines": 40, "descriptors": 16}
FETCH = "import http.client as h, sys; c = h.HTTPConnection(sys.argv[1], timeout=20); c.request('GET', '/metrics');"
FETCH += "print(c.getresponse().read().decode())"


def sample(process):
    folder = Path("/proc", str(process.child.pid))
    resident = re.findall(r"^Rss(?:Anon|Shmem):\s+(\d+)", (folder / "status").read_text(), re.MULTILINE)
    descriptors = len(os.listdir(folder / "fd"))
    fetch = process.host.command(sys.executable, "-S", "-c", FETCH, process.metrics_address)
    goroutines = re.search(r"^go_goroutines\S* (\d+)", subprocess.check_output(fetch, text=True), re.MULTILINE)
    return dict(zip(SLACK, (sum(map(int, resident)), int(goroutines[1]), descriptors), strict=True))


def trends(samples):
    """For each gauge: its name, its medians over the second and the last quarter, and whether that is flat."""
    quarter = max(1, len(samples) // 4)
    for gauge, slack in SLACK.items():
        values = [taken[gauge] for taken in samples]
        early, late = statistics.median(values[quarter : 2 * quarter]), statistics.median(values[-quarter:])
        yield gauge, early, late, late <= early + slack
