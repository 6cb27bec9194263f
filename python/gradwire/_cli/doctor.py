"""Checks that a job can run on this host or on several, by running one, and says what to change.

Run as a module, it is a worker of that job.
"""

import collections
import dataclasses
import os
import secrets
import socket
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

import gradwire as gw
from gradwire.launch import cluster
from gradwire.launch.checkup import Checkup
from gradwire.launch.hostfile import Host
from gradwire.launch.output import Console
from gradwire.launch.plan import LOCAL_HOST, Job
from gradwire.launch.remote import Ssh

_JOIN_SECONDS = "20"
# Two workers on a host try shared memory as well as the network.
_WORKERS_PER_HOST = 2
# Enough for several chunks, and for packets of full size.
_PROBE_ELEMENTS = 1 << 20
_RDMA_UNREPORTED = {"built": False, "usable": False, "reason": "this version of gradwire has none", "devices": []}


def _say(verdict: str, topic: str, text: str) -> None:
    print(f"{verdict:<8}{topic:<11}{text}", flush=True)


class _Report:
    def __init__(self) -> None:
        self.problems = 0

    def problem(self, topic: str, text: str) -> None:
        self.problems += 1
        _say("PROBLEM", topic, text)


def run(slots: Sequence[Host], variables: Mapping[str, str], ssh: Ssh) -> int:
    """Takes a host for each slot, or none for this host. Returns an exit status, or minus a signal."""
    # That variable is for other launchers, and would upset the trial.
    variables = {**variables, "GRADWIRE_SERVER_RANKS": ""}
    counts = collections.Counter(slots)
    least = _WORKERS_PER_HOST if len(counts) <= 1 else 1
    wanted = {host: max(least, min(count, _WORKERS_PER_HOST)) for host, count in (counts or {LOCAL_HOST: 1}).items()}
    hosts = tuple(collections.Counter(wanted).elements())
    job = Job(("-m", "gradwire._cli.doctor"), len(hosts), prefix_stdout=False, in_python=True, worker_hosts=hosts)
    # The trial meets at a place of its own, so it cannot disturb a job that is running at the user's.
    job = dataclasses.replace(job, variables={"GRADWIRE_TIMEOUT": _JOIN_SECONDS, **variables})
    report, console = _Report(), Console()
    try:
        dataclasses.replace(job, rendezvous=variables.get("GRADWIRE_RENDEZVOUS", "")).check_rendezvous()
    except gw.ConfigError as error:
        report.problem("settings", str(error))
    with cluster.connect(job, ssh) as connected:
        _check_hosts(connected, variables, report)
        if report.problems:
            _say("skipped", "job", "a trial job runs once the problems above are solved")
        elif (status := connected.run(console)) < 0:
            return status
        elif status:
            advice = "let the hosts reach each other on every TCP port, or choose a network with GRADWIRE_INTERFACE"
            report.problem("job", f"a trial job failed, for the reason above; if it did not form, {advice}")
        else:
            _say("ok", "job", f"{len(hosts)} workers formed a job, and their all-reduce was right")
    return 1 if report.problems else 0


def _check_hosts(connected: cluster.Cluster, variables: Mapping[str, str], report: _Report) -> None:
    for reason in connected.failures.values():
        report.problem("hosts", reason)
    salt, checkups = secrets.token_hex(16), {}
    for host, machine in connected.machines.items():
        try:
            checkups[host] = machine.ask("examine", variables=dict(variables), salt=salt)
        except (gw.Error, OSError) as error:
            report.problem("versions", str(error))
    if not checkups:
        return
    _say("ok", "hosts", "reached " + ", ".join(host.name for host in connected.machines))
    _check_builds(checkups, report)
    _check_rdma(checkups, variables.get("GRADWIRE_TRANSPORT"))
    errors = {host: checkup["settings_error"] for host, checkup in checkups.items() if checkup["settings_error"]}
    if errors:
        report.problem("settings", _by_host(errors))
        return
    _check_token(checkups, variables)
    if not connected.failures:
        _check_interfaces(connected, checkups, variables.get("GRADWIRE_INTERFACE"), report)


def _by_host(values: Mapping[Host, object]) -> str:
    """Lists each distinct value once, behind the hosts that have it."""
    hosts = collections.defaultdict(list)
    for host, value in values.items():
        hosts[str(value)].append(host.name)
    return " | ".join(f"{', '.join(names)}: {value}" for value, names in hosts.items())


def _check_builds(checkups: Mapping[Host, Checkup], report: _Report) -> None:
    builds = {host: checkup["build"] for host, checkup in checkups.items()}
    versions = {host: f"gradwire {build['version']}, protocol {build['protocol']}" for host, build in builds.items()}
    listed = _by_host({host: f"{versions[host]}, Python {checkup['python']}" for host, checkup in checkups.items()})
    if len(set(versions.values())) > 1:
        report.problem("versions", f"{listed}; install the same version of gradwire on every host")
    else:
        _say("ok", "versions", listed)
    kernels = {host: build["kernels"] for host, build in builds.items()}
    if len(set(kernels.values())) > 1:
        _say("note", "kernels", f"{_by_host(kernels)}; the CPUs differ, so the slowest may set the pace")
    else:
        _say("ok", "kernels", _by_host(kernels))


def _check_rdma(checkups: Mapping[Host, Checkup], transport: str | None) -> None:
    reports = {host: checkup["build"].get("rdma", _RDMA_UNREPORTED) for host, checkup in checkups.items()}
    text = _by_host({host: _describe_rdma(report) for host, report in reports.items()})
    usable = sum(report["usable"] for report in reports.values())
    if usable and transport == "tcp":
        text += "; not in use, since GRADWIRE_TRANSPORT=tcp"
    elif usable and len(checkups) == 1 and transport != "rdma":
        text += "; used between hosts only, since shared memory serves within one"
    elif 0 < usable < len(checkups):
        text += "; a link uses it only if both hosts can"
    _say("ok" if usable == len(checkups) else "note", "rdma", text)


def _describe_rdma(report: Mapping[str, Any]) -> str:
    state = "usable" if report["usable"] else f"not in use: {report['reason']}"
    devices = f" ({'; '.join(report['devices'])})" if report["devices"] else ""
    return f"{'built in' if report['built'] else 'not built in'}, {state}{devices}"


def _check_token(checkups: Mapping[Host, Checkup], variables: Mapping[str, str]) -> None:
    digests = {checkup["token_digest"] for checkup in checkups.values()}
    file = next(iter(checkups.values()))["token_file"]
    if variables.get("GRADWIRE_TOKEN"):
        _say("ok", "token", "GRADWIRE_TOKEN is set")
    elif len(digests) == 1 and None not in digests:
        _say("ok", "token", f"the same in {file} on every host")
    elif len(checkups) == 1:
        _say("ok", "token", f"{file} will be made on first use")
    else:
        remedy = f"under another launcher, set GRADWIRE_TOKEN or give every host the same {file}"
        _say("note", "token", f"the hosts have no token in common; gradwire launch makes one, but {remedy}")


def _check_interfaces(
    connected: cluster.Cluster, checkups: Mapping[Host, Checkup], chosen: str | None, report: _Report
) -> None:
    if not connected.spans_hosts:
        _say("ok", "interface", chosen or "loopback, since there is one host")
        return
    try:
        routed = connected.interfaces()
    except gw.ConfigError as error:
        report.problem("interface", str(error))
        return
    described = {}
    for host, checkup in checkups.items():
        name = chosen or routed.get(host)
        addresses = [address for address, interface in checkup["interfaces"].items() if interface == name]
        described[host] = f"{name} ({addresses[0]})" if addresses else "chosen by its routes"
    _say("ok", "interface", _by_host(described))


def _describe_links(transports: Mapping[str, str], encrypted: Mapping[str, bool]) -> None:
    def counted(links: Iterable[str]) -> str:
        kinds = collections.Counter(transports[link] for link in links)
        return ", ".join(f"{kind} to {count} peer(s)" for kind, count in sorted(kinds.items()))

    host, peers = socket.gethostname(), [link for link in transports if "#" not in link]
    _say("ok", "transport", f"{host}: {counted(peers)}")
    sealed = counted(peer for peer in peers if encrypted[peer])
    plain = counted(peer for peer in peers if not encrypted[peer])
    off = os.environ.get("GRADWIRE_ENCRYPTION", "").strip().lower() == "off"
    findings = [f"encrypted: {sealed}"] if sealed else []
    if plain:
        findings.append(f"not encrypted, {'since GRADWIRE_ENCRYPTION=off' if off else 'within this host'}: {plain}")
    _say("note" if off else "ok", "encryption", f"{host}: {'; '.join(findings)}")


def _describe_sharing(direct: Sequence[bool]) -> None:
    if not direct:
        return
    start = f"{socket.gethostname()}: arrays from kv.empty are shared, and others are"
    if all(direct):
        _say("ok", "memory", f"{start} read directly, or staged where that is faster")
    else:
        causes = "Yama's ptrace_scope, a container's seccomp filter or PID namespace, or different users"
        _say("note", "memory", f"{start} staged, since the kernel lets no worker read another's memory ({causes})")


def _probe() -> None:
    with gw.create("dist_sync") as store:
        ramp = np.arange(_PROBE_ELEMENTS, dtype=np.float32) % 7
        total = store.allreduce(ramp * (store.rank + 1))
        if not np.array_equal(total, ramp * sum(range(1, store.num_workers + 1))):
            raise SystemExit("the all-reduce gave a wrong sum; check this host's memory and network hardware")
        # An all-reduce links only some pairs. These keys spread one to each worker, so pulling them tries every path.
        keys = list(range(store.num_workers))
        store.init(keys, [ramp[:1]] * len(keys))
        store.pull(keys)
        stats = store.stats()
        store.barrier()
    if os.environ["LOCAL_RANK"] == "0":
        _describe_links(stats["links"], stats["encrypted"])
        _describe_sharing(list(stats["direct_reads"].values()))


if __name__ == "__main__":
    try:
        _probe()
    except gw.Error as failure:
        raise SystemExit(f"{type(failure).__name__}: {failure}") from None
