"""The models in anydiff, through its public API alone."""

from __future__ import annotations

import importlib
from typing import Any

import anydiff as ad
from anydiff import Variable
from benchmarks import problems
from benchmarks.problems import Arrays, Problem


class Network:
    """A problem's weights and data in one graph. The methods named after models return their losses."""

    def __init__(self, problem: Problem, executor: str, shapes: dict[str, Any] | None = None) -> None:
        self.sd, self.sizes = ad.Graph(seed=0, executor=executor), problem.sizes
        for name, value in problem.weights.items():
            self.sd.var(name, value)
        for name, value in problem.moments.items():
            self.sd.state(name, value)
        shapes = shapes or {name: array.shape for name, array in problem.data.items()}
        data = {name: self.sd.placeholder(name, shapes[name], array.dtype) for name, array in problem.data.items()}
        self.loss: Variable = getattr(self, problem.name)(**data)

    def affine(self, layer: str) -> tuple[Variable, Variable]:
        return self.sd[f"{layer}.weight"], self.sd[f"{layer}.bias"]

    def linear(self, layer: str, x: Variable) -> Variable:
        return self.sd.nn.linear(x, *self.affine(layer))

    def batch_norm(self, layer: str, x: Variable, axis: int = 1) -> Variable:
        sd = self.sd
        return sd.nn.batch_norm(x, sd[f"{layer}.mean"], sd[f"{layer}.variance"], *self.affine(layer), axis=axis)

    def gon(self, images: Variable, inner_noise: Variable, outer_noise: Variable) -> Variable:
        sd = self.sd

        def loss(z: Variable, noise: Variable) -> Variable:
            mean, log_variance = self.linear("mean", z), self.linear("log_variance", z)
            x = (mean + noise * sd.math.exp(0.5 * log_variance)).reshape((*z.shape, 1, 1))
            for n in range(4):
                x = sd.cnn.deconv2d(x, *self.affine(f"deconv{n}"), stride=2 if n else 1, padding=1 if n else 0)
                x = sd.nn.elu(self.batch_norm(f"norm{n}", x)) if n < 3 else x
            divergence = -0.5 * (1 + log_variance - mean**2 - sd.math.exp(log_variance)).sum()
            return (sd.loss.sigmoid_cross_entropy(x, images, reduction="sum") + divergence) / images.shape[0]

        origin = sd.zeros_like(inner_noise)
        return loss(-sd.grad(loss(origin, inner_noise), origin), outer_noise)

    def wgan_lstm(self, real: Variable, fake: Variable, share: Variable) -> Variable:
        sd = self.sd

        def critic(x: Variable) -> Variable:
            w_ih, bias = self.affine("lstm_input")
            y, _, _ = sd.rnn.lstm(self.linear("embed", x), w_ih, sd["lstm_state.weight"], bias)
            return sd.nn.sigmoid(self.linear("score", y))

        mix = share * real + (1 - share) * fake
        slope = sd.linalg.norm(sd.grad(critic(mix), mix), axis=(0, 2))
        return critic(fake).mean() - critic(real).mean() + problems.PENALTY_WEIGHT * ((slope - 1) ** 2).mean()

    def bn_tagger(self, x: Variable, labels: Variable) -> Variable:
        logits = self.linear("output", self.sd.math.tanh(self.batch_norm("norm", x, axis=-1)))
        return self.sd.loss.sparse_softmax_cross_entropy(logits, labels, axis=-1)

    def pinn(self, points: Variable, source: Variable) -> Variable:
        sd, x = self.sd, points
        for n in range(self.sizes["depth"]):
            x = sd.math.tanh(self.linear(f"hidden{n}", x))
        slope = sd.grad(sd.nn.linear(x, sd["output.weight"]), points)
        laplacian: Variable = sd.grad(slope[:, 0], points)[:, 0] + sd.grad(slope[:, 1], points)[:, 1]
        return ((laplacian - source) ** 2).mean()

    def mlp(self, x: Variable, labels: Variable) -> Variable:
        for layer in ("hidden0", "hidden1"):
            x = self.sd.nn.relu(self.linear(layer, x))
        return self.sd.loss.sparse_softmax_cross_entropy(self.linear("output", x), labels)

    def resnet(self, images: Variable, labels: Variable) -> Variable:
        sd = self.sd

        def conv(layer: str, x: Variable, stride: int = 1, padding: int = 1) -> Variable:
            return self.batch_norm(f"{layer}_norm", sd.cnn.conv2d(x, sd[f"{layer}.weight"], None, stride, padding))

        x = sd.nn.relu(conv("stem", images))
        for n, stride in enumerate(problems.RESNET_STRIDES):
            shortcut = conv(f"block{n}_shortcut", x, stride, padding=0) if stride > 1 else x
            x = sd.nn.relu(conv(f"block{n}_second", sd.nn.relu(conv(f"block{n}_first", x, stride))) + shortcut)
        return sd.loss.sparse_softmax_cross_entropy(self.linear("output", x.mean((2, 3))), labels)

    def transformer(self, x: Variable, target: Variable) -> Variable:
        sd = self.sd
        for n in range(self.sizes["depth"]):
            qkv = self.linear(f"block{n}_qkv", sd.nn.layer_norm(x, *self.affine(f"block{n}_attention_norm")))
            heads = qkv.reshape((*x.shape[:2], 3, self.sizes["heads"], -1)).transpose((2, 0, 3, 1, 4))
            q, k, v = sd.unstack(heads)
            attended = sd.nn.dot_product_attention(q, k, v)
            x = x + self.linear(f"block{n}_merge", attended.transpose((0, 2, 1, 3)).reshape(x.shape))
            wide = self.linear(f"block{n}_expand", sd.nn.layer_norm(x, *self.affine(f"block{n}_forward_norm")))
            x = x + self.linear(f"block{n}_contract", sd.nn.gelu(wide))
        return ((x - target) ** 2).mean()


class AnydiffTrainer:
    def __init__(self, problem: Problem, executor: str = "auto") -> None:
        network = Network(problem, "cupy" if problem.device == "gpu" else executor)
        self._problem, self._sd, self._data = problem, network.sd, problem.data
        if problem.device == "gpu":
            self._data = {name: importlib.import_module("cupy").asarray(array) for name, array in problem.data.items()}
        self.train_step = self._sd.train_step(network.loss, ad.Adam(problems.LEARNING_RATE), name="adam")

    def step(self) -> float:
        return self.train_step(self._data).loss

    def gradient_averages(self) -> Arrays:
        return {name: self._sd[f"adam/{name}/mean"].value for name in self._problem.weights}

    def running_moments(self) -> Arrays:
        return {name: self._sd[name].value for name in self._problem.moments}
