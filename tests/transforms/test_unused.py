"""A derivative by what the function was not computed from."""

import pytest

import anydiff as ad


@pytest.mark.parametrize("name", ["grad", "jacobian", "hessian", "jvp", "hvp"])
def test_a_new_slice_of_the_input_is_an_error_unless_it_is_allowed(name):
    sd = ad.Graph(0, "numpy")
    points = sd.var("points", [[1.0, 2.0]])
    arguments = ((points**3).sum(), points[:, 0], *[1] * (name in ("jvp", "hvp")))
    with pytest.raises(ad.GradientError, match=r"y was not computed from.*allow_unused=True"):
        getattr(sd, name)(*arguments)
    assert not getattr(sd, name)(*arguments, allow_unused=True).eval().any()


def test_calculate_gradients_refuses_it_too():
    sd = ad.Graph(0, "numpy")
    sd.set_loss_variables(sd.var("w", [1.0]) * 2)
    with pytest.raises(ad.GradientError, match="not computed from"):
        sd.calculate_gradients({}, sd["w"][0])


@pytest.mark.parametrize("dy", [None, [2.0]])
def test_a_derivative_that_has_become_constant_gives_zeros(dy):
    sd = ad.Graph(0, "numpy")
    x, other = sd.var("points", [[1.0, 2.0]])[:, 0], sd.var("other", 1.0)
    second = sd.grad(sd.grad(-x, x, dy), x)
    assert [
        v.eval().sum() for v in (second, sd.grad(second, x), sd.grad(x, other), sd.grad(x.astype(int) * 1.0, x))
    ] == [0] * 4


@pytest.mark.parametrize(("dtype", "uses"), [("bfloat16", 304), ("float16", 8)])
def test_a_narrow_weights_gradient_does_not_stall_over_its_uses(dtype, uses):
    sd = ad.Graph(executor="numpy")
    w, first = sd.var("w", 1, dtype=dtype), 0 if dtype == "bfloat16" else 2048
    assert sd.grad([w * 1 for _ in range(uses)] + [w * first], w).eval() == first + uses
