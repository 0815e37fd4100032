"""The models in PyTorch: eager with fused Adam, and as one `torch.compile` graph over `torch.func.grad`."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from benchmarks import problems
from benchmarks.adapter import Named
from benchmarks.models.model import Minimized, OwnGradients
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
    def __init__(self, problem: Problem, adapter: type[TorchAdapter] = TorchAdapter, form: str = "") -> None:
        super().__init__(problem)
        self._net = adapter(self._weights, self._moments, form)
        parameters = [weight.requires_grad_() for weight in self._weights.values()]
        self._adam = torch.optim.Adam(parameters, problems.LEARNING_RATE, fused=True)

    def step(self) -> float:
        self._adam.zero_grad()
        if isinstance(self._model, OwnGradients):
            with torch.no_grad():  # which does not reach inside `torch.func`
                loss, gradients = self._model.loss_and_gradients(self._net, **self._data)
            for name, weight in self._weights.items():
                weight.grad = gradients[name].contiguous()
        else:
            loss = self._model.loss(self._net, **self._data)
            loss.backward(inputs=list(self._weights.values()))
        self._adam.step()
        return float(loss.item())

    def gradient_averages(self) -> Arrays:
        return _arrays({name: self._adam.state[weight]["exp_avg"] for name, weight in self._weights.items()})


class CompiledTrainer(_TorchTrainer):
    def __init__(self, problem: Problem, form: str = "") -> None:
        super().__init__(problem)
        self._form = form
        self._means, self._squares = ({n: torch.zeros_like(w) for n, w in self._weights.items()} for _ in range(2))
        self._count = next(iter(self._weights.values())).new_zeros((), dtype=torch.float64)
        self._compiled = torch.compile(self.whole_step, fullgraph=True, dynamic=False)
        self._is_warm = False
        self._captured: tuple[torch.cuda.CUDAGraph, Tensor] | None = None

    def _loss(self, weights: Named) -> tuple[Tensor, Named]:
        net = TraceableAdapter(weights, self._moments, self._form)
        return self._model.loss(net, **self._data), net.moments

    def whole_step(self) -> Any:
        if isinstance(self._model, OwnGradients):
            net = TraceableAdapter(self._weights, self._moments, self._form)
            (loss, gradients), moments = self._model.loss_and_gradients(net, **self._data), net.moments
        else:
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


class Minimizer(Job):
    """All of a step's iterations are one call, since each call begins with an evaluation of its own."""

    def __init__(self, problem: Problem, is_compiled: bool) -> None:
        self._problem, model = problem, problem.model
        self._weights, self._data = _tensors(problem.weights, problem), _tensors(problem.data, problem)
        self._lbfgs = torch.optim.LBFGS(
            [weight.requires_grad_(not is_compiled) for weight in self._weights.values()],
            max_iter=model.iterations,
            max_eval=25 * model.iterations,
            tolerance_grad=0,
            tolerance_change=0,
            history_size=model.history,
            line_search_fn="strong_wolfe",
        )
        self._gradients = torch.compile(self._traced, fullgraph=True, dynamic=False) if is_compiled else self._eager

    def _eager(self) -> tuple[Tensor, Named]:
        loss = self._problem.model.loss(TorchAdapter(self._weights, {}), **self._data)
        return loss.detach(), torch.autograd.grad(loss, self._weights)

    def _traced(self) -> tuple[Tensor, Named]:
        net = TraceableAdapter(self._weights, {})
        return net.weight_gradients(lambda net: self._problem.model.loss(net, **self._data))

    def _evaluate(self) -> Tensor:
        loss, gradients = self._gradients()
        for name, weight in self._weights.items():
            weight.grad = gradients[name].contiguous()
        return loss

    def step(self) -> float:
        return float(self._lbfgs.step(self._evaluate))

    def first_results(self) -> Arrays:
        return {name: weight - self._problem.weights[name] for name, weight in _arrays(self._weights).items()}


def job(problem: Problem, framework: str, form: str) -> Job:
    if isinstance(problem.model, Minimized):
        return Minimizer(problem, is_compiled=framework == "compile")
    if framework == "torch":
        return EagerTrainer(problem, TorchAdapter, form)
    return EagerTrainer(problem, CompiledScanAdapter) if problem.model.has_long_scan else CompiledTrainer(problem, form)
