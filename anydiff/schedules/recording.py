"""A user's function of the count, as the primitives that it builds.

A recording is made of tuples, numbers and text. So unlike the function, it can be compared, saved in a file that holds
no code, and replayed in any graph.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np

from anydiff.ir import ArgumentError, Builder, ShapeError, Variable, core, dtypes, shapes, tracing, trees
from anydiff.ir.callbacks import require_callable
from anydiff.ir.node import Function, map_slots, upstream
from anydiff.ir.record import with_lists
from anydiff.ir.types import TensorType
from anydiff.ir.variable import frame_of, is_literal, stored_array
from anydiff.runtime.graph import BaseGraph
from anydiff.support.errors import details

# (the parameters' types, the entries, the results). Values are numbered: the parameters, and then what the entries
# make. An entry is (None, dtype, shape, bytes) for a literal, or (op, inputs, attributes, bodies).
Recording: TypeAlias = tuple[tuple[Any, ...], tuple[Any, ...], tuple[int, ...]]

_COUNT = TensorType(dtypes.float64, ())


def recorded(function: Any) -> Any:
    """The recording of a function. One that is a recording already, as from a file, is checked."""
    scratch = BaseGraph(seed=0, executor="numpy")
    if isinstance(function, tuple) and list(map(type, function)) == [tuple] * 3:
        _traced(scratch, lambda count: replayed(scratch, function, count))
        return function
    require_callable(function, "a schedule", "count")
    try:
        return _recording(_traced(scratch, function))
    except ArgumentError as error:
        own = next((graph for graph in details(error).graphs if graph is not scratch), None)
        if not isinstance(own, Builder):
            raise
    return _recording(_traced(own, function))  # it takes its ops from that graph, and leaves nothing in it


def _traced(sd: Builder, function: Callable[[Variable], Any]) -> Function:
    frame = tracing.new_frame(sd, parent=core(sd).frame)
    count = tracing.parameter(sd, frame, "count", _COUNT)
    with core(sd).setting(frame=frame):
        returned = function(count)
        if returned is None:
            raise ArgumentError("a schedule must return the rate, but it returned None")
        rate = sd.as_variable(returned, dtypes.float64)
    if rate.shape:
        raise ShapeError(f"a schedule must return one number, not the shape {shapes.show(rate.shape)}")
    nodes = upstream([rate], within=lambda node: frame_of(node.outputs[0]) is frame)
    traced = Function((count,), tuple(nodes), (rate,))
    if frame.key is not None or traced.symbols or traced.new_symbols:
        raise ArgumentError("a schedule must depend on the count alone, with no random draws and no sizes that vary")
    return traced


def _recording(function: Function) -> Recording:
    entries: list[tuple[Any, ...]] = []
    made = len(function.parameters)

    def add(entry: tuple[Any, ...], outputs: int) -> range:
        nonlocal made
        entries.append(entry)
        made += outputs
        return range(made - outputs, made)

    def inline(body: Function, arguments: Sequence[int]) -> tuple[int, ...]:
        numbers = dict(zip(body.parameters, arguments, strict=True))

        def number(variable: Variable) -> int:
            if variable not in numbers:
                if (array := stored_array(variable)) is None or not is_literal(variable):
                    raise ArgumentError(f'a schedule must depend on the count alone, but it reads "{variable.name}"')
                (numbers[variable],) = add((None, array.dtype.name, array.shape, array.tobytes()), 1)
            return numbers[variable]

        for node in body.nodes:
            if node.body is not None:
                outputs: Sequence[int] = inline(node.body, list(map(number, node.inputs)))
            else:
                inputs = tuple(map_slots(node.arguments, lambda _, variable: number(variable)).items())
                plain = tuple(item for item in node.attributes.items() if not isinstance(item[1], Function))
                bodies = tuple((key, _recording(v)) for key, v in node.attributes.items() if isinstance(v, Function))
                outputs = add((node.op.name, inputs, plain, bodies), len(node.outputs))
            numbers.update(zip(node.outputs, outputs, strict=True))
        return tuple(map(number, body.results))

    results = inline(function, range(len(function.parameters)))
    return tuple((v.dtype.name, v.shape) for v in function.parameters), tuple(entries), results


def replayed(sd: Builder, recording: Any, count: Variable) -> Variable:
    (rate,) = _replay(sd, recording, [count])
    return rate


def _replay(sd: Builder, recording: Recording, arguments: Sequence[Variable]) -> list[Variable]:
    values = list(arguments)
    for op, *parts in recording[1]:
        if op is None:
            dtype, shape, data = parts
            values.append(core(sd).literal(np.frombuffer(data, dtypes.as_dtype(dtype)).reshape(shape)))
            continue
        inputs, attributes, bodies = map(dict, parts)
        attributes |= {key: _body(sd, body) for key, body in bodies.items()}
        values.extend(trees.leaves(sd.apply(op, **with_lists(map_slots(inputs, lambda _, n: values[n])), **attributes)))
    return [values[number] for number in recording[2]]


def _body(sd: Builder, recording: Recording) -> Function:
    region = tracing.Region(sd)
    types = (TensorType(dtypes.as_dtype(dtype), shapes.as_shape(shape)) for dtype, shape in recording[0])
    parameters = [region.parameter("parameter", type_) for type_ in types]
    with region.open():
        region.returns(_replay(sd, recording, parameters))
    return region.close(parameters)
