"""PyTorch's functions through `from_torch`, in value and gradient. A family is captured as one module."""

import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

import anydiff as ad

TURNS = torch.exp(1j * torch.arange(24.0).double()).view(4, 6)

# Each takes x of shape (batch, 4, 6), and i of shape (batch, 3), which holds 0 to 3.
FAMILIES = {
    "elementwise": {
        "unary": lambda x, i: x.sin().acos() + x.abs().sqrt().rsqrt().log1p() - x.erf() * x.sgn() + x.round(),
        "promotion": lambda x, i: i / 2 + i * 0.5 + i.sqrt() + (i > 1) * 2 + torch.tensor(0.1, dtype=torch.float32) * i,
        "alpha": lambda x, i: torch.add(x, x.cos(), alpha=3) + torch.sub(x, 2, alpha=0.5) + (1 - x),
        "division": lambda x, i: [(i - 2).div(-2, rounding_mode=m) for m in ("trunc", "floor")] + [(i - 2) // 3],
        "remainder": lambda x, i: [x % -0.7, x.fmod(0.7), (i - 2).fmod(2), (i - 2) % 3],
        "powers": lambda x, i: [x**3, 2**x, x.abs() ** x, i**2, x.abs() ** -0.5],
        "clamp": lambda x, i: [x.clamp(-0.5), x.clamp(max=x[:1]), i.clamp(1, 2), (x * 0).clamp(0, 1), x.maximum(-x)],
        "flags": lambda x, i: [(i > 1) + (i < 1), (i > 1) * (i > 2), ~(i == 1) ^ (i >= 1.5), i & 2 | 4, i << 1],
        "masked": lambda x, i: [x.masked_fill(x > 0, -math.inf).exp(), torch.where(x > 0, x, 2), x.log().nan_to_num()],
        "casts": lambda x, i: [x.long(), x.bool(), x.half().double().detach(), i.isfinite(), x.tril(1)],
        "activations": lambda x, i: [
            getattr(functional, name)(3 * x)
            for name in "relu relu6 elu selu celu gelu silu mish softplus softsign hardswish hardtanh".split()  # noqa: SIM905
        ],
        "more activations": lambda x, i: [
            functional.gelu(x, approximate="tanh") + functional.leaky_relu(x, 0.2) + functional.logsigmoid(x),
            functional.glu(x).sum() + functional.prelu(x, x[0, :, 0]) + functional.softshrink(x) + x.lerp(x.exp(), 0.3),
        ],
        "sizes": lambda x, i: [x * len(x.shape) / x.shape[0], x / x.shape[0] ** 0.5, i + x.shape[0], i < x.shape[0]],
        "detach": lambda x, i: x * x.detach() + x.data.sin() * x,
    },
    "arrays": {
        "views": lambda x, i: [x.flatten(1), x.mT.reshape(-1, 8), x[:, None].squeeze(), x.unflatten(2, (2, 3))],
        "expand": lambda x, i: [x[:, :1].expand(2, -1, 3, -1), x.repeat(2, 1, 1, 2), x.repeat_interleave(2, 1)],
        "join": lambda x, i: [torch.cat([x, torch.zeros(0), x.float()], 1), torch.stack(x.unbind(1), -1)],
        "split": lambda x, i: [*x.chunk(4, 2), *x.split([1, 3], 1)],
        "moves": lambda x, i: [
            x.flip(0, 2),
            x.roll((1, -2), (0, 2)),
            x.roll(5),
            x.diagonal(1, 1, 2),
            x.unfold(2, 3, 2),
        ],
        "pads": lambda x, i: [functional.pad(x, (2, -1), mode) for mode in ("reflect", "replicate", "circular")],
        "constant pad": lambda x, i: functional.pad(x, (-1, 2, 1, 0), value=3),
        "creation": lambda x, i: [torch.arange(x.shape[0]), torch.arange(1, 2, 0.25), x.new_ones(x.shape[0], 2)],
        "more creation": lambda x, i: [
            torch.eye(3),
            torch.linspace(0, 1, 5),
            functional.one_hot(i, 4),
            x[0].diag_embed(),
        ],
        "slices": lambda x, i: [x[1:, ::2, -3:], x[:, -1], x[:-1], x[..., : x.shape[0]], x.narrow(1, 1, 2)],
        "index": lambda x, i: [x[:, i[0]], x[:, i[0], i[1]], x[[0, 1], :, [2, -1]], x.index_select(2, i[0])],
        "gather": lambda x, i: [x.gather(1, i[:, :, None]), x.gather(-1, i[:2, None])],
        "by data": lambda x, i: [x[x > 0], (x > 0).nonzero(), x.masked_select(x < 0).sum(), x * i[0, 0].item()],
        "scatter": lambda x, i: [x.scatter(1, i[:, :1, None], 2.0), x.scatter_add(2, i[:, None], x[:, :1, :3].sin())],
        "scatter_reduce": lambda x, i: [
            x.scatter_reduce(2, i[:, None], x[:, :1, :3].sin(), how, include_self=own)
            for how in ("sum", "mean", "prod", "amax", "amin")
            for own in (True, False)
        ],
        "index_add": lambda x, i: [x.index_add(1, i[0], x[:, :3]), x.masked_scatter(x > 0, x.cos())],
        "in place": lambda x, i: written(x, i),
    },
    "reductions": {
        "sums": lambda x, i: [x.sum(), x.mean((0, 2), True), x.prod(1), (i > 1).sum(1), i.cumsum(1), x.cumprod(2)],
        "running logs": lambda x, i: [(900 * x).logcumsumexp(0), x.logcumsumexp(-1), x.sum().logcumsumexp(0)],
        "extremes": lambda x, i: [x.max(), (x * 0).amax(1), *(x * 0).max(2), *x.min(0, True), x.argmax(), x.argmin(1)],
        "flags": lambda x, i: [(x > 1).any(1), (x > -1).all(2), i.any(), i.count_nonzero()],
        "spread": lambda x, i: [x.var(), x.std(1, correction=0), *torch.var_mean(x, (0, 1), keepdim=True)],
        "norms": lambda x, i: [x.norm(), x.norm(1, (0, 2), True), functional.normalize(x), (x * 0).norm(dim=1)],
        "distances": lambda x, i: [torch.cdist(x, x + 1), functional.cosine_similarity(x, x.exp())],
        "softmax": lambda x, i: [x.softmax(1), x.log_softmax(0), x.logsumexp((1, 2))],
        "order": lambda x, i: [*x.topk(2), *x.sort(1, True), i.argsort(stable=True, descending=True)],
        "products": lambda x, i: [x @ x[0].T, torch.einsum("bij, bkj -> ik", x, x), x[0, 0].dot(x[1, 1])],
        "more products": lambda x, i: [
            torch.baddbmm(x[..., :4], x, x.mT, beta=2),
            x[0].addmm(x[1, :, :4], x[0], alpha=2),
        ],
        "linalg": lambda x, i: [
            function(x @ x.mT) for function in (torch.linalg.inv, torch.det, torch.logdet, torch.linalg.cholesky)
        ],
        "solve": lambda x, i: torch.linalg.solve(x @ x.mT, x),
        "triangles": lambda x, i: [
            torch.linalg.solve_triangular(x @ x.mT, x, upper=False),
            torch.linalg.solve_triangular(x @ x.mT, x.mT, upper=True, left=False, unitriangular=True),
            torch.cholesky_solve(x, torch.linalg.cholesky(x @ x.mT)),
        ],
        "cross_entropy": lambda x, i: [
            functional.cross_entropy(x[..., :3], i, torch.arange(4.0).double(), ignore_index=1, label_smoothing=0.1),
            functional.cross_entropy(x, x.softmax(1), reduction="none"),
            functional.cross_entropy(x[:, 0], i[:, 0], ignore_index=1, reduction="none")[1:],
            functional.cross_entropy(x[:, 0], i[:, 0], x.new_ones(6).cumsum(0), reduction="none", label_smoothing=0.2),
            functional.cross_entropy(x[:, 0], i[:, 0]),
            functional.nll_loss(x[:, 0], i[:, 0]),
        ],
        "losses": lambda x, i: [
            getattr(functional, name)(x.sigmoid(), x.cos().abs().detach())
            for name in ("mse_loss", "smooth_l1_loss", "binary_cross_entropy", "binary_cross_entropy_with_logits")
        ],
        "middles": lambda x, i: [x.median(), *x.median(2), *x.kthvalue(2, 1, True), x.median(0)[0], x.exp2()],
        "searches": lambda x, i: [
            torch.bucketize(i, torch.tensor([1, 2]), right=True),
            torch.searchsorted(i.sort()[0], i),
        ],
        "distributions": lambda x, i: torch.distributions.Normal(x, x.exp()).log_prob(x.sin()),
        "cond": lambda x, i: torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y * 2, (x,)),
    },
    "complex": {
        "rotary": lambda x, i: torch.view_as_real(torch.view_as_complex(x.view(-1, 4, 3, 2)) * TURNS[None, :, :3]),
        "parts": lambda x, i: [
            (torch.polar(x.abs(), x) / (x + 2j) - 1).imag,
            torch.complex(x, x.cos()).conj().exp().sum(1).angle(),
            (torch.complex(x, x * x) @ TURNS.T).abs(),
        ],
        "transforms": lambda x, i: [
            torch.fft.fft2(x).real,
            torch.fft.ifft(torch.fft.fft(x * 1j, 5, norm="ortho"), dim=1, norm="forward").imag,
            torch.fft.irfft(torch.fft.rfft(x)[..., :3], 7),
            torch.stft(x.flatten(1), 8, 3, window=x[0, :2, :4].flatten(), return_complex=True).abs(),
        ],
        "spectral convolution": lambda x, i: low_modes(x),
    },
    "layers": {
        "bilinear": lambda x, i: functional.bilinear(x[..., :4], x, x[:2], x[0, 0, :2]),
        "bags": lambda x, i: [
            *(functional.embedding_bag(i, x[0], mode=mode, padding_idx=1) for mode in ("sum", "mean", "max")),
            functional.embedding_bag(i[0], x[0], torch.tensor([0, 2, 2]), mode="sum", per_sample_weights=x[1, 0, :3]),
        ],
        "conv": lambda x, i: [
            functional.conv1d(x, x[:2, :2, :2], x[0, 0, :2], padding="same", dilation=3, groups=2),
            functional.conv2d(x[:, None], x[:2, None, :2, :3], stride=(1, 2), padding=1),
            functional.conv_transpose1d(x, x[0, :, None], stride=2, padding=1, output_padding=1),
        ],
        "pool": lambda x, i: [
            functional.max_pool1d(x, 3, 2, 1, ceil_mode=True),
            *functional.max_pool2d(x[:, None], 2, return_indices=True),
            functional.avg_pool2d(x, 3, 2, 1, count_include_pad=False),
        ],
        "adaptive": lambda x, i: [
            functional.adaptive_avg_pool2d(x[:, None], (3, 4)),
            functional.adaptive_max_pool1d(x, 1),
            functional.adaptive_max_pool2d(x[:, None], 2),
        ],
        "interpolate": lambda x, i: [
            functional.interpolate(x, scale_factor=1.5),
            functional.interpolate(x, 5, mode="linear", align_corners=True),
            functional.interpolate(x[:, None], (3, 9), mode="bicubic"),
            functional.interpolate(x[:, None], (3, 4), mode="bilinear", antialias=True),
        ],
        "images": lambda x, i: [
            functional.grid_sample(x[:, None], x.view(-1, 4, 3, 2), align_corners=False),
            functional.fold(functional.unfold(x[:, None], 2, padding=1), (4, 6), 2, padding=1),
            functional.pixel_shuffle(x[..., None], 2),
        ],
        "norms": lambda x, i: [
            functional.layer_norm(x, (4, 6), x[0]),
            functional.rms_norm(x, (6,), x[0, 0]),
            functional.group_norm(x, 2, x[0, :, 0]),
            functional.instance_norm(x, weight=x[0, :, 0]),
            functional.local_response_norm(x, 2),
        ],
        "attention": lambda x, i: [
            functional.scaled_dot_product_attention(x, x, x, is_causal=True, scale=0.3),
            functional.scaled_dot_product_attention(x, x, x, x[..., :4] > -1),
            functional.scaled_dot_product_attention(x[:, :, None], *[x.view(-1, 2, 2, 6)] * 2, enable_gqa=True),
        ],
    },
}


def written(x, i):
    y = x.clone()
    y[:, 1:3, ::2] = x[:, :2, :3].sin()
    y[0] *= 2
    y[y > 1] = 0.5
    y[:, i[0, :1], 2:] += 1
    y[[0, 1], :, [1, 3]] = x[:2, :, 0]
    y.view(-1, 24)[:, 5].zero_()
    return y.relu_()


def low_modes(x):
    spectrum = torch.fft.rfft2(x)
    kept = torch.zeros(x.shape[0], 4, 4, dtype=spectrum.dtype)
    kept[:, :2, :3] = torch.einsum("bij,jk->bik", spectrum[:, :2], TURNS[:, :3])
    return torch.fft.irfft2(kept, (4, 6))


class Family(nn.Module):
    def __init__(self, functions):
        super().__init__()
        self.functions = functions

    def forward(self, x, i):
        results = {name: function(x, i) for name, function in self.functions.items()}
        return {
            f"{name} {place}": y
            for name, ys in results.items()
            for place, y in enumerate(ys if isinstance(ys, list) else [ys])
        }


def inputs(batch):
    return torch.randn(batch, 4, 6, dtype=torch.float64, requires_grad=True), torch.randint(4, (batch, 3))


@pytest.mark.filterwarnings("ignore::UserWarning:torch")
@pytest.mark.parametrize("family", FAMILIES)
def test_values_and_gradients_at_another_batch_size(family):
    torch.manual_seed(0)
    module = Family(FAMILIES[family])
    sd = ad.from_torch(module, inputs(3), dynamic_shapes=[{0: "batch"}] * 2, executor="numpy")
    x, i = inputs(5)
    expected, feeds = module(x, i), {"x": x.detach().numpy(), "i": i.numpy()}
    assert [y.name for y in sd.outputs] == list(expected)
    for name, theirs in expected.items():
        close = {
            "rtol": 1e-6 if theirs.dtype == torch.float32 else 1e-9,
            "atol": 1e-12,
            "err_msg": name,
            "strict": True,
        }
        np.testing.assert_allclose(sd[name].eval(feeds), theirs.detach().numpy(), **close)
        if theirs.requires_grad:
            seed = torch.randn_like(theirs)
            (slope,) = torch.autograd.grad(theirs, x, seed, retain_graph=True)
            np.testing.assert_allclose(sd.grad(name, "x", seed.numpy()).eval(feeds), slope.numpy(), **close)
