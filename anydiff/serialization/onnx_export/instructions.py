"""Writing a program's steps, loops and branches included."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from anydiff.executors.interpreter import split_loop_inputs
from anydiff.executors.program import Instruction, Program, Value
from anydiff.ir import dtypes, forms, trees
from anydiff.ir.node import refill
from anydiff.ir.record import with_lists
from anydiff.ir.registry import find_op
from anydiff.ir.types import TensorType
from anydiff.serialization.onnx_export import precision, sizes, words
from anydiff.serialization.onnx_export.rules import activations  # importing any rules fills the table with all
from anydiff.serialization.onnx_export.table import rule_for
from anydiff.serialization.onnx_export.wires import Wire, Written, draft_of
from anydiff.serialization.onnx_export.writer import Writer, inner_writer
from anydiff.support.errors import SignatureError, UnsupportedOpError

_COUNTER, _FLAG = TensorType(dtypes.int64, ()), TensorType(dtypes.bool_, ())
_BEFORE_THE_FIRST = int(np.iinfo(np.int64).min)
_SIGMOID = find_op("sigmoid")
_KEEP_SMALL_VALUES = """add multiply divide power sum mean max clip maximum minimum where cast reshape transpose
    broadcast_to ensure_shape strided_slice concat take take_along_axis gather_at top_k"""


def write_program(
    onnx: Writer, program: Program, inputs: Sequence[Wire], wires: dict[Value, Wire] | None = None
) -> list[Wire]:
    """Returns the outputs. `wires` is filled with the wire of every value."""
    found = {} if wires is None else wires

    def keep(values: Sequence[Value], made: Sequence[Wire]) -> None:
        for value, wire in zip(values, made, strict=True):
            found[value] = Wire(words.unpacked(onnx, wire, value.type).number, *value.type)

    def wire_of(value: Value) -> Wire:
        return found[value] if value.constant is None else onnx.constant(value.constant)

    keep(program.inputs, inputs)
    root, folded, exact = draft_of(onnx).root, precision.folded(program.instructions), _needing_all_digits(program)
    for instruction in program.instructions:
        given, first = list(map(wire_of, instruction.inputs)), instruction.outputs[0]
        if first in folded:
            keep(instruction.outputs, [onnx.constant(folded[value]) for value in instruction.outputs])
        elif first in exact and instruction.node.op is _SIGMOID:
            keep(instruction.outputs, [activations.exact_sigmoid(onnx, *given)])
        else:
            root.has_float64 |= precision.is_asked_for(instruction, root.own_nodes)
            keep(instruction.outputs, _write_instruction(onnx, instruction, given))
        for value in instruction.outputs if instruction.finds_sizes and not instruction.bodies else ():
            sizes.offer(onnx, found[value], instruction.node.new_symbols)
    return list(map(wire_of, program.outputs))


def _needing_all_digits(program: Program) -> set[Value]:
    """What reaches a logarithm or a divisor without passing a product of matrices. There 1e-9 is far from 0."""
    found: set[Value] = set()
    for instruction in reversed(program.instructions):
        name = instruction.node.op.name
        if name in ("log", "reciprocal", "divide"):
            found.add(instruction.inputs[-1])
        if not found.isdisjoint(instruction.outputs) and name in _KEEP_SMALL_VALUES.split():
            found.update(instruction.inputs)
    return found


def _types(values: Sequence[Value]) -> list[TensorType]:
    """As they pass in and out of bodies."""
    return [words.passed_type(value.type) for value in values]


def _packed(onnx: Writer, wires: Sequence[Wire]) -> list[Wire]:
    return [words.packed(onnx, wire) for wire in wires]


def _write_body(inner: Writer, body: Program, inputs: Sequence[Wire]) -> list[Wire]:
    return _packed(inner, write_program(inner, body, inputs))


def _loop_inputs(onnx: Writer, instruction: Instruction, inputs: list[Wire]) -> tuple[list[Wire], ...]:
    constants, start, sequences = split_loop_inputs(instruction, inputs)
    return constants, _packed(onnx, start), _packed(onnx, sequences)


def _write_instruction(onnx: Writer, instruction: Instruction, inputs: list[Wire]) -> list[Wire]:
    node = instruction.node
    if isinstance(instruction.form, forms.Control):
        return {"scan": _scan, "branch": _branch, "while": _while}[instruction.form.kind](onnx, instruction, inputs)
    rule = rule_for(onnx, node)
    try:
        if rule is None or rule.write is None:
            raise UnsupportedOpError(_why_no_rule(instruction))
        returned = rule.write(onnx, *with_lists(refill(node.arguments, inputs)).values(), **node.attributes)
    except UnsupportedOpError as error:
        outer = instruction.origin.op.name
        name = node.op.name if outer == node.op.name else f"{node.op.name}, in {outer}"
        where = f", built at {instruction.origin.source}" if instruction.origin.source else ""
        fault = Written("", inputs, (), {}, fault=f"{name} ({error}){where}")
        return draft_of(onnx).add_typed(fault, [value.type for value in instruction.outputs])
    results = trees.leaves(returned)
    if [getattr(wire, "dtype", None) for wire in results] != [value.type.dtype for value in instruction.outputs]:
        expected, got = (", ".join(str(getattr(x, "dtype", x)) for x in xs) for xs in (node.outputs, results))
        raise node.blame(SignatureError(f"its ONNX rule must return wires of ({expected}), but returned ({got})"))
    return results


def _why_no_rule(instruction: Instruction) -> str:
    if instruction.node.spec.traits.runs_programs:
        return "it was imported with a fed operand that decides what is built"
    return "ONNX has no such op" if instruction.node.spec.builtin else "give it a rule with ad.onnx_rule"


def _branch(onnx: Writer, instruction: Instruction, inputs: list[Wire]) -> list[Wire]:
    known = onnx.value_of(inputs[0])
    if known is not None:
        return write_program(onnx, instruction.bodies[0 if known else 1], inputs[1:])
    graphs = {}
    for name, body in zip(("then_branch", "else_branch"), instruction.bodies, strict=True):
        inner = inner_writer(onnx)
        graphs[name] = draft_of(inner).close((), _write_body(inner, body, inputs[1:]))
    return draft_of(onnx).add_typed(Written("If", inputs[:1], (), graphs), _types(instruction.outputs))


def _carries(inner: Writer, instruction: Instruction, body: Program) -> list[Wire]:
    """New inputs for them."""
    return list(map(draft_of(inner).wire, split_loop_inputs(instruction, _types(body.inputs))[1]))


def _scan(onnx: Writer, instruction: Instruction, inputs: list[Wire]) -> list[Wire]:
    """Not a `Scan`: onnxruntime's refuses an empty sequence, and OpenVINO's a body that reads outer values."""
    (constants, start, sequences), (body,) = _loop_inputs(onnx, instruction, inputs), instruction.bodies
    length, reverse = instruction.node.attributes["length"], instruction.node.attributes["reverse"]
    inner = inner_writer(onnx)
    trip, going = draft_of(inner).wire(_COUNTER), draft_of(inner).wire(_FLAG)
    carries = _carries(inner, instruction, body)
    place = inner.op("Sub", length - 1, trip) if reverse else trip
    items = [inner.op("Gather", sequence, place) for sequence in sequences]
    graph = draft_of(inner).close(
        [trip, going, *carries], [going, *_write_body(inner, body, constants + carries + items)]
    )
    loop = Written("Loop", [onnx.constant(length, "int64"), onnx.constant(True), *start], (), {"body": graph})
    results = draft_of(onnx).add_typed(loop, _types(instruction.outputs))

    def in_place(stack: Wire) -> Wire:
        ordered = onnx.op("Slice", stack, [-1], [_BEFORE_THE_FIRST], [0], [-1]) if reverse else stack
        return onnx.reshape(Wire(ordered.number, ordered.dtype), stack.shape)  # with no trips, runtimes lose the sizes

    return results[: instruction.carries] + list(map(in_place, results[instruction.carries :]))


def _while(onnx: Writer, instruction: Instruction, inputs: list[Wire]) -> list[Wire]:
    (constants, start, _), (condition, body) = _loop_inputs(onnx, instruction, inputs), instruction.bodies
    first, inner = write_program(onnx, condition, constants + start)[0], inner_writer(onnx)
    trip, going, count = draft_of(inner).wire(_COUNTER), draft_of(inner).wire(_FLAG), draft_of(inner).wire(_COUNTER)
    carries = _carries(inner, instruction, body)
    moved = _write_body(inner, body, constants + carries)
    counted = Wire(inner.op("Add", count, 1).number, *_COUNTER)
    outputs = [*write_program(inner, condition, constants + moved), *moved, counted]
    graph = draft_of(inner).close([trip, going, *carries, count], outputs)
    loop = Written("Loop", [None, first, *start, onnx.constant(0, "int64")], (), {"body": graph})
    return draft_of(onnx).add_typed(loop, _types(instruction.outputs))
