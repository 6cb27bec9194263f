"""Runs Python blocks in a real job. Its processes are forks of one that has imported torch, which takes seconds."""

import multiprocessing
import os

from harness import job_settings, wait_until

import gradwire as gw

WORKERS = 2


def play(blocks, folder, variables):
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    with open("log", "a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
    if gw.role() == "worker":
        import preludes
        import torch

        torch.set_num_threads(1)
        preludes.run_section(blocks)
        gw.shutdown()
    else:
        {"server": gw.run_server, "scheduler": gw.run_scheduler}[gw.role()]()


def run_in_job(blocks, folder, servers, torch_port):
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["pytest", "torch", "torch._dynamo"])
    settings = job_settings(folder, WORKERS, servers)
    shared = dict(os.environ) | {f"GRADWIRE_{name.upper()}": str(value) for name, value in settings.items()}
    shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(torch_port), "WORLD_SIZE": str(WORKERS)}
    shared["GLOO_SOCKET_IFNAME"] = "lo"
    (folder / "log").touch()
    processes = []

    def ended():
        statuses = [process.exitcode for process in processes]
        assert not any(statuses), (folder / "log").read_text()[-6000:]
        return None not in statuses

    try:
        for role, count in (("scheduler", min(servers, 1)), ("server", servers), ("worker", WORKERS)):
            for rank in map(str, range(count)):
                variables = shared | {"GRADWIRE_ROLE": role, "GRADWIRE_RANK": rank, "RANK": rank}
                process = context.Process(target=play, args=(blocks, folder, variables))
                process.start()
                processes.append(process)
        wait_until(ended, "the job to end")
    finally:
        for process in processes:
            process.kill()
            process.join()
