"""run_cases.py MODULE.FUNCTION... runs each case on both backends, and leaves results and logs in this folder.

Importing a trainer takes far longer than training with it. So this process imports them once, and forks the ranks of
each run, which thus shares no state with any other. A function whose name starts with "check_" is run once.
"""

import gc
import importlib
import itertools
import os
import pickle
import signal
import sys
import traceback
from pathlib import Path

import torch._dynamo  # noqa: F401 - Every optimizer imports it.
import torch.distributed as dist
from recipe import Run

import gradwire.torch  # noqa: F401 - It loads the library only once a group is made.

RANKS = 2
# The job has a network namespace to itself.
PORTS = itertools.count(20000)


def be_rank(case, run, stem):
    try:
        log = os.open(f"{stem}.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644)
        os.dup2(log, 1)
        os.dup2(log, 2)
        result = case(run)
        if dist.is_initialized():
            dist.barrier()
            dist.destroy_process_group()
        Path(f"{stem}.pickle").write_bytes(pickle.dumps(result))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def ranks_to_fork():
    """Each rank, with the variables that torchrun would give it. Under mpirun, this process is one rank already."""
    if "OMPI_COMM_WORLD_RANK" in os.environ:
        return {int(os.environ["OMPI_COMM_WORLD_RANK"]): {}}
    shared = {"MASTER_ADDR": "127.0.0.1", "WORLD_SIZE": str(RANKS), "LOCAL_WORLD_SIZE": str(RANKS)}
    return {rank: {"RANK": str(rank), "LOCAL_RANK": str(rank), **shared} for rank in range(RANKS)}


def run_ranks(case, run):
    os.environ["MASTER_PORT"] = str(next(PORTS))
    run.folder.mkdir(exist_ok=True)
    children = set()
    for rank, variables in ranks_to_fork().items():
        if (child := os.fork()) == 0:
            os.environ.update(variables)
            be_rank(case, run, run.folder / f"{'resumed' if run.resumes else 'whole'}{rank}")
        children.add(child)
    while children:
        child, status = os.wait()
        children.discard(child)
        for other in children if status else ():
            os.kill(other, signal.SIGKILL)


def main():
    names = [argument.split(".") for argument in sys.argv[1:]]
    cases = [getattr(importlib.import_module(module), function) for module, function in names]
    gc.freeze()
    for case in cases:
        is_check = case.__name__.startswith("check_")
        for backend, resumes in [("gradwire", False)] if is_check else itertools.product(["gloo", "gradwire"], [0, 1]):
            run_ranks(case, Run(backend, Path(f"{case.__name__}-{backend}").absolute(), bool(resumes)))


if __name__ == "__main__":
    main()
