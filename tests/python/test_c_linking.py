"""What C and C++ users get: the library's symbols, `make install`, and the example built outside the tree."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import gradwire as gw
from gradwire._binding import abi

ROOT = Path(__file__).resolve().parents[2]
DATA = Path("/usr/share/datasets/fashion-mnist")
GRADWIRE = [sys.executable, "-m", "gradwire"]
STRICT = ["-O2", "-Wall", "-Wextra", "-Werror", "-pedantic", "-fsanitize=address"]
# One epoch, and the accuracy that it must reach.
TRAINING = [DATA, "1", "0.8"]

pytestmark = pytest.mark.timeout(900)


def attempt(*command, env=None, **options):
    inherited = {name: value for name, value in os.environ.items() if name not in ("MAKEFLAGS", "LD_LIBRARY_PATH")}
    return subprocess.run(command, env=inherited | (env or {}), capture_output=True, text=True, **options)


def run(*command, **options):
    result = attempt(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def require(*programs):
    for program in programs:
        if shutil.which(program) is None:
            pytest.skip(f"needs {program}")


def declared_functions():
    code = re.sub(r"/\*.*?\*/", "", (ROOT / "include/gradwire.h").read_text(), flags=re.DOTALL)
    return set(re.findall(r"\b(gw_\w+)\(", code))


def install(*settings):
    """With neither Python nor Go, as under sudo."""
    return attempt("make", "install", "--old-file=lib", "PYTHON=false", "GO=false", *settings, cwd=ROOT)


@pytest.fixture(scope="module")
def prefix(tmp_path_factory):
    """An installation that was staged under DESTDIR and then moved."""
    folder = tmp_path_factory.mktemp("install")
    result = install(f"DESTDIR={folder}/it's staged", "PREFIX=/opt/gradwire")
    assert result.returncode == 0, result.stderr
    return (folder / "it's staged/opt/gradwire").rename(folder / "moved here")


@pytest.fixture
def example(tmp_path):
    require("c++")
    if not DATA.is_dir() or attempt("c++", "-E", "-xc++", "-", input="#include <zlib.h>").returncode:
        pytest.skip("needs Debian's dataset-fashion-mnist and zlib1g-dev")
    return shutil.copytree(ROOT / "examples/cpp", tmp_path / "example")


def compile_example(example, flags):
    run("c++", "-std=c++17", *STRICT, "logistic_regression.cpp", *shlex.split(flags), "-lz", "-o", "train", cwd=example)
    return example / "train"


def accuracy(output):
    [printed] = re.findall(r"epoch 1: test accuracy (\S+)", output)
    return float(printed)


def test_the_library_exports_exactly_what_the_header_declares():
    symbols = run("nm", "--dynamic", "--defined-only", "--format=posix", abi.LIBRARY_PATH)
    assert {line.split()[0] for line in symbols.splitlines()} == declared_functions()


def test_the_cpp_header_wraps_every_function():
    code = re.sub(r"//.*", "", "".join(header.read_text() for header in (ROOT / "include").rglob("*.hpp")))
    assert declared_functions() - set(re.findall(r"\bgw_\w+", code)) == set()


def test_install_lays_out_a_versioned_library(prefix):
    library = f"libgradwire.so.{gw.__version__}"
    assert {str(path.relative_to(prefix)) for path in prefix.rglob("*") if not path.is_dir()} == {
        "include/gradwire.h",
        "include/gradwire.hpp",
        *(f"include/gradwire/{part.name}" for part in (ROOT / "include/gradwire").iterdir()),
        "lib/libgradwire.so",
        "lib/libgradwire.so.0",
        f"lib/{library}",
        "lib/pkgconfig/gradwire.pc",
        "lib/cmake/gradwire/gradwire-config.cmake",
        "lib/cmake/gradwire/gradwire-config-version.cmake",
    }
    assert (prefix / "lib/libgradwire.so").resolve() == prefix / "lib" / library
    assert "[libgradwire.so.0]" in run("readelf", "--dynamic", prefix / "lib" / library)


@pytest.mark.parametrize("setting", ["PREFIX=", "LIBDIR=/usr/lib", "LIBDIR=../lib"])
def test_install_refuses_a_bad_place(tmp_path, setting):
    result = install(f"DESTDIR={tmp_path}", setting)
    assert result.returncode != 0
    assert "needs a PREFIX, and a LIBDIR relative to it" in result.stderr
    assert list(tmp_path.iterdir()) == []


def test_a_c_project_finds_a_fitting_version_in_a_deep_libdir(tmp_path):
    require("cmake")
    assert install(f"PREFIX={tmp_path}/prefix", "LIBDIR=lib/arch").returncode == 0
    (tmp_path / "main.c").write_text("#include <gradwire.h>\nint main(void) { return gw_build_info(0, 0, 0); }\n")
    (tmp_path / "CMakeLists.txt").write_text(
        "cmake_minimum_required(VERSION 3.16)\nproject(user C)\nfind_package(gradwire ${WANTED} REQUIRED)\n"
        "add_executable(main main.c)\ntarget_link_libraries(main gradwire::gradwire)\n"
    )
    configure = ["cmake", "-B", "build", f"-Dgradwire_DIR={tmp_path}/prefix/lib/arch/cmake/gradwire"]
    assert "compatible" in attempt(*configure, "-DWANTED=99", cwd=tmp_path).stderr
    run(*configure, "-DWANTED=", cwd=tmp_path)
    run("cmake", "--build", "build", cwd=tmp_path)
    run(tmp_path / "build/main")


def test_the_example_builds_with_cmake_and_plays_every_role_by_hand(prefix, example):
    require("cmake")
    run("cmake", "-B", "build", f"-DCMAKE_PREFIX_PATH={prefix}", f"-DCMAKE_CXX_FLAGS={' '.join(STRICT)}", cwd=example)
    run("cmake", "--build", "build", cwd=example)
    program = example / "build/logistic_regression"
    job = [example / "run_roles.sh", "2", "2", program]
    assert accuracy(run(*job, *TRAINING)) == pytest.approx(accuracy(run(program, *TRAINING)), abs=0.002)

    failed = attempt(*job, example / "no data")
    assert failed.returncode == 1
    assert "cannot open" in failed.stderr


def test_the_example_builds_with_pkg_config_and_runs_with_embedded_servers(prefix, example):
    require("pkg-config")
    search = {"PKG_CONFIG_PATH": str(prefix / "lib/pkgconfig")}
    assert run("pkg-config", "--modversion", "gradwire", env=search) == f"{gw.__version__}\n"
    program = compile_example(example, run("pkg-config", "--cflags", "--libs", "gradwire", env=search))
    assert accuracy(run(example / "run_roles.sh", "3", "0", program, *TRAINING)) >= 0.8


def test_the_example_builds_with_gradwire_config_and_runs_under_the_launcher(example):
    program = compile_example(example, run(*GRADWIRE, "config", "--cflags", "--libs"))
    assert accuracy(run(*GRADWIRE, "launch", "-n", "2", "-s", "1", "--all-roles", "--", program, *TRAINING)) >= 0.8


def test_config_prints_folders_and_needs_a_question():
    headers, libraries = run(*GRADWIRE, "config", "--includedir", "--libdir").splitlines()
    assert Path(headers, "gradwire.hpp").is_file()
    assert Path(libraries, "libgradwire.so").samefile(abi.LIBRARY_PATH)
    assert "say what to print" in attempt(*GRADWIRE, "config").stderr
