import math

import numpy as np
import pytest
import scipy.integrate
import scipy.linalg
from numpy.testing import assert_allclose

import anydiff as ad


@pytest.fixture
def graph():
    return ad.Graph(seed=0, executor="numpy", dtype="float64")


def by_scipy(fn, y0, t):
    return scipy.integrate.solve_ivp(fn, (t[0], t[-1]), y0, "DOP853", t, rtol=1e-12, atol=1e-12).y.T


def van_der_pol(t, y):
    return [y[1], (1 - y[0] * y[0]) * y[1] - y[0] + t]


@pytest.mark.parametrize("t", [[0, 0.1, 3], [1, 0.5, 0]])
def test_it_matches_scipy(graph, t):
    ys = graph.odeint(van_der_pol, [2.0, 0.0], np.array(t, float))
    assert_allclose(ys.eval(), by_scipy(van_der_pol, [2, 0], t), atol=1e-7)


def test_rk4_is_of_order_4_at_any_count_of_times(graph):
    t = graph.placeholder("t", ("times",))
    ys, exact = graph.odeint(van_der_pol, [2, 0], t, method="rk4"), by_scipy(van_der_pol, [2, 0], [0, 1])[-1]
    coarse, fine = (abs(ys.eval({t: np.linspace(0, 1, n + 1)})[-1] - exact).max() for n in (20, 40))
    assert ys.shape == (*t.shape, 2) and 14 < coarse / fine < 18


def test_times_may_repeat_turn_back_or_be_one(graph):
    t = graph.placeholder("t", ("times",))
    ys = graph.odeint(lambda t, y: y, 1.0, t)
    slope = graph.grad(ys[-1], t)
    for times in ([0, 0, 0.2, 0.2, -0.1], [3, 3], [5]):
        values, dt = graph.output({t: times}, ys, slope).values()
        assert_allclose(values, np.exp(np.subtract(times, times[0])), rtol=1e-8)
        assert_allclose(dt, values[-1] * (np.eye(len(times))[-1] - np.eye(len(times))[0]), atol=1e-7)


def test_derivatives_at_rest_where_any_step_suits_the_solution(graph):
    y0, push = graph.var("y0", 0.0), graph.var("push", 0.0)
    end = graph.odeint(lambda t, y: push * graph.math.cos(9 * t) - y, y0, [0, 3], rtol=1e-7)[-1]
    forced = (math.cos(27) + 9 * math.sin(27) - math.exp(-3)) / 82
    assert_allclose(list(graph.output(None, graph.grad(end, [y0, push])).values()), [math.exp(-3), forced], rtol=1e-4)


def test_the_gradient_of_a_fast_decay_over_more_steps_than_a_chunk():
    """Integrated backward, this solution would grow by exp(1200)."""
    sd = ad.Graph(executor="native", dtype="float64")
    rate = sd.var("rate", 400.0)
    end = sd.odeint(lambda t, y: rate * (t - y), 1.0, [0, 1, 3])[-1]
    assert_allclose(sd.grad(end, rate).eval(), 400.0**-2, rtol=1e-5)


def test_a_complex_state_in_a_tree_keeps_float32():
    sd = ad.Graph(executor="numpy")
    z0 = ad.Complex(sd.var("x", [1.0, 2.0]))
    ys = sd.odeint(lambda t, y: {"z": 1j * y["z"], "clock": 1}, {"z": z0, "clock": 0}, np.array([0.0, 2.0]))
    assert ys["clock"].dtype == "float32"
    assert_allclose(ys["z"].eval()[1], np.exp(2j) * np.array([1, 2]), rtol=1e-4)


def test_a_step_that_leaves_the_domain_is_tried_again(graph):
    y0 = graph.var("y0", 1.0)
    end = graph.odeint(lambda t, y: -graph.math.sqrt(y), y0, [0, 1.99], rtol=1e-4, atol=1e-6)[-1]
    assert_allclose(list(graph.output(None, end, graph.grad(end, y0)).values()), [0.005**2, 0.005], rtol=0.05)


@pytest.mark.parametrize(
    ("fn", "options", "reason"),
    [
        (lambda t, y: -1e6 * y, {"max_steps": 20}, "more than max_steps=20 steps"),
        (lambda t, y: y * np.nan, {}, "shrunk to nothing"),
        (lambda t, y: y * y, {"rtol": 1e-3}, "shrunk to nothing"),
        (lambda t, y: 3 * y * y, {"rtol": 1e-8, "atol": 1e-10, "max_steps": 2000}, "shrunk to nothing"),
    ],
)
def test_a_failure_names_the_solver(graph, fn, options, reason):
    with pytest.raises(ad.ConvergenceError, match=f"odeint did not converge: .*{reason}"):
        graph.odeint(fn, graph.var("y0", 1.0), [0, 2], **options).eval()


@pytest.mark.long
@pytest.mark.parametrize("method", ["dopri5", "rk4"])
def test_three_orders_by_a_matrix_the_start_and_the_end(sd, method):
    matrix, start = np.array([[-0.5, 2], [-1, 0.1]]), np.array([1.0, 0.5])
    s = sd.var("s", np.float64(0))
    times = sd.as_variable(np.linspace(0, 1, 3 if method == "dopri5" else 400)) * (1 + s)
    y = sd.odeint(lambda t, y: (1 + s) * matrix @ y, (1 + s) * start, times, method=method, rtol=1e-10)[-1, 0]
    circle = 0.1 * np.exp(2j * np.pi * np.arange(32) / 32)  # Cauchy's formula gives the Taylor series
    series = np.fft.fft([(scipy.linalg.expm((1 + z) ** 2 * matrix) @ start)[0] * (1 + z) for z in circle]).real / 32
    for order in range(4):
        assert_allclose(y.eval(), series[order] * math.factorial(order) / 0.1**order, rtol=1e-6)
        y = sd.grad(y, s)
