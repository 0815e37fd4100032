"""Running Python code once, on stand-in variables, to record it as a `Function`."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple

from anydiff.ir import dtypes
from anydiff.ir.attributes import key_of
from anydiff.ir.dtypes import DType, is_dtype_name, is_narrow, list_dtypes
from anydiff.ir.frame import Frame
from anydiff.ir.inference import bind_dtypes
from anydiff.ir.node import (
    Function,
    Node,
    Position,
    Request,
    Slots,
    free_variables,
    map_slots,
    present,
    upstream,
)
from anydiff.ir.record import ANY, Op, allowed_dtypes, with_lists
from anydiff.ir.types import TensorType
from anydiff.ir.variable import Variable
from anydiff.support.errors import GradientError, SignatureError

if TYPE_CHECKING:
    from anydiff.ir.builder import Builder

KEY_TYPE = TensorType(dtypes.uint64, ())


class Body(NamedTuple):
    """A composite op's body for one choice of input types and attributes."""

    function: Function
    types: Slots
    is_random: bool  # then the function's last parameter is the key
    elementwise: bool
    holds_derivatives: bool  # then it is outdated when a derivative is replaced


def parameter(sd: Builder, frame: Frame, name: str, type_: TensorType, *, holds_state: bool = False) -> Variable:
    variable = Variable(sd, name, "array", type_, frame)
    variable._holds_state = holds_state
    return variable


def new_frame(sd: Builder, parent: Frame | None = None, request: Request | None = None) -> Frame:
    frame: Frame = Frame(lambda: parameter(sd, frame, "key", KEY_TYPE), parent, request)
    return frame


def body_key(op: Op, arguments: Slots, attributes: Mapping[str, Any], request: Request | None) -> Hashable:
    kinds = map_slots(arguments, lambda _, variable: (variable._type, variable._holds_state))
    return op, tuple(kinds.values()), key_of(tuple(attributes.values())), request


def has_cached_body(sd: Builder, node: Node) -> bool:
    if node.body is None:
        return False
    cached = sd._core.bodies.get(body_key(node.op, node.arguments, node.attributes, node.request))
    return cached is not None and cached.function is node.body


def cache_body(sd: Builder, node: Node) -> None:
    """For a node that was copied or loaded. A derivative that traced its body anew would run its loops again."""
    assert node.body is not None
    types = map_slots(node.results, lambda _, result: result._type)
    body = Body(node.body, types, node.key is not None, node.elementwise, node.spec.forward is not None)
    sd._core.bodies[body_key(node.op, node.arguments, node.attributes, node.request)] = body


def body_of(sd: Builder, op: Op, arguments: Slots, attributes: Mapping[str, Any], request: Request | None) -> Body:
    key = body_key(op, arguments, attributes, request)
    body = sd._core.bodies.get(key)
    if body is None:
        body = _trace_body(sd, op, arguments, attributes, request)
        if not body.function.new_symbols:  # each use must find its own sizes
            sd._core.bodies[key] = body
    return body


def _trace_body(sd: Builder, op: Op, arguments: Slots, attributes: Mapping[str, Any], request: Request | None) -> Body:
    assert op._spec.body is not None
    bound = bind_dtypes(op, arguments)
    frame = new_frame(sd, request=request)
    frame.keeps_precision = not op._spec.builtin  # our own formulas choose their dtypes
    parameters = map_slots(arguments, lambda at, v: parameter(sd, frame, at[0], v._type, holds_state=v._holds_state))
    # Our own formulas run in float32 when given a narrower float, and round once at the end.
    narrow = {base for base, dtype in bound.items() if is_narrow(dtype) and op._spec.builtin and not op._spec.derived}

    def widen(at: Position, value: Variable) -> Variable:
        return sd.cast(value, dtypes.float32) if op.inputs[at[0]].base in narrow else value

    def finish(at: Position, value: Any) -> Variable:
        base = op.outputs[at[0]].base
        keeps_dtype = isinstance(value, Variable) and base not in narrow
        return sd.as_variable(value, None if keeps_dtype else bound.get(base))

    with sd._core.setting(frame=frame, source=None, serving=None):
        wanted = {"wanted": request.wanted if request else None} if op._spec.takes_wanted else {}
        returned = op._spec.body(sd, **with_lists(map_slots(parameters, widen)), **attributes, **wanted)
        slots = _gradient_slots(op, returned, arguments, request) if op._spec.forward else _output_slots(op, returned)
        results = map_slots(slots, finish)
    if request is None:  # otherwise the gradient driver checks them, and can say more
        _check_output_dtypes(op, results, bound)
    inputs = present(parameters) + (() if frame.key is None else (frame.key,))
    function = Function(inputs, tuple(upstream(present(results))), present(results))
    elementwise = request.elementwise if request else op._spec.traits.elementwise or _is_elementwise(function)
    types = map_slots(results, lambda _, result: result._type)
    return Body(function, types, frame.key is not None, elementwise, op._spec.forward is not None)


def _as_tuple(op: Op, returned: Any) -> tuple[Any, ...]:
    """The body's result, with one item for each output."""
    if len(op.outputs) == 1 and next(iter(op.outputs.values())).variadic:
        return (returned,)
    return tuple(returned) if isinstance(returned, tuple | list) else (returned,)


def _slot(op: Op, name: str, value: Any) -> Any:
    if not op.outputs[name].variadic or value is None:
        return value
    if not isinstance(value, Iterable) or isinstance(value, Variable):
        raise SignatureError(f"its output {name} is declared a list, but it returned {value!r:.60}")
    return tuple(value)


def _output_slots(op: Op, returned: Any) -> Slots:
    values = _as_tuple(op, returned)
    if len(values) != len(op.outputs):
        raise SignatureError(f"it declares the outputs ({', '.join(op.outputs)}), but returned {len(values)}")
    for (name, port), value in zip(op.outputs.items(), values, strict=True):
        if value is None and not port.optional:
            raise SignatureError(f"it returned None for its output {name}")
    return {name: _slot(op, name, value) for name, value in zip(op.outputs, values, strict=True)}


def _gradient_slots(op: Op, returned: Any, arguments: Slots, request: Request | None) -> Slots:
    """The gradients that were asked for. One for an absent input may be left out, or be anything."""
    values = _as_tuple(op, returned) if op.outputs else ()
    names = list(op.outputs)
    if len(values) != len(names):
        names = [name for name in names if arguments.get(op._spec.gradient_of[name], True) is not None]
    if len(values) != len(names):
        raise GradientError(f"expected {len(op.outputs)} gradients ({', '.join(op.outputs)}), but got {len(values)}")
    slots = dict.fromkeys(op.outputs) | {n: _slot(op, n, v) for n, v in zip(names, values, strict=True)}

    def asked(at: Position, gradient: Any) -> Any:
        port = op._spec.gradient_of[at[0]]
        is_wanted = arguments.get(port, True) is not None if request is None else (port, at[1]) in request.wanted
        return gradient if is_wanted else None

    return map_slots(slots, asked)


def _check_output_dtypes(op: Op, results: Slots, bound: Mapping[str, DType]) -> None:
    for name, port in op.outputs.items():
        tied = port.base in bound and port.base != ANY and not is_dtype_name(port.base)
        expected = (bound[port.base],) if tied else allowed_dtypes(op, port)
        for result in present({name: results[name]}):
            if result.dtype not in expected:
                raise SignatureError(f"its output {name} is {result.dtype}, but is declared {list_dtypes(expected)}")


def _is_elementwise(function: Function) -> bool:
    """Only without broadcasting: a body may look at shapes, so it cannot be given broadcast operands unasked."""
    one_shape = len({variable.shape for variable in function.parameters + function.results}) == 1
    return one_shape and all(node.elementwise for node in function.nodes)


class Region:
    """A loop's or branch's body while it is traced. It may use the variables around it."""

    def __init__(self, sd: Builder) -> None:
        self._sd = sd
        self._frame = new_frame(sd, parent=sd._core.frame)
        self._results: tuple[Variable, ...] = ()
        self._nodes: tuple[Node, ...] = ()

    def parameter(self, name: str, type_: TensorType, holds_state: bool = False) -> Variable:
        return parameter(self._sd, self._frame, name, type_, holds_state=holds_state)

    def open(self) -> AbstractContextManager[None]:
        """Nodes made inside go into the region."""
        return self._sd._core.setting(frame=self._frame)

    @property
    def key(self) -> Variable | None:
        """The parameter that its random ops draw with, if it has any."""
        return self._frame.key

    def returns(self, results: Sequence[Variable], stop_at: Sequence[Variable] = ()) -> list[Variable]:
        """Set the results. Returns the outer variables that they need. Those in `stop_at` will be parameters."""
        self._results = tuple(results)
        self._nodes = tuple(
            upstream(results, stop_at=set(stop_at), within=lambda node: node.outputs[0]._frame is self._frame)
        )
        return [v for v in free_variables(results, self._nodes) if v._frame not in (None, self._frame)]

    def close(self, parameters: Sequence[Variable]) -> Function:
        """The function of `parameters`, among which are its key and all that it captured."""
        return Function(tuple(parameters), self._nodes, self._results)
