"""Calling `cumulative.h`."""

from __future__ import annotations

import functools

from anydiff.executors.compiler.expressions import accumulator_type, combined, identity_literal, stored_type
from anydiff.executors.compiler.extents import typical_product
from anydiff.executors.compiler.plan import CumulativeLaunch
from anydiff.executors.native.kernels import NAME, KernelCall, Source, from_file
from anydiff.ir.dtypes import DType
from anydiff.ir.forms import Combiner

_WIDTH = 256  # lines in a task


def cumulative_call(launch: CumulativeLaunch) -> KernelCall:
    source = launch.reads[0]
    outer, length, inner = source.shape
    return KernelCall(
        _source(launch.combiner, source.dtype),
        [source, launch.writes[0]],
        [length, inner, *source.strides],
        outer * ((inner + _WIDTH - 1) // _WIDTH),
        typical_product(source.shape),
    )


@functools.cache
def _source(combiner: Combiner, dtype: DType) -> Source:
    macros = {"KERNEL": NAME, "WIDTH": _WIDTH, "STORED": stored_type(dtype), "ACCUMULATOR": accumulator_type(dtype)}
    macros |= {"IDENTITY": identity_literal(combiner, dtype), "COMBINED(a, b)": combined(combiner, dtype, "a", "b")}
    return from_file("cumulative.h", macros)
