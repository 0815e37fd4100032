"""The models' operations in PyTorch: for eager autograd, and for `torch.func` under `torch.compile`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from benchmarks.adapter import Adapter, Function, Named


class TorchAdapter(Adapter):
    exp, log, sqrt, sin, cos = map(staticmethod, (torch.exp, torch.log, torch.sqrt, torch.sin, torch.cos))
    tanh, sigmoid, softplus, silu = map(staticmethod, (torch.tanh, torch.sigmoid, F.softplus, F.silu))
    relu, relu6, elu, gelu = map(staticmethod, (F.relu, F.relu6, F.elu, F.gelu))
    zeros_like, unstack, transpose = map(staticmethod, (torch.zeros_like, torch.unbind, torch.permute))
    concat, einsum, cholesky = map(staticmethod, (torch.cat, torch.einsum, torch.linalg.cholesky))
    complex, rfft, irfft, vmap = map(staticmethod, (torch.complex, torch.fft.rfft, torch.fft.irfft, torch.vmap))

    def __init__(self, weights: Named, moments: Named, form: str = "") -> None:
        super().__init__(weights, moments, form)
        # Fused attention and cuDNN's LSTM have one reverse derivative, and no other.
        self._is_higher_order = False

    def _higher_order(self, f: Function) -> Function:
        def marked(x: Tensor) -> Tensor:
            self._is_higher_order = True
            y = f(x)
            self._is_higher_order = False
            return y

        return marked

    def eye(self, size: int, like: Tensor) -> Tensor:
        return torch.eye(size, dtype=like.dtype, device=like.device)

    def norm(self, x: Tensor, axes: tuple[int, ...]) -> Tensor:
        return torch.linalg.vector_norm(x, dim=axes)

    def take(self, table: Tensor, indices: Tensor) -> Tensor:
        return table.index_select(0, indices)

    def segment_sum(self, x: Tensor, segments: Tensor, count: int) -> Tensor:
        return x.new_zeros(count, x.shape[1]).index_add(0, segments, x)

    def solve_lower(self, triangle: Tensor, b: Tensor) -> Tensor:
        return torch.linalg.solve_triangular(triangle, b, upper=False)

    def scan(self, body: Callable[[Tensor], Tensor], start: Tensor, trips: int) -> Tensor:
        values = [start]
        for _ in range(trips):
            values.append(body(values[-1]))
        return torch.stack(values[1:])

    def linear(self, layer: str, x: Tensor) -> Tensor:
        return F.linear(x, *self.affine(layer))

    def mix_channels(self, matrix: Tensor, x: Tensor) -> Tensor:
        return torch.bmm(matrix.expand(len(x), -1, -1), x)  # `@` would copy `x`, to fold the batch into one product

    def embedding(self, layer: str, indices: Tensor) -> Tensor:
        return F.embedding(indices, self.weights[f"{layer}.table"])

    def mean_embedding(self, layer: str, bags: Tensor) -> Tensor:
        return F.embedding_bag(bags, self.weights[f"{layer}.table"], mode="mean")

    def conv(self, layer: str, x: Tensor, stride: int = 1, padding: int = 0, groups: int = 1) -> Tensor:
        return F.conv2d(x, *self.affine(layer), stride, padding, groups=groups)

    def deconv(self, layer: str, x: Tensor, stride: int, padding: int) -> Tensor:
        return F.conv_transpose2d(x, *self.affine(layer), stride, padding)

    def max_pool(self, x: Tensor) -> Tensor:
        return F.max_pool2d(x, 2)

    def upsample(self, x: Tensor) -> Tensor:
        return F.interpolate(x, scale_factor=2.0)

    def batch_norm(self, layer: str, x: Tensor) -> Tensor:
        mean, variance = self.moments[f"{layer}.mean"], self.moments[f"{layer}.variance"]
        return F.batch_norm(x, mean, variance, *self.affine(layer), training=True)

    def layer_norm(self, layer: str, x: Tensor) -> Tensor:
        return F.layer_norm(x, x.shape[-1:], *self.affine(layer))

    def group_norm(self, layer: str, x: Tensor, groups: int) -> Tensor:
        return F.group_norm(x, groups, *self.affine(layer))

    def lstm(self, layer: str, x: Tensor) -> Tensor:
        """The call that `nn.LSTM` makes."""
        (w_ih, bias), w_hh = self.affine(f"{layer}_input"), self.weights[f"{layer}_state.weight"]
        start = x.new_zeros(1, x.shape[1], w_hh.shape[1])
        weights = [w_ih, w_hh, bias, torch.zeros_like(bias)]
        with torch.backends.cudnn.flags(enabled=False) if x.is_cuda and self._is_higher_order else nullcontext():
            return torch.lstm(x, [start, start], weights, True, 1, 0.0, True, False, False)[0]

    def attention(self, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
        if not self._is_higher_order:
            return F.scaled_dot_product_attention(q, k, v, is_causal=causal)
        scores = (q * q.shape[-1] ** -0.5) @ k.mT
        if causal:
            scores = scores + scores.new_full(scores.shape[-2:], -torch.inf).triu(1)
        return scores.softmax(-1) @ v

    def squared_error(self, x: Tensor, target: Tensor) -> Tensor:
        return F.mse_loss(x, target)

    def cross_entropy(self, logits: Tensor, labels: Tensor) -> Tensor:
        return F.cross_entropy(logits, labels.reshape(logits.shape[:-1]))

    def binary_cross_entropy(self, logits: Tensor, target: Tensor) -> Tensor:
        return F.binary_cross_entropy_with_logits(logits, target, reduction="sum")

    def grad_and_aux(self, f: Callable[[Tensor], tuple[Tensor, Any]], x: Tensor) -> tuple[Tensor, Any]:
        x = x if x.requires_grad else x.detach().requires_grad_()
        y, aux = self._higher_order(f)(x)
        return torch.autograd.grad(y.sum(), x, create_graph=True)[0], aux

    def jvp(self, f: Function, x: Tensor, dx: Tensor) -> tuple[Tensor, Tensor]:
        return torch.func.jvp(self._higher_order(f), (x,), (dx,))

    def plane_laplacian(self, f: Function, points: Tensor) -> Tensor:
        x = points.detach().requires_grad_()
        (slope,) = torch.autograd.grad(f(x).sum(), x, create_graph=True)
        xx, yy = (torch.autograd.grad(slope[:, n].sum(), x, create_graph=True)[0][:, n] for n in range(2))
        return xx + yy

    def laplacian(self, f: Function, points: Tensor) -> Tensor:
        if self.form == "reverse":
            return torch.vmap(torch.func.jacrev(torch.func.grad(f)))(points).diagonal(0, 1, 2).sum(1)

        def curvature(axis: Tensor) -> Tensor:
            direction = (axis.expand_as(points),)
            return torch.func.jvp(lambda x: torch.func.jvp(f, (x,), direction)[1], (points,), direction)[1]

        return torch.vmap(curvature)(self.eye(points.shape[1], points)).sum(0)

    def jacobian(self, f: Function, x: Tensor) -> Tensor:
        of_one = (torch.func.jacrev if self.form == "reverse" else torch.func.jacfwd)(f)
        return (of_one if x.ndim == 1 else torch.vmap(of_one))(x)

    def weight_gradients(self, f: Callable[..., Tensor], *data: Tensor) -> tuple[Tensor, Named]:
        gradients, y = torch.func.grad_and_value(lambda weights: f(self.with_weights(weights), *data))(self.weights)
        return y, gradients


class CompiledScanAdapter(TorchAdapter):
    """Only a scan's body is compiled, for one that is too long to unroll."""

    def scan(self, body: Callable[[Tensor], Tensor], start: Tensor, trips: int) -> Tensor:
        # Later trips' values need gradients, and a first that did not would be compiled apart.
        return super().scan(torch.compile(body, fullgraph=True, dynamic=False), start.detach().requires_grad_(), trips)


class TraceableAdapter(TorchAdapter):
    """What differs under `torch.compile`, which refuses a double backward and does not trace `nn.LSTM`."""

    def grad_and_aux(self, f: Callable[[Tensor], tuple[Tensor, Any]], x: Tensor) -> tuple[Tensor, Any]:
        def total(x: Tensor) -> tuple[Tensor, tuple[Any, Named]]:
            y, aux = self._higher_order(f)(x)
            return y.sum(), (aux, self.moments)

        gradient, (aux, self.moments) = torch.func.grad(total, has_aux=True)(x)
        return gradient, aux

    def plane_laplacian(self, f: Function, points: Tensor) -> Tensor:
        _, pull_back = torch.func.vjp(torch.func.grad(lambda x: f(x).sum()), points)[:2]
        xx, yy = (pull_back(axis.expand_as(points))[0][:, n] for n, axis in enumerate(self.eye(2, points)))
        return torch.add(xx, yy)

    def mean_embedding(self, layer: str, bags: Tensor) -> Tensor:
        return self.embedding(layer, bags).mean(1)  # the compiler fuses this, and cannot open `embedding_bag`

    def batch_norm(self, layer: str, x: Tensor) -> Tensor:
        # A function under torch.func.grad may change only the tensors that it made.
        self.moments = self.moments | {n: self.moments[n].clone() for n in (f"{layer}.mean", f"{layer}.variance")}
        return super().batch_norm(layer, x)

    def lstm(self, layer: str, x: Tensor) -> Tensor:
        w_hh = self.weights[f"{layer}_state.weight"]
        h = c = x.new_zeros(x.shape[1], w_hh.shape[1])
        outputs = []
        for projected in self.linear(f"{layer}_input", x).unbind():
            admit, keep, candidate, emit = torch.addmm(projected, h, w_hh.T).chunk(4, 1)
            c = keep.sigmoid() * c + admit.sigmoid() * candidate.tanh()
            h = emit.sigmoid() * c.tanh()
            outputs.append(h)
        return torch.stack(outputs)
