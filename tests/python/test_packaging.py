"""Builds the sdist, builds the wheel from that alone, and uses it away from the checkout. Nothing is downloaded."""

import os
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import venv
import zipfile
from pathlib import Path

import numpy as np
import pytest

import gradwire as gw

ROOT = Path(__file__).resolve().parents[2]
ENVIRONMENT = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "MAKEFLAGS")}
PIP = [sys.executable, "-m", "pip", "--disable-pip-version-check"]
OFFLINE = ["--no-index", "--no-deps", "--no-build-isolation"]

# With a cold cache, Go compiles the standard library first.
pytestmark = pytest.mark.timeout(900)


def run(*command, cwd, env=ENVIRONMENT):
    result = subprocess.run(command, cwd=cwd, env=env, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert result.returncode == 0, result.stdout
    return result.stdout


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A copy of the checkout, built library included, so that building leaves the real one alone."""
    copy = tmp_path_factory.mktemp("source") / "a checkout"
    unwanted = shutil.ignore_patterns(".git", ".venv", ".*_cache", ".build.*", "build", "dist", "*.egg-info")
    return shutil.copytree(ROOT, copy, symlinks=True, ignore=unwanted)


@pytest.fixture(scope="module")
def dist(source):
    run(sys.executable, "-m", "build", "--no-isolation", cwd=source)
    return source / "dist"


def test_the_sdist_holds_sources_only(dist):
    [path] = dist.glob("*.tar.gz")
    with tarfile.open(path) as archive:
        names = {name.partition("/")[2] for name in archive.getnames()}
    assert {"go.mod", "Makefile", "include/gradwire.h", "capi/exports.map", "capi/packaging/install.sh"} <= names
    assert [name for name in names if ".so" in Path(name).suffixes or name.endswith(".pyc")] == []


def test_one_wheel_serves_every_python(dist):
    [path] = dist.glob("*.whl")
    platform = sysconfig.get_platform().replace("-", "_")
    assert path.name == f"gradwire-{gw.build_info()['version']}-py3-none-{platform}.whl"
    with zipfile.ZipFile(path) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name}
    modules = {str(module.relative_to(ROOT / "python")) for module in (ROOT / "python/gradwire").rglob("*.py")}
    headers = {f"gradwire/include/{header.name}" for header in (ROOT / "include").iterdir()}
    libraries = {"gradwire/lib/libgradwire.so", "gradwire/lib/libgradwire.so.0"}
    assert names == modules | headers | libraries | {"gradwire/py.typed", "_gradwire_torch_backend.py"}


@pytest.fixture(scope="module")
def home(dist, tmp_path_factory):
    """A virtual environment with the wheel and NumPy, in a folder whose name is hard on compilers' flags."""
    home = tmp_path_factory.mktemp("installed") / "a venv, new"
    venv.create(home, symlinks=True)
    [packages] = home.glob("lib/python*/site-packages")
    for folder in Path(np.__file__).parents[1].glob("numpy*"):
        (packages / folder.name).symlink_to(folder)
    run(*PIP, "--python", home / "bin/python", "install", *OFFLINE, *dist.glob("*.whl"), cwd=home)
    return home


def test_the_wheel_runs_a_job_with_numpy_alone(home, tmp_path):
    [packages] = home.glob("lib/python*/site-packages")
    worker = (
        "import gradwire as gw, numpy as np; kv = gw.create('dist_sync'); kv.init('w', np.zeros(2));"
        "print(kv.pushpull('w', np.full(2, kv.rank + 1.0)), gw.__file__)"
    )
    # No compiler and no Go.
    bare = {"PATH": str(home / "bin"), "HOME": str(tmp_path)}
    output = run("gradwire", "launch", "-n", "2", "-s", "1", "--", "python", "-c", worker, cwd=tmp_path, env=bare)
    assert sorted(output.splitlines()) == [f"[worker {n}] [3. 3.] {packages}/gradwire/__init__.py" for n in range(2)]


LINKED_SOURCE = """
#include <gradwire.h>
int barrier(gw_store store) { return gw_barrier(store, NULL); }
int main(void) { gw_store store; return gw_store_create("local", NULL, &store) || barrier(store); }
"""

# A second Go runtime would be mapped beside the first, and would not know the other's store.
SHARES_THE_RUNTIME = """
import ctypes, sys
import gradwire as gw
if sys.argv[1] == "python first":
    gw.build_info()
linked = ctypes.CDLL("./linked.so")
store = ctypes.c_uint64()
assert gw._abi.library().gw_store_open(b"local", None, ctypes.byref(store), None) == 0
assert linked.barrier(store) == 0
assert sum(" r-xp " in line and line.endswith("/libgradwire.so\\n") for line in open("/proc/self/maps")) == 1
"""


def test_code_linked_by_the_wheels_flags_runs_and_shares_pythons_runtime(home, tmp_path):
    flags = shlex.split(run(home / "bin/gradwire", "config", "--cflags", "--libs", cwd=tmp_path))
    (tmp_path / "linked.c").write_text(LINKED_SOURCE)
    run("cc", "linked.c", *flags, "-o", "program", cwd=tmp_path)
    run(tmp_path / "program", cwd=tmp_path, env={})
    run("cc", "-shared", "-fPIC", "linked.c", *flags, "-o", "linked.so", cwd=tmp_path)
    for order in ("python first", "linked first"):
        run(home / "bin/python", "-c", SHARES_THE_RUNTIME, order, cwd=tmp_path)


def test_pip_installs_from_a_checkout(source, tmp_path):
    run(*PIP, "install", *OFFLINE, "--target", tmp_path, ".", cwd=source)
    output = run(sys.executable, "-c", "import gradwire as gw; print(gw.__file__, gw.build_info())", cwd=tmp_path)
    assert output == f"{tmp_path}/gradwire/__init__.py {gw.build_info()}\n"


def test_a_missing_go_is_named(source):
    command = ["make", "--always-make", "lib", "GO=no-such-go"]
    result = subprocess.run(command, cwd=source, env=ENVIRONMENT, capture_output=True, text=True)
    assert result.returncode != 0
    assert "gradwire needs Go" in result.stderr
