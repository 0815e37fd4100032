"""The inlined functions, in ulps over the whole range of each precision."""

import functools

import ml_dtypes
import mpmath
import numpy as np
import pytest
import scipy.special

import anydiff as ad
from anydiff.executors.native import fused_loop_calls


def everywhere(dtype):
    """Evenly spaced bit patterns have all exponents and both signs, subnormals and NaNs included."""
    facts, unsigned = np.finfo(dtype), np.dtype(f"u{np.dtype(dtype).itemsize}")
    patterns = np.arange(2**18, dtype=unsigned) * unsigned.type(2 ** (facts.bits - 18) - 3)
    steps = 1 + np.arange(-9, 10)[:, None] * facts.eps
    limits = [0.5, 1, 2, np.log(facts.max), np.log(facts.max) + np.log(2), np.log(facts.smallest_subnormal)]
    turns = np.concatenate([np.arange(8000), np.arange(8000, 3e6, 397)]) * (np.pi / 2)
    special = [0, np.inf, np.nan, facts.max, facts.smallest_subnormal, *(steps * limits).ravel(), *turns]
    spans = [np.linspace(0, end, 30_001) for end in (1, 7, 110, 750)]
    positive = np.concatenate([special, *spans]).astype(dtype)
    return np.concatenate([patterns.view(dtype), positive, -positive])


EVERYWHERE = everywhere("float32")
FUNCTIONS = ["exp", "expm1", "log", "log1p", "tanh", "erf", "sin", "cos", "tan", "asin", "acos", "atan", "atan2"]
FUNCTIONS += ["sinh", "cosh", "asinh", "acosh", "atanh", "log2", "log10", "power", "hypot"]
OF_TWO = ("atan2", "power", "hypot")
MAX_ULPS = dict.fromkeys(FUNCTIONS, 3) | {"tan": 4, "log2": 1, "log10": 1, "power": 1}


def natively(build, values):
    sd = ad.Graph(executor="native")
    x = sd.placeholder("x", (None,), values.dtype)
    return build(sd, x).eval({x: values})


@functools.cache
def computed(dtype):
    """The arguments, and each function of them in vectors and, through a stride, in scalars."""
    first = everywhere(dtype)
    second = np.where(np.arange(first.size) % 2, np.random.default_rng(0).permutation(first), np.roll(first, 12345))
    sd, outputs = ad.Graph(executor="native"), {}
    feeds = {"x": first, "y": second, "pairs": np.stack([first, second], 1)}
    x, y, pairs = (sd.placeholder(name, array.shape, dtype) for name, array in feeds.items())
    for name in [*FUNCTIONS, "floor", "ceil", "trunc", "rint"]:
        count = 1 + (name in OF_TWO)
        outputs[name] = [getattr(sd.math, name)(*arguments[:count]) for arguments in ((x, y), sd.unstack(pairs, 1))]
    forms = [sd.output(feeds, [pair[0] for pair in outputs.values()]).values()]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fused_loop_calls, "vector_dtype", lambda signature: None)
        patch.setattr(fused_loop_calls, "_kernel", fused_loop_calls._kernel.__wrapped__)
        forms.append(sd.output(feeds, [pair[1] for pair in outputs.values()]).values())
    return (first, second), dict(zip(outputs, zip(*forms, strict=True), strict=True))


def exactly(name, arguments):
    """As the sum of two float64 arrays."""
    reference = scipy.special.erf if name == "erf" else getattr(np, name)
    if arguments[0].dtype == "float32":
        return reference(*(each.astype("float64") for each in arguments)), 0
    high = reference(*arguments)
    low, is_usual = np.zeros_like(high), np.isfinite([high, *arguments]).all(0) & np.all([high, *arguments], 0)
    with mpmath.workprec(80):
        for n in np.flatnonzero(is_usual):
            low[n] = getattr(mpmath, name, None if name != "log2" else lambda x: mpmath.log(x, 2))(
                *(mpmath.mpf(each[n]) for each in arguments)
            ) - mpmath.mpf(high[n])
    return high, low


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", FUNCTIONS)
@np.errstate(all="ignore")
def test_within_a_few_ulps(name, dtype):
    arguments, results = computed(dtype)
    arguments, (got, in_scalars) = arguments[: 1 + (name in OF_TWO)], results[name]
    np.testing.assert_array_equal(got, in_scalars)
    # NumPy's own results find the few for which the slow reference is needed.
    rounded = (scipy.special.erf if name == "erf" else getattr(np, name))(*(a.astype("float64") for a in arguments))
    rounded = rounded.astype(dtype)
    finite = np.isfinite(rounded) & (np.abs(rounded) < np.finfo(dtype).max)
    np.testing.assert_array_equal(got[~finite], rounded[~finite])
    assert (np.signbit(got[finite]) == np.signbit(rounded[finite])).all()
    ulp = np.spacing(np.abs(rounded))
    doubtful = finite & ~(np.abs(got - rounded) <= ulp)
    high, low = exactly(name, [each[doubtful] for each in arguments])
    assert (np.abs(got[doubtful] - high - low) / ulp[doubtful]).max(initial=0) <= MAX_ULPS[name]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@np.errstate(all="ignore")
def test_powers_over_the_whole_range_of_their_results(dtype):
    rng, facts = np.random.default_rng(0), np.finfo(dtype)
    x = np.exp(rng.normal(size=3000) * 10.0 ** rng.uniform(-5, 1, 3000)).astype(dtype)
    y = (rng.uniform(-1, 1, 3000) * -np.log(facts.tiny) / np.log(x)).astype(dtype)
    got = natively(lambda sd, pairs: pairs[:3000] ** pairs[3000:], np.concatenate([x, y]))
    high, low = exactly("power", [x, y])
    assert np.nanmax(np.abs(got - high - low) / np.spacing(got)) < 1

    special = np.array([0, 0.5, 1, 2, 3, 2.5, facts.max, np.inf, np.nan], dtype)
    x, y = (each.ravel() for each in np.meshgrid(*[np.concatenate([special, -special])] * 2))
    got = natively(lambda sd, pairs: pairs[: x.size] ** pairs[x.size :], np.concatenate([x, y]))
    np.testing.assert_allclose(got, np.power(x, y), 2 * facts.eps, facts.smallest_subnormal)
    assert (np.signbit(got) == np.signbit(np.power(x, y)))[~np.isnan(got)].all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@np.errstate(all="ignore")
def test_lgamma_keeps_its_digits_beside_its_zeros(dtype):
    facts, steps = np.finfo(dtype), np.geomspace(1e-17, 0.5, 200)
    ends = np.array([0.25, 1, 1.25, 2, 2.25, 8.25])[:, None] * (1 + np.concatenate([steps, -steps]))
    whole_range = np.geomspace(facts.smallest_subnormal, facts.max / 1000, 500)
    x = np.concatenate([ends.ravel(), np.linspace(0.001, 12, 3000), whole_range, [-0.5, -7.25]]).astype(dtype)
    got = natively(lambda sd, x: sd.math.lgamma(x), x)
    with mpmath.workprec(120):
        errors = [abs(mpmath.loggamma(a).real - b) for a, b in zip(x.tolist(), got.tolist(), strict=True)]
    assert (np.array(errors, float) <= 6 * np.spacing(np.abs(got)).astype(float)).all()
    special = np.array([1, 2, 0, -0.0, -3, np.inf, -np.inf, facts.max, np.nan], dtype)
    np.testing.assert_array_equal(natively(lambda sd, x: sd.math.lgamma(x), special), [0, 0, *[np.inf] * 6, np.nan])


@pytest.mark.parametrize("length", [5, 48, 1037])
def test_rows_that_mix_dtypes_strides_and_masks(length):
    """Their sweeps are in plain C and in vectors by turns."""
    sd, given = ad.Graph(executor="native"), np.random.default_rng(0).normal(size=(7, 2 * length)).astype("float32")
    x, state = sd.var("x", given), sd.state("state", given[:, :length])

    def rows(math, x, state, where, places):
        sine = math.sin(x[:, ::2] + state)
        wide = sine.astype("float64") * 3 + places
        again = where((places < 4) & (sine > 0), math.cos(wide.astype("float32")), state)
        return wide, again, again.sum(1), math.exp(where(places != 2, state, -np.inf)).sum(1)

    found = sd.output({}, rows(sd.math, x, state, sd.where, sd.arange(length)))
    expected = rows(np, given, given[:, :length], np.where, np.arange(length))
    for got, right in zip(found.values(), expected, strict=True):
        np.testing.assert_allclose(got, right, rtol=1e-5, atol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_whole_powers_and_logarithms_are_exact(dtype):
    limit = 2 ** (np.finfo(dtype).nmant + 1)
    cases = [(x, y, x**y) for x in range(-4096, 4097) for y in range(1, 54) if abs(x) ** y <= limit]
    x, y, power = np.array(cases + [(x * x, 0.5, x) for x in range(4096)], dtype).T
    got = natively(lambda sd, pairs: pairs[: x.size] ** pairs[x.size :], np.concatenate([x, y]))
    np.testing.assert_array_equal(got, power)
    twos, tens = np.arange(-140, 128), np.arange(11)
    np.testing.assert_array_equal(natively(lambda sd, x: sd.math.log2(x), (2.0**twos).astype(dtype)), twos)
    np.testing.assert_array_equal(natively(lambda sd, x: sd.math.log10(x), (10.0**tens).astype(dtype)), tens)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", ["floor", "ceil", "trunc", "rint"])
@np.errstate(all="ignore")
def test_rounding_is_exact(name, dtype):
    (x, _), results = computed(dtype)
    for got in results[name]:
        np.testing.assert_array_equal(got, expected := getattr(np, name)(x))
        assert (np.signbit(got) == np.signbit(expected))[~np.isnan(x)].all()


@pytest.mark.parametrize("dtype", [np.dtype("float16"), np.dtype(ml_dtypes.bfloat16)])
def test_narrow_floats_convert_exactly(dtype):
    narrow = np.arange(2**16, dtype="uint16").view(dtype)
    with np.errstate(all="ignore"):
        wide = narrow.astype("float32")
        values = np.concatenate([EVERYWHERE, wide, wide[:-1] / 2 + wide[1:] / 2])  # with every tie
        np.testing.assert_array_equal(natively(lambda sd, x: x.astype("float32"), narrow), wide)
        got = natively(lambda sd, x: x.astype(dtype), values)
        np.testing.assert_array_equal(got.astype("float32"), values.astype(dtype).astype("float32"))


@pytest.mark.parametrize(("shape", "axis"), [((2**24 + 5,), 0), ((2**19, 32), 0), ((3, 2**22), 1)])
def test_long_sums_do_not_drift(sd, shape, axis):
    x = sd.placeholder("x", shape)
    total = x.sum(axis).eval({x: np.full(shape, 0.1, "float32")})
    np.testing.assert_allclose(total, float(np.float32(0.1)) * shape[axis], rtol=1e-6)
