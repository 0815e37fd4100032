"""A module through `from_torch` trains as it does in PyTorch."""

import copy
import random
import re
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import anydiff as ad
from tests.against_torch.test_onnx_import import Attending, Convolutional, Recurrent, assert_close
from tests.serialization.models import on_onnxruntime


def imported(module, *inputs, **options):
    return ad.from_torch(module, inputs, executor="numpy", seed=0, **options)


def state_of(sd, module):
    return {name: torch.from_numpy(array) for name, array in sd.output({}, list(module.state_dict())).items()}


def without_dropout(module):
    for part in module.modules():
        if isinstance(part, nn.Dropout):
            part.p = 0.0
        elif isinstance(part, nn.MultiheadAttention):
            part.dropout = 0.0
    return module


class Stateful(nn.Module):
    """Ties, padding, frozen and unused parameters, and buffers that it keeps up itself."""

    def __init__(self):
        super().__init__()
        self.embedding, self.head = nn.Embedding(11, 4, padding_idx=3), nn.Linear(4, 11)
        self.head.weight = self.embedding.weight
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.spectral = nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4))
        self.normed = nn.utils.parametrizations.weight_norm(nn.Conv1d(4, 4, 1))
        self.instance = nn.InstanceNorm1d(4, track_running_stats=True, momentum=0.3)
        self.register_buffer("average", torch.zeros(4))
        self.register_buffer("unsaved", torch.rand(4), persistent=False)
        self.plain = torch.rand(4)

    def forward(self, x):
        h = self.spectral(self.frozen(self.embedding(x))) * self.unsaved + self.plain
        with torch.no_grad():
            gate = h.sigmoid()
            if self.training:
                self.average.lerp_(h.mean((0, 1)), 0.5)
        h = (h - self.average) * gate if self.training else h * 0.5
        return self.head(self.instance(self.normed(h.mT).sin()).mT)

    input = staticmethod(Attending.input)


@pytest.mark.parametrize("kind", [Convolutional, Recurrent, Attending, Stateful])
def test_three_steps_give_pytorch_s_state_and_it_loads_back(kind, tmp_path):
    torch.manual_seed(0)
    module = without_dropout(kind()).train(kind is Stateful)
    x, before = module.input(3, 5), copy.deepcopy(module.state_dict())
    sd = imported(module, x, dynamic_shapes=({0: "batch", x.shape.index(5): "length"},))
    assert module.training == (kind is Stateful)
    torch.testing.assert_close(module.state_dict(), before, rtol=0, atol=0)
    assert [v.name for v in sd.variables("variable")] == [n for n, p in module.named_parameters() if p.requires_grad]
    sd.save(tmp_path / "graph")
    sd = ad.load(tmp_path / "graph", "numpy")
    step = sd.train_step(sd.math.sin(sd["output"]).mean(), ad.Sgd(0.1))
    optimiser = torch.optim.SGD(module.parameters(), 0.1)
    for batch, length in ((2, 7), (4, 3), (1, 4)):
        x = module.input(batch, length)
        loss = module.train()(x).sin().mean()
        assert step({"x": x.numpy()}).loss == pytest.approx(loss.item(), rel=1e-4)
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
    torch.testing.assert_close(state_of(sd, module), dict(module.state_dict()), rtol=1e-4, atol=1e-5)
    other = copy.deepcopy(module).eval()
    other.load_state_dict(state_of(sd, module))
    for y in (sd["output"].eval({"x": x.numpy()}), on_onnxruntime(sd.to_onnx(), {"x": x.numpy()})[0]):
        assert_close(y, other(x).detach().numpy())


class Packing(nn.Module):
    """Its layers read packed sequences, as they come and with their rows changed."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(3, 4, 2, proj_size=2, bidirectional=True, batch_first=True)
        self.gru, self.start = nn.GRU(4, 2), nn.Linear(3, 2)

    def forward(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
        first, (_, cells) = self.lstm(packed)
        second, h = self.gru(first._replace(data=first.data.sin()), self.start(x[None, :, 0]))
        whole, _ = nn.utils.rnn.pad_packed_sequence(first, True, -1.0, x.shape[1])
        return *nn.utils.rnn.pad_packed_sequence(second), whole, cells, h, second.data

    @staticmethod
    def inputs(lengths):
        return torch.randn(len(lengths), max(lengths) + 2, 3), torch.tensor(lengths)


class Translating(nn.Module):
    def __init__(self):
        super().__init__()
        self.transformer = nn.Transformer(4, 2, 1, 1, 6, 0.0, batch_first=True)

    def forward(self, x, lengths):
        padding, future = torch.arange(x.shape[1]) >= lengths[:, None], torch.ones(3, 3, dtype=bool).triu(1)
        masks = {"src_key_padding_mask": padding, "memory_key_padding_mask": padding, "tgt_mask": future}
        return (self.transformer(x, x[:, :3].cos(), **masks),)

    @staticmethod
    def inputs(lengths):
        return torch.randn(len(lengths), max(lengths) + 2, 4), torch.tensor(lengths)


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("kind", [Packing, Translating])
def test_padded_batches_that_torch_export_alone_fails_on(kind):
    torch.manual_seed(0)
    module = kind()
    sd = imported(module, *kind.inputs([2, 3]), dynamic_shapes=[{0: "batch", 1: "length"}, {0: "batch"}])
    x, lengths = kind.inputs([2, 5, 1, 4])
    expected, parameters = module(x, lengths), dict(module.named_parameters())
    slopes = torch.autograd.grad(sum((y + 1).sin().sum() for y in expected), list(parameters.values()))
    gradients = sd.grad([sd.math.sin(y + 1) for y in sd.outputs if y.dtype.kind == "f"], list(parameters))
    results = sd.output({"x": x, "lengths": lengths}, [*sd.outputs, *gradients])
    for ours, theirs in zip(results.values(), [*expected, *slopes], strict=True):
        np.testing.assert_allclose(ours, theirs.detach().numpy(), rtol=1e-4, atol=1e-5, strict=True)


class Noisy(nn.Module):
    def __init__(self):
        super().__init__()
        self.plain, self.channels = nn.Dropout(0.2, inplace=True), nn.Dropout1d(0.3)
        self.rnn = nn.RNN(1, 1, 2, "relu", bias=False, dropout=0.6)
        for name, weight in self.rnn.named_parameters():
            nn.init.constant_(weight, "ih" in name)

    def forward(self, x):
        if self.training and torch.rand([]) < 0.0:  # as Hugging Face's models skip layers
            x = x + 1
        path = x * x.new_empty(x.shape[0], 1, 1).bernoulli_(0.6) / 0.6 if self.training else x
        return {
            "0.2": self.plain(x.clone()),
            "0.3": self.channels(x),
            "0.4": path,
            "0.5": nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.5 * self.training),
            "0.6": self.rnn(x.transpose(0, 1))[0],
            "0.7": nn.functional.dropout(x, 0.7, training=True),
            "0.8": nn.functional.scaled_dot_product_attention(x, x, x, dropout_p=0.8),
        }


@pytest.mark.parametrize("mode", [False, True])
def test_noise_follows_the_graph_s_mode_whatever_the_module_s(mode):
    x = torch.ones(4000, 1, 1)
    sd = imported(Noisy().train(mode), x)
    for training in (False, True):
        for name, y in sd.output({"x": x.numpy()}, sd.outputs, training=training).items():
            share = float(name) * (training or name >= "0.7")
            assert (y == 0).mean() == pytest.approx(share, abs=0.03 * bool(share))
            np.testing.assert_allclose(y[y != 0], 1 / (1 - share), rtol=1e-6)


def test_a_part_that_is_frozen_and_in_evaluation_mode_stays_so():
    module = nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2))
    module[0].requires_grad_(False).eval()
    sd = imported(module, torch.randn(4, 2))
    assert [state.name for state in sd.variables("state")] == [
        "1.running_mean",
        "1.running_var",
        "1.num_batches_tracked",
    ]
    assert [part.training for part in module] == [False, True]


class Calling(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.w = function, nn.Parameter(torch.ones(()))

    def forward(self, x, y=None, factor=1):
        return self.function(self, x, y, factor)


def test_inputs_and_outputs_have_the_module_s_names():
    module = Calling(lambda m, x, y, factor: {"sum": x + y[0] * factor, "none": None, "pair": (x, y[1] * m.w)})
    x = np.float32([1, 2])
    shapes = {"x": {0: "n"}, "y": [{0: "n"}, {-1: torch.export.Dim("m", max=3)}]}
    sd = ad.from_torch(module, {"factor": 3, "y": [x, x], "x": x}, dynamic_shapes=shapes)
    assert {v.name: str(v.shape[0]) for v in sd.inputs} == {"y_0": "n", "y_1": "m", "x": "n"}
    results = sd.output({"x": [1], "y_0": [2], "y_1": [4, 5, 6]}, sd.outputs)
    assert {name: y.tolist() for name, y in results.items()} == {"sum": [7], "pair.0": [1], "pair.1": [4, 5, 6]}


def test_an_output_that_only_training_has_comes_after_the_others():
    sd = imported(Calling(lambda m, x, *_: (x * 2, x * 3) if m.training else x * 4), torch.ones(1))
    assert [y.item() for y in sd.output({"x": [1]}, sd.outputs, training=True).values()] == [2, 3]
    assert sd["output"].eval({"x": [1]}) == 4


def test_a_size_that_takes_another_branch_is_an_error():
    module = Calling(lambda m, x, *_: x * 2 if len(x.shape) and x.shape[0] % 2 and x.shape[0] < 8 else x)
    sd = imported(module, torch.ones(3), dynamic_shapes={0: "n"})
    assert sd["output"].eval({"x": np.ones(5)}).tolist() == [2] * 5
    for size, message in ((4, r"Ne\(Mod\(n, 2\), 0\)"), (9, "n <")):
        with pytest.raises(ad.Error, match=f"captured for sizes with {message}"):
            sd["output"].eval({"x": np.ones(size)})


def test_a_branch_for_one_example_is_not_taken_for_granted():
    module = Calling(lambda m, x, *_: x - x.mean(0) if x.shape[0] > 1 else x)
    sd = imported(module, torch.ones(3), dynamic_shapes={0: "n"})
    assert sd["output"].eval({"x": [1, 3]}).tolist() == [-1, 1]
    with pytest.raises(ad.Error, match="captured for sizes with n > 1"):
        sd["output"].eval({"x": [5]})


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x[:6].sum(0) + x[-6:].sum(0),
        lambda x: x[2:] @ x.T,
        lambda x: nn.functional.pad(x, (0, 0, 0, -x.shape[0] % 4)).view(-1, 4, 2).cumsum(1).view(-1, 2)[: x.shape[0]],
    ],
)
def test_slices_hold_on_both_sides_of_their_ends(function):
    sd = imported(Calling(lambda m, x, *_: function(x)), torch.ones(9, 2), dynamic_shapes={0: "n"})
    for size in range(1, 13):
        x = torch.arange(2.0 * size).view(size, 2)
        np.testing.assert_array_equal(sd["output"].eval({"x": x}), function(x).numpy(), strict=True)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpointed_part_has_its_gradient(reentrant):
    module = Calling(lambda m, x, *_: checkpoint(lambda y: (y * m.w).sin(), x, use_reentrant=reentrant))
    assert imported(module, torch.ones(1)).grad("output", "w").eval({"x": [2]}) == pytest.approx(2 * np.cos(2))


def test_a_module_in_bfloat16():
    module, x = nn.Sequential(nn.Linear(3, 3), nn.LayerNorm(3)).bfloat16(), torch.randn(2, 3).bfloat16()
    sd = imported(module, x)
    assert {weight.dtype.name for weight in sd.variables("variable")} == {"bfloat16"}
    np.testing.assert_allclose(sd["output"].eval({"input": x}).astype("f"), module(x).detach().float(), atol=2**-6)


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()

    @staticmethod
    def backward(context, dy):
        return -dy


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (lambda m, x, *_: Reversal.apply(x * m.w), ad.UnsupportedOpError, "Reversal is a torch.autograd.Function"),
        (lambda m, x, *_: Reversal.apply(x), ad.UnsupportedOpError, "Reversal is a torch.autograd.Function"),
        (lambda m, x, *_: x * random.random(), ad.UnsupportedOpError, "Python's generator"),
        (lambda m, x, *_: x.i0() + x.erfinv(), ad.UnsupportedOpError, "cannot be imported: erfinv, i0"),
        (lambda m, x, *_: x * m.w.data.add_(1), ad.UnsupportedOpError, 'changes its parameter "w"'),
        (lambda m, x, *_: x if x.sum() > 0 else -x, ad.ArgumentError, "cannot capture the module in training mode"),
        (lambda m, x, *_: x if m.training else x[:1], ad.UnsupportedOpError, "another shape"),
        (lambda m, x, *_: x.register_hook(torch.neg) and x, ad.UnsupportedOpError, "hook on a gradient"),
        (lambda m, x, *_: torch.autograd.grad(x.sum(), x), ad.UnsupportedOpError, "use sd.grad"),
        (lambda m, x, *_: x * 1j, ad.UnsupportedOpError, "is complex"),
        (lambda m, x, *_: (x * 1j).sin().real, ad.UnsupportedOpError, "sin cannot be imported: a complex operand"),
        (lambda m, x, *_: None, ad.ArgumentError, "returns no tensors"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_a_graph_cannot_follow_is_refused(function, error, message):
    module = Calling(function).eval()
    with pytest.raises(error, match=message):
        imported(module, torch.ones(2))
    assert not module.training and module.w.item() == 1
    assert not torch.overrides.has_torch_function([module.w]) and "forward" not in vars(module)


def test_hooks_that_could_change_a_gradient_are_refused():
    first, second = nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 2))
    first.bias.register_hook(torch.neg)
    second[0].register_full_backward_hook(lambda *_: None)
    for module, message in ((first, '"bias" has a hook'), (second, "has a backward hook")):
        with pytest.raises(ad.UnsupportedOpError, match=message):
            imported(module, torch.ones(2))


@pytest.mark.parametrize(
    ("module", "shapes", "message"),
    [
        (torch.relu, None, "expected a torch.nn.Module"),
        (nn.ReLU(), {"x": {0: "n"}}, "names 'x', but the inputs are: input"),
        (nn.ReLU(), [{2: "n"}], "for an input of rank 2"),
        (nn.ReLU(), [{0: "n"}], "needs an example of size 2"),
        (nn.ReLU(), [None, None], "an entry for each input"),
    ],
)
def test_bad_arguments(module, shapes, message):
    with pytest.raises(ad.ArgumentError, match=message):
        imported(module, torch.ones(1, 2), dynamic_shapes=shapes)


def test_the_manual_s_example():
    page, names = (Path(__file__).parents[2] / "docs/pytorch.md").read_text("utf-8"), {}
    exec(re.search(r"```py\n(.*?)```", page, re.DOTALL)[1], names)
    assert names["module"][1].num_batches_tracked == 1
