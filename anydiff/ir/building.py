"""A graph's nodes and names, and how nodes are added. Other parts reach it as `core(sd)`."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Protocol, TypeVar

import numpy as np

from anydiff.ir import dtypes, namespaces, operands, tracing, weak
from anydiff.ir.attributes import freeze
from anydiff.ir.complex import Complex
from anydiff.ir.dims import Size, Symbol
from anydiff.ir.frame import Frame
from anydiff.ir.names import Names
from anydiff.ir.node import Function, Node, Request, Slots, describe_slots, map_slots, present, symbols_in
from anydiff.ir.record import Op, differentiable_inputs, with_lists
from anydiff.ir.registry import find_op
from anydiff.ir.types import TensorType
from anydiff.ir.variable import Variable
from anydiff.support.errors import ArgumentError, Error, GradientError, details, located
from anydiff.support.forking import Protects, fork_safe_lock
from anydiff.support.source import Source, user_line

if TYPE_CHECKING:
    from anydiff.ir.builder import Builder

_Core = TypeVar("_Core", covariant=True)


class _HasCore(Protocol[_Core]):
    @property
    def _core(self) -> _Core: ...


def core(sd: _HasCore[_Core]) -> _Core:
    """What users do not see of a graph."""
    return sd._core


class Core(ABC):
    def __init__(self, sd: Builder) -> None:
        self.sd = sd
        self.ops: namespaces.InternalOps = namespaces.CLASSES["internal"](sd)  # those that users do not call
        self.names = Names()
        self.nodes: list[Node] = []
        # The executors supply these two, so any body may read them.
        self.training = Variable(self.sd, "<training>", "placeholder", TensorType(dtypes.bool_, ()), None)
        self.run_key = Variable(self.sd, "<random key>", "placeholder", TensorType(dtypes.uint64, ()), None)
        self.root = self.frame = Frame(lambda: self.run_key)
        self.listed = True  # whether new nodes of the root frame get a name and appear in `ops()`
        self.source: Source | None = None  # the line that new nodes inherit
        self.serving: Node | Variable | None = None  # what new nodes are for, to name them in profiles
        self.derivatives: dict[Op, Op] = {}  # those chosen in place of the defaults
        self.bodies: dict[Hashable, tracing.Body] = {}
        self._scalars: dict[tuple[int, bytes], Variable] = {}
        self.unrolled_trips = 0  # of imported loops
        self.build_lock = fork_safe_lock(self, "build_lock", Protects.STRUCTURE)

    def apply(self, op: Op | str, args: tuple[Any, ...], kwargs: dict[str, Any], name: str | None) -> Any:
        op = find_op(op)
        values: dict[str, Any] = {}
        with self.transaction():
            try:
                values = _bind(op._spec.signature, args, kwargs)
                asked = values.get("dtype") if op._spec.builtin else None
                arguments = operands.coerce(self.sd, op, operands.gather_slots(op, values), asked)
                attributes = {key: freeze(key, values[key]) for key in op.attributes}
                if op._spec.traits.prepare is not None:
                    attributes |= op._spec.traits.prepare(*with_lists(arguments).values(), **attributes)
                arguments = weak.widened_if_weak(self.sd, arguments) if weak.decides(op, attributes) else arguments
                node = self.add_node(op, arguments, attributes)
                if values.get("dtype") is None or not ("dtype" in kwargs or "dtype" in list(values)[: len(args)]):
                    weak.mark_outputs(node)
                self.applied(node)
                results = tuple(with_lists(node.results).values())
                return self.named(results[0] if len(results) == 1 else results, name)
            except Error as error:
                raise self.located(error, op.name, name, {k: values.get(k) for k in op.inputs}) from None
            except (TypeError, ValueError, IndexError) as error:
                if not op._spec.builtin:
                    raise
                reason = ArgumentError(f"bad arguments {_show_arguments(values, op.attributes)}: {error}")
                raise self.located(reason, op.name, name, values) from error

    def applied(self, node: Node) -> None:  # noqa: B027
        """Called for each node that `apply` adds."""

    def call_function(
        self, build: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], name: str | None
    ) -> Any:
        with self.transaction():
            first_new = Variable(self.sd, "", "array", self.training._type, None)._serial
            try:
                return self.named(build(self.sd, *args, **kwargs), name, first_new)
            except (Error, TypeError) as error:
                signature = inspect.signature(build)
                try:
                    values = _bind(signature, (self.sd, *args), kwargs)
                except ArgumentError as mismatch:
                    raise self.located(mismatch, build.__name__, name, {}) from None
                if not isinstance(error, Error) or (any(map(callable, values.values())) and details(error).subject):
                    raise  # it comes from the user's callback, and says where
                if not isinstance(error, GradientError):
                    details(error).subject = None  # the ops that it is made of mean nothing to the user
                raise self.located(error, build.__name__, name, values) from None

    def located(self, error: Error, what: str, name: str | None, values: Mapping[str, Any]) -> Error:
        """Show `error` under the outermost op, since that is the one which the user wrote."""
        if isinstance(error, GradientError) and details(error).subject is not None:
            return error  # it names the rule at fault, wherever the gradient was asked for
        source = self.source or user_line()
        subject = f'{what} "{self.names.scoped(name)}"' if isinstance(name, str) else what
        if details(error).subject is not None and details(error).source not in (None, source):
            details(error).reason = str(error).replace("\n", "\n  ")  # from a user's body: its line matters too
        known = {key: self.names.get(v, v) if isinstance(v, str) else v for key, v in values.items()}
        return located(error, subject, describe_slots(known), source)

    def add_node(
        self,
        op: Op,
        arguments: Slots,
        attributes: dict[str, Any],
        *,
        key: Variable | None = None,
        request: Request | None = None,
        like: Node | None = None,
    ) -> Node:
        """The strict side of the builder: `arguments` are variables whose dtypes the op accepts.

        `like` is a node with the same input types and attributes, whose inferred types are reused.
        """
        body = None
        new_symbols: tuple[Symbol, ...] = ()
        if like is not None:
            body, elementwise = like.body, like.elementwise
            types = map_slots(like.results, lambda _, result: result._type)
        elif op._spec.body is not None:
            traced = tracing.body_of(self.sd, op, arguments, attributes, request)
            body, elementwise, types = traced.function, traced.elementwise, traced.types
            new_symbols = body.new_symbols
            key = (self.fresh_key() if key is None else key) if traced.is_random else None
        else:
            assert op._spec.infer is not None
            key, elementwise = None, op._spec.traits.elementwise
            types, new_symbols = _name_unknown_sizes(op._spec.infer(arguments, attributes))
            for value in attributes.values():
                new_symbols += value.new_symbols if isinstance(value, Function) else ()
        inputs = present(arguments) + (() if key is None else (key,))
        listed = self.listed and self.frame is self.root
        visible = listed or len(self.frame.visible) > 1
        source = self.source or (user_line() if visible else like.source if like else None)
        node = Node(op, attributes, inputs, arguments, key, request, source, body, elementwise)
        node.new_symbols, node.serves = new_symbols, self.serving
        node.results = map_slots(types, lambda _, type_: self._output(node, type_, listed))
        node.outputs = present(node.results)
        self._link_sizes(node)
        if listed and node.outputs:
            self.nodes.append(node)
        return node

    def _output(self, node: Node, type_: TensorType, listed: bool) -> Variable:
        variable = Variable(self.sd, node.op.name, "array", type_, self.frame)
        variable._node, variable._source = node, node.source
        if listed:
            self.names.add_unnamed(variable)
        return variable

    def _link_sizes(self, node: Node) -> None:
        """A size found in data is an edge too: its user must run after its finder."""
        known = [frame.size_sources for frame in self.frame.visible if frame.size_sources]
        if known:
            used = sorted(symbols_in(tuple(node.attributes.values())), key=lambda symbol: symbol.key)
            node.sized_by = tuple(sources[s] for s in used for sources in known if s in sources)
        if node.outputs:
            self.frame.size_sources.update(dict.fromkeys(node.new_symbols, node.outputs[0]))

    def named(self, result: Any, name: str | None, first_new: int = 0) -> Any:
        """Give `result` the name, or its variables `name`, `name:1`, ... if it is a tuple of them."""
        if name is None:
            return result
        count = -1

        def named(value: Any) -> Any:
            nonlocal count
            if isinstance(value, tuple | list):
                return type(value)(map(named, value))
            if isinstance(value, dict):
                return {key: named(item) for key, item in value.items()}
            if isinstance(value, Complex):
                return value.map(named)
            if value is None:
                return None
            count += 1
            if value._serial < first_new or value._node is None or self.names.was_chosen(value):
                value = self.sd.identity(value)
            full_name = self.names.scoped(name) + (f":{count}" if count else "")
            if self.names.holds(value):
                self.names.rename(value, full_name)
            else:
                value._name = full_name
            return value

        return named(result)

    def resolve(self, variable: Variable | str) -> Variable:
        """The variable meant, if it can be used where nodes are now being added."""
        variable = self.own(variable)
        if variable._frame is not None and variable._frame not in self.frame.visible:
            if variable._frame is self.root:
                raise ArgumentError(f'an op\'s body cannot reach "{variable.name}"; pass it in as an input')
            raise ArgumentError(f'"{variable.name}" belongs to a body that has ended; return it from there')
        return variable

    def own(self, variable: Variable | str) -> Variable:
        if isinstance(variable, str):
            return self.names.find(variable)
        if not isinstance(variable, Variable):
            raise ArgumentError(f"expected a variable or its name, not {variable!r:.60}")
        if variable.graph is not self.sd:
            error = ArgumentError(f'"{variable.name}" belongs to another graph')
            details(error).graphs = (self.sd, variable.graph)
            raise error
        return variable

    def rename(self, variable: Variable, name: str) -> None:
        with self.build_lock:
            if not self.names.holds(variable):
                raise ArgumentError(f'"{variable.name}" is not one of the graph\'s named variables')
            self.names.rename(variable, name)

    def literal(self, array: np.ndarray[Any, Any], *, is_shared: bool = True) -> Variable:
        """An unnamed constant. Unlike a named one it never changes, so the planner may fold it."""
        key = (array.dtype.num, array.tobytes()) if is_shared and not array.shape else None
        if key in self._scalars:
            return self._scalars[key]
        literal = Variable(self.sd, "", "constant", TensorType(array.dtype, array.shape), None)
        literal._name = f"<literal {literal._serial}>"  # results are keyed by name, so even these must differ
        literal._array = np.array(array, order="C")
        literal._array.flags.writeable = False
        if key is not None:
            self._scalars[key] = literal
        return literal

    def fresh_key(self) -> Variable:
        """The key of a new random stream."""
        frame = self.frame
        key, frame.streams = frame.need_key(), frame.streams + 1
        with self.unlisted():
            return self.ops.random_bits(key, np.uint64(frame.streams))

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Whatever is added inside is taken out again if it fails."""
        with self.build_lock:
            frame, nodes, names, streams = (
                self.frame,
                len(self.nodes),
                len(self.names),
                self.frame.streams,
            )
            try:
                yield
            except BaseException:
                del self.nodes[nodes:]
                self.names.truncate(names)
                frame.streams = streams
                raise

    @contextmanager
    def setting(self, **values: object) -> Iterator[None]:
        """For a while, change the `frame`, `source`, `serving` or `listed` that new nodes get."""
        with self.build_lock:
            before = {attribute: getattr(self, attribute) for attribute in values}
            vars(self).update(values)
            try:
                yield
            finally:
                vars(self).update(before)

    def unlisted(self) -> Any:
        """Nodes added inside serve the library: they have no names, and `ops()` does not show them."""
        return self.setting(listed=False)

    def derivative_of(self, op: Op) -> Op | None:
        return self.chosen_derivative(op) or op.derivative

    def chosen_derivative(self, op: Op) -> Op | None:
        """A choice made for a user's op holds for its loaded twin too."""
        return self.derivatives.get(op) or (op._spec.original and self.derivatives.get(op._spec.original))

    def gradient_ports(self, op: Op) -> Collection[str]:
        """The inputs of `op` that get a gradient in this graph."""
        rule = self.chosen_derivative(op) or op._spec.default_derivative
        return differentiable_inputs(op) if rule is None else rule._spec.gradient_of.values()

    @abstractmethod
    def backpropagate(
        self, seeds: Sequence[tuple[Variable, Variable]], wrt: Sequence[Variable]
    ) -> list[Variable | None]:
        """The gradients at `wrt`, given (variable, its gradient) pairs. None where nothing arrives."""

    @abstractmethod
    def batch(
        self, function: Function, operands: Sequence[Variable], mapped: Sequence[bool], size: Size
    ) -> list[Variable]:
        """`function` for each of `size` examples, along the first axis of each `mapped` operand and of each result."""

    @abstractmethod
    def read(self, variable: Variable) -> np.ndarray[Any, Any]:
        """A copy of its stored value."""

    @abstractmethod
    def write(self, variable: Variable, value: Any) -> None: ...


def _bind(signature: inspect.Signature, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        accepted = ", ".join(name for name in signature.parameters if name != "sd")
        raise ArgumentError(f"{error}; it takes ({accepted})") from None
    bound.apply_defaults()
    return bound.arguments


def _show_arguments(values: Mapping[str, Any], names: Sequence[str]) -> str:
    return f"({', '.join(f'{name}={values.get(name)!r:.40}' for name in names)})"


def _name_unknown_sizes(types: Slots) -> tuple[Slots, tuple[Symbol, ...]]:
    symbols: list[Symbol] = []

    def known(size: Any) -> Any:
        if size is not None:
            return size
        symbols.append(Symbol(from_data=True))
        return symbols[-1].dim()

    named = map_slots(types, lambda _, type_: TensorType(type_.dtype, tuple(map(known, type_.shape))))
    return named, tuple(symbols)
