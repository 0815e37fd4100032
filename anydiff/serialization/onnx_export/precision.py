"""Whether a file needs float64, which WebGPU and TensorRT lack.

Our own formulas and a step's scalars use it for a few more digits, and are written in float32 unless the file has it
anyway. It is kept where the graph itself has such values, and for the few ops whose formulas cancel.
"""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

import numpy as np

from anydiff.executors.interpreter import Interpreter, NDArray
from anydiff.executors.program import Instruction, Value
from anydiff.ir import Variable, dtypes
from anydiff.ir.node import Node, upstream
from anydiff.support.errors import Error

_CANCELLING = ("lgamma", "digamma", "binomial", "truncated_normal")
_MAX_FOLDED = 2**16  # elements


def own_nodes(ends: Iterable[Variable]) -> set[Node]:
    """Those that the named variables among and behind `ends` are computed by: not a step's update."""

    def within(nodes: Iterable[Node]) -> Iterator[Node]:
        for node in nodes:
            yield node
            for region in node.regions:
                yield from within(region.nodes)

    return set(within(upstream(output for node in upstream(ends) if node.is_named for output in node.outputs)))


def cancels(node: Node) -> bool:
    """Whether float32 would make the op's result wrong, and not just a little less exact."""
    if node.op.name == "resize" and node.attributes["mode"].startswith("nearest"):  # it floors quotients by these
        factors = np.ravel(node.attributes["scale_factor"] or 1)
        return any(factor % 1 and math.frexp(factor)[0] != 0.5 for factor in factors)
    if node.op.name == "pseudo_inverse":  # `lstsq` finds the rank by float64's precision
        return node.inputs[0].dtype == dtypes.float64
    return node.spec.builtin and node.op.name in _CANCELLING


def is_asked_for(instruction: Instruction, own: set[Node]) -> bool:
    """Whether it computes in float64 because the graph says so."""
    origin = instruction.origin
    if origin not in own or not _has_float64(instruction):
        return False
    if origin.op.name in ("cast", "bernoulli"):  # what is cast up matters where it is used, and `p` is always cast up
        return origin.op.name == "cast" and not dtypes.is_float(origin.outputs[0].dtype)
    return not origin.spec.builtin or any(v.dtype == dtypes.float64 for v in (*origin.inputs, *origin.outputs))


def _has_float64(instruction: Instruction) -> bool:
    return any(value.type.dtype == dtypes.float64 for value in (*instruction.inputs, *instruction.outputs))


def folded(instructions: Iterable[Instruction]) -> dict[Value, NDArray]:
    """What is computed in float64 from literals alone, such as a table of positions. It keeps all its digits so."""
    static, known = dict[Value, Instruction](), dict[Value, NDArray]()

    def value_of(value: Value) -> NDArray:
        pending = [value]
        while pending:
            maker = static[pending[-1]]
            if waiting := [x for x in maker.inputs if x.constant is None and x not in known]:
                pending += waiting
            elif pending.pop() not in known:
                arrays = [known[x] if x.constant is None else x.constant for x in maker.inputs]
                known.update(zip(maker.outputs, Interpreter({}).run_instruction(maker, arrays), strict=True))
        return known[value]

    found = {}
    for instruction in filter(_is_foldable, instructions):
        if all(value.constant is not None or value in static for value in instruction.inputs):
            static.update(dict.fromkeys(instruction.outputs, instruction))
            try:
                found.update({y: value_of(y) for y in instruction.outputs} if _has_float64(instruction) else {})
            except Error:  # such as an index out of range, which is for the file's run to find
                return found
    return found


def _is_foldable(instruction: Instruction) -> bool:
    if instruction.symbols or instruction.finds_sizes or instruction.bodies or instruction.form is None:
        return False
    return instruction.node.spec.builtin and all(math.prod(y.type.shape) <= _MAX_FOLDED for y in instruction.outputs)
