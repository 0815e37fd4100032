"""A graph as a flat list of primitives, with bodies inlined and equal work merged. Every executor starts here."""

from __future__ import annotations

from collections.abc import Callable, Container, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from anydiff.ir import core, forms
from anydiff.ir.attributes import key_of, substitute_sizes
from anydiff.ir.dims import Shape, Symbol
from anydiff.ir.node import Function, Node, present, refill, symbols_in
from anydiff.ir.record import spec, undifferentiated
from anydiff.ir.types import TensorType
from anydiff.ir.variable import Variable, holds_state, stored_array, type_of
from anydiff.support.errors import Error, details
from anydiff.support.forking import cached_property

Bindings = dict[Symbol, int]
BodyOf = Callable[[Node], Function | None]


def typical_size(size: int) -> int:
    """The middle of the size's range, which runs from a power of two to just below the next."""
    return 3 << size.bit_length() >> 2


@dataclass(eq=False, slots=True)
class Value:
    type: TensorType
    constant: np.ndarray[Any, Any] | None = None


@dataclass(eq=False, slots=True)
class Instruction:
    """One primitive.

    A loop's inputs are its constants, `carries` carries and its sequences, which are also its
    bodies' inputs. Its outputs are the carries, and then a scan's stacked values or a while loop's
    trip count. A branch's inputs are the predicate and its bodies' inputs.
    """

    node: Node
    origin: Node  # the user's node that it came from
    inputs: tuple[Value, ...]
    outputs: tuple[Value, ...]
    symbols: frozenset[Symbol]  # the sizes that it needs
    bodies: tuple[Program, ...] = ()
    constants: int = 0
    carries: int = 0

    @property
    def form(self) -> forms.Form | None:
        return self.node.spec.traits.form

    @property
    def finds_sizes(self) -> bool:
        return bool(self.node.new_symbols)

    def passed_to(self, body: Program) -> Iterator[tuple[Value, Value]]:
        """Each of its inputs, with what stands for it in the body."""
        return zip(reversed(self.inputs), reversed(body.inputs), strict=False)

    def attributes(self, sizes: Bindings) -> Mapping[str, Any]:
        return substitute_sizes(self.node.attributes, sizes) if self.symbols else self.node.attributes

    def output_types(self, input_shapes: Sequence[tuple[int, ...]], sizes: Bindings) -> Sequence[TensorType]:
        """The types for these sizes. Whatever could not be checked when the op was built is checked now."""
        if not self.symbols and not self.finds_sizes:
            return [output.type for output in self.outputs]
        if self.bodies:
            return [output.type.substitute(sizes) for output in self.outputs]
        assert self.node.spec.infer is not None
        types = [TensorType(value.type.dtype, shape) for value, shape in zip(self.inputs, input_shapes, strict=True)]
        return present(self.node.spec.infer(refill(self.node.arguments, types), self.attributes(sizes)))

    def blame(self, error: Error, sizes: Bindings) -> Error:
        """`error` under the user's node, with the shapes of this run."""
        return error if details(error).subject is not None else self.origin.blame(error, sizes)


@dataclass(eq=False)
class Program:
    inputs: tuple[Value, ...]
    instructions: tuple[Instruction, ...]
    outputs: tuple[Value, ...]
    compiled: dict[Any, Any] = field(default_factory=dict, init=False)  # by back end, if a kernel built it

    @cached_property
    def symbols(self) -> list[Symbol]:
        """All that its types and attributes hold, in a fixed order."""
        values = (*self.inputs, *(value for instruction in self.instructions for value in instruction.outputs))
        found = frozenset().union(
            *(value.type.symbols for value in values),
            *(instruction.symbols for instruction in self.instructions),
            *(body.symbols for instruction in self.instructions for body in instruction.bodies),
        )
        return sorted(found, key=lambda symbol: symbol.key)

    @cached_property
    def shapes(self) -> set[Shape]:
        """All that its instructions read and write, in bodies too."""
        own = {value.type.shape for each in self.instructions for value in each.inputs + each.outputs}
        return own.union(*(body.shapes for each in self.instructions for body in each.bodies))

    @cached_property
    def last_uses(self) -> list[list[Value]]:
        """For each instruction, the computed values that nothing needs after it."""
        last: dict[Value, int] = {}
        for index, instruction in enumerate(self.instructions):
            last.update((value, index) for value in instruction.inputs if value in last)
            last.update(dict.fromkeys(instruction.outputs, index))
        finished: list[list[Value]] = [[] for _ in self.instructions]
        for value in last.keys() - set(self.outputs):
            finished[last[value]].append(value)
        return finished


def flatten(
    function: Function,
    training: bool,
    origin: Node | None = None,
    body_of: BodyOf = lambda node: node.body,
    frozen: Container[int] = (),
) -> Program:
    """`function` as primitives. Nothing is pruned yet: loops must be merged first, or they would run twice.

    `body_of` gives the body to inline for each node, or None to keep it as an instruction. `frozen` has the indices of
    a body's parameters that stand for frozen states.
    """
    inputs = tuple(Value(type_of(parameter)) for parameter in function.parameters)
    flattener = _Flattener(training, body_of)
    for index, (parameter, value) in enumerate(zip(function.parameters, inputs, strict=True)):
        if index in frozen or (holds_state(parameter) and parameter.kind in ("constant", "variable")):
            flattener.frozen.add(value)
    outputs = flattener.inline(function, inputs, origin)
    return Program(inputs, tuple(flattener.instructions), outputs)


class _Flattener:
    def __init__(self, training: bool, body_of: BodyOf) -> None:
        self._body_of = body_of
        self.instructions: list[Instruction] = []
        self.frozen: set[Value] = set()
        self._training = training
        self._literals: dict[Hashable, Value] = {}
        self._done: dict[Hashable, tuple[Value, ...]] = {}

    def inline(self, function: Function, inputs: Sequence[Value], outer: Node | None) -> tuple[Value, ...]:
        values = dict(zip(function.parameters, inputs, strict=True))

        def value_of(variable: Variable) -> Value:
            return values[variable] if variable in values else self._literal(variable)

        for node in function.nodes:
            origin = outer if outer is not None and (outer.body is not None or node.source is None) else node
            results = self._results(node, tuple(map(value_of, node.inputs)), origin)
            for variable, result in zip(node.outputs, results, strict=True):
                values.setdefault(variable, result)
        return tuple(map(value_of, function.results))

    def _literal(self, variable: Variable) -> Value:
        array = np.asarray(self._training) if variable is core(variable.graph).training else stored_array(variable)
        assert array is not None, f"{variable} is not an input"
        key = key_of(array) if array.size <= 4096 else id(array)
        return self._literals.setdefault(key, Value(type_of(variable), array))

    def _results(self, node: Node, inputs: tuple[Value, ...], origin: Node) -> tuple[Value, ...]:
        ports = tuple(len(slot) if type(slot) is tuple else slot is None for slot in node.arguments.values())
        what = node.body or (node.op, ports, key_of(tuple(node.attributes.values())), node.new_symbols)
        results = self._done.get((what, inputs))
        if results is None:
            body = self._body_of(node) if node.outputs else node.body
            training = self._training
            self._training = training and not (body and self._keeps_frozen_states(node, inputs))
            results = self.inline(body, inputs, origin) if body else self._instruction(node, inputs, origin)
            self._training = training
            self._done[what, inputs] = results
        return results

    def _keeps_frozen_states(self, node: Node, inputs: Sequence[Value]) -> bool:
        """Then it works as in inference, and so do its derivatives: a batch norm uses its stored statistics."""
        op = undifferentiated(node.op)
        return spec(op).traits.updates is not None and not self.frozen.isdisjoint(inputs)

    def _instruction(self, node: Node, inputs: tuple[Value, ...], origin: Node) -> tuple[Value, ...]:
        symbols = symbols_in(tuple(node.attributes.values())).union(*(type_of(v).symbols for v in node.inputs))
        instruction = Instruction(
            node, origin, inputs, tuple(Value(type_of(output)) for output in node.outputs), symbols
        )
        if isinstance(instruction.form, forms.Convert) and inputs[0] in self.frozen:
            self.frozen.update(instruction.outputs)
        if isinstance(instruction.form, forms.Control):
            frozen = {
                index for index, value in enumerate(inputs[instruction.form.kind == "branch" :]) if value in self.frozen
            }
            instruction.bodies = tuple(
                flatten(body, self._training, origin, self._body_of, frozen) for body in node.regions
            )
            instruction.constants = len(node.arguments.get("constants", ()))
            instruction.carries = len(node.arguments.get("init", ()))
            if instruction.form.kind == "scan":  # from here on, the history is just more stacked values
                (body,) = instruction.bodies
                body.outputs += body.inputs[instruction.constants : instruction.constants + instruction.carries]
        self.instructions.append(instruction)
        return instruction.outputs
