"""A worker of the tiers and huge_table sections: that of the sparse section, on a table with the given options."""

import json
import sys
from typing import Any

import numpy as np

from benchmarks import jobs
from benchmarks.sparse_worker import KEY, SCATTER, SPREAD, OwnClient, Worker

_PULL_ROWS = 100_000


def work(height: int, options: dict[str, Any]) -> None:
    client = OwnClient("table", height, **options)
    # A 16-bit row drifts by up to one part in a thousand with each update.
    worker = Worker(client, height, 0.1 if "dtype" in options else 1e-4)

    def warm_up() -> None:
        """Pulls the most popular tenth of the rows, and then hundredth, as hours of training would have."""
        for count in (height // 10, height // 100):
            ids = np.sort(np.arange(count) * SCATTER % height * options.get("spread", SPREAD))
            for first in range(client.store.rank * _PULL_ROWS, count, client.store.num_workers * _PULL_ROWS):
                client.store.row_sparse_pull(KEY, ids[first : first + _PULL_ROWS])
            client.barrier()

    def answer(request: str, argument: Any = None) -> Any:
        return client.store.table_info(KEY) if request == "info" else worker.answer(request, argument)

    warm_up()
    jobs.serve(answer)


if __name__ == "__main__":
    work(int(sys.argv[1]), json.loads(sys.argv[2]))
