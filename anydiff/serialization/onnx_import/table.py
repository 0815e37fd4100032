"""The table of import rules, and the view of an ONNX node that a rule is given."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn, Protocol

import onnx
from onnx import AttributeProto, GraphProto, NodeProto

from anydiff.executors.interpreter import NDArray
from anydiff.ir import Dim, DType, Size, Variable, core
from anydiff.serialization.onnx_common import dtype_of, qualified_name
from anydiff.serialization.onnx_import.tensors import MAX_RANK, Tensors
from anydiff.support.errors import FormatError, UnsupportedOpError


class Importing(Protocol):
    """What a node asks of the importer, which depends on this table."""

    tensors: Tensors
    twins: dict[Variable, Variable]

    def constant_value(self, variable: Variable) -> NDArray | None: ...
    def fed_value(self, variable: Variable) -> NDArray: ...
    def elements(self, variable: Variable) -> list[Any]: ...
    def is_nonnegative(self, value: Any) -> bool: ...
    def weight(self, name: str, array: NDArray, scope: Any) -> Variable: ...
    def subgraph(self, graph: GraphProto, outer: Any, inputs: Sequence[Any]) -> list[Any]: ...


class Rule(NamedTuple):
    build: Callable[..., Any]
    rank: Callable[..., int | None] | None


RULES: dict[str, Rule] = {}


def rule(*op_types: str, rank: Callable[..., int | None] | None = None) -> Callable[[Any], Any]:
    """Register `f(sd, node, *inputs)`, which returns the output, or a tuple of them.

    An absent input is None, and trailing ones are filled in up to the count of the op's newest version.
    A sequence is a list of variables. A rule serves all opsets, and asks `node.opset` where they differ.

    An op that has no rule is built from ONNX's function body for it, if it has one.

    `rank(node, *inputs)` is for a rule that asks for an operand's value. It gives the rank of the outputs,
    if that does not depend on the value, so that the rule can be put off until the value is fed.
    """

    def register(build: Callable[..., Any]) -> Callable[..., Any]:
        for op_type in op_types:
            assert op_type not in RULES, f"two rules for {op_type}"
            RULES[op_type] = Rule(build, rank)
        return build

    return register


class ForeignRule(NamedTuple):
    build: Callable[..., Any]
    defaults: Mapping[str, Any] | None  # of all the attributes that it takes; None if `build` checks them


FOREIGN_RULES: dict[str, ForeignRule] = {}  # by `qualified_name`


def foreign_rule(domain: str, *op_types: str, **defaults: Any) -> Callable[[Any], Any]:
    """`rule`, for an op that the standard lacks. The function's parameters say which inputs it takes.

    An attribute that is not among `defaults` is refused, since it may change what the op means.
    """

    def register(build: Callable[..., Any]) -> Callable[..., Any]:
        for op_type in op_types:
            FOREIGN_RULES[qualified_name(NodeProto(domain=domain, op_type=op_type))] = ForeignRule(build, defaults)
        return build

    return register


def same_rank(node: OnnxNode, x: Variable, *others: object) -> int:
    return x.ndim


class NeedsValue(Exception):
    """A rule needs a value that is not known until the graph runs."""


class OnnxNode:
    """One node, as its rule sees it."""

    def __init__(self, importer: Importing, proto: NodeProto, scope: Any, schema: Any) -> None:
        """`schema` is ONNX's, or a `ForeignRule`."""
        self._importer, self._scope, self._schema = importer, scope, schema
        self.proto = proto
        self.op_type: str = proto.op_type
        self.opset: int = scope.opset
        self._attributes = {attribute.name: attribute for attribute in proto.attribute}
        if isinstance(schema, ForeignRule):
            self._check_foreign(schema)
        else:
            self._check()

    def _check_foreign(self, rule: ForeignRule) -> None:
        for name in self._attributes if rule.defaults is not None else ():
            if name not in (rule.defaults or ()):
                self.refuse(f"the attribute {name!r:.40}")

    def _check(self) -> None:
        schema, proto, declared = self._schema, self.proto, self._schema.attributes
        for what, count, least, most in (
            ("inputs", len(proto.input), schema.min_input, schema.max_input),
            ("outputs", len(proto.output), schema.min_output, schema.max_output),
        ):
            if not least <= count <= most:
                raise FormatError(f"it has {count} {what}, but at opset {self.opset} takes from {least} to {most}")
        for name, formal in zip(proto.input, schema.inputs, strict=False):
            if not name and formal.option == formal.option.Single:
                raise FormatError(f"its input {formal.name} is missing")
        for name, attribute in self._attributes.items():
            if name not in declared:
                raise FormatError(f"it has the attribute {name!r}, which it does not take at opset {self.opset}")
            if attribute.type != declared[name].type.value:
                raise FormatError(f"its attribute {name} must be of type {declared[name].type.name}")
        for name in (name for name in declared if declared[name].required and name not in self._attributes):
            raise FormatError(f"its attribute {name} is missing")

    # Attributes

    def __contains__(self, name: str) -> bool:
        """Whether the file gives the attribute."""
        return name in self._attributes

    def __getitem__(self, name: str) -> Any:
        """An attribute, or its default at this opset, or None."""
        return self.get(name, None)

    def get(self, name: str, default: Any) -> Any:
        """Text is str, a list is a tuple and a tensor is an array. `default` is for where ONNX has none."""
        attribute = self._attributes.get(name)
        if attribute is None and isinstance(self._schema, ForeignRule):
            declared = (self._schema.defaults or {}).get(name)
            return default if declared is None else declared
        if attribute is None and name in self._schema.attributes:
            attribute = self._schema.attributes[name].default_value
        if attribute is None or attribute.type == AttributeProto.UNDEFINED:
            return default
        return self._plain(onnx.helper.get_attribute_value(attribute))

    def _plain(self, value: Any) -> Any:
        if isinstance(value, list):
            return tuple(map(self._plain, value))
        if isinstance(value, onnx.TensorProto | onnx.SparseTensorProto):
            return self._importer.tensors.array(value)
        return value.decode(errors="replace") if isinstance(value, bytes) else value

    def choice(self, name: str, *choices: Any) -> Any:
        """An attribute that must be one of `choices`. The first is the default, where this opset has none."""
        value = self.get(name, choices[0])
        if value not in choices:
            self.refuse(f"{name}={value!r:.40}")
        return value

    def dtype(self, name: str, default: Any = None) -> DType:
        """An attribute that names an element type."""
        code = self[name]
        return dtype_of(code) if code or default is None else default

    def wants(self, place: int) -> bool:
        """Whether the file uses the optional output at `place`. A rule may give None for one that it does not."""
        return place < len(self.proto.output) and bool(self.proto.output[place])

    def refuse(self, variant: str) -> NoReturn:
        raise UnsupportedOpError(f"{self.op_type} with {variant} is not supported")

    # Operands whose values decide what is built. A stored constant that is read here can no longer be changed.

    def peek(self, variable: Variable) -> NDArray | None:
        """The value, if it is small and follows from constants and declared sizes alone."""
        return self._importer.constant_value(variable)

    def array(self, variable: Variable) -> NDArray:
        """The value. If it is not known yet, the node is put off, and is built for each value that is fed."""
        known = self.peek(variable)
        return self._importer.fed_value(variable) if known is None else known

    def ints(self, variable: Variable) -> tuple[int, ...]:
        """`array`, flattened. For axes."""
        return tuple(map(int, self.array(variable).reshape(-1)))

    def symbolic(self, variable: Variable) -> tuple[Size | None, ...]:
        """An integer operand's elements: numbers, dims, and None for each that depends on data."""
        if not isinstance(variable.size, int):
            return self.ints(variable)
        if variable.size > 2 * MAX_RANK:
            return self.ints(variable)
        return tuple(item if isinstance(item, int | Dim) else None for item in self._importer.elements(variable))

    def sizes(self, variable: Variable) -> tuple[Size, ...]:
        """An operand of counts, none of them negative. One that depends on data becomes a dim that does."""
        flat, sd = variable.reshape(-1), variable.graph

        def counted(place: int) -> Size:
            message = f"{self.op_type} cannot take the size {{value}}"
            count = core(sd).ops.check_index(flat[place].astype("int64"), 2**60, wrap=False, message=message)
            return core(sd).ops.count_up(count).shape[0]

        return tuple(counted(place) if size is None else size for place, size in enumerate(self.symbolic(variable)))

    def offsets(self, variable: Variable) -> tuple[Size, ...]:
        """An integer operand of any sign, as numbers and dims. If it depends on data, this is `ints`."""
        known = self.symbolic(variable)
        return self.ints(variable) if any(item is None for item in known) else known  # type: ignore[return-value]

    def is_nonnegative(self, value: Variable | Size) -> bool:
        """Whether that can be proved of a size, or of every element of a variable."""
        return self._importer.is_nonnegative(value)

    def weight(self, name: str, array: NDArray) -> Variable:
        """A trainable variable, for learned values that the file holds in an attribute."""
        return self._importer.weight(f"{self.proto.name or self.proto.output[0]}.{name}", array, self._scope)

    # Quantised values. Integers carry no gradient, so each has a float twin that does.

    def rounded(self, twin: Variable, dtype: DType) -> Variable:
        """A float that holds whole numbers, as integers."""
        codes = twin.astype(dtype)
        self._importer.twins[codes] = twin
        return codes

    def twin(self, codes: Variable) -> Variable:
        """The float twin of quantised values. Any other variable is returned as it is."""
        return self._importer.twins.get(codes, codes)

    # Subgraphs

    def call(self, graph: GraphProto, inputs: Sequence[Any]) -> list[Any]:
        """Build a subgraph where nodes are now being added, and return its outputs."""
        return self._importer.subgraph(graph, self._scope, inputs)
