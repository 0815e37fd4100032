"""The walk over a model's nodes."""

from __future__ import annotations

import functools
import inspect
import itertools
from collections import ChainMap
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import FunctionProto, GraphProto, ModelProto, NodeProto

from anydiff.executors.interpreter import NDArray
from anydiff.ir import Dim, DType, Variable, core, dtypes
from anydiff.ir.types import TensorType
from anydiff.ir.variable import (
    Kind,
    fix_value,
    frame_of,
    has_value,
    holds_state,
    is_literal,
    set_holds_state,
    type_of,
)
from anydiff.runtime.graph import BaseGraph
from anydiff.runtime.storage import require_stored
from anydiff.serialization.onnx_common import all_nodes, names_read, qualified_name, subgraphs
from anydiff.serialization.onnx_import import functions, rules  # noqa: F401  (importing them fills the table)
from anydiff.serialization.onnx_import.draft import Draft
from anydiff.serialization.onnx_import.kinds import Kinds
from anydiff.serialization.onnx_import.reading import NONSENSE, describe, function_key, in_order, opset_of
from anydiff.serialization.onnx_import.static import UNKNOWN, Evaluator
from anydiff.serialization.onnx_import.table import FOREIGN_RULES, RULES, NeedsValue, OnnxNode
from anydiff.serialization.onnx_import.tensors import Tensors
from anydiff.support.alignment import aligned_empty
from anydiff.support.errors import Error, FormatError, UnsupportedOpError, details

# These only move or select their first input's values, or all their inputs', so they act on float twins too.
_MOVES = {"Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Slice", "Split", "Gather", "Expand", "Tile"}
_MOVES |= {"Concat", "MaxPool", "DepthToSpace", "SpaceToDepth", "Pad", "Resize"}


@dataclass(frozen=True)
class Scope:
    values: ChainMap[str, Any]
    opset: int
    stores: bool  # whether its tensors are the file's own, and so become stored values

    def inner(self) -> Scope:
        return Scope(self.values.new_child(), self.opset, self.stores)


class Importer:
    """`evaluate` gives a variable's value for the present feeds, where a part of a model is built for those."""

    def __init__(self, sd: BaseGraph, draft: Draft, evaluate: Callable[[Variable], NDArray] | None = None) -> None:
        self.sd, self.draft, self.model, self.tensors = sd, draft, draft.model, draft.tensors
        self.root = Scope(ChainMap(), draft.opset, stores=evaluate is None)
        self.twins: dict[Variable, Variable] = {}  # see `OnnxNode.rounded`
        self._evaluate = evaluate
        self._static = Evaluator()
        self._kinds = Kinds(draft)
        self._functions = {function_key(function): function for function in self.model.functions}
        self._stored: dict[tuple[str, int], Variable] = {}
        self._pinned: list[Any] = []  # the messages whose ids are keys above

    # Graphs

    def add_stored(self, name: str) -> None:
        """An initializer of the main graph."""
        stored = self.draft.stored[name]
        self.root.values[name] = self._tensor(name, stored, stored.load(), self.root)

    def _add_initializers(self, graph: GraphProto, scope: Scope) -> None:
        tensors: list[tuple[str, Any]] = [(tensor.name, tensor) for tensor in graph.initializer]
        for name, tensor in tensors + [(sparse.values.name, sparse) for sparse in graph.sparse_initializer]:
            if name in scope.values.maps[0]:
                raise FormatError(f'there are two tensors named "{name}"')
            scope.values[name] = self._tensor(name, tensor, self.tensors.array(tensor), scope)

    def subgraph(self, graph: GraphProto, outer: Scope, inputs: Sequence[Any]) -> list[Any]:
        scope = outer.inner()
        self._add_initializers(graph, scope)
        fed = [value.name for value in graph.input if value.name not in scope.values.maps[0]]
        fed = fed if len(fed) == len(inputs) else [value.name for value in graph.input]
        if len(fed) != len(inputs):
            raise FormatError(f"its subgraph takes {len(fed)} inputs, but is given {len(inputs)}")
        scope.values.update(zip(fed, inputs, strict=True))
        return self._body(graph.node, scope, [value.name for value in graph.output])

    def _body(self, nodes: Sequence[NodeProto], scope: Scope, outputs: Iterable[str]) -> list[Any]:
        for node in in_order(nodes, scope.values):
            self.bind(node, scope, self.build(node, scope))
        return self.results(scope, outputs)

    def results(self, scope: Scope, names: Iterable[str]) -> list[Any]:
        try:
            return [scope.values[name] for name in names]
        except KeyError as missing:
            raise FormatError(f'nothing makes the output "{missing.args[0]}"') from None

    # Nodes

    def build(self, node: NodeProto, scope: Scope) -> list[Any]:
        """The node's outputs."""
        try:
            with core(self.sd).transaction():
                returned = self._build(node, scope)
        except (FormatError, UnsupportedOpError) as error:
            raise type(error)(f"{describe(node)}: {error}") from None
        except (Error, *NONSENSE) as error:
            types = ", ".join(
                str(type_of(v) if isinstance(v, Variable) else None) for v in map(scope.values.get, node.input)
            )
            reason = details(error).reason if isinstance(error, Error) else f"{type(error).__name__}: {error}"
            raise FormatError(f"{describe(node)} cannot be built from ({types}): {reason}") from error
        results = list(returned) if isinstance(returned, tuple) else [returned]
        if any(node.output[len(results) :]):
            raise FormatError(f"{describe(node)} has {len(node.output)} outputs, but gives {len(results)}")
        return results

    def view(self, node: NodeProto, scope: Scope) -> tuple[OnnxNode, list[Any]]:
        """A standard node and its inputs, as its rule takes them."""
        inputs = [scope.values[name] if name else None for name in node.input]
        schema = functions.schema_of(node.op_type, scope.opset)
        assert schema is not None
        return OnnxNode(self, node, scope, schema), inputs + [None] * (_input_count(node.op_type) - len(inputs))

    def _build(self, node: NodeProto, scope: Scope) -> Any:
        if function_key(node) in self._functions:
            return self._expand(self._functions[function_key(node)], node, scope, scope.stores)
        if not functions.is_standard(node, scope.opset):
            return self._foreign(node, scope)
        call, inputs = self.view(node, scope)
        if node.op_type == "Constant":
            array, tensor = _constant(call), node.attribute[0].t
            return self._tensor(node.output[0], tensor if tensor.metadata_props else node, array, scope)
        if scope.stores:
            inputs = [self._unshared(node, place, value) for place, value in enumerate(inputs)]
        if node.op_type in _MOVES and any(x in self.twins and x.dtype.itemsize <= 2 for x in inputs):
            return self._moved_codes(call, inputs)
        if node.op_type in RULES:
            return RULES[node.op_type].build(self.sd, call, *inputs)
        return self._expand(functions.body_of(node, scope.opset, inputs), node, scope, stores=False)

    def _foreign(self, node: NodeProto, scope: Scope) -> Any:
        rule = FOREIGN_RULES.get(qualified_name(node))
        if rule is None:
            raise UnsupportedOpError(f"{node.op_type} is not supported at opset {scope.opset}")
        call, inputs = OnnxNode(self, node, scope, rule), [scope.values[name] if name else None for name in node.input]
        while inputs and inputs[-1] is None:
            inputs.pop()
        try:
            inspect.signature(rule.build).bind(self.sd, call, *inputs)
        except TypeError:
            call.refuse(f"{len(inputs)} inputs")
        return rule.build(self.sd, call, *inputs)

    def _moved_codes(self, node: OnnxNode, inputs: list[Any]) -> tuple[Any, ...]:
        """The op on quantised values, and again on their twins."""
        build, dtype = RULES[node.op_type].build, inputs[0].dtype
        floats = [self.sd.as_variable(node.twin(x), "float32") if _has_dtype(x, dtype) else x for x in inputs]
        results = [build(self.sd, node, *operands) for operands in (inputs, floats)]
        codes, twins = (result if isinstance(result, tuple) else (result,) for result in results)
        for y, twin in zip(codes, twins, strict=True):
            if _has_dtype(y, dtype):
                self.twins[y] = y.astype("float32") + (twin - self.sd.stop_gradient(twin))
        return codes

    def _expand(self, function: FunctionProto, node: NodeProto, outer: Scope, stores: bool) -> tuple[Any, ...]:
        inputs = [outer.values[name] if name else None for name in node.input]
        values = dict(zip(function.input, itertools.chain(inputs, itertools.repeat(None)), strict=False))
        scope = Scope(ChainMap(values), opset_of(function.opset_import) or outer.opset, stores)
        outputs = list(itertools.compress(function.output, node.output))
        results = iter(self._body(functions.instantiated(function, node), scope, outputs))
        return tuple(next(results) if name else None for name in node.output[: len(function.output)])

    def bind(self, node: NodeProto, scope: Scope, results: Sequence[Any]) -> None:
        for name, value in zip(node.output, results, strict=False):
            if name in scope.values.maps[0]:
                raise FormatError(f'{describe(node)} makes "{name}", which already exists')
            if name:
                self.define(name, value, scope)

    def define(self, name: str, value: Any, scope: Scope) -> None:
        if isinstance(value, Variable):
            if core(self.sd).frame is core(self.sd).root:  # a size in a body that does not run may be negative
                self._static.sizes.update(size for size in value.shape if isinstance(size, Dim))
            if scope is self.root and scope.stores and not (value.name == name and value in self.sd):
                is_state, twin = holds_state(value), self.twins.get(value)
                value = core(self.sd).named(value if value in self.sd else self.sd.identity(value), name)
                set_holds_state(value, is_state)
                self.twins.update({} if twin is None else {value: twin})
        scope.values[name] = value

    def inputs_of(self, nodes: Iterable[NodeProto]) -> list[str]:
        """The names that `nodes`, which are in order, read but do not make."""
        read: dict[str, None] = {}
        made: set[str] = set()
        for node in nodes:
            read.update(dict.fromkeys(name for name in names_read(node) if name not in made))
            made.update(node.output)
        return list(read)

    # Stored values

    def _tensor(self, name: str, message: Any, array: NDArray, scope: Scope) -> Variable:
        if not scope.stores:
            return core(self.sd).literal(array)
        earlier = self._stored.get((name, id(message)))  # a loop's body may be built more than once
        if earlier is None or earlier not in self.sd:
            kind = self._kinds.of(name, array, message)
            earlier = self._stored[name, id(message)] = self._store(name, kind, array, exact=scope is self.root)
            self._pinned.append(message)
        return earlier

    def weight(self, name: str, array: NDArray, scope: Scope) -> Variable:
        if not scope.stores:
            return core(self.sd).literal(array)
        key = name, hash(array.tobytes())
        if key not in self._stored or self._stored[key] not in self.sd:
            self._stored[key] = self._store(name, "variable", array, exact=False)
        return self._stored[key]

    def _store(self, name: str, kind: Kind, array: NDArray, *, exact: bool) -> Variable:
        names = core(self.sd).names
        candidates = itertools.chain([name], (f"{name}:{number}" for number in itertools.count(1)))
        free = next(n for n in candidates if exact or (n not in self.sd and n not in names.reserved))
        stored = aligned_empty(array.shape, array.dtype)
        stored[...] = array
        return core(self.sd).add_leaf(free, kind, TensorType(array.dtype, array.shape), stored)

    def with_weights_lifted(self, node: NodeProto) -> NodeProto:
        """A copy of a node that is put off, whose subgraphs read their tensors from the main graph."""
        copy = NodeProto()
        copy.CopyFrom(node)
        for graph in [graph for inner in all_nodes([copy]) for graph in subgraphs(inner)]:
            held: list[tuple[str, Any, Any]] = [(tensor.name, tensor, tensor) for tensor in graph.initializer]
            constants = [
                n for n in graph.node if n.op_type == "Constant" and n.attribute and n.attribute[0].HasField("t")
            ]
            held += [(constant.output[0], constant, constant.attribute[0].t) for constant in constants]
            for name, message, tensor in held:
                array = self.tensors.array(tensor)
                kind = self._kinds.of(name, array, message)
                is_default = any(value.name == name for value in graph.input)
                if (kind != "constant" or tensor.data_location) and not is_default:
                    stored = self._store(name, kind, array, exact=False)
                    outer = f"{stored.name} from outside"
                    self.root.values[outer] = stored
                    (graph.initializer if message is tensor else graph.node).remove(message)
                    graph.node.append(onnx.helper.make_node("Identity", [outer], [name]))
        return copy

    def _unshared(self, node: NodeProto, place: int, value: Any) -> Any:
        """A batch norm's statistics may have been merged with equal tensors, which training would then move too."""
        if not isinstance(value, Variable) or not has_value(value) or is_literal(value):
            return value
        name = self._kinds.own_statistic(node, place, value)
        if name is None:
            return value
        key = name, id(value)
        if key not in self._stored or self._stored[key] not in self.sd:
            self._stored[key] = self._store(name, "state", require_stored(value), exact=False)
            self._pinned.append(value)
        return self._stored[key]

    # Values that are known before the graph runs

    def _known(self, variable: Variable, is_useful: Callable[[NDArray], bool]) -> NDArray | None:
        known = self._static.value(variable)
        if known is None or not is_useful(known.array):
            return None
        for source in known.sources:
            fix_value(source)
        return known.array

    def constant_value(self, variable: Variable) -> NDArray | None:
        return self._known(variable, lambda array: array.dtype != object)

    def elements(self, variable: Variable) -> list[Any]:
        array = self._known(variable, lambda array: any(item is not UNKNOWN for item in array.flat))
        items: list[Any] = [UNKNOWN] * int(variable.size) if array is None else array.reshape(-1).tolist()
        if dtypes.is_float(variable.dtype):
            items = [int(item) if isinstance(item, float) else item for item in items]
        return items

    def is_nonnegative(self, value: Any) -> bool:
        if not isinstance(value, Variable):
            return self._static.is_nonnegative(value)
        proves = self._static.is_nonnegative
        return self._known(value, lambda array: all(map(proves, array.reshape(-1).tolist()))) is not None

    def fed_value(self, variable: Variable) -> NDArray:
        if variable.kind == "constant" and has_value(variable):
            fix_value(variable)
            return require_stored(variable)
        if (
            self._evaluate is None or frame_of(variable) is not core(self.sd).root
        ):  # the loop around it is then unrolled
            raise NeedsValue
        return self._evaluate(variable)


def evaluated(node: NodeProto, opset: int, arrays: Sequence[NDArray | None]) -> NDArray:
    """The first output of one node."""
    sd = BaseGraph(0, "numpy")
    importer = Importer(sd, Draft(ModelProto(opset_import=[onnx.helper.make_opsetid("", opset)]), Tensors(None)))
    for name, array in zip(node.input, arrays, strict=True):
        importer.root.values[name] = None if array is None else core(sd).literal(array)
    result: NDArray = importer.build(node, importer.root)[0].eval()
    return result


def _has_dtype(value: Any, dtype: DType) -> bool:
    return isinstance(value, Variable) and value.dtype == dtype


@functools.cache
def _input_count(op_type: str) -> int:
    """How many inputs the op's rule takes, unless it takes a list."""
    inputs = onnx.defs.get_schema(op_type).inputs
    return sum(formal.option != formal.option.Variadic for formal in inputs)


def _constant(node: OnnxNode) -> NDArray:
    if len(node.proto.attribute) != 1:
        raise FormatError("it must have exactly one attribute")
    name = node.proto.attribute[0].name
    if "string" in name:
        node.refuse("strings")
    return np.asarray(node[name], "float32" if "float" in name else "int64" if "int" in name else None)
