"""The op record: a signature, and either a kernel or a body."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from anydiff.ir.dtypes import ALL_DTYPES, DType, as_dtype, is_dtype_name, is_float
from anydiff.ir.forms import Form
from anydiff.ir.variable import Variable
from anydiff.support.errors import ArgumentError
from anydiff.support.forking import cached_property

ANY = "any"  # a port type that admits every dtype and ties it to no other port


class Port(str):
    """The type of an input or output as it was declared: "T", "T?", "T*" or "int64"."""

    __slots__ = ()

    @property
    def base(self) -> str:
        return self.rstrip("?*")

    @property
    def optional(self) -> bool:
        return self.endswith("?")

    @property
    def variadic(self) -> bool:
        return self.endswith("*")


class Pick(NamedTuple):
    """Where one of a derivative op's inputs comes from in the forward node."""

    role: Literal["input", "output", "gradient", "usage"]
    port: str


@dataclass(frozen=True)
class Traits:
    """What the builder, the gradient driver and the planner may ask about an op."""

    # Each output element depends on the matching elements of the broadcast inputs alone.
    elementwise: bool = False
    form: Form | None = None
    # (*inputs, **attributes) -> the attributes to replace. Checks them and makes them canonical.
    prepare: Callable[..., Mapping[str, Any]] | None = None
    # The dtype that operands of a given dtype are cast to first, as `sum` casts bool to int64.
    promote: Callable[[DType], DType] | None = None
    # (sd, live, port, *inputs, **attributes) -> where the gradient at `port` is live, given where the
    # output's is. For the ops that create or carry the guard of a `where`.
    guard: Callable[..., Variable | None] | None = None
    # (sd, *inputs, **attributes) -> {port: new value}, stored by a training step if the port is a state. An
    # item of a list is (port, place).
    updates: Callable[..., Mapping[Any, Variable]] | None = None
    # (sd, **inputs, **attributes) -> whether a loss has any target that is not ignored, or None if it must.
    counts_targets: Callable[..., Variable | None] | None = None
    # The kernel builds programs as it goes. Its attribute `run` is set to a function of (program, arrays).
    runs_programs: bool = False
    # The kernel prints its one input, and returns it. A derivative that repeats the forward work leaves it out.
    prints: bool = False


@dataclass(eq=False, repr=False)
class Spec:
    """How an op is computed, and how it is tied to its derivative."""

    signature: inspect.Signature  # of the inputs and attributes
    builtin: bool
    doc: str = ""
    body: Callable[..., Any] | None = None
    kernel: Callable[..., Any] | None = None
    infer: Callable[..., Any] | None = None  # (op, slots of types, attributes) -> slots of types
    traits: Traits = field(default_factory=Traits)
    is_plain: bool = False  # whether it has one output, and no port that is optional or a list
    default_derivative: Op | None = None
    onnx_rule: Callable[..., Any] | None = None  # a user's
    original: Op | None = None  # for an op that was loaded from a file: the user's op of that name, if there is one
    # The rest describes a derivative op.
    forward: Op | None = None
    picks: Mapping[str, Pick] = field(default_factory=dict)
    gradient_of: Mapping[str, str] = field(default_factory=dict)  # each output's forward input
    derived: bool = False
    takes_wanted: bool = False


@dataclass(eq=False, repr=False)
class Op:
    """A registered op. Call it on variables to add a node to their graph."""

    name: str
    inputs: Mapping[str, Port]
    outputs: Mapping[str, Port]
    dtypes: Mapping[str, tuple[DType, ...]]
    no_gradient: tuple[str, ...]
    _spec: Spec

    def __post_init__(self) -> None:
        self.__doc__ = self._spec.doc
        ports = (*self.inputs.values(), *self.outputs.values())
        self._spec.is_plain = len(self.outputs) == 1 and not any(port.optional or port.variadic for port in ports)

    @property
    def derivative(self) -> Op | None:
        """The default `_bp` op. An op with a body and no rule gets one derived from the body."""
        if self._spec.default_derivative is None and self._spec.body is not None:
            from anydiff.ir.derivatives import derive  # it builds ops, so it imports this module

            self._spec.default_derivative = derive(self)
        return self._spec.default_derivative

    @cached_property
    def attributes(self) -> tuple[str, ...]:
        """The names of the arguments that are not inputs."""
        return tuple(name for name in self._spec.signature.parameters if name not in self.inputs)

    @cached_property
    def _differentiable(self) -> tuple[str, ...]:
        return tuple(
            name
            for name, port in self.inputs.items()
            if name not in self.no_gradient and any(map(is_float, allowed_dtypes(self, port)))
        )

    def __call__(self, *args: Any, name: str | None = None, **kwargs: Any) -> Any:
        for argument in (*args, *kwargs.values()):
            for item in argument if isinstance(argument, tuple | list) else (argument,):
                if isinstance(item, Variable):
                    return item.graph.apply(self, *args, name=name, **kwargs)
        raise ArgumentError(f"{self.name}: no operand is a variable; name the graph with sd.apply(op, ...)")

    def __repr__(self) -> str:
        inputs, outputs = (", ".join(f"{n}: {p}" for n, p in s.items()) for s in (self.inputs, self.outputs))
        return f"<op {self.name}({inputs}) -> ({outputs})>"


def spec(op: Op) -> Spec:
    return op._spec


def differentiable_inputs(op: Op) -> tuple[str, ...]:
    return op._differentiable


def allowed_dtypes(op: Op, port: Port) -> tuple[DType, ...]:
    if port.base == ANY:
        return ALL_DTYPES
    return (as_dtype(port.base),) if is_dtype_name(port.base) else op.dtypes[port.base]


def undifferentiated(op: Op) -> Op:
    """The forward op that `op` is a derivative of, at whatever order, or else `op`."""
    while op._spec.forward is not None:
        op = op._spec.forward
    return op


def kernel_of(op: Op) -> Callable[..., Any]:
    assert op._spec.kernel is not None, f"{op.name} has a body"
    return op._spec.kernel


def variant(op: Op, **changes: Any) -> Op:
    """An op that is not registered, with the same signature and those changes to its `Spec`."""
    return replace(op, _spec=replace(op._spec, **changes))


def with_lists(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Slots as an op's own code sees them: a list port holds a list."""
    return {port: list(slot) if type(slot) is tuple else slot for port, slot in arguments.items()}
