"""What users built and stored with commit e297c61 goes on working.

tests/fixtures/released has that commit's header, the checkpoint that `train(kv, range(2))` and `save` wrote there, and
a pickle of its objects. None is ever regenerated.
"""

import pickle
import subprocess
from pathlib import Path

import numpy as np

import gradwire as gw
from gradwire._binding import abi

TESTS = Path(__file__).parents[1]
RELEASED = TESTS / "fixtures/released"
IDS = [3, -1, 2**40]


def set_up(kv, **seed):
    kv.init(["weight", 7, "half"], [np.ones((2, 3), np.float32), np.zeros(8, np.float32), np.ones(4, np.float16)])
    kv.init_table("table", 2, "normal", max_age=5, **seed)
    kv.set_optimizer(gw.optim.AdamW(lr=0.1, average=True))
    kv.set_optimizer(gw.optim.RowWiseAdagrad(lr=0.5), "table")
    kv.set_optimizer(None, 7)
    kv.set_gradient_compression({"type": "topk", "k": 2}, 7)


def train(kv, steps):
    """Returns every value after the last step, and a row that was never pushed."""
    for step in steps:
        random = np.random.default_rng([step, kv.rank])
        gradients = [
            random.standard_normal(shape).astype(dtype) for shape, dtype in [((2, 3), "f"), (8, "f"), (4, "e")]
        ]
        values = kv.pushpull(["weight", 7, "half"], gradients)
        kv.row_sparse_push("table", IDS[: step + 1], random.standard_normal((len(IDS[: step + 1]), 2), np.float32))
    return [*values, kv.row_sparse_pull("table", [*IDS, 99])]


def test_training_resumes_from_the_released_checkpoint_as_if_unbroken(run_threads):
    def work(create):
        unbroken, resumed = create(), create()
        set_up(unbroken, seed=0)  # which was that commit's default
        set_up(resumed)
        resumed.load(RELEASED / "checkpoint")
        for got, expected in zip(train(resumed, range(2, 4)), train(unbroken, range(4)), strict=True):
            np.testing.assert_allclose(got, expected, rtol=1e-6)

    run_threads(work)


def test_released_pickles_open():
    import gradwire.torch as gwt

    op, compressor, measurement, adam, error, ranks, *classes = pickle.loads((RELEASED / "objects.pickle").read_bytes())
    assert op is gwt.Average
    assert vars(compressor) == vars(gwt.Compression.fp16)
    assert isinstance(measurement, gwt.Measurement) and measurement.gloo.median == 2
    assert repr(adam) == repr(gw.optim.Adam(lr=0.5))
    assert repr(error) == repr(gw.PeerLostError("lost"))
    assert type(ranks) is type(gwt.global_process_set)
    assert classes == [gwt.ServerOptimizer, gwt.EmbeddingOptimizer, gwt.Embedding]


def test_programs_built_against_the_released_header_run(tmp_path):
    folder = abi.LIBRARY_PATH.parent
    # The pattern fills the padding at the end of gw_options, as whatever was on the stack may.
    flags = ["-ftrivial-auto-var-init=pattern", f"-I{RELEASED}", f"-L{folder}", f"-Wl,-rpath,{folder}"]
    for name in ("job", "training"):
        program = tmp_path / name
        subprocess.run(
            ["cc", TESTS / f"c/{name}.c", "-o", program, *flags, "-lgradwire", "-lm", "-pthread"], check=True
        )
        subprocess.run([program], check=True, timeout=120)
