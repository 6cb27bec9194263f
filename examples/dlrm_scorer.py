"""Scores clicks with the model of dlrm.py, from outside its job. It holds no table, and asks for the rows it needs.

While the model trains, in two terminals:

    gradwire launch -n 2 -s 1 -- python examples/dlrm.py --steps 1000 --checkpoint /tmp/dlrm
    python examples/dlrm_scorer.py

Or afterwards, from the checkpoint:

    gradwire serve /tmp/dlrm/tables-1000
    python examples/dlrm_scorer.py --dense /tmp/dlrm/dense.pt
"""

import argparse
from pathlib import Path

import torch
from dlrm import DLRM, TABLES, Clicks, Features, report
from torch import nn

import gradwire as gw


class ServedTables(nn.Module):
    """It stands in for the EmbeddingBagCollection, whose table T is the key "NAME.T"."""

    def __init__(self, reader: gw.Reader) -> None:
        super().__init__()
        self.reader = reader

    def forward(self, features: Features) -> Features:
        rows = self.reader.row_sparse_pull([f"{TABLES}.{name}" for name in features], list(features.values()))
        return {name: torch.from_numpy(bags).sum(1) for name, bags in zip(features, rows, strict=True)}


def follow(reader: gw.Reader, model: DLRM, data: Clicks, scores: Path | None) -> None:
    """The dense layers are one whole version. The rows are live, and so may be a few steps ahead of it."""
    version, step = 0, torch.tensor(0)
    while True:
        version = reader.fetch({"step": step, **model.dense.state_dict()}, newer_than=version)
        report(model, data, int(step), scores)


def main() -> None:
    parser = argparse.ArgumentParser(description="Scores held-out clicks with the model of dlrm.py, as it trains.")
    parser.add_argument("--rendezvous", help="default: GRADWIRE_RENDEZVOUS, or else your only job on this host")
    parser.add_argument("--dense", type=Path, help="score once, with the dense layers of a checkpoint's dense.pt")
    parser.add_argument("--scores", type=Path, help="a file to keep the latest scores in")
    options = parser.parse_args()

    data = Clicks()
    with gw.connect(options.rendezvous) as reader:
        model = DLRM(ServedTables(reader))
        if options.dense:
            saved = torch.load(options.dense)
            model.dense.load_state_dict(saved["layers"])
            report(model, data, saved["step"], options.scores)
            return
        try:
            follow(reader, model, data, options.scores)
        except gw.PeerLostError as end:
            print(f"stopping: {end}")


if __name__ == "__main__":
    main()
