"""Makes the environment that MXNet's tests and benchmark run in: $MXNET_VENV, by default ~/.cache/gradwire/mxnet.

MXNet needs a NumPy that has wheels for Python 3.10 and 3.11 only. gradwire is not installed there: it comes from the
checkout. This does nothing when all is up to date.
"""

import os
import shutil
import subprocess
import sys
from pathlib import Path

PINS = {"mxnet": "1.9.1", "numpy": "1.23.5"}
VERSIONS = ("3.10", "3.11")
HAS_PINS = f"from importlib.metadata import version; assert all(version(n) == v for n, v in {PINS}.items())"
IS_SUITABLE = f"import sys; assert '%d.%d' % sys.version_info[:2] in {VERSIONS}"


def passes(python: str | Path, check: str) -> bool:
    return (
        bool(shutil.which(python)) and not subprocess.run([python, "-I", "-c", check], capture_output=True).returncode
    )


def find_python() -> str:
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    candidates = [sys.executable, *(f"python{version}" for version in VERSIONS)]
    candidates += map(str, sorted(pyenv.glob("versions/3.1[01].*/bin/python")))
    for python in candidates:
        if passes(python, IS_SUITABLE):
            return python
    sys.exit(f"MXNet needs Python {' or '.join(VERSIONS)}, and neither was found: run this script with one.")


def main() -> None:
    venv = Path(os.environ.get("MXNET_VENV") or "~/.cache/gradwire/mxnet").expanduser().absolute()
    python = venv / "bin/python"
    if passes(python, HAS_PINS):
        return
    print(f"Installing MXNet into {venv}", flush=True)
    pins = [f"{name}=={version}" for name, version in PINS.items()]
    try:
        if not passes(python, "import pip"):
            subprocess.run([find_python(), "-m", "venv", venv], check=True)
        subprocess.run([python, "-I", "-m", "pip", "install", "--disable-pip-version-check", "-q", *pins], check=True)
    except subprocess.CalledProcessError:
        sys.exit(f"Could not set up {venv}: see the error above.")


if __name__ == "__main__":
    main()
