"""A worker of the tiers and huge_table sections: that of the sparse section, on a table with the given options."""

import json
import sys

from benchmarks import jobs
from benchmarks.sparse_worker import OwnClient, Worker

if __name__ == "__main__":
    height = int(sys.argv[1])
    options = json.loads(sys.argv[2])
    # A 16-bit row drifts by up to one part in a thousand with each update.
    tolerance = 0.1 if "dtype" in options else 1e-4
    jobs.serve(Worker(OwnClient("table", height, **options), height, tolerance).answer)
