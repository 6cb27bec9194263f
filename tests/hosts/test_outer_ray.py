"""gradwire.ray on a real Ray cluster of two hosts."""

import importlib.util
import secrets
import sys
import tempfile
from pathlib import Path

from outer import require

HERE = Path(__file__).parent


def test_ray_runs_jobs_reports_failures_and_leaves_no_actor(cluster):
    require(importlib.util.find_spec("ray"), "Ray")
    head = f"{cluster.addresses[0]}:6379"
    # pytest's own folders are too long for Ray's socket names.
    with tempfile.TemporaryDirectory(prefix="ray-") as folder:
        variables = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_TMPDIR": folder, "GRADWIRE_TIMEOUT": "90"}
        variables["RAY_AUTH_TOKEN"] = secrets.token_hex(32)
        # Without these two, Ray asks clouds' metadata services where it is, and looks for a route to the internet.
        (cluster.home / "ray_bootstrap_config.yaml").write_text("max_workers: 1\n")
        settings = [variables | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": str(host)} for host in (0, 1)]
        roles = [["--head", "--port=6379", "--include-dashboard=false"], [f"--address={head}"]]
        try:
            for host, role in enumerate(roles):
                start = [sys.executable, "-m", "ray.scripts.scripts", "start", *role, "--disable-usage-stats"]
                sizes = ["--num-cpus=1", "--num-gpus=0", "--object-store-memory=80000000"]
                # The daemons keep their output open, so it cannot be a pipe.
                with open(Path(folder, "start.log"), "w+") as log:
                    address = f"--node-ip-address={cluster.addresses[host]}"
                    started = cluster.run(host, *start, *sizes, address, env=settings[host], stdout=log, stderr=log)
                assert started.returncode == 0, Path(log.name).read_text()
            driver = [sys.executable, HERE / "outer_ray_driver.py", head]
            done = cluster.run(0, *driver, env=settings[0] | {"PYTHONPATH": str(HERE.parent)}, timeout=200)
            assert done.returncode == 0, done.stdout + done.stderr
        finally:
            cluster.end_processes()
            cluster.is_idle_within(10)
