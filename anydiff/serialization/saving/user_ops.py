"""Users' ops in a file. One with a body needs no code, since its bodies are saved, and its derivative's too."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

from anydiff.ir import Builder, Dim, Op, Size, Variable, core, derivatives, dtypes, registry, shapes, tracing
from anydiff.ir.attributes import key_of, substitute_sizes
from anydiff.ir.cloning import Cloner
from anydiff.ir.declare import make_op
from anydiff.ir.dims import Symbol
from anydiff.ir.node import Function, Node, Slots, map_slots, positions, present, refill, upstream
from anydiff.ir.record import differentiable_inputs, spec, with_lists
from anydiff.ir.variable import frame_of, holds_state, type_of
from anydiff.serialization.saving.schema import decoded
from anydiff.support.errors import UnsupportedOpError

_MAX_ORDER = 3
_MAX_OUTPUTS_COMBINED = 4


def signature_of(op: Op) -> dict[str, Any]:
    """The fields of an Op message."""
    return {
        "inputs": [{"name": name, "type": str(port)} for name, port in op.inputs.items()],
        "outputs": [{"name": name, "type": str(port)} for name, port in op.outputs.items()],
        "dtypes": [{"name": name, "dtypes": sorted(d.name for d in family)} for name, family in op.dtypes.items()],
        "no_gradient": list(op.no_gradient),
        "attributes": list(op.attributes),
        "elementwise": spec(op).traits.elementwise,
    }


def _is_users_rule(op: Op | None) -> bool:
    return op is not None and spec(op).forward is not None and not spec(op).builtin and not spec(op).derived


def users_rules(sd: Builder, nodes: Iterable[Node]) -> set[Op]:
    """The hand-written derivative ops of `nodes`, and of the nodes in their bodies."""
    pending, seen = list(nodes), set[Function]()
    for node in pending:
        inner = {body for body in (node.body, *node.regions) if body is not None} - seen
        seen |= inner
        pending += [each for body in inner for each in body.nodes]
    rules = (core(sd).chosen_derivative(node.op) or node.spec.default_derivative for node in pending)
    return {rule for rule in rules if rule is not None and _is_users_rule(rule)}


def specimens(sd: Builder, nodes: Iterable[Node]) -> Iterator[Function]:
    """A use of each hand-written derivative op that differentiating `nodes` may come to."""
    # A rule for a built-in op is also reached through the derivatives of other ops.
    replaces_ours = any(spec(op).builtin and _is_users_rule(rule) for op, rule in core(sd).derivatives.items())
    pending, seen = [(node, 0) for node in nodes], set[Any]()
    for node, order in pending:
        inner = [body for body in (node.body, *node.regions) if body is not None and body not in seen]
        seen.update(inner)
        pending += [(each, order) for body in inner for each in body.nodes]
        has_rule = _is_users_rule(core(sd).chosen_derivative(node.op) or node.spec.default_derivative)
        if not (has_rule or replaces_ours or (order and _is_users_rule(node.op))):
            continue
        key = tracing.body_key(node.op, node.arguments, node.attributes, node.request)
        if key in seen:
            continue
        seen.add(key)
        if order and _is_users_rule(node.op):
            read = dict.fromkeys(v for v in node.inputs + node.sized_by if frame_of(v) is not None)
            yield Function(tuple(read), (node,), ())
        if order < (_MAX_ORDER if has_rule else _MAX_ORDER - 1 if replaces_ours else 0):
            pending += [(made, order + 1) for made in _differentiated(sd, node, has_rule)]


def _differentiated(sd: Builder, node: Node, each_subset: bool) -> list[Node]:
    frame, made = tracing.new_frame(sd), list[Node]()

    def fresh(like: Variable) -> Variable:
        return tracing.parameter(sd, frame, like.name, type_of(like), holds_state=holds_state(like))

    with core(sd).setting(frame=frame):
        arguments = map_slots(node.arguments, lambda _, variable: fresh(variable))
        key = None if node.key is None else fresh(node.key)
        copy = core(sd).add_node(node.op, arguments, node.attributes, key=key, request=node.request, like=node)
        inputs, outputs = ([v for v in vs if dtypes.is_float(v.dtype)] for vs in (present(arguments), copy.outputs))
        counts = range(1, len(outputs) + 1) if each_subset and len(outputs) <= _MAX_OUTPUTS_COMBINED else [len(outputs)]
        for seeded in (subset for count in counts for subset in itertools.combinations(outputs, count)):
            with suppress(Exception):  # a faulty rule is reported when it is used, and must not prevent a save
                gradients = core(sd).backpropagate([(y, fresh(y)) for y in seeded], inputs)
                made += upstream(g for g in gradients if g is not None)
    return [each for each in made if each is not copy]


def registered_twin(message: Any, has_body: bool) -> Op | None:
    """The user's op of this name and signature, if there is one."""
    name, ops = decoded(message.name), registry.registered_ops()
    for op in filter(None, (ops.get(name), ops.get(f"user.{name}"))):
        theirs = type(message)(**signature_of(op))
        same = all(getattr(theirs, key) == getattr(message, key) for key in ("inputs", "outputs", "attributes"))
        if same and not spec(op).builtin and (spec(op).body is not None) == has_body:
            return op
    return None


class SavedBody:
    """The body of a loaded op: it copies whichever of the op's saved uses fits."""

    def __init__(self, message: Any, forward: Op | None) -> None:
        inputs, outputs = ({port.name: port.type for port in ports} for ports in (message.inputs, message.outputs))
        names = ["_sd", *inputs, *message.attributes]
        self.__name__ = decoded(message.name)
        self.__signature__ = inspect.Signature(
            [inspect.Parameter(n, inspect.Parameter.POSITIONAL_OR_KEYWORD) for n in names]
        )
        families = {family.name: tuple(family.dtypes) for family in message.dtypes}
        op = make_op(self, inputs, outputs, families, tuple(message.no_gradient), elementwise=message.elementwise)
        spec(op).body, spec(op).builtin, spec(op).original, op.__doc__ = (
            self,
            False,
            registered_twin(message, has_body=True),
            "",
        )
        if forward is not None:
            derivatives.link(op, forward, tuple(n for n in differentiable_inputs(forward) if f"d{n}" not in outputs))
        self.op, self.uses = op, list[Node]()

    def __call__(self, sd: Builder, /, **values: Any) -> Any:
        op, request = self.op, core(sd).frame.request
        arguments = {name: tuple(v) if isinstance(v := values[name], list) else v for name in op.inputs}
        attributes = {name: values[name] for name in op.attributes}
        tries = [arguments]
        if request is not None and request.elementwise:  # a specimen has every float operand broadcast
            shape = shapes.broadcast_shapes(*(x.shape for x in present(arguments)))
            tries.append(
                map_slots(arguments, lambda _, x: sd.broadcast_to(x, shape) if dtypes.is_float(x.dtype) else x)
            )
        for given, use in itertools.product(tries, self.uses):
            covers = use.request is None or (request is not None and request.wanted <= use.request.wanted)
            sizes = _sizes_that_fit(use, given, attributes) if covers else None
            if sizes is not None:
                return _replayed(sd, use, present(given), sizes)
        original = spec(op).original
        if original is None or (body := spec(original).body) is None:
            raise UnsupportedOpError(f"{op.name} was not saved for these shapes and dtypes; define it before ad.load")
        wanted = {"wanted": request and request.wanted} if spec(original).takes_wanted else {}
        return body(sd, **values, **wanted)


def _sizes_that_fit(use: Node, arguments: Slots, attributes: Mapping[str, Any]) -> dict[Symbol, Size] | None:
    saved, given = dict(positions(use.arguments)), dict(positions(arguments))
    if saved.keys() != given.keys() or any(saved[at].ndim != x.ndim for at, x in given.items()):
        return None
    sizes: dict[Symbol, Size] = {}
    for old, new in (pair for at, x in given.items() for pair in zip(saved[at].shape, x.shape, strict=True)):
        if isinstance(old, Dim) and old.symbol is not None:
            sizes.setdefault(old.symbol, new)
    sizes = {symbol: size for symbol, size in sizes.items() if size != symbol.dim()}
    types_fit = all(type_of(saved[at]).substitute(sizes) == type_of(x) for at, x in given.items())
    return sizes if types_fit and key_of(substitute_sizes(use.attributes, sizes)) == key_of(attributes) else None


def _replayed(sd: Builder, use: Node, inputs: Sequence[Variable], sizes: Mapping[Symbol, Size]) -> Any:
    assert use.body is not None
    key = [] if use.key is None else [core(sd).frame.need_key()]
    cloner = Cloner(sd, dict(zip(use.body.parameters, [*inputs, *key], strict=True)), sizes)
    cloner.copy_all(use.body.nodes)
    results = tuple(with_lists(refill(use.results, map(cloner, use.body.results))).values())
    return results[0] if len(results) == 1 else results
