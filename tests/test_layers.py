"""Names, sharing and refusals. `against_torch/test_modules.py` has each layer's values."""

import copy
import dataclasses
import functools
import pickle

import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose

import anydiff as ad
from anydiff import layers
from anydiff.layers import BatchNorm, Layer, Linear, Sequential

X = np.random.default_rng(0).standard_normal((5, 3))


@pytest.fixture
def x():
    return ad.Graph(seed=0, executor="numpy", dtype="float64").placeholder("x", ("batch", 3))


def names(variables):
    return [variable.name for variable in variables]


def affine(layer, values):
    return values @ layer.weight.value.T + layer.bias.value


class Block(Layer):
    def __init__(self, width):
        self.up, self.down = Linear(2 * width, bias=False), Linear(width, bias=False)

    def __call__(self, x):
        return x + self.down(x.graph.math.tanh(self.up(x)))


class Model(Layer):
    def __init__(self):
        self.blocks = []
        for _ in range(2):
            self.blocks.append(Block(3))
        self.heads = {"mean": (Linear(1, bias=False, name="only"),)}

    def encode(self, x):
        return self.blocks[1](self.blocks[0](x))

    def __call__(self, x):
        return self.heads["mean"][0](self.encode(x)) * self.var("gain", x, (), ad.init.Constant(2))


OF_MODEL = ["gain", *(f"blocks.{n}.{part}.weight" for n in "01" for part in ("up", "down")), "heads.mean.only.weight"]


def test_names_come_from_attributes_and_positions(x):
    sd, first, second, third = x.graph, Model(), Model(name="second"), Model(name="third")
    first(x), second(x)
    with sd.name_scope("outer"):
        third.encode(x), third(x)
    for model, stem in [(first, ""), (second, "second."), (third, "outer/third.")]:
        assert names(model.weights) == [stem + name for name in OF_MODEL]
    assert len(sd.variables("variable")) == 18 and repr(second) == '<Model "second", 76 numbers in 6 weights>'


def test_a_second_call_shares_the_weights_in_any_scope(x):
    layer = Linear(3)
    once = layer(x)
    with x.graph.name_scope("other"):
        twice = layer(once)
    assert names(x.graph.variables("variable")) == names(layer.weights) == ["weight", "bias"]
    assert_allclose(twice.eval({x: X}), affine(layer, affine(layer, X)))


def test_unnamed_layers_never_share_by_accident(x):
    models = [Linear(3), Linear(3), Linear(3), Sequential(abs, Linear(2)), Sequential(Linear(2), Linear(2)), Block(3)]
    for model in models:
        model(x)
    first = ["weight", "linear_1.weight", "linear_2.weight", "1.weight", "sequential_1.0.weight", "up.weight"]
    assert [model.weights[0].name for model in models] == first
    assert not np.array_equal(models[0].weight.value, models[1].weight.value)


def test_a_reusing_scope_shares_by_name(x):
    with x.graph.name_scope("critic", reuse=True):
        assert_allclose(*(Block(3, name="block")(x).eval({x: X}) for _ in range(2)))
        Linear(3)(x)
        with pytest.raises(ad.ArgumentError, match="give it a name="):
            Linear(3)(x)


def test_building_again_says_what_to_do_in_one_line(x):
    model = Model(name="model")
    model(x)
    for again, advice in [
        (lambda: Model(name="model")(x), r'"model.blocks.0.up.weight" is taken; start a new ad.Graph\(\)'),
        (lambda: model(ad.Graph().placeholder("x", (1, 3))), "another graph; make the layers again"),
    ]:
        with pytest.raises(ad.ArgumentError, match=advice) as caught:
            again()
        assert "\n" not in str(caught.value)


def test_layers_that_come_later_are_named_and_listed(x):
    class Growing(Layer):
        def __init__(self):
            super().__init__(name="growing")
            self.parts = []

        def __call__(self, x):
            if not hasattr(self, "skip"):
                self.skip = Linear(x.shape[-1], bias=False)
            return self.skip(x) + self.parts[0](x)

    model = Growing()
    model.parts.append(Linear(3, bias=False))
    model.parts[0].owner = model  # a circle
    model(x), model(x)
    assert names(model.weights) == ["growing.parts.0.weight", "growing.skip.weight"]


def test_a_dataclass_and_a_subclass_are_layers(x):
    @dataclasses.dataclass
    class Pair(Layer):
        a: Layer
        b: Layer

        def __call__(self, x):
            return self.a(x) + self.b(x)

    class Doubled(Linear):
        def __call__(self, x):
            return 2 * super().__call__(x)

    shared = layers.weight_norm(Doubled(3, bias=False), legacy=True)
    pair = Pair(shared, shared, name="pair")
    assert_allclose(pair(x).eval({x: X}), 4 * X @ shared.weight_v.value.T)
    assert names(pair.weights) == ["pair.a.weight_v", "pair.a.weight_g"]


def test_a_weight_that_is_assigned_is_tied():
    tokens, table, head = ad.Graph().placeholder("tokens", (2,), "int64"), layers.Embedding(4, 3), Linear(4, bias=False)
    rows, head.weight = table(tokens), table.weight
    expected = table.weight.value[[3, 1]] @ table.weight.value.T
    assert_allclose(head(rows).eval({tokens: [3, 1]}), expected, rtol=1e-5)
    assert names(Sequential(table, head).weights) == ["weight"]


def test_weights_are_the_trainable_ones_and_have_the_wider_dtype():
    sd, model = ad.Graph(), Sequential({"linear": Linear(2), "norm": BatchNorm()})
    model(sd.placeholder("x", (4, 3), "float64"))
    sd.convert_to_constant(model.linear.bias)
    assert names(model.weights) == ["linear.weight", "norm.weight", "norm.bias"]
    assert names(model.states) == ["norm.running_mean", "norm.running_var"]
    narrow = Linear(2)
    narrow(sd.zeros((1, 3), "float16"))
    assert {v.dtype.name for v in model.weights + model.states} == {"float64"} and narrow.weight.dtype == "float32"


def test_a_slice_of_a_sequence_keeps_the_names(x):
    model = Sequential(Linear(3), abs, Linear(2, bias=False), name="net")
    y = model[2:](model[:2](x))
    assert names(model.weights) == ["net.0.weight", "net.0.bias", "net.2.weight"] and len(model) == 3
    assert_allclose(y.eval({x: X}), abs(affine(model[0], X)) @ model[-1].weight.value.T)


@pytest.mark.parametrize("kind", ["scan", "scan traced twice", "branch", "while"])
def test_a_first_call_inside_a_body(sd, kind):
    x, layer = sd.placeholder("x", (5, 3), "float64"), Linear(3)
    y = {
        "scan": lambda: sd.scan(lambda _, row: (None, layer(row)), None, x)[1],
        "scan traced twice": lambda: sd.scan(lambda total, row: (total + row.sum(), layer(row)), 0, x)[1],
        "branch": lambda: sd.if_cond(x[0, 0] > 0, lambda: layer(x), lambda: -layer(x)),
        "while": lambda: sd.while_loop(lambda n, _: n < 1, lambda n, h: (n + 1, layer(h)), (0, x))[1],
    }[kind]()
    assert names(sd.variables("variable")) == names(layer.weights) == ["weight", "bias"]
    before = affine(layer, X)
    assert_allclose(y.eval({x: X}), before)
    sd.train_step(y.sum() + layer(x).sum(), ad.Sgd(0.1))({x: X})
    assert_allclose(y.eval({x: X}), before - 0.2 * (X @ X.sum(0) + 5)[:, None])


def test_states_that_are_made_inside_a_loop_are_kept_up(x):
    sd, norm = x.graph, BatchNorm(momentum=0.5)
    _, y = sd.scan(lambda _, scale: (None, norm(scale * x)), None, sd.as_variable([1, 2], "float64"))
    sd.train_step(y.sum(), ad.Sgd(0.1))({x: X})
    assert_allclose(norm.running_mean.value, (0.25 + 0.5 * 2) * X.mean(0))


def test_a_call_that_fails_leaves_nothing(x):
    model, before = Sequential(Linear(4), layers.GroupNorm(3)), list(x.graph)
    with pytest.raises(ad.ShapeError, match="must divide"):
        model(x)
    assert list(x.graph) == before and not model.weights
    setattr(model, "1", layers.GroupNorm(2))
    model(ad.Graph().placeholder("x", (1, 7)))
    assert model[0].weight.shape == (4, 7) and len(model.weights) == 4


def test_copies_have_weights_of_their_own(x):
    block = Block(3)
    template = Sequential(block)
    model = Sequential(*(copy.deepcopy(template[0]) for _ in range(2)))
    y = model(x)
    assert names(model.weights) == [f"{n}.{part}.weight" for n in "01" for part in ("up", "down")] and not block.weights
    twin, twin_x = pickle.loads(pickle.dumps((model, x)))
    assert twin_x.graph is not x.graph and names(twin.weights) == names(model.weights)
    assert_allclose(twin(twin_x).eval({"x": X}), y.eval({x: X}))


def test_an_initialiser_is_told_the_fans():
    sd = ad.Graph(seed=0)
    for layer, shape, fan_in in [
        (Linear(400, init=ad.init.He()), (1, 20), 20),
        (layers.Conv1d(400, 3, groups=2, init=ad.init.He()), (1, 20, 3), 30),
        (layers.ConvTranspose1d(400, 3, groups=2, init=ad.init.He()), (1, 20, 3), 30),
    ]:
        layers.weight_norm(layer, legacy=True)(sd.zeros(shape))
        assert layer.weight_v.value.var() == pytest.approx(2 / fan_in, rel=0.05)
        assert np.square(layer.weight_g.value).sum() == pytest.approx(np.square(layer.weight_v.value).sum(), rel=1e-4)


@pytest.mark.parametrize("init", [0, np.ones(2), ad.init.Xavier])
def test_what_is_no_initialiser_is_refused(init):
    for make in (Linear, functools.partial(layers.Conv1d, 2), functools.partial(layers.Embedding, 2)):
        with pytest.raises(ad.ArgumentError, match="init must be an initialiser"):
            make(2, init=init)
    with pytest.raises(ad.ArgumentError, match="bias_init must be an initialiser"):
        Linear(2, bias_init=init)


def test_a_first_call_inside_vmap_gives_gradients_for_each_example(x):
    sd, layer = x.graph, Linear(2)
    slopes = sd.vmap(lambda row: sd.grad((layer(row) ** 2).sum() / 2, layer.weight))(x)
    outputs = X @ layer.weight.value.T + layer.bias.value
    assert_allclose(slopes.eval({x: X}), outputs[:, :, None] * X[:, None])


def test_spectral_norm_starts_at_a_norm_of_one(x):
    y = layers.spectral_norm(Linear(4, bias=False))(x)
    assert np.linalg.norm(y.eval({x: np.eye(3)}), 2) == pytest.approx(1, abs=1e-3)


def test_a_model_is_saved_and_exported(tmp_path):
    sd = ad.Graph(seed=0, executor="numpy")
    tokens, feeds = sd.placeholder("tokens", ("batch", 4), "int64"), {"tokens": np.array([[0, 1, 4, 1], [3, 3, 2, 0]])}
    model = Sequential(
        layers.Embedding(5, 4, max_norm=1.0),
        layers.TransformerBlock(2, dim_feedforward=3),
        layers.InstanceNorm(track_running_stats=True),
        layers.spectral_norm(Linear(2)),
    )
    y = model(tokens).rename("y")
    step = sd.train_step((y**2).mean(), ad.Sgd(0.1, accumulate=2))
    step(feeds)
    sd.save(tmp_path / "model")
    loaded = ad.load(tmp_path / "model", "numpy")
    assert [step(feeds).loss for _ in range(3)] == [loaded.steps["step"](feeds).loss for _ in range(3)]
    session = onnxruntime.InferenceSession(sd.to_onnx(outputs=y).SerializeToString())
    assert_allclose(session.run(None, feeds)[0], loaded["y"].eval(feeds), atol=1e-5)


def wrapped_late(x):
    layer = Linear(2)
    layer(x)
    layers.weight_norm(layer)


def attending(x, **masks):
    return layers.MultiHeadAttention(1)(x[None], **masks)


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda x: Linear(3, 4), ad.ArgumentError, "finds the input's size"),
        (lambda x: layers.Conv2d(3, 16, 3), ad.ArgumentError, r"takes \(out_channels, kernel_size, stride="),
        (lambda x: BatchNorm(eps=0.1), ad.ArgumentError, "epsilon="),
        (lambda x: Linear(0), ad.ArgumentError, "out_features"),
        (lambda x: Linear(2, name=""), ad.ArgumentError, "name must be"),
        (lambda x: Linear(2)(X), ad.ArgumentError, "Linear: its input must be a variable"),
        (lambda x: Linear(2, name="a")(x.T), ad.ShapeError, 'Linear "a": its weights depend on axis -1'),
        (lambda x: Sequential(*[Linear(2)] * 2)(x), ad.ShapeError, r'Linear "0": .* needs a weight of shape \[2, 2\]'),
        (lambda x: Sequential([Linear(2)]), ad.ArgumentError, r"put a \*"),
        (lambda x: Sequential(BatchNorm), ad.ArgumentError, "item 0"),
        (lambda x: Sequential(lambda x: Linear(2)(x))(x), ad.ArgumentError, "keep it in an attribute"),
        (lambda x: Layer()(x), ad.ArgumentError, "needs a method __call__"),
        (lambda x: Linear(2).weight, AttributeError, "first call"),
        (lambda x: layers.weight_norm(Linear(2), "weigth")(x), ad.ArgumentError, "no weight 'weigth'"),
        (lambda x: layers.spectral_norm(Sequential(Linear(2)))(x), ad.ArgumentError, "no weight 'weight'"),
        (wrapped_late, ad.ArgumentError, "before its first call"),
        (lambda x: layers.LSTM(2)(x[None], x), ad.ArgumentError, r"pair \(h, c\)"),
        (lambda x: layers.MultiHeadAttention(2)(x), ad.ShapeError, "must divide the 3 features"),
        (lambda x: attending(x, mask=np.ones((1, 5, 5))), ad.ShapeError, "an axis for the heads"),
        (lambda x: attending(x, key_padding_mask=np.ones((1, 5), int)), ad.DTypeError, "must be bool"),
        (lambda x: layers.TransformerBlock(1)(x, x), ad.ArgumentError, "cross_attention"),
    ],
)
def test_mistakes_are_named(x, build, error, message):
    with pytest.raises(error, match=message):
        build(x)


def test_attention_drops_its_weights_in_training(sd):
    q, v = sd.var("q", np.zeros((1, 200, 1))), sd.var("v", np.eye(200))
    y = sd.nn.dot_product_attention(q, q, v, dropout_p=0.25)
    assert_allclose(y.eval(), 1 / 200)
    dropped, gradient = sd.output(None, y, sd.grad(y, v), training=True).values()
    assert (dropped == 0).mean() == pytest.approx(0.25, abs=0.01)
    assert_allclose(dropped[dropped != 0], 1 / 200 / 0.75)
    assert_allclose(gradient[:, 0], dropped[0].sum(0))  # of the same draw


@pytest.mark.parametrize(
    "make",
    [
        lambda p: layers.Dropout(p),
        lambda p: layers.MultiHeadAttention(1, dropout=p),
        lambda p: layers.TransformerBlock(1, dim_feedforward=2, dropout=p),
        lambda p: Sequential(layers.GRU(2, num_layers=2, dropout=p), lambda results: results[0]),
    ],
)
def test_layers_drop_only_in_training(make):
    plain, dropping = (
        make(p)(ad.Graph(seed=0, executor="numpy").as_variable(X[:, None].repeat(2, 1))) for p in (0, 0.5)
    )
    assert_allclose(dropping.eval(), plain.eval(training=True))
    assert not np.allclose(dropping.eval(training=True), plain.eval())


def test_instance_norm_keeps_running_statistics(sd):
    x, norm = (
        sd.placeholder("x", ("batch", 1, 2)),
        layers.InstanceNorm(affine=True, track_running_stats=True, momentum=0.5),
    )
    y = norm(x)
    step = sd.train_step(y.sum(), ad.Sgd(0))
    step({x: [[[0, 2]], [[3, 7]]]}), step({x: np.zeros((0, 1, 2))})
    assert (norm.running_mean.value, norm.running_var.value) == (1.5, 3)  # halfway to (1 + 5) / 2, and to (2 + 8) / 2
    assert_allclose(y.eval({x: [[[1.5, 4.5]]]}), [[[0, 3**0.5]]], rtol=1e-5)
    assert_allclose(y.eval({x: [[[1.5, 4.5]]]}, training=True), [[[-1, 1]]], rtol=1e-5)


def test_a_step_stores_the_rows_that_max_norm_scaled(sd):
    table = sd.var("table", np.array([[3.0, 4], [6, 8], [0.3, 0.4]]))
    rows = sd.nn.embedding(np.array([0, 2, 0]), table, max_norm=1.0)
    assert_allclose(rows.eval(), [[0.6, 0.8], [0.3, 0.4], [0.6, 0.8]])
    sd.train_step(rows.sum(), ad.Sgd(0.1))()
    assert_allclose(table.value, [[0.4, 0.6], [6, 8], [0.2, 0.3]])
