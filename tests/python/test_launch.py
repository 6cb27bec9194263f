"""The launcher as its users meet it: real processes, signals, pipes and terminals."""

import contextlib
import json
import os
import pty
import select
import signal
import subprocess
import sys
import textwrap
import time
import uuid
from pathlib import Path

import pytest

import gradwire as gw

GRADWIRE = [sys.executable, "-m", "gradwire"]
PRELUDE = "import json, os, signal, subprocess, sys, time\nrank = int(os.environ['RANK'])\n"

# Every kind of descendant that is hard to find or to end. Each says "ready" once it is so.
FAMILY = """
stubborn = "trap '' INT TERM HUP; echo ready; sleep 600"
subprocess.Popen(["sh", "-c", "echo ready; exec sleep 600"])
subprocess.Popen(["sh", "-c", stubborn], start_new_session=True)
subprocess.run(["sh", "-c", f"({stubborn}) &"], start_new_session=True)
"""


def python(source):
    return [sys.executable, "-c", PRELUDE + textwrap.dedent(source)]


def after_the_greeting(stderr):
    greeting, *lines = stderr.splitlines()
    assert greeting.startswith(b"gradwire: readers can gw.connect(")
    return lines


class Launcher:
    """Marks what it starts with a variable, so that every descendant can be found, however it has detached."""

    def __init__(self, folder):
        self.folder = folder
        self.mark = uuid.uuid4().hex
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("GRADWIRE_", "OMP_", "PYTHONUNBUF"))}
        self.environment = {**inherited, "LAUNCH_TEST_MARK": self.mark, "TMPDIR": str(folder)}
        self.started = []

    def start(self, options, command=(), *, env=None, wrapper=(), **streams):
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams}
        argv = [*wrapper, *GRADWIRE, "launch", *options.split(), "--", *command]
        environment = {**self.environment, **(env or {})}
        self.started.append(subprocess.Popen(argv, env=environment, cwd=self.folder, bufsize=0, **streams))
        return self.started[-1]

    def run(self, *arguments, **options):
        process = self.start(*arguments, **options)
        stdout, stderr = process.communicate(timeout=60)
        assert self.alive() == []
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def alive(self):
        found = []
        for path in Path("/proc").glob("[0-9]*/environ"):
            with contextlib.suppress(OSError):
                if self.mark.encode() in path.read_bytes():
                    found.append(int(path.parent.name))
        return found

    def assert_all_gone_within(self, seconds):
        deadline = time.monotonic() + seconds
        while self.alive() and time.monotonic() < deadline:
            time.sleep(0.1)
        assert self.alive() == []
        assert list(self.folder.glob("gradwire-*")) == []


@pytest.fixture
def launcher(tmp_path):
    launcher = Launcher(tmp_path)
    yield launcher
    for pid in launcher.alive():
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    for process in launcher.started:
        with process:
            pass


def read_until(descriptor, text, count=1):
    seen = b""
    while seen.count(text) < count:
        assert select.select([descriptor], [], [], 60)[0], seen
        data = os.read(descriptor, 4096)
        assert data, seen
        seen += data
    return seen


def printed_json(result):
    assert result.returncode == 0, result.stderr
    return [json.loads(line.partition(b"] ")[2]) for line in sorted(result.stdout.splitlines())]


def test_version_is_the_librarys():
    printed = subprocess.check_output([*GRADWIRE, "--version"], text=True)
    assert printed == f"gradwire {gw.build_info()['version']}\n"


def test_dry_run_lists_every_process_and_starts_none(launcher):
    result = launcher.run("-n 2 -s 2 --dry-run", ["touch", "started"])
    slots = ["scheduler 0", "server 0", "server 1", "worker 0", "worker 1"]
    assert result.stdout.decode().splitlines() == [f"{slot} localhost" for slot in slots]
    assert list(launcher.folder.iterdir()) == []


@pytest.mark.parametrize(
    ("options", "command", "status", "message"),
    [
        ("-n 0", ["true"], 2, "use a whole number, 1 or more"),
        ("-n 2 -s x", ["true"], 2, "use a whole number, 0 or more"),
        ("-n 2", [], 2, "no command to run"),
        ("-n 2", ["train.py"], 127, "cannot run 'train.py': No such file or directory; put python before"),
        ("-n 2", ["/"], 126, "cannot run '/': Permission denied"),
    ],
)
def test_bad_command_lines_say_what_to_change(launcher, options, command, status, message):
    result = launcher.run(options, command)
    assert result.returncode == status
    assert message in result.stderr.decode().splitlines()[-1]


def test_all_roles_runs_the_command_everywhere_and_names_each_role(launcher):
    command = ["sh", "-c", "echo $GRADWIRE_ROLE $GRADWIRE_RANK"]
    result = launcher.run("-n 2 -s 1 --all-roles", command, env={"GRADWIRE_ROLE": "stale"})
    assert sorted(result.stdout.decode().splitlines()) == [
        "[scheduler] scheduler 0",
        "[server 0] server 0",
        "[worker 0] worker 0",
        "[worker 1] worker 1",
    ]
    assert launcher.run("-n 1", command, env={"GRADWIRE_ROLE": "server"}).stdout == b"[worker 0] worker 0\n"


def test_all_roles_waits_for_a_server_that_outlasts_the_workers(launcher):
    result = launcher.run(
        "-n 1 -s 1 --all-roles", ["sh", "-c", "test $GRADWIRE_ROLE != server || { sleep 3; exit 7; }"]
    )
    assert result.returncode == 7
    assert b"server 0 exited with status 7" in result.stderr


def test_workers_get_their_place_and_the_users_arguments(launcher):
    arguments = ["--", "-n", "two words", "$HOME; `id`", "", "\udcff\n"]
    source = """
        folder = os.path.dirname(os.environ["GRADWIRE_RENDEZVOUS"].removeprefix("file://"))
        print(json.dumps([dict(os.environ), sys.argv[1:], os.getcwd(), os.stat(folder).st_mode & 0o777]))
    """
    outer = {"RANK": "7", "GRADWIRE_NUM_SERVERS": "3", "TORCHELASTIC_USE_AGENT_STORE": "True", "MINE": "kept"}
    workers = printed_json(launcher.run("-n 2", python(source) + arguments, env=outer))
    assert len(workers) == 2
    for rank, (variables, *rest) in enumerate(workers):
        assert rest == [arguments, str(launcher.folder), 0o700]
        expected = {
            **dict.fromkeys(["GRADWIRE_RANK", "RANK", "LOCAL_RANK"], str(rank)),
            **dict.fromkeys(["GRADWIRE_NUM_WORKERS", "WORLD_SIZE", "LOCAL_WORLD_SIZE"], "2"),
            **{name: workers[0][0][name] for name in ["GRADWIRE_TOKEN", "GRADWIRE_RENDEZVOUS", "MASTER_PORT"]},
            "GRADWIRE_NUM_SERVERS": "0",
            "TORCHELASTIC_USE_AGENT_STORE": "False",
            "OMP_NUM_THREADS": "1",
            "MINE": "kept",
        }
        assert {name: variables[name] for name in expected} == expected
    launcher.assert_all_gone_within(0)

    dump = python("print(json.dumps(dict(os.environ)))")
    [alone] = printed_json(launcher.run("-n 1", dump))
    assert alone["GRADWIRE_TOKEN"] != workers[0][0]["GRADWIRE_TOKEN"]
    assert "OMP_NUM_THREADS" not in alone
    chosen = {"GRADWIRE_TOKEN": "mine", "GRADWIRE_RENDEZVOUS": "tcp://127.0.0.1:9", "OMP_NUM_THREADS": "3"}
    assert chosen.items() <= printed_json(launcher.run("-n 2", dump, env=chosen))[1].items()


def test_lines_stay_whole_whatever_the_writes(launcher):
    source = r"""
        for piece in [b"par", b"tial\n\nbinary \xff\x00\r\x1b", b"\n"]:
            os.write(1, piece)
            time.sleep(0.3)
        for number in range(2000):
            print(number, str(rank) * 100)
        sys.stdout.write(str(rank) * 300_000 + "\nunended")
        os.write(2, b"to stderr")
    """
    result = launcher.run("-n 3", python(source))
    lines = result.stdout.split(b"\n")
    assert lines.pop() == b""
    assert len(lines) == 3 * 2005
    for rank in range(3):
        prefix, digit = b"[worker %d] " % rank, b"%d" % rank
        numbered = [b"%d %s" % (number, digit * 100) for number in range(2000)]
        expected = [b"partial", b"", b"binary \xff\x00\r\x1b", *numbered, digit * 300_000, b"unended"]
        assert [line.removeprefix(prefix) for line in lines if line.startswith(prefix)] == expected
    assert sorted(after_the_greeting(result.stderr)) == [b"[worker %d] to stderr" % rank for rank in range(3)]


def test_an_endless_line_is_passed_on_before_it_ends(launcher):
    process = launcher.start("-n 1", python("sys.stdout.write('x' * 3_000_000); input()"), stdin=subprocess.PIPE)
    start = read_until(process.stdout.fileno(), b"x")
    rest, _ = process.communicate(b"\n", timeout=60)
    assert start + rest == b"[worker 0] " + b"x" * 3_000_000 + b"\n"


def test_a_terminal_shows_prompts_and_only_worker_0_reads_input(launcher):
    ours, theirs = pty.openpty()
    source = "print('got', input('name? ')) if rank == 0 else sys.exit(len(sys.stdin.read()))"
    process = launcher.start("-n 2", python(source), stdin=theirs, stdout=theirs)
    read_until(ours, b"[worker 0] name? ")
    os.write(ours, b"Ada\n")
    read_until(ours, b"got Ada")
    assert process.wait(60) == 0
    os.close(ours)
    os.close(theirs)


@pytest.mark.parametrize(
    ("ending", "status", "verdict"),
    [("sys.exit(3)", 3, "exited with status 3"), ("os.kill(os.getpid(), 9)", 137, "was killed by SIGKILL")],
)
def test_a_failure_ends_the_job_and_is_printed_last(launcher, ending, status, verdict):
    source = f"""
        if rank == 0:
            input()
            print("the reason", file=sys.stderr)
            {ending}
        signal.signal(signal.SIGTERM, signal.SIG_IGN if {status == 3} else signal.SIG_DFL)
        print("ready")
        while True:
            print("noise", file=sys.stderr)
            time.sleep(0.1)
    """
    process = launcher.start("-n 2", python(source), stdin=subprocess.PIPE)
    read_until(process.stdout.fileno(), b"ready")
    _, stderr = process.communicate(b"\n", timeout=10)
    assert process.returncode == status
    *_, tail, last = stderr.decode().splitlines()
    assert tail == "[worker 0] the reason"
    assert last.startswith(f"gradwire: the job failed because worker 0 {verdict}")
    launcher.assert_all_gone_within(0)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL], ids=lambda n: n.name)
def test_a_signal_ends_every_descendant_and_nothing_else(launcher, number):
    # The launcher inherits this child from the shell that it replaces, and shares its process group.
    shell = ["sh", "-c", 'env -u LAUNCH_TEST_MARK sleep 600 >/dev/null 2>&1 & echo $! >bystander; exec "$@"', "sh"]
    wrapper = ["env", "--default-signal=HUP", *shell]
    process = launcher.start("-n 2", python(FAMILY + "time.sleep(600)"), wrapper=wrapper)
    read_until(process.stdout.fileno(), b"ready", 6)
    bystander = int((launcher.folder / "bystander").read_text())
    try:
        process.send_signal(number)
        launcher.assert_all_gone_within(10)
        assert process.wait(10) == -number
        assert "(sleeping)" in Path(f"/proc/{bystander}/status").read_text()
    finally:
        os.kill(bystander, signal.SIGKILL)


def test_a_successful_job_leaves_no_descendant(launcher):
    result = launcher.run("-n 1", python(FAMILY))
    assert (result.returncode, result.stdout) == (0, b"[worker 0] ready\n" * 3)


def test_workers_may_clean_up_after_ctrl_c_until_a_second_one(launcher):
    source = """
        signal.signal(signal.SIGINT, lambda *_: os.write(1, b"saving\\n"))
        print("ready")
        time.sleep(600)
    """
    process = launcher.start("-n 2", python(source))
    for text in (b"ready", b"saving"):
        read_until(process.stdout.fileno(), text, 2)
        process.send_signal(signal.SIGINT)
    assert process.wait(3) == -signal.SIGINT
    launcher.assert_all_gone_within(0)


def test_nohup_is_respected(launcher):
    process = launcher.start("-n 1", ["sh", "-c", "echo ready; read x"], wrapper=["nohup"], stdin=subprocess.PIPE)
    read_until(process.stdout.fileno(), b"ready")
    process.send_signal(signal.SIGHUP)
    process.communicate(b"\n", timeout=60)
    assert process.returncode == 0


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGPIPE], ids=["stalled", "closed"])
def test_the_job_can_end_whatever_its_reader_does(launcher, number):
    process = launcher.start("-n 2", ["yes"])
    read_until(process.stdout.fileno(), b"y")
    if number == signal.SIGPIPE:
        process.stdout.close()
    else:
        process.send_signal(number)
    assert process.wait(10) == -number
    launcher.assert_all_gone_within(0)


def test_output_that_cannot_be_written_does_not_end_the_job(launcher):
    with open("/dev/full", "wb") as full:
        result = launcher.run("-n 2", ["echo", "lost"], stdout=full)
    assert result.returncode == 0
    [warning] = after_the_greeting(result.stderr)
    assert b"output is lost" in warning and b"No space left" in warning

    closing = ["sh", "-c", 'exec "$@" <&- >&-', "sh"]
    assert launcher.run("-n 1", ["sh", "-c", r"printf '\2\17\n'; sleep 0.2"], wrapper=closing).returncode == 0


def test_a_killed_reaper_takes_its_worker_along(launcher):
    result = launcher.run("-n 1", ["sh", "-c", "sleep 600 & kill -KILL $PPID; wait"])
    assert result.returncode == 137


def test_servers_are_stopped_if_no_worker_ever_joins(launcher):
    result = launcher.run("-n 2 -s 2", ["true"])
    assert (result.returncode, after_the_greeting(result.stderr)) == (0, [])


def test_a_job_of_one_is_read_as_its_greeting_says(launcher):
    source = """
        import gradwire as gw, numpy as np
        kv = gw.create("dist_sync")
        kv.publish({"w": np.ones(2)})
        subprocess.run([sys.executable, "-c", "import gradwire; assert gradwire.connect().describe()"], check=True)
        print(os.environ["GRADWIRE_TOKEN"])
        input()
    """
    home = {"HOME": str(launcher.folder), "XDG_CACHE_HOME": ""}
    process = launcher.start("-n 1", python(source), env=home, stdin=subprocess.PIPE)
    greeting, token = process.stderr.readline().decode(), process.stdout.readline().decode().split()[-1]
    printed = subprocess.check_output([*GRADWIRE, "token"], env=launcher.environment | home, text=True).strip()
    assert printed == gw.reader_token(token=token) and token not in greeting and printed not in greeting
    with gw.connect(greeting.split('"')[1], token=printed) as reader:
        assert reader.describe()["version"] == 1
    assert process.communicate(b"\n", 60) == (b"", b"") and process.returncode == 0


def test_two_jobs_run_side_by_side_with_and_without_servers(launcher):
    source = """
        import gradwire as gw, numpy as np
        kv = gw.create("dist_sync")
        kv.init("w", np.zeros(3))
        print(json.dumps([kv.rank, kv.num_servers, kv.pushpull("w", np.full(3, rank + 1.0)).tolist()]))
    """
    jobs = {servers: launcher.start(f"-n 2 -s {servers}", python(source)) for servers in (0, 2)}
    for servers, process in jobs.items():
        stdout, stderr = process.communicate(timeout=60)
        result = subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)
        assert printed_json(result) == [[rank, servers, [3, 3, 3]] for rank in range(2)]
        assert after_the_greeting(stderr) == []
    launcher.assert_all_gone_within(0)


JOIN_GRADWIRE = """
import gradwire as gw, numpy as np
kv = gw.create("dist_sync")
pid = int(kv.allreduce(np.array(os.getpid() * (1 - rank))))
wait_for_peer, leave = kv.barrier, kv.close
"""
JOIN_GLOO = """
import torch, torch.distributed as dist
dist.init_process_group("gloo")
dist.all_reduce(total := torch.tensor(os.getpid() * (1 - rank)))
pid, wait_for_peer, leave = int(total), dist.barrier, dist.destroy_process_group
"""


@pytest.mark.parametrize(
    ("servers", "join"), [(0, JOIN_GRADWIRE), (1, JOIN_GRADWIRE), (0, JOIN_GLOO)], ids=["embedded", "dedicated", "gloo"]
)
def test_a_peer_that_only_lost_the_culprit_is_not_blamed(launcher, servers, join):
    source = """
        if rank == 0:
            # What either prints has no say in it.
            sys.excepthook = lambda *_: None
            wait_for_peer()
        # Leave the job, but exit only after the peer has.
        leave()
        while os.path.exists(f"/proc/{pid}"):
            time.sleep(0.02)
        print("no PeerLostError", file=sys.stderr)
        os._exit(5)
    """
    result = launcher.run(f"-n 2 -s {servers}", python(join + textwrap.dedent(source)))
    lines = result.stderr.decode().splitlines()
    assert result.returncode == 5, lines
    assert "gradwire: worker 0 also exited with status 1" in lines
    assert lines[-2] == "[worker 1] no PeerLostError"
    assert lines[-1] == "gradwire: the job failed because worker 1 exited with status 5"


def test_roles_run_by_hand_and_exit_with_the_workers(launcher):
    rendezvous = f"file://{launcher.folder}/meet"
    environment = {**launcher.environment, "GRADWIRE_TOKEN": "secret"}
    for role in ("server", "scheduler"):
        argv = [*GRADWIRE, role, "-n", "1", "-s", "1", "--rendezvous", rendezvous]
        launcher.started.append(subprocess.Popen(argv, env=environment))
    worker = f"import gradwire as gw; gw.create('dist_sync', num_servers=1, rendezvous={rendezvous!r}).barrier()"
    subprocess.run([sys.executable, "-c", worker], env=environment, timeout=60, check=True)
    assert [process.wait(30) for process in launcher.started] == [0, 0]


def test_a_role_with_no_job_says_what_to_set(launcher):
    result = subprocess.run([*GRADWIRE, "server"], env=launcher.environment, capture_output=True, text=True, timeout=60)
    assert result.returncode == 1
    [message] = result.stderr.splitlines()
    assert message.startswith("gradwire server: ConfigError: ")
    assert "GRADWIRE_NUM_SERVERS" in message


def test_what_a_successful_command_left_running_is_named(launcher):
    result = launcher.run("-n 1", ["sh", "-c", "sleep 600 &"])
    assert result.returncode == 0
    assert b"[worker 0] gradwire: stopping sleep (pid " in result.stderr


def test_a_token_on_the_command_line_is_refused(launcher):
    result = launcher.run("-n 1 -x GRADWIRE_TOKEN=hunter2", ["true"])
    assert result.returncode == 1
    assert b"export it" in result.stderr and b"hunter2" not in result.stderr


@pytest.mark.parametrize(("connections", "threads", "limit"), [(1, 1, 300), (16, 2, 300 + 4 * 2 * 2 * 19)])
def test_workers_keep_the_limit_on_open_files_unless_the_job_needs_more(launcher, connections, threads, limit):
    source = "import gradwire, resource; gradwire.role(); print(resource.getrlimit(resource.RLIMIT_NOFILE)[0])"
    wrapper = ["sh", "-c", 'ulimit -Sn 300; exec "$@"', "sh"]
    env = {"GRADWIRE_CONNECTIONS": str(connections), "GRADWIRE_THREADS": str(threads)}
    result = launcher.run("-n 4", python(source), wrapper=wrapper, env=env)
    assert [int(line.split()[-1]) for line in result.stdout.splitlines()] == [limit] * 4


def test_the_scheduler_command_raises_its_own_limit(tmp_path):
    options = ["-n", "500", "-s", "1", "--rendezvous", f"file://{tmp_path}/job", "--timeout", "0.2"]
    command = ["sh", "-c", 'ulimit -Sn 300; exec "$@"', "sh", *GRADWIRE, "scheduler", *options]
    result = subprocess.run(command, env={**os.environ, "GRADWIRE_TOKEN": "t"}, capture_output=True, timeout=60)
    assert b"TimeoutError" in result.stderr
