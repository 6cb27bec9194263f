"""Runs the commands in examples/asyncsgd/README.md, as they stand there."""

import re
import sys
from pathlib import Path

import pytest
from outer import program

ROOT = Path(__file__).parents[2]
EXAMPLE = ROOT / "examples" / "asyncsgd"
README = (EXAMPLE / "README.md").read_text()

# For each section with a command: the workers' hosts, and the number of dedicated servers.
LAYOUTS = {
    "One host": (["node0", "node0"], 1),
    "Several hosts with mpirun": (["node0", "node1"], 2),
    "Several hosts with gradwire launch": (["node0", "node1"], 1),
}


def commands():
    sections = (section.split("\n", 1) for section in README.split("\n## "))
    return [(title, block) for title, text in sections for block in re.findall(r"```sh\n(.*?)```", text, re.DOTALL)]


def test_every_command_is_run():
    assert [title for title, _ in commands()] == list(LAYOUTS)


def test_the_readme_shows_the_hostfiles():
    shown = re.findall(r"\]\(([\w-]+)\)[^`\n]*(?:`[^`\n]+`[^`\n]*)*\n\n```text\n(.*?)```", README, re.DOTALL)
    assert [name for name, _ in shown] == ["mpi-hosts", "workers", "servers"]
    for name, text in shown:
        assert re.sub(r"#.*\n", "", (EXAMPLE / name).read_text()) == text


@pytest.mark.parametrize("title", LAYOUTS)
def test_the_command_trains(cluster, title):
    command, (hosts, servers) = dict(commands())[title], LAYOUTS[title]
    if "mpirun" in command:
        program("mpirun")
    environment = {
        "PATH": f"{Path(sys.executable).parent}:{cluster.environment['PATH']}",
        # Network namespaces need root, which Open MPI otherwise refuses.
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    }
    ran = cluster.run(0, "sh", "-ec", command, env=environment, cwd=ROOT, timeout=180)
    assert ran.returncode == 0, ran.stdout + ran.stderr

    workers = sorted(re.findall(r"Worker (\d+) of 2 trains on (node\d)", ran.stdout))
    assert workers == [(str(rank), host) for rank, host in enumerate(hosts)], ran.stdout
    percent, algorithm, serving = re.search(r"Test accuracy: ([\d.]+)% with (\w+) and (\d+)", ran.stdout).groups()
    assert f"--algorithm {algorithm} " in command
    assert int(serving) == servers
    assert float(percent) >= 90, ran.stdout
