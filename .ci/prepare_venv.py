"""Makes a virtual environment that holds this clone, editable, and the development packages.

The Makefile runs this with the Python that the user chose. It does nothing when all is up to date.
"""

from __future__ import annotations

import hashlib
import importlib.util
import json
import os
import site
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
INPUTS = ("pyproject.toml", "setup.py", "core/version.go", ".ci/prepare_venv.py")
OLDEST_PYTHON = (3, 10)

DESCRIBE = """
import importlib.util, json, sys, sysconfig
origins = {name: getattr(importlib.util.find_spec(name), "origin", None) for name in ("gradwire", "torch", "pip")}
print(json.dumps({"site": sysconfig.get_path("purelib"), "abi": sysconfig.get_config_var("SOABI"), **origins}))
"""


def describe(python: str | Path) -> dict[str, Any]:
    description: dict[str, Any] = json.loads(subprocess.check_output([python, "-I", "-c", DESCRIBE]))
    return description


def fingerprint() -> str:
    return hashlib.sha256(b"\0".join((ROOT / name).read_bytes() for name in INPUTS)).hexdigest()


def lend_packages(site_packages: Path) -> None:
    """Lets the environment see this Python's packages, after its own.

    venv's --system-site-packages would miss them when this Python is itself in a virtual environment.
    """
    folders = site.getsitepackages()
    if site.ENABLE_USER_SITE:
        folders.insert(0, site.getusersitepackages())
    lines = [f"import site; site.addsitedir({folder!a})\n" for folder in folders if os.path.isdir(folder)]
    # These files are read in name order, and this clone must come before any other gradwire.
    (site_packages / "zz-gradwire-lent-packages.pth").write_text("".join(lines))


def prepare(venv: Path) -> None:
    python = venv / "bin/python"
    if not python.exists() or not describe(python)["pip"]:
        print(f"Creating {venv}", flush=True)
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)

    found = describe(python)
    stamp = venv / "gradwire-inputs.sha256"
    holds_this_clone = found["gradwire"] == str(ROOT / "python/gradwire/__init__.py")
    if holds_this_clone and found["torch"] and stamp.exists() and stamp.read_text() == fingerprint():
        return

    torch = importlib.util.find_spec("torch")
    if not found["torch"]:
        if torch is not None and found["abi"] == describe(sys.executable)["abi"]:
            print(f"Reusing the PyTorch at {torch.origin}", flush=True)
            lend_packages(Path(found["site"]))
        else:
            print("Downloading PyTorch. To reuse one, pass PYTHON=<a python that has it> to make.", flush=True)

    print(f"Installing gradwire and its development packages into {venv}", flush=True)
    stamp.unlink(missing_ok=True)
    # pip would take an egg-info folder on PYTHONPATH for the installed copy, and leave the real one.
    install = [str(python), "-I", "-m", "pip", "install", "--disable-pip-version-check", "--editable", ".[dev]"]
    subprocess.run(install + (["--quiet"] if torch or found["torch"] else []), cwd=ROOT, check=True)
    stamp.write_text(fingerprint())


def main() -> None:
    if sys.version_info < OLDEST_PYTHON:
        sys.exit(f"gradwire needs Python 3.10 or newer, but {sys.executable} is older: pass PYTHON=... to make.")
    try:
        prepare(Path(sys.argv[1]).expanduser().absolute())
    except subprocess.CalledProcessError:
        sys.exit(f"Could not set up {sys.argv[1]}: see the error above.")


if __name__ == "__main__":
    main()
