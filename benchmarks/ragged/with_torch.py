"""The workloads in PyTorch, eager and compiled, and generation on onnxruntime."""

from __future__ import annotations

import math
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from benchmarks.problems import LEARNING_RATE, Arrays
from benchmarks.ragged.workloads import BLOCKS, CENTRES, CUTOFF, GPT_BLOCKS, GPT_HEADS, HEADS, INTERACTIONS, Workload

Tensors = dict[str, Tensor]


def _tensors(arrays: Arrays) -> Tensors:
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def _linear(w: Tensors, layer: str, x: Tensor) -> Tensor:
    return functional.linear(x, w[f"{layer}.weight"], w[f"{layer}.bias"])


def _norm(w: Tensors, layer: str, x: Tensor) -> Tensor:
    return functional.layer_norm(x, x.shape[-1:], w[f"{layer}.weight"], w[f"{layer}.bias"])


def _block(w: Tensors, block: str, x: Tensor, heads: int, attend: Callable[..., Tensor]) -> Tensor:
    qkv = _linear(w, f"{block}_qkv", _norm(w, f"{block}_attention_norm", x))
    attended = attend(*qkv.reshape(*x.shape[:2], 3, heads, -1).permute(2, 0, 3, 1, 4))
    x = x + _linear(w, f"{block}_merge", attended.transpose(1, 2).reshape(x.shape))
    wide = _linear(w, f"{block}_expand", _norm(w, f"{block}_forward_norm", x))
    return x + _linear(w, f"{block}_contract", functional.gelu(wide))


def force_field(w: Tensors, fed: Tensors, centres: Tensor = torch.from_numpy(CENTRES)) -> Tensor:  # noqa: B008
    source, target = fed["source"], fed["target"]

    def two_layers(first: str, second: str, x: Tensor) -> Tensor:
        return _linear(w, second, functional.softplus(_linear(w, first, x)) - math.log(2))

    def energy(positions: Tensor) -> tuple[Tensor, Tensor]:
        offsets = positions.index_select(0, source) - positions.index_select(0, target)
        distance = offsets.square().sum(1, keepdim=True).sqrt()
        basis, envelope = torch.exp(-10 * (distance - centres) ** 2), torch.cos(distance * (math.pi / CUTOFF)) + 1
        x = functional.embedding(fed["kinds"], w["species"])
        for n in range(INTERACTIONS):
            filters = two_layers(f"block{n}_filter", f"block{n}_filter_out", basis) * envelope
            messages = _linear(w, f"block{n}_source", x).index_select(0, source) * filters
            received = torch.zeros_like(x).index_add(0, target, messages)
            x = x + two_layers(f"block{n}_update", f"block{n}_update_out", received)
        energies = torch.zeros_like(fed["energies"]).index_add(
            0, fed["molecule"], two_layers("head", "energy", x)[:, 0]
        )
        return energies.sum(), energies

    if torch.compiler.is_compiling():
        slopes, energies = torch.func.grad(energy, has_aux=True)(fed["positions"])
    else:
        total, energies = energy(positions := fed["positions"].requires_grad_())
        (slopes,) = torch.autograd.grad(total, positions, create_graph=True)
    return functional.mse_loss(energies, fed["energies"]) + 10 * functional.mse_loss(-slopes, fed["forces"])


def text_classifier(w: Tensors, fed: Tensors) -> Tensor:
    words, is_word = fed["words"], fed["words"] > 0

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return functional.scaled_dot_product_attention(q, k, v, is_word[:, None, None])

    x = functional.embedding(words, w["tokens"]) + w["positions"][: words.shape[1]]
    for n in range(BLOCKS):
        x = _block(w, f"block{n}", x, HEADS, attend)
    share = is_word.to(x.dtype)[..., None]
    return functional.cross_entropy(_linear(w, "output", (x * share).sum(1) / share.sum(1)), fed["labels"])


class Decoder(torch.nn.Module):
    def __init__(self, weights: Arrays) -> None:
        super().__init__()
        self._names = list(weights)
        self.weights = torch.nn.ParameterList(_tensors(weights).values())

    def forward(self, word: Tensor, *past: Tensor) -> tuple[Tensor, ...]:
        w = dict(zip(self._names, self.weights, strict=True))
        present: list[Tensor] = []

        def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
            for new in (k, v):
                present.append(torch.cat([past[len(present)], new], 2))
            return functional.scaled_dot_product_attention(q, present[-2], present[-1])

        x = functional.embedding(word, w["tokens"]) + w["positions"].narrow(0, past[0].shape[2], 1)
        for n in range(GPT_BLOCKS):
            x = _block(w, f"block{n}", x, GPT_HEADS, attend)
        return functional.linear(_norm(w, "norm", x), w["tokens"]), *present


def export_decoder(workload: Workload, path: Path) -> None:
    names, example = list(workload.shapes), tuple(_tensors(workload.batches[0]).values())
    past = torch.export.Dim("past", max=1000)
    torch.onnx.export(
        Decoder(workload.weights).eval(),
        example,
        path,
        input_names=names,
        output_names=["logits", *(name.replace("past", "present") for name in names[1:])],
        dynamic_shapes=(None, tuple({2: past} for _ in names[1:])),
        verbose=False,
    )


def step_of(name: str, workload: Workload, prepare: Callable[[Any], Any]) -> Callable[[Arrays], Any]:
    if name == "generation":
        decode = torch.no_grad()(prepare(Decoder(workload.weights).eval()))
        return lambda batch: decode(*_tensors(batch).values())[0].numpy()
    weights = {key: weight.requires_grad_() for key, weight in _tensors(workload.weights).items()}
    adam = torch.optim.Adam(weights.values(), LEARNING_RATE, fused=True)
    loss_of = prepare({"force_field": force_field, "text_classifier": text_classifier}[name])

    def step(batch: Arrays) -> float:
        adam.zero_grad()
        loss = loss_of(weights, _tensors(batch))
        loss.backward(inputs=list(weights.values()))
        adam.step()
        return float(loss.item())

    return step


def eager_step(name: str, workload: Workload, onnx_file: Path) -> Callable[[Arrays], Any]:
    return step_of(name, workload, lambda function: function)


def compiled_step(name: str, workload: Workload, onnx_file: Path) -> Callable[[Arrays], Any]:
    return step_of(name, workload, lambda function: torch.compile(function, dynamic=True, fullgraph=True))


def onnxruntime_step(name: str, workload: Workload, onnx_file: Path) -> Callable[[Arrays], Any]:
    import onnxruntime

    session = onnxruntime.InferenceSession(onnx_file)
    return lambda batch: session.run(None, batch)[0]
