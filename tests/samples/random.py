import numpy as np
import scipy.special
import scipy.stats

import anydiff as ad
from tests.sampling import case, floats, positive, refuses, table

# The known answers for Threefry-2x32-20 that its authors publish with Random123: key, counter, result.
KNOWN = [
    ((0, 0), (0, 0), (0x6B200159, 0x99BA4EFE)),
    ((0xFFFFFFFF, 0xFFFFFFFF), (0xFFFFFFFF, 0xFFFFFFFF), (0x1CB996FC, 0xBB002BE7)),
    ((0x13198A2E, 0x03707344), (0x243F6A88, 0x85A308D3), (0xC4923A9C, 0x483DF7A0)),
]
KEYS, COUNTERS, ANSWERS = (
    np.array([low | high << 32 for low, high in words], "uint64") for words in zip(*KNOWN, strict=True)
)


def known_answers(results, key, counter):
    np.testing.assert_array_equal(results[0], ANSWERS)


def follows(distribution):
    """A check that the draws, put through `distribution(*parameters)`'s CDF, are uniform."""

    def check(results, shape, *parameters, dtype=None):
        assert results[0].shape == shape
        levels = distribution(*parameters).cdf(results[0].astype("float64"))
        assert scipy.stats.kstest(levels.ravel(), "uniform").pvalue > 1e-3

    return check


def dropped(results, x, p=0.5, training=None):
    kept = results[0] != 0
    np.testing.assert_allclose(results[0][kept], x[kept] / (1 - p if training else 1))
    assert scipy.stats.binomtest(int((~kept).sum()), x.size, p if training else 0).pvalue > 1e-3


table("random_bits", None, case(KEYS, COUNTERS), check=known_answers)
table(
    "normal",
    None,
    case((50, 3), floats(3), positive(50, 1)),
    case((20000,)),
    case((20000,), 3.0, 0.1, dtype="float64"),
    refuses(ad.ShapeError, "does not broadcast", (3,), floats(2, 3)),
    refuses(ad.DTypeError, "int32", (3,), dtype="int32"),
    check=follows(scipy.stats.norm),
)
table(
    "uniform",
    None,
    case((50, 3), -positive(3), positive(50, 1)),
    case((20000,)),
    case((2000,), dtype="float16"),
    check=follows(lambda low=0, high=1: scipy.stats.uniform(low, high - low)),
)
table(
    "dropout",
    None,
    case(positive(40, 50), 0.3, training=True),
    case(positive(5), 1.0, training=True),
    case(positive(5, 2)),
    refuses(ad.ArgumentError, "p must be", floats(3), 1.5),
    check=dropped,
)


def truncated(results, shape, loc=0.0, scale=1.0, dtype=None, lower=-2, upper=2):
    follows(lambda: scipy.stats.truncnorm(lower, upper, loc, scale))(results, shape)
    z = (results[0] - loc) / scale
    assert lower - 1e-6 <= z.min() and z.max() <= upper + 1e-6


def counts_follow(distribution):
    """As `follows`, for whole numbers: each draw's level is spread at random over its step of the CDF."""

    def check(results, shape, *parameters, dtype=None):
        assert results[0].shape == shape
        law, counts = distribution(*parameters), results[0].astype("float64")
        assert (law.pmf(counts) > 0).all()
        levels = law.cdf(counts) - law.pmf(counts) * np.random.default_rng(0).random(shape)
        assert scipy.stats.kstest(levels.ravel(), "uniform").pvalue > 1e-3

    return check


table(
    "log_normal",
    None,
    case((50, 3), floats(3), positive(50, 1) / 3),
    case((20000,)),
    check=follows(lambda mean=0, sigma=1: scipy.stats.lognorm(sigma, scale=np.exp(mean))),
)
table(
    "exponential",
    None,
    case((50, 3), positive(3)),
    case((20000,)),
    case((2000,), 3.0, dtype="float16"),
    check=follows(lambda scale=1: scipy.stats.expon(scale=scale)),
)
table(
    "truncated_normal",
    None,
    case((50, 3), floats(3), positive(50, 1)),
    case((20000,)),
    case((5000,), lower=-0.5, upper=np.inf),
    case((5000,), dtype="float64", lower=30, upper=31),
    case((5000,), lower=-np.inf, upper=-9),
    refuses(ad.ArgumentError, "upper must be", (3,), lower=3),
    refuses(ad.ArgumentError, "too little probability", (3,), lower=50, upper=60),
    check=truncated,
)
table(
    "bernoulli",
    None,
    case((500, 3), positive(3) / 3),
    case((20000,)),
    case((500, 2), np.array([0.0, 1.0]), dtype="bool"),
    refuses(ad.ArgumentError, "p must be", (3,), 1.5),
    refuses(ad.IndexRangeError, "p must be from 0 to 1", (2,), np.array([0.5, np.nan])),
    check=counts_follow(lambda p=0.5: scipy.stats.bernoulli(p)),
)
table(
    "binomial",
    None,
    case((300, 3), np.array([3, 40, 100]), np.array([0.3, 0.5, 0.75])),
    case((5000,), 19, 0.5, dtype="float32"),
    case((20,), 19, np.array(0.3), dtype="float32"),  # few enough draws that none jumps as p moves a little
    case((5000,), 20, 0.5),
    case((5000,), 10**9, 1 - 3e-9),
    case((5000,), 10**9, 0.3),
    case((100, 3), np.array([0, 50, 50]), np.array([0.5, 0, 1])),
    refuses(ad.ArgumentError, "n must be", (3,), -1),
    refuses(ad.ArgumentError, "p must be", (3,), 5, -0.1),
    refuses(ad.IndexRangeError, "-1 is out of range for n,", (1,), np.array([-1])),
    refuses(ad.IndexRangeError, "300 is out of range for n,", (1,), 300, dtype="uint8"),
    check=counts_follow(scipy.stats.binom),
)


def drawn_by_softmax(results, shape, logits):
    assert results[0].shape == shape
    columns = results[0].reshape(shape[0], -1).T
    for draws, row in zip(columns, np.atleast_2d(logits).astype("float64"), strict=True):
        expected, counts = scipy.special.softmax(row) * len(draws), np.bincount(draws, minlength=len(row))
        assert not counts[expected == 0].any()
        assert scipy.stats.chisquare(counts[expected > 0], expected[expected > 0]).pvalue > 1e-3


table(
    "categorical",
    None,
    case((2000, 2), floats(2, 5)),
    case((5000,), np.array([-np.inf, 1000, -np.inf, 1001, 999, -np.inf])),
    refuses(ad.ShapeError, "does not broadcast", (3,), floats(2, 4)),
    refuses(ad.ShapeError, "at least one class", (3,), floats(0)),
    *(refuses(ad.IndexRangeError, "row of logits", (3,), np.array([-np.inf, x])) for x in (np.nan, np.inf, -np.inf)),
    check=drawn_by_softmax,
)
