"""The layers of `torch.nn`, each as our op of the same meaning."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from anydiff.ir import Builder, Variable, dtypes
from anydiff.ir.variable import holds_state
from anydiff.ops.normalization import moments_over, other_axes
from anydiff.ops.recurrent import over_time, without_padding
from anydiff.ops.reductions import count_over
from anydiff.serialization.torch_import.rules.arrays import shape_of
from anydiff.serialization.torch_import.table import Call, rule


def _each_rank(*patterns: str) -> str:
    return " ".join(pattern.format(rank) for pattern in patterns for rank in (1, 2, 3))


@rule("linear")
def linear(sd: Builder, call: Call, x: Variable, weight: Variable, bias: Variable | None) -> Variable:
    if weight.ndim == 2 and (bias is None or bias.shape == weight.shape[:1]):
        return sd.nn.linear(x, weight, bias)
    return x @ weight.T if bias is None else x @ weight.T + bias


@rule("bilinear")
def bilinear(sd: Builder, call: Call, a: Variable, b: Variable, weight: Variable, bias: Variable | None) -> Any:
    y = sd.einsum("...i,oij,...j->...o", a, weight, b)
    return y if bias is None else y + bias


def _one_or_all(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else tuple(values) or None


@rule("convolution")
def convolution(sd: Builder, call: Call, x: Variable, weight: Variable, bias: Variable | None, *settings: Any) -> Any:
    stride, padding, dilation, is_transposed, extra, groups = (
        _one_or_all(setting) if isinstance(setting, list) else setting for setting in settings
    )
    if is_transposed:
        return getattr(sd.cnn, f"deconv{x.ndim - 2}d")(x, weight, bias, stride, padding, extra, groups, dilation)
    return getattr(sd.cnn, f"conv{x.ndim - 2}d")(x, weight, bias, stride, padding, dilation, groups)


def _batched(x: Variable, rank: int, layer: Callable[[Variable], Any]) -> Any:
    """PyTorch also takes one sample without a batch."""
    if x.ndim > rank:
        return layer(x)
    result = layer(x.expand_dims(0))
    return tuple(y[0] for y in result) if isinstance(result, tuple) else result[0]


@rule(_each_rank("max_pool{}d", "max_pool{}d_with_indices", "avg_pool{}d", "adaptive_avg_pool{}d"))
def pool(sd: Builder, call: Call, x: Variable, *settings: Any) -> Any:
    name = call.name.removesuffix("_with_indices")
    given = [_one_or_all(setting) if isinstance(setting, list) else setting for setting in settings]
    options = {} if name == call.name else {"return_indices": True}
    return _batched(x, int(name[-2]) + 1, lambda images: getattr(sd.cnn, name)(images, *given, **options))


@rule("adaptive_max_pool2d adaptive_max_pool3d")
def adaptive_max_pool(sd: Builder, call: Call, x: Variable, size: list[int]) -> Any:
    space = x.shape[-len(size) :]
    if set(size) == {1}:
        pixels = x.flatten(-len(size))
        places = sd.argmax(pixels, -1, True)
        return tuple(y.reshape((*pixels.shape[:-1], *size)) for y in (sd.take_along_axis(pixels, places), places))
    if any(old % new != 0 for old, new in zip(space, size, strict=True)):
        call.refuse("windows of unequal sizes")
    ours, kernel = getattr(sd.cnn, f"max_pool{len(size)}d"), [old // new for old, new in zip(space, size, strict=True)]
    return _batched(x, len(size) + 1, lambda images: ours(images, kernel, return_indices=True))


@rule(_each_rank("upsample_nearest{}d.vec", "_upsample_nearest_exact{}d.vec"))
def nearest(sd: Builder, call: Call, x: Variable, size: Any, factors: Any) -> Variable:
    return sd.image.resize(
        x, size and shape_of(sd, size), factors, "nearest-exact" if "exact" in call.name else "nearest"
    )


@rule("upsample_linear1d.vec upsample_bilinear2d.vec upsample_trilinear3d.vec upsample_bicubic2d.vec")
@rule("_upsample_bilinear2d_aa.vec _upsample_bicubic2d_aa.vec")
def interpolate(sd: Builder, call: Call, x: Variable, size: Any, align_corners: bool, factors: Any) -> Variable:
    mode, antialias = "cubic" if "cubic" in call.name else "linear", call.name.endswith("_aa")
    return sd.image.resize(x, size and shape_of(sd, size), factors, mode, align_corners, antialias=antialias)


@rule("grid_sampler_2d grid_sampler_3d")
def grid_sample(sd: Builder, call: Call, x: Variable, grid: Variable, mode: int, padding: int, align: bool) -> Variable:
    modes, paddings = ("bilinear", "nearest", "bicubic"), ("zeros", "border", "reflection")
    return sd.image.grid_sample(x, grid, modes[mode], paddings[padding], align)


@rule("im2col col2im")
def columns(sd: Builder, call: Call, x: Variable, *settings: Any) -> Any:
    ours = getattr(sd.cnn, call.name)
    return _batched(x, 3 if call.name == "im2col" else 2, lambda batch: ours(batch, *map(_one_or_all, settings)))


# Normalisation and dropout


@rule("layer_norm")
def layer_norm(
    sd: Builder, call: Call, x: Variable, shape: list[Any], gamma: Any, beta: Any, *settings: Any
) -> Variable:
    return sd.nn.layer_norm(x, gamma, beta, settings[0], tuple(range(-len(shape), 0)))


@rule("rms_norm")
def rms_norm(sd: Builder, call: Call, x: Variable, shape: list[Any], gamma: Any, epsilon: float | None) -> Variable:
    return sd.nn.rms_norm(x, gamma, epsilon, tuple(range(-len(shape), 0)))


@rule("group_norm")
def group_norm(sd: Builder, call: Call, x: Variable, groups: int, gamma: Any, beta: Any, *settings: Any) -> Variable:
    return sd.nn.group_norm(x, groups, gamma, beta, settings[0])


@rule("_native_batch_norm_legit.no_stats")
def batch_norm_without_statistics(sd: Builder, call: Call, x: Variable, gamma: Any, beta: Any, *settings: Any) -> Any:
    return sd.nn.batch_norm(x, None, None, gamma, beta, settings[-1], training=True), None, None


@rule("_native_batch_norm_legit_functional", switch="training")
def batch_norm(
    sd: Builder, call: Call, x: Variable, gamma: Any, beta: Any, mean: Variable, variance: Variable, *settings: Any
) -> tuple[Variable | None, ...]:
    """After `y` come two results for the backward pass, and, in training, the new statistics."""
    _, momentum, epsilon = settings
    if call.training is False or (holds_state(mean) and holds_state(variance)):
        y = sd.nn.batch_norm(x, mean, variance, gamma, beta, epsilon, training=call.training, momentum=momentum)
        return (y, None, None, mean, variance)[: len(call.node.meta["val"])]
    # Instance norm comes here, with its statistics repeated for each sample.
    y, axes = sd.nn.batch_norm(x, None, None, gamma, beta, epsilon, training=True), other_axes(x, (1,))
    if call.training is None:
        y = sd.where(sd.training, y, sd.nn.batch_norm(x, mean, variance, gamma, beta, epsilon, training=False))
    center, spread = (moment.flatten() for moment in moments_over(x, axes))
    count = sd.as_variable(count_over(x, axes), spread.dtype)
    moved = (old + momentum * (new - old) for old, new in ((mean, center), (variance, spread * count / (count - 1))))
    return y, None, None, *moved


@rule("native_dropout", switch="train")
def dropout(sd: Builder, call: Call, x: Variable, p: float, train: bool | None) -> tuple[Variable, None]:
    return sd.nn.dropout(x, p, training=call.training), None


# Sequences


@rule("scaled_dot_product_attention", switch="dropout_p")
def attention(
    sd: Builder, call: Call, q: Variable, k: Variable, v: Variable, mask: Variable | None, p: float, is_causal: bool
) -> Variable:
    scale = call.keywords["scale"]
    if call.keywords["enable_gqa"]:
        k, v = (sd.repeat(x, q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    if not call.training:
        return sd.nn.dot_product_attention(q, k, v, mask, is_causal=is_causal, scale=scale, dropout_p=p)
    each_key = sd.eye(k.shape[-2], dtype=v.dtype)
    weights = sd.nn.dot_product_attention(q, k, each_key, mask, is_causal=is_causal, scale=scale)
    return sd.nn.dropout(weights, p, training=True) @ v  # the module drops in inference too


def _projected_lstm(sd: Builder, x: Variable, weights: list[Variable], start: Any, lengths: Any, reverse: bool) -> Any:
    """An LSTM with `proj_size`, whose `h` is multiplied by the last of its weights."""
    (w_ih, w_hh, *biases, w_hr), (x, present) = weights, without_padding(sd, x, lengths)

    def advance(states: Any, projected: Variable) -> tuple[Variable, Variable]:
        admit, keep, candidate, emit = sd.split(projected + sd.nn.linear(states[0], w_hh), 4, axis=1)
        c = sd.nn.sigmoid(keep) * states[1] + sd.nn.sigmoid(admit) * sd.math.tanh(candidate)
        return sd.nn.linear(sd.nn.sigmoid(emit) * sd.math.tanh(c), w_hr), c

    return over_time(sd, advance, start, sd.nn.linear(x, w_ih, *biases), present, reverse)


@rule("anydiff.recurrent", switch="train")
def recurrent(sd: Builder, call: Call, name: str, x: Variable, lengths: Any, starts: Any, *settings: Any) -> Any:
    weights, has_biases, layers, p, _, is_bidirectional, is_batch_first = settings
    kind, _, nonlinearity = name.partition("_")
    directions, options = 1 + is_bidirectional, {"nonlinearity": nonlinearity} if nonlinearity else {}
    count = len(weights) // (layers * directions)

    def run(x: Variable, place: int) -> Any:
        own, start = weights[place * count : (place + 1) * count], tuple(state[place] for state in starts)
        if has_biases and kind != "gru":
            own[2:4] = [own[2] + own[3]]
        if count % 2:
            return _projected_lstm(sd, x, own, start, lengths, bool(place % directions))
        states = dict(zip(("h0", "c0"), start, strict=False))
        return getattr(sd.rnn, kind)(x, *own, **states, lengths=lengths, reverse=bool(place % directions), **options)

    x, finals = sd.swapaxes(x, 0, 1) if is_batch_first else x, []
    for layer in range(layers):
        x = sd.nn.dropout(x, p, training=call.training) if layer and p else x
        results = [run(x, layer * directions + direction) for direction in range(directions)]
        x = sd.concat([y for y, *_ in results], -1) if is_bidirectional else results[0][0]
        finals += [last for _, *last in results]
    return sd.swapaxes(x, 0, 1) if is_batch_first else x, *(sd.stack(list(own)) for own in zip(*finals, strict=True))


# Losses

_REDUCTIONS = ("none", "mean", "sum")


@rule("cross_entropy_loss")
def cross_entropy(
    sd: Builder, call: Call, logits: Variable, target: Variable, weights: Any, *settings: Any
) -> Variable:
    reduction, ignored, smoothing = settings
    options = {"reduction": _REDUCTIONS[reduction], "label_smoothing": smoothing, "axis": int(logits.ndim > 1)}
    if dtypes.is_float(target.dtype):
        return sd.loss.softmax_cross_entropy(logits, target, weights=weights, **options)
    return sd.loss.sparse_softmax_cross_entropy(logits, target, weights=weights, ignore_index=ignored, **options)


@rule("binary_cross_entropy")
def log_loss(sd: Builder, call: Call, prediction: Variable, target: Variable, weights: Any, reduction: int) -> Variable:
    losses = sd.loss.log_loss(prediction, target, reduction="none")
    losses = losses if weights is None else losses * weights
    return losses.mean() if reduction == 1 else losses.sum() if reduction == 2 else losses
