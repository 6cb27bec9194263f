import re
import sys
from pathlib import Path

EXAMPLE = Path(__file__).parents[2] / "examples" / "horovod_digits.py"


def test_the_example_learns(new_job):
    job = new_job()
    job.spawn("launcher", [sys.executable, "-m", "gradwire", "launch", "-n", "2", "--", sys.executable, str(EXAMPLE)])
    assert float(re.search(r"test accuracy: ([\d.]+)", job.wait().log("launcher"))[1]) > 0.9
