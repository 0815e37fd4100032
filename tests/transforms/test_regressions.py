"""Derivatives and substitutions that were once wrong."""

import numpy as np
import pytest

import anydiff as ad


def product_in_a_loop(sd, x):
    return sd.scan(lambda carry, _: (carry * x, None), 1.0, length=2)[0]


@pytest.mark.parametrize("square", [lambda sd, x: x**2, product_in_a_loop])
def test_a_gradient_with_respect_to_a_literal_is_refused(square):
    sd = ad.Graph()
    literal = sd.as_variable(2.0)
    with pytest.raises(ad.ArgumentError, match=r"sd\.identity"):
        sd.grad(square(sd, literal), literal)
    x = sd.identity(literal)
    np.testing.assert_allclose(sd.grad(square(sd, x), x).eval(), 4)


def test_replacing_what_every_body_reads_directly_is_refused():
    sd = ad.Graph()
    literal = sd.as_variable(2.0)
    with pytest.raises(ad.ArgumentError, match="cannot be replaced"):
        sd.substitute(product_in_a_loop(sd, literal), {literal: 3.0})
    with pytest.raises(ad.ArgumentError, match="cannot be replaced"):
        sd.substitute(sd.nn.dropout(sd.ones(4), 0.5), {sd.training: True})
    x = sd.identity(literal)
    assert sd.substitute(product_in_a_loop(sd, x), {x: 3.0}).eval() == 9
