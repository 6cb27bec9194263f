"""Each trainer, set up as docs/trainers.md says, trains on gradwire to Gloo's weights, and saves and resumes."""

import contextlib
import os
import pickle
import secrets
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from harness import Job

HERE = Path(__file__).parent
ENVIRONMENTS = Path(os.environ.get("TRAINERS") or HERE.parents[1] / "build/trainers").absolute()
# A job sees only a loopback of its own. So its ports are free, and no package can download or report anything.
ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
SETTINGS = {"DS_ACCELERATOR": "cpu", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1", "RAY_USAGE_STATS_ENABLED": "0"}
SETTINGS |= {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}

# Each case, and the job that runs it.
CASES = {
    "torch_cases.zero_redundancy": "forked",
    "torch_cases.pipelining": "forked",
    "torch_cases.dtensor": "forked",
    "transformers_cases.trainer": "forked",
    "lightning_cases.lightning_ddp": "forked",
    "lightning_cases.lightning_fsdp": "forked",
    "lightning_cases.lightning_fsdp2": "forked",
    "deepspeed_cases.deepspeed_zero1": "forked",
    "deepspeed_cases.deepspeed_zero2": "forked",
    "deepspeed_cases.deepspeed_zero3": "forked",
    "accelerate_cases.accelerate_launch": "accelerate",
    "torchrec_cases.distributed_model_parallel": "torchrec",
    "ray_driver.ray_train": "ray",
}
CHECKS = {
    "accelerate_cases.check_accelerate_refuses_an_earlier_gloo_group": "forked",
    "accelerate_cases.check_accelerate_keeps_its_default": "forked",
    "transformers_cases.check_trainer_takes_the_name_on_its_command_line": "forked",
    "transformers_cases.check_trainer_refuses_to_train_each_rank_alone": "forked",
    "transformers_cases.check_trainer_refuses_a_configured_state_on_gloo": "forked",
}
JOBS = CASES | CHECKS
# The least that a case must exchange: a 16 by 64 activation, both ways, in each of six steps.
LEAST_BYTES = 16 * 64 * 4 * 2 * 6


def python_of(kind):
    return ENVIRONMENTS / ("torchrec" if kind == "torchrec" else "trainers") / "bin/python"


def start(job, kind, cases, home):
    command, settings = [HERE / "run_cases.py", *cases], SETTINGS | {"HOME": home}
    if kind == "accelerate":
        (job.folder / "hosts").write_text("localhost slots=2\n")
        launch = ["-m", "accelerate.commands.accelerate_cli", "launch", "--cpu", "--num_processes=2"]
        command = [*launch, "--mpirun_hostfile=hosts", *command]
    elif kind == "ray":
        # Without these two, Ray asks clouds' metadata services where it is, and looks for a route to the internet.
        settings["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        Path(home, "ray_bootstrap_config.yaml").write_text("max_workers: 1\n")
        path = os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")]))
        settings |= {"RAY_TMPDIR": home, "RAY_AUTH_TOKEN": secrets.token_hex(32), "PYTHONPATH": path}
        # Ray's workers would give way to everything else on a loaded machine, and it looks for their end every 2 s.
        settings |= {"RAY_worker_niceness": "0", "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.5"}
        settings["RAY_TRAIN_WORKER_GROUP_START_TIMEOUT_S"] = "300"
        command = [HERE / "ray_driver.py"]
    job.spawn("job", [*ISOLATED, python_of(kind), *command], settings)


@pytest.fixture(scope="module")
def jobs(request, tmp_path_factory):
    """The jobs of the selected cases. They run side by side, since each spends most of its time on one core."""
    selected = {item.callspec.params["case"] for item in request.session.items if item.module is sys.modules[__name__]}
    root, started = tmp_path_factory.mktemp("trainers"), {}
    with contextlib.ExitStack() as cleanup:
        for kind in {JOBS[case] for case in selected if python_of(JOBS[case]).exists()}:
            # Ray's sockets need a short path.
            home = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="gw-", ignore_cleanup_errors=True))
            started[kind] = Job(root / kind)
            cleanup.callback(started[kind].stop)
            start(started[kind], kind, [case for case in JOBS if JOBS[case] == kind and case in selected], home)
        yield started


@pytest.fixture
def results(jobs, case):
    """results(backend, "whole" or "resumed") gives each rank's."""
    if JOBS[case] not in jobs:
        pytest.skip(f"{python_of(JOBS[case])} is missing: run make test-trainers, with OLDER_TORCH for TorchRec")
    job = jobs[JOBS[case]]
    try:
        job.processes["job"].wait()
    finally:
        # If this test timed out, the job's other tests fail at once, with its logs.
        job.stop()

    def of(backend, run="whole"):
        folder = job.folder / f"{case.partition('.')[2]}-{backend}"
        paths = [folder / f"{run}{rank}.pickle" for rank in (0, 1)]
        if not all(path.exists() for path in paths):
            logs = [*sorted(folder.glob(f"{run}*.log")), job.folder / "job.log"]
            pytest.fail("".join(f"\n--- {log}\n{log.read_text()}" for log in logs), pytrace=False)
        return [pickle.loads(path.read_bytes()) for path in paths]

    return of


def assert_same_weights(actual, expected):
    for one, other in zip(actual, expected, strict=True):
        np.testing.assert_allclose(one["after"], other["after"], rtol=1e-5, atol=1e-6, equal_nan=False)


@pytest.mark.parametrize("backend", ["gloo", "gradwire"])
@pytest.mark.parametrize("case", CASES)
class TestOnEachBackend:
    def test_trains_on_it_alone(self, results, backend):
        for result in results(backend):
            assert result["backends"] == {backend}
            assert np.abs(result["after"] - result["before"]).max() > 0.01

    def test_resumes_to_the_same_weights(self, results, backend):
        whole, resumed = results(backend), results(backend, "resumed")
        assert not np.allclose(resumed[0]["before"], whole[0]["before"])
        assert [result["backends"] for result in resumed] == [{backend}] * 2
        assert_same_weights(resumed, whole)


@pytest.mark.parametrize("case", CASES)
def test_gradwire_carries_the_traffic_to_gloos_weights(results):
    assert min(result["bytes"] for result in results("gradwire")) >= LEAST_BYTES
    assert_same_weights(results("gradwire"), results("gloo"))


@pytest.mark.parametrize("case", CHECKS)
def test_the_adapters(results):
    """The ranks make the assertions, and leave a result only if those hold."""
    assert results("gradwire") == [None, None]
