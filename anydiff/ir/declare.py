"""The decorators that declare forward ops, and the checks of what they declare."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import fields
from types import MappingProxyType
from typing import Any

from anydiff.ir import namespaces, registry
from anydiff.ir.dtypes import DTypeLike, as_dtype, is_dtype_name
from anydiff.ir.inference import infer_from_shapes
from anydiff.ir.record import ANY, Op, Port, Spec, Traits
from anydiff.support.errors import DTypeError, Error, SignatureError, located
from anydiff.support.source import user_line

_PORT = re.compile(r"\w+[?*]?")
_OURS = ("anydiff.ops.", "anydiff.ops_bp.", "anydiff.serialization.")


def op(
    *,
    inputs: Mapping[str, str],
    outputs: Mapping[str, str],
    dtypes: Mapping[str, Iterable[DTypeLike]] | None = None,
    no_gradient: str | Sequence[str] = (),
    elementwise: bool = False,
    namespace: str | None = None,
    **traits: Any,
) -> Callable[[Callable[..., Any]], Op]:
    """Declare an op whose body, `f(sd, *inputs, **attributes)`, is made of other ops.

    `inputs` and `outputs` map names to types: a key of `dtypes` or a dtype's name, with `?` after
    it if optional and `*` if a list. `no_gradient` lists float inputs that get no gradient.
    With `elementwise`, the op's derivative is given broadcast operands and need not sum them back.
    `namespace` ("sd", "nn", "math", ...) also makes the op a method there. Op names are unique, so
    where two namespaces share a word, "bitwise.hamming_distance" gives the method a name of its own.
    """

    def declare(body: Callable[..., Any]) -> Op:
        new = make_op(body, inputs, outputs, dtypes, no_gradient, elementwise=elementwise, **traits)
        new._spec.body = body
        return _publish(new, body, namespace)

    return declare


def kernel_op(
    *,
    inputs: Mapping[str, str],
    outputs: Mapping[str, str],
    dtypes: Mapping[str, Iterable[DTypeLike]] | None = None,
    shapes: Callable[..., Sequence[Any]],
    no_gradient: str | Sequence[str] = (),
    elementwise: bool = False,
    namespace: str | None = None,
    **traits: Any,
) -> Callable[[Callable[..., Any]], Op]:
    """Declare an op whose kernel, `f(xp, *arrays, **attributes)`, is array code.

    `shapes` takes the inputs' shapes, and those attributes that it names, and returns a list with
    each output's shape. A size of `None` there depends on the data. The rest is as for `op`.
    """

    def declare(kernel: Callable[..., Any]) -> Op:
        new = make_op(kernel, inputs, outputs, dtypes, no_gradient, elementwise=elementwise, **traits)
        new._spec.kernel = kernel
        try:
            new._spec.infer = infer_from_shapes(new, shapes)
        except Error as error:
            raise located(error, new.name, source=user_line()) from None
        return _publish(new, kernel, namespace)

    return declare


def function(namespace: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Make `f(sd, ...)` a method of a namespace. It builds ops but is not one itself.

    For calls whose arguments cannot be an op's: an index, a callback, a choice between ops.
    """

    def declare(build: Callable[..., Any]) -> Callable[..., Any]:
        namespaces.add_function(namespace, build)
        return build

    return declare


def _publish(new: Op, definition: Callable[..., Any], namespace: str | None) -> Op:
    if namespace is not None:
        namespaces.add_op(namespace, new, definition)
    registry.register(new)
    return new


def make_op(
    definition: Callable[..., Any],
    inputs: Mapping[str, str],
    outputs: Mapping[str, str],
    dtypes: Mapping[str, Iterable[DTypeLike]] | None,
    no_gradient: str | Sequence[str],
    inherited: Mapping[str, Iterable[DTypeLike]] = MappingProxyType({}),
    /,
    **traits: Any,
) -> Op:
    if not callable(definition) or not hasattr(definition, "__name__"):
        raise SignatureError(f"an op is declared on a function, whose name it takes, not on {definition!r:.60}")
    name = definition.__name__
    try:
        for unknown in set(traits) - {trait.name for trait in fields(Traits)}:
            raise SignatureError(f"there is no option {unknown}=")
        if not isinstance(dtypes, Mapping | None):
            raise SignatureError('dtypes must map each type variable to its dtypes, as in {"T": ad.FLOATS}')
        families = {key: _dtype_family(key, family) for key, family in {**inherited, **(dtypes or {})}.items()}
        new = Op(
            name,
            _ports(inputs, families),
            _ports(outputs, families),
            MappingProxyType(families),
            (no_gradient,) if isinstance(no_gradient, str) else tuple(no_gradient or ()),
            Spec(
                _call_signature(definition, inputs),
                builtin=definition.__module__.startswith(_OURS),
                doc=inspect.cleandoc(definition.__doc__ or ""),
                traits=Traits(**traits),
            ),
        )
        for unknown in set(new.no_gradient) - set(inputs):
            raise SignatureError(f"no_gradient names {unknown!r}, which is not an input")
        for shared in set(inputs) & set(outputs) if not name.endswith("_bp") else ():
            raise SignatureError(f"{shared!r} is both an input and an output")
    except Error as error:
        raise located(error, name, source=user_line()) from None
    return new


def _dtype_family(key: str, family: Any) -> tuple[Any, ...]:
    try:
        members = tuple(map(as_dtype, family if isinstance(family, tuple | list | set | frozenset) else [family]))
    except DTypeError as error:
        raise SignatureError(f"dtypes[{key!r}]: {error}") from None
    if not members:
        raise SignatureError(f"dtypes[{key!r}] is empty")
    return members


def _ports(declared: Mapping[str, str], families: Mapping[str, object]) -> Mapping[str, Port]:
    if not isinstance(declared, Mapping):
        raise SignatureError(f'inputs and outputs map names to types, as in {{"x": "T"}}; got {declared!r}')
    for name, text in declared.items():
        base = Port(text).base if isinstance(text, str) and _PORT.fullmatch(text) else ""
        if base not in families and base != ANY and not is_dtype_name(base):
            raise SignatureError(f"the type of {name}, {text!r}, is neither a key of dtypes nor a dtype's name")
    return MappingProxyType({name: Port(text) for name, text in declared.items()})


def _call_signature(definition: Callable[..., Any], inputs: Mapping[str, str]) -> inspect.Signature:
    """The definition's signature without its first parameter, which is `sd` or `xp`."""
    parameters = list(inspect.signature(definition).parameters.values())
    if not parameters or parameters[0].name in inputs:
        raise SignatureError("the function's first parameter must be sd (xp for a kernel), before the inputs")
    parameters = parameters[1:]
    for parameter in parameters:
        if parameter.kind not in (parameter.POSITIONAL_OR_KEYWORD, parameter.KEYWORD_ONLY):
            raise SignatureError(f'write out each parameter in place of {parameter}; a "T*" input is one list')
        if parameter.name == "name":
            raise SignatureError("no parameter may be called name: it names the op's output")
    names = [parameter.name for parameter in parameters]
    if [name for name in names if name in inputs] != list(inputs):
        raise SignatureError(
            f"it declares the inputs ({', '.join(inputs)}), but its function takes ({', '.join(names)})"
        )
    return inspect.Signature(parameters)
