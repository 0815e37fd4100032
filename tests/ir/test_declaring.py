"""Users' ops and derivatives."""

import subprocess
import sys
import textwrap

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import anydiff as ad
from anydiff.ir.record import spec

T = {"T": ad.FLOATS}
ONE = {"inputs": {"x": "T"}, "outputs": {"y": "T"}, "dtypes": T}


def declare_affine():
    @ad.op(inputs={"x": "T", "scale": "T?", "at": "int64"}, outputs={"y": "T"}, dtypes=T)
    def affine(sd, x, scale, at, *, shift=0.0):
        return (x if scale is None else x * scale)[at] + shift

    return affine


def test_a_body_gets_a_derived_derivative(sd):
    affine = declare_affine()
    x, scale = sd.var("x", [1, 2, 3]), sd.var("scale", 2.0)
    y = affine(x, scale, [2, 2], shift=1.0, name="y")
    assert_array_equal(y.eval(), [7, 7])
    assert [g.eval().tolist() for g in sd.grad(y, [x, scale])] == [[0, 0, 4], 6]
    assert_array_equal(sd.grad(affine(x, None, 0), x).eval(), [1, 0, 0])
    assert dict(affine.derivative.outputs) == {"dx": "T?", "dscale": "T?"}
    assert ad.registered_ops()["affine_bp"] is affine.derivative


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        ({"x": "T", "z": "T", "dy": "T"}, {"dx": "T", "dscale": "T?"}, "its input z is none of"),
        ({"x": "T", "dy": "T"}, {"dx": "T"}, r"outputs must be \(dx, dscale\)"),
        ({"x": "T", "dy": "T"}, {"dx": "T", "dscale": "T?", "dat": "int64"}, r"outputs must be \(dx, dscale\)"),
        ({"x": "T", "dy": "T"}, {"dx": "int64", "dscale": "T?"}, 'dx is declared "int64"'),
        ({"at": "T", "dy": "T"}, {"dx": "T", "dscale": "T?"}, "will be one of: int64"),
        ({"scale": "T", "dy": "T"}, {"dx": "T", "dscale": "T?"}, "scale may be absent"),
        ({"x": "T*", "dy": "T"}, {"dx": "T", "dscale": "T?"}, "the forward op has"),
        ({"x": "T"}, {"dx": "T", "dscale": "T?"}, "must take the gradient"),
        ({"x": "U", "dy": "T"}, {"dx": "T", "dscale": "T?"}, "neither a key of dtypes nor a dtype"),
    ],
)
def test_a_derivative_that_does_not_fit_is_refused_at_the_decorator(inputs, outputs, message):
    affine = declare_affine()
    scope = {}
    exec(f"def affine_bp(sd, {', '.join(inputs)}): pass", {"__name__": __name__}, scope)
    with pytest.raises(ad.SignatureError, match=f"affine_bp: .*{message}"):
        ad.derivative(affine, inputs=inputs, outputs=outputs)(scope["affine_bp"])
    assert spec(affine.derivative).derived


def test_a_function_that_does_not_match_its_declaration():
    with pytest.raises(ad.SignatureError, match=r"declares the inputs \(x\), but its function takes \(z\)"):
        ad.op(**ONE)(lambda sd, z: z)
    with pytest.raises(ad.SignatureError, match="it takes shfit"):

        @ad.derivative(declare_affine(), inputs={"dy": "T"}, outputs={"dx": "T"}, no_gradient="scale")
        def affine_bp(sd, dy, *, shfit=0.0):
            return dy


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (lambda x, dy: (dy, dy), r"expected 1 gradients \(dx\), but got 2"),
        (lambda x, dy: None, "no gradient for input x"),
        (lambda x, dy: dy.sum(), r"input x must be float32\[3\], but is float32\[\]"),
        (lambda x, dy: dy.astype("float64"), r"input x must be float32\[3\], but is float64\[3\]"),
        (lambda x, dy: dy[:2] * x, "do not broadcast"),
    ],
)
def test_a_wrong_gradient_is_refused_when_it_is_built(rule, message):
    @ad.derivative("sin", inputs={"x": "T", "dy": "T"}, outputs={"dx": "T"})
    def broken(sd, x, dy):
        return rule(x, dy)

    sd = ad.Graph()
    x = sd.var("x", shape=(3,))
    y = sd.math.exp(sd.math.sin(x, name="s"))
    sd.set_derivative("sin", broken)
    before = sd.summary()
    with pytest.raises(ad.GradientError, match=f'broken, the derivative of sin "s": .*{message}'):
        sd.grad(y, x)
    assert sd.summary() == before


def test_set_derivative_holds_for_one_graph_and_inside_bodies(sd):
    @ad.derivative(ad.registered_ops()["relu"], inputs={"dy": "T"}, outputs={"dx": "T"})
    def straight_through(sd, dy):
        return dy

    @ad.op(**ONE)
    def doubled_relu(sd, x):
        return 2 * sd.nn.relu(x)

    other = ad.Graph()
    for graph in (sd, other):
        graph.set_loss_variables(doubled_relu(graph.var("x", [-1, 1])))
        assert graph.calculate_gradients(None)["x"].tolist() == [0, 2]
    sd.set_derivative(sd.nn.relu, straight_through)
    assert sd.calculate_gradients(None)["x"].tolist() == [2, 2]
    assert other.calculate_gradients(None)["x"].tolist() == [0, 2]
    sd.set_derivative("relu", None)
    assert sd.calculate_gradients(None)["x"].tolist() == [0, 2]
    with pytest.raises(ad.SignatureError, match="cannot be the derivative"):
        sd.set_derivative("tanh", straight_through)


def test_a_flat_op_can_be_given_a_slope(sd):
    @ad.derivative("round", inputs={"dy": "T"}, outputs={"dx": "T"})
    def unrounded(sd, dy):
        return dy

    sd.set_derivative("round", unrounded)
    x = sd.var("x", [0.4, 1.7])
    total, _ = sd.scan(lambda total, item: (total + sd.math.round(item) ** 2, None), 0.0, x)
    assert_array_equal(sd.grad(total, x).eval(), [0, 4])


def test_running_a_cell_again_redefines_an_op_or_its_rule(sd):
    @ad.op(**ONE)
    def gain(sd, x):
        return x * 2

    sd.set_loss_variables(gain(sd.var("x", 1.0)))
    assert sd.calculate_gradients(None)["x"] == 2
    for slope in (3, 4):

        @ad.derivative(gain, inputs={"dy": "T"}, outputs={"dx": "T"})
        def gain_bp(sd, dy):
            return dy * slope  # noqa: B023

        assert sd.calculate_gradients(None)["x"] == slope
    assert declare_affine() is not declare_affine() is ad.registered_ops()["affine"]


def test_a_users_op_may_share_a_built_in_name(sd):
    @ad.op(**ONE)
    def square(sd, x):
        return x + 100

    x = sd.var("x", 3.0)
    assert (square(x).eval(), sd.math.square(x).eval()) == (103, 9)
    assert ad.registered_ops()["user.square"] is square


def test_a_kernel_op(sd):
    @ad.kernel_op(
        inputs={"x": "T"},
        outputs={"kept": "T", "count": "int64"},
        dtypes=T,
        shapes=lambda x: [(None,), ()],
    )
    def above(xp, x, *, limit):
        return x[x > limit], (x > limit).sum()

    x = sd.placeholder("x", (None,))
    kept, count = above(x * 2, limit=3)
    mean = kept.sum() / kept.shape[0] + count
    assert [mean.eval({x: fed}) for fed in ([1, 2, 3], [5])] == [7, 11]
    with pytest.raises(ad.GradientError, match="above has no derivative; declare above_bp"):
        sd.grad(mean, x)


@pytest.mark.parametrize(
    ("kernel", "error", "message"),
    [
        (lambda x: x[:1], ad.SignatureError, r"returned float32\[1\], but declares float32\[2\]"),
        (lambda x: x.astype("float64"), ad.SignatureError, r"returned float64\[2\]"),
        pytest.param(lambda x: x.fill(0), ValueError, "read-only", marks=pytest.mark.cpu_only),
    ],
)
def test_a_kernel_must_keep_to_its_declaration(sd, kernel, error, message):
    @ad.kernel_op(**ONE, shapes=lambda x: [x])
    def unruly(xp, x):
        return kernel(x)

    x = sd.var("x", [1, 2])
    with pytest.raises(error, match=message):
        unruly(x).eval()
    assert x.value.tolist() == [1, 2]


def test_lists_of_inputs_and_unused_outputs(sd):
    @ad.op(inputs={"xs": "T*"}, outputs={"total": "T", "roots": "T*"}, dtypes=T)
    def total_and_roots(sd, xs):
        return sum(xs), [sd.math.sqrt(x) for x in xs]

    a, b = sd.var("a", -1.0), sd.var("b", 4.0)
    total, (_, root) = total_and_roots([a, b])
    assert [g.eval() for g in sd.grad(total + root, [a, b])] == [1, 1.25]


def test_a_rule_sees_the_forward_ops_draw(sd):
    @ad.op(**ONE)
    def noisy(sd, x):
        return x * sd.random.normal(x.shape)

    x = sd.var("x", np.ones(5, "float32"))
    derived = noisy(x)
    derived_slope = sd.grad(derived, x)

    @ad.derivative(noisy, inputs={"dy": "T"}, outputs={"dx": "T"})
    def noisy_bp(sd, dy):
        return dy * sd.random.normal(dy.shape)

    written = noisy(x)
    values = sd.output(None, derived, derived_slope, written, written_slope := sd.grad(written, x))
    assert_allclose(values[derived], values[derived_slope])
    assert_allclose(values[written], values[written_slope])
    assert not np.allclose(values[derived], values[written])


def test_a_body_cannot_reach_outside():
    sd = ad.Graph()
    w = sd.var("w", 1.0)

    @ad.op(**ONE)
    def leaky(sd, x):
        return x * w

    with pytest.raises(ad.Error, match='cannot reach "w"; pass it in'):
        leaky(w)


def test_other_packages_register_through_entry_points(tmp_path):
    (tmp_path / "plugin.py").write_text(
        textwrap.dedent("""
        import anydiff as ad
        @ad.op(inputs={"x": "T"}, outputs={"y": "T"}, dtypes={"T": ad.FLOATS}, namespace="nn")
        def triple(sd, x):
            return 3 * x
        """)
    )
    info = tmp_path / "plugin-1.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: plugin\nVersion: 1\n")
    (info / "entry_points.txt").write_text("[anydiff.ops]\nbroken = no_such_module\nplugin = plugin\n")
    program = "import anydiff as ad; print(ad.Graph().nn.triple(2.0).eval(), 'triple' in ad.registered_ops())"
    program = f"import sys; sys.path.append({str(tmp_path)!r}); {program}"
    run = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert run.stdout == "6.0 True\n"
    assert "the ops of no_such_module are missing" in run.stderr


@pytest.mark.parametrize(
    ("gradients", "message"),
    [
        (lambda dy: [dy] * 3, "expected 2 gradients for input xs, but got 3"),
        (lambda dy: [dy], "expected 2 gradients for input xs, but got 1"),
        (lambda dy: dy, "dxs is declared a list"),
    ],
)
def test_a_list_input_needs_one_gradient_for_each_item(gradients, message):
    @ad.op(inputs={"xs": "T*"}, outputs={"y": "T"}, dtypes=T)
    def add_all(sd, xs):
        return sum(xs)

    @ad.derivative(add_all, inputs={"dy": "T"}, outputs={"dxs": "T*"})
    def add_all_bp(sd, dy):
        return gradients(dy)

    sd = ad.Graph()
    x = sd.var("x", [1, 2])
    with pytest.raises(ad.GradientError, match=f"add_all_bp.*{message}"):
        sd.grad(add_all([x, sd.ones(2)]), x)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtypes": ad.FLOATS}, "dtypes must map each type variable"),
        ({"no_gradients": "x"}, "there is no option no_gradients="),
        ({"shapes": lambda a, b: [a]}, r"shapes= must take the shapes of \(x\)"),
    ],
)
def test_mistakes_in_the_options(options, message):
    def misdeclared(xp, x):
        return x

    with pytest.raises(ad.SignatureError, match=f"misdeclared: {message}"):
        ad.kernel_op(**ONE | {"shapes": lambda x: [x]} | options)(misdeclared)
    assert "misdeclared" not in ad.registered_ops()


def test_check_op_finds_a_difference_between_tiny_values():
    calls = []

    @ad.kernel_op(inputs={"x": "T"}, outputs={"y": "T"}, dtypes={"T": ad.FLOATS}, shapes=lambda x: [x])
    def drifting(xp, x):
        calls.append(x)
        return x * (2 if len(calls) == 3 else 1)  # the third call is the compiled one

    with pytest.raises(ad.Error, match="compiled code gives"):
        ad.check_op(drifting, np.float32([1e-9, 2e-9]), order=0)
