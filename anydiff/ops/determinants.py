"""Determinants, and the family of ops that their derivatives of every order belong to."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np

from anydiff.ir import FLOATS, Array, Shape, kernel_op, shapes
from anydiff.ops.common.lapack import lapack_op, on_finite, on_host, square_shape


@lapack_op("linalg", "a", "y", lambda a: [square_shape(a)[:-2]])
def det(xp: Any, a: Array) -> Array:
    """The determinant of each matrix, or NaN for one that is not finite.

    Its derivatives of every order are right at singular matrices too. For a matrix of size n, that
    of order k takes memory for n ** k numbers.
    """
    return on_finite(xp, lambda a: [xp.linalg.det(a)], a)[0]


@lapack_op("linalg", "a", "sign logabsdet", lambda a: [square_shape(a)[:-2]] * 2)
def slogdet(xp: Any, a: Array) -> list[Array]:
    """`(sign, logabsdet)`: the determinant's sign, and the logarithm of its size. Both are NaN if `a` is not finite.

    A singular matrix gives 0 and -inf, and running the gradient there is an error.
    """
    return on_finite(xp, xp.linalg.slogdet, a)


def _products_of_the_others(values: Array, count: int) -> tuple[Array, Array]:
    """For each choice of `count` places, the product of the values elsewhere; 0 if a place is chosen twice.

    Returns the products divided by a power of two, so that they cannot overflow, and that power's exponent.
    """
    places = np.indices(values.shape[-1:] * count, sparse=True)
    is_zero = values == 0
    logs, zeros_left = (
        part.sum(-1)[(..., *[None] * count)] - sum(part[..., place] for place in places)
        for part in (np.log2(np.where(is_zero, 1, values)), is_zero)
    )
    vanishes = zeros_left > 0
    for first, second in itertools.combinations(places, 2):
        vanishes |= first == second
    logs[vanishes] = -np.inf
    largest = logs.max(tuple(range(-count, 0)), keepdims=True, initial=-np.inf)
    exponent = np.where(np.isfinite(largest), np.ceil(largest), 0)
    return np.exp2(logs - exponent), exponent.reshape((*values.shape[:-1], 1, 1)).astype("int64")


def _cofactors_at_diagonal(values: Array, directions: list[Array]) -> tuple[Array, Array]:
    """Leibniz's formula, in which one row is left out and each direction stands in for another."""
    count = len(directions) + 1
    products, exponent = _products_of_the_others(values, count)
    total = np.zeros(values.shape + values.shape[-1:])
    for columns in itertools.permutations(range(count)):
        sign = (-1) ** sum(first > second for first, second in itertools.combinations(columns, 2))
        factors: list[Any] = [products, [..., *range(count)]]
        for row, direction in enumerate(directions, 1):
            factors += [direction, [..., row, columns[row]]]
        part = np.einsum("...ii->...i", total) if columns[0] == 0 else total
        part += sign * np.einsum(*factors, [..., *dict.fromkeys([0, columns[0]])])
    return total, exponent


def _cofactors(a: Array, directions: list[Array]) -> Array:
    # Rows and columns are first brought to one scale, or the SVD would lose the small ones.
    rows = np.frexp(np.abs(a).max(-1, keepdims=True, initial=0))[1]
    columns = np.frexp(np.abs(np.ldexp(a, -rows)).max(-2, keepdims=True, initial=0))[1]
    scales = rows + columns
    u, values, vh = np.linalg.svd(np.ldexp(a, -scales))
    turned = [u.mT @ np.ldexp(direction.astype("float64"), -scales) @ vh.mT for direction in directions]
    total, exponent = _cofactors_at_diagonal(values, turned)
    exponent += rows.sum(-2, keepdims=True) + columns.sum(-1, keepdims=True)
    sign = np.sign(np.linalg.det(u @ vh))[..., None, None]
    return np.ldexp(sign * (u @ total @ vh), exponent - scales)


def _cofactors_shape(a: Shape, directions: list[Shape]) -> list[Shape]:
    for direction in directions:
        shapes.require_broadcast(direction, a)
    return [square_shape(a)]


@kernel_op(
    inputs={"a": "T", "directions": "T*"},
    outputs={"y": "T"},
    dtypes={"T": FLOATS},
    shapes=_cofactors_shape,
    namespace="internal",
)
def cofactors(xp: Any, a: Array, directions: list[Array]) -> Array:
    """The gradient of `det`, differentiated once along each direction. It never divides by a singular value."""

    def routine(a: Array, *directions: Array) -> list[Array]:
        return on_finite(np, lambda a: [_cofactors(a, list(directions))], a)

    return on_host(xp, "the derivatives of det", routine, a, *directions)[0]
