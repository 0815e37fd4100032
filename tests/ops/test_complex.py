import operator

import numpy as np
import pytest
from numpy.testing import assert_allclose

import anydiff as ad

GENERATOR = np.random.default_rng(0)
Z, W = GENERATOR.normal(size=(2, 3, 3)) + 1j * GENERATOR.normal(size=(2, 3, 3))
X = GENERATOR.uniform(1, 2, size=(3, 3))


@pytest.fixture
def graph():
    return ad.Graph(executor="numpy", dtype="float64")


def stored(sd, array):
    parts = [sd.var(f"v{len(sd.variables())}", part) for part in (array.real, array.imag)]
    return ad.Complex(*parts) if np.iscomplexobj(array) else parts[0]


@pytest.mark.parametrize("name", ["add", "sub", "mul", "truediv", "pow", "matmul"])
def test_operators_on_every_kind_of_operand(graph, name):
    apply, z, x = getattr(operator, name), (stored(graph, Z), Z), (stored(graph, X), X)
    plain = [W, X, W.tolist()] + ([] if name == "matmul" else [0.1 + 0.3j, np.complex128(0.1j), 0.7, -3, 0.0 + 2])
    others = [(stored(graph, W), W), x, *((value, np.array(value)) for value in plain)]
    for pair in [(z, other) for other in others] + [(x, other) for other in others if np.iscomplexobj(other[1])]:
        for (a, a_value), (b, b_value) in (pair, pair[::-1]):
            assert_allclose(apply(a, b).eval(), apply(a_value, b_value), rtol=1e-12)


@pytest.mark.parametrize(
    "function",
    [
        abs,
        lambda z: -z.conj().T,
        lambda z: z[1:, None, [0, 2]].sum(0).mean(),
        lambda z: z.reshape(1, 9).mT.squeeze().cumsum(),
        lambda z: (z == z[0]) | (z != Z),
        lambda z: list(z)[len(z) - 1],
    ],
)
def test_methods(graph, function):
    assert_allclose(function(stored(graph, Z)).eval(), function(Z), rtol=1e-13)


def test_functions_and_updates(graph):
    z, expected = stored(graph, Z), Z.copy()
    for name in ("exp", "log", "angle"):
        assert_allclose(getattr(z, name)().eval(), getattr(np, name)(Z), rtol=1e-13)
    expected[0], expected[:, 1] = 2, [2 + 1j, *(Z[1:, 1] + 1j)]
    assert_allclose(z.at[0].set(2).at[:, 1].add(1j).eval(), expected)


def test_extremes(graph):
    for scale in (1e-300, 1e300):
        assert_allclose((stored(graph, Z * scale) / stored(graph, W * scale)).eval(), Z / W, rtol=1e-13)
    powers = np.array([0, 2, 0.5 + 1j])
    assert_allclose((stored(graph, np.zeros(3, complex)) ** powers).eval(), [1, 0, 0])


@pytest.mark.parametrize("subscripts", ["ij,jk,kl,l->i", "ba,cb,...c,d", "ii,...,jk,k->j..."])
def test_einsum(graph, subscripts):
    found = graph.einsum(subscripts, stored(graph, Z), stored(graph, X), W, stored(graph, W[0]))
    assert_allclose(found.eval(), np.einsum(subscripts, Z, X, W, W[0]), rtol=1e-12)


def test_derivatives(graph):
    z, w = stored(graph, Z[0]), stored(graph, W[0])
    y = z / w + z**w
    ad.check_gradients([y.real, y.imag], [z.real, w.imag], order=2)


def test_dtypes_names_and_refusals():
    sd = ad.Graph()
    x = sd.var("x", [1.0, 2.0])
    assert (x * W[0, :2]).eval().dtype == sd.einsum("i,i", x, W[0, :2]).eval().dtype == "complex64"
    z = sd.fft.fft(x, name="z")
    assert (z.real.name, z.imag.name) == ("z", "z:1")
    with pytest.raises(ad.DTypeError, match=r"exp: .* take \.real"):
        sd.math.exp(z)
    with pytest.raises(ad.ShapeError, match="'ij' do not fit operand 0, which has rank 1"):
        sd.einsum("ij", z)
    with pytest.raises(ad.ArgumentError, match="must be a variable"):
        ad.Complex(1.0, 2.0)


def test_it_is_an_argument_and_a_result_of_vmap(graph):
    rows = graph.vmap(lambda z, w: z * w.conj().sum(), in_axes=(0, 1))(stored(graph, Z), stored(graph, W))
    assert_allclose(rows.eval(), Z * W.conj().sum(0)[:, None])
