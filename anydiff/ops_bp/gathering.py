"""Derivatives of `ops.gathering`."""

from __future__ import annotations

from anydiff.ir import (
    FLOATS,
    INTEGERS,
    Builder,
    Shape,
    Variable,
    core,
    derivative,
    derived_from_body,
    dims,
    no_derivative,
)
from anydiff.ops import gathering as ops
from anydiff.ops.cumulative import shifted
from anydiff.ops_bp.common.families import summed_to

_FEW = 64
_DTYPES = {"T": FLOATS, "I": INTEGERS}

no_derivative(ops.check_index, ops.true_positions, ops.nonzero)
derived_from_body(ops.take, ops.take_along_axis)


@derivative(ops.gather_at, inputs={"x": "T", "indices": "I*", "dy": "T"}, outputs={"dx": "T"}, dtypes=_DTYPES)
def gather_at_bp(sd: Builder, x: Variable, indices: list[Variable], dy: Variable) -> Variable:
    return core(sd).ops.scatter_at(sd.zeros_like(x), indices, dy, "add")


def _product_of_the_others(sd: Builder, places: Variable, rows: Variable) -> Variable:
    """For each row, the product of the other rows with the same place, without dividing."""
    order = core(sd).ops.stable_order(places, 0)
    places, rows = places[order], rows[order]

    def before(places: Variable, rows: Variable) -> Variable:
        def trip(product: Variable, item: tuple[Variable, Variable]) -> tuple[Variable, Variable]:
            product = sd.where(item[0], product, 1)
            return product * item[1], product

        continues = places == shifted(sd, places, 0, -1)
        products: Variable = sd.scan(trip, sd.ones(rows.shape[1:], rows.dtype), (continues, rows))[1]
        return products

    others = before(places, rows) * before(places[::-1], rows[::-1])[::-1]
    return others[core(sd).ops.stable_order(order, 0)]


def _is_last(sd: Builder, indexed: Shape, indices: list[Variable], picked: Shape) -> Variable:
    """Whether no later index is of the same place."""
    own, count = core(sd).ops, dims.product(picked)
    turn = own.iota(picked)
    if isinstance(count, int) and count <= _FEW:  # comparing them all takes no array as large as the target
        places, turns = own.gather_at(own.iota(indexed), indices), turn.flatten()
        return ~((places[..., None] == places.flatten()) & (turn[..., None] < turns)).any(-1)
    is_last: Variable = own.gather_at(own.scatter_at(sd.zeros(indexed, "int64"), indices, turn, "max"), indices) == turn
    return is_last


@derivative(
    ops.scatter_at,
    inputs={"x": "T", "indices": "I*", "updates": "T", "y": "T", "dy": "T"},
    outputs={"dx": "T", "dupdates": "T"},
    dtypes=_DTYPES,
)
def scatter_at_bp(
    sd: Builder,
    x: Variable,
    indices: list[Variable],
    updates: Variable,
    y: Variable,
    dy: Variable,
    *,
    mode: str,
) -> tuple[Variable, Variable]:
    gather, scatter = core(sd).ops.gather_at, core(sd).ops.scatter_at
    arriving = gather(dy, indices)
    indexed, trailing = x.shape[: len(indices)], x.shape[len(indices) :]
    picked = arriving.shape[: arriving.ndim - len(trailing)]
    if mode == "add":
        dx, dupdates = dy, arriving
    elif mode == "set":  # of the updates to one place, only the last has any effect
        is_last, dx = _is_last(sd, indexed, indices, picked), scatter(dy, indices, 0, "set")
        dupdates = sd.where(is_last.reshape(picked + (1,) * len(trailing)), arriving, 0)
    elif mode == "mul":
        rows = sd.broadcast_to(updates, arriving.shape).reshape((dims.product(picked), *trailing))
        others = _product_of_the_others(sd, gather(core(sd).ops.iota(indexed), indices).flatten(), rows)
        dx = scatter(dy, indices, updates, "mul")
        dupdates = arriving * gather(x, indices) * others.reshape(arriving.shape)
    else:  # ties share the gradient evenly
        x_wins, update_wins = (x == y) | (x != x), (updates == gather(y, indices)) | (updates != updates)
        share = dy / scatter(x_wins.astype(x.dtype), indices, update_wins.astype(x.dtype), "add")
        dx, dupdates = sd.where(x_wins, share, 0), sd.where(update_wins, gather(share, indices), 0)
    return dx, summed_to(sd, dupdates, updates.shape)
