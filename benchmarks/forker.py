"""Forks a job's workers onto emulated hosts, since importing PyTorch in each would take most of a benchmark's time.

    python -m benchmarks.forker NAMESPACE,NAMESPACE,... MODULE ARGUMENT...

Rank r runs the module in the r-th network namespace. The exit status is 1 if any worker failed.
"""

import ctypes
import importlib
import os
import runpy
import signal
import sys

_CLONE_NEWNET, _PR_SET_PDEATHSIG = 0x40000000, 1


def become_worker(rank: int, namespace: str) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    with open(f"/run/netns/{namespace}", "rb") as file:
        if libc.setns(file.fileno(), _CLONE_NEWNET):
            raise OSError(ctypes.get_errno(), f"cannot enter the network namespace {namespace}")
    os.environ["RANK"] = os.environ["GRADWIRE_RANK"] = str(rank)


def main() -> None:
    namespaces, module, *arguments = sys.argv[1:]
    # Importing gradwire does not load its library, which a forked child could not use.
    importlib.import_module(module)
    del sys.modules[module]
    ranks = list(enumerate(namespaces.split(",")))
    for rank, namespace in ranks:
        if os.fork() == 0:
            become_worker(rank, namespace)
            sys.argv = [module, *arguments]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
            return
    # Stopping at the first failure ends the other workers too.
    sys.exit(any(os.wait()[1] for _ in ranks))


if __name__ == "__main__":
    main()
