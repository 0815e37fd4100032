"""The walk over the two captures of a module, side by side.

Calls that match are built once. Where their operands differ, as after a branch on `self.training`, `sd.training`
chooses. So any matching gives the right values, and a good one gives a small graph.
"""

from __future__ import annotations

import difflib
import functools
import operator
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from anydiff.ir import Builder, Variable, shapes
from anydiff.ir.complex import Complex, as_complex, is_complex
from anydiff.ir.variable import producer, type_of
from anydiff.serialization.torch_import.rules.complex_numbers import build_complex
from anydiff.serialization.torch_import.sizes import SYMBOLIC, Sizes
from anydiff.serialization.torch_import.table import RULES, Call, dtype_of, name_of
from anydiff.support.errors import Error, UnsupportedOpError, details

_BATCH_NORM = "_native_batch_norm_legit_functional"
_INFERRING_BATCH_NORM = "_native_batch_norm_legit_no_training"


def _name(node: Node) -> str:
    name = "getitem" if node.target is operator.getitem else name_of(node.target)
    return _BATCH_NORM if name == _INFERRING_BATCH_NORM else name


def _calls(holder: GraphModule) -> list[Node]:
    """Arithmetic on sizes is left out, since it is read from their expressions, and so are assertions."""

    def computes(node: Node) -> bool:
        value = node.meta.get("val")
        return value is not None and (not isinstance(value, (*SYMBOLIC, int)) or _name(node) == "_local_scalar_dense")

    return [node for node in holder.graph.nodes if node.op == "call_function" and computes(node)]


def _module(node: Node) -> str:
    return str([("",), *node.meta.get("nn_module_stack", {}).values()][-1][0])


def require_rules(holders: Sequence[GraphModule]) -> None:
    missing: Counter[str] = Counter()
    for holder in holders:
        names = (_name(node) for inner in holder.modules() if isinstance(inner, GraphModule) for node in _calls(inner))
        missing |= Counter(name for name in names if name not in RULES and name not in ("getitem", "cond"))
    if missing:
        listed = ", ".join(name + f" ({count} calls)" * (count > 1) for name, count in sorted(missing.items()))
        raise UnsupportedOpError(f"these PyTorch ops cannot be imported: {listed}")


class Walk:
    """One capture's values so far."""

    def __init__(self, sd: Builder, holder: GraphModule, sizes: Sizes) -> None:
        self.sd, self.holder, self.sizes = sd, holder, sizes
        self.values: dict[Node, Any] = {}

    def resolve(self, argument: Any) -> Any:
        if isinstance(argument, tuple | list):
            return list(map(self.resolve, argument))
        if not isinstance(argument, Node):
            return argument
        if argument.op == "get_attr":
            return self.holder.get_submodule(str(argument.target))
        return self.values[argument] if argument in self.values else self.sizes.value(argument.meta["val"])

    def results(self) -> list[Any]:
        return list(self.resolve(self.holder.graph.output_node().args[0]))

    def arguments(self, node: Node) -> dict[str, Any]:
        """All of them by name, in order."""
        if _name(node) not in RULES:
            return {str(place): self.resolve(argument) for place, argument in enumerate(node.args)}
        formals, named = _formals(node), {}
        given = dict(zip((formal.name for formal in formals), node.args, strict=False)) | node.kwargs
        for formal in formals:
            if formal.name == "momentum" and name_of(node.target) == _INFERRING_BATCH_NORM:
                named["training"] = False
            named[formal.name] = self.resolve(given.get(formal.name, formal.default_value))
        return named

    def add(self, node: Node, follows: bool) -> None:
        """Build a call that the other capture lacks. If it `follows`, its switch is off in inference."""
        arguments, switch = self.arguments(node), _switch(node)
        is_on = bool(switch and arguments[switch])
        self.keep(node, self.build(node, arguments, None if is_on and follows else is_on))

    def keep(self, node: Node, result: Any) -> None:
        self.values[node] = result
        for ours, theirs in _pairs(result, node.meta["val"]):
            if isinstance(theirs, torch.Tensor):
                self.sizes.bind(theirs.shape, ours.shape)
            else:
                self.sizes.bind([theirs], [ours])

    def build(self, node: Node, arguments: Mapping[str, Any], training: bool | None) -> Any:
        name = _name(node)
        if name == "getitem":
            return arguments["0"][arguments["1"]]
        if name == "cond":
            return self._branch(*arguments.values())
        keywords = {formal.name: arguments[formal.name] for formal in _formals(node) if formal.kwarg_only}
        positional = [value for key, value in arguments.items() if key not in keywords]
        try:
            call, theirs = Call(name.partition(".")[0], node, keywords, training), node.meta["val"]
            if is_complex(positional) or (isinstance(theirs, torch.Tensor) and theirs.is_complex()):
                return self._as_declared(build_complex(self.sd, call, name, positional), theirs)
            return self._as_declared(RULES[name].build(self.sd, call, *positional), theirs)
        except Error as error:
            where = f' in "{_module(node)}"' if _module(node) else ""
            raise UnsupportedOpError(f"{name}{where} cannot be imported: {details(error).reason}") from error

    def _as_declared(self, ours: Any, theirs: Any) -> Any:
        if isinstance(theirs, tuple | list):
            return tuple(None if x is None else self._as_declared(x, y) for x, y in zip(ours, theirs, strict=True))
        if not isinstance(theirs, torch.Tensor):
            return ours
        fixed = (isinstance(b, int) and shapes.differ(a, b) for a, b in zip(ours.shape, theirs.shape, strict=False))
        if ours.ndim != theirs.ndim or any(fixed):
            raise UnsupportedOpError(
                f"it has shape {shapes.show(ours.shape)} here, but {list(theirs.shape)} in PyTorch"
            )
        cast = functools.partial(self.sd.as_variable, dtype=dtype_of(theirs.dtype.to_real()))
        return as_complex(self.sd, ours).map(cast) if theirs.is_complex() else cast(ours)

    def _branch(self, condition: Any, first: GraphModule, second: GraphModule, operands: list[Any]) -> Any:
        def body(holder: GraphModule) -> tuple[Any, ...]:
            walk = Walk(self.sd, holder, self.sizes)
            walk.values.update(zip(holder.graph.find_nodes(op="placeholder"), operands, strict=True))
            for node in _calls(holder):
                walk.add(node, follows=False)
            return tuple(walk.results())

        return tuple(
            self.sd.if_cond(self.sd.as_variable(condition).reshape(()), lambda: body(first), lambda: body(second))
        )


def _formals(node: Node) -> list[Any]:
    return list(operator.attrgetter("_schema.arguments")(node.target))


def _switch(node: Node) -> str | None:
    return RULES[_name(node)].switch if _name(node) in RULES else None


def _pairs(ours: Any, theirs: Any) -> list[tuple[Any, Any]]:
    """A batch norm has fewer results in inference."""
    pairs = zip(ours, theirs, strict=False) if isinstance(ours, tuple) else [(ours, theirs)]
    return [pair for pair in pairs if pair[0] is not None]


def walk_together(training: Walk, inference: Walk) -> None:
    calls = _calls(training.holder), _calls(inference.holder)
    keys, other_keys = ([(_module(node), _name(node)) for node in own] for own in calls)
    for tag, *bounds in difflib.SequenceMatcher(None, keys, other_keys, autojunk=False).get_opcodes():
        ours, others = calls[0][bounds[0] : bounds[1]], calls[1][bounds[2] : bounds[3]]
        groups = [([a], [b]) for a, b in zip(ours, others, strict=True)] if tag == "equal" else [(ours, others)]
        for first, second in groups:
            if tag != "equal" or not _add_shared(training, first[0], inference, second[0]):
                for node in first:
                    training.add(node, follows=True)
                for node in second:
                    inference.add(node, follows=False)


def _add_shared(training: Walk, node: Node, inference: Walk, other: Node) -> bool:
    """Whether the two calls could be built as one."""
    ours, theirs, switch, mode = training.arguments(node), inference.arguments(other), _switch(node), None
    if switch is not None:
        mode = None if ours[switch] and not theirs[switch] else bool(ours[switch])
        theirs[switch] = theirs[switch] or ours[switch]
    if not can_choose(list(ours.values()), list(theirs.values())):
        return False
    result = training.build(node, {key: chosen(value, theirs[key]) for key, value in ours.items()}, mode)
    training.keep(node, result)
    inference.keep(other, result)
    return True


def can_choose(a: Any, b: Any) -> bool:
    """A tuple holds the results of a call, and a list is an argument."""
    if isinstance(a, Variable) or isinstance(b, Variable):
        return isinstance(a, Variable) and isinstance(b, Variable) and type_of(a) == type_of(b)
    if isinstance(a, list) and isinstance(b, list):
        return len(a) == len(b) and all(map(can_choose, a, b))
    return a is b or (not isinstance(a, tuple | Complex) and type(a) is type(b) and bool(a == b))


def chosen(training: Any, inference: Any) -> Any:
    if isinstance(training, list):
        return list(map(chosen, training, inference))
    if not isinstance(training, Variable) or training is inference:
        return training
    node = producer(training)
    if node and node.op.name == "dropout" and node.attributes["training"] is None and node.inputs[0] is inference:
        return training
    return training.graph.where(training.graph.training, training, inference)
