"""The `gradwire` command."""

import argparse
import dataclasses
import os
import re
import shlex
import signal
import sys
from collections.abc import Callable, Sequence

import gradwire as gw
from gradwire import bench, roles
from gradwire._cli import doctor, inspecting, linking, serving, top
from gradwire.launch import Job, cluster, dmlc, hostfile, joining, limits, run_job
from gradwire.launch.remote import Ssh


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        status: int = arguments.run(arguments)
    except KeyboardInterrupt:
        status = -signal.SIGINT
    except BrokenPipeError:
        status = -signal.SIGPIPE
    except (gw.Error, OSError) as error:
        print(f"{arguments.parser.prog}: {type(error).__name__}: {error}", file=sys.stderr)
        return 1
    if status < 0:
        # A shell goes on with its script unless the command died of the signal itself.
        signal.signal(-status, signal.SIG_DFL)
        signal.raise_signal(-status)
        return 128 - status
    return status


def at_least(minimum: int) -> Callable[[str], int]:
    """An argparse type for a count."""

    def parse(text: str) -> int:
        if not text.isdecimal() or int(text) < minimum:
            raise argparse.ArgumentTypeError(f"{text!r} is not valid; use a whole number, {minimum} or more")
        return int(text)

    return parse


class _PrintVersion(argparse.Action):
    """Unlike argparse's own, it looks the version up only when asked."""

    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        print(f"gradwire {gw.__version__}")
        parser.exit()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="gradwire", description="A parameter server for distributed training.")
    parser.add_argument("--version", action=_PrintVersion, nargs=0, help="print the version and exit")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", required=True)

    def command(name: str, run: Callable[[argparse.Namespace], int], summary: str) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=f"{summary[0].upper()}{summary[1:]}.")
        subparser.set_defaults(run=run, parser=subparser)
        return subparser

    _add_launch_options(command("launch", _launch, "run a command as the workers of a job"))
    server = command("server", _server, "run one dedicated server until the job's workers have finished")
    server.add_argument("--rank", type=at_least(0), help="default: GRADWIRE_RANK, or else the scheduler assigns one")
    server.add_argument("--join", action="store_true", help="add it to a running job: by default your only one here")
    _add_role_options(server)
    _add_role_options(command("scheduler", _scheduler, "run the scheduler of a job that has dedicated servers"))
    _add_host_options(command("doctor", _doctor, "check that a job can run on this host, or on those of a hostfile"))
    _add_bench_options(command("bench", _bench, "measure gradwire, in a local job or in the job that started this"))
    _add_top_options(command("top", _top, "show a running job: its throughput, its slowest rank, and what is waiting"))
    token = command("token", _token, "print the token with which readers connect to a job, and which cannot write")
    token.epilog = (
        "It is derived from GRADWIRE_TOKEN, or else from the token of your job whose scheduler is on this host."
    )
    token.add_argument("--rendezvous", metavar="ADDRESS", help="default: GRADWIRE_RENDEZVOUS, or else your only job")
    inspect = command("inspect", _inspect, "verify a checkpoint, and list its keys, shapes, rows and optimizers")
    inspect.add_argument("checkpoint", metavar="CHECKPOINT", help="the folder that was saved to")
    inspect.add_argument("--json", action="store_true", help="print one JSON object")
    serving.add_options(command("serve", serving.run, "serve a checkpoint to readers, and follow newer saves there"))
    _add_config_options(command("config", _config, "print the flags that build a C or C++ program against gradwire"))
    return parser


def _add_size_options(parser: argparse.ArgumentParser, workers: str, servers: str) -> None:
    parser.add_argument("-n", "-np", "--num-workers", type=at_least(1), metavar="WORKERS", help=workers)
    parser.add_argument("-s", "--num-servers", type=at_least(0), metavar="SERVERS", help=servers)


def _add_host_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("several hosts").add_argument
    hosts = "the workers' hosts: a file of lines such as 'node1 slots=2', or a list such as node1:2,node2:2"
    add("-H", "--hostfile", "--hosts", metavar="FILE", help=hosts)
    add("--server-hostfile", metavar="FILE", help="the dedicated servers' hosts")
    variable = "NAME, NAME=VALUE or a pattern such as 'NCCL_*' to pass to every host; repeat for more"
    add("-x", "--env", action="append", default=[], metavar="VARIABLE", help=variable)
    option = "as for ssh -o, such as Port=2222; repeat for more"
    add("--ssh-option", action="append", default=[], metavar="OPTION", help=option)
    add("--ssh-config", metavar="FILE", help="as for ssh -F")
    add("--remote-python", metavar="PATH", help="the Python that has gradwire on other hosts (default: as on this one)")


def _ssh(arguments: argparse.Namespace) -> Ssh:
    options = ["-F", arguments.ssh_config] if arguments.ssh_config else []
    options += [word for option in arguments.ssh_option for word in ("-o", option)]
    return Ssh(tuple(options), arguments.remote_python)


def _slots(path: str | None, count: int | None = None, flag: str = "") -> tuple[hostfile.Host, ...]:
    """The first `count` slots of a hostfile, by default all."""
    slots = [] if path is None else hostfile.read(path)
    if slots and count is not None and count > len(slots):
        raise gw.ConfigError(
            f"{flag} {count} exceeds the {len(slots)} slot(s) of {path}; lower it, or add slots=N there"
        )
    return tuple(slots[:count])


def _add_launch_options(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [-n WORKERS] [-s SERVERS] [-H FILE] [--server-hostfile FILE] [OPTION...] -- CMD..."
    parser.epilog = "With DMLC_ROLE set and no -n, -s or hostfile, it plays that one role of a job."
    servers = "dedicated servers (default: the server hostfile's slots, or 0: the workers serve)"
    _add_size_options(parser, "copies of CMD to run (default: the hostfile's slots)", servers)
    parser.add_argument(
        "--all-roles", action="store_true", help="run CMD as the servers and scheduler too; it must read GRADWIRE_ROLE"
    )
    restarts = "replace a lost worker of an elastic job, or start a failed job again, K times in all (default: 0)"
    parser.add_argument("--max-restarts", type=at_least(0), default=0, metavar="K", help=restarts)
    parser.add_argument("--elastic", action="store_true", help="set GRADWIRE_ELASTIC=1: stores outlive their workers")
    copies = "copies of all stored state and of the scheduler (default: 1, or 2 for an elastic store if they fit)"
    parser.add_argument("--replicas", type=at_least(1), metavar="N", help=copies)
    most = "let an elastic job grow to this many workers (default: its first size)"
    parser.add_argument("--max-workers", type=at_least(1), metavar="N", help=most)
    fewest = "an elastic Horovod job waits while it has fewer workers (default with --max-np: its first size)"
    parser.add_argument("--min-np", "--min-num-proc", type=at_least(1), metavar="N", help=fewest)
    most = "--max-workers, for an elastic Horovod job. It and --min-np imply --elastic, and by default -s 1"
    parser.add_argument("--max-np", "--max-num-proc", type=at_least(1), metavar="N", help=most)
    storage = "where each server keeps the rows that do not fit a table's max_memory (default: GRADWIRE_STORAGE)"
    parser.add_argument("--storage", type=os.path.abspath, metavar="DIR", help=storage)
    join = "add the workers to a running job: that of GRADWIRE_RENDEZVOUS, or else your only one on this host"
    parser.add_argument("--join", action="store_true", help=join)
    parser.add_argument("--no-pin", action="store_true", help="do not pin workers to NUMA nodes")
    parser.add_argument("--dry-run", action="store_true", help="print ROLE RANK HOST for each process; start nothing")
    _add_host_options(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="CMD", help="a program and its arguments")


def _take_horovodrun_flags(arguments: argparse.Namespace) -> None:
    if not (arguments.min_np or arguments.max_np):
        return
    workers = arguments.num_workers or len(_slots(arguments.hostfile)) or arguments.min_np
    if not arguments.join:
        if (arguments.min_np or 0) > (workers or 0):
            arguments.parser.error(f"--min-np must be at most the {workers} workers that the job starts with")
        arguments.num_workers = workers
        arguments.min_np = arguments.min_np or workers
        if arguments.num_servers is None and arguments.server_hostfile is None:
            arguments.num_servers = 1
    arguments.elastic = True
    arguments.max_workers = arguments.max_workers or arguments.max_np


def _requested_job(arguments: argparse.Namespace) -> Job:
    _take_horovodrun_flags(arguments)
    variables = cluster.chosen_variables(arguments.env, os.environ)
    workers = _slots(arguments.hostfile, arguments.num_workers, "-n")
    servers = _slots(arguments.server_hostfile, arguments.num_servers, "-s")
    flags = {"ELASTIC": arguments.elastic, "REPLICAS": arguments.replicas, "MAX_WORKERS": arguments.max_workers}
    flags["MIN_WORKERS"] = arguments.min_np
    variables |= {f"GRADWIRE_{name}": str(int(value)) for name, value in flags.items() if value}
    if arguments.storage:
        variables["GRADWIRE_STORAGE"] = arguments.storage
    return Job(
        tuple(arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command),
        arguments.num_workers or len(workers),
        arguments.num_servers or len(servers),
        all_roles=arguments.all_roles,
        worker_hosts=workers,
        server_hosts=servers,
        variables=variables,
        rendezvous=variables.get("GRADWIRE_RENDEZVOUS", ""),
        pin=not arguments.no_pin,
        max_restarts=arguments.max_restarts,
        announced=not arguments.join,
    )


def _check_size(job: Job, arguments: argparse.Namespace) -> None:
    places, noun = (job.num_servers, "dedicated server(s)") if job.num_servers else (job.num_workers, "worker(s)")
    if (arguments.replicas or 1) > places:
        arguments.parser.error(
            f"{places} {noun} cannot hold {arguments.replicas} copies; lower --replicas, or raise -s"
        )
    if (arguments.max_workers or job.num_workers) < job.num_workers:
        arguments.parser.error(f"--max-workers must be at least the {job.num_workers} workers that the job starts with")
    if (arguments.elastic or (arguments.max_workers or 0) > job.num_workers) and not job.may_recover:
        arguments.parser.error(
            "an elastic job needs dedicated servers, or 3 workers that hold copies; add -s 1 or --server-hostfile FILE"
        )


def _launch(arguments: argparse.Namespace) -> int:
    job, role = _requested_job(arguments), None
    if arguments.join:
        if job.num_servers or arguments.replicas or arguments.max_workers or job.all_roles:
            arguments.parser.error("--join adds only workers, with the job's settings; use `gradwire server --join`")
        job = joining.added_workers(dataclasses.replace(job, num_workers=job.num_workers or 1))
    elif job.num_workers:
        job.check_rendezvous()
        _check_size(job, arguments)
    elif os.environ.get("DMLC_ROLE") and not job.num_servers:
        role = dmlc.OneRole(job, os.environ)
    else:
        arguments.parser.error("say how many workers to start, with -n WORKERS or -H HOSTFILE")
    if arguments.dry_run:
        print("\n".join(f"{slot.role.value} {slot.rank} {slot.host.name}" for slot in (role or job).slots), flush=True)
        return 0
    if not job.command and (role is None or role.needs_command):
        arguments.parser.error("there is no command to run; give one after --, as in: -- python train.py")
    return role.run() if role else run_job(job, _ssh(arguments))


def _doctor(arguments: argparse.Namespace) -> int:
    slots = _slots(arguments.hostfile) + _slots(arguments.server_hostfile)
    return doctor.run(slots, cluster.chosen_variables(arguments.env, os.environ), _ssh(arguments))


def _add_role_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The job's secret is never an option, since other users can read those: set GRADWIRE_TOKEN."
    _add_size_options(parser, "default: GRADWIRE_NUM_WORKERS", "default: GRADWIRE_NUM_SERVERS")
    parser.add_argument(
        "--rendezvous", metavar="ADDRESS", help="tcp://HOST:PORT or file:///SHARED/PATH; default: GRADWIRE_RENDEZVOUS"
    )
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help="default: GRADWIRE_TIMEOUT")


def _run_role(run: Callable[..., None], arguments: argparse.Namespace) -> int:
    names = ("rank", "num_workers", "num_servers", "rendezvous", "timeout")
    limits.raise_own()
    run(**{name: value for name, value in vars(arguments).items() if name in names and value is not None})
    return 0


def _server(arguments: argparse.Namespace) -> int:
    if arguments.join:
        sized = arguments.num_workers or os.environ.get("GRADWIRE_NUM_WORKERS")
        found = joining.address(arguments.rendezvous) if sized else joining.describe(arguments.rendezvous)[0]
        os.environ.update(found, GRADWIRE_JOIN="1")
    return _run_role(roles.run_server, arguments)


def _scheduler(arguments: argparse.Namespace) -> int:
    return _run_role(roles.run_scheduler, arguments)


def _interval(text: str) -> float:
    if not re.fullmatch(r"[0-9]*\.?[0-9]+", text) or not 0.1 <= float(text) <= 3600:
        raise argparse.ArgumentTypeError(f"{text!r} is not valid; use a number of seconds from 0.1 to 3600")
    return float(text)


def _add_top_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "A job whose scheduler is on another host may need its secret in GRADWIRE_TOKEN."
    where = "default: GRADWIRE_RENDEZVOUS, or else your only job on this host"
    parser.add_argument("--rendezvous", metavar="ADDRESS", help=where)
    parser.add_argument("--once", action="store_true", help="print the job once and exit")
    parser.add_argument("--partitions", action="store_true", help="print where each partition's copies are, and exit")
    parser.add_argument("--json", action="store_true", help="print each survey as a line of JSON")
    parser.add_argument("--interval", type=_interval, default=1.0, metavar="SECONDS", help="default: 1")
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help="for the scheduler's answer (default: 5)")


def _token(arguments: argparse.Namespace) -> int:
    print(gw.reader_token(arguments.rendezvous), flush=True)
    return 0


def _inspect(arguments: argparse.Namespace) -> int:
    return inspecting.run(arguments.checkpoint, arguments.json)


def _top(arguments: argparse.Namespace) -> int:
    pace = {"interval": arguments.interval, "timeout": arguments.timeout}
    return top.run(
        arguments.rendezvous, once=arguments.once, as_json=arguments.json, partitions=arguments.partitions, **pace
    )


def _add_config_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Example: c++ -std=c++17 train.cpp $(gradwire config --cflags --libs)"
    parser.add_argument("--cflags", action="store_true", help="the compiler's flags")
    parser.add_argument("--libs", action="store_true", help="the linker's flags, rpath included")
    parser.add_argument("--includedir", action="store_true", help="the headers' folder, on a line of its own")
    parser.add_argument("--libdir", action="store_true", help="the library's folder, on a line of its own")


def _config(arguments: argparse.Namespace) -> int:
    flags = linking.compiler_flags() if arguments.cflags else []
    flags += linking.linker_flags() if arguments.libs else []
    # Quotes would reach the compiler through $(...), so only flags that a shell would split or unquote get them.
    words = [shlex.quote(flag) if re.search(r"""[\s'"\\$`;&|<>()]""", flag) else flag for flag in flags]
    lines = [" ".join(words)] if words else []
    lines += [str(linking.include_folder())] if arguments.includedir else []
    lines += [str(linking.library_folder())] if arguments.libdir else []
    if not lines:
        arguments.parser.error("say what to print, as in: --cflags --libs")
    print("\n".join(lines), flush=True)
    return 0


def _add_bench_options(parser: argparse.ArgumentParser) -> None:
    _add_size_options(parser, "workers of a local job (default: 2)", "its dedicated servers (default: 0)")
    parser.add_argument(
        "--sizes", type=bench.parse_size, nargs="+", metavar="SIZE", help="tensor sizes, such as 4096, 64KiB or 1GiB"
    )
    parser.add_argument("--quick", action="store_true", help="check results on a few small sizes; times are rough")
    parser.add_argument("--json", action="store_true", help="print one JSON object in place of the table")


def _bench(arguments: argparse.Namespace) -> int:
    sizes = arguments.sizes or (bench.QUICK_SIZES if arguments.quick else bench.SIZES)
    if arguments.num_workers is None and arguments.num_servers is None:
        limits.raise_own()
        # The library knows every launcher's variables, so ask it whether there is a job to join.
        with gw.create("dist_sync") as store:
            if store.num_workers > 1 or store.num_servers > 0 or os.environ.get("GRADWIRE_RANK"):
                bench.run(store, sizes, quick=arguments.quick, as_json=arguments.json)
                return 0
        gw.shutdown()
    flags = [flag for flag, given in (("--quick", arguments.quick), ("--json", arguments.json)) if given]
    command = (sys.executable, "-m", "gradwire", "bench", *flags, "--sizes", *map(str, sizes))
    job = Job(command, arguments.num_workers or 2, arguments.num_servers or 0, prefix_stdout=False)
    return run_job(dataclasses.replace(job, rendezvous=os.environ.get("GRADWIRE_RENDEZVOUS", "")))
