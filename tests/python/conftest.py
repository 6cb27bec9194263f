import pytest
from harness import gather, in_thread, job_settings

import gradwire as gw


@pytest.fixture
def run_job(tmp_path):
    """Like run_threads, but `create(type, **options)` makes any store, and other keywords go to gw.run_server."""

    def run(function, workers=2, servers=0, **program):
        settings = job_settings(tmp_path, workers, servers)
        stores = []  # A store that is dropped leaves its group.

        def work(rank):
            def create(type="dist_sync", **options):
                stores.append(store := gw.create(type, rank=rank, **settings, **options))
                return store

            create.rank = rank
            return function(create)

        dedicated = [in_thread(gw.run_server, rank=rank, **settings, **program) for rank in range(servers)]
        dedicated += [in_thread(gw.run_scheduler, **settings)] if servers else []
        try:
            results = gather([in_thread(work, rank) for rank in range(workers)])
        finally:
            closing = in_thread(gw.shutdown)
            closing.exception(60)
        gather([closing, *dedicated])
        return results

    return run
