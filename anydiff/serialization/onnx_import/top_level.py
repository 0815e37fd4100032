"""A model's main graph: its inputs, its outputs, and the nodes that must be put off until it runs."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any

import onnx
import onnx.shape_inference
from onnx import ModelProto, NodeProto, ValueInfoProto, helper

from anydiff.ir import ALL_DTYPES, DType, Variable, core, dtypes
from anydiff.ops.gathering import zeros_if_all
from anydiff.serialization.onnx_common import ELEMENT_TYPES, all_nodes, defined_names, dtype_of, names_read, type_name
from anydiff.serialization.onnx_import.functions import is_standard
from anydiff.serialization.onnx_import.importer import Importer
from anydiff.serialization.onnx_import.parts import onnx_part
from anydiff.serialization.onnx_import.reading import describe, in_order
from anydiff.serialization.onnx_import.table import RULES, NeedsValue
from anydiff.serialization.onnx_import.tensors import checked_shape
from anydiff.support.errors import ArgumentError, FormatError, UnsupportedOpError
from anydiff.support.source import warn

# A dtype, and for each axis a size or None.
Declared = tuple[DType, tuple[int | None, ...]]


def build_graph(importer: Importer, shapes: Mapping[str, Any]) -> None:
    sd, graph, scope = importer.sd, importer.model.graph, importer.root
    inputs = {value.name for value in graph.input}
    stored = dict.fromkeys(name for name in importer.draft.stored if name not in inputs or name not in shapes)
    fed = [value for value in graph.input if value.name not in stored]
    for unknown in set(shapes) - {value.name for value in fed}:
        raise ArgumentError(f'shapes names "{unknown}", but the inputs are: {", ".join(v.name for v in fed)}')
    if not all(stored) or not all(value.name for value in fed) or len({value.name for value in fed}) < len(fed):
        raise FormatError("an input or an initializer has no name, or shares one")
    core(sd).names.reserved = defined_names(graph).union(stored)
    for value in fed:
        dtype, shape = _input_type(value, shapes.get(value.name))
        importer.define(value.name, sd.placeholder(value.name, shape, dtype), scope)
    for name in stored:
        importer.add_stored(name)
    core(sd).defaults.update(scope.values[name] for name in stored if name in inputs)
    _Walk(importer).run(in_order(graph.node, scope.values))
    outputs = importer.results(scope, [value.name for value in graph.output])
    for value, output in zip(graph.output, outputs, strict=True):
        if not isinstance(output, Variable):
            raise UnsupportedOpError(f'the output "{value.name}" is a sequence or an optional, not a tensor')
    sd.outputs = outputs
    core(sd).names.reserved = set()


def _input_type(value: ValueInfoProto, given: Any) -> tuple[DType, Any]:
    what, tensor = f'the input "{value.name}"', value.type.tensor_type
    if value.type.WhichOneof("value") not in ("tensor_type", None):
        raise UnsupportedOpError(f"{what} is not a tensor, but has a {value.type.WhichOneof('value')}")
    try:
        dtype = dtype_of(tensor.elem_type)
    except (FormatError, UnsupportedOpError) as error:
        raise type(error)(f"{what}: {error}") from None
    if given is not None:
        return dtype, given
    if not tensor.HasField("shape"):
        raise FormatError(f'{what} has no rank; give one, as in shapes={{"{value.name}": ("batch", 3)}}')
    checked_shape([max(dim.dim_value, 0) for dim in tensor.shape.dim], what)
    names = (
        dim.dim_param if isinstance(dim.dim_param, str) and dim.dim_param != "?" else "" for dim in tensor.shape.dim
    )
    return dtype, [name or size for name, size in zip(names, _sizes(tensor), strict=True)]


def _sizes(tensor: Any) -> tuple[int | None, ...]:
    return tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None for dim in tensor.shape.dim
    )


class _Walk:
    """A node that needs a fed value becomes a part of its own, if the ranks of its outputs are known.

    If they are not, it waits, and so does all that follows from it. Those nodes end as one part.
    """

    def __init__(self, importer: Importer) -> None:
        self._importer, self._model, self._scope = importer, importer.model, importer.root
        self._waiting: list[NodeProto] = []
        self._unmade: set[str] = set()
        self._sequence_makers: list[NodeProto] = []

    def run(self, nodes: Sequence[NodeProto]) -> None:
        for node in nodes:
            if not (self._unmade.isdisjoint(names_read(node) if self._unmade else ()) and self._add(node)):
                self._waiting.append(node)
                self._unmade.update(filter(None, node.output))
        outputs = [name for name in dict.fromkeys(v.name for v in self._model.graph.output) if name in self._unmade]
        types = {name: self._declared(name) for name in outputs}
        for name in (name for name in outputs if types[name] is None and not _has_branches(self._waiting)):
            reason = f'its rank depends on a fed value, and the file declares none for the output "{name}"'
            raise UnsupportedOpError(f"{describe(self._waiting[0])}: {reason}")
        if outputs:
            self._add_part(self._waiting, types)

    def _add(self, node: NodeProto) -> bool:
        try:
            self._importer.bind(node, self._scope, self._importer.build(node, self._scope))
        except NeedsValue:
            types = {name: self._declared(name) or self._inferred(node, name) for name in node.output if name}
            if any(type_ is None for type_ in types.values()):
                return False
            self._add_part([node], types)
        if not all(isinstance(self._scope.values[name], Variable) for name in node.output if name):
            self._sequence_makers.append(node)
        return True

    @cached_property
    def _described(self) -> dict[str, ValueInfoProto]:
        return {value.name: value for value in (*self._model.graph.value_info, *self._model.graph.output)}

    def _declared(self, name: str) -> Declared | None:
        tensor = self._described[name].type.tensor_type if name in self._described else None
        if tensor is None or not tensor.elem_type or not tensor.HasField("shape"):
            return None
        # The sizes are those for one of the values that might be fed, so only the rank is taken on trust.
        return dtype_of(tensor.elem_type), (None,) * len(checked_shape([0] * len(tensor.shape.dim), f'"{name}"'))

    def _inferred(self, node: NodeProto, name: str) -> Declared | None:
        rule = RULES.get(node.op_type) if is_standard(node, self._scope.opset) else None
        if rule is None or rule.rank is None:
            return None
        call, inputs = self._importer.view(node, self._scope)
        rank = rule.rank(call, *inputs)
        if rank is None or rank < 0:
            return None
        # The output's dtype is that of an input with its type variable, or else the only one that it may have.
        schema = onnx.defs.get_schema(node.op_type, call.opset)
        formal = schema.outputs[min(list(node.output).index(name), len(schema.outputs) - 1)]
        alike = [
            x.dtype
            for x, other in zip(inputs, schema.inputs, strict=False)
            if x is not None and other.type_str == formal.type_str
        ]
        alike += [dtype for dtype in ALL_DTYPES if formal.types == {type_name(dtype)}]
        return (alike[0], (None,) * rank) if alike else None

    def _with_makers_of_sequences(self, nodes: Sequence[NodeProto]) -> list[NodeProto]:
        """Only tensors can be passed to a part, so it makes again the sequences and optionals that it reads."""
        wanted, makers = set(self._importer.inputs_of(nodes)), []
        for maker in reversed(self._sequence_makers):
            if any(name in wanted and not isinstance(self._scope.values[name], Variable) for name in maker.output):
                makers.append(maker)
                wanted.update(names_read(maker))
        return [*reversed(makers), *nodes]

    def _add_part(self, nodes: Sequence[NodeProto], types: Mapping[str, Any]) -> None:
        importer, sd = self._importer, self._importer.sd
        nodes = list(map(importer.with_weights_lifted, self._with_makers_of_sequences(nodes)))
        for node in (node for node in all_nodes(nodes) if node.op_type in ("BatchNormalization", "Dropout")):
            warn(f"{describe(node)} is built only when its operands are fed, and so will not follow sd.training")
        shown = {value.name for value in self._model.graph.output}
        loose = {name: type_ for name, type_ in types.items() if name in shown and _has_branches(nodes)}
        types = {name: type_ for name, type_ in types.items() if name not in loose}
        for name, type_ in loose.items():  # its rank may depend on the branch, so it leaves the part flattened
            nodes.append(helper.make_node("Flatten", [name], [f"{name} values"], axis=0))
            nodes.append(helper.make_node("Shape", [name], [f"{name} shape"]))
            types[f"{name} values"] = (self._branch_dtype(name, nodes) if type_ is None else type_[0], (1, None))
            types[f"{name} shape"] = (dtypes.int64, (None,))
        names = importer.inputs_of(nodes)
        operands = importer.results(self._scope, names)
        inputs, outputs = ([ValueInfoProto(name=name) for name in group] for group in (names, types))
        graph = helper.make_graph(nodes, "part", inputs, outputs)
        model = ModelProto(graph=graph, opset_import=self._model.opset_import, functions=self._model.functions)
        results = sd.apply(
            onnx_part,
            core(sd).fresh_key(),
            sd.training,
            operands,
            model=model.SerializeToString(),
            requests=(),
            types=list(types.values()),
        )
        made = dict(zip(types, results, strict=True))
        for name, type_ in loose.items():
            self._define_loose(name, made.pop(f"{name} values"), made.pop(f"{name} shape"), type_)
        for name, result in made.items():
            importer.define(name, result, self._scope)

    def _branch_dtype(self, name: str, nodes: Sequence[NodeProto]) -> DType:
        """That of an output which declares no rank: its own, or else the one that ONNX infers."""
        code = self._described[name].type.tensor_type.elem_type
        if not code:
            known = {name: self._scope.values[name].dtype for name in self._importer.inputs_of(nodes)}
            inputs = [helper.make_tensor_value_info(name, ELEMENT_TYPES[dtype], None) for name, dtype in known.items()]
            graph = helper.make_graph(nodes, "part", inputs, [])
            inferred = onnx.shape_inference.infer_shapes(ModelProto(graph=graph, opset_import=self._model.opset_import))
            code = next((v.type.tensor_type.elem_type for v in inferred.graph.value_info if v.name == name), 0)
        if not code:
            raise UnsupportedOpError(f'the type of the output "{name}" depends on a fed value, and is not declared')
        return dtype_of(code)

    def _define_loose(self, name: str, values: Variable, shape: Variable, declared: Declared | None) -> None:
        """As a result, the output has whatever rank it comes with. For other ops it must have the declared one."""
        sd, rank = self._importer.sd, 1 if declared is None else len(declared[1])
        message = f'"{name}" can be an operand only if its rank is {rank}, but with the values fed it is not'
        checked = zeros_if_all(sd, sd.size(shape) == rank, message.replace("{", "{{").replace("}", "}}"))
        sizes = sd.concat([shape, sd.zeros((rank,), "int64")])[:rank] + checked
        counted = [core(sd).ops.count_up(sizes[axis]).shape[0] for axis in range(rank)]
        result = values.reshape(counted) if rank else values[0, checked]
        self._importer.define(name, result, self._scope)
        core(sd).any_rank[self._scope.values[name]] = values, shape


def _has_branches(nodes: Sequence[NodeProto]) -> bool:
    return any(node.op_type == "If" for node in all_nodes(nodes))
