"""load_embeddings reads a checkpoint's list of keys with no lock, so a save may replace it meanwhile."""

from pathlib import Path

import pytest

from gradwire import ArgumentError
from gradwire.torch import Embedding, load_embeddings, save_embeddings


def test_a_table_that_a_checkpoint_lacks_is_found_during_a_save(local, tmp_path, monkeypatch):
    save_embeddings(Embedding(4, 2, name="saved", store=local), tmp_path)
    manifest, read = tmp_path / "gradwire-checkpoint.json", Path.read_bytes
    stale = [read(manifest)]
    local.save(tmp_path)
    monkeypatch.setattr(Path, "read_bytes", lambda path: stale.pop() if stale and path == manifest else read(path))
    with pytest.raises(ArgumentError, match=r"lacks the tables \['new'\]"):
        load_embeddings(Embedding(4, 3, name="new", store=local), tmp_path)
