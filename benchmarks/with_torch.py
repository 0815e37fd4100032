"""The models in PyTorch: eager with fused Adam, and as one `torch.compile` graph over `torch.func.grad`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks import problems
from benchmarks.problems import Arrays, Problem

Tensors: TypeAlias = dict[str, Tensor]


class Network:
    """The methods named after models return their losses."""

    def __init__(self, weights: Tensors, moments: Tensors, sizes: dict[str, int]) -> None:
        self.weights, self.moments, self.sizes = weights, moments, sizes

    def grad(self, f: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        x = x.detach().requires_grad_()
        return torch.autograd.grad(f(x), x, create_graph=True)[0]

    def laplacian(self, f: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        x = x.detach().requires_grad_()
        (slope,) = torch.autograd.grad(f(x), x, create_graph=True)
        xx, yy = (torch.autograd.grad(slope[:, n].sum(), x, create_graph=True)[0][:, n] for n in range(2))
        return xx + yy

    def affine(self, layer: str) -> tuple[Tensor, Tensor]:
        return self.weights[f"{layer}.weight"], self.weights[f"{layer}.bias"]

    def linear(self, layer: str, x: Tensor) -> Tensor:
        return F.linear(x, *self.affine(layer))

    def batch_norm(self, layer: str, x: Tensor) -> Tensor:
        mean, variance = self.moments[f"{layer}.mean"], self.moments[f"{layer}.variance"]
        return F.batch_norm(x, mean, variance, *self.affine(layer), training=True)

    def lstm(self, x: Tensor) -> Tensor:
        """The call that `nn.LSTM` makes."""
        (w_ih, bias), w_hh = self.affine("lstm_input"), self.weights["lstm_state.weight"]
        start = x.new_zeros(1, x.shape[1], w_hh.shape[1])
        weights = [w_ih, w_hh, bias, torch.zeros_like(bias)]
        return torch.lstm(x, [start, start], weights, True, 1, 0.0, True, False, False)[0]

    def gon(self, images: Tensor, inner_noise: Tensor, outer_noise: Tensor) -> Tensor:
        def loss(z: Tensor, noise: Tensor) -> Tensor:
            mean, log_variance = self.linear("mean", z), self.linear("log_variance", z)
            x = (mean + noise * torch.exp(0.5 * log_variance))[:, :, None, None]
            for n in range(4):
                x = F.conv_transpose2d(x, *self.affine(f"deconv{n}"), stride=2 if n else 1, padding=1 if n else 0)
                x = F.elu(self.batch_norm(f"norm{n}", x)) if n < 3 else x
            divergence = -0.5 * (1 + log_variance - mean.square() - log_variance.exp()).sum()
            return (F.binary_cross_entropy_with_logits(x, images, reduction="sum") + divergence) / len(images)

        return loss(-self.grad(lambda z: loss(z, inner_noise), torch.zeros_like(inner_noise)), outer_noise)

    def wgan_lstm(self, real: Tensor, fake: Tensor, share: Tensor) -> Tensor:
        def critic(x: Tensor) -> Tensor:
            return torch.sigmoid(self.linear("score", self.lstm(self.linear("embed", x))))

        # cuDNN's LSTM has no second derivative.
        with torch.backends.cudnn.flags(enabled=False) if real.is_cuda and type(self) is Network else nullcontext():
            gradient = self.grad(lambda x: critic(x).sum(), share * real + (1 - share) * fake)
        slope: Tensor = torch.linalg.vector_norm(gradient, dim=(0, 2))
        return critic(fake).mean() - critic(real).mean() + problems.PENALTY_WEIGHT * (slope - 1).square().mean()

    def bn_tagger(self, x: Tensor, labels: Tensor) -> Tensor:
        logits = self.linear("output", torch.tanh(self.batch_norm("norm", x.flatten(0, 1))))
        return F.cross_entropy(logits, labels.flatten())

    def pinn(self, points: Tensor, source: Tensor) -> Tensor:
        def total(x: Tensor) -> Tensor:
            for n in range(self.sizes["depth"]):
                x = torch.tanh(self.linear(f"hidden{n}", x))
            return F.linear(x, self.weights["output.weight"]).sum()

        return F.mse_loss(self.laplacian(total, points), source)

    def mlp(self, x: Tensor, labels: Tensor) -> Tensor:
        for layer in ("hidden0", "hidden1"):
            x = F.relu(self.linear(layer, x))
        return F.cross_entropy(self.linear("output", x), labels)

    def resnet(self, images: Tensor, labels: Tensor) -> Tensor:
        def conv(layer: str, x: Tensor, stride: int = 1, padding: int = 1) -> Tensor:
            return self.batch_norm(f"{layer}_norm", F.conv2d(x, self.weights[f"{layer}.weight"], None, stride, padding))

        x = F.relu(conv("stem", images))
        for n, stride in enumerate(problems.RESNET_STRIDES):
            shortcut = conv(f"block{n}_shortcut", x, stride, padding=0) if stride > 1 else x
            x = F.relu(conv(f"block{n}_second", F.relu(conv(f"block{n}_first", x, stride))) + shortcut)
        return F.cross_entropy(self.linear("output", x.mean((2, 3))), labels)

    def transformer(self, x: Tensor, target: Tensor) -> Tensor:
        def normalized(layer: str, x: Tensor) -> Tensor:
            return F.layer_norm(x, x.shape[-1:], *self.affine(layer))

        for n in range(self.sizes["depth"]):
            qkv = self.linear(f"block{n}_qkv", normalized(f"block{n}_attention_norm", x))
            q, k, v = qkv.view(*x.shape[:2], 3, self.sizes["heads"], -1).permute(2, 0, 3, 1, 4).unbind()
            x = x + self.linear(f"block{n}_merge", F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
            wide = self.linear(f"block{n}_expand", normalized(f"block{n}_forward_norm", x))
            x = x + self.linear(f"block{n}_contract", F.gelu(wide))
        return F.mse_loss(x, target)


class TraceableNetwork(Network):
    """What differs under `torch.compile`, which refuses a double backward and does not trace `nn.LSTM`."""

    def grad(self, f: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        found: tuple[Tensor, Tensors] = torch.func.grad(lambda x: (f(x), self.moments), has_aux=True)(x)
        gradient, self.moments = found
        return gradient

    def laplacian(self, f: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
        _, pull_back = torch.func.vjp(torch.func.grad(f), x)[:2]
        xx, yy = (
            pull_back(axis.expand_as(x))[0][:, n] for n, axis in enumerate(torch.eye(2, dtype=x.dtype, device=x.device))
        )
        return torch.add(xx, yy)

    def batch_norm(self, layer: str, x: Tensor) -> Tensor:
        # A function under torch.func.grad may change only the tensors that it made.
        self.moments = self.moments | {n: self.moments[n].clone() for n in (f"{layer}.mean", f"{layer}.variance")}
        return super().batch_norm(layer, x)

    def lstm(self, x: Tensor) -> Tensor:
        w_hh = self.weights["lstm_state.weight"]
        h = c = x.new_zeros(x.shape[1], w_hh.shape[1])
        outputs = []
        for projected in self.linear("lstm_input", x).unbind():
            admit, keep, candidate, emit = torch.addmm(projected, h, w_hh.T).chunk(4, 1)
            c = keep.sigmoid() * c + admit.sigmoid() * candidate.tanh()
            h = emit.sigmoid() * c.tanh()
            outputs.append(h)
        return torch.stack(outputs)


def _tensors(arrays: Arrays, problem: Problem) -> Tensors:
    # Channels-last is the faster layout for resnet, and the slower one for gon.
    layout = torch.channels_last if problem.name == "resnet" else torch.contiguous_format
    tensors = {
        name: torch.tensor(array, device="cuda" if problem.device == "gpu" else "cpu") for name, array in arrays.items()
    }
    return {name: t.contiguous(memory_format=layout) if t.ndim == 4 else t for name, t in tensors.items()}


def _arrays(tensors: Tensors) -> Arrays:
    return {name: tensor.detach().cpu().numpy().copy() for name, tensor in tensors.items()}


class _TorchTrainer:
    def __init__(self, problem: Problem) -> None:
        torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
        self._model, self._sizes = problem.name, problem.sizes
        self._weights, self._moments, self._data = (
            _tensors(arrays, problem) for arrays in (problem.weights, problem.moments, problem.data)
        )

    def running_moments(self) -> Arrays:
        return _arrays(self._moments)


class EagerTrainer(_TorchTrainer):
    def __init__(self, problem: Problem) -> None:
        super().__init__(problem)
        self._loss = getattr(Network(self._weights, self._moments, self._sizes), self._model)
        parameters = [weight.requires_grad_() for weight in self._weights.values()]
        self._adam = torch.optim.Adam(parameters, problems.LEARNING_RATE, fused=True)

    def step(self) -> float:
        self._adam.zero_grad()
        loss = self._loss(**self._data)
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
        self._compiled = torch.compile(self._whole_step, fullgraph=True, dynamic=False)
        self._is_warm = False
        self._captured: tuple[torch.cuda.CUDAGraph, Tensor] | None = None

    def _loss(self, weights: Tensors) -> tuple[Tensor, Tensors]:
        network = TraceableNetwork(weights, self._moments, self._sizes)
        return getattr(network, self._model)(**self._data), network.moments

    def _whole_step(self) -> Any:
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


def count_flops(problem: Problem) -> int:
    """PyTorch's count for a step's matrix products and convolutions."""
    trainer = CompiledTrainer(problem)
    with FlopCounterMode(display=False) as counter, sdpa_kernel(SDPBackend.MATH):  # the fused kernel is not counted
        trainer._whole_step()
    return int(counter.get_total_flops())
