"""A graph as a Graph message, and the arrays that go with it."""

from __future__ import annotations

import os
from collections.abc import Hashable, Sequence
from typing import Any

from anydiff.executors.interpreter import NDArray
from anydiff.ir import Op, Variable, core, dtypes, tracing
from anydiff.ir.node import Function, Node, Slots, free_variables, upstream
from anydiff.ir.record import spec
from anydiff.ir.variable import frame_of, has_value, holds_state, is_fixed, is_literal, source_of, type_of
from anydiff.runtime.graph import BaseGraph
from anydiff.runtime.storage import require_stored
from anydiff.serialization.saving import schema, user_ops
from anydiff.serialization.saving.schema import encoded
from anydiff.serialization.saving.values import ValueWriter, is_plain
from anydiff.support.errors import UnsupportedOpError
from anydiff.support.source import Source
from anydiff.support.version import VERSION
from anydiff.training.step import state_of, steps_of
from anydiff.training.step_state import StepState

Numbers = dict[Variable, int]


class GraphWriter:
    """With `outputs`, only what those are computed from is written, and no steps."""

    def __init__(self, sd: BaseGraph, outputs: Sequence[Variable] | None = None) -> None:
        self._sd = sd
        self.message = schema.Graph(written_by=VERSION, runs=core(sd).runs, streams=core(sd).root.streams)
        self.arrays: list[NDArray] = []  # of the message's tensors
        self._places: dict[Hashable, int] = {}
        self._values = ValueWriter(self.message, self._tensor)
        self._listed = set(core(sd).nodes)
        self._write(outputs)

    def _write(self, outputs: Sequence[Variable] | None) -> None:
        sd, graph = self._sd, self.message
        steps = list(map(state_of, steps_of(sd).values())) if outputs is None else []
        ends = list(outputs) if outputs is not None else [*core(sd).names, *core(sd).losses, *core(sd).outputs]
        ends += [
            v for step in steps for v in (*step.losses, *step.outputs, *step.updates.values(), *step.gradients.values())
        ]
        nodes = upstream(ends)
        leaves = [leaf for leaf in free_variables(ends, nodes) if frame_of(leaf) is not None]
        if outputs is not None:  # any placeholder may have to supply a dim
            needed = Function((), tuple(nodes), ()).symbols.difference(*(type_of(leaf).symbols for leaf in leaves))
            leaves += [x for x in sd.inputs if not needed.isdisjoint(type_of(x).symbols)]
        numbers = self._fill(graph.main, Function((core(sd).run_key, *leaves), tuple(nodes), ()), is_main=True)
        for specimen in user_ops.specimens(sd, nodes):
            self._function(specimen)
        for variable in (variable for variable in core(sd).names if variable in numbers):
            flags = {"generated": not core(sd).names.was_chosen(variable), "frozen": variable in core(sd).names.frozen}
            graph.names.add(variable=numbers[variable], name=encoded(variable.name), **flags)
        graph.losses.extend(
            self._all(core(sd).losses, numbers) if all(loss in numbers for loss in core(sd).losses) else ()
        )
        graph.outputs.extend(self._all(core(sd).outputs if outputs is None else outputs, numbers))
        for op, rule in core(sd).derivatives.items():
            if (
                spec(op).kernel is None or spec(op).builtin or op in self._places
            ):  # an unused kernel op need not be there
                graph.derivatives.add(op=self._op(op), derivative=self._op(rule))
        for step in steps:
            self._step(step, numbers)
        graph.seed, graph.dtype = self._values.add(sd.seed), sd.dtype.name
        self._values.finish()

    def _tensor(self, array: NDArray) -> int:
        if id(array) not in self._places:
            self._places[id(array)] = len(self.arrays)
            self.arrays.append(array)
            self.message.tensors.add(dtype=array.dtype.name, shape=array.shape)
        return self._places[id(array)]

    def _source(self, source: Source | None) -> dict[str, int] | None:
        if source is None:
            return None
        name = os.path.basename(source.path)
        if name not in self._places:
            self._places[name] = len(self.message.source_files)
            self.message.source_files.append(encoded(name))
        return {"file": self._places[name], "line": source.line or 0}

    def _op(self, op: Op) -> int:
        if op not in self._places:
            fields: dict[str, Any] = {"name": encoded(op.name)}
            if (forward := spec(op).forward) is not None and (spec(op).derived or not spec(op).builtin):
                fields |= {
                    "forward": self._op(forward),
                    "is_default": spec(forward).default_derivative is op,
                }
            if spec(op).derived:
                fields["kind"] = schema.DERIVED
            elif not spec(op).builtin:
                fields |= {"kind": schema.KERNEL if spec(op).body is None else schema.BODY, **user_ops.signature_of(op)}
            if op not in self._places:  # its forward op may have added it
                self._places[op] = len(self.message.ops)
                self.message.ops.add(**fields)
            rule = spec(op).default_derivative
            if rule is not None and not spec(op).builtin and not spec(rule).derived:
                self._op(rule)  # without it, the body would be differentiated instead
        return self._places[op]

    def _function(self, function: Function) -> int:
        if function not in self._places:
            message = type(self.message.main)()
            self._fill(message, function)
            self._places[function] = len(self.message.functions)
            self.message.functions.append(message)
        return self._places[function]

    def _reference(self, variable: Variable | None, numbers: Numbers) -> int:
        if variable is None:
            return schema.ABSENT
        if variable in numbers:
            return numbers[variable]
        if variable is self._sd.training:
            return schema.TRAINING
        assert is_literal(variable)
        return schema.FIRST_LITERAL - self._tensor(require_stored(variable))

    def _all(self, variables: Any, numbers: Numbers) -> list[int]:
        return [self._reference(variable, numbers) for variable in variables]

    def _fill(self, message: Any, function: Function, is_main: bool = False) -> Numbers:
        count = len(function.parameters)
        numbers = {parameter: number for number, parameter in enumerate(function.parameters, 1)}
        for parameter in function.parameters:
            fields = {"name": encoded(parameter.name), "dtype": parameter.dtype.name}
            saved = message.parameters.add(
                **fields, shape=self._values.add(parameter.shape), holds_state=holds_state(parameter)
            )
            if is_main and frame_of(parameter) is not None:
                stored = self._tensor(require_stored(parameter)) if has_value(parameter) else None
                kind, source = schema.KINDS.index(parameter.kind), self._source(source_of(parameter))
                saved.MergeFrom(type(saved)(kind=kind, tensor=stored, fixed=is_fixed(parameter), source=source))
        for node in function.nodes:
            message.nodes.add(**self._node(node, numbers))
            for number, output in enumerate(node.outputs, count + 1):
                numbers.setdefault(output, number)
            count += len(node.outputs)
        message.results.extend(self._all(function.results, numbers))
        return numbers

    def _node(self, node: Node, numbers: Numbers) -> dict[str, Any]:
        def slots(held: Slots, refer: Any) -> list[dict[str, Any]]:
            return [
                {
                    "port": port,
                    "is_list": type(slot) is tuple,
                    "variables": refer(slot if type(slot) is tuple else [slot]),
                }
                for port, slot in held.items()
            ]

        requests, request = [], node.request
        while request is not None:
            ports, places = zip(*sorted(request.wanted), strict=True) if request.wanted else ((), ())
            requests.append({"ports": ports, "places": places, "elementwise": request.elementwise})
            request = request.of_forward
        return {
            "op": self._op(node.op),
            "inputs": slots(node.arguments, lambda variables: self._all(variables, numbers)),
            "outputs": slots(node.results, lambda variables: [int(v is not None) for v in variables]),
            "attributes": [self._attribute(node, name, value) for name, value in node.attributes.items()],
            "body": None if node.body is None else self._function(node.body),
            "body_is_shared": tracing.has_cached_body(self._sd, node),
            "key": self._reference(node.key, numbers),
            "requests": requests,
            "new_symbols": [] if node.body or node.regions else list(map(self._values.symbol, node.new_symbols)),
            "sized_by": self._all(node.sized_by, numbers),
            "elementwise": node.elementwise,
            "listed": node in self._listed,
            "holding_state": [place for place, output in enumerate(node.outputs) if holds_state(output)],
            "source": self._source(node.source),
        }

    def _attribute(self, node: Node, name: str, value: Any) -> dict[str, Any]:
        if isinstance(value, Function):
            return {"name": encoded(name), "function": self._function(value)}
        if node.spec.builtin and isinstance(value, type):
            value = dtypes.as_dtype(value)
        if node.spec.kernel is not None and not is_plain(value):
            reason = f"its attribute {name}, {value!r:.60}, cannot be saved; use numbers, text, arrays and tuples"
            raise node.blame(UnsupportedOpError(reason))
        return {"name": encoded(name), "value": self._values.add(value)}

    def _step(self, step: StepState, numbers: Numbers) -> None:
        weights = [
            {
                "variable": numbers[weight],
                "moment_names": list(moments),
                "moments": self._all(moments.values(), numbers),
                "groups": step.groups[weight],
            }
            for weight, moments in step.moments.items()
        ]
        self.message.steps.add(
            name=encoded(step.name),
            updater=self._values.add(step.updater),
            losses=self._all(step.losses, numbers),
            outputs=self._all(step.outputs, numbers),
            weights=weights,
            update_targets=self._all(step.updates, numbers),
            update_values=self._all(step.updates.values(), numbers),
            count=numbers[step.count],
            learning_rate=numbers[step.rate],
            group_rates={group: numbers[state] for group, state in step.group_rates.items()},
            place=vars(step.place) | {"notes": self._values.add(step.place.notes)},
            totals=self._reference(step.totals, numbers),
            gradient_weights=self._all(step.gradients, numbers),
            gradient_values=self._all(step.gradients.values(), numbers),
            memory_limit=step.memory_limit or 0,
        )
