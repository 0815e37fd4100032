"""Choosing the executor for a request."""

from __future__ import annotations

import math
import sys

from anydiff.executors.program import Bindings, Instruction, Program, Value
from anydiff.executors.requests import CompileRequest, Executable, Interpreted
from anydiff.ir import forms
from anydiff.support.errors import ArgumentError, ShapeError
from anydiff.support.forking import Protects, fork_safe_lock

EXECUTORS = ("auto", "numpy", "native", "cupy")

# Rough costs in the NumPy executor, in element operations: they only decide when compiling pays.
_INSTRUCTION_COST = 20_000
_WORTH_COMPILING = 400_000_000
_MULTIPLY_ADDS_PER_OPERATION = 50

# A child that was forked in the middle of an import would wait for it for ever.
_import_lock = fork_safe_lock(sys.modules[__name__], "_import_lock", Protects.BOOKKEEPING)


def check_executor(name: str) -> str:
    if name not in EXECUTORS:
        raise ArgumentError(f"executor must be one of {', '.join(map(repr, EXECUTORS))}, not {name!r}")
    return name


def make_executable(executor: str, request: CompileRequest) -> Executable:
    """`executor` is "numpy", "native", or "auto" for native if there is a compiler."""
    if executor != "numpy":
        with _import_lock:
            from anydiff.executors import native  # most of the package, and not needed for small graphs

        if executor == "native" or native.is_available():
            return native.compile_request(request, may_interpret=executor == "auto")
    return Interpreted(request)


def is_worth_compiling(program: Program, sizes: Bindings) -> bool:
    """Decided from sizes alone, so that the same call always gives the same bits."""
    try:
        return _cost(program, sizes) >= _WORTH_COMPILING
    except ShapeError:  # the interpreter will say where
        return False


def _cost(program: Program, sizes: Bindings) -> float:
    return sum(_instruction_cost(instruction, sizes) for instruction in program.instructions)


def _instruction_cost(instruction: Instruction, sizes: Bindings) -> float:
    def count(value: Value) -> int:
        return math.prod(size if isinstance(size, int) else 1 for size in value.type.substitute(sizes).shape)

    if instruction.bodies:
        trips = instruction.attributes(sizes).get("length", 1)
        # Python's overhead counts in loops only: elsewhere, compiling an instruction costs more than running it.
        trip = sum(_cost(body, sizes) + _INSTRUCTION_COST * len(body.instructions) for body in instruction.bodies)
        return trip * (trips if isinstance(trips, int) else 1)
    counts = list(map(count, instruction.inputs + instruction.outputs))
    if isinstance(instruction.form, forms.MatMul | forms.Convolution):
        return max(counts) + math.sqrt(math.prod(counts)) / _MULTIPLY_ADDS_PER_OPERATION
    return max(counts)
