"""Checks that nodes keep the IR's rules, for tests and for anything that builds nodes without the builder."""

from __future__ import annotations

from collections.abc import Sequence

from anydiff.ir import dtypes, forms, shapes
from anydiff.ir.inference import bind_dtypes
from anydiff.ir.node import Function, Node, present
from anydiff.ir.types import TensorType
from anydiff.ir.variable import Variable
from anydiff.support.errors import Error


def verify(results: Sequence[Variable], nodes: Sequence[Node], given: Sequence[Variable]) -> None:
    """Raise unless each node reads only `given`, literals and earlier outputs, and has the types it infers."""
    _verify(Function(tuple(given), tuple(nodes), tuple(results)), set())


def _verify(function: Function, done: set[Function]) -> None:
    defined = set(function.parameters)

    def require_defined(variable: Variable) -> None:
        if variable not in defined and variable._frame is not None:
            raise Error(f'"{variable.name}" is used before it is made')

    for node in function.nodes:
        try:
            for variable in node.inputs + node.sized_by:
                require_defined(variable)
            verify_types(node)
        except Error as error:
            raise node.blame(error) from None
        defined.update(node.outputs)
        for inner in filter(None, [node.body, *node.regions]):
            if inner not in done:
                done.add(inner)
                _verify(inner, done)
    for result in function.results:
        require_defined(result)


def verify_types(node: Node) -> None:
    bind_dtypes(node.op, node.arguments)
    if node.body is not None:
        if [v._type for v in node.body.parameters] != [v._type for v in node.inputs]:
            raise Error("its body was traced for other input types")
        inferred = [result._type for result in node.body.results]
    else:
        assert node.spec.infer is not None
        if isinstance(node.spec.traits.form, forms.Control):
            _verify_regions(node, node.spec.traits.form.kind)
        inferred = list(present(node.spec.infer(node.arguments, node.attributes)))
    for type_, output in zip(inferred, node.outputs, strict=True):
        if None not in type_.shape and type_ != output._type:
            raise Error(f"an output is {output._type}, but is inferred as {type_}")


def _types(variables: Sequence[Variable]) -> list[TensorType]:
    return [variable._type for variable in variables]


def _verify_regions(node: Node, kind: str) -> None:
    slots, regions, flag = node.arguments, node.regions, [TensorType(dtypes.bool_, ())]
    if kind == "branch":
        given, (first, second) = _types(slots["operands"]), regions
        results = [(_types([slots["pred"]]), flag), (_types(first.results), _types(second.results))]
    elif kind == "while":
        given, (condition, body) = _types(slots["constants"] + slots["init"]), regions
        results = [(_types(condition.results), flag), (_types(body.results), _types(slots["init"]))]
    else:
        shapes.as_size(node.attributes["length"], "length")
        items = [TensorType(sequence.dtype, sequence.shape[1:]) for sequence in slots["sequences"]]
        given, (body,) = _types(slots["constants"] + slots["init"]) + items, regions
        results = [(_types(body.results[: len(slots["init"])]), _types(slots["init"]))]
    if any(a != b for a, b in [*results, *((_types(region.parameters), given) for region in regions)]):
        raise Error("its bodies were traced for other types")
