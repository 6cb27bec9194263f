"""The `gradwire` command."""

import argparse
import os
import re
import shlex
import signal
import sys
from collections.abc import Callable, Sequence

import gradwire as gw
from gradwire import bench, linking, roles
from gradwire.launch import Job, run_job


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _parser().parse_args(argv)
    try:
        status: int = arguments.run(arguments)
    except KeyboardInterrupt:
        status = -signal.SIGINT
    except BrokenPipeError:
        status = -signal.SIGPIPE
    except (gw.Error, OSError) as error:
        # The launcher reads the class's name, to tell a cause from a consequence.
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
    _add_role_options(server)
    _add_role_options(command("scheduler", _scheduler, "run the scheduler of a job that has dedicated servers"))
    _add_bench_options(command("bench", _bench, "measure gradwire, in a local job or in the job that started this"))
    _add_config_options(command("config", _config, "print the flags that build a C or C++ program against gradwire"))
    return parser


def _add_size_options(parser: argparse.ArgumentParser, workers: str, servers: str, required: bool = False) -> None:
    parser.add_argument("-n", "--num-workers", type=at_least(1), metavar="WORKERS", required=required, help=workers)
    parser.add_argument("-s", "--num-servers", type=at_least(0), metavar="SERVERS", help=servers)


def _add_launch_options(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s -n WORKERS [-s SERVERS] [--all-roles] [--dry-run] -- CMD..."
    _add_size_options(parser, "copies of CMD to run", "dedicated servers (default: 0, the workers serve)", True)
    parser.add_argument(
        "--all-roles", action="store_true", help="run CMD as the servers and scheduler too; it must read GRADWIRE_ROLE"
    )
    parser.add_argument("--dry-run", action="store_true", help="print ROLE RANK HOST for each process; start nothing")
    parser.add_argument("command", nargs=argparse.REMAINDER, metavar="CMD", help="a program and its arguments")


def _launch(arguments: argparse.Namespace) -> int:
    command = arguments.command[1:] if arguments.command[:1] == ["--"] else arguments.command
    job = Job(tuple(command), arguments.num_workers, arguments.num_servers or 0, all_roles=arguments.all_roles)
    if arguments.dry_run:
        print("\n".join(f"{slot.role.value} {slot.rank} {slot.host}" for slot in job.slots()), flush=True)
        return 0
    if not command:
        arguments.parser.error("there is no command to run; give one after --, as in: -- python train.py")
    return run_job(job)


def _add_role_options(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "The job's secret is never an option, since other users can read those: set GRADWIRE_TOKEN."
    _add_size_options(parser, "default: GRADWIRE_NUM_WORKERS", "default: GRADWIRE_NUM_SERVERS")
    parser.add_argument(
        "--rendezvous", metavar="ADDRESS", help="tcp://HOST:PORT or file:///SHARED/PATH; default: GRADWIRE_RENDEZVOUS"
    )
    parser.add_argument("--timeout", type=float, metavar="SECONDS", help="default: GRADWIRE_TIMEOUT")


def _run_role(run: Callable[..., None], arguments: argparse.Namespace) -> int:
    names = ("rank", "num_workers", "num_servers", "rendezvous", "timeout")
    run(**{name: value for name, value in vars(arguments).items() if name in names and value is not None})
    return 0


def _server(arguments: argparse.Namespace) -> int:
    return _run_role(roles.run_server, arguments)


def _scheduler(arguments: argparse.Namespace) -> int:
    return _run_role(roles.run_scheduler, arguments)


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
        # The library knows every launcher's variables, so ask it whether there is a job to join.
        with gw.create("dist_sync") as store:
            if store.num_workers > 1 or store.num_servers > 0 or os.environ.get("GRADWIRE_RANK"):
                bench.run(store, sizes, quick=arguments.quick, as_json=arguments.json)
                return 0
        gw.shutdown()
    flags = [flag for flag, given in (("--quick", arguments.quick), ("--json", arguments.json)) if given]
    command = (sys.executable, "-m", "gradwire", "bench", *flags, "--sizes", *map(str, sizes))
    return run_job(Job(command, arguments.num_workers or 2, arguments.num_servers or 0, prefix_stdout=False))
