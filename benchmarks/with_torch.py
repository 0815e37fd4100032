"""The models in PyTorch: eager with fused Adam, and as one `torch.compile` graph over `torch.func.grad`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from benchmarks import problems
from benchmarks.adapter import Named
from benchmarks.problems import Arrays, Job, Problem, Trainer
from benchmarks.torch_adapters import CompiledScanAdapter, TorchAdapter, TraceableAdapter


def _tensors(arrays: Arrays, problem: Problem) -> Named:
    layout = torch.channels_last if problem.model.channels_last else torch.contiguous_format
    tensors = {
        name: torch.tensor(array, device="cuda" if problem.device == "gpu" else "cpu") for name, array in arrays.items()
    }
    return {name: t.contiguous(memory_format=layout) if t.ndim == 4 else t for name, t in tensors.items()}


def _arrays(tensors: Named) -> Arrays:
    return {name: tensor.detach().cpu().numpy().copy() for name, tensor in tensors.items()}


class _TorchTrainer(Trainer):
    def __init__(self, problem: Problem) -> None:
        torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
        self._model = problem.model
        self._weights, self._moments, self._data = (
            _tensors(arrays, problem) for arrays in (problem.weights, problem.moments, problem.data)
        )

    def running_moments(self) -> Arrays:
        return _arrays(self._moments)


class EagerTrainer(_TorchTrainer):
    def __init__(self, problem: Problem, adapter: type[TorchAdapter] = TorchAdapter) -> None:
        super().__init__(problem)
        self._net = adapter(self._weights, self._moments)
        parameters = [weight.requires_grad_() for weight in self._weights.values()]
        self._adam = torch.optim.Adam(parameters, problems.LEARNING_RATE, fused=True)

    def step(self) -> float:
        self._adam.zero_grad()
        loss = self._model.loss(self._net, **self._data)
        loss.backward(inputs=list(self._weights.values()))
        self._adam.step()
        return float(loss.item())

    def gradient_averages(self) -> Arrays:
        return _arrays({name: self._adam.state[weight]["exp_avg"] for name, weight in self._weights.items()})


class CompiledTrainer(_TorchTrainer):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._means, self._squares = ({n: torch.zeros_like(w) for n, w in self._weights.items()} for _ in range(2))
        self._count = next(iter(self._weights.values())).new_zeros((), dtype=torch.float64)
        self._compiled = torch.compile(self.whole_step, fullgraph=True, dynamic=False)
        self._is_warm = False
        self._captured: tuple[torch.cuda.CUDAGraph, Tensor] | None = None

    def _loss(self, weights: Named) -> tuple[Tensor, Named]:
        net = TraceableAdapter(weights, self._moments)
        return self._model.loss(net, **self._data), net.moments

    def whole_step(self) -> Any:
        gradients, (loss, moments) = torch.func.grad_and_value(self._loss, has_aux=True)(self._weights)
        for name, moment in moments.items():
            self._moments[name].copy_(moment)
        first, second = problems.BETAS
        count = self._count.add_(1)
        rate = (problems.LEARNING_RATE / (1 - first**count)).to(loss.dtype)
        unbias = (1 - second**count).rsqrt().to(loss.dtype)
        for name, gradient in gradients.items():
            mean = self._means[name].lerp_(gradient, 1 - first)
            square = self._squares[name].lerp_(gradient.square(), 1 - second)
            self._weights[name].sub_(rate * mean / (square.sqrt() * unbias + problems.ADAM_EPSILON))
        return loss

    def step(self) -> float:
        """On a GPU it replays a CUDA graph, as `mode="reduce-overhead"` would but without checking any guard."""
        if not (self._count.is_cuda and self._is_warm):
            self._is_warm = True
            return float(self._compiled().item())
        if self._captured is None:
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph):
                self._captured = graph, self._compiled()
        self._captured[0].replay()
        return float(self._captured[1].item())

    def gradient_averages(self) -> Arrays:
        return _arrays(self._means)


def job(problem: Problem, framework: str) -> Job:
    if framework == "torch":
        return EagerTrainer(problem)
    return EagerTrainer(problem, CompiledScanAdapter) if problem.model.has_long_scan else CompiledTrainer(problem)
