"""A graph from a Graph message. No body is traced again, and every node is checked as if the builder had made it."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Sequence
from typing import Any

from anydiff.executors.interpreter import NDArray
from anydiff.ir import Dim, Op, Variable, core, derivatives, dtypes, registry, shapes, tracing
from anydiff.ir.attributes import key_of
from anydiff.ir.frame import Frame
from anydiff.ir.node import Function, Node, Request, Slots, map_slots, positions, present, refill
from anydiff.ir.record import spec, with_lists
from anydiff.ir.types import TensorType
from anydiff.ir.variable import (
    frame_of,
    has_value,
    is_fixed,
    set_holds_state,
    set_name,
    set_producer,
    type_of,
)
from anydiff.ir.verifier import verify_types
from anydiff.runtime.graph import BaseGraph
from anydiff.serialization.saving import schema, user_ops
from anydiff.serialization.saving.migrating import add_moments_of_version_2
from anydiff.serialization.saving.schema import decoded
from anydiff.serialization.saving.values import read_symbols, read_values
from anydiff.support.errors import Error, FormatError, UnsupportedOpError
from anydiff.support.source import Source
from anydiff.training.step import TrainStep
from anydiff.training.step_state import Cursor, StepState
from anydiff.training.updater import Updater, for_groups, kept_states

MAX_NESTING = 100  # of bodies
_MAX_PRIMITIVES = 10**9  # once the bodies are inlined


def read_graph(sd: BaseGraph, message: Any, arrays: Sequence[NDArray], version: int = schema.VERSION) -> None:
    """Fill the empty graph. `arrays` are the values of the message's tensors, which it takes over."""
    try:
        _Reader(sd, message, arrays).read(version)
    except (FormatError, UnsupportedOpError):
        raise
    except (Error, ArithmeticError, AssertionError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise FormatError(f"it is corrupt: {type(error).__name__}: {error}") from error


def _require(holds: Any, fault: str) -> None:
    if not holds:
        raise FormatError(f"it is corrupt: {fault}")


class _Reader:
    def __init__(self, sd: BaseGraph, message: Any, arrays: Sequence[NDArray]) -> None:
        self._sd, self._message, self._arrays = sd, message, arrays
        self._symbols = read_symbols(message.symbols)
        self._values = read_values(message.values, self._symbols, arrays)
        # The folder is made up, so that an error message cannot be made to show a line of some file on this machine.
        self._files = [os.path.join("<saved>", os.path.basename(decoded(name))) for name in message.source_files]
        self._ops: list[Op] = []
        self._saved_bodies: dict[Op, user_ops.SavedBody] = {}
        self._functions: list[Function] = []
        self._extents: dict[Function, tuple[int, int]] = {}  # each one's depth, and its count of primitives
        self._literals: dict[int, Variable] = {}
        self._taken: set[int] = set()

    def read(self, version: int) -> None:
        sd, message = self._sd, self._message
        core(sd).seed, core(sd).runs, core(sd).root.streams = (
            shapes.as_ints(self._values[message.seed], 1, "the seed", least=0)[0],
            message.runs,
            message.streams,
        )
        core(sd).dtype = dtypes.as_dtype(message.dtype or "float32")
        _require(dtypes.is_float(core(sd).dtype), "its default dtype is no float")
        self._read_ops()
        for function in message.functions:
            self._functions.append(self._function(function, tracing.new_frame(sd))[0])
        main, variables = self._function(message.main, core(sd).root)

        def found(references: Sequence[int]) -> list[Variable]:
            return [self._variable(reference, variables) for reference in references]

        for saved, variable in zip(message.names, found([name.variable for name in message.names]), strict=True):
            _require(
                frame_of(variable) is core(sd).root and variable not in sd and saved.name, "a name has no variable"
            )
            set_name(variable, decoded(saved.name))
            core(sd).names.add(variable, generated=saved.generated)
            core(sd).names.frozen.update([variable] if saved.frozen else ())
        _require(all(leaf in sd for leaf in main.parameters[1:]), "a placeholder or a stored value has no name")
        core(sd).nodes = [node for node, saved in zip(main.nodes, message.main.nodes, strict=True) if saved.listed]
        sd.set_loss_variables(found(message.losses))
        sd.outputs = found(message.outputs)
        for choice in message.derivatives:
            op, rule = self._ops[choice.op], self._ops[choice.derivative]
            _require(spec(rule).forward is op, f"{rule.name} is not a derivative of {op.name}")
            core(sd).derivatives[op] = rule
        for saved in message.steps:
            core(sd).steps[decoded(saved.name)] = TrainStep(self._step(saved, found, version))

    # Ops

    def _read_ops(self) -> None:
        kernels = {decoded(op.name): op for op in self._message.ops if op.kind == schema.KERNEL}
        missing = [name for name, op in kernels.items() if user_ops.registered_twin(op, has_body=False) is None]
        if missing:
            raise UnsupportedOpError(
                f"a kernel's code is never saved; define these ops, as they were, before ad.load: {', '.join(missing)}"
            )
        for saved in self._message.ops:
            self._ops.append(self._op(saved, self._ops[saved.forward] if saved.HasField("forward") else None))

    def _op(self, saved: Any, forward: Op | None) -> Op:
        name = decoded(saved.name)
        if saved.kind == schema.BUILT_IN:
            if name.startswith("onnx_part"):
                import anydiff.serialization.onnx_import.parts  # noqa: F401  (it declares them, and needs the slow `onnx`)
            op = registry.registered_ops().get(name)
            if op is None or not spec(op).builtin:
                newer = self._message.written_by
                raise FormatError(f"it is too new: this release has no op {name!r:.60}; anydiff {newer:.20} wrote it")
            return op
        if saved.kind == schema.KERNEL:
            return user_ops.registered_twin(saved, has_body=False)  # type: ignore[return-value]
        if saved.kind == schema.DERIVED:
            assert forward is not None and spec(forward).body is not None
            _require(forward.name.count("_bp") < MAX_NESTING, "its derivatives are nested too deeply")
            default = forward.derivative if saved.is_default else None
            return (
                default
                if default is not None and spec(default).derived
                else derivatives.derive(forward, register=False)
            )
        body = user_ops.SavedBody(saved, forward)
        self._saved_bodies[body.op] = body
        if forward is not None and saved.is_default and not registry.is_registered(forward):
            spec(forward).default_derivative = body.op
        return body.op

    # Functions

    def _function(self, saved: Any, frame: Frame) -> tuple[Function, list[Variable]]:
        is_main = frame is core(self._sd).root
        parameters = [self._parameter(p, frame) for p in saved.parameters[is_main:]]
        parameters = [core(self._sd).run_key] * is_main + parameters
        variables, nodes = list(parameters), []
        for node in saved.nodes:
            nodes.append(self._node(node, variables, frame))
            variables += nodes[-1].outputs
        function = Function(tuple(parameters), tuple(nodes), tuple(self._variable(r, variables) for r in saved.results))
        inner = [self._extents[body] for node in nodes for body in (node.body, *node.regions) if body is not None]
        depth, size = 1 + max((depth for depth, _ in inner), default=0), len(nodes) + sum(size for _, size in inner)
        if depth > MAX_NESTING or size > _MAX_PRIMITIVES:
            raise FormatError(f"it is nested too deeply: its bodies lie {depth} deep, and expand to {size:,} ops")
        self._extents[function] = depth, size
        _require(len(function.new_symbols) <= len(self._symbols) * MAX_NESTING, "a size is found twice")
        function.symbols  # noqa: B018  (cached now, while the inner bodies' are, so that nothing recurses later)
        return function, variables

    def _source(self, saved: Any) -> Source | None:
        return Source(self._files[saved.source.file], saved.source.line) if saved.HasField("source") else None

    def _parameter(self, saved: Any, frame: Frame) -> Variable:
        shape = self._values[saved.shape]
        _require(all(isinstance(size, Dim) or (type(size) is int and size >= 0) for size in shape), "a bad shape")
        type_, kind = TensorType(dtypes.as_dtype(saved.dtype), tuple(shape)), schema.KINDS[saved.kind]
        is_stored = kind not in ("array", "placeholder")
        array = self._arrays[saved.tensor] if is_stored and saved.HasField("tensor") else None
        variable = Variable(self._sd, decoded(saved.name), kind, type_, frame, array=array, source=self._source(saved))  # type: ignore[arg-type]
        set_holds_state(variable, saved.holds_state)
        _require((kind == "array") != (frame is core(self._sd).root), f'"{variable.name}" cannot be a {kind} there')
        if is_stored:
            _require(saved.HasField("tensor") and saved.tensor not in self._taken, f'"{variable.name}" has no value')
            self._taken.add(saved.tensor)
            assert array is not None
            _require((array.dtype, array.shape) == type_, f'"{variable.name}" is {type_}, but its value is not')
            _require(kind != "variable" or (dtypes.is_float(array.dtype) and not saved.fixed), "a bad weight")
            array.flags.writeable = not saved.fixed
        return variable

    def _variable(self, reference: int, variables: Sequence[Variable]) -> Variable:
        if reference == schema.TRAINING:
            return self._sd.training
        if reference <= schema.FIRST_LITERAL:
            if reference not in self._literals:
                array = self._arrays[schema.FIRST_LITERAL - reference]
                self._literals[reference] = core(self._sd).literal(array, is_shared=False)
            return self._literals[reference]
        if not 0 < reference <= len(variables):
            raise FormatError("it is cyclic or corrupt: a variable is used before it is made")
        return variables[reference - 1]

    def _earlier_function(self, place: int) -> Function:
        if place >= len(self._functions):
            raise FormatError("it is cyclic or corrupt: a body is used before it is defined")
        return self._functions[place]

    # Nodes

    def _slots(self, op: Op, ports: Any, saved: Sequence[Any], find: Any) -> Slots:
        slots: Slots = dict.fromkeys(ports)  # a later release may have added optional ones
        for slot in saved:
            if slot.port not in ports:
                raise FormatError(f"it is too new, or corrupt: {op.name} has no input or output {slot.port!r:.60}")
            items = tuple(find(reference) if reference else None for reference in slot.variables)
            slots[slot.port] = items if slot.is_list else items[0]
            _require(slots[slot.port] is None or slot.is_list == ports[slot.port].variadic, f"a bad list in {op.name}")
        return slots

    def _attributes(self, op: Op, saved: Sequence[Any]) -> dict[str, Any]:
        given = {
            decoded(a.name): self._earlier_function(a.function) if a.HasField("function") else self._values[a.value]
            for a in saved
        }
        for unknown in given.keys() - op.attributes:
            raise FormatError(f"it is too new, or corrupt: {op.name} has no attribute {unknown!r:.60}")
        return {name: given[name] if name in given else _default(op, name) for name in op.attributes}

    def _node(self, saved: Any, variables: Sequence[Variable], frame: Frame) -> Node:
        op, request = self._ops[saved.op], None
        arguments = self._slots(op, op.inputs, saved.inputs, lambda reference: self._variable(reference, variables))
        key = self._variable(saved.key, variables) if saved.key else None
        _require(len(saved.requests) <= MAX_NESTING, "its derivatives are nested too deeply")
        for level in reversed(saved.requests):
            request = Request(frozenset(zip(level.ports, level.places, strict=True)), level.elementwise, request)
        body = self._earlier_function(saved.body) if saved.HasField("body") else None
        _require((body is None) == (spec(op).body is None) and (body or key is None), f"{op.name} has the wrong body")
        inputs = present(arguments) + (() if key is None else (key,))
        attributes = self._attributes(op, saved.attributes)
        node = Node(op, attributes, inputs, arguments, key, request, self._source(saved), body, saved.elementwise)
        if body is None:
            types = self._inferred(node, [self._symbols[place] for place in saved.new_symbols])
        else:
            pattern = self._slots(op, op.outputs, saved.outputs, bool)
            _require(len(present(pattern)) == len(body.results), f"{op.name} has the wrong count of outputs")
            types, node.new_symbols = refill(pattern, (type_of(result) for result in body.results)), body.new_symbols
        node.results = map_slots(types, lambda _, type_: Variable(self._sd, op.name, "array", type_, frame))
        node.outputs = present(node.results)
        node.sized_by = tuple(self._variable(reference, variables) for reference in saved.sized_by)
        for place, output in enumerate(node.outputs):
            set_producer(output, node)
            set_holds_state(output, place in saved.holding_state)
        frame.size_sources.update(dict.fromkeys(node.new_symbols, node.outputs[0]) if node.outputs else {})
        verify_types(node)
        if saved.body_is_shared:
            tracing.cache_body(self._sd, node)
        if op in self._saved_bodies:
            self._saved_bodies[op].uses.append(node)
        return node

    def _inferred(self, node: Node, found: list[Any]) -> Slots:
        op, remaining = node.op, iter(found)
        for name, port in op.inputs.items():
            slot = node.arguments[name]
            is_whole = all(item is not None for item in (slot if type(slot) is tuple else [slot]))
            _require(port.optional or is_whole, f"the input {name} of {op.name} is missing")
        if (prepare := spec(op).traits.prepare) is not None:
            canonical = prepare(*with_lists(node.arguments).values(), **node.attributes)
            _require(
                key_of(node.attributes) == key_of({**node.attributes, **canonical}), f"bad attributes of {op.name}"
            )
        infer = spec(op).infer
        assert infer is not None
        types = infer(node.arguments, node.attributes)
        unknown = sum(size is None for _, type_ in positions(types) for size in type_.shape)
        _require(unknown == len(found) and all(symbol.from_data for symbol in found), f"{op.name} finds other sizes")
        node.new_symbols = (*found, *(symbol for region in node.regions for symbol in region.new_symbols))

        def named(_: Any, type_: TensorType) -> TensorType:
            return TensorType(type_.dtype, tuple(next(remaining).dim() if s is None else s for s in type_.shape))

        return map_slots(types, named)

    def _step(self, saved: Any, found: Any, version: int) -> StepState:
        updater, weights = self._values[saved.updater], found([weight.variable for weight in saved.weights])
        _require(isinstance(updater, Updater), "a step has no updater")
        moments = [dict(zip(w.moment_names, found(w.moments), strict=True)) for w in saved.weights]
        updates = dict(zip(found(saved.update_targets), found(saved.update_values), strict=True))
        gradients = dict(zip(found(saved.gradient_weights), found(saved.gradient_values), strict=True))
        _require(all(w.shape == g.shape for w, g in gradients.items()), "a step's gradient does not fit its weight")
        count, rate = found([saved.count, saved.learning_rate])
        rates = dict(zip(saved.group_rates, found(list(saved.group_rates.values())), strict=True))
        expected = [
            (count, TensorType(dtypes.int64, ())),
            *((r, TensorType(dtypes.float64, ())) for r in [rate, *rates.values()]),
        ]
        expected += [(target, type_of(value)) for target, value in updates.items()]
        totals = found([saved.totals])[0] if saved.totals else None
        expected += [] if totals is None else [(totals, TensorType(dtypes.float64, totals.shape[:1]))]
        place = {field.name: getattr(saved.place, field.name) for field in dataclasses.fields(Cursor)}
        place["notes"] = dict(self._values[saved.place.notes]) if saved.place.HasField("notes") else {}
        for weight, own, entry in zip(weights, moments, saved.weights, strict=True):
            accumulators = max(sum(name.startswith("accumulated") for name in own), updater.accumulate > 1)
            kept = kept_states(for_groups(updater, entry.groups), weight, accumulators)
            if version < 2:
                done = int(count.value) // updater.accumulate
                add_moments_of_version_2(self._sd, f"{decoded(saved.name)}/{weight.name}", own, kept, done)
            expected += [(weight, type_of(weight)), *((own[name], type_) for name, type_ in kept.items())]
        for state, type_ in expected:
            fits = state in self._sd and has_value(state) and not is_fixed(state) and type_of(state) == type_
            _require(fits, f'a step cannot store {type_} in "{state.name}"')
        return StepState(
            self._sd,
            decoded(saved.name),
            updater,
            found(saved.losses),
            found(saved.outputs),
            dict(zip(weights, moments, strict=True)),
            {weight: tuple(entry.groups) for weight, entry in zip(weights, saved.weights, strict=True)},
            updates,
            count,
            rate,
            rates,
            totals,
            Cursor(**place),
            gradients,
            saved.memory_limit or None,
        )


def _default(op: Op, name: str) -> Any:
    """An attribute that the op has gained since the file was saved."""
    parameter = spec(op).signature.parameters[name]
    if parameter.default is parameter.empty and (forward := spec(op).forward) is not None:
        return _default(forward, name)
    _require(parameter.default is not parameter.empty, f"the attribute {name} of {op.name} is missing")
    return parameter.default
