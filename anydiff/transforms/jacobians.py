"""Jacobians, Hessians and Laplacians: a derivative along each element of one side, for many elements at once."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from anydiff.ir import ArgumentError, Builder, Shape, ShapeError, Size, Variable, core, dims, dtypes, shapes
from anydiff.ir.cloning import call
from anydiff.ir.node import Function, Node, upstream
from anydiff.ir.record import spec
from anydiff.ir.tracing import Region
from anydiff.ir.types import TensorType
from anydiff.ir.variable import describe, serial_of, type_of
from anydiff.ops.conversion import with_shape
from anydiff.ops.gathering import zeros_if_all
from anydiff.support.errors import EXAMPLES_MIX
from anydiff.transforms.batching import Batcher
from anydiff.transforms.collapsing import Collapser
from anydiff.transforms.derivatives import float_variable, grad, like, several, tangents
from anydiff.transforms.example_axes import MayMix, PerExample, Rows, rows_through
from anydiff.transforms.examples import Value
from anydiff.transforms.vmap import closed_over

_ASSUMED_SIZE = 128  # of a dim that is known only at run time
_MAX_CHUNK_BYTES = 1 << 26  # of the largest array in a pass, over all of the directions that are taken at once
_MAX_UNKNOWN_CHUNK = 128  # directions at once, if their number is known only at run time

_Derivative = Callable[[Variable], Sequence[Variable]]  # from the number of an element


def _assumed(size: Size) -> int:
    return size if isinstance(size, int) else size.substitute(dict.fromkeys(size.symbols, _ASSUMED_SIZE))  # type: ignore[return-value]


def _largest_bytes(nodes: Sequence[Node], moving: set[Variable]) -> int:
    """Of the arrays that depend on those `moving`."""
    largest = 1
    for node in nodes:
        if not moving.isdisjoint(node.inputs):
            moving.update(node.outputs)
            inner = (_largest_bytes(x.nodes, set(x.parameters)) for x in node.regions if node.body is None)
            largest = max(largest, *inner, *(_assumed(y.size) * y.dtype.itemsize for y in node.outputs))
    return largest


def _for_each(sd: Builder, count: Size, derivative: _Derivative, *, summed: bool = False) -> list[Variable]:
    """The derivatives for the elements from 0 to `count`, stacked or `summed`. Many are taken a chunk at a time."""
    if count == 1:
        return [y if summed else y[None] for y in derivative(sd.as_variable(0, dtypes.int64))]
    region = Region(sd)
    number = region.parameter("element", TensorType(dtypes.int64, ()))
    with region.open():
        results = derivative(number)
    function, (*shared, _) = closed_over(sd, region, results, {number: number}, count)

    def all_of(numbers: Variable) -> list[Variable]:
        batcher = (Collapser if summed else Batcher)(sd, numbers.shape[0])
        found = batcher.call(function, [*shared, Value(numbers, True)])
        return list(map(batcher.total if isinstance(batcher, Collapser) else batcher.spread, found))

    chunk = max(_MAX_CHUNK_BYTES // _largest_bytes(function.nodes, {number}), 1)
    if isinstance(count, int) and count <= chunk:
        return all_of(core(sd).ops.iota((count,)))
    chunk = -(-count // -(-count // chunk)) if isinstance(count, int) else min(chunk, _MAX_UNKNOWN_CHUNK)
    # Numbers past the end select nothing, and so give zeros.
    chunks = core(sd).ops.iota(((count + chunk - 1) // chunk, chunk))
    if summed:

        def add_chunk(sums: list[Variable], numbers: Variable) -> tuple[list[Variable], None]:
            return list(map(operator.add, sums, all_of(numbers))), None

        return list(sd.scan(add_chunk, [sd.zeros(y.shape, y.dtype) for y in results], chunks)[0])
    stacks = sd.scan(lambda _, part: (None, all_of(part)), None, chunks)[1]
    return [with_shape(sd, x.flatten(0, 1)[:count], (count, *x.shape[2:]), "the rows") for x in stacks]


def _selection(sd: Builder, x: Variable, batch_dims: int, number: Variable) -> Variable:
    """Where each example has that element. Weighing by a one-hot instead would let in others' infinities."""
    selected: Variable = core(sd).ops.iota(x.shape[batch_dims:]) == number
    return selected


def _own_size(x: Variable, batch_dims: int) -> Size:
    return dims.product(x.shape[batch_dims:])


def _backward_pass(sd: Builder, y: Variable, wrt: list[Variable]) -> Function:
    """Of what it captures, and last the gradient of `y`."""
    region = Region(sd)
    seed = region.parameter("gradient", type_of(y))
    with region.open():
        return region.close([*region.returns(grad(sd, y, wrt, seed)), seed])


def _has_users_rule(sd: Builder, nodes: Sequence[Node]) -> bool:
    """Forward mode is the transpose of a rule, and a user's need not be linear."""
    pending, seen = list(nodes), set[Function]()
    for node in pending:
        rule = core(sd).chosen_derivative(node.op) or node.spec.default_derivative
        if rule is not None and not spec(rule).builtin and not spec(rule).derived:
            return True
        inner = {body for body in (node.body, *node.regions) if body is not None} - seen
        seen |= inner
        pending += [each for body in inner for each in body.nodes]
    return False


def _blocks(sd: Builder, y: Variable, wrt: list[Variable], batch_dims: int) -> list[Variable]:
    """The Jacobians, if the examples do not mix."""
    rows, columns = _assumed(_own_size(y, batch_dims)), sum(_assumed(_own_size(x, batch_dims)) for x in wrt)
    oldest = min(map(serial_of, wrt))
    if not batch_dims and y.ndim and y.shape[0] != 1 and _assumed(_own_size(y, 1)) < columns:
        try:
            with core(sd).transaction():
                return _by_examples(sd, y, wrt)
        except MayMix:
            pass
    if columns < rows and not _has_users_rule(sd, upstream([y], within=lambda node: node.serial > oldest)):
        return [_forward(sd, y, x, batch_dims) for x in wrt]

    def row(number: Variable) -> Sequence[Variable]:
        return grad(sd, sd.where(_selection(sd, y, batch_dims, number), y, 0), wrt)  # type: ignore[no-any-return]

    stacks = (
        _for_each(sd, _own_size(y, batch_dims), row) if y.ndim > batch_dims else [g[None] for g in grad(sd, y, wrt)]
    )
    return [
        _placed(sd, stack, batch_dims, y.shape + x.shape[batch_dims:]) for stack, x in zip(stacks, wrt, strict=True)
    ]


def _placed(sd: Builder, stack: Variable, axis: int, shape: Shape) -> Variable:
    return (sd.moveaxis(stack, 0, axis) if axis else stack).reshape(shape)


def _forward(sd: Builder, y: Variable, x: Variable, batch_dims: int) -> Variable:
    def column(number: Variable) -> Sequence[Variable]:
        return tangents(sd, [y], [(x, sd.ones_like(x))], _selection(sd, x, batch_dims, number))

    (stack,) = _for_each(sd, _own_size(x, batch_dims), column)
    return _placed(sd, stack, y.ndim, y.shape + x.shape[batch_dims:])


def _by_examples(sd: Builder, y: Variable, wrt: list[Variable]) -> list[Variable]:
    """If the first axis of `y` turns out to be of examples that do not mix, one pass serves all of them."""
    size = y.shape[0]

    def row(number: Variable) -> Sequence[Variable]:
        region = Region(sd)
        seed = region.parameter("gradient", type_of(y))
        with region.open():
            # From the seed, so that each example has a guard of its own.
            is_live = (seed != 0) & _selection(sd, y, 1, number)
            captured = region.returns(grad(sd, sd.where(is_live, y, 0), wrt, seed))
        ones = sd.ones(y.shape, y.dtype)
        batcher = PerExample(sd, size, ones, lambda own: _assumed(own) <= max(_assumed(x.size) for x in wrt))
        found = batcher.call(region.close([*captured, seed]), [*map(Value, captured), Value(ones)])
        return [batcher.dense(value) for value in found]

    stacks = _for_each(sd, _own_size(y, 1), row)
    return [_placed(sd, stack, 1, y.shape + x.shape) for stack, x in zip(stacks, wrt, strict=True)]


def _checked(sd: Builder, y: Variable, wrt: list[Variable], batch_dims: int) -> Callable[[Variable], Variable]:
    """Gives a function that passes a result on, unless the examples mix."""
    if not shapes.is_int(batch_dims) or not 0 <= batch_dims <= min(x.ndim for x in (y, *wrt)):
        raise ArgumentError(f"batch_dims must be an integer from 0 to the least rank of y and x, not {batch_dims!r}")
    examples = y.shape[:batch_dims]
    for x in wrt:
        if shapes.shapes_differ(x.shape[:batch_dims], examples):
            raise ShapeError(f"with batch_dims={batch_dims}, {describe(x)} must begin with the axes of {describe(y)}")
    if not batch_dims or _keep_apart(sd, backward := _backward_pass(sd, y, wrt), examples):
        return lambda result: result
    # A gradient that arrives at half of the examples must be exactly 0 at the others.
    bits = core(sd).ops.random_bits(np.uint64(0), core(sd).ops.iota(y.shape).astype(dtypes.uint64))
    weights, numbers = (bits >> 56).astype(y.dtype) / 256 + 0.5, core(sd).ops.iota(examples)
    is_first = sd.where(
        numbers < 2, numbers == 0, core(sd).ops.random_bits(np.uint64(1), numbers.astype("uint64")) % 2 == 0
    )
    holds = sd.as_variable(True)
    for half in (is_first, ~is_first):
        seed = sd.where(half.reshape(examples + (1,) * (y.ndim - batch_dims)), weights, 0)
        for gradient in call(sd, backward, [*backward.parameters[:-1], seed]):
            holds &= ~((abs(gradient) > 0).any(tuple(range(batch_dims, gradient.ndim))) & ~half).any()
    passed = zeros_if_all(sd, holds, f"with batch_dims={batch_dims}, {EXAMPLES_MIX}") == 0
    return lambda result: sd.where(passed, result, math.nan)


def _keep_apart(sd: Builder, backward: Function, examples: Shape) -> bool:
    """Whether that can be shown as the graph is built."""
    untracked = [None] * (len(backward.parameters) - 1)
    try:
        return all(
            set(rows_through(backward, [*untracked, Rows(axis)], size)) <= {None, Rows(axis)}
            for axis, size in enumerate(examples)
        )
    except MayMix:
        return False


def jacobian(sd: Builder, y: Variable | str, x: Any, batch_dims: int = 0) -> Any:
    output, wrt = float_variable(sd, y, "y"), several(sd, x, "x")
    if not wrt:
        return []
    passed = _checked(sd, output, wrt, batch_dims)
    return like(x, list(map(passed, _blocks(sd, output, wrt, batch_dims))))


def hessian(sd: Builder, y: Variable | str, x: Any, batch_dims: int = 0) -> Any:
    wrt = several(sd, x, "x")
    return like(x, [like(x, _blocks(sd, first, wrt, batch_dims)) for first in jacobian(sd, y, wrt, batch_dims)])


def laplacian(sd: Builder, y: Variable | str, x: Any, batch_dims: int = 0) -> Variable:
    output, wrt = float_variable(sd, y, "y"), several(sd, x, "x")
    passed, total = _checked(sd, output, wrt, batch_dims), sd.zeros_like(output)
    for position, variable in enumerate(wrt):

        def curvature(number: Variable, x: Variable = variable) -> Sequence[Variable]:
            direction = sd.broadcast_to(_selection(sd, x, batch_dims, number).astype(x.dtype), x.shape)
            return tangents(sd, tangents(sd, [output], [(x, direction)]), [(x, direction)])

        (term,) = _for_each(sd, _own_size(variable, batch_dims), curvature, summed=True)
        total = total + term if position else term
    return passed(total)
