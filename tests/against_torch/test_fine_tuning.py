"""Checkpoints to and from PyTorch, and the manual's way from a published model to a fine-tuned file."""

import re
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_model, save_model
from torch import nn

import anydiff as ad
from anydiff import layers

TOKENS = np.random.default_rng(0).integers(11, size=(3, 5))


class Theirs(nn.Module):
    def __init__(self):
        super().__init__()
        self.tokens, self.head = nn.Embedding(11, 4), nn.Linear(4, 11, bias=False)
        self.head.weight = self.tokens.weight
        self.local = nn.Sequential(nn.Conv1d(4, 4, 3, padding=1), nn.BatchNorm1d(4))
        self.block = nn.TransformerEncoderLayer(4, 2, 6, 0.0, batch_first=True)

    def forward(self, tokens):
        return self.head(self.block(self.local(self.tokens(tokens).mT).mT))


class Ours(layers.Layer):
    def __init__(self):
        self.tokens = layers.Embedding(11, 4)
        self.local = layers.Sequential(layers.Conv1d(4, 3, padding=1), layers.BatchNorm())
        self.block = layers.TransformerBlock(2, dim_feedforward=6, dropout=0.0)

    def __call__(self, tokens):
        return self.block(self.local(self.tokens(tokens).mT).mT) @ self.tokens.weight.T


def from_layers():
    sd = ad.Graph(0, "numpy")
    sd.outputs = [Ours()(sd.placeholder("ids", TOKENS.shape, "int64"))]
    return sd


def imported():
    return ad.from_torch(Theirs(), torch.tensor(TOKENS), executor="numpy")


@pytest.mark.parametrize("build", [from_layers, imported])
def test_a_checkpoint_goes_from_pytorch_through_lora_and_back(build, tmp_path):
    torch.manual_seed(0)
    module, sd, path = Theirs(), build(), str(tmp_path / "model.safetensors")
    (y,), feeds = sd.outputs, {sd.inputs[0]: TOKENS}

    def agreed():
        expected = module.eval()(torch.tensor(TOKENS)).detach().numpy()
        np.testing.assert_allclose(y.eval(feeds), expected, atol=1e-5)
        return expected

    module(torch.tensor(TOKENS))  # which moves the running statistics
    save_model(module, path)
    assert sd.load_weights(path) == ([], [])
    before, adapters = agreed(), ad.lora(sd, "*weight", rank=2)
    sd.train_step((y**2).mean(), ad.Adam(0.1))(feeds)
    adapters.merge()
    sd.save_weights(path)
    load_model(module, path)
    assert abs(agreed() - before).max() > 0.1


@pytest.mark.long
def test_the_manual_fine_tunes_a_published_model(tmp_path, monkeypatch):
    """Its blocks are fenced as `py`, so that the test of the whole manual, which has no PyTorch, leaves them out."""
    page = (Path(__file__).parents[2] / "docs/fine-tuning.md").read_text("utf-8")
    monkeypatch.chdir(tmp_path)
    with warnings.catch_warnings(action="ignore"):
        exec("".join(re.findall(r"```py\n(.*?)```", page, re.DOTALL)), {})
    assert (tmp_path / "adapters.safetensors").stat().st_size < 1e6 < (tmp_path / "tuned.onnx").stat().st_size
