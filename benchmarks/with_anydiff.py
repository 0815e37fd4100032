"""The models in anydiff, through its public API alone."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any

import anydiff as ad
from anydiff import Variable
from benchmarks import problems
from benchmarks.adapter import ODE_ATOL, ODE_MAX_STEPS, ODE_RTOL, Adapter, Function, Named
from benchmarks.models.model import Evaluated, Minimized, OwnGradients
from benchmarks.problems import Arrays, Job, Problem, Trainer


class AnydiffAdapter(Adapter):
    def __init__(self, weights: Named, moments: Named, form: str = "") -> None:
        super().__init__(weights, moments, form)
        self.sd = sd = next(iter(weights.values())).graph
        self.exp, self.log, self.sqrt = sd.math.exp, sd.math.log, sd.math.sqrt
        self.sin, self.cos, self.tanh = sd.math.sin, sd.math.cos, sd.math.tanh
        self.sigmoid, self.softplus, self.silu = sd.nn.sigmoid, sd.nn.softplus, sd.nn.silu
        self.relu, self.relu6, self.elu, self.gelu = sd.nn.relu, sd.nn.relu6, sd.nn.elu, sd.nn.gelu
        self.zeros_like, self.unstack, self.transpose, self.concat = sd.zeros_like, sd.unstack, sd.transpose, sd.concat
        self.einsum, self.cholesky, self.vmap = sd.einsum, sd.linalg.cholesky, sd.vmap
        self.complex, self.rfft, self.irfft = ad.Complex, sd.fft.rfft, sd.fft.irfft

    def rows(self, x: Variable) -> Variable:
        return x

    def eye(self, size: int, like: Variable) -> Variable:
        return self.sd.eye(size, dtype=like.dtype)

    def norm(self, x: Variable, axes: tuple[int, ...]) -> Variable:
        return self.sd.linalg.norm(x, axis=axes)

    def take(self, table: Variable, indices: Variable) -> Variable:
        return self.sd.nn.embedding(indices, table)

    def segment_sum(self, x: Variable, segments: Variable, count: int) -> Variable:
        return self.sd.segment_sum(x, segments, count)

    def solve_lower(self, triangle: Variable, b: Variable) -> Variable:
        return self.sd.linalg.triangular_solve(triangle, b, lower=True)

    def scan(self, body: Callable[[Variable], Variable], start: Variable, trips: int) -> Variable:
        return self.sd.scan(lambda y, _: (body(y),) * 2, start, length=trips)[1]

    def linear(self, layer: str, x: Variable) -> Variable:
        return self.sd.nn.linear(x, *self.affine(layer))

    def conv(self, layer: str, x: Variable, stride: int = 1, padding: int = 0, groups: int = 1) -> Variable:
        return self.sd.cnn.conv2d(x, *self.affine(layer), stride, padding, groups=groups)

    def deconv(self, layer: str, x: Variable, stride: int, padding: int) -> Variable:
        return self.sd.cnn.deconv2d(x, *self.affine(layer), stride, padding)

    def max_pool(self, x: Variable) -> Variable:
        return self.sd.cnn.max_pool2d(x, 2)

    def upsample(self, x: Variable) -> Variable:
        return self.sd.cnn.upsample2d(x, scale_factor=2)

    def batch_norm(self, layer: str, x: Variable) -> Variable:
        mean, variance = self.moments[f"{layer}.mean"], self.moments[f"{layer}.variance"]
        return self.sd.nn.batch_norm(x, mean, variance, *self.affine(layer), axis=1 if x.ndim == 4 else -1)

    def layer_norm(self, layer: str, x: Variable) -> Variable:
        return self.sd.nn.layer_norm(x, *self.affine(layer))

    def group_norm(self, layer: str, x: Variable, groups: int) -> Variable:
        return self.sd.nn.group_norm(x, groups, *self.affine(layer))

    def lstm(self, layer: str, x: Variable) -> Variable:
        w_ih, bias = self.affine(f"{layer}_input")
        return self.sd.rnn.lstm(x, w_ih, self.weights[f"{layer}_state.weight"], bias)[0]

    def attention(self, q: Variable, k: Variable, v: Variable, causal: bool) -> Variable:
        return self.sd.nn.dot_product_attention(q, k, v, is_causal=causal)

    def cross_entropy(self, logits: Variable, labels: Variable) -> Variable:
        return self.sd.loss.sparse_softmax_cross_entropy(logits, labels, axis=-1)

    def binary_cross_entropy(self, logits: Variable, target: Variable) -> Variable:
        return self.sd.loss.sigmoid_cross_entropy(logits, target, reduction="sum")

    def odeint(self, velocity: Callable[[Adapter, Variable], Variable], start: Variable, times: Variable) -> Variable:
        limits = {"rtol": ODE_RTOL, "atol": ODE_ATOL, "max_steps": ODE_MAX_STEPS}
        return self.sd.odeint(lambda t, y: velocity(self, y), start, times, **limits)

    def grad_and_aux(self, f: Callable[[Variable], tuple[Variable, Any]], x: Variable) -> tuple[Variable, Any]:
        y, aux = f(x)
        return self.sd.grad(y, x), aux

    def jvp(self, f: Function, x: Variable, dx: Variable) -> tuple[Variable, Variable]:
        y = f(x)
        return y, self.sd.jvp(y, x, dx)

    def plane_laplacian(self, f: Function, points: Variable) -> Variable:
        slope = self.grad(f, points)
        return self.sd.grad(slope[:, 0], points)[:, 0] + self.sd.grad(slope[:, 1], points)[:, 1]

    def laplacian(self, f: Function, points: Variable) -> Variable:
        return self.sd.laplacian(f(points), points, batch_dims=1)

    def jacobian(self, f: Function, x: Variable) -> Variable:
        return self.sd.jacobian(f(x), x, batch_dims=x.ndim - 1)

    def hessian(self, f: Function, x: Variable) -> Variable:
        return self.sd.hessian(f(x), x)

    def weight_gradients(self, f: Callable[..., Variable], *data: Variable) -> tuple[Variable, Named]:
        y = f(self, *data)
        return y, dict(zip(self.weights, self.sd.grad(y, list(self.weights.values())), strict=True))

    def weight_jacobian(self, f: Callable[..., Variable], *data: Variable) -> Named:
        return dict(zip(self.weights, self.sd.jacobian(f(self, *data), list(self.weights.values())), strict=True))


class Network:
    """A problem's weights and data in one graph, with its `loss` or its `results`."""

    def __init__(self, problem: Problem, executor: str, shapes: dict[str, Any] | None = None) -> None:
        self.sd = ad.Graph(seed=0, executor=executor)
        weights = {name: self.sd.var(name, value) for name, value in problem.weights.items()}
        moments = {name: self.sd.state(name, value) for name, value in problem.moments.items()}
        shapes = shapes or {name: array.shape for name, array in problem.data.items()}
        data = {name: self.sd.placeholder(name, shapes[name], array.dtype) for name, array in problem.data.items()}
        model, net, self.gradients = problem.model, AnydiffAdapter(weights, moments), None
        if isinstance(model, Evaluated):
            self.results = model.results(net, **data)
        elif isinstance(model, OwnGradients):
            self.loss, self.gradients = model.loss_and_gradients(net, **data)
        else:
            self.loss = model.loss(net, **data)


class _AnydiffJob(Job):
    def __init__(self, problem: Problem, executor: str) -> None:
        self._network = Network(problem, "cupy" if problem.device == "gpu" else executor)
        self._problem, self._sd, self._data = problem, self._network.sd, problem.data
        if problem.device == "gpu":
            self._data = {name: importlib.import_module("cupy").asarray(array) for name, array in problem.data.items()}


class AnydiffTrainer(_AnydiffJob, Trainer):
    def __init__(self, problem: Problem, executor: str = "auto") -> None:
        super().__init__(problem, executor)
        loss, adam = self._network.loss, ad.Adam(problems.LEARNING_RATE)
        self.train_step = self._sd.train_step(loss, adam, gradients=self._network.gradients, name="adam")

    def step(self) -> float:
        return self.train_step(self._data).loss

    def gradient_averages(self) -> Arrays:
        return {name: self._sd[f"adam/{name}/mean"].value for name in self._problem.weights}

    def running_moments(self) -> Arrays:
        return {name: self._sd[name].value for name in self._problem.moments}


class AnydiffMinimizer(_AnydiffJob):
    def __init__(self, problem: Problem, executor: str) -> None:
        super().__init__(problem, executor)
        self._iterate = self._sd.train_step(self._network.loss, ad.LBFGS(history=problem.model.history))

    def step(self) -> list[float]:
        return [self._iterate(self._data).loss for _ in range(self._problem.model.iterations)]

    def first_results(self) -> Arrays:
        return {name: self._sd[name].value - start for name, start in self._problem.weights.items()}


class AnydiffEvaluator(_AnydiffJob):
    def __init__(self, problem: Problem, executor: str) -> None:
        super().__init__(problem, executor)
        self._compiled = self._sd.compile(list(self._network.results.values()))

    def step(self) -> Any:
        return self._compiled(self._data)

    def first_results(self) -> Arrays:
        found = self.step()
        return {name: found[result] for name, result in self._network.results.items()}


def job(problem: Problem, framework: str, form: str, executor: str = "auto") -> Job:
    if isinstance(problem.model, Evaluated):
        return AnydiffEvaluator(problem, executor)
    return (AnydiffMinimizer if isinstance(problem.model, Minimized) else AnydiffTrainer)(problem, executor)
