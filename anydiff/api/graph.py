"""The front door: a graph of named variables that can be run, differentiated and trained."""

from __future__ import annotations

import functools
import io
import secrets
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, KeysView, Mapping, Sequence, ValuesView
from contextlib import contextmanager
from copy import deepcopy
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, get_args, overload

import numpy as np

from anydiff.api.copying import copy_into
from anydiff.executors.choice import check_executor
from anydiff.executors.interpreter import NDArray
from anydiff.init import _Scaled as Scaled
from anydiff.ir import (
    ArgumentError,
    Builder,
    DTypeError,
    DTypeLike,
    Op,
    Operand,
    Variable,
    dtypes,
    printer,
    registry,
    shapes,
)
from anydiff.ir.node import Node, free_variables, upstream
from anydiff.ir.types import TensorType
from anydiff.ir.variable import Kind
from anydiff.runtime import storage as _storage
from anydiff.runtime.fans import Unscaled
from anydiff.runtime.feeds import placeholder_type
from anydiff.runtime.running import CompiledFunction, Results, Runner, key_base
from anydiff.support import forking
from anydiff.support.errors import Error, GradientError, SignatureError, UnknownNameError
from anydiff.support.files import PathLike
from anydiff.support.forking import Protects, fork_safe_lock
from anydiff.support.locks import Result, ValueLock
from anydiff.support.source import user_line
from anydiff.training import evaluating, fitting
from anydiff.training.history import History
from anydiff.training.listeners import is_best_figure
from anydiff.training.step import TrainStep
from anydiff.training.updater import Updater
from anydiff.transforms import derivatives as transforms
from anydiff.transforms import driver
from anydiff.transforms import substitution as _substitution

if TYPE_CHECKING:
    from anydiff.executors.cupy import Gpu

_MOST_CACHED_RUNNERS = 32

VariableOrName = Variable | str


class _Steps(dict[str, TrainStep]):
    def __missing__(self, name: str) -> TrainStep:
        raise UnknownNameError(f"no step is named {name!r}; the steps are: {', '.join(self) or 'none'}")


class Graph(Builder):
    """A static graph of named variables.

    `executor` is "numpy", "native" (generated C), "cupy" (a GPU) or "auto" (the CPU). `seed` fixes initial
    values and random draws; by default it is fresh, and `sd.seed` tells it. `dtype` is that of placeholders
    and stored values that are given no other. Setting `sd.tf32` lets a GPU round the
    operands of float32 products to 10 bits.
    """

    tf32 = False

    def __init__(self, seed: int | None = None, executor: str = "auto", *, dtype: DTypeLike = "float32") -> None:
        super().__init__()
        self._dtype = dtypes.as_dtype(dtype)
        if not dtypes.is_float(self._dtype):
            raise DTypeError(f"a graph's dtype must be a float, not {self._dtype}")
        if seed is not None and (not shapes.is_int(seed) or seed < 0):
            raise ArgumentError(f"seed must be an integer of at least 0, not {seed!r}")
        self._seed = secrets.randbits(63) if seed is None else int(seed)
        self._values = ValueLock()
        self._gpu: Gpu | None = None  # once the executor has been "cupy"
        self.executor = executor
        self._writes = 0  # counts the changes of stored values that no step made
        self._runs = 0  # of those that drew random numbers
        self._runs_lock = fork_safe_lock(self, "_runs_lock", Protects.BOOKKEEPING)
        self._forks = len(forking.lineage)  # those before it was made
        self._unscaled = Unscaled()
        self._reusing = False
        self._losses: list[Variable] = []
        self._outputs: list[Variable] = []
        self._steps: dict[str, TrainStep] = _Steps()
        self._runners: OrderedDict[Hashable, Any] = OrderedDict()
        self._edits = 0  # counts the changes that outdate a gradient built earlier
        self._seen_revision = registry.derivative_revision

    @property
    def seed(self) -> int:
        return self._seed

    @property
    def dtype(self) -> dtypes.DType:
        return self._dtype

    @property
    def executor(self) -> str:
        return self._executor

    @executor.setter
    def executor(self, executor: str) -> None:
        if check_executor(executor) == "cupy" and self._gpu is None:
            from anydiff.executors.cupy import Gpu

            self._gpu = Gpu()
        self._executor = executor

    def _on_host(self, action: Callable[..., Result], *args: Any, arrays: Any = None) -> Result:
        """Call `action` while no step runs, with the stored `arrays`, or all, brought back from the GPU."""

        def with_values() -> Result:
            if self._gpu is not None:
                self._gpu.mirror.update_host(arrays)
            return action(*args)

        return self._values.reading(with_values)

    # Variables

    def placeholder(self, name: str, shape: Any, dtype: DTypeLike | None = None) -> Variable:
        """A value fed at run time. A dim is an int, a name such as "batch", or `None` or -1 if unknown."""
        with self._declaring("placeholder", name):
            return self._add_leaf(
                name, "placeholder", placeholder_type(shape, self._dtype if dtype is None else dtype), None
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
        return self._stored("variable", name, value, shape, dtype, init)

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
        return self._stored("state", name, value, shape, dtype, init)

    def constant(self, name: str, value: Any, dtype: DTypeLike | None = None) -> Variable:
        """A named value that no step changes."""
        if self._frame.visible[-1] is not self._root:  # an op's body has no names
            return self.as_variable(value, dtype)
        return self._stored("constant", name, value, None, dtype, None)

    def _stored(self, kind: Kind, name: str, value: Any, shape: Any, dtype: DTypeLike | None, init: Any) -> Variable:
        with self._declaring(kind, name):
            full_name = self._names.scoped(name)
            existing = self._names.get(full_name)
            if self._reusing and kind != "constant" and existing is not None:
                return _storage.reused(existing, kind, value, shape, dtype)
            generator = functools.partial(np.random.default_rng, key_base(self._seed, f"init/{full_name}"))
            array = _storage.initial_value(
                value, shape, dtype, init, trainable=kind == "variable", default=self._dtype, make_generator=generator
            )
            if kind == "variable" and not dtypes.is_float(array.dtype):
                raise DTypeError(f"a trainable variable must be float, not {array.dtype}; use sd.state or dtype=")
            variable = self._add_leaf(name, kind, TensorType(array.dtype, array.shape), array)
            if isinstance(init, Scaled) and init.in_axis is None and array.ndim > 1:
                self._unscaled.add(variable, lambda fans: init._drawn(array.shape, generator(), fans))
            return variable

    def _applied(self, node: Node) -> None:
        self._unscaled.see(node)

    @contextmanager
    def _declaring(self, kind: Kind, name: str) -> Iterator[None]:
        with self._build_lock:
            try:
                if self._frame.visible[-1] is not self._root:
                    raise ArgumentError("it cannot be made inside an op's body; pass it in as an input")
                yield
            except Error as error:
                raise error._locate(f'{kind} "{self._names.prefix}{name}"', source=user_line()) from None

    def _add_leaf(self, name: str, kind: Kind, type_: TensorType, array: NDArray | None) -> Variable:
        variable = Variable(self, self._names.scoped(name), kind, type_, self._root)
        variable._array, variable._source = array, user_line()
        self._names.add(variable)
        return variable

    @contextmanager
    def name_scope(self, scope: str, reuse: bool = False) -> Iterator[None]:
        """Prefix new names with `scope/`. With `reuse`, `var` and `state` return what already has the name."""
        outer = self._names.prefix, self._reusing
        self._names.prefix, self._reusing = f"{self._names.scoped(scope)}/", reuse or self._reusing
        try:
            yield
        finally:
            self._names.prefix, self._reusing = outer

    def __getitem__(self, name: VariableOrName) -> Variable:
        return self._own(name)

    def __contains__(self, name: object) -> bool:
        if isinstance(name, Variable):
            return self._names.holds(name)
        return isinstance(name, str) and self._names.get(name) is not None

    def __iter__(self) -> Iterator[str]:
        return iter([variable.name for variable in self._names])

    def variables(
        self, kind: str | None = None, *, scope: str | None = None, upstream_of: Any = None
    ) -> list[Variable]:
        """The named variables in order of creation: of one `kind`, in a `scope`, or that others are computed from."""
        shapes.require_choice(kind, "kind", None, *get_args(Kind))
        if not isinstance(scope, str | None):
            raise ArgumentError(f"scope must be a string, not {scope!r:.60}")
        prefix = "" if scope is None else f"{scope.rstrip('/')}/"
        found = [v for v in self._names if kind in (None, v.kind) and v.name.startswith(prefix)]
        if upstream_of is None:
            return found
        ends = self._all(upstream_of)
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
        return list(self._outputs)

    @outputs.setter
    def outputs(self, outputs: Any) -> None:
        listed = _flattened([() if outputs is None else outputs])
        self._outputs = self._outputs_asked(listed) if listed else []

    def ops(self) -> list[Node]:
        """The graph's nodes in topological order, each with `.op`, `.inputs`, `.outputs` and `.attributes`."""
        return list(self._nodes)

    def summary(self) -> str:
        """A table of the variables, as text."""
        return printer.summary(self._names, len(self._nodes), self._losses)

    def _all(self, *variables: Any) -> list[Variable]:
        """The variables meant by arguments that are each a variable, a name, or a list of them."""
        return [self._resolve(variable) for variable in _flattened(variables)]

    # Stored values

    def _read(self, variable: Variable) -> NDArray:
        array = _storage.stored_array(variable)
        return self._on_host(np.array, array, arrays=[array])

    def _write(self, variable: Variable, value: Any) -> None:
        self._store({variable: _storage.new_value(variable, value)})

    def _store(self, arrays: Mapping[Variable, NDArray]) -> None:
        self._writes += bool(arrays)
        self._values.writing(self._store_now, arrays)

    def _store_now(self, arrays: Mapping[Variable, NDArray]) -> None:
        _storage.store(arrays)
        if self._gpu is not None:
            self._gpu.mirror.changed_on_host(map(_storage.stored_array, arrays))

    def set_values(self, mapping: Mapping[Any, Any], strict: bool = True) -> _storage.Mismatches:
        """Set many stored values, all or nothing.

        With `strict`, every name must be known, and all trainable variables and states must be given, but a step's own.
        Without it, those that match are set, and the `missing` and `unknown` names are returned.
        """
        of_steps = {state for step in self._steps.values() for state in step._own_states}
        stored = (v for v in self._names if v.kind in ("variable", "state") and not v._is_fixed)
        required = [variable for variable in stored if variable not in of_steps and not is_best_figure(variable)]
        arrays, mismatches = _storage.checked_values(self, mapping, required, strict)
        self._store(arrays)
        return mismatches

    def convert_to_constant(self, variable: VariableOrName) -> Variable:
        """Freeze a stored variable: no step changes it from now on."""
        return self._convert(self._own(variable), "constant")

    def convert_to_variable(self, variable: VariableOrName) -> Variable:
        """Make a stored float value trainable."""
        return self._convert(transforms.float_variable(self, variable, "a trainable variable"), "variable")

    def _convert(self, variable: Variable, kind: Kind) -> Variable:
        if variable._array is None or variable._is_literal:
            raise ArgumentError(f'"{variable.name}" is not a named, stored value, so it cannot become a {kind}')
        if variable._is_fixed and kind != "constant":
            raise ArgumentError(f'the value of "{variable.name}" was built into the graph on import')
        variable._kind = kind
        self._runners.clear()  # a frozen batch norm works otherwise
        self._edits += 1
        return variable

    def substitute(self, outputs: Any, replacements: Mapping[Any, Any]) -> Any:
        """Copies of `outputs` (one, or a list) computed from `{old: new}` replacements.

        All other stored values are shared, and so are random draws. A replacement must have the
        old variable's shape, except along named and unknown dims.
        """

        def substitute(sd: Builder, outputs: Any) -> list[Variable]:
            shapes.require_mapping(replacements, "replacements")
            return _substitution.substitute(sd, self._all(outputs), replacements)

        copies = self._call_function(substitute, (outputs,), {}, None)
        return copies[0] if isinstance(outputs, Variable | str) else copies

    def copy(self) -> Graph:
        """A graph with the same variables, values, losses, steps and random state, sharing nothing."""
        new = Graph(self._seed, self._executor, dtype=self._dtype)
        with self._build_lock:
            self._on_host(copy_into, new, self)
        return new

    def __deepcopy__(self, memo: dict[int, Any]) -> Graph:
        return self.copy()

    def __copy__(self) -> Graph:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        from anydiff.serialization import saving  # slow to import

        file = io.BytesIO()
        with self._build_lock:
            self._on_host(saving.write, self, file)
        return saving.read, (io.BytesIO(file.getvalue()), self._executor), {"tf32": self.tf32}

    def _deep_copy_of(self, variable: Variable, memo: dict[int, Any]) -> Variable:
        twin = deepcopy(self, memo)
        if variable._is_literal:
            return twin._literal(_storage.stored_array(variable))
        return twin.training if variable is self.training else twin[variable.name]

    # Running

    def output(self, feeds: Any, *outputs: Any, training: bool = False, on_device: bool = False) -> Results:
        """The values of `outputs`, by name. Only the placeholders that they need must be fed.

        With `on_device`, a GPU's results stay there, as CuPy arrays.
        """
        variables = self._outputs_asked(outputs)
        key = ("output", shapes.as_flag(training, "training"), *(variable._serial for variable in variables))
        runner = self._cached(key, lambda: Runner(self, variables, training=training, eager=False))
        return Results(zip([variable.name for variable in variables], runner(feeds, on_device), strict=True))

    def compile(self, *outputs: Any, training: bool = False) -> CompiledFunction:
        """A function from feeds to what `output` gives, with the least overhead."""
        return CompiledFunction(self, self._outputs_asked(outputs), shapes.as_flag(training, "training"))

    def _outputs_asked(self, outputs: Sequence[Any]) -> list[Variable]:
        variables = [self._own(variable) for variable in _flattened(outputs)]
        if not variables:
            raise ArgumentError("name at least one output")
        for variable in variables:
            if variable._frame not in (None, self._root):
                raise ArgumentError(f'"{variable.name}" is inside a body, where it has no single value to return')
        return variables

    def _cached(self, key: Hashable, make: Callable[[], Any]) -> Any:
        with self._build_lock:
            self._runners[key] = self._runners.pop(key, None) or make()
            if len(self._runners) > _MOST_CACHED_RUNNERS:
                self._runners.popitem(last=False)
            return self._runners[key]

    def _next_key(self) -> int:
        with self._runs_lock:  # not the build lock: whoever holds that may be waiting for this run to end
            self._runs += 1
            # Each process that has been forked with the graph draws its own numbers.
            return key_base(self._seed, "/".join(["runs", *map(str, forking.lineage[self._forks :])])) + self._runs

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
        return self._derivative(transforms.grad, (y, x, dy), allow_unused, name)

    def jvp(self, y: Any, x: Any, dx: Any, *, allow_unused: bool = False, name: str | None = None) -> Any:
        """How `y` changes as `x` moves along `dx`: the Jacobian times `dx`. Each may be a list."""
        return self._derivative(transforms.jvp, (y, x, dx), allow_unused, name)

    def hvp(self, y: VariableOrName, x: Any, dx: Any, *, allow_unused: bool = False, name: str | None = None) -> Any:
        """The Hessian of `sum(y)` with respect to `x`, times `dx`. `x` and `dx` may be lists."""
        return self._derivative(transforms.hvp, (y, x, dx), allow_unused, name)

    def jacobian(self, y: VariableOrName, x: Any, *, allow_unused: bool = False, name: str | None = None) -> Any:
        """The derivative of each element of `y` by each of `x`, of shape `y.shape + x.shape`."""
        return self._derivative(transforms.jacobian, (y, x), allow_unused, name)

    def hessian(self, y: VariableOrName, x: Any, *, allow_unused: bool = False, name: str | None = None) -> Any:
        """The second derivatives, of shape `y.shape + x.shape + x.shape`. A list `x` gives a list of rows of blocks."""
        return self._derivative(transforms.hessian, (y, x), allow_unused, name)

    def _derivative(self, build: Callable[..., Any], arguments: tuple[Any, ...], allow_unused: bool, name: Any) -> Any:
        @functools.wraps(build)
        def checked(sd: Builder, y: Any, x: Any, *more: Any) -> Any:
            if not shapes.as_flag(allow_unused, "allow_unused"):
                transforms.require_used(sd, y, x, ", or pass allow_unused=True for zeros")
            return build(sd, y, x, *more)

        return self._call_function(checked, arguments, {}, name)

    def _backpropagate(
        self, seeds: Sequence[tuple[Variable, Variable]], wrt: Sequence[Variable]
    ) -> list[Variable | None]:
        self._revision()
        return driver.backpropagate(self, seeds, wrt)

    def set_derivative(self, op: Op | str, bp: Op | str | None) -> None:
        """Differentiate `op` with `bp` in this graph from now on. `None` restores the default."""
        forward, rule = registry.find_op(op), None if bp is None else registry.find_op(bp)
        if rule is not None and rule._forward is not forward:
            declared = "is not a derivative op" if rule._forward is None else f"is declared for {rule._forward!r}"
            raise SignatureError(f"{rule.name} cannot be the derivative of {forward!r}: it {declared}")
        with self._build_lock:
            self._derivatives = {op: r for op, r in self._derivatives.items() if forward not in (op, op._original)}
            self._derivatives.update({} if rule is None else {forward: rule})
            self._forget_derivatives()

    def _forget_derivatives(self) -> None:
        self._bodies = {key: body for key, body in self._bodies.items() if not body.holds_derivatives}
        self._edits += 1

    def _revision(self) -> int:
        """Changes whenever a gradient built earlier could differ from one built now."""
        if self._seen_revision != registry.derivative_revision:
            self._seen_revision = registry.derivative_revision
            self._forget_derivatives()
        return self._edits

    def set_loss_variables(self, *losses: Any) -> None:
        """Choose the loss for `calculate_gradients`: the sum of all the elements of `losses`."""
        self._losses = [transforms.float_variable(self, loss, "a loss") for loss in self._all(*losses)]

    @property
    def loss_variables(self) -> list[Variable]:
        return list(self._losses)

    def calculate_gradients(self, feeds: Any, *wrt: Any, training: bool = False) -> Results:
        """The loss's gradients by name, with respect to any float variables, or else all trainable ones."""
        return self.calculate_gradients_and_outputs(feeds, (), self._all(*wrt), training=training)[1]

    def calculate_gradients_and_outputs(
        self, feeds: Any, outputs: Any, wrt: Any = None, *, training: bool = False
    ) -> tuple[Results, Results]:
        """`(outputs, gradients)` from one run."""
        if not self._losses:
            raise GradientError("the graph has no loss; choose one with sd.set_loss_variables")
        shown = self._all(() if outputs is None else outputs)
        asked = self._all(() if wrt is None else wrt) or self.variables("variable")
        groups = (tuple(variable._serial for variable in group) for group in (shown, asked, self._losses))

        def make() -> tuple[Runner, list[Variable]]:
            transforms.require_used(self, self._losses, asked)
            gradients, unreached = transforms.loss_gradients(self, self._losses, asked)
            # The loss is computed too, so that a bad feed is an error even if no gradient trips over it.
            return Runner(self, [*shown, *gradients, *self._losses], training=training, eager=False), unreached

        runner, unreached = self._cached((self._revision(), shapes.as_flag(training, "training"), *groups), make)
        values = runner(feeds)
        transforms.warn_of_unreached(unreached)
        names = [variable.name for variable in shown + asked]
        pairs = list(zip(names, values, strict=False))
        return Results(pairs[: len(shown)]), Results(pairs[len(shown) :])

    # Training

    def train_step(
        self,
        loss: Any,
        updater: Updater,
        wrt: Any = None,
        outputs: Any = (),
        *,
        updates: Mapping[Any, Any] | None = None,
        name: str | None = None,
    ) -> TrainStep:
        """A function that runs forward, backward and `updater` as one compiled call.

        `wrt` defaults to every trainable variable that the loss depends on. `updates={state: new}`
        stores more, with `new` seeing the updated weights. The step keeps its moments and its
        counter as states under `<name>/`.
        """
        with self._transaction():
            try:
                step = TrainStep._create(self, loss, updater, wrt, outputs, updates or {}, name)
            except GradientError:
                raise  # it names the rule at fault
            except Error as error:
                raise self._located(error, "train_step", name or None, {"loss": loss}) from None
            self._steps[step.name] = step
            return step

    def fit(
        self,
        data: Any,
        updater: Updater | TrainStep | None = None,
        *,
        wrt: Any = None,
        epochs: int = 1,
        batch_size: int | None = None,
        shuffle: bool = True,
        validation: Any = None,
        listeners: Any = (),
        metrics: tuple[VariableOrName, VariableOrName] | None = None,
        progress: bool | None = None,
        distributed: Any = False,
        reduction: str | None = None,
    ) -> History:
        """Train on the loss variables for `epochs` more passes over `data`.

        `data` and `validation` are dicts of arrays, cut into batches of `batch_size` (by default, one batch),
        or iterables of feeds, or functions that return one. `metrics=(predictions, labels)` scores those on
        the validation data. A later call, with no updater or an equal one, carries on where the last stopped.
        With `distributed`, true or an MPI communicator, the ranks share each batch. `reduction`, "mean" or "sum",
        then promises that your kernel ops treat each example alone, so that a rank need run them on its share only.
        """
        team = fitting.Team()
        if distributed is not False and distributed is not None:
            from anydiff.training.distributed import Ranks

            team = Ranks(distributed, reduction)
        return fitting.fit(
            self,
            data,
            updater,
            wrt=wrt,
            epochs=epochs,
            batch_size=batch_size,
            shuffle=shuffle,
            validation=validation,
            listeners=listeners,
            metrics=metrics,
            progress=progress,
            team=team,
        )

    def evaluate(
        self,
        data: Any,
        predictions: VariableOrName | None = None,
        labels: VariableOrName | None = None,
        *,
        batch_size: int | None = None,
        kind: str | None = None,
        axis: int | None = -1,
        threshold: float | None = None,
        ignore_index: int | None = None,
    ) -> Any:
        """Score `predictions` against `labels`, a variable or a key of `data`, which is as for `fit`.

        Returns an `ad.Classification` or an `ad.Regression`, as `kind` says or else as the data suggest.
        By default the predictions are the one variable in `sd.outputs`, and the labels what they do not need.
        """
        options = {"kind": kind, "axis": axis, "threshold": threshold, "ignore_index": ignore_index}
        return evaluating.evaluate(self, data, predictions, labels, batch_size, **options)

    @property
    def steps(self) -> Mapping[str, TrainStep]:
        """The training steps by name."""
        return MappingProxyType(self._steps)

    # Files

    def save(self, path: PathLike) -> None:
        """Write the whole graph, with its values, steps and random state, for `ad.load`.

        If that fails, a file that was at `path` is left as it was.
        """
        with self._build_lock:
            from anydiff.serialization import saving  # slow to import

            self._on_host(saving.save, self, path)

    def to_onnx(
        self,
        path: PathLike | None = None,
        outputs: Any = None,
        opset: int | None = None,
        *,
        training: bool = False,
        external_data: bool | None = None,
    ) -> Any:
        """The `ModelProto` that computes `outputs` (by default `sd.outputs`), also written to `path` if one is given.

        `opset` is 18 by default. Weights go to `<path>.data` if `external_data`, and always beyond 2 GB.
        """
        from anydiff.serialization.onnx_export import export_graph  # slow to import

        if outputs is None and not self._outputs:
            raise ArgumentError("say what to export: pass outputs=, or set sd.outputs")
        variables = self._outputs_asked([self._outputs if outputs is None else outputs])
        arguments = self, path, variables, opset, shapes.as_flag(training, "training"), external_data
        with self._build_lock:
            return self._on_host(export_graph, *arguments)

    # Pictures

    def to_dot(self, outputs: Any = None) -> str:
        """The graph, or what `outputs` are computed from, in Graphviz's language."""
        from anydiff import pictures as _pictures

        return _pictures.to_dot(self, outputs)

    def to_svg(self, outputs: Any = None) -> str:
        """A picture of the graph, or of what `outputs` are computed from."""
        from anydiff import pictures as _pictures

        return _pictures.to_svg(self, outputs)

    def _repr_html_(self) -> str:
        from anydiff import pictures as _pictures

        return _pictures.to_html(self)

    def __repr__(self) -> str:
        return f"<Graph of {len(self._names)} variables and {len(self._nodes)} ops, executor {self._executor}>"


def _flattened(arguments: Sequence[Any]) -> list[Any]:
    several = (list, tuple, set, KeysView, ValuesView, Iterator)
    return [item for given in arguments for item in (given if isinstance(given, several) else [given])]
