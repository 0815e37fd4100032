"""The intermediate representation: types, variables, nodes, ops and the builder.

This module gathers the names that files of ops are written with.
"""

from anydiff.ir import dims, forms, shapes
from anydiff.ir.builder import Builder
from anydiff.ir.building import core
from anydiff.ir.declare import function, kernel_op, op
from anydiff.ir.derivatives import derivative, derived_from_body, no_derivative
from anydiff.ir.dims import Dim, Shape, Size
from anydiff.ir.dtypes import ALL_DTYPES, FLOATS, INTEGERS, NUMBERS, DType, DTypeLike
from anydiff.ir.record import Op
from anydiff.ir.types import Array, Axes, Ints, Operand, ShapeLike
from anydiff.ir.variable import Variable
from anydiff.support.errors import ArgumentError, DTypeError, ShapeError

__all__ = [
    "ALL_DTYPES",
    "FLOATS",
    "INTEGERS",
    "NUMBERS",
    "ArgumentError",
    "Array",
    "Axes",
    "Builder",
    "DType",
    "DTypeError",
    "DTypeLike",
    "Dim",
    "Ints",
    "Op",
    "Operand",
    "Shape",
    "ShapeError",
    "ShapeLike",
    "Size",
    "Variable",
    "core",
    "derivative",
    "derived_from_body",
    "dims",
    "forms",
    "function",
    "kernel_op",
    "no_derivative",
    "op",
    "shapes",
]
