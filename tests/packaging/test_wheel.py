"""The wheel that `make dist` built: what it holds, what it claims and where it runs."""

import email
import json
import os
import platform
import re
import shlex
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
from installing import LIBRARY, ROOT, WORKER, Home, attempt, run

import gradwire as gw


@pytest.fixture(scope="module")
def installed(wheel, tmp_path_factory):
    home = Home(tmp_path_factory.mktemp("wheel"))
    home.install(wheel, PATH=home.folder / "bin")
    return home


def test_it_holds_the_package_alone(wheel):
    with zipfile.ZipFile(wheel) as archive:
        names = {name for name in archive.namelist() if ".dist-info/" not in name and not name.endswith("/")}
    modules = {str(module.relative_to(ROOT / "python")) for module in (ROOT / "python").rglob("*.py")}
    headers = {f"gradwire/{header.relative_to(ROOT)}" for header in (ROOT / "include").rglob("*.h*")}
    libraries = {"gradwire/lib/libgradwire.so", "gradwire/lib/libgradwire.so.0", "gradwire/lib/extension.abi3.so"}
    assert names == modules | headers | libraries | {"gradwire/py.typed", "gradwire/_binding/extension.pyi"}


def test_its_tag_is_the_oldest_that_is_true(wheel, installed, tmp_path):
    pattern = rf"gradwire-{re.escape(gw.__version__)}-cp310-abi3-.*(manylinux_2_(\d+)_{platform.machine()})\.whl"
    tag, claimed = re.fullmatch(pattern, wheel.name).groups()
    audit = json.loads(run(sys.executable, "-m", "auditwheel", "show", "--json", wheel, cwd=tmp_path))
    assert (audit["overall_tag"], audit["external_libs"]) == (tag, {})

    versions = run("readelf", "--version-info", *installed.packages.glob("gradwire/lib/*"), cwd=tmp_path)
    needed = max(map(int, re.findall(r"GLIBC_2\.(\d+)", versions)))
    # Not every glibc has a tag, so the one to claim is the first that is new enough.
    known = re.findall(r"manylinux_2_(\d+)_", run(sys.executable, "-m", "auditwheel", "repair", "-h", cwd=tmp_path))
    assert int(claimed) == min(minor for minor in map(int, known) if minor >= needed)


def test_numpy_is_the_only_requirement(installed):
    found = {path.name.partition("-")[0]: path for path in installed.packages.glob("*.dist-info")}
    assert set(found) == {"gradwire", "numpy"}
    metadata = email.message_from_string((found["gradwire"] / "METADATA").read_text())
    assert {"torch", "mxnet", "ray", "bfloat16"} <= set(metadata.get_all("Provides-Extra"))


def other_pythons():
    """The oldest and the newest release on this machine that gradwire supports, unless the tests run on it anyway."""
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    found = {}
    for minor in range(10, 20):
        for python in [*pyenv.glob(f"versions/3.{minor}.*[0-9]/bin/python"), shutil.which(f"python3.{minor}")]:
            if python and minor not in found and attempt(python, "-c", "import venv", cwd=ROOT).returncode == 0:
                found[minor] = str(python)
    return [found[minor] for minor in sorted({min(found), max(found)} - {sys.version_info.minor})] if found else []


# Python 3.10 counts references to None, so a function that returned it without taking one would crash this.
MANY_CALLS = """
import array, gradwire
with gradwire.create("local") as local:
    local.init(0, array.array("f", [1]))
    for _ in range(30_000):
        local.pull_async(0, array.array("f", [0])).wait()
"""


def test_it_serves_the_oldest_and_the_newest_python(wheel, installed, tmp_path):
    installed.check_job(MANY_CALLS + WORKER)
    for number, python in enumerate(other_pythons()):
        (tmp_path / str(number)).mkdir()
        home = Home(tmp_path / str(number), python)
        home.install(wheel, PATH=home.folder / "bin")
        home.check_job(MANY_CALLS + WORKER)


# Each of these calls passes bytes with their length, or returns None.
CALLS_WITH_BYTES = """
import extension
for _ in range(30_000):
    extension.gw_store_abort(0, b"reason")
    extension.gw_server_answer(0, 0, b"reply", None)
"""


def test_an_extension_built_for_the_newest_python_serves_the_oldest(tmp_path):
    pythons = other_pythons()
    if len(pythons) < 2:
        pytest.skip("this machine lacks an older and a newer Python")
    oldest, newest = pythons
    headers = run(newest, "-c", "import sysconfig; print(sysconfig.get_path('include'), end='')", cwd=tmp_path)
    library = (ROOT / LIBRARY).parent
    flags = ["-shared", "-fPIC", f"-I{ROOT}/include", f"-I{headers}", f"-L{library}", f"-Wl,-rpath,{library}"]
    run("cc", *flags, *ROOT.glob("python/extension/*.c"), "-lgradwire", "-o", "extension.abi3.so", cwd=tmp_path)
    run(oldest, "-c", CALLS_WITH_BYTES, cwd=tmp_path)


def test_the_version_is_written_once(installed):
    version = installed.build_info()["version"]
    assert (installed.packages / f"gradwire-{version}.dist-info").is_dir()
    sources = ["Makefile", "setup.py", "pyproject.toml", ".ci", "capi", "core", "include", "kvstore", "python"]
    search = ["grep", "-rlIwF", "--exclude-dir=*.egg-info", version, *sources]
    assert run(*search, cwd=ROOT).splitlines() == ["core/version.go"]


def test_it_runs_where_no_verbs_library_loads(installed, tmp_path):
    # The loader finds this before the system's, and gives up on it.
    (tmp_path / "libibverbs.so.1").touch()
    installed.check_job(LD_LIBRARY_PATH=tmp_path)

    rdma = installed.build_info(LD_LIBRARY_PATH=tmp_path)["rdma"]
    assert (rdma["built"], rdma["usable"]) == (gw.build_info()["rdma"]["built"], False)
    assert re.search("libibverbs|no RDMA", rdma["reason"])
    doctor = installed.run("gradwire", "doctor", LD_LIBRARY_PATH=tmp_path)
    [line] = [line for line in doctor.splitlines() if line.split()[1] == "rdma"]
    assert f": {'built in' if rdma['built'] else 'not built in'}, not in use: {rdma['reason']}" in line

    demanding = [installed.python, "-m", "gradwire", "launch", "-n", "2", "--", installed.python, "-c", WORKER]
    result = attempt(*demanding, cwd=tmp_path, HOME=tmp_path, LD_LIBRARY_PATH=tmp_path, GRADWIRE_TRANSPORT="rdma")
    assert result.returncode != 0
    assert rdma["reason"] in result.stderr


# It does not import gradwire first, so the wheel's entry point has to name the backend.
TORCH_WORKER = """
import sys, torch, torch.distributed as dist
dist.init_process_group("gradwire")
value = torch.full((2,), dist.get_rank() + 1.0)
dist.all_reduce(value)
dist.destroy_process_group()
print(value.numpy(), sys.modules["gradwire"].__file__)
"""
FOLDERS_OF_TORCH = """
import importlib.util, pathlib
for name in ("numpy", "torch", "typing_extensions"):
    spec = importlib.util.find_spec(name)
    print(pathlib.Path(spec.origin).parents[1 if spec.submodule_search_locations else 0])
"""


@pytest.mark.parametrize("torch", ["current", "older"])
def test_it_serves_each_pytorch(torch, wheel, tmp_path):
    if torch == "older" and not os.environ.get("OLDER_TORCH"):
        pytest.skip("set OLDER_TORCH to a folder for an older PyTorch")
    python = sys.executable if torch == "current" else Path(os.environ["OLDER_TORCH"], "bin/python").absolute()
    home = Home(tmp_path, python)
    home.install("--no-deps", "--no-index", wheel)
    # Folders named here come after the environment's own, and their editable installs are not followed.
    (home.packages / "torch.pth").write_text(run(python, "-c", FOLDERS_OF_TORCH, cwd=tmp_path))
    home.check_job(TORCH_WORKER)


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
store = gw.create("local")
assert linked.barrier(ctypes.c_uint64(store._customer.handle)) == 0
assert sum(" r-xp " in line and line.endswith("/libgradwire.so\\n") for line in open("/proc/self/maps")) == 1
"""


def test_code_linked_by_the_wheels_flags_runs_and_shares_pythons_runtime(installed, tmp_path):
    flags = shlex.split(installed.run("gradwire", "config", "--cflags", "--libs"))
    (tmp_path / "linked.c").write_text(LINKED_SOURCE)
    run("cc", "linked.c", *flags, "-o", "program", cwd=tmp_path)
    run(tmp_path / "program", cwd=tmp_path, LD_LIBRARY_PATH="")
    run("cc", "-shared", "-fPIC", "linked.c", *flags, "-o", "linked.so", cwd=tmp_path)
    for order in ("python first", "linked first"):
        run(installed.python, "-c", SHARES_THE_RUNTIME, order, cwd=tmp_path)
