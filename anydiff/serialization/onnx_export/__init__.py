"""ONNX export."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from onnx import ModelProto, helper

from anydiff.executors.program import Program, Value, flatten
from anydiff.executors.pruning import prune
from anydiff.ir import DType, Variable, core, dtypes, shapes
from anydiff.ir.node import Function, free_variables, upstream
from anydiff.ir.types import TensorType
from anydiff.ir.variable import has_value, is_literal, type_of
from anydiff.runtime.graph import BaseGraph
from anydiff.runtime.graph_core import StepExport, key_base
from anydiff.runtime.storage import require_stored
from anydiff.serialization import embedding
from anydiff.serialization.onnx_common import NEWEST_OPSET, UPGRADE_ADVICE
from anydiff.serialization.onnx_export import precision, runtimes, sizes, words
from anydiff.serialization.onnx_export.assembling import Assembler, needed_nodes, walk
from anydiff.serialization.onnx_export.instructions import write_program
from anydiff.serialization.onnx_export.table import body_to_write
from anydiff.serialization.onnx_export.wires import Draft, Subgraph, Wire, Words, Written, draft_of
from anydiff.serialization.onnx_export.writer import Writer
from anydiff.support.errors import ArgumentError, UnsupportedOpError
from anydiff.support.files import PathLike, as_path
from anydiff.support.source import warn
from anydiff.support.version import VERSION

DEFAULT_OPSET = 18  # the first with bitwise ops, which the random generator needs
OLDEST_OPSET = 13


def export_graph(
    sd: BaseGraph,
    path: PathLike | None,
    outputs: Sequence[Variable],
    opset: int | None,
    training: bool,
    external_data: bool | None,
) -> ModelProto:
    export = Export(sd, {output.name: output for output in outputs}, opset, training)
    embedding.note_derivatives(export.model, sd, outputs)
    if not training:  # otherwise the file computes what the graph does not, unless it is told to
        embedding.embed(export.model, sd, list(dict.fromkeys(outputs)), export.initializers)
    return export.finish(path, external_data)


def export_step(
    sd: BaseGraph, step: StepExport, path: PathLike | None, opset: int | None, external_data: bool | None
) -> ModelProto:
    more = {f"{variable.name}.next": new for variable, new in step.stored.items()}
    more[f"{step.name}/skipped"] = step.skipped
    for name in filter(sd.__contains__, more):
        raise ArgumentError(f'the name "{name}" is needed for an output; rename that variable')
    export = Export(sd, {**step.results, **more}, opset, True, list(step.stored), (step.key_base, step.counter))
    if step.start is None:
        return export.finish(path, external_data)
    if path is not None and as_path(path).resolve() == as_path(step.start).resolve():
        raise ArgumentError("start must be another file than path")
    start, assembler = export.without_values(step.stored)
    model = export.finish(path, external_data)
    assembler.finish(start, step.start, external_data)
    return model


class Export:
    """One file. `results` are its outputs by name.

    The stored values in `fed_back` are inputs too. `key` is the random key, if the graph computes its own.
    """

    def __init__(
        self,
        sd: BaseGraph,
        results: Mapping[str, Variable],
        opset: int | None,
        training: bool,
        fed_back: Sequence[Variable] = (),
        key: tuple[int, Variable] | None = None,
    ) -> None:
        opset = DEFAULT_OPSET if opset is None else opset
        if not shapes.is_int(opset) or not OLDEST_OPSET <= opset <= NEWEST_OPSET:
            raise ArgumentError(f"opset must be from {OLDEST_OPSET} to {NEWEST_OPSET}, not {opset!r}{UPGRADE_ADVICE}")
        self._sd, self._onnx = sd, Writer(Draft(int(opset), training))
        self._leaves: dict[Variable, Wire] = {}
        self._names: dict[Wire, str] = {}
        draft = draft_of(self._onnx)
        draft.own_nodes = precision.own_nodes(results.values())
        asked = [v for name, v in results.items() if not fed_back or name in sd]  # not a step's next values
        given = filter(sd.__contains__, free_variables([], draft.own_nodes))
        draft.has_float64 = any(variable.dtype == dtypes.float64 for variable in (*asked, *given))
        outputs = self._write(results, fed_back, key)
        needed = {*outputs, *(self._leaves[variable] for variable in fed_back)}
        nodes = needed_nodes(draft.nodes, needed)
        used = [variable for variable in core(sd).names if self._leaves.get(variable) in needed]
        inputs = [self._leaves[v] for v in (*(v for v in used if not has_value(v)), *fed_back)]
        self._assembler = Assembler(self._names, [*sd, *results], draft.has_float64)
        _check_written(nodes, self._assembler.in_file)
        for variable in filter(has_value, used):
            self._assembler.add_initializer(variable.name, require_stored(variable), variable.kind)
        self.model: ModelProto = helper.make_model_gen_version(
            self._assembler.graph("anydiff", Subgraph(inputs, nodes, outputs)),
            opset_imports=[helper.make_opsetid("", int(opset))],
            producer_name="anydiff",
            producer_version=VERSION,
        )

    def _write(self, results: Mapping[str, Variable], fed_back: Sequence[Variable], key: Any) -> list[Wire]:
        sd, onnx, ends = self._sd, self._onnx, list(results.values())
        nodes = upstream(ends)
        leaves = [v for v in free_variables(ends, nodes) if not is_literal(v) and v is not sd.training]
        for variable in dict.fromkeys([*leaves, *fed_back, *sd.inputs]):  # any placeholder may have to supply a dim
            if variable is not core(sd).run_key:
                wire = self._leaves[variable] = draft_of(onnx).wire(type_of(variable))
                self._names[wire] = variable.name
                sizes.offer(onnx, wire, type_of(variable).symbols)
        self._leaves[core(sd).run_key] = self._key(key)
        named = [variable for node in nodes for variable in node.outputs if variable in sd]
        named.sort(key=lambda variable: not core(sd).names.was_chosen(variable))
        whole = flatten(
            Function(tuple(leaves), tuple(nodes), (*ends, *named)),
            onnx.training,
            body_of=functools.partial(body_to_write, onnx),
        )
        wires: dict[Value, Wire] = {}
        program = prune(Program(whole.inputs, whole.instructions, whole.outputs[: len(ends)]))
        inputs = [self._leaves[leaf] for leaf in leaves]
        if fed_back:  # runtimes do not compare two inputs' sizes, and a step would train on a broadcast of them
            inputs = [sizes.ensured(onnx, wire, wire.shape, sizes.not_supplied_by(onnx, wire)) for wire in inputs]
        made = write_program(onnx, program, inputs, wires)
        outputs = [
            self._output(name, Wire(y.number, *type_of(v))) for (name, v), y in zip(results.items(), made, strict=True)
        ]
        for variable, value in zip(named, whole.outputs[len(ends) :], strict=True):
            if value in wires and variable.name not in results:
                self._names.setdefault(wires[value], variable.name)
        return outputs

    def _output(self, name: str, wire: Wire) -> Wire:
        if self._names.get(wire, name) != name or self._onnx.value_of(wire) is not None:
            (wire,) = draft_of(self._onnx).add_typed(
                Written("Identity", [wire], (), {}), [TensorType(wire.dtype, wire.shape)]
            )
        self._names[wire] = name
        return wire

    def _key(self, counted: tuple[int, Variable] | None) -> Wire:
        """The run's random key. All draws are functions of it, so that a gradient sees its forward op's draw."""
        onnx = self._onnx
        if counted is not None:
            return words.counted_from(onnx, counted[0], self._leaves[counted[1]])
        seed = float(key_base(self._sd.seed, "onnx") % 2**24)
        drawn = onnx.cast(onnx.op("RandomUniform", shape=[4], high=float(2**16), seed=seed), "int32")
        a, b, c, d = (onnx.op("Gather", drawn, place) for place in range(4))
        low, high = (onnx.op("Add", words.shifted_left(onnx, upper, 16), lower) for upper, lower in ((a, b), (c, d)))
        return words.joined(onnx, Words(low, high))

    @property
    def initializers(self) -> Mapping[str, Any]:
        return {name: array for name, (array, _) in self._assembler.arrays.items()}

    def without_values(self, inputs: Iterable[Variable]) -> tuple[ModelProto, Assembler]:
        """Move those inputs' initializers to a new model, whose outputs they are."""
        assembler, outputs = Assembler({}, (), True), [self._assembler.value_info(self._leaves[v]) for v in inputs]
        assembler.arrays = {output.name: self._assembler.arrays.pop(output.name) for output in outputs}
        graph = helper.make_graph([], "start", [], outputs)
        return helper.make_model_gen_version(graph, opset_imports=self.model.opset_import), assembler

    def finish(self, path: PathLike | None, external_data: bool | None) -> ModelProto:
        self._assembler.finish(self.model, path, external_data)
        return self.model


def _check_written(nodes: Sequence[Written], in_file: Callable[[DType], DType]) -> None:
    faults = dict.fromkeys(node.fault for node in walk(nodes) if node.fault)
    if faults:
        raise UnsupportedOpError("these ops cannot be exported:\n  " + "\n  ".join(map(str, faults)))
    lacking: dict[Any, set[str]] = {}
    for node in walk(nodes):
        for dtype in {in_file(wire.dtype) for wire in node.inputs if wire is not None}:
            if runtimes.is_lacking(node.op_type, dtype):
                lacking.setdefault(dtype, set()).add(node.op_type)
    if lacking:
        listed = "; ".join(f"{', '.join(sorted(lacking[d]))} in {d}" for d in dtypes.ALL_DTYPES if d in lacking)
        warn(f"the file is valid ONNX, but onnxruntime's CPU kernels lack {listed}")
