"""`ad.layers` against `torch.nn`, from one state dict."""

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy import stats
from torch import nn
from torch.nn.utils import parametrizations

import anydiff as ad
from anydiff import layers
from anydiff.ir import trees

generator = np.random.default_rng(0)
PADDING = np.array([[False, False, False, True], [False, True, False, False]])
HIDDEN = np.triu(np.ones((4, 4), bool), 2)
BIASES = generator.standard_normal((4, 4))
TOKENS = np.array([[0, 3, 3], [2, 0, 1]])
LENGTHS = [2, 4, 1]


def packed(module, x):
    y, state = module(nn.utils.rnn.pack_padded_sequence(x, LENGTHS, enforce_sorted=False))
    return nn.utils.rnn.pad_packed_sequence(y)[0], state


def attention(*args, **settings):
    return nn.MultiheadAttention(*args, batch_first=True, **settings)


def case(ours, theirs, *inputs, our_call=None, their_call=None):
    return ours, theirs, inputs, our_call or (lambda layer, *xs: layer(*xs)), their_call or (lambda m, *xs: m(*xs))


def each_conv(rank, transposed, **settings):
    kind = f"Conv{'Transpose' * transposed}{rank}d"
    kernel = (3, 2, 1)[:rank]
    return case(
        lambda: getattr(layers, kind)(6, kernel, **settings),
        lambda: getattr(nn, kind)(4, 6, kernel, **settings),
        (2, 4, *(5, 4, 3)[:rank]),
    )


class OurBlock(layers.Layer):
    def __init__(self, width):
        self.norm, self.up, self.down = layers.LayerNorm(), layers.Linear(4 * width), layers.Linear(width)

    def __call__(self, x):
        return x + self.down(x.graph.nn.gelu(self.up(self.norm(x))))


class TheirBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.norm, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        return x + self.down(nn.functional.gelu(self.up(self.norm(x))))


class OurModel(layers.Layer):
    def __init__(self):
        self.table, self.blocks = layers.Embedding(5, 3, max_norm=1.0), [OurBlock(3), OurBlock(3)]
        self.heads = {"first": layers.Linear(2)}

    def __call__(self, tokens):
        h = self.table(tokens)
        for block in [*self.blocks, self.blocks[0]]:
            h = block(h)
        return self.heads["first"](h)


class TheirModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.blocks = nn.Embedding(5, 3, max_norm=1.0), nn.ModuleList([TheirBlock(3), TheirBlock(3)])
        self.heads = nn.ModuleDict({"first": nn.Linear(3, 2)})

    def forward(self, tokens):
        h = self.table(tokens)
        for block in [*self.blocks, self.blocks[0]]:
            h = block(h)
        return self.heads["first"](h)


BLOCK = {"dim_feedforward": 5, "dropout": 0.0}
STACK = {"num_layers": 2, "bidirectional": True}
TRACKING = {"affine": True, "track_running_stats": True, "momentum": 0.3}
CASES = {
    "linear": case(lambda: layers.Linear(3), lambda: nn.Linear(4, 3), (2, 5, 4)),
    "linear without bias": case(lambda: layers.Linear(3, bias=False), lambda: nn.Linear(4, 3, bias=False), (2, 4)),
    **{f"conv{n}d": each_conv(n, False, stride=2, padding=1, groups=2) for n in (1, 2, 3)},
    **{f"deconv{n}d": each_conv(n, True, stride=2, padding=1, output_padding=1, groups=2) for n in (1, 2, 3)},
    **{
        f"conv {mode}": each_conv(2, False, padding="same", padding_mode=mode, bias=False)
        for mode in ("reflect", "replicate", "circular")
    },
    "conv dilated": each_conv(1, False, dilation=2, padding="same"),
    "batch norm": case(lambda: layers.BatchNorm(momentum=0.3), lambda: nn.BatchNorm2d(3, momentum=0.3), (4, 3, 2, 2)),
    "batch norm of rows": case(
        lambda: layers.BatchNorm(affine=False, epsilon=0.1), lambda: nn.BatchNorm1d(3, 0.1, affine=False), (5, 3)
    ),
    "batch norm untracked": case(
        lambda: layers.BatchNorm(track_running_stats=False),
        lambda: nn.BatchNorm1d(3, track_running_stats=False),
        (5, 3),
    ),
    "instance norm": case(layers.InstanceNorm, lambda: nn.InstanceNorm2d(3), (2, 3, 2, 3)),
    "instance norm tracked": case(
        lambda: layers.InstanceNorm(**TRACKING), lambda: nn.InstanceNorm2d(3, **TRACKING), (4, 3, 2, 3)
    ),
    "group norm": case(lambda: layers.GroupNorm(2), lambda: nn.GroupNorm(2, 6), (2, 6, 3)),
    "layer norm": case(layers.LayerNorm, lambda: nn.LayerNorm(4), (2, 3, 4)),
    "layer norm of two axes": case(
        lambda: layers.LayerNorm(axis=(-1, -2), bias=False), lambda: nn.LayerNorm((3, 4), bias=False), (2, 3, 4)
    ),
    "rms norm": case(layers.RmsNorm, lambda: nn.RMSNorm(4), (2, 3, 4)),
    "embedding": case(lambda: layers.Embedding(5, 3, -2), lambda: nn.Embedding(5, 3, -2), TOKENS),
    "embedding max_norm": case(
        lambda: layers.Embedding(5, 3, 0, 1.5, 1.0), lambda: nn.Embedding(5, 3, 0, 1.5, 1.0), TOKENS
    ),
    "embedding max_norm in a scan": case(
        lambda: layers.Embedding(5, 3, max_norm=0.5),
        lambda: nn.Embedding(5, 3, max_norm=0.5),
        TOKENS,
        our_call=lambda layer, tokens: tokens.graph.scan(lambda _, row: (None, layer(row)), None, tokens)[1],
    ),
    "lstm": case(lambda: layers.LSTM(3, **STACK), lambda: nn.LSTM(2, 3, **STACK), (4, 3, 2)),
    "lstm from a state": case(
        lambda: layers.LSTM(3, batch_first=True, **STACK),
        lambda: nn.LSTM(2, 3, batch_first=True, **STACK),
        *[(2, 3, 2), (4, 2, 3), (4, 2, 3)],
        our_call=lambda layer, x, *state: layer(x, state),
        their_call=lambda layer, x, *state: layer(x, state),
    ),
    "gru": case(lambda: layers.GRU(3, **STACK), lambda: nn.GRU(2, 3, **STACK), (4, 3, 2), (4, 3, 3)),
    "gru of packed sequences": case(
        lambda: layers.GRU(3, bias=False, **STACK),
        lambda: nn.GRU(2, 3, bias=False, **STACK),
        (4, 3, 2),
        our_call=lambda layer, x: layer(x, lengths=LENGTHS),
        their_call=packed,
    ),
    "rnn": case(lambda: layers.RNN(3, nonlinearity="relu"), lambda: nn.RNN(2, 3, nonlinearity="relu"), (4, 3, 2)),
    "attention": case(
        lambda: layers.MultiHeadAttention(2),
        lambda: attention(6, 2),
        (2, 4, 6),
        our_call=lambda layer, x: layer(x, mask=~HIDDEN, key_padding_mask=PADDING),
        their_call=lambda m, x: m(x, x, x, torch.tensor(PADDING), attn_mask=torch.tensor(HIDDEN))[0],
    ),
    "attention with biases and padding": case(
        lambda: layers.MultiHeadAttention(2, bias=False),
        lambda: attention(6, 2, bias=False),
        (2, 4, 6),
        our_call=lambda layer, x: layer(x, mask=BIASES, key_padding_mask=PADDING),
        their_call=lambda m, x: m(x, x, x, torch.tensor(np.where(PADDING, -np.inf, 0)), True, torch.tensor(BIASES))[0],
    ),
    "attention across widths, time first": case(
        lambda: layers.MultiHeadAttention(3, batch_first=False),
        lambda: nn.MultiheadAttention(6, 3, kdim=2, vdim=5),
        *[(3, 2, 6), (4, 2, 2), (4, 2, 5)],
        our_call=lambda layer, *xs: layer(*xs, key_padding_mask=PADDING),
        their_call=lambda m, *xs: m(*xs, torch.tensor(PADDING))[0],
    ),
    "encoder": case(
        lambda: layers.TransformerBlock(2, **BLOCK),
        lambda: nn.TransformerEncoderLayer(6, 2, batch_first=True, **BLOCK),
        (2, 4, 6),
        our_call=lambda layer, x: layer(x, key_padding_mask=PADDING),
        their_call=lambda m, x: m(x, src_key_padding_mask=torch.tensor(PADDING)),
    ),
    "decoder": case(
        lambda: layers.TransformerBlock(2, activation="gelu", norm_first=True, cross_attention=True, **BLOCK),
        lambda: nn.TransformerDecoderLayer(6, 2, activation="gelu", norm_first=True, batch_first=True, **BLOCK),
        *[(2, 3, 6), (2, 4, 6)],
        our_call=lambda layer, *xs: layer(*xs, is_causal=True, memory_key_padding_mask=PADDING),
        their_call=lambda m, *xs: m(
            *xs, torch.ones(3, 3).triu(1).bool(), memory_key_padding_mask=torch.tensor(PADDING)
        ),
    ),
    "sequential": case(
        lambda: layers.Sequential(
            layers.Conv2d(4, 3), layers.BatchNorm(), lambda x: x.graph.nn.relu(x).flatten(1), layers.Linear(2)
        ),
        lambda: nn.Sequential(
            nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.Sequential(nn.ReLU(), nn.Flatten()), nn.Linear(16, 2)
        ),
        (3, 1, 4, 4),
    ),
    "a model of one's own": case(OurModel, TheirModel, TOKENS),
    "weight norm": case(
        lambda: layers.weight_norm(layers.Conv1d(3, 2)),
        lambda: parametrizations.weight_norm(nn.Conv1d(2, 3, 2)),
        (2, 2, 4),
    ),
    "weight norm of all, legacy": case(
        lambda: layers.weight_norm(layers.Linear(3), axis=None, legacy=True),
        lambda: nn.utils.weight_norm(nn.Linear(4, 3), dim=None),
        (2, 4),
    ),
    "weight norm of a recurrent weight": case(
        lambda: layers.weight_norm(layers.GRU(3), "weight_hh_l0", 1),
        lambda: parametrizations.weight_norm(nn.GRU(2, 3), "weight_hh_l0", 1),
        (4, 3, 2),
    ),
    "spectral norm": case(
        lambda: layers.spectral_norm(layers.Linear(3)), lambda: parametrizations.spectral_norm(nn.Linear(4, 3)), (2, 4)
    ),
    "spectral norm, transposed": case(
        lambda: layers.spectral_norm(layers.ConvTranspose1d(3, 2), n_power_iterations=2),
        lambda: parametrizations.spectral_norm(nn.ConvTranspose1d(2, 3, 2), n_power_iterations=2),
        (2, 2, 4),
    ),
    "spectral norm, legacy": case(
        lambda: layers.spectral_norm(layers.Conv1d(3, 2), legacy=True),
        lambda: nn.utils.spectral_norm(nn.Conv1d(2, 3, 2)),
        (2, 2, 4),
    ),
}
pytestmark = pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated:FutureWarning")


def state_dict(module):
    return {name: t.numpy().copy() for name, t in module.state_dict().items() if "num_batches_tracked" not in name}


def placeholders(sd, arrays):
    return [sd.placeholder(f"input{n}", array.shape, array.dtype) for n, array in enumerate(arrays)]


@pytest.mark.parametrize("name", CASES)
def test_values_gradients_and_training(name):
    make_ours, make_theirs, given, our_call, their_call = CASES[name]
    torch.manual_seed(0)
    generator, layer, module = np.random.default_rng(1), make_ours(), make_theirs().double()
    for tensor in module.state_dict().values():  # away from ones and zeros, which would hide a mix-up
        tensor += torch.tensor(generator.uniform(0, 0.5, tensor.shape)).to(tensor.dtype)
    arrays = [generator.standard_normal(x) if isinstance(x, tuple) else x for x in given]
    tensors = [torch.tensor(array, requires_grad=array.dtype.kind == "f") for array in arrays]

    sd = ad.Graph(seed=0, executor="numpy", dtype="float64")
    inputs = placeholders(sd, arrays)
    results, feeds = trees.leaves(our_call(layer, *inputs)), dict(zip(inputs, arrays, strict=True))
    sd.set_values(state_dict(module))  # strictly
    seeds = [generator.standard_normal(y.shape) for y in results]
    loss = sum((y * seed).sum() for y, seed in zip(results, seeds, strict=True))

    def their_results():
        found = trees.leaves(their_call(module, *tensors))
        return found, sum((y * torch.tensor(seed)).sum() for y, seed in zip(found, seeds, strict=True))

    parameters = dict(module.named_parameters())
    assert sorted(weight.name for weight in layer.weights) == sorted(parameters)
    moving = {x: t for x, t in zip(inputs, tensors, strict=True) if t.requires_grad}
    moving |= {sd[key]: tensor for key, tensor in parameters.items()}
    ours = results + sd.grad(loss, list(moving))
    for training in (False, True):
        before = {key: torch.tensor(value) for key, value in state_dict(module.train(training)).items()}
        theirs, total = their_results()
        theirs += torch.autograd.grad(total, list(moving.values()))
        found = sd.output(feeds, ours, training=training)
        for variable, tensor in zip(ours, theirs, strict=True):
            assert_allclose(found[variable], tensor.detach().numpy(), rtol=1e-9, atol=1e-10, strict=True)
        module.load_state_dict(before, strict=False)  # only a step changes ours

    if parameters:
        optimizer = torch.optim.SGD(parameters.values(), 0.02, 0.5, weight_decay=0.1)
        step = sd.train_step(loss, ad.Sgd(0.02, 0.5, weight_decay=0.1))
        for _ in range(3):
            optimizer.zero_grad()
            their_results()[1].backward()
            optimizer.step()
            step(feeds)
        for key, value in state_dict(module).items():
            assert_allclose(sd[key].value, value, rtol=1e-8, atol=1e-10, err_msg=key)


DEFAULTS = {
    "linear": (lambda: layers.Linear(500), lambda: nn.Linear(30, 500), (1, 30)),
    "conv": (lambda: layers.Conv2d(400, 3, groups=2), lambda: nn.Conv2d(8, 400, 3, groups=2), (1, 8, 3, 3)),
    "deconv": (
        lambda: layers.ConvTranspose1d(400, 3, groups=2),
        lambda: nn.ConvTranspose1d(8, 400, 3, groups=2),
        (1, 8, 3),
    ),
    "embedding": (lambda: layers.Embedding(3, 500, 1), lambda: nn.Embedding(3, 500, 1), np.zeros(1, "int64")),
    "lstm": (lambda: layers.LSTM(100, **STACK), lambda: nn.LSTM(5, 100, **STACK), (1, 1, 5)),
    "batch norm": (layers.BatchNorm, lambda: nn.BatchNorm1d(4), (2, 4)),
    "encoder": (lambda: layers.TransformerBlock(2), lambda: nn.TransformerEncoderLayer(200, 2), (1, 1, 200)),
    "attention": (
        lambda: layers.MultiHeadAttention(2),
        lambda: attention(60, 2, kdim=9, vdim=9),
        (1, 1, 60),
        (1, 1, 9),
    ),
    "weight norm": (
        lambda: layers.weight_norm(layers.Linear(500)),
        lambda: parametrizations.weight_norm(nn.Linear(30, 500)),
        (1, 30),
    ),
}


@pytest.mark.parametrize("name", DEFAULTS)
def test_first_values_are_drawn_alike(name):
    make_ours, make_theirs, *given = DEFAULTS[name]
    torch.manual_seed(0)
    sd = ad.Graph(seed=0)
    make_ours()(*placeholders(sd, [np.zeros(x, "float32") if isinstance(x, tuple) else x for x in given]))
    for key, theirs in state_dict(make_theirs()).items():
        ours = sd[key].value
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        assert np.array_equal(ours == 0, theirs == 0) and np.array_equal(ours == 1, theirs == 1), key
        if theirs.std():
            assert stats.ks_2samp(ours.ravel(), theirs.ravel(), method="asymp").pvalue > 1e-4, key
            assert ours.std() == pytest.approx(theirs.std(), rel=5 / theirs.size**0.5), key
