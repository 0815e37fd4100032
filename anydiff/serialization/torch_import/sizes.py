"""PyTorch's symbolic sizes, which are SymPy expressions, as dims."""

from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch.utils._sympy.numbers import int_oo
from torch.utils._sympy.value_ranges import ValueRanges, bound_sympy

from anydiff.ir import Builder, Dim, Size, Variable, core, dims
from anydiff.support.errors import UnsupportedOpError

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)

# By the name of an expression's class: what it is on dims, and on variables.
_ON_DIMS: dict[str, Callable[[Any, Any], Any]] = {
    "Add": operator.add,
    "Mul": operator.mul,
    "Pow": operator.pow,
    **dict.fromkeys(["FloorDiv", "CleanDiv"], operator.floordiv),
    **dict.fromkeys(["Mod", "PythonMod"], operator.mod),
    "Max": dims.maximum,
    "Min": dims.minimum,
}
_ON_VARIABLES = {
    **{"Add": "add", "Mul": "multiply", "FloorDiv": "floor_divide", "CleanDiv": "floor_divide", "Abs": "abs"},
    **{"Mod": "mod", "PythonMod": "mod", "Max": "maximum", "Min": "minimum", "Not": "logical_not"},
    **{"Equality": "equal", "Unequality": "not_equal", "And": "logical_and", "Or": "logical_or"},
    **{"StrictLessThan": "less", "LessThan": "less_equal", "StrictGreaterThan": "greater"},
    **{"GreaterThan": "greater_equal", "OpaqueUnaryFn_sqrt": "sqrt", "OpaqueUnaryFn_log2": "log2"},
    **dict.fromkeys(["Pow", "FloatPow", "PowByNatural"], "power"),
    **dict.fromkeys(["IntTrueDiv", "FloatTrueDiv"], "divide"),
    **{"TruncToInt": "trunc", "FloorToInt": "floor", "CeilToInt": "ceil", "RoundToInt": "rint"},
}


def _expression(size: Any) -> Any:
    return size.node.expr if isinstance(size, SYMBOLIC) else size


def _is_for_speed(guard: Any) -> bool:
    """PyTorch and transformers ask whether a size is 0 or 1, to choose layouts and kernels. Our ops need not."""
    file, condition = Path(getattr(guard.sloc.framework_loc, "filename", torch.__file__)), guard.expr
    packages = filter(None, map(sys.modules.get, ("torch", "transformers")))
    if not any(file.is_relative_to(package.__path__[0]) for package in packages):
        return False
    if type(condition).__name__ == "Unequality" and condition.rhs in (0, 1):
        return True
    return bool(bound_sympy(condition, dict.fromkeys(condition.free_symbols, ValueRanges(2, int_oo))).lower)


class Sizes:
    """The symbols of one capture."""

    def __init__(self, sd: Builder) -> None:
        self._sd = sd
        self._known: dict[Any, Size | Variable] = {}
        self._environment: Any = None

    def bind(self, theirs: Sequence[Any], ours: Sequence[Size | Variable]) -> None:
        """Each of `theirs` that is a new symbol stands for the same place in `ours`."""
        for size, value in zip(theirs, ours, strict=True):
            if isinstance(size, SYMBOLIC):
                self._environment = self._environment or size.node.shape_env
                if size.node.expr.is_Symbol:
                    self._known.setdefault(size.node.expr, value)

    def is_known(self, size: Any) -> bool:
        return not isinstance(size, SYMBOLIC) or size.node.expr.free_symbols <= self._known.keys()

    def value(self, size: Any) -> Any:
        """A number or a dim if it can be, and else a scalar variable."""
        sd, expression = self._sd, _expression(size)
        if isinstance(expression, int | float):
            return expression
        if expression.is_Symbol:
            return self._known[expression]
        if not expression.args:
            return (
                int(expression)
                if expression.is_Integer
                else float(expression)
                if expression.is_Number
                else bool(expression)
            )
        kind, parts = type(expression).__name__, list(map(self.value, expression.args))
        if kind in _ON_DIMS and all(isinstance(part, int | Dim) for part in parts):
            return functools.reduce(_ON_DIMS[kind], parts)
        parts = [sd.as_variable(part, "float64" if isinstance(part, float) else None) for part in parts]
        if kind == "ToFloat":
            return parts[0].astype("float64")
        if kind not in _ON_VARIABLES:
            raise UnsupportedOpError(f"the size {expression} is not supported")
        function = getattr(sd.math, _ON_VARIABLES[kind])
        result = function(*parts) if len(parts) == 1 else functools.reduce(function, parts)
        return result.astype("int64") if kind.endswith("ToInt") else result

    def assumptions(self) -> Iterator[tuple[str, Variable]]:
        """What the capture took to be true of the inputs' sizes, such as the way that an `if` went."""
        environment = self._environment
        if environment is None:
            return
        conditions = [environment.replace(guard.expr) for guard in environment.guards if not _is_for_speed(guard)]
        for symbol in self._known:
            bounds = environment.var_to_range[symbol]
            conditions += [symbol >= bounds.lower] if bounds.lower > 2 else []
            conditions += [symbol <= bounds.upper] if bounds.upper < 2**31 else []
        for condition in dict.fromkeys(conditions):
            if condition.free_symbols and condition.free_symbols <= self._known.keys():
                named = {symbol: type(symbol)(str(self._known[symbol])) for symbol in condition.free_symbols}
                yield str(condition.xreplace(named)), self.value(condition)


def as_size(sd: Builder, size: Size | Variable) -> Size:
    """A size that is only known as a variable becomes a dim that depends on data."""
    return core(sd).ops.count_up(size.astype("int64")).shape[0] if isinstance(size, Variable) else size
