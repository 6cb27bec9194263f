"""What the first release saved of a model with embeddings still opens, and training goes on as it did there.

fixtures/embeddings-v1/make.py, run with commit e297c61, trained for two steps and saved the state_dicts of the model
and both optimizers, with the checkpoint of save_embeddings. It then saved the weights after one more step.
"""

import runpy
from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from gradwire.torch import load_embeddings

FOLDER = Path(__file__).parents[1] / "fixtures" / "embeddings-v1"


@pytest.mark.parametrize("tables_first", [False, True])
def test_the_first_releases_files_resume(local, tables_first):
    run = runpy.run_path(str(FOLDER / "make.py"))["Run"](local)
    if tables_first:
        load_embeddings(run.model, FOLDER / "tables")
    run.model.load_state_dict(torch.load(FOLDER / "model.pt"), strict=True)
    run.dense.load_state_dict(torch.load(FOLDER / "dense.pt"))
    run.sparse.load_state_dict(torch.load(FOLDER / "sparse.pt"))
    if not tables_first:
        load_embeddings(run.model, FOLDER / "tables")
    run.step(2)
    assert_close(run.weights(), torch.load(FOLDER / "one-step-later.pt"))
