"""Derivatives of `ops.spectra`.

Only the vectors' gradients are divided by the gaps between values. A used vector's gap of 0 is left to give NaN:
any finite stand-in would be silently wrong for a function of the matrix, such as its logarithm.

Where only some columns are used, the others may have no derivative. So those rules read vectors only through
`_only`, or in a resolvent, whose rule does the same. The next order then finds the same columns used.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from anydiff.ir import FLOATS, Builder, Op, Variable, core, derivative, shapes
from anydiff.ops import spectra as ops
from anydiff.ops.common.families import annotated_inputs
from anydiff.ops.diagonals import on_diagonal, symmetric_from_lower
from anydiff.ops_bp.factorizations import lower_with_half_diagonal


def _rule(forward: Op, **outputs: str) -> Callable[[Callable[..., Any]], Op]:
    """As `float_derivative`, but the inputs that say what is used are booleans."""

    def declare(body: Callable[..., Any]) -> Op:
        inputs = annotated_inputs(body)
        inputs |= {name: port.replace("T", "bool") for name, port in inputs.items() if name.startswith("used")}
        return derivative(forward, inputs=inputs, outputs=outputs, dtypes={"T": FLOATS})(body)

    return declare


def _turn_over(sd: Builder, turn: Variable, gaps: Variable) -> Variable:
    """The antisymmetric part of `turn`, divided by `gaps` off the diagonal."""
    diagonal = on_diagonal(sd, turn)
    return sd.where(diagonal, 0, (turn - turn.mT) / sd.where(diagonal, 1, 2 * gaps))


def _total(terms: list[Variable]) -> Variable:
    return sum(terms[1:], terms[0])


def _kept(sd: Builder, used: Variable | None, x: Variable) -> Variable:
    return x if used is None else sd.where(used, x, 0)


def _only(sd: Builder, used: Variable | None, columns: Variable) -> Variable:
    return columns if used is None else sd.where(used[..., None, :], columns, 0)


def _dots(x: Variable, y: Variable) -> Variable:
    return (x * y).sum(-2, keepdims=True)


def _transposed(x: Variable | None) -> Variable | None:
    return None if x is None else x.mT


@_rule(ops.eigh, da="T")
def eigh_bp(
    sd: Builder,
    w: Variable,
    v: Variable,
    dw: Variable | None,
    dv: Variable | None,
    a: Variable | None = None,
    used_w: Variable | None = None,
    used_v: Variable | None = None,
    *,
    UPLO: str,
) -> Variable:
    terms, used = [], used_w
    if dw is not None:
        terms.append(_only(sd, used_w, v) * _kept(sd, used_w, dw)[..., None, :])
    if dv is not None and (a is None or used_v is None):
        terms.append(v @ _turn_over(sd, v.mT @ dv, w[..., None, :] - w[..., None]))
        used = None
    elif dv is not None and a is not None and used_v is not None:
        columns, symmetric = sd.any(used_v, -2), symmetric_from_lower(sd, a if UPLO == "L" else a.mT)
        terms.append(core(sd).ops.eigh_resolvent(symmetric, w, v, _kept(sd, used_v, dv), columns))
        used = columns if dw is None else None if used_w is None else columns | used_w
    g = _total(terms) @ _only(sd, used, v).mT
    da = lower_with_half_diagonal(sd, 2 * g if used_v is None else g + g.mT)
    return da if UPLO == "L" else da.mT


@_rule(ops.eigh_resolvent, da="T", db="T")
def eigh_resolvent_bp(
    sd: Builder, a: Variable, w: Variable, v: Variable, b: Variable, used: Variable, y: Variable, dy: Variable
) -> tuple[Variable, Variable]:
    own, b, dy = (_only(sd, used, x) for x in (v, b, dy))
    db = core(sd).ops.eigh_resolvent(a, w, v, dy, used)
    # The inverse changes with `a` itself, with the vector that it leaves out, and with that vector's value.
    turned = core(sd).ops.eigh_resolvent(a, w, v, db * _dots(own, b) + y * _dots(own, dy), used)
    return db @ y.mT - (turned + own * _dots(db, y)) @ own.mT, db


def _through_values(sd: Builder, u: Variable, vh: Variable, ds: Variable, used: Variable | None) -> Variable:
    rows = vh if used is None else sd.where(used[..., None], vh, 0)
    return (_only(sd, used, u) * _kept(sd, used, ds)[..., None, :]) @ rows


@_rule(ops.singular_values, da="T")
def singular_values_bp(sd: Builder, a: Variable, ds: Variable, used_s: Variable | None = None) -> Variable:
    u, _, vh = core(sd).ops.reduced_svd(a)
    return _through_values(sd, u, vh, ds, used_s)


def _through_columns(
    sd: Builder, a: Variable, u: Variable, s: Variable, v: Variable, du: Variable, used: Variable
) -> Variable:
    y, z = core(sd).ops.svd_resolvent(a, u, s, v, du, used)
    return y @ _only(sd, used, v).mT + _only(sd, used, u) @ z.mT


def _through_vectors(
    sd: Builder, a: Variable | None, u: Variable, s: Variable, vh: Variable, du: Variable, used: Variable | None
) -> Variable:
    """The gradient that comes through `u`. That through `vh` is the same, for the transposed matrix."""
    if a is not None and used is not None:
        return _through_columns(sd, a, u, s, vh.mT, _kept(sd, used, du), sd.any(used, -2))
    row, column, turn = s[..., None, :], s[..., None], u.mT @ du
    left = u @ (_turn_over(sd, turn, row - column) + _turn_over(sd, turn, row + column))
    if u.shape[-2] != u.shape[-1]:  # the vectors can also leave the space that they span
        left = left + ops.outside_span(sd, u, s, du, turn, True)
    return left @ vh


@_rule(ops.reduced_svd, da="T")
def reduced_svd_bp(
    sd: Builder,
    u: Variable,
    s: Variable,
    vh: Variable,
    du: Variable | None,
    ds: Variable | None,
    dvh: Variable | None,
    a: Variable | None = None,
    used_u: Variable | None = None,
    used_s: Variable | None = None,
    used_vh: Variable | None = None,
) -> Variable:
    terms = [] if ds is None else [_through_values(sd, u, vh, ds, used_s)]
    if du is not None:
        terms.append(_through_vectors(sd, a, u, s, vh, du, used_u))
    if dvh is not None:
        terms.append(_through_vectors(sd, _transposed(a), vh.mT, s, u.mT, dvh.mT, _transposed(used_vh)).mT)
    return _total(terms)


@_rule(ops.svd_resolvent, da="T", db="T")
def svd_resolvent_bp(
    sd: Builder,
    a: Variable,
    u: Variable,
    s: Variable,
    v: Variable,
    b: Variable,
    used: Variable,
    y: Variable,
    z: Variable,
    dy: Variable | None,
    dz: Variable | None,
) -> tuple[Variable, Variable]:
    own_u, own_v = _only(sd, used, u), _only(sd, used, v)
    halves, du, dv = [], [], []
    if dy is not None:
        halves.append(core(sd).ops.svd_resolvent(a, u, s, v, dy, used))
        du.append(y * _dots(own_u, _only(sd, used, dy)))
    if dz is not None:
        halves.append(core(sd).ops.svd_resolvent(a.mT, v, s, u, dz, used)[::-1])
        dv.append(z * _dots(own_v, _only(sd, used, dz)))
    db, below = (_total(list(parts)) for parts in zip(*halves, strict=True))
    du.append(db * _dots(own_u, _only(sd, used, b)))
    # The inverse changes with `a` itself, with the vectors that it leaves out, and with their value.
    da = db @ z.mT + y @ below.mT - _through_columns(sd, a, u, s, v, _total(du), used)
    ds = _dots(db, y) + _dots(below, z)
    if dv:
        da = da - _through_columns(sd, a.mT, v, s, u, dv[0], used).mT
    if dv and v.shape[-2] != v.shape[-1]:
        # Terms in 1 / s cancel here. Where s is mere rounding, so is what they leave, however likely it looks.
        is_lost = used & (sd.as_variable(v.shape[-2]) > v.shape[-1]) & (s <= 4 * np.finfo(s.dtype).eps * s[..., :1])
        ds = ds + sd.where(is_lost[..., None, :], sd.as_variable(np.nan, s.dtype), 0)
    return da - (own_u * ds) @ own_v.mT, db


def _seeds(
    sd: Builder, a: Variable, u: Variable, s: Variable, v: Variable, du: Variable, used: Variable | None
) -> list[tuple[Variable, Variable]]:
    """(variable, its gradient) for the square that `u` is completed to, reading only what is `used` of it."""
    size, count = u.shape[-2:]
    if used is None or size == count:
        return [(_kept(sd, used, ops.completed(sd, u)), du)]
    # Each added column is made of all of `u`, so only a matrix that uses one may differentiate it.
    needed, du = sd.any(used[..., count:], (-2, -1), keepdims=True), sd.where(used, du, 0)
    is_lone = sd.as_variable(size - count) == 1
    basis = sd.where(needed & ~is_lone, u, sd.stop_gradient(u))
    if not shapes.differ(size - count, 1):
        # A lone one depends on the span alone. This basis of it equals `u` here, and is smooth where values repeat.
        scaled = sd.stop_gradient(sd.where(needed & is_lone, v / s[..., None, :], 0))
        basis = basis + sd.where(needed & is_lone, (a - sd.stop_gradient(a)) @ scaled, 0)
    added = ops.completed(sd, basis)[..., count:]
    return [(_kept(sd, used[..., :count], u), du[..., :count]), (added, du[..., count:])]


@_rule(ops.full_svd, da="T")
def full_svd_bp(
    sd: Builder,
    a: Variable,
    du: Variable | None,
    ds: Variable | None,
    dvh: Variable | None,
    used_u: Variable | None = None,
    used_s: Variable | None = None,
    used_vh: Variable | None = None,
) -> Variable:
    u, s, vh = core(sd).ops.reduced_svd(a)
    seeds = [] if ds is None else [(_kept(sd, used_s, s), ds)]
    if du is not None:
        seeds += _seeds(sd, a, u, s, vh.mT, du, used_u)
    if dvh is not None:
        seeds += _seeds(sd, a.mT, vh.mT, s, u, dvh.mT, _transposed(used_vh))
    (da,) = core(sd).backpropagate(seeds, [a])
    assert da is not None
    return da
