"""Whether a variable holds probabilities, their logarithms or logits, from the ops that make and read its elements."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from anydiff.executors.program import flatten
from anydiff.ir import Variable, core, dtypes, forms
from anydiff.ir.node import Function, Node, free_variables, refill, upstream
from anydiff.ir.record import kernel_of, with_lists
from anydiff.ir.variable import producer, type_of
from anydiff.support.errors import Error

# Ops with no form that says so. Those that keep all of their elements, and those that pick or join some:
KEEPING = ("identity", "flatten", "squeeze", "expand_dims", "moveaxis", "swapaxes", "flip", "clip")
PICKING = ("unstack", "split", "stack")
_LOG_HALF = math.log(0.5)
MAKING = {
    **dict.fromkeys(("sigmoid", "hard_sigmoid", "softmax"), 0.5),
    **dict.fromkeys(("log_sigmoid", "log_softmax"), _LOG_HALF),
}
READING = {
    "log_loss": 0.5,
    **dict.fromkeys(("sigmoid", "hard_sigmoid", "log_sigmoid"), 0.0),
    **dict.fromkeys(("sigmoid_cross_entropy", "weighted_cross_entropy", "hinge"), 0.0),
}
_MAX_ELEMENTS = 2**24  # that are followed one by one


def _name(node: Node | None) -> str:
    return node.op.name if node is not None and node.spec.builtin else ""


def _keeps_all(node: Node) -> bool:
    return isinstance(node.spec.traits.form, forms.Reshape | forms.Convert) or _name(node) in (*KEEPING, "transpose")


def _moves(node: Node) -> bool:
    return _keeps_all(node) or isinstance(node.spec.traits.form, forms.View) or _name(node) in (*PICKING, "concat")


def _whole(variable: Variable) -> Variable:
    """The earliest variable that has the same elements."""
    while variable.dtype != dtypes.bool_ and (node := producer(variable)) is not None and _keeps_all(node):
        variable = node.inputs[0]
    return variable


def _origins(variable: Variable) -> set[Variable]:
    """The variables in which its elements were computed."""
    origins, seen, waiting = set(), set(), [variable]
    while waiting:
        if (current := _whole(waiting.pop())) in seen:
            continue
        seen.add(current)
        if (node := producer(current)) is not None and _moves(node) and current.dtype != dtypes.bool_:
            waiting += node.inputs
        else:
            origins.add(current)
    return origins


def _made_as(origin: Variable) -> float | None:
    node = producer(origin)
    if node is not None and _name(node) == "log" and {_made_as(v) for v in _origins(node.inputs[0])} == {0.5}:
        return _LOG_HALF
    return 0.5 if origin.dtype == dtypes.bool_ else MAKING.get(_name(node))


def natural_threshold(scores: Variable) -> float | None:
    """The score of even odds, or None if the graph does not say the same of every element."""
    scores, origins = _whole(scores), _origins(scores)
    unknown = {origin for origin in origins if _made_as(origin) is None}
    readings = [(_whole(n.inputs[0]), READING[_name(n)]) for n in core(scores.graph).nodes if _name(n) in READING]
    readings = [(read, threshold) for read, threshold in readings if unknown & _origins(read)]
    found = {_made_as(origin) for origin in origins - unknown} | {threshold for _, threshold in readings}
    covered = {read for read, _ in readings}
    if len(found) == 1 and (unknown <= covered or scores in covered):
        return found.pop()
    return _by_element(scores, readings) if found else None


def _by_element(scores: Variable, readings: Sequence[tuple[Variable, float]]) -> float | None:
    variables = [scores, *(read for read, _ in readings)]
    origins = list(set().union(*map(_origins, variables)))
    if (numbers := _numbered(origins, variables)) is None:
        return None
    size = sum(numbers[origin].size for origin in origins)
    marks = {threshold: np.zeros(size, bool) for threshold in (0.0, 0.5, _LOG_HALF)}
    for read, threshold in readings:
        marks[threshold][numbers[read]] = True
    for origin in origins:
        if (made := _made_as(origin)) is not None:  # that outweighs how it is read
            for threshold, marked in marks.items():
                marked[numbers[origin]] = threshold == made
    own = {threshold: marked[numbers[scores]] for threshold, marked in marks.items()}
    found = [threshold for threshold, marked in own.items() if marked.any()]
    return found[0] if len(found) == 1 and own[found[0]].all() else None


def _numbered(origins: list[Variable], variables: list[Variable]) -> dict[Variable, Any] | None:
    """Each element of `origins` is given a number, and the numbers are moved to `variables` as the elements are."""
    nodes = upstream(variables, stop_at=set(origins), within=_moves)
    leaves = list(dict.fromkeys([*origins, *free_variables(variables, nodes)]))
    function = Function(tuple(leaves), tuple(nodes), tuple(variables))
    program = flatten(function, False, body_of=lambda node: None if _name(node) == "clip" else node.body)
    # A size that is known only at run time is taken to be well past every slice's bounds.
    spans = [span for instruction in program.instructions for span in instruction.node.attributes.get("spans", ())]
    reach = max((abs(n) for span in spans for n in span if isinstance(n, int) and abs(n) < _MAX_ELEMENTS), default=0)
    symbols = set().union(*(type_of(v).symbols for v in origins), *(own.symbols for own in program.instructions))
    sizes = dict.fromkeys(symbols, 24 * (reach // 12 + 1))
    arrays: dict[Any, Any] = {}
    count = 0
    try:
        for value in program.inputs[: len(origins)]:
            shape: Any = value.type.substitute(sizes).shape
            start, count = count, count + math.prod(shape)
            if count > _MAX_ELEMENTS:
                return None
            arrays[value] = np.arange(start, count, dtype=np.int32).reshape(shape)
        for instruction in program.instructions:
            node, inputs = instruction.node, [arrays.get(value) for value in instruction.inputs]
            if inputs[0] is not None and isinstance(instruction.form, forms.View | forms.Reshape | forms.Place):
                arguments = with_lists(refill(node.arguments, inputs))
                inputs = [kernel_of(node.op)(np, **arguments, **instruction.attributes(sizes))]
            arrays[instruction.outputs[0]] = inputs[0]
    except (Error, ValueError):  # the graph does not accept these sizes
        return None
    values = [*program.inputs[: len(origins)], *program.outputs]
    return {variable: arrays[value] for variable, value in zip([*origins, *variables], values, strict=True)}
