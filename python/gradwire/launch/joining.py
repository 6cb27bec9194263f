"""Finds a running job, as `gradwire top` does, and says what a process must be told to join it."""

import dataclasses

from gradwire._binding.survey import locate, survey
from gradwire.errors import ConfigError
from gradwire.launch.plan import Job

# A rank that was lost comes last, since its own launcher may be about to replace it.
_FREE_STATES = ("vacant", "gone", "lost")


def address(rendezvous: str | None) -> dict[str, str]:
    """The job's rendezvous and token, as variables."""
    found = locate(rendezvous)
    return {"GRADWIRE_RENDEZVOUS": found["rendezvous"], "GRADWIRE_TOKEN": found["token"]}


def describe(rendezvous: str | None) -> tuple[dict[str, str], list[int]]:
    """The variables that every process of the job shares, and the ranks that a new worker could take."""
    variables = address(rendezvous)
    job = survey(variables["GRADWIRE_RENDEZVOUS"], variables["GRADWIRE_TOKEN"])
    variables["GRADWIRE_NUM_WORKERS"] = str(job["workers"] - job.get("vacant", 0))
    variables["GRADWIRE_NUM_SERVERS"] = str(job["first_servers"])
    variables["GRADWIRE_MAX_WORKERS"] = str(job["workers"]) if job.get("vacant") else ""
    variables["GRADWIRE_REPLICAS"] = str(job.get("replicas", ""))
    states = [node["state"] for node in job["nodes"][: job["workers"]]] if job["elastic"] else []
    return variables, [rank for free in _FREE_STATES for rank, state in enumerate(states) if state == free]


def added_workers(request: Job) -> Job:
    """Turns a request for some workers into that many more of the running job."""
    variables, free = describe(request.rendezvous or None)
    if len(free) < request.num_workers:
        raise ConfigError(
            f"the job at {variables['GRADWIRE_RENDEZVOUS']} has room for {len(free)} more worker(s), not "
            f"{request.num_workers}; only an elastic job grows, once its store is open, and up to its --max-workers"
        )
    return dataclasses.replace(
        request,
        num_workers=int(variables["GRADWIRE_NUM_WORKERS"]),
        num_servers=int(variables["GRADWIRE_NUM_SERVERS"]),
        added_ranks=tuple(sorted(free[: request.num_workers])),
        rendezvous=variables["GRADWIRE_RENDEZVOUS"],
        # The others' launcher may have made their stores elastic. A newcomer can open no other kind.
        variables={**request.variables, **variables, "GRADWIRE_ELASTIC": "1"},
    )
