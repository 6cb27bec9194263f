"""Fixtures that run a function on every rank of a job, as processes or as threads."""

import itertools
import os

import pytest
from harness import Job, gather, in_thread, job_settings

import gradwire as gw
from gradwire import roles

LAUNCHER_PREFIXES = ("GRADWIRE_", "DMLC_", "MASTER_", "TORCHELASTIC_", "OMPI_COMM_", "PMI_", "SLURM_")
LAUNCHER_PREFIXES += ("HOROVOD_", "BYTEPS_", "MV2_", "PMIX_", "PALS_")


@pytest.fixture(autouse=True)
def _outside_any_job(monkeypatch):
    for name in list(os.environ):
        if name.startswith(LAUNCHER_PREFIXES) or name in ("RANK", "WORLD_SIZE"):
            monkeypatch.delenv(name)


@pytest.fixture
def new_job(tmp_path):
    """new_job() makes a harness.Job whose processes end with the test."""
    jobs, numbers = [], itertools.count()

    def make():
        jobs.append(Job(tmp_path / f"job{next(numbers)}"))
        return jobs[-1]

    yield make
    for job in jobs:
        job.stop()


@pytest.fixture
def run_workers(new_job):
    """run_workers(function, *arguments, workers=2, servers=0, env=None) returns each worker process's result."""

    def run(function, *arguments, workers=2, **settings):
        job = new_job().start(function, *arguments, workers=workers, **settings).wait()
        return [job.result(rank) for rank in range(workers)]

    return run


@pytest.fixture
def run_threads(tmp_path):
    """run_threads(function, workers=2, servers=0, **program) calls function(create) on a thread for each rank.

    `create(type="dist_sync", **options)` makes a store of that rank, and `create.rank` is the rank.
    `program` goes to gw.run_server.
    """

    def run(function, workers=2, servers=0, **program):
        settings = job_settings(tmp_path, workers, servers)
        # Dropping a store closes it, and a rank that returned early would then fail the others.
        stores = []

        def work(rank):
            def create(type="dist_sync", **options):
                store = gw.create(type, **{**settings, "rank": rank, **options})
                stores.append(store)
                return store

            create.rank = rank
            return function(create)

        dedicated = [in_thread(roles.run_server, rank=rank, **settings, **program) for rank in range(servers)]
        dedicated += [in_thread(roles.run_scheduler, **settings)] if servers else []
        try:
            results = gather([in_thread(work, rank) for rank in range(workers)])
        finally:
            closing = in_thread(gw.shutdown)
            closing.exception(60)
        gather([closing, *dedicated])
        return results

    return run


@pytest.fixture(params=["shm", "tcp"])
def transport(request, monkeypatch):
    monkeypatch.setenv("GRADWIRE_TRANSPORT", {"shm": "auto", "tcp": "tcp"}[request.param])
    return request.param


@pytest.fixture
def local():
    with gw.create("local") as store:
        yield store
