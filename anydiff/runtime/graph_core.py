"""What a graph holds besides its nodes: stored values, settings, losses, and what has been compiled."""

from __future__ import annotations

import functools
import hashlib
import secrets
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, KeysView, Mapping, Sequence, ValuesView
from contextlib import contextmanager
from typing import Any, NamedTuple, Protocol

import numpy as np

from anydiff.executors.choice import check_executor
from anydiff.executors.interpreter import NDArray
from anydiff.ir import ArgumentError, Builder, DTypeError, DTypeLike, Op, Size, Variable, dtypes, registry, shapes
from anydiff.ir.building import Core
from anydiff.ir.names import matching, no_match
from anydiff.ir.node import Function, Node
from anydiff.ir.record import spec
from anydiff.ir.types import TensorType
from anydiff.ir.variable import Kind, frame_of, has_value, is_fixed, is_literal, set_kind
from anydiff.runtime import storage
from anydiff.runtime.fans import ScaledByFans, Unscaled
from anydiff.runtime.values import StoredValues
from anydiff.support import forking
from anydiff.support.errors import Error, SignatureError, UnknownNameError, located
from anydiff.support.files import PathLike
from anydiff.support.forking import Protects, fork_safe_lock
from anydiff.support.source import user_line
from anydiff.transforms import batching, driver

_MAX_CACHED_RUNNERS = 32


class StepExport(NamedTuple):
    """A training step as a function: its results, each stored value's next one, and whether it was skipped."""

    name: str
    results: Mapping[str, Variable]
    stored: Mapping[Variable, Variable]
    skipped: Variable
    key_base: int
    counter: Variable
    start: PathLike | None  # where the stored values' present ones go, if not into the step's own file


class Files(Protocol):
    """What training needs of `serialization`, which comes after it in the order of imports."""

    def save(self, path: PathLike) -> None: ...

    def load(self, path: PathLike) -> Any:
        """Another graph."""

    def export_step(self, step: StepExport, path: PathLike | None, opset: int | None, external: bool | None) -> Any: ...


class _Steps(dict[str, Any]):
    def __missing__(self, name: str) -> Any:
        raise UnknownNameError(f"no step is named {name!r}; the steps are: {', '.join(self) or 'none'}")


@functools.lru_cache(256)
def key_base(seed: int, owner: str) -> int:
    """Where the keys of one sequence of runs begin. Run n draws with the key `base + n`."""
    return int.from_bytes(hashlib.blake2b(f"{seed}/{owner}".encode(errors="replace"), digest_size=8).digest(), "little")


class GraphCore(Core):
    files: Files  # `Graph` sets it

    def __init__(self, sd: Builder, seed: int | None, executor: str, dtype: DTypeLike) -> None:
        super().__init__(sd)
        self.dtype = dtypes.as_dtype(dtype)
        if not dtypes.is_float(self.dtype):
            raise DTypeError(f"a graph's dtype must be a float, not {self.dtype}")
        if seed is not None and (not shapes.is_int(seed) or seed < 0):
            raise ArgumentError(f"seed must be an integer of at least 0, not {seed!r}")
        self.seed = secrets.randbits(63) if seed is None else int(seed)
        self.values = StoredValues()
        self.tf32 = False
        self.choose_executor(executor)
        self.runs = 0  # of those that drew random numbers
        self.forks = len(forking.lineage)  # those before it was made
        self.reusing = False  # whether `var` and `state` return what already has the name
        self.losses: list[Variable] = []
        self.outputs: list[Variable] = []
        self.defaults: set[Variable] = set()  # stored values that a feed may replace for one run, as in ONNX
        self.any_rank: dict[Variable, tuple[Variable, Variable]] = {}  # an imported output's values and true shape
        self.steps: dict[str, Any] = _Steps()  # `training` owns them
        self.edits = 0  # counts the changes that outdate a gradient built earlier
        self._runs_lock = fork_safe_lock(self, "_runs_lock", Protects.BOOKKEEPING)
        self.unscaled = Unscaled()
        self._runners: OrderedDict[Hashable, Any] = OrderedDict()
        self._seen_revision = registry.derivative_revision

    def choose_executor(self, executor: str) -> None:
        if check_executor(executor) == "cupy":
            self.values.use_gpu()
        self.executor = executor

    # Variables

    @contextmanager
    def declaring(self, kind: Kind, name: str) -> Iterator[None]:
        with self.build_lock:
            try:
                if self.frame.visible[-1] is not self.root:
                    raise ArgumentError("it cannot be made inside an op's body; pass it in as an input")
                yield
            except Error as error:
                raise located(error, f'{kind} "{self.names.prefix}{name}"', source=user_line()) from None

    def add_leaf(self, name: str, kind: Kind, type_: TensorType, array: NDArray | None) -> Variable:
        variable = Variable(self.sd, self.names.scoped(name), kind, type_, self.root, array=array, source=user_line())
        self.names.add(variable)
        return variable

    def add_stored(self, kind: Kind, name: str, value: Any, shape: Any, dtype: DTypeLike | None, init: Any) -> Variable:
        with self.declaring(kind, name):
            full_name = self.names.scoped(name)
            existing = self.names.get(full_name)
            if self.reusing and kind != "constant" and existing is not None:
                return storage.reused(existing, kind, value, shape, dtype)
            seed = key_base(self.seed, f"init/{full_name}")
            generator = functools.partial(np.random.default_rng, seed)
            array = storage.initial_value(
                value, shape, dtype, init, trainable=kind == "variable", default=self.dtype, make_generator=generator
            )
            if kind == "variable" and not dtypes.is_float(array.dtype):
                raise DTypeError(f"a trainable variable must be float, not {array.dtype}; use sd.state or dtype=")
            variable = self.add_leaf(name, kind, TensorType(array.dtype, array.shape), array)
            if isinstance(init, ScaledByFans) and init.in_axis is None and array.ndim > 1:
                self.unscaled.add(variable, init, seed)
            return variable

    def applied(self, node: Node) -> None:
        self.unscaled.see(node)

    def read(self, variable: Variable) -> NDArray:
        return self.values.read(variable)

    def write(self, variable: Variable, value: Any) -> None:
        self.values.write({variable: value})

    def convert(self, variable: Variable, kind: Kind) -> Variable:
        if not has_value(variable) or is_literal(variable):
            raise ArgumentError(f'"{variable.name}" is not a named, stored value, so it cannot become a {kind}')
        if is_fixed(variable) and kind != "constant":
            raise ArgumentError(f'the value of "{variable.name}" was built into the graph on import')
        if variable.kind == "variable" and kind == "constant":
            self.names.frozen.add(variable)
        set_kind(variable, kind)
        self.outdate()  # a frozen batch norm works otherwise
        return variable

    def outdate(self) -> None:
        """Have all that was compiled be built again."""
        self._runners.clear()
        self.edits += 1

    def resolve_wrt(self, wrt: Any) -> list[Variable]:
        """`resolve_all`, in which text that is no variable's name is a scope or a pattern of trainable variables."""
        found = []
        for item in flattened([wrt]):
            if not isinstance(item, str) or self.names.get(item) is not None:
                found.append(self.resolve(item))
                continue
            weights = [variable for variable in self.names if variable.kind == "variable"]
            if not (matches := matching(item, weights)):
                raise no_match(item, "trainable variable", weights)
            found += matches
        return found

    def resolve_all(self, *variables: Any) -> list[Variable]:
        """The variables meant by arguments that are each a variable, a name, or a list of them."""
        return [self.resolve(variable) for variable in flattened(variables)]

    # Running

    def outputs_asked(self, outputs: Sequence[Any]) -> list[Variable]:
        variables = [self.own(variable) for variable in flattened(outputs)]
        if not variables:
            raise ArgumentError("name at least one output")
        for variable in variables:
            if frame_of(variable) not in (None, self.root):
                raise ArgumentError(f'"{variable.name}" is inside a body, where it has no single value to return')
        return variables

    def cached(self, key: Hashable, make: Callable[[], Any]) -> Any:
        with self.build_lock:
            self._runners[key] = self._runners.pop(key, None) or make()
            if len(self._runners) > _MAX_CACHED_RUNNERS:
                self._runners.popitem(last=False)
            return self._runners[key]

    def next_key(self) -> int:
        with self._runs_lock:  # not the build lock: whoever holds that may be waiting for this run to end
            self.runs += 1
            return self.first_key("runs") + self.runs

    def first_key(self, owner: str) -> int:
        """Each process that has been forked with the graph draws its own numbers."""
        return key_base(self.seed, "/".join([owner, *map(str, forking.lineage[self.forks :])]))

    # Derivatives

    def backpropagate(
        self, seeds: Sequence[tuple[Variable, Variable]], wrt: Sequence[Variable]
    ) -> list[Variable | None]:
        self.revision()
        return driver.backpropagate(self.sd, seeds, wrt)

    def batch(
        self, function: Function, operands: Sequence[Variable], mapped: Sequence[bool], size: Size
    ) -> list[Variable]:
        return batching.batch(self.sd, function, operands, mapped, size)

    def choose_derivative(self, forward: Op, rule: Op | None) -> None:
        if rule is not None and (declared := spec(rule).forward) is not forward:
            reason = "is not a derivative op" if declared is None else f"is declared for {declared!r}"
            raise SignatureError(f"{rule.name} cannot be the derivative of {forward!r}: it {reason}")
        with self.build_lock:
            self.derivatives = {op: r for op, r in self.derivatives.items() if forward not in (op, spec(op).original)}
            self.derivatives.update({} if rule is None else {forward: rule})
            self._forget_derivatives()

    def _forget_derivatives(self) -> None:
        self.bodies = {key: body for key, body in self.bodies.items() if not body.holds_derivatives}
        self.edits += 1

    def revision(self) -> int:
        """Changes whenever a gradient built earlier could differ from one built now."""
        if self._seen_revision != registry.derivative_revision:
            self._seen_revision = registry.derivative_revision
            self._forget_derivatives()
        return self.edits


def flattened(arguments: Sequence[Any]) -> list[Any]:
    several = (list, tuple, set, KeysView, ValuesView, Iterator)
    return [item for given in arguments for item in (given if isinstance(given, several) else [given])]
