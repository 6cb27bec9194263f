"""Runs the fenced blocks of the README, the docs and the examples' READMEs."""

import contextlib
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from elsewhere import ELSEWHERE, LISTED, find, to_run
from forked_job import run_in_job
from pages import BLOCKS, ROOT, by_section

HERE = Path(__file__).parent
GRADWIRE = [sys.executable, "-m", "gradwire"]
MXNET_PYTHON = Path(os.environ.get("MXNET_VENV") or "~/.cache/gradwire/mxnet").expanduser() / "bin/python"
MXNET = [block for block in to_run("python") if block.page == "docs/mxnet.md"]
PYTHON = by_section(block for block in to_run("python") if block not in MXNET)
CPP = by_section(to_run("cpp"))

# For each section with commands: a pattern, and how often their output must have it.
OUTPUT = {
    "docs/launch.md#starting-a-job": ("trained", 2 + 4 + 4 + 4),
    "docs/launch.md#restarts": ("trained", 4),
    "docs/launch.md#starting-roles-yourself": ("trained", 2),
    "docs/launch.md#measuring": (r'(?m)^\s*"results"|^\{.*"results"', 1),
    "docs/monitoring.md#prometheus-metrics": (r'gradwire_info\{.*rank="1"', 1),
    "docs/replication.md#replication": ("trained", 2),
    "docs/servers.md#server-programs": (r"\[b'ok', b'ok'\]|\[-0.5 -0.5 -0.5\]", 1 + 2),
    "docs/trace.md#timelines": ("trained", 4),
}


def free_ports(count):
    """The first of so many in a row."""
    while True:
        with contextlib.ExitStack() as held, contextlib.suppress(OSError, OverflowError):
            first = held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
            for port in range(first + 1, first + count):
                held.enter_context(socket.create_server(("127.0.0.1", port)))
            return first


def test_every_block_is_run_or_listed():
    assert [str(block) for block in BLOCKS if block not in LISTED + to_run("python", "cpp", "sh")] == []


def test_the_list_is_current():
    for page, start, where in ELSEWHERE:
        assert len(find(page, start)) == 1, f"{page} must have one block that starts with {start!r}"
        for path in re.findall(r"(?:tests|\.ci)/[\w/.]+", where):
            assert (ROOT / path).exists(), where


def test_listed_blocks_parse():
    for block in LISTED:
        if block.language == "python":
            block.compile()
        elif block.language == "sh":
            subprocess.run(["bash", "-n"], input=block.text, text=True, check=True)


@pytest.mark.parametrize("section", PYTHON)
def test_python(tmp_path, section):
    servers = 1 if section.startswith("docs/elastic.md") else 0
    run_in_job(PYTHON[section], tmp_path, servers, torch_port=free_ports(1))


@pytest.mark.skipif(not MXNET_PYTHON.exists(), reason="MXNet has no environment: run .ci/prepare_mxnet.py")
def test_mxnet(new_job):
    job = new_job()
    command = [*GRADWIRE, "launch", "-n", "2", "--", MXNET_PYTHON, HERE / "mxnet_preludes.py"]
    job.spawn("launcher", command, {"PYTHONPATH": str(ROOT / "python")})
    assert re.findall(r"\[worker 0\] ran (.*)", job.wait().log("launcher")) == list(map(str, MXNET))


@pytest.fixture(scope="module")
def cpp_program(tmp_path_factory):
    folder, source = tmp_path_factory.mktemp("cpp"), HERE / "preludes.cpp"
    for blocks in CPP.values():
        for number, block in enumerate(blocks, 1):
            name = f"{block.anchor}-{number}.inc"
            assert f'#include "{name}"' in source.read_text(), f"{source.name} has no place for {block}"
            (folder / name).write_text(f'#line {block.line + 1} "{block.page}"\n{block.text}')
    flags = shlex.split(subprocess.check_output([*GRADWIRE, "config", "--cflags", "--libs"], text=True))
    strict = ["-std=c++17", "-Wall", "-Wextra", "-Werror", "-pedantic"]
    subprocess.run(["c++", *strict, "-I", folder, source, *flags, "-o", folder / "program"], check=True)
    return folder / "program"


@pytest.mark.parametrize("section", CPP)
def test_cpp(new_job, cpp_program, section):
    blocks, job = CPP[section], new_job()
    roles = ["--all-roles"] if any("run_server" in block.text for block in blocks) else []
    job.spawn("launcher", [*GRADWIRE, "launch", "-n", "2", "-s", "1", *roles, "--", cpp_program, blocks[0].anchor])
    job.wait()


def lay_out_programs(folder, block):
    """`make demo` runs the real train_digits.py."""
    (folder / "examples").mkdir()
    for name in ("train.py", "examples/train_digits.py"):
        shutil.copy(HERE / "stand_in.py", folder / name)
    (folder / "train").write_text("#!/bin/sh\nexec python train.py\n")
    (folder / "train").chmod(0o755)
    for other in by_section(BLOCKS)[block.section]:
        if other.language == "python":
            (folder / "script.py").write_text(other.text)


def fitted(commands):
    """With free ports, and with benchmarks that only check their results."""
    port = free_ports(4)
    ports = {"29400": port, "9400": port, "9401": port + 1}
    commands = re.sub(r"\b\d+\b", lambda number: str(ports.get(number[0], number[0])), commands)
    return commands.replace("gradwire bench", "gradwire bench --quick").replace("1GiB", "2MiB")


@pytest.mark.parametrize("block", to_run("sh"), ids=lambda block: block.section)
def test_shell(new_job, block):
    assert block.section in OUTPUT, f"say in OUTPUT what {block} prints, or list it in elsewhere.py"
    for program in ("mpirun", "curl"):
        if program in block.text and not shutil.which(program):
            pytest.skip(f"needs {program}")
    job = new_job()
    lay_out_programs(job.folder, block)
    # Each command that ends in & must succeed too.
    script = re.sub(r"&$", "& started+=($!)", fitted(block.text), flags=re.M)
    script += 'touch commands-ended; for pid in "${started[@]}"; do wait "$pid"; done'
    variables = {
        "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
        "HOME": str(job.folder),
        "no_proxy": "127.0.0.1",
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_rmaps_base_oversubscribe": "1",
    }
    # The trap ends what a failed command leaves in the background.
    job.spawn("shell", ["bash", "-ec", f"trap 'kill $(jobs -p) 2>/dev/null || true' EXIT\n{script}"], variables)
    output, (pattern, count) = job.wait().log("shell"), OUTPUT[block.section]
    assert len(re.findall(pattern, output)) == count, output
