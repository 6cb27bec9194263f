"""Adds the Go library and its headers to the package. The rest is in pyproject.toml."""

import re
import shutil
import subprocess
from pathlib import Path

from setuptools import Distribution, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py

ROOT = Path(__file__).resolve().parent
FORWARDER = "build/forwarder/libgradwire.so.0"


def read_version() -> str:
    match = re.search(r'^const Version = "(.+)"$', (ROOT / "core/version.go").read_text(), re.MULTILINE)
    if match is None:
        raise SystemExit("core/version.go does not define Version.")
    return match[1]


def make(target: str) -> None:
    if shutil.which("make") is None:
        raise SystemExit("gradwire needs GNU make, a C compiler and Go to build, but make is not on PATH.")
    status = subprocess.run(["make", "--no-print-directory", target], cwd=ROOT).returncode
    if status != 0:
        # make has printed the reason, and a traceback would bury it.
        raise SystemExit(status)


class BuildWithLibrary(build_py):
    def run(self) -> None:
        # The Makefile probes for Go and for the RDMA headers, and reads GRADWIRE_WITH_RDMA.
        make("lib")
        if self.editable_mode:
            return
        package = Path(self.build_lib, "gradwire")
        # Modules left by an earlier build would otherwise end up in the wheel.
        shutil.rmtree(package, ignore_errors=True)
        super().run()
        (package / "lib").mkdir(exist_ok=True)
        shutil.copy(ROOT / "python/gradwire/lib/libgradwire.so", package / "lib")
        make(FORWARDER)
        shutil.copy(ROOT / FORWARDER, package / "lib")
        shutil.copytree(ROOT / "include", package / "include")


class PlatformDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class AnyPythonWheel(bdist_wheel):
    """The library is loaded by ctypes, so one wheel serves every Python on its platform."""

    def get_tag(self) -> tuple[str, str, str]:
        return "py3", "none", super().get_tag()[2]


setup(
    version=read_version(),
    distclass=PlatformDistribution,
    cmdclass={"build_py": BuildWithLibrary, "bdist_wheel": AnyPythonWheel},
)
