"""`make test-dist` runs these after `make dist`. They download NumPy and setuptools, as a user's pip would."""

import platform
import shutil

import pytest
from installing import ROOT, Home


def only_in_dist(pattern):
    found = list((ROOT / "dist").glob(pattern))
    assert len(found) == 1, f"dist/{pattern} matches {len(found)} files; run `make dist`"
    return found[0]


@pytest.fixture(scope="session")
def wheel():
    return only_in_dist(f"*_{platform.machine()}.whl")


@pytest.fixture(scope="session")
def arm64_wheel():
    if platform.machine() != "x86_64" or not (shutil.which("aarch64-linux-gnu-gcc") and shutil.which("qemu-aarch64")):
        pytest.skip("it needs x86-64, gcc-aarch64-linux-gnu and qemu-user")
    return only_in_dist("*_aarch64.whl")


@pytest.fixture(scope="session")
def sdist():
    return only_in_dist("*.tar.gz")


@pytest.fixture
def home(tmp_path):
    return Home(tmp_path)


@pytest.fixture
def source(tmp_path):
    """A copy of the checkout with nothing built, so that building leaves the real one alone."""
    unwanted = shutil.ignore_patterns(".git", ".venv", ".*_cache", "__pycache__", "build", "dist", "lib", "*.egg-info")
    return shutil.copytree(ROOT, tmp_path / "a checkout", symlinks=True, ignore=unwanted)
