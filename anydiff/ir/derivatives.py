"""Declaring `_bp` ops, checking them against their forward ops, and deriving them from bodies."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

from anydiff.ir import registry
from anydiff.ir.cloning import inline
from anydiff.ir.declare import make_op
from anydiff.ir.dtypes import DTypeLike, is_float, list_dtypes
from anydiff.ir.node import Position, map_slots, positions
from anydiff.ir.record import Op, Pick, Port, Spec, allowed_dtypes, differentiable_inputs
from anydiff.support.errors import SignatureError, located
from anydiff.support.source import user_line, warn

if TYPE_CHECKING:
    from anydiff.ir.builder import Builder

# A rule that takes this keyword is told which gradients are asked for, as (input, place in its list).
WANTED = "wanted"


def derivative(
    forward: Op | str,
    *,
    inputs: Mapping[str, str],
    outputs: Mapping[str, str],
    dtypes: Mapping[str, Iterable[DTypeLike]] | None = None,
    no_gradient: str | Sequence[str] = (),
) -> Callable[[Callable[..., Any]], Op]:
    """Declare a derivative op of `forward`, with a body made of other ops.

    Its inputs are picked by name from the forward op's inputs, its outputs and `d<output>`, and
    its attributes from the forward op's. Its outputs are `d<input>` for each float input not in
    `no_gradient`. A type variable that `dtypes` leaves out ranges over the forward op's dtypes.
    Named `<op>_bp`, it becomes the default; any other is chosen with `sd.set_derivative`.
    """
    target = registry.find_op(forward)
    skipped = (no_gradient,) if isinstance(no_gradient, str) else tuple(no_gradient or ())

    def declare(body: Callable[..., Any]) -> Op:
        new = make_op(body, inputs, outputs, dtypes, (), target.dtypes)
        new._spec.body = body
        if WANTED in new._spec.signature.parameters:
            others = [p for p in new._spec.signature.parameters.values() if p.name != WANTED]
            new._spec.signature, new._spec.takes_wanted = inspect.Signature(others), True
        try:
            link(new, target, skipped)
        except SignatureError as error:
            raise located(error, new.name, [f"forward op: {target!r}"], user_line()) from None
        if new.name == f"{target.name}_bp":
            if target._spec.builtin and not new._spec.builtin:
                warn(f"{new.name} does not replace the built-in default; choose it with sd.set_derivative")
            else:
                target._spec.default_derivative = new
                registry.derivative_revision += 1
        registry.register(new)
        return new

    return declare


def no_derivative(*ops: Op) -> None:
    """Give each op, which has nothing to differentiate, a `_bp` with no outputs."""
    for forward in ops:
        if differentiable_inputs(forward):
            raise SignatureError(f"{forward.name} must list {differentiable_inputs(forward)} in no_gradient")
        empty = _blank_derivative(forward, {}, {}, [], f"{forward.name} has nothing to differentiate.")
        empty._spec.body = lambda sd: ()
        forward._spec.default_derivative = empty
        registry.register(empty)


def derived_from_body(*ops: Op) -> None:
    """Give each op the `_bp` that differentiates its body."""
    for forward in ops:
        if forward._spec.body is None or not differentiable_inputs(forward):
            raise SignatureError(f"{forward.name} needs a body and a float input for a derivative to be derived")
        forward._spec.default_derivative = derive(forward)


def link(new: Op, forward: Op, skipped: tuple[str, ...]) -> None:
    offered = {f"d{name}": Pick("gradient", name) for name in forward.outputs}
    offered |= {name: Pick("output", name) for name in forward.outputs}
    offered |= {name: Pick("input", name) for name in forward.inputs}
    # Our own rules may take, as "bool?", where an output is used. It is absent if that is everywhere.
    usages = {f"used_{name}": Pick("usage", name) for name in forward.outputs if new._spec.builtin}
    for name, port in new.inputs.items():
        if name in usages:
            continue
        if name not in offered:
            raise SignatureError(f"its input {name} is none of {', '.join(reversed(offered))}")
        role, source = offered[name]
        theirs = (forward.inputs if role == "input" else forward.outputs)[source]
        _check_port(new, name, port, forward, theirs, is_gradient=role == "gradient")
        if theirs.optional and not port.optional:
            raise SignatureError(f'{name} may be absent, so it must be declared "{port}?"')
    for unknown in set(skipped) - set(forward.inputs):
        raise SignatureError(f"no_gradient names {unknown!r}, which is not an input of {forward.name}")
    expected = {f"d{name}": name for name in differentiable_inputs(forward) if name not in skipped}
    if forward._spec.builtin:  # a rule may give a slope to an op that has none, as straight-through rounding does
        expected |= {f"d{name}": name for name in forward.no_gradient if f"d{name}" in new.outputs}
    if set(new.outputs) != set(expected):
        raise SignatureError(
            f"its outputs must be ({', '.join(expected)}), one for each float input of {forward.name} that is "
            f"not in no_gradient, but are ({', '.join(new.outputs)})"
        )
    for name, port in new.outputs.items():
        _check_port(new, name, port, forward, forward.inputs[expected[name]], is_gradient=True)
    if new.outputs and not any(offered[name].role == "gradient" for name in new.inputs if name in offered):
        names = ", ".join(f"d{name}" for name in forward.outputs)
        raise SignatureError(f"it must take the gradient of an output ({names})")
    for unknown in set(new.attributes) - set(forward.attributes):
        raise SignatureError(f"it takes {unknown}, which is neither a declared input nor an attribute")
    new._spec.forward = forward
    new._spec.picks = {name: usages.get(name) or offered[name] for name in new.inputs}
    new._spec.gradient_of = {name: expected[name] for name in new.outputs}


def _check_port(new: Op, name: str, port: Port, forward: Op, theirs: Port, *, is_gradient: bool) -> None:
    if port.variadic != theirs.variadic:
        raise SignatureError(f'{name} is declared "{port}", but the forward op has "{theirs}" there')
    possible = [dtype for dtype in allowed_dtypes(forward, theirs) if is_float(dtype) or not is_gradient]
    if not possible:
        raise SignatureError(f"there is no {name}: only floats have gradients")
    if not set(possible) & set(allowed_dtypes(new, port)):
        raise SignatureError(f'{name} is declared "{port}", but will be one of: {list_dtypes(possible)}')


def _blank_derivative(
    forward: Op, inputs: dict[str, Port], outputs: dict[str, Port], attributes: Sequence[str], doc: str
) -> Op:
    names = [*inputs, *attributes]
    signature = inspect.Signature([inspect.Parameter(n, inspect.Parameter.POSITIONAL_OR_KEYWORD) for n in names])
    return Op(
        f"{forward.name}_bp",
        MappingProxyType(inputs),
        MappingProxyType(outputs),
        forward.dtypes,
        (),
        Spec(signature, forward._spec.builtin, doc, forward=forward),
    )


def derive(forward: Op, *, register: bool = True) -> Op:
    """The `_bp` op that differentiates `forward`'s body."""
    taken = {*forward.inputs, *forward.attributes}

    def gradient_name(name: str) -> str:
        name = f"d{name}"
        while name in taken:  # from the third order on, ddx can mean two things
            name += "_"
        taken.add(name)
        return name

    def optional(port: Port) -> Port:
        return port if port.variadic else Port(f"{port.base}?")

    float_outputs = [n for n, port in forward.outputs.items() if any(map(is_float, allowed_dtypes(forward, port)))]
    gradient_of = {gradient_name(name): name for name in differentiable_inputs(forward)}
    seeds = {gradient_name(name): name for name in float_outputs}
    attributes = forward.attributes

    def body(sd: Builder, **values: Any) -> Any:
        request = sd._core.frame.request
        arguments = {name: _as_slot(values[name]) for name in forward.inputs}
        settings = {name: values[name] for name in attributes}
        results = inline(sd, forward, arguments, settings, request.of_forward if request else None)
        given = dict(positions({port: _as_slot(values[name]) for name, port in seeds.items()}))
        pairs = [(result, given[at]) for at, result in positions(results) if at in given]
        asked = {at: x for at, x in positions(arguments) if request is None or at in request.wanted}
        asked = {at: x for at, x in asked.items() if is_float(x.dtype)}
        found: dict[Position, Any] = dict(zip(asked, sd._core.backpropagate(pairs, list(asked.values())), strict=True))
        gradients = map_slots(arguments, lambda at, _: found.get(at))
        ordered = tuple(gradients[name] for name in gradient_of.values())
        return ordered[0] if len(ordered) == 1 else ordered

    new = _blank_derivative(
        forward,
        {**forward.inputs, **{name: optional(forward.outputs[port]) for name, port in seeds.items()}},
        {name: optional(forward.inputs[port]) for name, port in gradient_of.items()},
        attributes,
        f"The derivative of the body of {forward.name}.",
    )
    new._spec.body, new._spec.derived, new._spec.gradient_of = body, True, gradient_of
    new._spec.picks = {name: Pick("input", name) for name in forward.inputs}
    new._spec.picks |= {name: Pick("gradient", port) for name, port in seeds.items()}
    if register and registry.is_registered(forward):
        registry.register(new)
    return new


def _as_slot(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value
