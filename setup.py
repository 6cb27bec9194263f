"""Adds the Go library, its headers and the C extension to the package. The rest is in pyproject.toml."""

import os
import re
import shutil
import subprocess
import sysconfig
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
    environment = {"PYTHON_INCLUDE": sysconfig.get_path("include"), **os.environ}
    status = subprocess.run(["make", "--no-print-directory", target], cwd=ROOT, env=environment).returncode
    if status != 0:
        # make has printed the reason, and a traceback would bury it.
        raise SystemExit(status)


class BuildWithLibrary(build_py):
    def run(self) -> None:
        # The Makefile probes for Go and for the RDMA headers, and reads GRADWIRE_WITH_RDMA.
        make("extension")
        if self.editable_mode:
            return
        package = Path(self.build_lib, "gradwire")
        # Modules left by an earlier build would otherwise end up in the wheel.
        shutil.rmtree(package, ignore_errors=True)
        super().run()
        (package / "lib").mkdir(exist_ok=True)
        for name in ("libgradwire.so", "extension.abi3.so"):
            shutil.copy(ROOT / "python/gradwire/lib" / name, package / "lib")
        make(FORWARDER)
        shutil.copy(ROOT / FORWARDER, package / "lib")
        shutil.copytree(ROOT / "include", package / "include")


class PlatformDistribution(Distribution):
    def has_ext_modules(self) -> bool:
        return True


class AnyPythonWheel(bdist_wheel):
    """The extension keeps to Python 3.10's stable ABI, so one wheel serves that release and every later one."""

    def get_tag(self) -> tuple[str, str, str]:
        return "cp310", "abi3", super().get_tag()[2]


setup(
    version=read_version(),
    distclass=PlatformDistribution,
    cmdclass={"build_py": BuildWithLibrary, "bdist_wheel": AnyPythonWheel},
)
