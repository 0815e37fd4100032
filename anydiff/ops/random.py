"""Random numbers. A draw is a pure function of a key and a counter, so every executor draws alike."""

from __future__ import annotations

import math
from typing import Any

import ml_dtypes
import numpy as np

from anydiff.ir import (
    ALL_DTYPES,
    FLOATS,
    INTEGERS,
    NUMBERS,
    ArgumentError,
    Array,
    Builder,
    DType,
    DTypeError,
    DTypeLike,
    Shape,
    ShapeError,
    ShapeLike,
    Variable,
    core,
    dtypes,
    op,
    shapes,
)
from anydiff.ir.scalars import calling
from anydiff.ir.variable import is_literal, stored_array
from anydiff.ops.common.families import Declare, composite, pointwise
from anydiff.ops.gathering import in_range, zeros_if_all
from anydiff.ops.searching import bisect
from anydiff.ops.special import polynomial

ROTATIONS = (13, 15, 26, 6, 17, 29, 16, 24)
KEY_PARITY = 0x1BD11BDA
_MIN_MASS = 1e-280  # between a truncated normal's bounds: below it, the quantiles underflow
_MAX_TRIALS = 2**36  # of a binomial: beyond, differences of log-factorials lose too many digits
_SMALL_MEAN = 10  # of a binomial: rejection needs at least this


@pointwise(calling("threefry"), (dtypes.uint64,), namespace="internal")
def random_bits(xp: Any, key: Array, counter: Array) -> Array:
    """Threefry-2x32 with 20 rounds (Salmon et al., 2011). The low half of each number is its first word."""
    keys = [key.astype("uint32"), (key >> 32).astype("uint32")]
    keys.append(keys[0] ^ keys[1] ^ KEY_PARITY)
    low, high = counter.astype("uint32") + keys[0], (counter >> 32).astype("uint32") + keys[1]
    for turn in range(20):
        shift = ROTATIONS[turn % 8]
        low = low + high
        high = ((high << shift) | (high >> (32 - shift))) ^ low
        if turn % 4 == 3:
            done = turn // 4 + 1
            low, high = low + keys[done % 3], high + keys[(done + 1) % 3] + done
    return low.astype("uint64") | (high.astype("uint64") << 32)


def fresh_bits(sd: Builder, shape: Shape) -> Variable:
    """64 random bits for each element, from a new stream."""
    return core(sd).ops.random_bits(core(sd).fresh_key(), core(sd).ops.iota(shape).astype("uint64"))


def _fraction(bits: Variable, digits: int, dtype: DType) -> Variable:
    """The top `digits` bits as a multiple of 2 ** -digits in [0, 1)."""
    return (bits >> np.uint64(64 - digits)).astype("int32" if digits < 32 else "int64").astype(dtype) * 2.0**-digits


def unit_uniform(sd: Builder, shape: Shape, dtype: DType) -> Variable:
    """Uniform on [0, 1), in at least float32, on a grid that `dtype` holds exactly."""
    digits = {dtypes.bfloat16: 8, dtypes.float16: 11, dtypes.float32: 24, dtypes.float64: 53}[dtype]
    return _fraction(fresh_bits(sd, shape), digits, dtypes.widened(dtype))


def unit_normal(sd: Builder, shape: Shape, dtype: DType) -> Variable:
    """Standard normal, in at least float32, by the Box-Muller transform of each half of the bits."""
    bits, dtype = fresh_bits(sd, shape), dtypes.widened(dtype)
    positive = _fraction(bits, 31, dtype) + 2.0**-32
    turn = _fraction(bits << np.uint64(32), 24 if dtype == dtypes.float32 else 31, dtype)
    return sd.math.sqrt(-2 * sd.math.log(positive)) * sd.math.cos(2 * math.pi * turn)


def _prepare_draw(first: Variable, *rest: object, shape: ShapeLike, dtype: Any, **others: object) -> dict[str, Any]:
    chosen = first.dtype if dtype is None else dtypes.as_dtype(dtype)
    if not dtypes.is_float(chosen):
        raise DTypeError(f"dtype is {chosen}, but must be one of: {dtypes.list_dtypes(FLOATS)}")
    return {"shape": shapes.as_shape(shape), "dtype": chosen}


def distribution(*parameters: str, **options: Any) -> Declare:
    """A random op whose parameters broadcast to `shape`, and give the dtype unless one is named."""
    return op(
        inputs=dict.fromkeys(parameters, "T"),
        outputs={"y": "D"},
        dtypes={"T": FLOATS, "D": FLOATS},
        namespace="random",
        prepare=_prepare_draw,
        **options,
    )


@distribution("loc", "scale")
def normal(sd: Builder, shape: ShapeLike, loc: Any = 0.0, scale: Any = 1.0, dtype: DTypeLike | None = None) -> Variable:
    """Normal numbers of mean `loc` and standard deviation `scale`, differentiable in both."""
    sizes, result = shapes.as_shape(shape), dtypes.as_dtype(dtype or loc.dtype)
    noise = unit_normal(sd, sizes, result)
    return sd.as_variable(sd.broadcast_to(loc, sizes) + sd.broadcast_to(scale, sizes) * noise, result)


def _short_of(sd: Builder, draws: Variable, low: Variable, high: Variable, dtype: DType) -> Variable:
    """`draws` in `dtype`. One that rounds to `high` becomes the number before it, and keeps its derivative."""

    def rounded(x: Variable) -> Variable:
        return sd.as_variable(sd.as_variable(x, dtype), dtypes.widened(dtype))

    y, first, end = rounded(draws), rounded(sd.stop_gradient(low)), rounded(sd.stop_gradient(high))
    # Just over half a unit in the last place, so that it rounds to the neighbour (Rump et al., 2009).
    limits = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    epsilon, least = float(limits.eps), float(limits.smallest_subnormal)
    step = sd.math.maximum(abs(end) * (epsilon / 2 * (1 + epsilon)), least)
    rises = first <= end
    last = rounded(sd.where(rises, sd.math.maximum(end - step, first), sd.math.minimum(end + step, first)))
    is_past = sd.where(rises, y >= end, y <= end) & sd.math.isfinite(end) & sd.math.isfinite(y)
    return sd.as_variable(sd.where(is_past, last + (y - sd.stop_gradient(y)), y), dtype)


@distribution("low", "high")
def uniform(sd: Builder, shape: ShapeLike, low: Any = 0.0, high: Any = 1.0, dtype: DTypeLike | None = None) -> Variable:
    """Uniform numbers from `low` up to `high`, differentiable in both.

    The bounds are rounded to `dtype`. No draw is `high`, unless that is `low` too.
    """
    sizes, result = shapes.as_shape(shape), dtypes.as_dtype(dtype or low.dtype)
    noise = unit_uniform(sd, sizes, result)
    width = high - low
    draws = sd.broadcast_to(low, sizes) + sd.broadcast_to(width, sizes) * noise
    draws = sd.where(
        sd.math.isinf(width), low * (1 - noise) + high * noise, draws
    )  # finite bounds can be that far apart
    return _short_of(sd, draws, low, high, result)


@distribution("mean", "sigma")
def log_normal(
    sd: Builder, shape: ShapeLike, mean: Any = 0.0, sigma: Any = 1.0, dtype: DTypeLike | None = None
) -> Variable:
    """Numbers whose logarithm is normal, of `mean` and standard deviation `sigma`. Differentiable in both."""
    result = dtypes.as_dtype(dtype or mean.dtype)
    return sd.as_variable(sd.math.exp(sd.random.normal(shape, mean, sigma, dtypes.widened(result))), result)


def _open_uniform(sd: Builder, shape: Shape) -> Variable:
    """Uniform in float64, and never 0 or 1."""
    return _fraction(fresh_bits(sd, shape), 52, dtypes.float64) + 2.0**-53


@distribution("scale")
def exponential(sd: Builder, shape: ShapeLike, scale: Any = 1.0, dtype: DTypeLike | None = None) -> Variable:
    """Exponential numbers of mean `scale`, which is one over the rate. Differentiable in it."""
    sizes, result = shapes.as_shape(shape), dtypes.as_dtype(dtype or scale.dtype)
    noise = sd.as_variable(-sd.math.log(_open_uniform(sd, sizes)), dtypes.widened(result))
    return sd.as_variable(sd.broadcast_to(scale, sizes) * noise, result)


def _normal_tail(z: float) -> float:
    return math.erfc(z / math.sqrt(2)) / 2


def _tail_quantile(sd: Builder, tail: Variable) -> Variable:
    """The z beyond which a standard normal has the probability `tail`, which is at most a half."""
    t = sd.math.sqrt(-2 * sd.math.log(tail))
    # Hastings's fit, within 4.5e-4. Each of Halley's steps then triples the digits.
    z = t - polynomial(sd, (2.515517, 0.802853, 0.010328), t) / polynomial(sd, (1, 1.432788, 0.189269, 0.001308), t)
    for _ in range(2):
        step = (sd.math.erfc(z / math.sqrt(2)) / 2 - tail) * math.sqrt(2 * math.pi) * sd.math.exp(z * z / 2)
        z = z + step / (1 - z * step / 2)
    return z


@distribution("loc", "scale")
def truncated_normal(
    sd: Builder,
    shape: ShapeLike,
    loc: Any = 0.0,
    scale: Any = 1.0,
    dtype: DTypeLike | None = None,
    *,
    lower: float = -2.0,
    upper: float = 2.0,
) -> Variable:
    """`loc + scale * z`, where `z` is standard normal given that it lies between `lower` and `upper`.

    So the bounds count standard deviations, and either may be infinite. Differentiable in `loc` and `scale`.
    """
    shapes.require_range(lower, "lower", -math.inf)
    shapes.require_range(upper, "upper", lower)
    below, above = _normal_tail(-lower), _normal_tail(upper)
    mass = _normal_tail(lower) - above if lower > 0 else _normal_tail(-upper) - below
    if mass < _MIN_MASS:
        raise ArgumentError(f"between lower and upper, {lower} and {upper}, there is too little probability to draw")
    sizes, result = shapes.as_shape(shape), dtypes.as_dtype(dtype or loc.dtype)
    level = _open_uniform(sd, sizes)
    left, right = below + level * mass, above + (1 - level) * mass
    distance = _tail_quantile(sd, sd.math.minimum(left, right))
    z = sd.math.clip(sd.where(left < right, -distance, distance), lower, upper)
    noise = sd.as_variable(z, dtypes.widened(result))
    return sd.as_variable(sd.broadcast_to(loc, sizes) + sd.broadcast_to(scale, sizes) * noise, result)


def _require_literal_range(given: Variable, what: str, most: int) -> None:
    if is_literal(given) and (array := stored_array(given)) is not None:
        for extreme in (array.min(initial=0), array.max(initial=0)):
            shapes.require_range(extreme.item(), what, 0, most)


def _prepare_count(*inputs: Variable, shape: ShapeLike, dtype: DTypeLike) -> dict[str, Any]:
    *trials, p = inputs
    _require_literal_range(p, "p", 1)
    for n in trials:
        _require_literal_range(n, "n", _MAX_TRIALS)
    return {"shape": shapes.as_shape(shape), "dtype": dtypes.as_dtype(dtype)}


def _counting(results: tuple[DType, ...], **inputs: str) -> Declare:
    """A random op that counts successes of probability `p`."""
    return op(
        inputs={**inputs, "p": "T"},
        outputs={"y": "D"},
        dtypes={"T": FLOATS, "I": INTEGERS, "D": results},
        no_gradient="p",
        namespace="random",
        prepare=_prepare_count,
        promote=lambda dtype: dtypes.float64 if dtypes.is_float(dtype) else dtype,
    )


def _probability(sd: Builder, p: Variable, shape: Shape) -> Variable:
    """`p` in float64. A value outside [0, 1] is an error, since a count has no NaN to show it."""
    zero = zeros_if_all(sd, (p >= 0) & (p <= 1), "p must be from 0 to 1")
    return sd.broadcast_to(sd.as_variable(p, dtypes.float64) + zero, shape)


@_counting(ALL_DTYPES)
def bernoulli(sd: Builder, shape: ShapeLike, p: Any = 0.5, dtype: DTypeLike = "float32") -> Variable:
    """1 with probability `p`, and otherwise 0. It has no gradient. A fed `p` outside 0 to 1 is an `IndexRangeError`."""
    sizes = shapes.as_shape(shape)
    return sd.as_variable(_open_uniform(sd, sizes) < _probability(sd, p, sizes), dtype)


def _binomial_by_search(sd: Builder, n: Variable, p: Variable) -> Variable:
    """Take each count's probability off a uniform number until that is used up. For a small mean."""

    def unfinished(count: Variable, level: Variable, chance: Variable) -> Variable:
        return (level > chance) & (count < n) & (chance > 0)

    def trip(count: Variable, level: Variable, chance: Variable) -> tuple[Variable, ...]:
        moved = count + 1, level - chance, chance * (n - count) / (count + 1) * (p / (1 - p))
        going = unfinished(count, level, chance)
        return tuple(sd.where(going, new, old) for new, old in zip(moved, (count, level, chance), strict=True))

    start = sd.zeros_like(p), _open_uniform(sd, p.shape), sd.math.exp(n * sd.math.log1p(-p))
    counts: Variable = sd.while_loop(lambda *state: unfinished(*state).any(), trip, start)[0]
    return counts


def _binomial_by_rejection(sd: Builder, n: Variable, p: Variable, wanted: Variable) -> Variable:
    """Transformed rejection (Hormann, 1993), for a `p` up to a half. It gives 0 where it is not `wanted`."""

    def log_weight(count: Variable) -> Variable:
        return count * sd.math.log(p / (1 - p)) - sd.math.lgamma(count + 1) - sd.math.lgamma(n - count + 1)

    spread = sd.math.sqrt(n * p * (1 - p))
    b = 1.15 + 2.53 * spread
    a = -0.0873 + 0.0248 * b + 0.01 * p
    height, at_mode = (2.83 + 5.1 / b) * spread, log_weight(sd.math.floor((n + 1) * p))

    def trip(counts: Variable, pending: Variable) -> tuple[Variable, Variable]:
        u, v = _open_uniform(sd, p.shape) - 0.5, _open_uniform(sd, p.shape)
        margin = 0.5 - abs(u)
        count = sd.math.floor((2 * a / margin + b) * u + n * p + 0.5)
        fits = sd.math.log(v * height / (a / (margin * margin) + b)) <= log_weight(count) - at_mode
        accepted = pending & (count >= 0) & (count <= n) & fits
        return sd.where(accepted, count, counts), pending & ~accepted

    counts: Variable = sd.while_loop(lambda _, pending: pending.any(), trip, (sd.zeros_like(p), wanted))[0]
    return counts


@_counting(NUMBERS, n="I")
def binomial(sd: Builder, shape: ShapeLike, n: Any, p: Any = 0.5, dtype: DTypeLike = "int64") -> Variable:
    """The number of successes in `n` trials of probability `p`. It has no gradient.

    `n` is at most 2 ** 36, and must fit an integer `dtype`. A fed `n` or `p` that is out of range is an
    `IndexRangeError`.
    """
    sizes, result = shapes.as_shape(shape), dtypes.as_dtype(dtype)
    most = min(_MAX_TRIALS, np.iinfo(result).max) if result in INTEGERS else _MAX_TRIALS
    trials = sd.broadcast_to(in_range(sd, n, most + 1, "n").astype("float64"), sizes)
    chance = _probability(sd, p, sizes)
    rarer = sd.math.minimum(chance, 1 - chance)
    is_large = trials * rarer >= _SMALL_MEAN
    counts = _binomial_by_search(sd, sd.where(is_large, 0, trials), rarer)
    counts = counts + _binomial_by_rejection(sd, trials, rarer, is_large)
    return sd.as_variable(sd.where(chance > 0.5, trials - counts, counts), result)


@op(inputs={"logits": "T"}, outputs={"y": "int64"}, dtypes={"T": FLOATS}, no_gradient="logits", namespace="random")
def categorical(sd: Builder, shape: ShapeLike, logits: Variable) -> Variable:
    """Classes, drawn with the probabilities `softmax(logits)` of the last axis. The other axes broadcast to `shape`.

    A logit of -inf is never drawn. Running it on a row with NaN, +inf or nothing but -inf is an `IndexRangeError`.
    """
    shapes.require_rank(logits.shape, "logits", 1, or_more=True)
    sizes, batch, classes = shapes.as_shape(shape), logits.shape[:-1], logits.shape[-1]
    if classes == 0:
        raise ShapeError("logits must have at least one class")
    wide = sd.as_variable(logits, dtypes.float64)
    totals = sd.math.exp(wide - wide.max(-1, keepdims=True)).cumsum(-1)
    zeros = zeros_if_all(sd, totals[..., -1] > 0, "each row of logits must have a finite value, and no NaN or +inf")
    firsts = sd.broadcast_to(core(sd).ops.iota(batch) * classes, sizes)
    levels, flat = _open_uniform(sd, sizes) * sd.broadcast_to(totals[..., -1], sizes), totals.flatten()
    return bisect(sd, lambda place: flat[firsts + place] < levels, classes - 1, sizes) + sd.broadcast_to(zeros, sizes)


@composite("nn")
def dropout(sd: Builder, x: Variable, p: float = 0.5, *, training: bool | None = None) -> Variable:
    """`x` with each element zeroed with probability `p`, and the others scaled by `1 / (1 - p)`.

    When not training it is `x`. `training=None` follows `sd.training`.
    """
    shapes.require_range(p, "p", 0, 1)
    shapes.require_choice(training, "training", None, True, False)
    if p == 0 or (training is not None and not training):
        return x
    dropped = sd.where(unit_uniform(sd, x.shape, dtypes.float32) >= p, x * (1 / (1 - p) if p < 1 else 0.0), 0)
    return dropped if training else sd.where(sd.training, dropped, x)
