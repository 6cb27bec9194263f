"""Plays one role of a job that ps-lite's variables describe, as BytePS's bpslaunch does.

Something else starts this on every host. DMLC_NUM_WORKER and DMLC_WORKER_ID count those hosts, not their processes.
"""

import contextlib
import dataclasses
import glob
import secrets
from collections.abc import Mapping, Sequence

from gradwire._binding import host_info
from gradwire.errors import ConfigError
from gradwire.launch import network, reaper, supervisor
from gradwire.launch.machine import LocalMachine, Order
from gradwire.launch.output import Console
from gradwire.launch.plan import Job, Meeting, Role, Slot
from gradwire.launch.restarts import Restarts

_LARGEST_NUMBER = 65535


class OneRole:
    def __init__(self, template: Job, environment: Mapping[str, str]) -> None:
        """The template gives all but the job's size and hosts."""
        if template.max_restarts:
            raise ConfigError("--max-restarts needs a launcher of the whole job; give -n or -H, or leave it out")
        self._environment = {name: value.strip() for name, value in {**environment, **template.variables}.items()}
        self._role = self._read_role()
        self._num_hosts = self._number("DMLC_NUM_WORKER", 1)
        self._local_size = self._read_local_size()
        workers, servers = self._num_hosts * self._local_size, self._number("DMLC_NUM_SERVER", 0, default=0)
        self._job = dataclasses.replace(template, num_workers=workers, num_servers=servers)
        self._rendezvous = template.rendezvous or self._read_rendezvous()
        # ps-lite's scheduler deals out ranks, and so does ours.
        self._has_rank = self._role is Role.SCHEDULER
        self.slots = self._worker_slots() if self._role is Role.WORKER else [self._serving_slot()]

    @property
    def needs_command(self) -> bool:
        return self._job.runs_command(self.slots[0])

    def run(self) -> int:
        console = Console()
        if self._local_size > 1 and self._job.num_servers and not self._environment.get("BYTEPS_LOCAL_SIZE"):
            size = self._local_size
            console.say(f"starting a worker for each of {size} GPUs; other roles must have BYTEPS_LOCAL_SIZE={size}")
        reaper.allow_descriptors(len(self.slots))
        with contextlib.closing(LocalMachine()) as machine:
            master = self._master(machine)

            def tasks(scratch: str) -> Sequence[supervisor.Task]:
                # No secret made here could reach the other hosts, so the library finds the token by itself.
                token = self._environment.get("GRADWIRE_TOKEN", "")
                rendezvous = self._rendezvous or f"file://{scratch}/rendezvous"
                meeting = Meeting(secrets.token_hex(8), scratch, rendezvous, master, token)
                return [supervisor.Task(slot, machine, self._order_for(slot, meeting), True) for slot in self.slots]

            return supervisor.supervise(tasks, console, prefix_stdout=len(self.slots) > 1, restarts=Restarts())

    def _order_for(self, slot: Slot, meeting: Meeting) -> Order:
        order = self._job.order_for(slot, meeting)
        variables = order["variables"]
        if self._environment.get("DMLC_INTERFACE"):
            order["defaults"]["GRADWIRE_INTERFACE"] = self._environment["DMLC_INTERFACE"]
        if slot.role is Role.WORKER:
            variables.update(BYTEPS_LOCAL_RANK=str(slot.local_rank), BYTEPS_LOCAL_SIZE=str(slot.local_size))
        if not self._has_rank:
            for name in ("GRADWIRE_RANK", "RANK", "ROLE_RANK", "GROUP_RANK"):
                variables.pop(name, None)
        return order

    def _master(self, machine: LocalMachine) -> tuple[str, int] | None:
        """Only with no servers do the variables say where worker 0 is: it then runs the scheduler."""
        if self._role is not Role.WORKER or self._environment.get("MASTER_ADDR"):
            return None
        if self._num_hosts == 1:
            return network.LOOPBACK, machine.reserve_port(network.LOOPBACK)
        host, port = network.host_in(self._rendezvous), self._rendezvous.partition(",")[0].rpartition(":")[2]
        return (host, int(port) + 1) if host and port.isdecimal() and not self._job.num_servers else None

    def _worker_slots(self) -> list[Slot]:
        size, hosts = self._local_size, self._num_hosts
        self._has_rank = bool(self._environment.get("DMLC_WORKER_ID")) or hosts == 1
        default = 0 if hosts == 1 or (size == 1 and self._job.num_servers) else None
        index = self._number("DMLC_WORKER_ID", 0, hosts - 1, default)
        place = Slot(Role.WORKER, 0, local_size=size, host_rank=index, num_hosts=hosts)
        return [dataclasses.replace(place, rank=index * size + local, local_rank=local) for local in range(size)]

    def _serving_slot(self) -> Slot:
        if not self._job.num_servers:
            raise ConfigError(f"a {self._role.value} needs DMLC_NUM_SERVER; set it to 1 or more for every role")
        if self._role is Role.SCHEDULER:
            return Slot(self._role, 0)
        self._has_rank = bool(self._environment.get("DMLC_SERVER_ID"))
        return Slot(self._role, self._number("DMLC_SERVER_ID", 0, self._job.num_servers - 1, default=0))

    def _read_role(self) -> Role:
        text = self._environment["DMLC_ROLE"]
        try:
            return Role(text.lower())
        except ValueError:
            raise ConfigError(f"DMLC_ROLE={text!r} is not a role; use worker, server or scheduler") from None

    def _read_local_size(self) -> int:
        gpus = _visible_gpus(self._environment) if self._role is Role.WORKER else 0
        return self._number("BYTEPS_LOCAL_SIZE", 1, default=max(1, gpus))

    def _read_rendezvous(self) -> str:
        host = self._environment.get("DMLC_PS_ROOT_URI", "").strip("[]")
        if self._num_hosts == 1 and not self._job.num_servers:
            return ""
        if not host:
            raise ConfigError("DMLC_PS_ROOT_URI is not set; set it to the scheduler's host, the same for every role")
        return host_info.tcp_url(host, self._number("DMLC_PS_ROOT_PORT", 1))

    def _number(self, name: str, least: int, most: int = _LARGEST_NUMBER, default: int | None = None) -> int:
        text = self._environment.get(name)
        if not text and default is not None:
            return default
        if not text or not text.isdecimal() or not least <= int(text) <= most:
            flaw = f"{name}={text!r} is not valid" if text else f"DMLC_ROLE is set but {name} is not"
            raise ConfigError(f"{flaw}; set it to a whole number from {least} to {most}")
        return int(text)


def _visible_gpus(environment: Mapping[str, str]) -> int:
    """CUDA's list narrows the container's, so it comes first."""
    listed = environment.get("CUDA_VISIBLE_DEVICES", environment.get("NVIDIA_VISIBLE_DEVICES", "all"))
    if listed == "all":
        return len(glob.glob("/dev/nvidia[0-9]*"))
    return sum(entry.strip() not in ("", "-1", "none", "void") for entry in listed.split(","))
