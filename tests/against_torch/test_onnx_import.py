"""Models from both of PyTorch's exporters, with their default settings, import with its outputs and gradients."""

import copy
import functools
import io
import math
import warnings

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import anydiff as ad
import anydiff.backend
from tests.serialization.models import on_onnxruntime

EXPORTERS = pytest.mark.parametrize("dynamo", [False, True], ids=["traced", "dynamo"])


class Convolutional(nn.Module):
    """Its fresh norms are all equal, and one is applied twice. None follows a convolution, which would absorb it."""

    def __init__(self):
        super().__init__()
        self.register_buffer("mean", torch.tensor([0.4, 0.5]).reshape(2, 1, 1))
        self.first, self.second = nn.Conv2d(2, 4, 3, padding=1), nn.Conv2d(4, 4, 3, padding=1, bias=False)
        self.once, self.twice, self.bare = nn.BatchNorm2d(4), nn.BatchNorm2d(4), nn.BatchNorm2d(4, affine=False)
        self.groups, self.other_groups, self.instance = nn.GroupNorm(2, 4), nn.GroupNorm(2, 4), nn.InstanceNorm2d(4)
        self.gain = nn.Parameter(torch.ones(4, 1, 1))
        self.prelu, self.dropout, self.head = nn.PReLU(), nn.Dropout(0.3), nn.Linear(4, 3)

    def forward(self, x):
        h = self.once(self.first((x - self.mean) / 2).relu())
        h = self.twice(h + self.gain * self.second(self.groups(self.twice(h.tanh()))))
        h = self.groups(self.prelu(h)) + self.other_groups(self.bare(h.sin())) * self.instance(h)
        return self.head(self.dropout(h.amax((2, 3))))

    @staticmethod
    def input(batch, length):
        return torch.randn(batch, 2, 4, length)


class Recurrent(nn.Module):
    """Its layers lie side by side, since the newer exporter fixes the length of what a layer gives the next."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 4, num_layers=2, bidirectional=True, batch_first=True)
        self.gru = nn.GRU(3, 5, batch_first=True)
        self.head = nn.Linear(17, 1)
        for name, bias in self.lstm.named_parameters():
            if "bias" in name:
                nn.init.zeros_(bias)

    def forward(self, x):
        y, (_, cells) = self.lstm(x)
        return self.head(torch.cat([y.sum(1), cells[0], self.gru(x)[1][0]], 1))

    @staticmethod
    def input(batch, length):
        return torch.randn(batch, length, 3)


class Attending(nn.Module):
    """Its two encoder layers are copies of each other, as in `nn.TransformerEncoder`."""

    def __init__(self):
        super().__init__()
        self.embedding, self.positions = nn.Embedding(11, 8), nn.Parameter(torch.zeros(1, 16, 8))
        layer = nn.TransformerEncoderLayer(8, 2, 12, batch_first=True, activation="gelu")
        self.attention, self.norm, self.head = (
            nn.MultiheadAttention(8, 2, batch_first=True),
            nn.LayerNorm(8),
            nn.Linear(8, 3),
        )
        self.layers = nn.ModuleList([layer, copy.deepcopy(layer)])
        self.temperature = nn.Parameter(torch.tensor(0.7))
        self.register_buffer("causal", torch.full((16, 16), -math.inf).triu(1))
        self.register_buffer("visible", torch.ones(16, 16).tril())
        angles = torch.arange(16.0)[:, None] / 10 ** torch.arange(4.0)
        self.register_buffer("waves", torch.cat([angles.sin(), angles.cos()], 1))

    def forward(self, x):
        length = x.shape[1]
        h = self.embedding(x) * math.sqrt(8) + self.positions[:, :length] + self.waves[:length]
        for layer in self.layers:
            h = layer(h, self.causal[:length, :length])
        h = h + self.attention(h, h, h, attn_mask=self.visible[:length, :length] == 0)[0]
        return self.head(self.norm(h)) * self.temperature + 0.7

    @staticmethod
    def input(batch, length):
        return torch.randint(11, (batch, length))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.project, self.scale = nn.LayerNorm(6), nn.Linear(6, 24), nn.Parameter(torch.tensor([0.5]))

    def forward(self, x):
        q, k, v = self.project(self.norm(x)).reshape(x.shape[0], x.shape[1], 6, 4).transpose(1, 2).chunk(3, 1)
        return nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True) * self.scale

    @staticmethod
    def input(batch, length):
        return torch.randn(batch, length, 6)


class Tied(nn.Module):
    """Its head is its embedding, its blocks are fresh copies, and one layer is called twice."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(11, 4), nn.Linear(4, 11, bias=False)
        self.head.weight = self.embedding.weight
        block = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4, bias=False))
        self.blocks = nn.ModuleList([block, copy.deepcopy(block)])
        self.parts = nn.ModuleDict({"inner": nn.Sequential(nn.Linear(4, 4, bias=False), nn.LayerNorm(4))})
        self.eye, self.fc_1, self.fc_2 = (nn.Linear(4, 4, bias=False) for _ in range(3))
        nn.init.eye_(self.eye.weight)
        self.down = nn.Linear(4, 3)
        self.register_buffer("std", torch.rand(4) + 1)

    def forward(self, x):
        h = self.embedding(x) / self.std
        for block in self.blocks:
            h = h + block(h)
        h = self.eye(self.fc_2(self.fc_1(self.eye(self.parts["inner"](h)))))
        return self.head(h + self.down(h.sum(1)).sum())

    input = staticmethod(Attending.input)


class Folding(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.norm = nn.Conv2d(2, 4, 1), nn.BatchNorm2d(4)
        self.bare, self.fresh, self.last = nn.Conv2d(4, 4, 1, bias=False), nn.BatchNorm2d(4), nn.Conv2d(4, 2, 1)
        self.norm.running_var += 3
        nn.init.zeros_(self.last.bias)

    def forward(self, x):
        return self.last(self.fresh(self.bare(self.norm(self.conv(x)).relu())))

    input = staticmethod(Convolutional.input)


def export(model, dynamo, **options):
    with warnings.catch_warnings(action="ignore"):
        return _export(model, dynamo, **options)


def _export(model, dynamo, **options):
    x = model.input(3, 5)
    axes = {0: "batch", x.shape.index(5): "length"}
    if dynamo:
        options["opset_version"] = 23 if isinstance(model, Decoder) else None  # which has Attention
        return torch.onnx.export(
            model, (x,), input_names=["x"], dynamic_shapes=(axes,), verbose=False, **options
        ).model_proto
    file = io.BytesIO()
    torch.onnx.export(model, (x,), file, dynamo=False, input_names=["x"], dynamic_axes={"x": axes}, **options)
    return onnx.load_from_string(file.getvalue())


@functools.cache
def exported(kind, dynamo, is_trained):
    torch.manual_seed(0)
    model = kind().eval()
    if is_trained:
        for name, tensor in model.state_dict().items():
            if name in dict(model.named_parameters()) or "running" in name:
                tensor += torch.rand_like(tensor) / 4
    return model, export(model, dynamo)


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=1e-4, atol=1e-5 * np.abs(theirs).max(), strict=True)


def assert_has_parameters(sd, parameters):
    assert {weight.name for weight in sd.variables("variable")} == set(parameters)
    for name, parameter in parameters.items():
        np.testing.assert_array_equal(sd[name].value, parameter.detach().numpy(), name, strict=True)


@EXPORTERS
@pytest.mark.parametrize(
    ("kind", "is_trained"),
    [(Convolutional, True), *((kind, False) for kind in (Convolutional, Recurrent, Attending, Decoder, Tied))],
)
def test_outputs_and_the_gradient_of_every_parameter(kind, is_trained, dynamo):
    model, proto = exported(kind, dynamo, is_trained)
    sd = ad.from_onnx(proto, "numpy")
    (y,), parameters = sd.outputs, dict(model.named_parameters())
    assert_has_parameters(sd, parameters)
    gradients = sd.grad(sd.math.sin(y).sum(), list(parameters))
    for batch, length in ((2, 7), (4, 3)):
        # The older exporter writes the length that it saw into nn.MultiheadAttention's reshapes.
        x = model.input(batch, 5 if kind is Attending and not dynamo else length)
        results, expected = sd.output({"x": x.numpy()}, [y, *gradients]), model(x)
        assert_close(results[y], expected.detach().numpy())
        theirs = torch.autograd.grad(expected.sin().sum(), list(parameters.values()))
        assert_close(*(np.concatenate([np.ravel(g) for g in group]) for group in (map(results.get, gradients), theirs)))


@EXPORTERS
def test_buffers_stay_constants(dynamo):
    sd = ad.from_onnx(exported(Attending, dynamo, False)[1], "numpy")
    assert {sd[name].kind for name in ("causal", "visible", "waves")} == {"constant"}
    assert sd["temperature"].kind == "variable"
    assert not sd.variables("state")


@EXPORTERS
@pytest.mark.parametrize("is_trained", [False, True])
def test_a_step_trains_with_the_batch_s_statistics_and_moves_the_running_ones(is_trained, dynamo):
    model, proto = exported(Convolutional, dynamo, is_trained)
    model = copy.deepcopy(model).train()
    model.dropout.eval()  # both exporters leave it out of a model in evaluation mode
    sd = ad.from_onnx(proto, "numpy")
    norms = ("once", "twice", "bare")
    assert {state.name for state in sd.variables("state")} == {
        f"{n}.running_{s}" for n in norms for s in ("mean", "var")
    }
    x = model.input(3, 6)
    loss = sd.train_step(sd.math.sin(sd.outputs[0]).sum(), ad.Sgd(0.1))({"x": x.numpy()}).loss
    before = {norm: getattr(model, norm).running_var.numpy().copy() for norm in norms}
    assert loss == pytest.approx(model(x).sin().sum().item(), rel=1e-4)
    count = x[:, 0].numel()
    for norm in norms:
        assert_close(sd[f"{norm}.running_mean"].value, getattr(model, norm).running_mean.numpy())
        kept = before[norm] * (0.81 if norm == "twice" else 0.9)  # ONNX follows the biased variance
        added = (getattr(model, norm).running_var.numpy() - kept) * (count - 1) / count
        assert_close(sd[f"{norm}.running_var"].value, kept + added)


def in_training_mode(model, dynamo):
    options = {} if dynamo else {"training": torch.onnx.TrainingMode.TRAINING}
    return export(copy.deepcopy(model).train(), dynamo, **options)


@EXPORTERS
def test_a_model_exported_in_training_mode_drops_only_while_it_trains(dynamo):
    torch.manual_seed(0)
    model = Convolutional()
    model.head = nn.Identity()
    proto, x = in_training_mode(model, dynamo), model.input(200, 3)
    sd = ad.from_onnx(proto, "numpy")
    (y,), feeds = sd.outputs, {"x": x.numpy()}
    state = {name: torch.tensor(sd[name].value) for name in model.state_dict() if name in sd}
    model.load_state_dict(state, strict=False)  # tracing in training mode moves the statistics
    expected = model.eval()(x).detach().numpy()
    assert_close(y.eval(feeds), expected)
    assert_close(on_onnxruntime(sd.to_onnx(), feeds)[0], expected)
    model.train().dropout.eval()
    dropped = sd.output(feeds, y, training=True)[y]
    assert (dropped == 0).mean() == pytest.approx(0.3, abs=0.06)
    assert_close(dropped, np.where(dropped == 0, 0, model(x).detach().numpy() / 0.7))
    assert (anydiff.backend.run_model(proto, feeds)[0] == 0).mean() == pytest.approx(0.3, abs=0.06)


class DropPath(nn.Module):
    def forward(self, x):
        return x.div(0.8) * (0.8 + torch.rand(x.shape[0], 1, 1, 1)).floor() if self.training else x


def test_modules_that_export_as_arithmetic_on_a_draw_drop_only_while_they_train():
    model = nn.Sequential(nn.BatchNorm2d(2, track_running_stats=False), nn.Dropout2d(0.5), DropPath())
    model.input = Convolutional.input
    sd, x = ad.from_onnx(in_training_mode(model, True), "numpy", seed=0), model.input(200, 3) + 3
    (y,), feeds = sd.outputs, {"x": x.numpy()}
    assert_close(y.eval(feeds), model.eval()(x).detach().numpy())
    assert (sd.output(feeds, y, training=True)[y] == 0).mean() == pytest.approx(0.6, abs=0.07)


def test_a_weight_whose_module_cannot_be_told_gets_no_other_s_name():
    class Twice(nn.Module):
        def __init__(self):
            super().__init__()
            self.fc, self.inner = nn.Linear(3, 3, bias=False), nn.ModuleDict({"fc": nn.Linear(3, 3, bias=False)})

        def forward(self, x):
            return self.fc(self.inner["fc"](x))

        input = staticmethod(Recurrent.input)

    weights = ad.from_onnx(export(Twice(), False)).variables("variable")
    assert [weight.name[:12] for weight in weights] == ["onnx::MatMul"] * 2


@EXPORTERS
def test_a_folded_weight_does_not_pass_for_the_original(dynamo):
    model, proto = exported(Folding, dynamo, False)
    sd, x = ad.from_onnx(proto, "numpy"), model.input(2, 3)
    folded = {f"{layer}.folded_{what}" for layer in ("conv", "bare") for what in ("weight", "bias")}
    assert {weight.name for weight in sd.variables("variable")} == folded | {"last.weight", "last.bias"}
    sd.set_values({name: tensor.numpy() for name, tensor in model.state_dict().items()}, strict=False)
    assert_close(sd.outputs[0].eval({"x": x.numpy()}), model(x).detach().numpy())


@EXPORTERS
def test_a_tied_weight_answers_to_both_its_names(dynamo):
    model, proto = exported(Tied, dynamo, False)
    np.testing.assert_array_equal(ad.from_onnx(proto)["head.weight"].eval(), model.head.weight.detach())


def test_the_newer_exporter_tells_which_row_is_padding():
    model = nn.Sequential(nn.Embedding(11, 2, padding_idx=3))
    model.input = Attending.input
    sd = ad.from_onnx(export(model.eval(), True), "numpy")
    gradient = sd.grad(sd.outputs[0].sum(), "0.weight").eval({"x": [[2, 3, 3, 4]]})
    np.testing.assert_array_equal(gradient[2:5], [[1, 1], [0, 0], [1, 1]])


class Offset(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(3))

    def forward(self, x):
        return (x * (1 + self.weight)).sin()


def test_what_the_newer_exporter_computes_from_a_parameter_has_its_gradient():
    class Classifying(nn.Module):
        def __init__(self):
            super().__init__()
            self.token, self.first, self.second = nn.Parameter(torch.randn(1, 1, 3)), Offset(), Offset()

        def forward(self, x):
            return self.second(self.first(self.first(torch.cat([self.token.expand(len(x), -1, -1), x], 1))))

    torch.manual_seed(0)
    model, x = Classifying().eval(), torch.randn(4, 2, 3)
    with warnings.catch_warnings(action="ignore"):
        sd = ad.from_onnx(torch.onnx.export(model, (x,), verbose=False).model_proto, "numpy")
    names = ["token", "first.folded_weight", "second.folded_weight"]
    assert {weight.name for weight in sd.variables("variable")} == set(names)
    theirs = torch.autograd.grad(model(x).sum(), list(model.parameters()))
    for ours, expected in zip(sd.grad(sd.outputs[0], names), theirs, strict=True):
        assert_close(ours.eval({"x": x.numpy()}), expected.numpy())
