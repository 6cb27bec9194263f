"""Which processes a job has, and what each is told. Nothing here starts anything."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum

LOCAL_HOST = "localhost"
MASTER_ADDRESS = "127.0.0.1"


class Role(str, Enum):
    SCHEDULER = "scheduler"
    SERVER = "server"
    WORKER = "worker"


@dataclass(frozen=True)
class Slot:
    """The place of one process in a job."""

    role: Role
    rank: int
    host: str

    @property
    def name(self) -> str:
        return self.role.value if self.role is Role.SCHEDULER else f"{self.role.value} {self.rank}"


@dataclass(frozen=True)
class Meeting:
    """How the processes of one run find and trust each other."""

    run_id: str
    scratch: str
    rendezvous: str
    master_port: int
    token: str = field(repr=False)


@dataclass(frozen=True)
class Job:
    """What the user asked for."""

    command: tuple[str, ...]
    num_workers: int
    num_servers: int = 0
    prefix_stdout: bool = True
    all_roles: bool = False
    """Whether servers and the scheduler run the command too, in place of gradwire's own."""

    def slots(self) -> list[Slot]:
        counts = {
            Role.SCHEDULER: 1 if self.num_servers else 0,
            Role.SERVER: self.num_servers,
            Role.WORKER: self.num_workers,
        }
        return [Slot(role, rank, LOCAL_HOST) for role, count in counts.items() for rank in range(count)]

    def runs_command(self, slot: Slot) -> bool:
        return self.all_roles or slot.role is Role.WORKER

    def command_of(self, slot: Slot) -> tuple[str, ...]:
        return self.command if self.runs_command(slot) else (sys.executable, "-m", "gradwire", slot.role.value)

    def environment_of(self, slot: Slot, meeting: Meeting, inherited: Mapping[str, str]) -> dict[str, str]:
        # Python would hold back what it prints to a pipe.
        defaults = {"PYTHONUNBUFFERED": "1"}
        if self.num_workers > 1:
            # Otherwise every worker starts a thread for every core.
            defaults["OMP_NUM_THREADS"] = "1"
        own = {
            "GRADWIRE_ROLE": slot.role.value,
            "GRADWIRE_RANK": str(slot.rank),
            "GRADWIRE_NUM_WORKERS": str(self.num_workers),
            "GRADWIRE_NUM_SERVERS": str(self.num_servers),
            "GRADWIRE_RENDEZVOUS": meeting.rendezvous,
            "GRADWIRE_TOKEN": meeting.token,
        }
        torchrun = self._torchrun_variables(slot, meeting) if slot.role is Role.WORKER else {}
        return {**defaults, **inherited, **own, **torchrun}

    def _torchrun_variables(self, slot: Slot, meeting: Meeting) -> dict[str, str]:
        return {
            **dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(slot.rank)),
            **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE", "ROLE_WORLD_SIZE"), str(self.num_workers)),
            "GROUP_RANK": "0",
            "GROUP_WORLD_SIZE": "1",
            "ROLE_NAME": "default",
            "MASTER_ADDR": MASTER_ADDRESS,
            "MASTER_PORT": str(meeting.master_port),
            "TORCHELASTIC_RUN_ID": meeting.run_id,
            "TORCHELASTIC_RESTART_COUNT": "0",
            "TORCHELASTIC_MAX_RESTARTS": "0",
            # torchrun hosts torch's store itself. Here rank 0 does.
            "TORCHELASTIC_USE_AGENT_STORE": "False",
        }
