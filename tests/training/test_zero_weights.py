"""Which weights of zeros a step refuses. Plain gradient descent, with no step, shows what each model would do."""

import numpy as np
import pytest

import anydiff as ad
from anydiff.ir import dtypes
from anydiff.runtime.running import program_for
from anydiff.training.patterns import ZERO, Pattern, Prover, anything
from tests.sampling import differentiable, load_tables

TABLES = load_tables()
X = np.random.default_rng(0).standard_normal((16, 4)).astype("float32")


class Model:
    def __init__(self, build):
        self.sd = sd = ad.Graph(0, "numpy")
        self.x = sd.placeholder("x", ("batch", 4))
        self.tanh, self.relu, self.sigmoid = sd.math.tanh, sd.nn.relu, sd.nn.sigmoid
        y = build(self).reshape(self.x.shape[0], -1)
        self.loss = ((y - self.x[:, :1] ** 2 - self.x[:, 1:2] * (1 + sd.arange(y.shape[1]))) ** 2).mean()

    def zero(self, name, *shape):
        return self.sd.var(name, shape=shape)

    def random(self, name, *shape):
        return self.sd.var(name, shape=shape, init=ad.init.Normal(0, 0.5))

    def rows(self, value):
        return self.sd.broadcast_to(value, (self.x.shape[0], value.shape[-1]))

    def layers(self, between, bias=None):
        hidden = between(self.x @ self.zero("a", 4, 3) + (bias or self.zero)("c", 3))
        return hidden @ self.zero("b", 3, 2) + self.zero("d", 2)

    def scanned(self, between, bias):
        stacks = self.zero("a", 3, 4, 4), bias("c", 3, 4)
        return self.sd.scan(lambda h, layer: (between(h @ layer[0] + layer[1]), None), self.x, stacks)[0]

    def convolved(self, between):
        hidden = between(self.sd.cnn.conv2d(self.x.reshape(-1, 1, 2, 2), self.zero("a", 3, 1, 1, 1)))
        return self.sd.cnn.conv2d(hidden, self.zero("b", 2, 3, 2, 2))

    def step(self):
        self.sd.train_step(self.loss, ad.Sgd(0.1))({"x": X})

    def descend(self):
        weights = self.sd.variables("variable")
        gradients = self.sd.grad(self.loss, weights)
        for _ in range(6):
            found = self.sd.output({"x": X}, gradients, training=True)
            for weight, gradient in zip(weights, gradients, strict=True):
                weight.value = weight.value - 0.1 * found[gradient]


STUCK = {
    "tanh": lambda m: m.layers(m.tanh),
    "relu": lambda m: m.layers(m.relu),
    "gelu": lambda m: m.layers(m.sd.nn.gelu),
    "layer norm": lambda m: m.layers(m.sd.nn.layer_norm),
    "dropout": lambda m: m.layers(m.sd.nn.dropout),
    "convolutions": lambda m: m.convolved(m.relu),
    "vector head": lambda m: m.tanh(m.x @ m.zero("a", 4, 3)) @ m.zero("b", 3),
    "constant data": lambda m: m.tanh(m.sd.constant("data", X) @ m.zero("a", 4, 3)) @ m.zero("b", 3, 1),
    "embeddings": lambda m: (m.zero("a", 4, 3)[m.x.argmax(1)] * m.zero("b", 4, 3)[m.x.argmin(1)]).sum(1),
    "three": lambda m: m.tanh(m.tanh(m.x @ m.zero("a", 4, 3)) @ m.zero("b", 3, 3)) @ m.zero("e", 3, 1),
    "far apart": lambda m: m.tanh(m.tanh(m.x @ m.zero("a", 4, 3)) @ m.random("r", 3, 3)) @ m.zero("b", 3, 1),
    "vectors": lambda m: m.x * m.zero("a", 4) * m.zero("b", 4),
    "branch": lambda m: m.sd.if_cond(m.x.sum() < 99, lambda: m.layers(m.tanh), lambda: m.x[:, :2]),
    "recurrent": lambda m: (
        m.sd.rnn.gru(m.sd.stack([m.x, m.x]), m.zero("a", 6, 4), m.random("r", 6, 2))[0][1] @ m.zero("b", 2)
    ),
}
STACKS = {
    "scanned": lambda m: m.sd.scan(lambda h, w: (m.tanh(h @ w), None), m.x, m.zero("a", 2, 4, 4))[0],
    "with biases": lambda m: m.scanned(m.tanh, m.zero),
    "sliced": lambda m: m.tanh(m.x @ (w := m.zero("a", 2, 4, 4))[0]) @ w[1],
    "indexed": lambda m: (
        w := m.zero("a", 3, 4, 4),
        m.sd.scan(lambda h, i: (m.tanh(h @ w[i]), None), m.x, m.sd.arange(3))[0],
    )[1],
}
IDENTICAL = {  # with the place of the hidden units in "a"
    "sigmoid": (lambda m: m.layers(m.sigmoid), lambda a: a.T),
    "softplus": (lambda m: m.layers(m.sd.nn.softplus), lambda a: a.T),
    "vector head": (lambda m: m.sigmoid(m.x @ m.zero("a", 4, 3)) @ m.zero("b", 3), lambda a: a.T),
    "embedding": (lambda m: m.sigmoid(m.zero("a", 4, 3)[m.x.argmax(1)]) @ m.zero("b", 3, 2), lambda a: a.T),
    "convolutions": (lambda m: m.convolved(m.sigmoid), lambda a: a),
    "scanned": (lambda m: m.scanned(m.sigmoid, m.zero), lambda a: a[0].T),
}
LEARNING = {
    "random bias": lambda m: m.layers(m.tanh, m.random),
    "random bias and sigmoid": lambda m: m.layers(m.sigmoid, m.random),
    "sigmoid and dropout": lambda m: m.layers(lambda h: m.sd.nn.dropout(m.sigmoid(h))),
    "one hidden unit": lambda m: m.sigmoid(m.x @ m.zero("a", 4, 1)) @ m.zero("b", 1, 2),
    "first state": lambda m: m.sd.rnn.gru(
        m.x[None], m.random("r", 6, 4), m.zero("a", 6, 2), h0=m.rows(m.zero("b", 1, 2))
    )[0][0],
    "token": lambda m: m.sd.concat([m.x, m.rows(m.zero("t", 1, 2))], 1) @ m.zero("a", 6, 1),
    "positions": lambda m: (m.x + m.zero("a", 1, 4)) @ m.zero("b", 4, 1),
    "low rank": lambda m: m.x @ (m.random("w", 4, 2) + m.random("r", 4, 3) @ m.zero("a", 3, 2)) + m.zero("c", 2),
    "gate": lambda m: (m.x * m.sigmoid(m.x @ m.zero("a", 4, 4))) @ m.zero("b", 4, 1),
    "modulated": lambda m: (
        (m.x + (m.x @ m.zero("a", 4, 4)) * m.tanh(m.x * (1 + m.x @ m.zero("e", 4, 4)))) @ m.zero("b", 4, 2)
    ),
    "summed behind a scale": lambda m: m.sigmoid(m.x @ m.zero("a", 4, 3)).sum(1) * m.zero("b"),
    "bias that learns first": lambda m: (h := m.tanh(m.zero("c", 4))) + (m.x @ m.zero("a", 4, 4)) * h,
    "residual stack": lambda m: m.sd.scan(lambda h, w: (h + m.tanh(h @ w), None), m.x, m.zero("a", 3, 4, 4))[0],
    "stack with random biases": lambda m: m.scanned(m.tanh, m.random),
}


@pytest.mark.parametrize("name", STUCK)
def test_zeros_that_block_each_other_are_refused(name):
    model = Model(STUCK[name])
    with pytest.raises(ad.ArgumentError, match=r'"a" and "b" are both all zeros.*neither would ever learn.*init='):
        model.step()
    model.descend()
    assert not model.sd["a"].value.any() and not model.sd["b"].value.any()


@pytest.mark.parametrize("name", STACKS)
def test_so_are_the_layers_of_one_stack(name):
    model = Model(STACKS[name])
    with pytest.raises(ad.ArgumentError, match=r'layers in "a" are all zeros.*none would ever learn.*init='):
        model.step()
    model.descend()
    assert not model.sd["a"].value.any()


@pytest.mark.parametrize("name", IDENTICAL)
def test_hidden_units_that_stay_identical_are_refused(name):
    build, units = IDENTICAL[name]
    model = Model(build)
    with pytest.raises(ad.ArgumentError, match=r'"a" (and "b" )?are .*identical for ever.*init='):
        model.step()
    model.descend()
    first, *others = units(model.sd["a"].value)
    assert first.any()
    np.testing.assert_allclose(others, [first] * len(others), rtol=1e-5)


@pytest.mark.parametrize("name", LEARNING)
def test_zeros_that_can_learn_are_accepted(name):
    model = Model(LEARNING[name])
    model.step()
    model.descend()
    assert model.sd["a"].value.any()


def test_zeros_that_have_no_gradient_for_another_reason_are_accepted():
    model = Model(lambda m: m.x @ m.zero("a", 4, 1) + (m.zero("unused", 2, 3, 3) ** 2).sum() + 0 * m.zero("off"))
    model.step()
    model.loss = ((model.x @ model.zero("best", 4, 1) + model.zero("bias", 1)) ** 2).mean()
    model.sd.train_step(model.loss, ad.Sgd(0.1), name="at its minimum")({"x": X})


def with_a_pattern(array, generator):
    if generator.random() < 0.4 or not array.size:
        return np.zeros_like(array), ZERO
    varies = frozenset(axis for axis in range(-array.ndim, 0) if generator.random() < 0.5)
    part = array[tuple(slice(None if axis in varies else 1) for axis in range(-array.ndim, 0))]
    return np.broadcast_to(part, array.shape), Pattern(None, varies)


@pytest.mark.parametrize("name", TABLES)
def test_what_is_proved_of_an_op_and_its_derivative_holds_when_it_runs(name):
    generator = np.random.default_rng(0)
    for number, case in enumerate(TABLES[name].cases[:4]):
        sd = ad.Graph(0, "numpy")
        results, feeds = TABLES[name].build(sd, case, case.unknown if number % 2 else None)
        outputs, wrt = differentiable(results, feeds)
        results += sd.grad(outputs, wrt, allow_unused=True) if outputs and wrt else []
        program, leaves = program_for(results, training=False)
        for _ in range(4):
            chosen = {x: with_a_pattern(array, generator) for x, array in feeds.items() if dtypes.is_float(x.dtype)}
            given = [chosen[x][1] if x in chosen else anything(v) for x, v in zip(leaves, program.inputs, strict=True)]
            proved = Prover().run(program, given)
            try:
                found = sd.output(feeds | {x: array for x, (array, _) in chosen.items()}, results)
            except ad.Error:  # such as a singular matrix
                continue
            for result, pattern in zip(results, proved, strict=True):
                array = found[result].astype("float64")
                if array.size and np.isfinite(array).all():
                    part = tuple(slice(None if axis in pattern.varies else 1) for axis in range(-array.ndim, 0))
                    expected = array[part] if pattern.number is None else pattern.number
                    np.testing.assert_allclose(array, np.broadcast_to(expected, array.shape), rtol=1e-6, atol=1e-12)
