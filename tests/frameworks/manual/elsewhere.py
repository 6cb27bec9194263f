"""The blocks that test_snippets.py does not run. It runs every other."""

from pages import BLOCKS

LAUNCHERS = "tests/hosts/test_outer_launchers.py, on its own hosts and program"
ASYNCSGD = "tests/hosts/test_asyncsgd_example.py, as written"
JOINING = "tests/python/test_launch_replicas.py, which waits for the job between the commands"
FORMULA = "a formula, not code"

# A page, how a block of it starts, and the suite that runs that or the reason why none does.
ELSEWHERE = [
    ("README.md", "make demo", ".ci/run"),
    ("docs/algorithms.md", "d = -lr", FORMULA),
    ("docs/algorithms.md", "e = moving_rate", FORMULA),
    ("docs/algorithms.md", "delta = ", FORMULA),
    ("docs/c.md", "make install", "tests/python/test_c_linking.py, in its own folders"),
    ("docs/checkpoints.md", '{"format"', "a sample of a file"),
    ("docs/compression.md", "m = mu", FORMULA),
    ("docs/cuda.md", "gradient = torch.ones", "needs a GPU"),
    ("docs/elastic.md", "gradwire launch -n 3 -s", "tests/frameworks/test_elastic_example.py, with 2 workers"),
    ("docs/elastic.md", "gradwire launch -n 3 --max-workers", JOINING),
    ("docs/embeddings.md", "gradwire launch", "tests/frameworks/test_torch_collection.py, with fewer steps"),
    ("docs/horovod.md", "gradwire launch -n 2", "tests/frameworks/test_horovod_example.py"),
    ("docs/horovod.md", "gradwire launch -np", "tests/frameworks/test_horovod_api.py, with 2 workers"),
    ("docs/hosts.md", "printf 'node1", "tests/hosts/test_ssh.py and tests/hosts/test_doctor_hosts.py"),
    ("docs/hosts.md", "export DMLC_", "tests/python/test_launch_roles.py, on one host"),
    ("docs/install.md", "pip install", "tests/packaging/test_sources.py, with no extra"),
    ("docs/launch.md", "gradwire: worker 0", "a sample of output"),
    ("docs/launchers.md", "torchrun", LAUNCHERS),
    ("docs/launchers.md", "mpirun --hostfile hosts -n 8 python", LAUNCHERS),
    ("docs/launchers.md", "srun", LAUNCHERS),
    ("docs/launchers.md", "GRADWIRE_SERVER_RANKS", LAUNCHERS),
    ("docs/launchers.md", "import gradwire as gw", "needs GPUs; tests/hosts/test_outer_ray.py makes the call without"),
    ("docs/monitoring.md", "$ gradwire top", "a sample of output; tests/cluster/test_top.py runs the command"),
    ("docs/mxnet.md", "pip install", ".ci/prepare_mxnet.py and tests/frameworks/test_mxnet.py"),
    ("docs/replication.md", "gradwire server --join", JOINING),
    ("docs/servers.md", "import numpy", "it is the script.py of the command below it, which is run"),
    ("docs/slow-links.md", "make bench", "a benchmark, which needs root and takes minutes"),
    ("docs/testing.md", "python .ci/prepare_mxnet.py", ".ci/run"),
    ("docs/testing.md", "go test", "make test-sim, in .ci/run, with the default seeds"),
    ("docs/trace.md", "grep -h", "tests/python/test_trace.py, as written"),
    ("examples/asyncsgd/README.md", "gradwire launch -n", ASYNCSGD),
    ("examples/asyncsgd/README.md", "export GRADWIRE_TOKEN", ASYNCSGD),
    ("examples/asyncsgd/README.md", "gradwire launch -H", ASYNCSGD),
    ("examples/asyncsgd/README.md", "node0 slots=2", ASYNCSGD),
    ("examples/asyncsgd/README.md", "node0 slots=1", ASYNCSGD),
    ("examples/asyncsgd/README.md", "node2 slots=1", ASYNCSGD),
]


def find(page, start):
    return [block for block in BLOCKS if block.page == page and block.text.startswith(start)]


LISTED = [block for page, start, _ in ELSEWHERE for block in find(page, start)]


def to_run(*languages):
    return [block for block in BLOCKS if block.language in languages and block not in LISTED]
