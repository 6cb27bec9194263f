"""Which processes a job has, and what each is told. Nothing here starts anything."""

import collections
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

from gradwire.errors import ConfigError
from gradwire.launch import network
from gradwire.launch.hostfile import Host
from gradwire.launch.machine import Order
from gradwire.launch.restarts import COUNT_VARIABLE

LOCAL_HOST = Host("localhost")


class Role(str, Enum):
    SCHEDULER = "scheduler"
    SERVER = "server"
    WORKER = "worker"


@dataclass(frozen=True)
class Slot:
    """The place of one process in a job. The last four fields are for workers, as torchrun counts them."""

    role: Role
    rank: int
    host: Host = LOCAL_HOST
    local_rank: int = 0
    local_size: int = 1
    host_rank: int = 0
    num_hosts: int = 1

    @property
    def name(self) -> str:
        return self.role.value if self.role is Role.SCHEDULER else f"{self.role.value} {self.rank}"

    def __str__(self) -> str:
        return self.name if self.host == LOCAL_HOST else f"{self.name} on {self.host.name}"


@dataclass(frozen=True)
class Meeting:
    """How the processes of one run find and trust each other."""

    run_id: str
    scratch: str
    rendezvous: str
    master: tuple[str, int] | None
    """Where worker 0 hosts torch's store, if that is known."""
    token: str = field(repr=False)
    interfaces: Mapping[Host, str] = field(default_factory=dict)
    """In a job of several hosts, each one's interface on the hostfile's network."""
    restart_count: int = 0


@dataclass(frozen=True)
class Job:
    """What the user asked for."""

    command: tuple[str, ...]
    num_workers: int
    num_servers: int = 0
    prefix_stdout: bool = True
    all_roles: bool = False
    """Whether servers and the scheduler run the command too, in place of gradwire's own."""
    in_python: bool = False
    """Whether the command is arguments for the Python that runs gradwire on each host."""
    worker_hosts: tuple[Host, ...] = ()
    """A host for each worker, or none for a job on this host."""
    server_hosts: tuple[Host, ...] = ()
    """A host for each server, or none to deal them round the workers' hosts."""
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    """Set for every process, on every host."""
    rendezvous: str = ""
    """The user's choice, if any."""
    pin: bool = True
    max_restarts: int = 0
    announced: bool = False
    """Whether to tell the user how readers connect."""
    added_ranks: tuple[int, ...] = ()
    """If there are any, the job is running already, and only these workers are to be started."""

    @property
    def may_be_replicated(self) -> bool:
        """Its program decides, by the stores that it opens."""
        copies = self.variables.get("GRADWIRE_REPLICAS", "").strip()
        return copies != "1" if copies else self.num_servers >= 2 or (not self.num_servers and self.num_workers >= 3)

    @property
    def may_recover(self) -> bool:
        """Whether it could be elastic or replicated."""
        return bool(self.num_servers) or self.may_be_replicated

    @functools.cached_property
    def slots(self) -> list[Slot]:
        workers = self._worker_slots()
        if self.added_ranks or not self.num_servers:
            return workers
        shared = list(dict.fromkeys(slot.host for slot in workers))
        hosts = self.server_hosts or [shared[rank % len(shared)] for rank in range(self.num_servers)]
        servers = [Slot(Role.SERVER, rank, host) for rank, host in enumerate(hosts)]
        # The scheduler listens at the rendezvous. If that is ours to choose, it goes where no worker need be.
        named = [host for host in (*hosts, *shared) if host.name == network.host_in(self.rendezvous)]
        return [Slot(Role.SCHEDULER, 0, (named or hosts)[0]), *servers, *workers]

    @property
    def hosts(self) -> list[Host]:
        """The first runs the scheduler, whether that is dedicated or embedded."""
        return list(dict.fromkeys(slot.host for slot in self.slots))

    def check_rendezvous(self) -> None:
        """Refuses one that is valid on one host only, if the job has several."""
        hosts = [*self.hosts, LOCAL_HOST] if self.added_ranks else self.hosts
        if len({"" if network.is_loopback(host.name) else host.name for host in hosts}) == 1:
            return
        if network.is_loopback(network.host_in(self.rendezvous) or ""):
            flaw = "a loopback address"
        elif self.rendezvous.startswith("file:///") and network.is_node_local(self.rendezvous.removeprefix("file://")):
            flaw = "a file in a node-local temporary folder"
        else:
            return
        raise ConfigError(
            f"the rendezvous {self.rendezvous} is {flaw}, which the job's other hosts cannot reach; "
            "unset GRADWIRE_RENDEZVOUS to let the launcher choose, or set it to tcp://HOST:PORT with an outside "
            f"address of {self.hosts[0].name}, or to file:///PATH in a folder that every host shares"
        )

    def runs_command(self, slot: Slot) -> bool:
        return self.all_roles or slot.role is Role.WORKER

    def order_for(self, slot: Slot, meeting: Meeting) -> Order:
        is_worker = slot.role is Role.WORKER
        own = {
            "GRADWIRE_ROLE": slot.role.value,
            "GRADWIRE_RANK": str(slot.rank),
            "GRADWIRE_NUM_WORKERS": str(self.num_workers),
            "GRADWIRE_NUM_SERVERS": str(self.num_servers),
            "GRADWIRE_RENDEZVOUS": meeting.rendezvous,
            "GRADWIRE_TOKEN": meeting.token,
        }
        return Order(
            command=list(self.command) if self.runs_command(slot) else ["-m", "gradwire", slot.role.value],
            in_python=self.in_python or not self.runs_command(slot),
            defaults=self._defaults(slot, meeting),
            variables={**self.variables, **own, **(self._torchrun_variables(slot, meeting) if is_worker else {})},
            scratch=meeting.scratch,
            reads_input=is_worker and slot.rank == 0 and not meeting.restart_count,
            numa_share=(slot.local_rank, slot.local_size) if is_worker and self.pin else None,
        )

    def _worker_slots(self) -> list[Slot]:
        ranks = self.added_ranks or range(self.num_workers)
        hosts = self.worker_hosts or (LOCAL_HOST,) * len(ranks)
        sizes = collections.Counter(host.name for host in hosts)
        host_ranks = {name: rank for rank, name in enumerate(sizes)}
        placed: collections.Counter[str] = collections.Counter()
        slots = []
        for rank, host in zip(ranks, hosts, strict=True):
            name = host.name
            slots.append(Slot(Role.WORKER, rank, host, placed[name], sizes[name], host_ranks[name], len(sizes)))
            placed[name] += 1
        return slots

    def _defaults(self, slot: Slot, meeting: Meeting) -> dict[str, str]:
        # Python would hold back what it prints to a pipe.
        defaults = {"PYTHONUNBUFFERED": "1"}
        if slot.local_size > 1 or self.added_ranks:
            # Otherwise every worker starts a thread for every core.
            defaults["OMP_NUM_THREADS"] = "1"
        if interface := meeting.interfaces.get(slot.host):
            # Gloo would use whatever the host's own name resolves to, which is often 127.0.1.1.
            defaults["GLOO_SOCKET_IFNAME"] = self.variables.get("GRADWIRE_INTERFACE") or interface
            if meeting.rendezvous.startswith("file://"):
                # A file names no network.
                defaults["GRADWIRE_INTERFACE"] = interface
        return defaults

    def _torchrun_variables(self, slot: Slot, meeting: Meeting) -> dict[str, str]:
        master = {"MASTER_ADDR": meeting.master[0], "MASTER_PORT": str(meeting.master[1])} if meeting.master else {}
        return {
            **dict.fromkeys(("RANK", "ROLE_RANK"), str(slot.rank)),
            **dict.fromkeys(("WORLD_SIZE", "ROLE_WORLD_SIZE"), str(self.num_workers)),
            "LOCAL_RANK": str(slot.local_rank),
            "LOCAL_WORLD_SIZE": str(slot.local_size),
            "GROUP_RANK": str(slot.host_rank),
            "GROUP_WORLD_SIZE": str(slot.num_hosts),
            "ROLE_NAME": "default",
            **master,
            "TORCHELASTIC_RUN_ID": meeting.run_id,
            COUNT_VARIABLE: str(meeting.restart_count),
            "TORCHELASTIC_MAX_RESTARTS": str(self.max_restarts),
            # torchrun hosts torch's store itself. Here rank 0 does.
            "TORCHELASTIC_USE_AGENT_STORE": "False",
        }
