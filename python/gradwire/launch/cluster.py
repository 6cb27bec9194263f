"""Logs in to a job's hosts, chooses where its processes meet, and runs it."""

import contextlib
import fnmatch
import functools
import os
import re
import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence

from gradwire._binding import host_info
from gradwire.errors import ConfigError
from gradwire.launch import network, readers, reaper, supervisor
from gradwire.launch.hostfile import Host
from gradwire.launch.machine import LocalMachine, Machine
from gradwire.launch.output import Console
from gradwire.launch.plan import Job, Meeting, Role
from gradwire.launch.remote import RemoteMachine, Ssh, patience_of
from gradwire.launch.restarts import Restarts

_ALWAYS_FORWARDED = ("GRADWIRE_*", "OMP_NUM_THREADS", "PYTHONUNBUFFERED", *host_info.BORROWED_SETTINGS)
# The scheduler has at most this many copies.
_MOST_ADDRESSES = 5


def chosen_variables(choices: Iterable[str], environment: Mapping[str, str]) -> dict[str, str]:
    """What every host gets. A choice is NAME, NAME=VALUE, or a pattern such as NCCL_*."""
    chosen = {}
    for choice in (*_ALWAYS_FORWARDED, *choices):
        name, equals, value = choice.partition("=")
        if not re.fullmatch(r"\w+" if equals else r"[\w*]+", name):
            raise ConfigError(f"-x {name!r} names no variable; use NAME, NAME=VALUE or a pattern such as 'NCCL_*'")
        if equals and name == "GRADWIRE_TOKEN":
            raise ConfigError("-x GRADWIRE_TOKEN=... shows the secret to other users of this host; export it instead")
        found = {name: value} if equals else {key: environment[key] for key in fnmatch.filter(environment, name)}
        if not found and "*" not in name and name not in _ALWAYS_FORWARDED:
            raise ConfigError(f"-x {name} names a variable that is not set; export it, or use -x {name}=VALUE")
        chosen.update(found)
    return chosen


def run_job(job: Job, ssh: Ssh | None = None) -> int:
    """Runs the job to its end, from the main thread. Returns its exit status, or minus the signal that stopped it."""
    job.check_rendezvous()
    console = Console()
    reaper.allow_descriptors(len(job.slots))
    restarts, run_id = Restarts(job.max_restarts), secrets.token_hex(8)
    while True:
        # Each attempt has its own logins, ports and token, so nothing of the last one can reach it.
        with connect(job, ssh or Ssh()) as cluster:
            if cluster.failures:
                raise ConfigError("\n".join(cluster.failures.values()))
            status = cluster.run(console, restarts, run_id)
        if status <= 0 or not restarts.take():
            return status
        console.say(f"starting the job again ({restarts})")


@contextlib.contextmanager
def connect(job: Job, ssh: Ssh) -> Iterator["Cluster"]:
    with contextlib.ExitStack() as connections:
        local = connections.enter_context(contextlib.closing(LocalMachine()))
        patience = patience_of(job.variables)
        cluster = Cluster(job)
        for host in job.hosts:
            # A user or a port asks for a login, which may well lead into a container on this host.
            if host.user is None and host.port is None and network.is_this_host(host.name):
                cluster.machines[host] = local
            else:
                remote = RemoteMachine(host, ssh, patience)
                cluster.machines[host] = connections.enter_context(contextlib.closing(remote))
        cluster.await_logins()
        yield cluster


class Cluster:
    def __init__(self, job: Job) -> None:
        self._job = job
        self.machines: dict[Host, Machine] = {}
        self.failures: dict[Host, str] = {}
        """Why a host cannot take part. Such a host is not among the machines."""

    def await_logins(self) -> None:
        for host, machine in list(self.machines.items()):
            if isinstance(machine, RemoteMachine):
                try:
                    machine.greet()
                    machine.ask("enter", folder=_working_folder())
                except ConfigError as error:
                    self.failures[host] = str(error)
                    del self.machines[host]

    def run(self, console: Console, restarts: Restarts | None = None, run_id: str = "") -> int:
        job, restarts = self._job, restarts or Restarts()
        rendezvous = job.rendezvous
        if not rendezvous and any(isinstance(machine, RemoteMachine) for machine in self.machines.values()):
            rendezvous = self._reserve_rendezvous()
        first_worker = next(slot.host for slot in job.slots if slot.role is Role.WORKER)
        master_address = self.address_of(first_worker)
        master = (master_address, self.machines[first_worker].ask("reserve_port", address=master_address))
        interfaces = self.interfaces()

        def tasks(scratch: str) -> Sequence[supervisor.Task]:
            token = job.variables.get("GRADWIRE_TOKEN") or os.environ.get("GRADWIRE_TOKEN") or secrets.token_hex(32)
            place = rendezvous or f"file://{scratch}/rendezvous"
            if job.announced:
                first = job.hosts[0]
                elsewhere = first.name if isinstance(self.machines[first], RemoteMachine) else None
                console.say(readers.how_to_connect(place, elsewhere, self.spans_hosts))
            meeting = Meeting(run_id or secrets.token_hex(8), scratch, place, master, token, interfaces, restarts.used)
            return [
                supervisor.Task(slot, self.machines[slot.host], job.order_for(slot, meeting), job.runs_command(slot))
                for slot in job.slots
            ]

        return supervisor.supervise(
            tasks, console, job.prefix_stdout, restarts, may_recover=job.may_recover, added=bool(job.added_ranks)
        )

    def _reserve_rendezvous(self) -> str:
        """A job that may outlive the scheduler's host gets an address on several, so that newcomers still find it."""
        urls = []
        for host in self._job.hosts[: _MOST_ADDRESSES if self._job.may_be_replicated and self.spans_hosts else 1]:
            address = self.address_of(host)
            urls.append(host_info.tcp_url(address, self.machines[host].ask("reserve_port", address=address)))
        return "tcp://" + ",".join(url.removeprefix("tcp://") for url in urls)

    @functools.cached_property
    def spans_hosts(self) -> bool:
        """Several names may lead to one host."""
        return len({machine.ask("identity") for machine in self.machines.values()}) > 1

    def address_of(self, host: Host) -> str:
        """The address at which the others reach a host: on the network that the hostfile names."""
        if not self.spans_hosts:
            return network.LOOPBACK
        machine = self.machines[host]
        other = next(other for other in self.machines.values() if other.ask("identity") != machine.ask("identity"))
        # A host often resolves its own name to 127.0.1.1, so another is asked first. If the name is localhost or
        # an alias in ssh's settings, what remains is this host's end of a login.
        candidates = other.ask("resolve", name=host.name) + machine.ask("resolve", name=host.name)
        candidates += machine.ask("ssh_ends")[1:] if isinstance(machine, RemoteMachine) else other.ask("ssh_ends")[:1]
        outward = [address for address in candidates if not network.is_loopback(address)]
        if own := machine.ask("own_addresses", among=outward):
            return str(own[0])
        raise ConfigError(
            f"cannot tell at which address the other hosts reach {host.name}; "
            "name it in the hostfile by an IP address of one of its interfaces"
        )

    def interfaces(self) -> dict[Host, str]:
        """Each host's interface toward the scheduler."""
        if not self.spans_hosts:
            return {}
        address = self.address_of(self._job.hosts[0])
        found = {host: machine.ask("interface_toward", address=address) for host, machine in self.machines.items()}
        return {host: interface for host, interface in found.items() if interface}


def _working_folder() -> str:
    """Prefers the shell's name for it, since a link such as /home often has a different target on each host."""
    logical = os.environ.get("PWD", "")
    return logical if os.path.isabs(logical) and os.path.realpath(logical) == os.getcwd() else os.getcwd()
