"""The models in JAX: one `jit` with donated buffers, channels-last convolutions and `lax.scan`."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from numpy.typing import NDArray

from benchmarks import problems
from benchmarks.adapter import Adapter, Function, Named
from benchmarks.models.model import Evaluated, Model, OwnGradients
from benchmarks.problems import Arrays, Job, Problem, Trainer

_CHANNELS_LAST = ("NHWC", "HWIO", "NHWC")


class JaxAdapter(Adapter):
    """Batch norm leaves its new running moments in `moments`."""

    channel_axis = -1

    exp, log, sqrt, sin, cos, tanh = map(staticmethod, (jnp.exp, jnp.log, jnp.sqrt, jnp.sin, jnp.cos, jnp.tanh))
    sigmoid, softplus, silu = map(staticmethod, (jax.nn.sigmoid, jax.nn.softplus, jax.nn.silu))
    relu, relu6, elu = map(staticmethod, (jax.nn.relu, jax.nn.relu6, jax.nn.elu))
    gelu = staticmethod(functools.partial(jax.nn.gelu, approximate=False))
    zeros_like, unstack, transpose = map(staticmethod, (jnp.zeros_like, tuple, jnp.transpose))
    concat, einsum, cholesky = map(staticmethod, (jnp.concatenate, jnp.einsum, jnp.linalg.cholesky))
    complex, rfft, irfft, vmap = map(staticmethod, (lax.complex, jnp.fft.rfft, jnp.fft.irfft, jax.vmap))

    def eye(self, size: int, like: Array) -> Array:
        return jnp.eye(size, dtype=like.dtype)

    def norm(self, x: Array, axes: tuple[int, ...]) -> Array:
        return jnp.linalg.norm(x, axis=axes)

    def take(self, table: Array, indices: Array) -> Array:
        return table[indices]

    def segment_sum(self, x: Array, segments: Array, count: int) -> Array:
        return jax.ops.segment_sum(x, segments, count)

    def solve_lower(self, triangle: Array, b: Array) -> Array:
        return lax.linalg.triangular_solve(triangle, b, left_side=True, lower=True)

    def scan(self, body: Callable[[Array], Array], start: Array, trips: int) -> Array:
        return lax.scan(lambda y, _: (body(y),) * 2, start, length=trips)[1]

    def _biased(self, layer: str, x: Array) -> Array:
        bias = self.affine(layer)[1]
        return x if bias is None else x + bias

    def linear(self, layer: str, x: Array) -> Array:
        return self._biased(layer, x @ self.weights[f"{layer}.weight"])

    def conv(self, layer: str, x: Array, stride: int = 1, padding: int = 0, groups: int = 1) -> Array:
        kernel, widths = self.weights[f"{layer}.weight"], [(padding, padding)] * 2
        y = lax.conv_general_dilated(x, kernel, (stride, stride), widths, None, None, _CHANNELS_LAST, groups)
        return self._biased(layer, y)

    def deconv(self, layer: str, x: Array, stride: int, padding: int) -> Array:
        kernel = self.weights[f"{layer}.weight"]
        widths = [(len(kernel) - 1 - padding,) * 2] * 2
        return self._biased(layer, lax.conv_transpose(x, kernel, (stride, stride), widths, None, _CHANNELS_LAST))

    def max_pool(self, x: Array) -> Array:
        batch, height, width, channels = x.shape
        return x.reshape(batch, height // 2, 2, width // 2, 2, channels).max((2, 4))

    def upsample(self, x: Array) -> Array:
        return x.repeat(2, 1).repeat(2, 2)

    def _normalized(self, layer: str, x: Array, mean: Array, variance: Array) -> Array:
        scale = lax.rsqrt(variance + problems.NORM_EPSILON) * self.weights[f"{layer}.weight"]
        return self._biased(layer, (x - mean) * scale)

    def batch_norm(self, layer: str, x: Array) -> Array:
        axes, count = tuple(range(x.ndim - 1)), x.size // x.shape[-1]
        mean, variance = x.mean(axes), x.var(axes)
        seen = {f"{layer}.mean": mean, f"{layer}.variance": variance * (count / (count - 1))}
        self.moments = self.moments | {
            name: self.moments[name] + problems.NORM_MOMENTUM * (value - self.moments[name])
            for name, value in seen.items()
        }
        return self._normalized(layer, x, mean, variance)

    def layer_norm(self, layer: str, x: Array) -> Array:
        return self._normalized(layer, x, x.mean(-1, keepdims=True), x.var(-1, keepdims=True))

    def group_norm(self, layer: str, x: Array, groups: int) -> Array:
        def group_mean(x: Array) -> Array:  # over the pixels first, where whole vectors of channels are added
            means = x.mean((1, 2)).reshape(len(x), groups, -1).mean(-1)
            return means.repeat(x.shape[-1] // groups, 1)[:, None, None]

        mean = group_mean(x)
        return self._normalized(layer, x, mean, group_mean((x - mean) ** 2))

    def lstm(self, layer: str, x: Array) -> Array:
        w_hh = self.weights[f"{layer}_state.weight"]

        def cell(state: tuple[Array, Array], projected: Array) -> tuple[tuple[Array, Array], Array]:
            h, c = state
            admit, keep, candidate, emit = jnp.split(projected + h @ w_hh, 4, axis=1)
            c = jax.nn.sigmoid(keep) * c + jax.nn.sigmoid(admit) * jnp.tanh(candidate)
            h = jax.nn.sigmoid(emit) * jnp.tanh(c)
            return (h, c), h

        start = jnp.zeros((x.shape[1], len(w_hh)), x.dtype)
        return lax.scan(cell, (start, start), self.linear(f"{layer}_input", x))[1]

    def attention(self, q: Array, k: Array, v: Array, causal: bool) -> Array:
        """JAX has no fused attention on a CPU."""
        scores = q @ k.mT * q.shape[-1] ** -0.5
        if causal:
            scores = jnp.where(jnp.tri(q.shape[-2], dtype=bool), scores, -jnp.inf)
        return jax.nn.softmax(scores) @ v

    def cross_entropy(self, logits: Array, labels: Array) -> Array:
        return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels.reshape(*logits.shape[:-1], 1), -1).mean()

    def binary_cross_entropy(self, logits: Array, target: Array) -> Array:
        return (jax.nn.softplus(logits) - logits * target).sum()

    def grad_and_aux(self, f: Callable[[Array], tuple[Array, Any]], x: Array) -> tuple[Array, Any]:
        def total(x: Array) -> tuple[Array, tuple[Any, Named]]:
            y, aux = f(x)
            return y.sum(), (aux, self.moments)

        gradient, (aux, self.moments) = jax.grad(total, has_aux=True)(x)
        return gradient, aux

    def jvp(self, f: Function, x: Array, dx: Array) -> tuple[Array, Array]:
        return jax.jvp(f, (x,), (dx,))

    def plane_laplacian(self, f: Function, points: Array) -> Array:
        xx, yy = (_curvature(f, points, axis)[:, 0] for axis in jnp.eye(2, dtype=points.dtype))
        return xx + yy

    def laplacian(self, f: Function, points: Array) -> Array:
        if self.form == "reverse":
            return jax.vmap(jax.hessian(f))(points).trace(axis1=1, axis2=2)
        return jax.vmap(functools.partial(_curvature, f, points))(self.eye(points.shape[1], points)).sum(0)

    def jacobian(self, f: Function, x: Array) -> Array:
        of_one = (jax.jacrev if self.form == "reverse" else jax.jacfwd)(f)
        return (of_one if x.ndim == 1 else jax.vmap(of_one))(x)

    def weight_gradients(self, f: Callable[..., Array], *data: Array) -> tuple[Array, Named]:
        return jax.value_and_grad(lambda weights: f(self.with_weights(weights), *data))(self.weights)


def _curvature(f: Function, points: Array, axis: Array) -> Array:
    def along(g: Function) -> Function:
        return lambda x: jax.jvp(g, (x,), (jnp.broadcast_to(axis, x.shape),))[1]

    return along(along(f))(points)


class State(NamedTuple):
    weights: Named
    moments: Named
    means: Named
    squares: Named
    steps: Array


def _step(adapter: type[JaxAdapter], form: str, model: Model, state: State, data: Named) -> tuple[State, Array]:
    def loss_and_moments(weights: Named) -> tuple[Array, Named]:
        net = adapter(weights, state.moments, form)
        return model.loss(net, **data), net.moments

    if isinstance(model, OwnGradients):
        net = adapter(state.weights, state.moments, form)
        (loss, gradients), moments = model.loss_and_gradients(net, **data), net.moments
    else:
        (loss, moments), gradients = jax.value_and_grad(loss_and_moments, has_aux=True)(state.weights)
    (first, second), steps = problems.BETAS, state.steps + 1
    rate, unbias = problems.LEARNING_RATE / (1 - first**steps), lax.rsqrt(1 - second**steps)
    means = {n: first * state.means[n] + (1 - first) * g for n, g in gradients.items()}
    squares = {n: second * state.squares[n] + (1 - second) * g * g for n, g in gradients.items()}
    weights = {
        name: weight - rate * means[name] / (jnp.sqrt(squares[name]) * unbias + problems.ADAM_EPSILON)
        for name, weight in state.weights.items()
    }
    return State(weights, moments, means, squares, steps), loss


def _axes(name: str, rank: int) -> tuple[int, ...]:
    """The order of a weight's axes here: a layer's matrix is (in, out) and its kernel (height, width, in, out)."""
    if not name.endswith(".weight"):
        return tuple(range(rank))
    if rank == 4:
        return (2, 3, 0, 1) if name.startswith("deconv") else (2, 3, 1, 0)
    return tuple(reversed(range(rank)))


def _mirrored(name: str, weight: NDArray[Any]) -> NDArray[Any]:
    """`lax.conv_transpose` does not mirror its kernel, and PyTorch's does."""
    return weight[:, :, ::-1, ::-1] if name.startswith("deconv") and weight.ndim == 4 else weight


def _on_device(problem: Problem) -> tuple[Named, Named]:
    """The weights and the data."""
    jax.config.update("jax_enable_x64", problem.dtype == "float64")
    weights = {n: _mirrored(n, w).transpose(_axes(n, w.ndim)).copy() for n, w in problem.weights.items()}
    data = {name: np.moveaxis(array, 1, -1) if array.ndim == 4 else array for name, array in problem.data.items()}
    return jax.device_put((weights, data))


class JaxTrainer(Trainer):
    def __init__(self, problem: Problem, adapter: type[JaxAdapter] = JaxAdapter, form: str = "") -> None:
        weights, self._data = _on_device(problem)
        means, squares = ({n: np.zeros(w.shape, w.dtype) for n, w in weights.items()} for _ in range(2))
        moments = {name: moment.copy() for name, moment in problem.moments.items()}
        self._state = State(weights, *jax.device_put((moments, means, squares, np.zeros((), problem.dtype))))
        self._step = jax.jit(functools.partial(_step, adapter, form, problem.model), donate_argnums=0)

    def step(self) -> float:
        self._state, loss = self._step(self._state, self._data)
        return float(loss)

    def gradient_averages(self) -> Arrays:
        means = self._state.means
        return {n: _mirrored(n, np.array(m).transpose(np.argsort(_axes(n, m.ndim)))) for n, m in means.items()}

    def running_moments(self) -> Arrays:
        return {name: np.array(moment) for name, moment in self._state.moments.items()}


class JaxEvaluator(Job):
    def __init__(self, problem: Problem, adapter: type[JaxAdapter], form: str) -> None:
        self._arguments = _on_device(problem)
        self._results = jax.jit(lambda weights, data: problem.model.results(adapter(weights, {}, form), **data))

    def step(self) -> Named:
        return jax.block_until_ready(self._results(*self._arguments))

    def first_results(self) -> Arrays:
        """A derivative by a layer's matrix has that matrix's name."""
        return {name: np.array(x.mT if name.endswith(".weight") else x) for name, x in self.step().items()}


def job(problem: Problem, framework: str, form: str) -> Job:
    return (JaxEvaluator if isinstance(problem.model, Evaluated) else JaxTrainer)(problem, JaxAdapter, form)
