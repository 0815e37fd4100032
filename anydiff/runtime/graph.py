"""A graph that can be built, run and differentiated. `ad.Graph` adds what needs the later parts of the package."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, get_args, overload

from anydiff.ir import (
    Builder,
    DTypeLike,
    Op,
    Operand,
    Variable,
    dtypes,
    names,
    printer,
    registry,
    shapes,
)
from anydiff.ir.node import OpUse, free_variables, upstream
from anydiff.ir.variable import Kind, serial_of
from anydiff.runtime.feeds import placeholder_type
from anydiff.runtime.graph_core import GraphCore, flattened
from anydiff.runtime.memory import checked_limit
from anydiff.runtime.running import CompiledFunction, Results, Runner, labels_if
from anydiff.support.errors import GradientError
from anydiff.transforms import derivatives, jacobians, substitution, vmap

VariableOrName = Variable | str


class BaseGraph(Builder):
    _core: GraphCore

    def __init__(self, seed: int | None = None, executor: str = "auto", *, dtype: DTypeLike = "float32") -> None:
        super().__init__()
        self._core = GraphCore(self, seed, executor, dtype)

    @property
    def seed(self) -> int:
        return self._core.seed

    @property
    def dtype(self) -> dtypes.DType:
        return self._core.dtype

    @property
    def executor(self) -> str:
        return self._core.executor

    @executor.setter
    def executor(self, executor: str) -> None:
        self._core.choose_executor(executor)

    @property
    def tf32(self) -> bool:
        """Whether a GPU may round the operands of float32 products to 10 bits."""
        return self._core.tf32

    @tf32.setter
    def tf32(self, tf32: bool) -> None:
        self._core.tf32 = tf32

    # Variables

    def placeholder(self, name: str, shape: Any, dtype: DTypeLike | None = None) -> Variable:
        """A value fed at run time. A dim is an int, a name such as "batch", or `None` or -1 if unknown."""
        with self._core.declaring("placeholder", name):
            return self._core.add_leaf(
                name, "placeholder", placeholder_type(shape, self._core.dtype if dtype is None else dtype), None
            )

    def var(
        self,
        name: str,
        value: Any = None,
        *,
        shape: Any = None,
        dtype: DTypeLike | None = None,
        init: Any = None,
    ) -> Variable:
        """A trainable float variable: a copy of `value`, or `init`'s values in `shape`, or zeros."""
        return self._core.add_stored("variable", name, value, shape, dtype, init)

    def state(
        self,
        name: str,
        value: Any = None,
        *,
        shape: Any = None,
        dtype: DTypeLike | None = None,
        init: Any = None,
    ) -> Variable:
        """A value that is stored and that a step may update, but that is not trained."""
        return self._core.add_stored("state", name, value, shape, dtype, init)

    def constant(self, name: str, value: Any, dtype: DTypeLike | None = None) -> Variable:
        """A named value that no step changes."""
        if self._core.frame.visible[-1] is not self._core.root:  # an op's body has no names
            return self.as_variable(value, dtype)
        return self._core.add_stored("constant", name, value, None, dtype, None)

    @contextmanager
    def name_scope(self, scope: str, reuse: bool = False) -> Iterator[None]:
        """Prefix new names with `scope/`. With `reuse`, `var` and `state` return what already has the name."""
        outer = self._core.names.prefix, self._core.reusing
        self._core.names.prefix, self._core.reusing = f"{self._core.names.scoped(scope)}/", reuse or self._core.reusing
        try:
            yield
        finally:
            self._core.names.prefix, self._core.reusing = outer

    def __getitem__(self, name: VariableOrName) -> Variable:
        return self._core.own(name)

    def __contains__(self, name: object) -> bool:
        if isinstance(name, Variable):
            return self._core.names.holds(name)
        return isinstance(name, str) and self._core.names.get(name) is not None

    def __iter__(self) -> Iterator[str]:
        return iter([variable.name for variable in self._core.names])

    def variables(
        self, kind: str | None = None, *, scope: str | None = None, match: str | None = None, upstream_of: Any = None
    ) -> list[Variable]:
        """The named variables in order of creation: of one `kind`, in a `scope`, or that others are computed from.

        Dots and slashes separate scopes. `match` is a shell pattern, such as `"h.*.bias"`. A scope or a pattern that
        matches nothing in the graph is an error.
        """
        shapes.require_choice(kind, "kind", None, *get_args(Kind))
        everything = list(self._core.names)
        found = [variable for variable in everything if kind in (None, variable.kind)]
        for text, select in ((scope, names.in_scope), (match, names.matching)):
            if text is not None and not (found := select(text, found)) and not select(text, everything):
                raise names.no_match(text, "scope" if select is names.in_scope else "variable", everything)
        if upstream_of is None:
            return found
        ends = self._core.resolve_all(upstream_of)
        nodes = upstream(ends)
        sources = {*free_variables(ends, nodes), *(variable for node in nodes for variable in node.inputs)}
        return [variable for variable in found if variable in sources]

    @property
    def inputs(self) -> list[Variable]:
        """The placeholders, in order."""
        return self.variables("placeholder")

    @property
    def outputs(self) -> list[Variable]:
        """What `to_onnx` writes by default. `from_onnx` sets it, and it can be assigned to."""
        return list(self._core.outputs)

    @outputs.setter
    def outputs(self, outputs: Any) -> None:
        listed = flattened([() if outputs is None else outputs])
        self._core.outputs = self._core.outputs_asked(listed) if listed else []

    def ops(self) -> list[OpUse]:
        """The graph's nodes in topological order, each with `.op`, `.inputs`, `.outputs` and `.attributes`."""
        return list(map(OpUse, self._core.nodes))

    def summary(self) -> str:
        """A table of the variables, as text."""
        return printer.summary(self._core.names, len(self._core.nodes), self._core.losses)

    def convert_to_constant(self, variable: VariableOrName) -> Variable:
        """Freeze a stored variable: no step changes it from now on."""
        return self._core.convert(self._core.own(variable), "constant")

    def convert_to_variable(self, variable: VariableOrName) -> Variable:
        """Make a stored float value trainable."""
        return self._core.convert(derivatives.float_variable(self, variable, "a trainable variable"), "variable")

    def substitute(self, outputs: Any, replacements: Mapping[Any, Any]) -> Any:
        """Copies of `outputs` (one, or a list) computed from `{old: new}` replacements.

        All other stored values are shared, and so are random draws. A replacement must have the
        old variable's shape, except along named and unknown dims.
        """

        def substitute(sd: Builder, outputs: Any) -> list[Variable]:
            shapes.require_mapping(replacements, "replacements")
            return substitution.substitute(sd, self._core.resolve_all(outputs), replacements)

        copies = self._core.call_function(substitute, (outputs,), {}, None)
        return copies[0] if isinstance(outputs, Variable | str) else copies

    # Running

    def output(
        self, feeds: Any, *outputs: Any, training: bool = False, on_device: bool = False, check_finite: bool = False
    ) -> Results:
        """The values of `outputs`, by name. Only the placeholders that they need must be fed.

        With `on_device`, a GPU's results stay there, as CuPy arrays. With `check_finite`, a NaN or an infinity in a
        result is a `NotFiniteError` that names the op that made it.
        """
        variables = self._core.outputs_asked(outputs)
        key = ("output", shapes.as_flag(training, "training"), *(serial_of(variable) for variable in variables))
        runner = self._core.cached(key, lambda: Runner(self._core, variables, training=training, eager=False))
        arrays = runner(feeds, on_device, labels_if(check_finite, variables))
        return Results(zip([variable.name for variable in variables], arrays, strict=True))

    def compile(
        self, *outputs: Any, training: bool = False, check_finite: bool = False, memory_limit: int | None = None
    ) -> CompiledFunction:
        """A function from feeds to what `output` gives, with the least overhead.

        With a `memory_limit`, in bytes, it computes values again where keeping them would take more working memory.
        """
        variables, training = self._core.outputs_asked(outputs), shapes.as_flag(training, "training")
        return CompiledFunction(self._core, variables, training, check_finite, checked_limit(memory_limit))

    # Derivatives

    @overload
    def grad(
        self,
        y: VariableOrName,
        x: VariableOrName,
        dy: Operand | None = None,
        *,
        allow_unused: bool = False,
        name: str | None = None,
    ) -> Variable: ...
    @overload
    def grad(
        self,
        y: VariableOrName,
        x: list[Any] | tuple[Any, ...],
        dy: Operand | None = None,
        *,
        allow_unused: bool = False,
        name: str | None = None,
    ) -> list[Variable]: ...
    def grad(self, y: Any, x: Any, dy: Any = None, *, allow_unused: bool = False, name: str | None = None) -> Any:
        """New variables: the gradient of `sum(y * dy)` with respect to `x`, a float variable or a list.

        `dy` is ones by default. The gradient is zeros where `y` does not depend on `x`. But an op's output that `y`
        was not computed from, such as a new slice of an input, is an error unless `allow_unused`.
        """
        return self._derivative(derivatives.grad, (y, x, dy), allow_unused, name)

    def jvp(self, y: Any, x: Any, dx: Any, *, allow_unused: bool = False, name: str | None = None) -> Any:
        """How `y` changes as `x` moves along `dx`: the Jacobian times `dx`. Each may be a list."""
        return self._derivative(derivatives.jvp, (y, x, dx), allow_unused, name)

    def hvp(self, y: VariableOrName, x: Any, dx: Any, *, allow_unused: bool = False, name: str | None = None) -> Any:
        """The Hessian of `sum(y)` with respect to `x`, times `dx`. `x` and `dx` may be lists."""
        return self._derivative(derivatives.hvp, (y, x, dx), allow_unused, name)

    def jacobian(
        self, y: VariableOrName, x: Any, *, batch_dims: int = 0, allow_unused: bool = False, name: str | None = None
    ) -> Any:
        """The derivative of each element of `y` by each of `x`, of shape `y.shape + x.shape[batch_dims:]`.

        The first `batch_dims` axes of `y` and `x` are examples. If one's `y` depends on another's `x`, running it is a
        `GradientError`.
        """
        return self._derivative(jacobians.jacobian, (y, x, batch_dims), allow_unused, name)

    def hessian(
        self, y: VariableOrName, x: Any, *, batch_dims: int = 0, allow_unused: bool = False, name: str | None = None
    ) -> Any:
        """The `jacobian` of the `jacobian`. A list `x` gives a list of rows of blocks."""
        return self._derivative(jacobians.hessian, (y, x, batch_dims), allow_unused, name)

    def laplacian(
        self, y: VariableOrName, x: Any, *, batch_dims: int = 0, allow_unused: bool = False, name: str | None = None
    ) -> Any:
        """The trace of the Hessian of each element of `y`, shaped as `y`. `batch_dims` is as for `jacobian`."""
        return self._derivative(jacobians.laplacian, (y, x, batch_dims), allow_unused, name)

    def vmap(self, fn: Callable[..., Any], in_axes: Any = 0, out_axes: Any = 0) -> Callable[..., Any]:
        """`fn`, a function of one example, as a function of many that computes all of them at once.

        `in_axes` says along which axis of each argument the examples lie, or is None for one that they share.
        `out_axes` says where they go in each result. Either may be one value for all, or a structure of them. `fn` is
        called once, to trace it, and may use outer variables. Each example draws its own random numbers.
        """
        return self._core.call_function(vmap.vmap, (fn, in_axes, out_axes), {}, None)  # type: ignore[no-any-return]

    def _derivative(self, build: Callable[..., Any], arguments: tuple[Any, ...], allow_unused: bool, name: Any) -> Any:
        @functools.wraps(build)
        def checked(sd: Builder, y: Any, x: Any, *more: Any) -> Any:
            if not shapes.as_flag(allow_unused, "allow_unused"):
                derivatives.require_used(sd, y, x, ", or pass allow_unused=True for zeros")
            return build(sd, y, x, *more)

        return self._core.call_function(checked, arguments, {}, name)

    def set_derivative(self, op: Op | str, bp: Op | str | None) -> None:
        """Differentiate `op` with `bp` in this graph from now on. `None` restores the default."""
        self._core.choose_derivative(registry.find_op(op), None if bp is None else registry.find_op(bp))

    def set_loss_variables(self, *losses: Any) -> None:
        """Choose the loss for `calculate_gradients`: the sum of all the elements of `losses`."""
        self._core.losses = [
            derivatives.float_variable(self, loss, "a loss") for loss in self._core.resolve_all(*losses)
        ]

    @property
    def loss_variables(self) -> list[Variable]:
        return list(self._core.losses)

    def calculate_gradients(self, feeds: Any, *wrt: Any, training: bool = False, check_finite: bool = False) -> Results:
        """The loss's gradients by name, with respect to any float variables, or else all trainable ones."""
        asked = flattened(wrt)
        return self.calculate_gradients_and_outputs(feeds, (), asked, training=training, check_finite=check_finite)[1]

    def calculate_gradients_and_outputs(
        self, feeds: Any, outputs: Any, wrt: Any = None, *, training: bool = False, check_finite: bool = False
    ) -> tuple[Results, Results]:
        """`(outputs, gradients)` from one run."""
        if not self._core.losses:
            raise GradientError("the graph has no loss; choose one with sd.set_loss_variables")
        shown = self._core.resolve_all(() if outputs is None else outputs)
        asked = self._core.resolve_wrt(() if wrt is None else wrt) or self.variables("variable")
        groups = (tuple(serial_of(variable) for variable in group) for group in (shown, asked, self._core.losses))

        def make() -> tuple[Runner, list[Variable]]:
            derivatives.require_used(self, self._core.losses, asked)
            gradients, unreached = derivatives.loss_gradients(self, self._core.losses, asked)
            # The loss is computed too, so that a bad feed is an error even if no gradient trips over it.
            return Runner(
                self._core, [*shown, *gradients, *self._core.losses], training=training, eager=False
            ), unreached

        runner, unreached = self._core.cached(
            (self._core.revision(), shapes.as_flag(training, "training"), *groups), make
        )
        labels = labels_if(check_finite, [*shown, *asked, *self._core.losses])
        if labels is not None:
            labels[len(shown) : len(shown) + len(asked)] = [f'the gradient of "{x.name}"' for x in asked]
        values = runner(feeds, checked=labels)
        derivatives.warn_of_unreached(unreached)
        pairs = list(zip((variable.name for variable in shown + asked), values, strict=False))
        return Results(pairs[: len(shown)]), Results(pairs[len(shown) :])
