"""What is known of a small variable before the graph runs. This is how a file's shape arithmetic becomes dims.

It works on our primitives, so no ONNX op needs a second, symbolic rule. A value is an ordinary array
if all of it is known, and otherwise an array of objects: numbers, dims, ratios and `UNKNOWN`.
A truth that depends on sizes is a dim that is 0 or 1.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from anydiff.executors.interpreter import NDArray
from anydiff.ir import Dim, Variable, dims, dtypes, forms
from anydiff.ir.dims import terms_of
from anydiff.ir.node import Function, Node, refill, symbols_in, upstream
from anydiff.ir.record import with_lists
from anydiff.ir.variable import is_literal, stored_array
from anydiff.support.errors import Error

UNKNOWN = object()
_MAX_ELEMENTS = 4096
_LONGEST_DIM = 2000  # in characters of its canonical form, which repeated products would double


class Known(NamedTuple):
    array: NDArray
    sources: frozenset[Variable] = frozenset()  # the stored constants that it was worked out from


class _Ratio(NamedTuple):
    """A float that is a size over a number."""

    size: Dim
    denominator: int = 1


def _is_small(variable: Variable) -> bool:
    return all(isinstance(size, int) for size in variable.shape) and (
        math.prod(max(size, 1) for size in variable.shape) <= _MAX_ELEMENTS
    )


def _is_symbolic(item: Any) -> bool:
    return item is UNKNOWN or isinstance(item, Dim | _Ratio)


class Evaluator:
    def __init__(self) -> None:
        self._known: dict[Variable, Known | None] = {}
        self.sizes: set[Dim] = set()  # those of some array, and so not negative
        self._elementwise: dict[str, Callable[..., Any]] = {
            "add": functools.partial(_add, operator.add),
            "subtract": functools.partial(_add, operator.sub),
            "negative": _on_sizes(operator.neg),
            "floor_divide": _on_sizes(operator.floordiv),
            "mod": _on_sizes(operator.mod),
            "multiply": _multiply,
            "divide": _divide,
            "power": _on_sizes(lambda x, b: x**b if isinstance(b, int) and 0 <= b <= 4 else UNKNOWN),
            "floor": lambda x: _Ratio(x.size // x.denominator) if isinstance(x, _Ratio) else UNKNOWN,
            "ceil": lambda x: _Ratio(-(-x.size // x.denominator)) if isinstance(x, _Ratio) else UNKNOWN,
            "maximum": _on_sizes(dims.maximum),
            "minimum": _on_sizes(dims.minimum),
            "abs": _on_sizes(lambda x: x if self.is_nonnegative(x) else dims.maximum(x, -x)),
            "less": _on_sizes(self._less),
            "greater": _on_sizes(lambda a, b: self._less(b, a)),
            "less_equal": _on_sizes(lambda a, b: self._less(a, b + 1)),
            "greater_equal": _on_sizes(lambda a, b: self._less(b, a + 1)),
            "equal": _on_sizes(self._equal),
            "not_equal": _on_sizes(lambda a, b: 1 - self._equal(a, b)),
            "logical_not": _on_sizes(lambda x: 1 - x),
            "logical_and": lambda a, b: False if False in (a, b) else _on_sizes(operator.mul)(a, b),
            "logical_or": lambda a, b: True if True in (a, b) else _on_sizes(dims.maximum)(a, b),
            "logical_xor": _on_sizes(lambda a, b: a + b - 2 * a * b),
            "where": _where,
        }

    def value(self, variable: Variable) -> Known | None:
        """None for a variable that is too large, or whose shape is not known."""

        def is_new(node: Node) -> bool:
            return node.outputs[0] not in self._known and any(map(_is_small, node.outputs))

        self._evaluate(upstream([variable], within=is_new), self._known)
        return _look_up(variable, self._known)

    def is_nonnegative(self, size: Any) -> bool:
        if not isinstance(size, Dim):
            return isinstance(size, int | float) and size >= 0
        whole = size - terms_of(size).get((), 0)
        return dims.never_negative(size) or size in self.sizes or (whole in self.sizes and size - whole >= 0)

    def _less(self, a: Any, b: Any) -> Any:
        if self.is_nonnegative(b - a - 1):
            return True
        return False if self.is_nonnegative(a - b) else dims.minimum(dims.maximum(b - a, 0), 1)

    def _equal(self, a: Any, b: Any) -> Any:
        return False if True in (orders := (self._less(a, b), self._less(b, a))) else 1 - sum(orders)

    def _evaluate(self, nodes: Sequence[Node], known: dict[Variable, Known | None]) -> None:
        for node in nodes:
            inputs = [_look_up(variable, known) for variable in node.inputs]
            results: Sequence[Known | None] = [None] * len(node.outputs)
            if any(map(_is_small, node.outputs)):
                results = self._call(node.body, inputs) if node.body else [self._primitive(node, inputs), *results[1:]]
            known.update(zip(node.outputs, results, strict=True))

    def _call(self, body: Function, inputs: Sequence[Known | None]) -> list[Known | None]:
        known = dict(zip(body.parameters, inputs, strict=True))
        self._evaluate(body.nodes, known)
        return [_look_up(result, known) for result in body.results]

    def _primitive(self, node: Node, inputs: Sequence[Known | None]) -> Known | None:
        given = [known for known in inputs if known is not None]
        if len(given) < len(inputs) or len(node.outputs) > 1 or node.regions or not node.spec.builtin:
            return None
        if given and all(k.array.dtype == object and all(x is UNKNOWN for x in k.array.flat) for k in given):
            return None
        output = node.outputs[0]
        try:
            with np.errstate(all="ignore"):
                array = self._array(node, [known.array for known in given])
        except (Error, ArithmeticError):  # a branch that is never taken may hold such a fault
            return None
        if array is None or any(isinstance(x, Dim) and len(x.key) > _LONGEST_DIM for x in _objects(array)):
            return None
        array = array if any(map(_is_symbolic, _objects(array))) else array.astype(output.dtype)
        return Known(array, frozenset().union(*(known.sources for known in given)))

    def _array(self, node: Node, arrays: list[NDArray]) -> NDArray | None:
        form, output = node.spec.traits.form, node.outputs[0]
        if isinstance(form, forms.Fill) and isinstance(node.attributes["size"], Dim):
            return _each(lambda: _converted(node.attributes["size"], output, self))
        if symbols_in(tuple(node.attributes.values())):
            return None
        if all(array.dtype != object for array in arrays):
            return _kernel(node, arrays, node.attributes)
        if isinstance(form, forms.Reshape | forms.View) or node.op.name == "concat":
            return None if node.op.name == "sliding_windows" else _kernel(node, arrays, node.attributes)
        if isinstance(form, forms.Gather):
            return _kernel(node, arrays, node.attributes) if all(a.dtype != object for a in arrays[1:]) else None
        if isinstance(form, forms.Convert):
            return _each(lambda item: _converted(item, output, self), *arrays)
        if isinstance(form, forms.Pointwise):
            return _each(functools.partial(self._element, node), *arrays)
        if isinstance(form, forms.Reduce) and "axis" in node.attributes and arrays[0].size:
            return self._reduced(node, form, arrays[0])
        return None

    def _element(self, node: Node, *items: Any) -> Any:
        if not any(map(_is_symbolic, items)):
            arrays = [np.asarray(item, x.dtype) for item, x in zip(items, node.inputs, strict=True)]
            return _kernel(node, arrays, {}).item()
        return self._elementwise[node.op.name](*items) if node.op.name in self._elementwise else UNKNOWN

    def _reduced(self, node: Node, form: forms.Reduce, array: NDArray) -> NDArray | None:
        if dtypes.is_float(node.outputs[0].dtype):
            return None
        names = {"add": "add", "mul": "multiply", "min": "minimum", "max": "maximum"}
        if node.outputs[0].dtype == dtypes.bool_:
            names = {"min": "logical_and", "max": "logical_or"}
        plain: Any = {"add": operator.add, "mul": operator.mul, "min": min, "max": max}[form.combiner]
        symbolic = self._elementwise[names[form.combiner]]
        combine = np.frompyfunc(lambda a, b: (symbolic if _is_symbolic(a) or _is_symbolic(b) else plain)(a, b), 2, 1)
        for axis in node.attributes["axis"]:
            array = combine.reduce(array, axis, keepdims=True)
        return array.reshape(node.outputs[0].shape)


def _look_up(variable: Variable, known: Mapping[Variable, Known | None]) -> Known | None:
    if not _is_small(variable):
        return None
    if variable.kind == "constant" and (array := stored_array(variable)) is not None:
        return Known(array, frozenset(() if is_literal(variable) else [variable]))
    return known.get(variable) or Known(np.full(variable.shape, UNKNOWN, object))


def _objects(array: NDArray) -> Any:
    return array.flat if array.dtype == object else ()


def _kernel(node: Node, arrays: list[NDArray], attributes: Mapping[str, Any]) -> NDArray:
    assert node.spec.kernel is not None
    has_objects = any(array.dtype == object for array in arrays)
    arrays = [array.astype(dtypes.widened(array.dtype), copy=False) for array in arrays]
    result = node.spec.kernel(np, **with_lists(refill(node.arguments, arrays)), **attributes)
    return result if isinstance(result, np.ndarray) else _each(lambda: result) if has_objects else np.asarray(result)


def _each(function: Callable[..., Any], *arrays: NDArray) -> NDArray:
    arrays = np.broadcast_arrays(*(array.astype(object) for array in arrays))
    result = np.empty(arrays[0].shape if arrays else (), object)
    for place in np.ndindex(result.shape):
        result[place] = function(*(array[place] for array in arrays))
    return result


def _on_sizes(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *items: function(*items) if all(isinstance(item, int | Dim) for item in items) else UNKNOWN


def _where(chosen: Any, a: Any, b: Any) -> Any:
    if not _is_symbolic(chosen):
        return a if chosen else b
    return a if a == b else _on_sizes(lambda chosen, a, b: b + chosen * (a - b))(chosen, a, b)


def _add(function: Callable[[Any, Any], Any], a: Any, b: Any) -> Any:
    """A sum or a difference."""
    if not isinstance(a, _Ratio) and not isinstance(b, _Ratio):
        return _on_sizes(function)(a, b)
    terms = [(int(x), 1) if isinstance(x, float) and x.is_integer() and abs(x) < 2**16 else x for x in (a, b)]
    if not all(isinstance(term, tuple) for term in terms):
        return UNKNOWN
    (left, under_left), (right, under_right) = terms
    size, denominator = function(left * under_right, right * under_left), under_left * under_right
    if denominator & (denominator - 1):  # only a quotient by a power of two is exact
        return UNKNOWN
    return _Ratio(size, denominator) if isinstance(size, Dim) else size / denominator


def _multiply(a: Any, b: Any) -> Any:
    ratio, factor = (a, b) if isinstance(a, _Ratio) else (b, a)
    if not isinstance(ratio, _Ratio):
        return _on_sizes(operator.mul)(a, b)
    # Only where float arithmetic is exact for any size that an array has.
    if not isinstance(factor, float) or not 0 < factor <= 64 or (factor * 16) % 1 or ratio.denominator > 1:
        return UNKNOWN
    return _Ratio(ratio.size * Fraction(factor).numerator, Fraction(factor).denominator)


def _divide(a: Any, b: Any) -> Any:
    if b in (0.5, 0.25, 0.125):
        return _multiply(a, 1 / b)
    is_plain = isinstance(a, _Ratio) and a.denominator == 1 and isinstance(b, float) and b >= 1 and b.is_integer()
    return _Ratio(a.size, int(b)) if is_plain else UNKNOWN


def _converted(item: Any, output: Variable, evaluator: Evaluator) -> Any:
    if not _is_symbolic(item):
        return np.asarray(item).astype(output.dtype).item()
    if item is UNKNOWN or output.dtype.itemsize < 4:
        return UNKNOWN
    ratio = item if isinstance(item, _Ratio) else _Ratio(item)
    if dtypes.is_float(output.dtype):
        return ratio
    is_exact = ratio.denominator == 1 and dtypes.kind_of(output.dtype) == "int"
    if is_exact or evaluator.is_nonnegative(ratio.size):
        return ratio.size // ratio.denominator
    above, below = (dims.maximum(size, 0) // ratio.denominator for size in (ratio.size, -ratio.size))
    return above - below if dtypes.kind_of(output.dtype) == "int" else UNKNOWN
