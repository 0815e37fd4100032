"""The workloads in anydiff. Generation runs the ONNX file that PyTorch exports."""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import anydiff as ad
from anydiff import Variable
from benchmarks.problems import LEARNING_RATE, Arrays
from benchmarks.ragged.workloads import BLOCKS, CENTRES, CUTOFF, HEADS, INTERACTIONS, Workload


class Network:
    def __init__(self, weights: Arrays) -> None:
        self.sd = ad.Graph(seed=0)
        for name, value in weights.items():
            self.sd.var(name, value)

    def linear(self, layer: str, x: Variable) -> Variable:
        return self.sd.nn.linear(x, self.sd[f"{layer}.weight"], self.sd[f"{layer}.bias"])

    def norm(self, layer: str, x: Variable) -> Variable:
        return self.sd.nn.layer_norm(x, self.sd[f"{layer}.weight"], self.sd[f"{layer}.bias"])

    def force_field(self, positions: Variable, source: Variable, target: Variable, **fed: Variable) -> Variable:
        sd = self.sd

        def two_layers(first: str, second: str, x: Variable) -> Variable:
            return self.linear(second, sd.nn.softplus(self.linear(first, x)) - math.log(2))

        distance = sd.math.sqrt(((positions[source] - positions[target]) ** 2).sum(1, keepdims=True))
        basis, envelope = sd.math.exp(-10 * (distance - CENTRES) ** 2), sd.math.cos(distance * (math.pi / CUTOFF)) + 1
        x = sd.nn.embedding(fed["kinds"], sd["species"])
        for n in range(INTERACTIONS):
            filters = two_layers(f"block{n}_filter", f"block{n}_filter_out", basis) * envelope
            received = sd.segment_sum(self.linear(f"block{n}_source", x)[source] * filters, target, x.shape[0])
            x = x + two_layers(f"block{n}_update", f"block{n}_update_out", received)
        energies = sd.segment_sum(two_layers("head", "energy", x)[:, 0], fed["molecule"], fed["energies"].shape[0])
        forces = -sd.grad(energies.sum(), positions)
        return ((energies - fed["energies"]) ** 2).mean() + 10 * ((forces - fed["forces"]) ** 2).mean()  # type: ignore[no-any-return]

    def text_classifier(self, words: Variable, labels: Variable) -> Variable:
        sd, is_word = self.sd, words > 0
        x = sd.nn.embedding(words, sd["tokens"]) + sd["positions"][: words.shape[1]]
        for n in range(BLOCKS):
            qkv = self.linear(f"block{n}_qkv", self.norm(f"block{n}_attention_norm", x))
            q, k, v = sd.unstack(qkv.reshape((*words.shape, 3, HEADS, -1)).transpose((2, 0, 3, 1, 4)))
            attended = sd.nn.dot_product_attention(q, k, v, is_word[:, None, None])
            x = x + self.linear(f"block{n}_merge", attended.transpose((0, 2, 1, 3)).reshape(x.shape))
            wide = self.linear(f"block{n}_expand", self.norm(f"block{n}_forward_norm", x))
            x = x + self.linear(f"block{n}_contract", sd.nn.gelu(wide))
        share = sd.cast(is_word, x.dtype)[..., None]
        return sd.loss.sparse_softmax_cross_entropy(self.linear("output", (x * share).sum(1) / share.sum(1)), labels)


def step_of(name: str, workload: Workload, onnx_file: Path) -> Callable[[Arrays], Any]:
    if name == "generation":
        imported = ad.from_onnx(onnx_file)
        compiled = imported.compile(imported.outputs)
        return lambda batch: compiled(batch)["logits"]
    network, first = Network(workload.weights), workload.batches[0]
    fed = {key: network.sd.placeholder(key, shape, first[key].dtype) for key, shape in workload.shapes.items()}
    step = network.sd.train_step(getattr(network, name)(**fed), ad.Adam(LEARNING_RATE))
    return lambda batch: step(batch).loss
