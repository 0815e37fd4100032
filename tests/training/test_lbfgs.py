import numpy as np
import onnxruntime
import pytest
from numpy.testing import assert_allclose
from scipy import optimize, special

import anydiff as ad

START = np.array([1.2, -1, 1.5, 0.3, 2])


def graph():
    return ad.Graph(seed=0, executor="numpy", dtype="float64")


def rosenbrock(sd, dtype="float64", scale=1.0, **settings):
    """A step, and its position, which is held in weights of two shapes."""
    x = sd.concat(
        [sd.var("a", START[:4].reshape(2, 2), dtype=dtype).flatten(), sd.var("b", START[4], dtype=dtype)[None]]
    )
    loss = (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum() * scale
    return sd.train_step(loss, ad.LBFGS(**settings)), x


def test_each_iteration_is_bfgs_with_strong_wolfe_conditions(sd):
    step, x = rosenbrock(sd, history=3)
    pairs = []
    for _ in range(25):
        before, loss, after = x.eval(), step().loss, x.eval()
        gradient, taken = optimize.rosen_der(before), after - before
        assert loss == pytest.approx(optimize.rosen(before), rel=1e-12)
        assert optimize.rosen(after) <= loss + 1e-4 * gradient @ taken
        assert abs(optimize.rosen_der(after) @ taken) <= 0.9 * abs(gradient @ taken)
        inverse = np.eye(5) * (pairs[-1][0] @ pairs[-1][1] / (pairs[-1][1] @ pairs[-1][1]) if pairs else 1)
        for s, y in pairs[-3:]:
            projection = np.eye(5) - np.outer(s, y) / (s @ y)
            inverse = projection @ inverse @ projection.T + np.outer(s, s) / (s @ y)
        direction = -inverse @ gradient
        assert_allclose(taken / np.linalg.norm(taken), direction / np.linalg.norm(direction), atol=1e-9)
        pairs.append((taken, optimize.rosen_der(after) - gradient))


@pytest.mark.parametrize(
    ("dtype", "scale", "tolerance"),
    [("float64", 1.0, 1e-9), ("float64", 1e-30, 1e-9), ("float64", 1e30, 1e-9), ("float32", 1.0, 1e-4)],
)
def test_it_converges_as_scipy_does_and_then_stays(dtype, scale, tolerance):
    theirs = optimize.minimize(optimize.rosen, START, jac=optimize.rosen_der, method="L-BFGS-B", tol=1e-14)
    step, x = rosenbrock(graph(), dtype, scale)
    losses = [step().loss for _ in range(2 * theirs.nit)]
    assert_allclose(x.eval(), theirs.x, atol=1e-6 + tolerance)
    assert_allclose(x.eval(), 1, atol=tolerance)
    assert (np.diff(losses) <= 0).all()


def test_weight_decay_gives_ridge_logistic_regression():
    sd, generator = graph(), np.random.default_rng(0)
    points, signs = generator.standard_normal((40, 3)), generator.choice([-1.0, 1], 40)
    w, b, x = sd.var("w", shape=3), sd.var("b", 0.0), sd.placeholder("x", ("batch", 3))
    sd.set_loss_variables(-sd.nn.log_sigmoid((x @ w + b) * signs).mean())
    sd.fit({"x": points}, ad.LBFGS(weight_decay=0.3, groups={"b": {"weight_decay": 0}}), epochs=15, shuffle=False)
    theirs = optimize.minimize(
        lambda p: 0.15 * p[:3] @ p[:3] - special.log_expit((points @ p[:3] + p[3]) * signs).mean(),
        np.zeros(4),
        tol=1e-10,
    )
    assert_allclose([*w.value, b.value], theirs.x, atol=1e-6)


def test_a_trial_that_is_not_finite_is_shortened():
    sd = graph()
    w = sd.var("w", 0.01)
    step = sd.train_step(1000 * w - sd.math.log(w), ad.LBFGS())
    for _ in range(20):
        step()
    assert w.value == pytest.approx(1e-3, rel=1e-6)
    w.value = -1
    with pytest.raises(ad.NotFiniteError, match="log"):
        step()


def counted_step(sd, calls):
    """Of a quadratic, which notes where its gradient is taken."""

    @ad.kernel_op(inputs={"x": "float64"}, outputs={"y": "float64"}, shapes=lambda x: [x])
    def noted_gradient(xp, x):
        calls.append(x)
        return x

    @ad.op(inputs={"x": "float64"}, outputs={"y": "float64"})
    def watched(sd, x):
        return x + 0

    @ad.derivative(watched, inputs={"dy": "float64"}, outputs={"dx": "float64"})
    def watched_bp(sd, dy):
        return noted_gradient(dy)

    w, target = sd.var("w", [1.0, 2.0, 3.0]), sd.placeholder("target", (3,))
    return sd.train_step(((watched(w) - target) ** 2 * [0.5, 0.6, 0.7]).sum(), ad.LBFGS()), w


def test_the_last_gradient_is_used_again_only_while_it_holds():
    calls = []
    step, w = counted_step(graph(), calls)

    def gradients_taken(target):
        calls.clear()
        step({"target": np.full(3, target)})
        return len(calls)

    assert [gradients_taken(0) for _ in range(3)] == [2, 1, 1]
    w.value = -w.value  # the loss is the same there
    assert [gradients_taken(0), gradients_taken(0), gradients_taken(1), gradients_taken(1)] == [2, 1, 2, 1]


def test_other_data_with_the_same_loss_gets_its_own_gradient(sd):
    w, target = sd.var("w", 0.0), sd.placeholder("target", ())
    step = sd.train_step((w - target) ** 2, ad.LBFGS())
    step({target: 2})
    assert w.value == 1 and step({target: 0}).loss == 1 and w.value == 0


@pytest.mark.parametrize(("start", "target"), [(0, 1e9), (1e9, 1e9 + 1024)])
def test_a_first_step_that_rounding_swallows_is_lengthened(start, target):
    sd = graph()
    w = sd.var("w", start, dtype="float32")
    step = sd.train_step((w - target) ** 2, ad.LBFGS())
    for _ in range(5):
        step()
    assert w.value == target


def test_a_search_sees_one_draw_and_moves_running_statistics_once():
    sd, norm = graph(), ad.layers.BatchNorm(momentum=0.5, affine=False)
    w, noise = sd.var("w", [5.0, -5.0]), sd.random.normal((2,), dtype="float64")
    loss = ((w - noise) ** 2).sum() + 0 * norm(w[:, None] + 4).sum()
    step = sd.train_step(loss, ad.LBFGS(), outputs=[noise])
    step()
    assert norm.running_mean.value == 2
    for _ in range(3):  # the curvature is known by now, so each iteration lands on its own draw
        assert_allclose(step()[noise], w.value)


def test_it_saves_resumes_and_exports(tmp_path):
    step, x = rosenbrock(graph(), history=4, learning_rate=ad.schedules.WarmUp(1.0, 2))
    for _ in range(6):
        step()
    x.graph.save(tmp_path / "model")
    loaded = ad.load(tmp_path / "model", "numpy").steps["step"]
    session = onnxruntime.InferenceSession(step.to_onnx().SerializeToString(), _quiet())
    outputs, feeds, exported = [output.name for output in session.get_outputs()], {}, []
    for _ in range(6):
        results = dict(zip(outputs, session.run(None, feeds), strict=True))
        feeds = {name.removesuffix(".next"): value for name, value in results.items() if name.endswith(".next")}
        exported.append(results[outputs[0]])
    losses = [step().loss for _ in range(6)]
    assert [loaded().loss for _ in range(6)] == losses and repr(loaded.updater) == repr(step.updater)
    assert_allclose(exported, losses, rtol=1e-9)


def _quiet():
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    return options


def test_weights_of_two_dtypes_and_one_that_is_frozen_on_the_way():
    sd = graph()
    a, b, c = sd.var("a", 3.0, dtype="float32"), sd.var("b", [1.0, 2]), sd.var("c", 4.0)
    step = sd.train_step((a - c) ** 2 + ((b - a) ** 2).sum() + c**2, ad.LBFGS())
    step(), sd.convert_to_constant(c)
    held = c.value
    for _ in range(12):
        step()
    assert_allclose([a.value, *b.value, c.value], held, rtol=1e-5)


@pytest.mark.parametrize(
    "settings",
    [
        {"history": 0},
        {"max_evaluations": 2.5},
        {"l1": 0.1},
        {"clip_norm": 1},
        {"accumulate": 2},
        {"groups": {"w": {"history": 3}}},
    ],
)
def test_a_bad_setting_is_named(settings):
    with pytest.raises(ad.ArgumentError, match=next(iter(settings)).removesuffix("s")):
        ad.LBFGS(**settings)


def test_narrow_weights_are_refused():
    sd = graph()
    with pytest.raises(ad.DTypeError, match="float32 or float64"):
        sd.train_step(sd.var("w", 1, dtype="float16") ** 2, ad.LBFGS())
