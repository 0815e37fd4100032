"""Adding nodes to a graph. This is the `sd` that an op's body sees; `Graph` adds storage and running."""

from __future__ import annotations

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, overload

import numpy as np

from anydiff.ir import dtypes, namespaces, operands, tracing, weak
from anydiff.ir.attributes import freeze
from anydiff.ir.dims import Symbol
from anydiff.ir.dtypes import DTypeLike, as_dtype
from anydiff.ir.frame import Frame
from anydiff.ir.names import Names
from anydiff.ir.node import Function, Node, Request, Slots, describe_slots, map_slots, present, symbols_in
from anydiff.ir.record import Op, with_lists
from anydiff.ir.registry import find_op
from anydiff.ir.types import Operand, TensorType
from anydiff.ir.variable import Variable
from anydiff.support.errors import ArgumentError, Error, GradientError
from anydiff.support.forking import Protects, fork_safe_lock
from anydiff.support.source import Source, user_line


class Builder(namespaces.ArrayOps, ABC):
    def __init__(self) -> None:
        super().__init__(self)
        for name, namespace in namespaces.CLASSES.items():
            if name != "sd":
                setattr(self, name, namespace(self))
        self._names = Names()
        self._nodes: list[Node] = []
        # The executors supply these two, so any body may read them.
        self._training = Variable(self, "<training>", "placeholder", TensorType(dtypes.bool_, ()), None)
        self._run_key = Variable(self, "<random key>", "placeholder", TensorType(dtypes.uint64, ()), None)
        self._root = self._frame = Frame(lambda: self._run_key)
        self._listed = True  # whether new nodes of the root frame get a name and appear in `ops()`
        self._source: Source | None = None  # the line that new nodes inherit
        self._serving: Node | Variable | None = None  # what new nodes are for, to name them in profiles
        self._derivatives: dict[Op, Op] = {}  # those chosen in place of the defaults
        self._bodies: dict[Hashable, tracing.Body] = {}
        self._scalars: dict[tuple[int, bytes], Variable] = {}
        self._unrolled_trips = 0  # of imported loops
        self._build_lock = fork_safe_lock(self, "_build_lock", Protects.STRUCTURE)

    @property
    def training(self) -> Variable:
        """A boolean variable: true in a training step, and in a call given `training=True`."""
        return self._training

    def as_variable(self, value: Operand, dtype: DTypeLike | None = None) -> Variable:
        """A variable from a name, a number, a dim or an array, cast to `dtype` if one is given."""
        return operands.as_variable(self, value, None if dtype is None else as_dtype(dtype))

    def apply(self, op: Op | str, /, *args: Any, name: str | None = None, **kwargs: Any) -> Any:
        """Add one use of a registered op. Returns its output, or a tuple if it declares several."""
        op = find_op(op)
        values: dict[str, Any] = {}
        with self._transaction():
            try:
                values = _bind(op._signature, args, kwargs)
                asked = values.get("dtype") if op._builtin else None
                arguments = operands.coerce(self, op, operands.gather_slots(op, values), asked)
                attributes = {key: freeze(key, values[key]) for key in op.attributes}
                if op._traits.prepare is not None:
                    attributes |= op._traits.prepare(*with_lists(arguments).values(), **attributes)
                arguments = weak.widened_if_weak(self, arguments) if weak.decides(op, attributes) else arguments
                node = self._add_node(op, arguments, attributes)
                if values.get("dtype") is None or not ("dtype" in kwargs or "dtype" in list(values)[: len(args)]):
                    weak.mark_outputs(node)
                self._applied(node)
                results = tuple(with_lists(node._results).values())
                return self._named(results[0] if len(results) == 1 else results, name)
            except Error as error:
                raise self._located(error, op.name, name, {k: values.get(k) for k in op.inputs}) from None
            except (TypeError, ValueError, IndexError) as error:
                if not op._builtin:
                    raise
                reason = ArgumentError(f"bad arguments {_show_arguments(values, op.attributes)}: {error}")
                raise self._located(reason, op.name, name, values) from error

    def _applied(self, node: Node) -> None:
        """Called for each node that `apply` adds."""

    def _call_function(
        self, build: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], name: str | None
    ) -> Any:
        with self._transaction():
            first_new = Variable(self, "", "array", self._training._type, None)._serial
            try:
                return self._named(build(self, *args, **kwargs), name, first_new)
            except (Error, TypeError) as error:
                signature = inspect.signature(build)
                try:
                    values = _bind(signature, (self, *args), kwargs)
                except ArgumentError as mismatch:
                    raise self._located(mismatch, build.__name__, name, {}) from None
                if not isinstance(error, Error) or (any(map(callable, values.values())) and error._subject):
                    raise  # it comes from the user's callback, and says where
                if not isinstance(error, GradientError):
                    error._subject = None  # the ops that it is made of mean nothing to the user
                raise self._located(error, build.__name__, name, values) from None

    def _located(self, error: Error, what: str, name: str | None, values: Mapping[str, Any]) -> Error:
        """Show `error` under the outermost op, since that is the one which the user wrote."""
        if isinstance(error, GradientError) and error._subject is not None:
            return error  # it names the rule at fault, wherever the gradient was asked for
        source = self._source or user_line()
        subject = f'{what} "{self._names.scoped(name)}"' if isinstance(name, str) else what
        if error._subject is not None and error._source not in (None, source):
            error._reason = str(error).replace("\n", "\n  ")  # from a user's body: its line matters too
        known = {key: self._names.get(v, v) if isinstance(v, str) else v for key, v in values.items()}
        return error._locate(subject, describe_slots(known), source)

    def _add_node(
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
            body, elementwise = like._body, like._elementwise
            types = map_slots(like._results, lambda _, result: result._type)
        elif op._body is not None:
            traced = tracing.body_of(self, op, arguments, attributes, request)
            body, elementwise, types = traced.function, traced.elementwise, traced.types
            new_symbols = body.new_symbols
            key = (self._fresh_key() if key is None else key) if traced.is_random else None
        else:
            assert op._infer is not None
            key, elementwise = None, op._traits.elementwise
            types, new_symbols = _name_unknown_sizes(op._infer(arguments, attributes))
            for value in attributes.values():
                new_symbols += value.new_symbols if isinstance(value, Function) else ()
        inputs = present(arguments) + (() if key is None else (key,))
        listed = self._listed and self._frame is self._root
        visible = listed or len(self._frame.visible) > 1
        source = self._source or (user_line() if visible else like._source if like else None)
        node = Node(op, attributes, inputs, arguments, key, request, source, body, elementwise)
        node._new_symbols, node._serves = new_symbols, self._serving
        node._results = map_slots(types, lambda _, type_: self._output(node, type_, listed))
        node.outputs = present(node._results)
        self._link_sizes(node)
        if listed and node.outputs:
            self._nodes.append(node)
        return node

    def _output(self, node: Node, type_: TensorType, listed: bool) -> Variable:
        variable = Variable(self, node.op.name, "array", type_, self._frame)
        variable._node, variable._source = node, node._source
        if listed:
            self._names.add_unnamed(variable)
        return variable

    def _link_sizes(self, node: Node) -> None:
        """A size found in data is an edge too: its user must run after its finder."""
        known = [frame.size_sources for frame in self._frame.visible if frame.size_sources]
        if known:
            used = sorted(symbols_in(tuple(node.attributes.values())), key=lambda symbol: symbol.key)
            node._sized_by = tuple(sources[s] for s in used for sources in known if s in sources)
        if node.outputs:
            self._frame.size_sources.update(dict.fromkeys(node._new_symbols, node.outputs[0]))

    def _named(self, result: Any, name: str | None, first_new: int = 0) -> Any:
        """Give `result` the name, or its variables `name`, `name:1`, ... if it is a tuple of them."""
        if name is None:
            return result
        count = -1

        def named(value: Any) -> Any:
            nonlocal count
            if isinstance(value, tuple | list):
                return type(value)(map(named, value))
            if value is None:
                return None
            count += 1
            if value._serial < first_new or value._node is None or self._names.was_chosen(value):
                value = self.identity(value)
            full_name = self._names.scoped(name) + (f":{count}" if count else "")
            if self._names.holds(value):
                self._names.rename(value, full_name)
            else:
                value._name = full_name
            return value

        return named(result)

    def _resolve(self, variable: Variable | str) -> Variable:
        """The variable meant, if it can be used where nodes are now being added."""
        variable = self._own(variable)
        if variable._frame is not None and variable._frame not in self._frame.visible:
            if variable._frame is self._root:
                raise ArgumentError(f'an op\'s body cannot reach "{variable.name}"; pass it in as an input')
            raise ArgumentError(f'"{variable.name}" belongs to a body that has ended; return it from there')
        return variable

    def _own(self, variable: Variable | str) -> Variable:
        if isinstance(variable, str):
            return self._names.find(variable)
        if not isinstance(variable, Variable):
            raise ArgumentError(f"expected a variable or its name, not {variable!r:.60}")
        if variable.graph is not self:
            raise ArgumentError(f'"{variable.name}" belongs to another graph')
        return variable

    def _rename(self, variable: Variable, name: str) -> None:
        with self._build_lock:
            if not self._names.holds(variable):
                raise ArgumentError(f'"{variable.name}" is not one of the graph\'s named variables')
            self._names.rename(variable, name)

    def _literal(self, array: np.ndarray[Any, Any], *, is_shared: bool = True) -> Variable:
        """An unnamed constant. Unlike a named one it never changes, so the planner may fold it."""
        key = (array.dtype.num, array.tobytes()) if is_shared and not array.shape else None
        if key in self._scalars:
            return self._scalars[key]
        literal = Variable(self, "", "constant", TensorType(array.dtype, array.shape), None)
        literal._name = f"<literal {literal._serial}>"  # results are keyed by name, so even these must differ
        literal._array = np.array(array, order="C")
        literal._array.flags.writeable = False
        if key is not None:
            self._scalars[key] = literal
        return literal

    def _fresh_key(self) -> Variable:
        """The key of a new random stream."""
        frame = self._frame
        key, frame.streams = frame.need_key(), frame.streams + 1
        with self._unlisted():
            return self._core.random_bits(key, np.uint64(frame.streams))

    @contextmanager
    def _transaction(self) -> Iterator[None]:
        """Whatever is added inside is taken out again if it fails."""
        with self._build_lock:
            frame, nodes, names, streams = (
                self._frame,
                len(self._nodes),
                len(self._names),
                self._frame.streams,
            )
            try:
                yield
            except BaseException:
                del self._nodes[nodes:]
                self._names.truncate(names)
                frame.streams = streams
                raise

    @contextmanager
    def _setting(self, attribute: str, value: object) -> Iterator[None]:
        with self._build_lock:
            before = getattr(self, attribute)
            setattr(self, attribute, value)
            try:
                yield
            finally:
                setattr(self, attribute, before)

    def _unlisted(self) -> Any:
        """Nodes added inside serve the library: they have no names, and `ops()` does not show them."""
        return self._setting("_listed", False)

    def _derivative_of(self, op: Op) -> Op | None:
        return self._chosen_derivative(op) or op.derivative

    def _chosen_derivative(self, op: Op) -> Op | None:
        """A choice made for a user's op holds for its loaded twin too."""
        return self._derivatives.get(op) or (op._original and self._derivatives.get(op._original))

    def _gradient_ports(self, op: Op) -> Collection[str]:
        """The inputs of `op` that get a gradient in this graph."""
        rule = self._chosen_derivative(op) or op._default_derivative
        return op._differentiable if rule is None else rule._gradient_of.values()

    @overload
    def grad(
        self,
        y: Variable | str,
        x: Variable | str,
        dy: Operand | None = None,
        *,
        allow_unused: bool = False,
        name: str | None = None,
    ) -> Variable: ...
    @overload
    def grad(
        self,
        y: Variable | str,
        x: list[Any] | tuple[Any, ...],
        dy: Operand | None = None,
        *,
        allow_unused: bool = False,
        name: str | None = None,
    ) -> list[Variable]: ...
    @abstractmethod
    def grad(self, y: Any, x: Any, dy: Any = None, *, allow_unused: bool = False, name: str | None = None) -> Any: ...

    @abstractmethod
    def _backpropagate(
        self, seeds: Sequence[tuple[Variable, Variable]], wrt: Sequence[Variable]
    ) -> list[Variable | None]:
        """The gradients at `wrt`, given (variable, its gradient) pairs. None where nothing arrives."""

    if TYPE_CHECKING:  # what variables ask of their graph

        def _read(self, variable: Variable) -> np.ndarray[Any, Any]: ...
        def _deep_copy_of(self, variable: Variable, memo: dict[int, Any]) -> Variable: ...
        def _write(self, variable: Variable, value: Any) -> None: ...
        def output(self, feeds: Any, *outputs: Any, training: bool = False) -> dict[str, np.ndarray[Any, Any]]: ...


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
