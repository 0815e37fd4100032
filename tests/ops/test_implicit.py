import numpy as np
import pytest
from numpy.testing import assert_allclose

import anydiff as ad
from anydiff.runtime.running import program_for
from tests.serialization.models import on_onnxruntime


@pytest.fixture
def graph():
    return ad.Graph(seed=0, executor="numpy", dtype="float64")


def derivatives(y, x, order):
    found = [y]
    for _ in range(order):
        found.append(y.graph.grad(found[-1], x))
    return found


def test_a_while_loop_may_use_all_its_trips_and_no_more(sd):
    x, most = sd.var("x", 1.0), sd.placeholder("most", (), "int32")
    (y,) = sd.while_loop(lambda v: v < 7, lambda v: v * 2, (x,), max_trips=most)
    assert y.eval({most: 3}) == 8 == sd.grad(y, x).eval({most: 3})
    for result in (y, sd.grad(y, x)):
        with pytest.raises(ad.ConvergenceError, match="while_loop did not converge"):
            result.eval({most: 2})


@pytest.mark.parametrize("limit", [-1, 2.5, True, [1, 2]])
def test_a_bad_limit_of_trips(graph, limit):
    with pytest.raises(ad.ArgumentError, match="while_loop: max_trips must be"):
        graph.while_loop(lambda v: v < 7, lambda v: v * 2, (1.0,), max_trips=limit)


def test_derivatives_need_no_trips_to_settle(graph):
    """It starts at the solution, so the one trip that it makes says nothing of them."""
    a = graph.var("a", 0.25)
    z = graph.fixed_point(lambda z: a * z + 3, 4.0)
    expected = [3 / 0.75, 3 / 0.75**2, 6 / 0.75**3, 18 / 0.75**4]
    assert_allclose(list(graph.output(None, derivatives(z, a, 3)).values()), expected, rtol=1e-11)
    assert_allclose(graph.jvp(z, a, 1.0).eval(), expected[1], rtol=1e-11)
    assert_allclose(graph.grad(z, a, 1e-200).eval(), expected[1] * 1e-200, rtol=1e-11)


def test_a_fixed_point_of_a_tree_with_one_draw(graph):
    a = graph.var("a", [1.0, 2.0])
    found = graph.fixed_point(
        lambda z: {"noisy": z["noisy"] / 8 + a * graph.random.normal((2,), dtype="float64"), "zero": z["zero"] / 8},
        {"noisy": graph.zeros(2), "zero": 1},
    )
    noisy, zero, slope = graph.output(None, found["noisy"], found["zero"], graph.grad(found["noisy"], a)).values()
    assert_allclose(noisy, slope * [1, 2], rtol=1e-11)
    assert abs(zero) < 1e-14


def test_a_wide_float32_layer_reaches_the_default_tolerance():
    sd, generator = ad.Graph(executor="numpy"), np.random.default_rng(0)
    w, x = generator.normal(size=(256, 256)) / 18, generator.normal(size=(8, 256))
    inputs = sd.var("x", x, dtype="float32")
    z = sd.fixed_point(lambda z: sd.math.tanh(z @ w + inputs), sd.zeros_like(inputs))
    found, slope = sd.output(None, z, sd.grad(z[0], inputs)).values()
    assert_allclose(found, np.tanh(found @ w + x), atol=1e-5)
    gains = 1 - found[0].astype("float64") ** 2
    assert_allclose(slope[0], gains * np.linalg.solve(np.eye(256) - w * gains, np.ones(256)), atol=1e-4)


@pytest.mark.parametrize(
    ("solver", "build", "reason"),
    [
        ("fixed_point", lambda sd, x: sd.fixed_point(lambda z: -z, x, max_trips=9), "max_trips=9"),
        ("fixed_point", lambda sd, x: sd.fixed_point(lambda z: z * z + 9, x), "NaN or an infinity"),
        ("fixed_point", lambda sd, x: sd.grad(sd.fixed_point(lambda z: 2 * z - x, x, max_trips=9), x), "max_trips"),
        ("cg", lambda sd, x: sd.linalg.cg(lambda v: v * [1, 2, 3], x, max_trips=2), "max_trips=2"),
        ("cg", lambda sd, x: sd.linalg.cg(lambda v: v * [1, 2, 0], x), ""),
        ("cg", lambda sd, x: sd.linalg.cg(lambda v: v * 2, x * np.nan), "NaN"),
        ("cg", lambda sd, x: sd.linalg.cg(lambda v: v * v * v, x * 0 + 1, x), ""),
    ],
)
def test_a_solver_that_fails_names_itself(graph, solver, build, reason):
    with pytest.raises(ad.ConvergenceError, match=f"{solver} did not converge: .*{reason}"):
        build(graph, graph.var("x", [1.0, 2, 3])).eval()


def test_an_export_fails_too():
    sd = ad.Graph()
    a = sd.placeholder("a", ())
    model = sd.to_onnx(outputs=[sd.fixed_point(lambda z: a * z + 1, 0.0, max_trips=50)])
    assert_allclose(on_onnxruntime(model, {a: np.float32(0.5)})[0], 2, rtol=1e-5)
    with pytest.raises(Exception, match="out of data bounds"):
        on_onnxruntime(model, {a: np.float32(1)})


def test_derivatives_store_no_trips(graph):
    def loops(program):
        for each in program.instructions:
            yield from [each.form.kind] if each.bodies else []
            yield from (kind for body in each.bodies for kind in loops(body))

    a = graph.var("a", [0.5, 0.25])
    for y in (graph.fixed_point(lambda z: a * z + 1, a), graph.linalg.cg(lambda v: a * v, a * a)):
        program, _ = program_for(derivatives(y, a, 3), False)
        assert set(loops(program)) == {"while"}


def test_a_newton_step_over_several_weights(graph):
    w, b = graph.var("w", [0.3, -0.2]), graph.var("b", 0.1)
    loss = graph.math.cosh(w + b).sum() + b * b
    steps = graph.linalg.cg(lambda v: graph.hvp(loss, [w, b], v), graph.grad(loss, [w, b]))
    sinh, cosh = np.sinh([0.4, -0.1]), np.cosh([0.4, -0.1])
    hessian = np.block([[np.diag(cosh), cosh[:, None]], [cosh, cosh.sum() + 2]])
    expected = np.linalg.solve(hessian, [*sinh, sinh.sum() + 0.2])
    assert_allclose(np.hstack(list(graph.output(None, steps).values())), expected, atol=1e-13)


@pytest.mark.parametrize("scale", [0, 1e-30, 1e30])
def test_cg_in_float32_at_any_scale(scale):
    sd, matrix = ad.Graph(executor="numpy"), 2 * np.eye(99) - np.eye(99, k=1) - np.eye(99, k=-1)
    b = np.linspace(1, 2, 99) * scale
    x = sd.linalg.cg(lambda v: matrix @ v, sd.var("b", b, dtype="float32"))
    assert_allclose(x.eval(), np.linalg.solve(matrix, b), rtol=1e-4)


def test_a_preconditioner_serves_the_gradient_too(graph):
    diagonal = graph.var("diagonal", np.logspace(0, 9, 20))
    x = graph.linalg.cg(lambda v: diagonal * v, np.ones(20), preconditioner=lambda r: r / diagonal, max_trips=2)
    assert_allclose(graph.grad(x, diagonal).eval(), -(diagonal.value**-2.0), rtol=1e-12)


def test_a_wrong_rule_inside_a_solver_is_reported(graph):
    @ad.op(inputs={"x": "T"}, outputs={"y": "T"}, dtypes={"T": ad.FLOATS})
    def eighth(sd, x):
        return x / 8

    @ad.derivative(eighth, inputs={"dy": "T"}, outputs={"dx": "T"})
    def eighth_bp(sd, dy):
        return dy / 4

    a = graph.var("a", 1.0)
    with pytest.raises(ad.GradientError, match="is wrong"):
        ad.check_gradients(graph.fixed_point(lambda z: eighth(z) + a, a), [a])


def test_each_array_settles_at_its_own_scale():
    sd = ad.Graph(executor="numpy")
    big, small = sd.var("big", 1e6), sd.var("small", 1e-6)
    found = sd.fixed_point(lambda z: (big, z[1] / 2 + small), (big, 1.0))
    assert_allclose(found[1].eval(), 2e-6, rtol=1e-5)


def test_a_cycle_in_the_last_digit_is_an_answer_and_a_wider_one_is_not(graph):
    def cycling(width):
        return graph.fixed_point(
            lambda z: graph.where(z > 1, z * 0 + 1, 1 + width), graph.ones((), "float64"), **options
        )

    options = {"tolerance": 0, "max_trips": 20}
    assert_allclose(cycling(1e-15).eval(), 1, rtol=2e-15)
    with pytest.raises(ad.ConvergenceError):
        cycling(1e-13).eval()


def test_python_numbers_keep_their_precision(graph):
    z = graph.fixed_point(lambda z: 1 + 1 / z, 1)
    assert z.dtype == "float32"
    assert_allclose((z * graph.var("one", 1.0)).eval(), (1 + 5**0.5) / 2, rtol=1e-11)


def test_complex_systems(graph):
    matrix, b = np.array([[3, 1j], [-1j, 2]]), np.array([1 + 1j, 2])
    assert_allclose(graph.linalg.cg(lambda v: matrix @ v, b).eval(), np.linalg.solve(matrix, b), rtol=1e-12)
    assert_allclose(graph.fixed_point(lambda z: 0.1j * z + b, 0 * b).eval(), b / (1 - 0.1j), rtol=1e-11)
