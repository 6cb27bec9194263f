"""The real MXNet, in the environment that .ci/prepare_mxnet.py makes."""

import os
import re
import secrets
import signal
import socket
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from harness import job_settings

HERE = Path(__file__).parent
ROOT = HERE.parent.parent
VENV = Path(os.environ.get("MXNET_VENV") or "~/.cache/gradwire/mxnet").expanduser()
PYTHON = VENV / "bin/python"
CHECKOUT = {"PYTHONPATH": str(ROOT / "python")}

pytestmark = pytest.mark.skipif(not PYTHON.exists(), reason="MXNet has no environment: run .ci/prepare_mxnet.py")


def run_checks(job, checks, env=None, expect=None, script="mxnet_checks.py"):
    settings = {f"GRADWIRE_{name.upper()}": str(value) for name, value in job_settings(job.folder, 2).items()}
    for rank in range(2):
        variables = CHECKOUT | settings | {"GRADWIRE_RANK": str(rank)} | (env or {})
        job.spawn(f"worker{rank}", [PYTHON, HERE / script, *checks], variables)
    assert re.findall(r"^passed (\w+)", job.wait(expect).log("worker0"), re.MULTILINE) == checks


@pytest.mark.parametrize(
    "checks",
    [
        [
            "direct_calls",
            "engine_order",
            "without_python",
            "blocked_layouts",
            "plain_store",
            "asynchronous",
            "refusals",
            "versions",
        ],
        ["optimizers_match_mxnet", "changing_optimizers", "random_optimizers"],
        ["trainers_resume", "byteps_api"],
    ],
    ids=["calls", "optimizers", "trainers"],
)
def test_two_workers(new_job, checks):
    run_checks(new_job(), checks)


def test_row_sparse_arrays_match_the_local_store(new_job):
    calls = ["row_pulls", "sums_replace_or_add", "only_rows_travel", "rows_without_python", "sparse_refusals"]
    training = ["sparse_optimizers", "master_weights", "gluon_embeddings", "asynchronous_embeddings"]
    run_checks(new_job(), calls + training, script="mxnet_sparse_checks.py")


def test_compression(new_job):
    stores = ["mxnet_codecs", "settings_follow_call_order", "weights_stay_exact", "compressed_trainers"]
    byteps = ["byteps_trainers", "byteps_declarations"]
    run_checks(new_job(), stores + byteps, script="mxnet_compression_checks.py")


def test_the_naive_engine_over_tcp(new_job):
    run_checks(new_job(), ["direct_calls"], {"MXNET_ENGINE_TYPE": "NaiveEngine", "GRADWIRE_TRANSPORT": "tcp"})


def test_ctrl_c_and_a_lost_peer_end_a_wait_inside_mxnet(new_job):
    run_checks(new_job(), ["interrupt_then_lost_peer"], expect={"worker1": -signal.SIGKILL})


def run_dmlc_job(job, *arguments, script="mxnet_training.py"):
    """Starts one script in every role, as MXNet's launch.py does."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = CHECKOUT | {
        "DMLC_NUM_WORKER": "2",
        "DMLC_NUM_SERVER": "1",
        "DMLC_PS_ROOT_URI": "127.0.0.1",
        "DMLC_PS_ROOT_PORT": str(port),
        "DMLC_NODE_HOST": "127.0.0.1",
        "GRADWIRE_TOKEN": secrets.token_hex(16),
    }
    for index, role in enumerate(["scheduler", "server", "worker", "worker"]):
        job.spawn(f"{role}{index}", [PYTHON, HERE / script, *arguments], shared | {"DMLC_ROLE": role})
    job.wait()
    return job.result(0), job.result(1)


@pytest.mark.parametrize("api", ["gluon", "module", "sparse"])
def test_an_unchanged_script_trains_as_on_native_dist_sync(new_job, api):
    (native_module, native), _ = run_dmlc_job(new_job(), "native", api)
    (our_module, ours), (_, replica) = run_dmlc_job(new_job(), "gradwire", api)
    assert native_module.startswith("mxnet.") and our_module.startswith("gradwire.")
    assert native and ours.keys() == native.keys()
    for name in native:
        for weights, other, expected in zip(ours[name], replica[name], native[name], strict=True):
            np.testing.assert_array_equal(weights, other, err_msg=name)
            np.testing.assert_allclose(weights, expected, atol=1e-5, err_msg=name)


def test_2bit_equals_native_dist_sync_bit_for_bit(new_job):
    (native_module, native), _ = run_dmlc_job(new_job(), "native", script="mxnet_2bit.py")
    ours = run_dmlc_job(new_job(), "gradwire", script="mxnet_2bit.py")
    assert native_module.startswith("mxnet.") and native.keys() == {"sums", "sgd", "module"}
    for module, results in ours:
        assert module.startswith("gradwire.")
        for name in native:
            for value, expected in zip(results[name], native[name], strict=True):
                assert expected.any()
                np.testing.assert_array_equal(value.view(np.uint32), expected.view(np.uint32), err_msg=name)


@pytest.mark.parametrize("store", ["dist_sync", "dist_async"])
def test_the_example_learns(new_job, store):
    job, example = new_job(), [PYTHON, ROOT / "examples/mxnet_gluon.py", "--kvstore", store]
    job.spawn("launcher", [PYTHON, "-m", "gradwire", "launch", "-n", "2", "--", *example], CHECKOUT)
    accuracies = re.findall(r"accuracy (\S+)", job.wait().log("launcher"))
    assert len(accuracies) == 2 and min(map(float, accuracies)) > 0.9


def test_a_numpy_that_breaks_mxnet_is_named_and_breaks_nothing_else():
    program = """
import sys, numpy, gradwire
sys.path.append(sys.argv[1])
store = gradwire.create("local")
store.init(0, numpy.ones(2))
print(store.pull(0), flush=True)
import gradwire.mxnet
"""
    packages = next(VENV.glob("lib/*/site-packages"))
    done = subprocess.run([sys.executable, "-c", program, packages], capture_output=True, text=True, timeout=120)
    assert done.stdout == "[1. 1.]\n"
    assert re.match(r"ImportError: MXNet is installed but .* NumPy older than 1\.24", done.stderr.splitlines()[-1])
