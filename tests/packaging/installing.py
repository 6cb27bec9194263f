"""Runs pip and make as a user would, away from the checkout."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
LIBRARY = "python/gradwire/lib/libgradwire.so"
EXTENSION = "python/gradwire/lib/extension.abi3.so"
ENVIRONMENT = {
    name: value
    for name, value in os.environ.items()
    if not name.startswith(("GRADWIRE_", "MAKE", "MFLAGS", "PYTHONPATH", "PYTHON_INCLUDE", "SYMBOLIZER"))
}

WORKER = """
import numpy as np, gradwire as gw
with gw.create("dist_sync") as kv:
    kv.init("w", np.zeros(2))
    print(kv.pushpull("w", np.full(2, kv.rank + 1.0)), gw.__file__)
"""
BUILD_INFO = "import json, gradwire; print(json.dumps(gradwire.build_info()))"


def attempt(*command, cwd, **variables):
    environment = ENVIRONMENT | {name: str(value) for name, value in variables.items()}
    return subprocess.run(command, cwd=cwd, env=environment, capture_output=True, text=True)


def run(*command, cwd, **variables):
    result = attempt(*command, cwd=cwd, **variables)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


class Home:
    """An empty virtual environment, in a folder whose name is hard on compilers' flags."""

    def __init__(self, parent, python=sys.executable):
        self.parent = parent
        self.folder = parent / "a venv, new"
        self.python = self.folder / "bin/python"
        run(python, "-m", "venv", "--without-pip", self.folder, cwd=parent)
        [self.packages] = self.folder.glob("lib/python3.??/site-packages")

    def attempt_install(self, *arguments, **variables):
        pip = [sys.executable, "-m", "pip", "--disable-pip-version-check", "--python", self.python]
        return attempt(*pip, "install", "--no-compile", *arguments, cwd=self.parent, **variables)

    def install(self, *arguments, **variables):
        result = self.attempt_install(*arguments, **variables)
        output = result.stdout + result.stderr
        assert result.returncode == 0, output
        return output

    def run(self, *command, **variables):
        """Nothing but this environment is on PATH: no Go and no compiler."""
        return run(*command, cwd=self.parent, PATH=self.folder / "bin", HOME=self.parent, **variables)

    def build_info(self, **variables):
        return json.loads(self.run("python", "-c", BUILD_INFO, **variables))

    def check_job(self, worker=WORKER, source=None, **variables):
        output = self.run("gradwire", "launch", "-n", "2", "--", "python", "-c", worker, **variables)
        module = (source or self.packages) / "gradwire/__init__.py"
        assert sorted(output.splitlines()) == [f"[worker {rank}] [3. 3.] {module}" for rank in range(2)]
