"""Factorisations and solves in compiled code, against SciPy."""

import numpy as np
import pytest
import scipy.linalg

import anydiff as ad

RNG = np.random.default_rng(0)


def compiled(build, *arrays):
    sd = ad.Graph(executor="native")
    inputs = [sd.placeholder(f"x{n}", (None,) * array.ndim, array.dtype) for n, array in enumerate(arrays)]
    y = build(sd, *inputs)
    function = sd.compile(y)
    assert "in Python" not in function.explain(dict(zip(inputs, arrays, strict=True)))
    return lambda *given: function(dict(zip(inputs, given, strict=True)))[y]


def positive(*shape):
    a = RNG.normal(size=(*shape, 2 * shape[-1]))
    return a @ a.mT / shape[-1]


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("upper", [False, True])
def test_cholesky_reads_one_triangle_at_any_size(dtype, upper):
    factor = compiled(lambda sd, a: sd.linalg.cholesky(a, upper=upper), positive(3, 5).astype(dtype))
    for batch, size in [(3, 5), (3, 64), (3, 97), (2, 301)]:
        a = positive(batch, size).astype(dtype)
        expected = np.stack([scipy.linalg.cholesky(each.astype("float64"), lower=not upper) for each in a])
        a[:, ~(np.tri(size, dtype=bool).T if upper else np.tri(size, dtype=bool))] = np.nan
        np.testing.assert_allclose(factor(a), expected, rtol=0, atol=8 * np.finfo(dtype).eps)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    ("lower", "trans", "unit"), [(True, False, False), (True, True, True), (False, False, True), (False, True, False)]
)
def test_triangular_solves_at_any_size(dtype, lower, trans, unit):
    def build(sd, a, b):
        return sd.linalg.triangular_solve(a, b, lower=lower, trans=trans, unit_diagonal=unit)

    for size, shape in [(7, (3, 7, 2)), (65, (65,)), (150, (2, 150, 3)), (290, (3, 290, 53))]:
        a, b = (RNG.normal(size=(size, size)) / size + np.eye(size)).astype(dtype), RNG.normal(size=shape).astype(dtype)
        triangle = np.tril(a, -unit) if lower else np.triu(a, unit)
        triangle = triangle.astype("float64") + unit * np.eye(size)
        expected = scipy.linalg.inv(triangle.T if trans else triangle) @ b
        a[~(np.tri(size, k=-unit, dtype=bool) if lower else np.tri(size, k=-unit, dtype=bool).T)] = np.nan
        np.testing.assert_allclose(compiled(build, a, b)(a, b), expected, rtol=0, atol=40 * np.finfo(dtype).eps)


@pytest.mark.parametrize("size", [5, 150])
def test_what_is_unusual_is_left_to_the_ops_own_kernel(size):
    a = positive(3, size)
    factor = compiled(lambda sd, a: sd.linalg.cholesky(a), a)
    solve = compiled(lambda sd, a: sd.linalg.triangular_solve(a, sd.ones_like(a)), a)
    solve_one = compiled(lambda sd, a: sd.linalg.triangular_solve(a, sd.ones_like(a[..., :1])), a)
    a[1, -1, -1] = np.inf
    for found in (factor(a), solve(a), solve_one(a)):
        assert np.isnan(found[1]).all() and np.isfinite(found[::2]).all()
    a[1, -1, -1] = 0
    with pytest.raises(ad.Error, match="not positive definite"):
        factor(a)
    for function in (solve, solve_one):
        with pytest.raises(ad.Error, match=f"element {size - 1} of its diagonal is 0"):
            function(a)


@pytest.mark.parametrize("upper", [False, True])
def test_the_gradient_of_a_large_cholesky_factor(sd, upper):
    """Against central differences of NumPy's factor, along a direction that is not symmetric."""
    a, (weights, direction) = positive(2, 419), RNG.normal(size=(2, 2, 419, 419))
    given = sd.var("a", a)
    gradient = sd.grad((sd.linalg.cholesky(given, upper=upper) * weights).sum(), given).eval()
    ahead, behind = (np.linalg.cholesky(a + step * direction, upper=upper) for step in (1e-6, -1e-6))
    np.testing.assert_allclose((gradient * direction).sum(), ((ahead - behind) * weights).sum() / 2e-6, 1e-6)


def test_a_loop_with_a_solve_and_a_sort_stays_compiled_with_its_gradient():
    def gradient(sd, a, b):
        last, _ = sd.scan(lambda y, _: (sd.sort(sd.linalg.solve(a, y)), None), b, length=3)
        return sd.grad((last * sd.arange(4.0)).sum(), b)

    a, b = np.diag([1.0, 2, 4, 8]), np.array([4.0, 6, 8, 8])
    places, scales = np.arange(4), np.ones(4)
    for _ in range(3):
        scales = scales / np.diag(a)[places]
        places = np.argsort(np.lexsort([places, b * scales]))
    np.testing.assert_allclose(compiled(gradient, a, b)(a, b), places * scales)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_fourier_transforms_at_any_length(dtype):
    sd = ad.Graph(executor="native")
    x = sd.placeholder("x", ("rows", "length"), dtype)
    z = ad.Complex(x, x[::-1])
    found = [sd.fft.fft(z), sd.fft.ifft(z), sd.fft.rfft(x)]
    function = sd.compile([sd.fft.irfft(z, x.shape[1]), *(part for y in found for part in (y.real, y.imag))])
    # 131 is a factor that is left to SciPy, as is an infinity.
    for length in [64, 65, 70, 74, 75, 81, 96, 98, 102, 127, 131, 222, 2, 3, 1024]:
        given = RNG.normal(size=(19, length)).astype(dtype)
        given[7, 0] = np.inf if length == 96 else 1
        wide = given.astype("complex128")
        wide.imag = given[::-1]
        with np.errstate(all="ignore"):
            spectra = [np.fft.fft(wide), np.fft.ifft(wide), np.fft.rfft(wide.real)]
            expected = [np.fft.irfft(wide, length), *(part for y in spectra for part in (y.real, y.imag))]
        for got, right in zip(function({x: given}).values(), expected, strict=True):
            got, right = np.delete(got, [7, 11], 0), np.delete(right, [7, 11], 0)
            np.testing.assert_allclose(got, right, rtol=0, atol=6 * np.finfo(dtype).eps * abs(right).max())
    assert "in Python" not in function.explain()


@pytest.mark.parametrize("size", [9, 200])
def test_sizes_that_do_not_fit_are_refused_by_a_plan_for_their_range(size):
    a, b = positive(size), RNG.normal(size=(size, 3))
    factor = compiled(lambda sd, a: sd.linalg.cholesky(a), a)
    solve = compiled(lambda sd, a, b: sd.linalg.triangular_solve(a, b), a, b)
    with pytest.raises(ad.ShapeError, match="square"):
        factor(a[1:])
    for rows in (1, size - 1, size + 1):
        with pytest.raises(ad.ShapeError, match="the rows of a and b differ"):
            solve(a, np.ones((rows, 3)))


def test_one_frequency_has_no_inverse_of_a_length_of_its_own(sd):
    with pytest.raises(ad.ShapeError, match="at least one point"):
        sd.fft.irfft(sd.placeholder("x", ("n",))).eval({"x": [1.0]})


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("shape", [(64, 64), (3, 97, 97), (9, 70, 70), (5, 131, 131), (301, 301)], ids=str)
def test_lu_with_pivoting_at_any_size(shape, dtype):
    """The matrices are orthogonal but for their columns' scales, so their inverses and determinants are known."""
    turn, scales = np.linalg.qr(RNG.normal(size=shape))[0], RNG.uniform(0.7, 1.4, shape[-1])
    a, tolerance = (turn * scales).astype(dtype), {"rtol": 0, "atol": 2e-6 if dtype == "float32" else 1e-12}
    inverse, sign = (turn / scales).mT, np.round(scipy.linalg.det(turn))
    np.testing.assert_allclose(compiled(lambda sd, a: sd.linalg.inv(a.mT), a)(a), inverse.mT, **tolerance)
    for b in (RNG.normal(size=sides).astype(dtype) for sides in [shape[-1], (*shape[:-1], 37), (2, 1, shape[-1], 2)]):
        np.testing.assert_allclose(
            compiled(lambda sd, a, b: sd.linalg.solve(a, b), a, b)(a, b), inverse @ b, **tolerance
        )
    np.testing.assert_array_equal(compiled(lambda sd, a: sd.linalg.slogdet(a)[0], a)(a), sign)
    np.testing.assert_allclose(compiled(lambda sd, a: sd.linalg.slogdet(a)[1], a)(a), np.log(scales).sum(), **tolerance)
    np.testing.assert_allclose(compiled(lambda sd, a: sd.linalg.det(a), a)(a) / scales.prod(), sign, **tolerance)


def test_a_large_matrix_that_is_singular_or_not_finite():
    a = positive(3, 150)
    invert, log = (
        compiled(build, a) for build in (lambda sd, a: sd.linalg.inv(a), lambda sd, a: sd.linalg.slogdet(a)[1])
    )
    a[1, 140, 3] = np.nan
    assert np.isnan(invert(a)[1]).all() and np.isfinite(invert(a)[::2]).all()
    a[1, 140] = 0
    assert log(a)[1] == -np.inf and np.isfinite(log(a)[::2]).all()
    with pytest.raises(ad.Error, match="singular"):
        invert(a)
