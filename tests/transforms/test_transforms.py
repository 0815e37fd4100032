import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anydiff as ad
from anydiff.ir import core

A = np.arange(6.0).reshape(2, 3) / 4
X = np.array([0.5, -1.0, 2.0])


def test_grad_takes_a_seed_a_list_a_name_and_an_ops_output(sd):
    x, other = sd.var("x", X), sd.var("other", [1, 2])
    hidden = x * 2
    y = sd.math.square(hidden, name="y")
    by_x, by_hidden, by_other = sd.grad("y", ["x", hidden, other], dy=[1, 0, 3])
    assert_array_equal(by_x.eval(), 8 * X * [1, 0, 3])
    assert_array_equal(by_hidden.eval(), 4 * X * [1, 0, 3])
    assert_array_equal(by_other.eval(), np.zeros(2, "float32"), strict=True)
    assert sd.grad(y, y, name="ones").name == "ones"


def test_derivative_ops_are_named_nodes_that_remember_the_forward_line():
    sd = ad.Graph()
    x = sd.var("x", shape=(4, 2))
    y = sd.nn.batch_norm(x, None, None, training=True)
    sd.grad(sd.grad(y * y, x), x)
    nodes = {node.op.name: node for node in core(sd).nodes}
    assert nodes["batch_norm_bp_bp"].source == nodes["batch_norm_bp"].source == nodes["batch_norm"].source
    assert ad.registered_ops()["batch_norm_bp"].derivative is ad.registered_ops()["batch_norm_bp_bp"]


def test_each_gradient_has_its_own_variables_dtype(sd):
    variables = [sd.var(dtype.name, np.full(2, 2, dtype)) for dtype in ad.FLOATS]
    sd.set_loss_variables(variables[0] * variables[1] * variables[2] * variables[3])
    for name, gradient in sd.calculate_gradients(None).items():
        assert gradient.dtype.name == name and (gradient == 8).all()


def test_calculate_gradients(sd):
    x, w, unused = sd.placeholder("x", ("n",)), sd.var("w", 3.0), sd.var("unused", [1, 2])
    scaled = sd.math.multiply(x, w, name="scaled")
    with pytest.raises(ad.GradientError, match="set_loss_variables"):
        sd.calculate_gradients({x: [1]})
    sd.set_loss_variables(scaled**2, w)
    size = len(sd.ops())
    with pytest.warns(UserWarning, match='"unused"'):
        gradients = sd.calculate_gradients({"x": [1, 2]})
    assert gradients["w"] == 31 and gradients[unused].tolist() == [0, 0]
    outputs, gradients = sd.calculate_gradients_and_outputs({x: [1, 2]}, ["scaled"], [x, scaled])
    assert outputs["scaled"].tolist() == [3, 6]
    assert {name: g.tolist() for name, g in gradients.items()} == {"x": [18, 36], "scaled": [6, 12]}
    assert len(sd.ops()) == size
    with pytest.raises(ad.DTypeError, match='"labels" is int64'):
        sd.calculate_gradients({x: [1]}, sd.placeholder("labels", (), "int64"))


def test_jvp_hvp_jacobian_and_hessian(sd):
    x = sd.placeholder("x", ("n",), "float64")
    y, v, feeds = sd.math.sin(A @ x), np.array([1.0, 2, -1]), {x: X}
    jacobian = np.cos(A @ X)[:, None] * A
    hessians = -np.sin(A @ X)[:, None, None] * A[:, :, None] * A[:, None, :]
    assert_allclose(sd.jacobian(y, x).eval(feeds), jacobian)
    assert_allclose(sd.jvp(y, x, v).eval(feeds), jacobian @ v)
    assert_allclose(sd.hessian(y, x).eval(feeds), hessians)
    assert_allclose(sd.hvp(y, x, v).eval(feeds), hessians.sum(0) @ v)
    assert sd.jacobian(y, x).shape == (2, "n")


def test_lists_of_variables(sd):
    a, b = sd.var("a", X), sd.var("b", np.float64(2))
    y = (a**2).sum() * b
    assert_allclose(sd.jvp(y, [a, b], [np.ones(3), 1]).eval(), 4 * X.sum() + X @ X)
    (aa, ab), (ba, bb) = sd.hessian(y, [a, b])
    assert_allclose(aa.eval(), 4 * np.eye(3))
    assert_allclose([ab.eval(), ba.eval()], [2 * X] * 2)
    assert bb.eval() == 0 and sd.jvp(y, sd.var("c", 1.0), 1).eval() == 0


def test_one_infinite_slope_stays_in_its_own_row_of_a_jacobian(sd):
    x = sd.var("x", [0, 4])
    assert_array_equal(sd.jacobian(sd.math.sqrt(x), x).eval(), [[np.inf, 0], [0, 0.25]])


def test_a_jacobian_can_be_differentiated():
    sd = ad.Graph(seed=0)
    x = sd.var("x", X)
    y = sd.math.tanh(A @ x) * sd.random.normal((2,))
    ad.check_gradients(sd.jacobian(y, x).sum(0) * sd.jvp(y, x, x).sum(), x, order=2)


@pytest.mark.parametrize("transform", ["jacobian", "hessian", "jvp", "hvp"])
def test_the_graph_does_not_grow_with_the_elements(transform):
    def steps(size):
        sd = ad.Graph(executor="numpy")
        x = sd.placeholder("x", (size,))
        result = getattr(sd, transform)(sd.math.tanh(x * x.sum()), x, *[x] * transform.endswith("vp"))
        return len(sd.ops()), len(sd.compile(result).explain().splitlines())

    assert steps(3) == steps(30) and all((np.array(steps(size)) <= steps(3)).all() for size in (300, 30_000))
