"""What the first release's optimizers stored still resumes, to the weights of an unbroken run."""

import shutil
from pathlib import Path

import pytest
import torch
from stored_optimizers import MAKERS, SAVED_AT, TOTAL, new_model, train, train_job
from torch.testing import assert_close

FIXTURES = Path(__file__).parents[1] / "fixtures" / "optimizers-v1"


def unbroken(name):
    model = new_model()
    optimizer = MAKERS[name](model.parameters())
    train(model, optimizer, range(TOTAL))
    optimizer.close()
    return model


@pytest.mark.parametrize("name", MAKERS)
def test_a_checkpoint_resumes(name):
    model = new_model(start=5)
    optimizer = MAKERS[name](model.parameters())
    model[0].running_mean.fill_(9)
    optimizer.load(FIXTURES / name)
    # It has no buffers, so the model keeps its own.
    assert model[0].running_mean.tolist() == [9, 9]
    train(model, optimizer, range(SAVED_AT, TOTAL))
    optimizer.close()
    assert_close(list(model.parameters()), list(unbroken(name).parameters()))


# Elastic averaging's state_dict lacked its centre, which differs from the weights.
@pytest.mark.parametrize("name", ["server", "downpour", "diloco"])
def test_a_state_dict_resumes(name):
    saved, model = torch.load(FIXTURES / f"{name}.pt"), new_model(start=5)
    optimizer = MAKERS[name](model.parameters())
    optimizer.load_state_dict(saved["optimizer"])
    model.load_state_dict(saved["model"])
    train(model, optimizer, range(SAVED_AT, TOTAL))
    optimizer.close()
    assert_close(model.state_dict(), unbroken(name).state_dict())


def test_elastic_averaging_takes_the_weights_as_its_centre():
    saved, model = torch.load(FIXTURES / "eamsgd.pt"), new_model(start=5)
    optimizer = MAKERS["eamsgd"](model.parameters())
    model.load_state_dict(saved["model"])
    optimizer.load_state_dict(saved["optimizer"])
    assert_close(optimizer.state_dict()["state"], saved["optimizer"]["state"])
    train(model, optimizer, [SAVED_AT])
    with optimizer.shared_model():
        assert_close(model[1].weight, saved["model"]["1.weight"])
    optimizer.close()


def test_an_elastic_job_resumes(tmp_path):
    model = new_model(start=5)
    train_job(model, shutil.copytree(FIXTURES / "job", tmp_path / "job"), TOTAL)
    assert_close(model.state_dict(), unbroken("server").state_dict())
