"""Sums of products over named axes. The work is done by `matmul`."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple, TypeAlias

from anydiff.ir import (
    NUMBERS,
    ArgumentError,
    Builder,
    Dim,
    ShapeError,
    Size,
    Variable,
    core,
    dims,
    function,
    shapes,
)
from anydiff.ir import complex as complex_arrays
from anydiff.ops.common.families import composite
from anydiff.ops.conversion import with_shape

# A letter, or a number for an axis without one. Those under an ellipsis count from the right: ..., -2, -1.
Label: TypeAlias = str | int

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")
_GUESSED_SIZE = 64  # of a dim, for choosing the order of the products


class _Factor(NamedTuple):
    array: Variable
    labels: Sequence[Label]

    @property
    def sizes(self) -> dict[Label, Size]:
        return dict(zip(self.labels, self.array.shape, strict=True))

    def arranged(self, *groups: Sequence[Label]) -> Variable:
        """The array with one axis for each group of labels."""
        sizes = self.sizes
        moved = self.array.transpose([self.labels.index(label) for group in groups for label in group])
        return moved.reshape([dims.product(sizes[label] for label in group) for group in groups])


def _product(sd: Builder, a: _Factor, b: _Factor, kept: Collection[Label]) -> _Factor:
    """`a * b`, summed over the labels that they share and that are not `kept`."""
    batch = [label for label in a.labels if label in b.labels and label in kept]
    summed = [label for label in a.labels if label in b.labels and label not in kept]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    stack = [[label] for label in batch]
    left, right = a.arranged(*stack, rows, summed), b.arranged(*stack, summed, columns)
    labels, sizes = batch + rows + columns, a.sizes | b.sizes
    return _Factor((left @ right if summed else left * right).reshape([sizes[label] for label in labels]), labels)


def _paired_axes(a: Variable, b: Variable, axes: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    axes = shapes.plain(axes)
    if shapes.is_int(axes) and 0 <= axes <= min(a.ndim, b.ndim):
        return tuple(range(a.ndim - axes, a.ndim)), tuple(range(axes))
    if not isinstance(axes, tuple | list) or len(axes) != 2 or None in axes:
        raise ArgumentError(f"axes must be a count up to {min(a.ndim, b.ndim)}, or two lists of axes, not {axes!r}")
    of_a, of_b = shapes.as_axes(axes[0], a.ndim, "axes"), shapes.as_axes(axes[1], b.ndim, "axes")
    if len(of_a) != len(of_b):
        raise ShapeError(f"axes lists {len(of_a)} axes of a, but {len(of_b)} of b")
    return of_a, of_b


@composite("sd", NUMBERS)
def tensordot(sd: Builder, a: Variable, b: Variable, axes: Any = 2) -> Variable:
    """The sum of products over the last `axes` axes of `a` and the first of `b`, or over two lists of axes."""
    partner = dict(zip(*reversed(_paired_axes(a, b, axes)), strict=True))
    labels = [partner.get(axis, a.ndim + axis) for axis in range(b.ndim)]
    b = with_shape(sd, b, tuple((a.shape + b.shape)[label] for label in labels), "b")
    return _product(sd, _Factor(a, range(a.ndim)), _Factor(b, labels), ()).array


def _split_term(term: str) -> tuple[str, bool, str]:
    found = _TERM.fullmatch(term)
    if found is None:
        raise ArgumentError(f"each term of subscripts is made of letters and at most one '...', but one is {term!r}")
    return found[1], bool(found[2]), found[3]


def _operand_labels(term: str, rank: int, place: int) -> list[Label]:
    before, has_ellipsis, after = _split_term(term)
    spare = rank - len(before + after)
    if spare < 0 or (spare and not has_ellipsis):
        raise ShapeError(f"the subscripts {term!r} do not fit operand {place}, which has rank {rank}")
    return [*before, *range(-spare, 0), *after]


def _parse(subscripts: str, ranks: Sequence[int]) -> tuple[list[list[Label]], list[Label]]:
    """The labels of each operand's axes, and of the result's."""
    if not isinstance(subscripts, str):
        raise ArgumentError(f"subscripts must be a string such as 'ij,jk->ik', not {subscripts!r}")
    given, arrow, result = subscripts.replace(" ", "").partition("->")
    terms = given.split(",")
    if len(terms) != len(ranks):
        raise ArgumentError(f"subscripts has {len(terms)} terms, but there are {len(ranks)} operands")
    inputs = [_operand_labels(term, ranks[place], place) for place, term in enumerate(terms)]
    unnamed = sorted({label for labels in inputs for label in labels if isinstance(label, int)})
    if not arrow:
        return inputs, [*unnamed, *sorted(letter for letter in given if letter.isalpha() and given.count(letter) == 1)]
    before, has_ellipsis, after = _split_term(result)
    if unnamed and not has_ellipsis:
        raise ArgumentError("the result in subscripts needs a '...' for the axes that have no letter")
    for letter in before + after:
        if letter not in given or result.count(letter) > 1:
            raise ArgumentError(f"{letter!r} must stand once in the result of subscripts, and in an operand too")
    return inputs, [*before, *unnamed, *after]


def _without_repeats(sd: Builder, factor: _Factor) -> _Factor:
    """The diagonal, for each label that stands more than once."""
    for label in dict.fromkeys(factor.labels):
        axes = tuple(axis for axis, other in enumerate(factor.labels) if other == label)
        if len(axes) > 1:
            moved = sd.moveaxis(factor.array, axes, tuple(range(len(axes))))
            square = moved.shape[:1] * len(axes) + moved.shape[len(axes) :]
            moved = with_shape(sd, moved, square, f"with its axes {label!r} first, the operand")
            diagonal = core(sd).ops.gather_at(moved, [core(sd).ops.iota(moved.shape[:1])] * len(axes))
            factor = _Factor(diagonal, [label, *(other for other in factor.labels if other != label)])
    return factor


def _common_sizes(factors: Sequence[_Factor]) -> dict[Label, Size]:
    sizes: dict[Label, Size] = {}
    for factor in factors:
        for label, size in factor.sizes.items():
            known = sizes.get(label, 1)
            if isinstance(label, int) or known == 1 or size == 1:
                sizes[label] = dims.broadcast(known, size)
            else:
                sizes[label] = shapes.same_size(known, size, f"the sizes of {label!r}")
    return sizes


def _conformed(sd: Builder, factor: _Factor, sizes: dict[Label, Size], place: int) -> _Factor:
    """The factor with each label's common size, less the axes of size 1 that broadcast."""
    own = {label: size for label, size in factor.sizes.items() if size != 1 or sizes[label] == 1}
    named = tuple(size if isinstance(label, int) else sizes[label] for label, size in own.items())
    array = with_shape(sd, factor.array.reshape(list(own.values())), named, f"operand {place}")
    shape = tuple(sizes[label] for label in own)
    return _Factor(array if array.shape == shape else sd.broadcast_to(array, shape), list(own))


def _summed(sd: Builder, factor: _Factor, kept: Collection[Label]) -> _Factor:
    axes = [axis for axis, label in enumerate(factor.labels) if label not in kept]
    array = sd.as_variable(factor.array.sum(axes), factor.array.dtype) if axes else factor.array
    return _Factor(array, [label for label in factor.labels if label in kept])


@composite("internal", NUMBERS)
def einstein_sum(sd: Builder, operands: list[Variable], subscripts: str) -> Variable:
    """`einsum`, with its operands in a list."""
    inputs, output = _parse(subscripts, [operand.ndim for operand in operands])
    factors = [_without_repeats(sd, _Factor(*pair)) for pair in zip(operands, inputs, strict=True)]
    sizes = _common_sizes(factors)
    factors = [_conformed(sd, factor, sizes, place) for place, factor in enumerate(factors)]

    def needed_without(*places: int) -> set[Label]:
        return set(output).union(*(factor.labels for place, factor in enumerate(factors) if place not in places))

    def cost(pair: tuple[int, int]) -> tuple[bool, int]:
        first, second = (set(factors[place].labels) for place in pair)
        left = (sizes[label] for label in (first | second) & needed_without(*pair))
        return first.isdisjoint(second), math.prod(_GUESSED_SIZE if isinstance(n, Dim) else n for n in left)

    factors = [_summed(sd, factor, needed_without(place)) for place, factor in enumerate(factors)]
    while len(factors) > 1:
        first, second = min(itertools.combinations(range(len(factors)), 2), key=cost)
        factors[first] = _product(sd, factors[first], factors[second], needed_without(first, second))
        del factors[second]
    return factors[0].arranged(*([label] for label in output))


@function("sd")
def einsum(sd: Builder, subscripts: str, *operands: Any) -> Any:
    """The sum of products that `subscripts` describes, as in NumPy: "ij,jk->ik", "...ii->...i", "i,i".

    Operands are multiplied two at a time, the pair with the smallest result first. Axes under `...`
    broadcast. An axis with a letter broadcasts only if it is declared with size 1. If any operand is complex, the
    result is an `ad.Complex`.
    """
    if complex_arrays.is_complex(operands):
        return complex_arrays.einsum(sd, subscripts, operands)
    return core(sd).ops.einstein_sum(operands, subscripts)
