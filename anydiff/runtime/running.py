"""Calling a part of a graph: from feeds, through an executor, to results."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Container, Mapping, Sequence
from copy import deepcopy
from typing import Any

import numpy as np

from anydiff.executors.choice import is_worth_compiling, make_executable
from anydiff.executors.interpreter import NDArray
from anydiff.executors.profiling import KernelTime, Profile
from anydiff.executors.program import Bindings, BodyOf, Program, flatten
from anydiff.executors.pruning import prune
from anydiff.executors.recomputation import is_repeatable
from anydiff.executors.requests import CompileRequest, Executable
from anydiff.ir import Variable, core, shapes
from anydiff.ir.node import Function, free_variables, upstream
from anydiff.ir.operands import host_array
from anydiff.ir.printer import printable
from anydiff.ir.variable import has_value, is_literal, serial_of, stored_array
from anydiff.runtime.blaming import blame, is_finite
from anydiff.runtime.feeds import about, bind_sizes, read_feeds, require_fed
from anydiff.runtime.graph_core import GraphCore
from anydiff.runtime.memory import WithinMemory
from anydiff.support.errors import NotFiniteError, UnknownNameError

_MAX_REMEMBERED_SHAPES = 256
_ASSUMED_SIZE = 32
_SHAPE, _NAME = map(operator.attrgetter, ("shape", "name"))


class Results(dict[Any, NDArray]):
    """Arrays by name. A variable works as a key too."""

    def __missing__(self, key: Any) -> NDArray:
        if isinstance(key, Variable):
            return self[key.name]
        raise UnknownNameError(f"no result is named {key!r}; the results are: {', '.join(self) or 'none'}")

    def __contains__(self, key: object) -> bool:
        return super().__contains__(key.name if isinstance(key, Variable) else key)

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401


def program_for(
    outputs: Sequence[Variable],
    training: bool,
    cut_at: Sequence[Variable] = (),
    fed: Container[Variable] = (),
    body_of: BodyOf = lambda node: node.body,
) -> tuple[Program, list[Variable]]:
    """The program for `outputs`, and its inputs: placeholders, then the random key, then stored variables.

    The stored variables in `fed` count as placeholders.
    """
    nodes = upstream(outputs, stop_at=set(cut_at))
    leaves = [v for v in free_variables(outputs, nodes) if not is_literal(v) and v is not v.graph.training]
    leaves += set(cut_at).difference(leaves)
    leaves.sort(key=lambda v: (has_value(v) and v not in fed, v is core(v.graph).run_key))
    return prune(flatten(Function(tuple(leaves), tuple(nodes), tuple(outputs)), training, body_of=body_of)), leaves


def _program_with(build: Any, rewrite: Callable[[Program], Program] | None, body_of: BodyOf) -> Program | None:
    """Ranks choose their bodies alone, so a loop in which they talk must stay as it is."""
    program: Program = build(body_of)[0]
    if rewrite is None:
        return program
    program = rewrite(program)
    return program if all(is_repeatable(x) for x in program.instructions if x.bodies) else None


def sizes_needed(program: Program) -> list[Any]:
    symbols = frozenset().union(*(instruction.symbols for instruction in program.instructions))
    return sorted((symbol for symbol in symbols if not symbol.from_data), key=lambda symbol: symbol.key)


class Runner:
    """Computes `outputs`, and then stores `updates`. With `eager`, "auto" compiles whatever the size."""

    def __init__(
        self,
        graph: GraphCore,
        outputs: Sequence[Variable],
        *,
        training: bool,
        eager: bool,
        updates: Mapping[Variable, Variable] | None = None,
        next_key: Callable[[], int] | None = None,
        rewrite: Callable[[Program], Program] | None = None,
        memory_limit: int | None = None,
        fed: frozenset[Variable] = frozenset(),
    ) -> None:
        updates = updates or {}
        for variable in fed.intersection(updates):
            raise about(variable, "the step changes it, so it cannot be fed; set its .value instead")
        options: dict[str, Any] = {"training": training, "eager": eager, "updates": updates, "rewrite": rewrite}
        self._fed, self._variants = fed, functools.partial(Runner, graph, outputs, memory_limit=memory_limit, **options)
        self._by_fed: dict[frozenset[Variable], Runner] = {}
        self._reshaped = [place for place, output in enumerate(outputs) if output in graph.any_rank]
        true_shapes = [graph.any_rank[outputs[place]][1] for place in self._reshaped]
        outputs = [*(graph.any_rank.get(output, [output])[0] for output in outputs), *true_shapes]
        build = functools.partial(program_for, [*outputs, *updates.values()], bool(training), list(updates), fed)
        (program, inputs), self._program_with = build(), functools.partial(_program_with, build, rewrite)
        program = rewrite(program) if rewrite else program
        stored = {v: array for v in inputs if (array := stored_array(v)) is not None and v not in fed}
        places = {variable: place for place, variable in enumerate(stored)}
        self._core = graph
        self._eager = eager
        self._outputs, self._inputs, self._training = outputs, inputs, bool(training)
        self._request = CompileRequest(
            program,
            list(stored.values()),
            [places[variable] for variable in updates],
            graph.values.lock.revision,
            memory_limit,
        )
        self._placeholders = [v for v in inputs if v not in stored and v is not graph.run_key]
        self._takes_key = len(self._placeholders) + len(stored) < len(inputs)
        key = program.inputs[len(self._placeholders)] if self._takes_key else None
        self._draws = any(key in instruction.inputs for instruction in program.instructions)
        self.next_key = next_key or graph.next_key
        self._needed_sizes = sizes_needed(program)
        self._lock = graph.values.lock.writing if updates else graph.values.lock.reading
        self._executables: dict[tuple[str, bool], Executable] = {}
        self._by_shapes: dict[Any, tuple[Executable, Bindings]] = {}
        self._latest: Bindings | None = None if self._needed_sizes else {}

    def __call__(self, feeds: Any, on_device: bool = False, checked: Sequence[str] | None = None) -> list[NDArray]:
        """With `checked`, which says what to call each output, one that is not finite is an error."""
        graph = self._core
        is_on_gpu = graph.executor == "cupy"
        arrays = read_feeds(graph.sd, feeds, is_on_gpu)
        if graph.defaults and (fed := frozenset(graph.defaults.intersection(arrays))) != self._fed:
            if fed not in self._by_fed:
                self._by_fed[fed] = self._variants(fed=fed, next_key=lambda: self.next_key())
            return self._by_fed[fed](arrays, on_device, checked)
        executable, sizes = self._prepared(arrays)
        self._latest = sizes
        run = executable.run_to_host if is_on_gpu and not on_device else executable.run  # type: ignore[attr-defined]
        in_order = [*map(arrays.get, self._placeholders)]
        results = self._lock(self._run, run, in_order, sizes)
        for place in reversed(self._reshaped):
            results[place] = results[place].reshape(results.pop().tolist())
        if checked is not None:
            self._require_finite(results, checked, in_order, sizes)
        return results

    def _require_finite(self, results: list[NDArray], labels: Sequence[str], fed: list[Any], sizes: Bindings) -> None:
        """`fed` ends with the run's key, so the same numbers are drawn again."""
        outputs = zip(self._outputs, labels, results, strict=True)
        if bad := {variable: label for variable, label, array in outputs if not is_finite(array)}:
            arrays = [*map(host_array, fed), *(leaf.value for leaf in self._inputs[len(fed) :])]
            error = blame(bad, dict(zip(self._inputs, arrays, strict=True)), sizes, training=self._training)
            first = next(iter(bad.values()))
            raise error or NotFiniteError(f"{first} is not finite, though it is in NumPy's order of summing")

    def _run(self, run: Callable[..., list[NDArray]], fed: list[NDArray], sizes: Bindings) -> list[NDArray]:
        if self._takes_key:
            fed.append(np.array(self.next_key() % 2**64 if self._draws else 0, np.uint64))
        if self._core.values.gpu is not None and self._core.executor != "cupy":
            self._take_over_from_gpu()
        return run(fed, sizes)

    def _take_over_from_gpu(self) -> None:
        if self._core.values.gpu is not None:
            self._core.values.gpu.mirror.update_host(self._request.stored)
            self._core.values.gpu.mirror.changed_on_host(self._request.stored[place] for place in self._request.updated)

    def _prepared(self, arrays: Mapping[Variable, NDArray]) -> tuple[Executable, Bindings]:
        key = self._core.executor, self._core.tf32, *map(serial_of, arrays), *map(_SHAPE, arrays.values())
        prepared = self._by_shapes.get(key)
        if prepared is None:
            require_fed(self._placeholders, arrays)
            sizes = bind_sizes(self._core.sd, {p: array.shape for p, array in arrays.items()}, self._needed_sizes)
            if len(self._by_shapes) >= _MAX_REMEMBERED_SHAPES:
                self._by_shapes.clear()
            prepared = self._by_shapes[key] = self._executable(sizes), sizes
        return prepared

    def _executable(self, sizes: Bindings) -> Executable:
        executor = self._core.executor
        if executor == "auto" and not self._eager and not is_worth_compiling(self._request.program, sizes):
            executor = "numpy"
        key, gpu = (executor, executor == "cupy" and bool(self._core.tf32)), self._core.values.gpu
        if key not in self._executables:
            make = functools.partial(make_executable, executor)
            if executor == "cupy" and gpu is not None:
                make = functools.partial(gpu.compile_request, tf32=key[1])
            self._executables[key] = WithinMemory(self._core.sd, self._request, make, self._program_with)
        return self._executables[key]

    def profile(self, feeds: Any, repeats: int) -> Profile:
        repeats = shapes.as_ints(repeats, 1, "repeats")[0]
        arrays = read_feeds(self._core.sd, feeds)
        executable, sizes = self._prepared(arrays)
        fed = [arrays[p] for p in self._placeholders] + [np.zeros((), np.uint64)] * self._takes_key

        def timed_runs() -> list[list[KernelTime]]:
            self._take_over_from_gpu()
            before = {place: np.array(self._request.stored[place]) for place in self._request.updated}
            runs = []
            for _ in range(repeats + 1):
                try:
                    runs.append(executable.profile(fed, sizes))
                finally:
                    for place, array in before.items():
                        self._request.stored[place][...] = array
                    if self._core.values.gpu is not None:
                        self._core.values.gpu.mirror.changed_on_host(self._request.stored[place] for place in before)
            return runs[1:]  # the first warms the caches

        alike = zip(*self._lock(timed_runs), strict=False)
        return Profile(times[0]._replace(seconds=float(np.median([t.seconds for t in times]))) for times in alike)

    def explain(self, feeds: Any) -> str:
        if feeds is not None:
            executable, sizes = self._prepared(read_feeds(self._core.sd, feeds))
            return executable.explain(sizes)
        if self._latest is not None:
            return self._executable(self._latest).explain(self._latest)
        sizes = dict.fromkeys(self._needed_sizes, _ASSUMED_SIZE)
        assumed = ", ".join(f"{printable(str(symbol))} = {size}" for symbol, size in sizes.items())
        return f"Nothing has been fed yet, so this assumes {assumed}.\n\n{self._executable(sizes).explain(sizes)}"


def labels_if(check_finite: bool, outputs: Sequence[Variable]) -> list[str] | None:
    return [f'"{output.name}"' for output in outputs] if shapes.as_flag(check_finite, "check_finite") else None


class CompiledFunction:
    """What `sd.compile` returns. Call it with feeds for a dict of arrays, like that of `sd.output`."""

    def __init__(
        self, graph: GraphCore, outputs: Sequence[Variable], training: bool, check_finite: bool, limit: int | None
    ) -> None:
        self._outputs, self._checked = outputs, labels_if(check_finite, outputs)
        self._core, self._edits, self._options = graph, graph.edits, (training, check_finite, limit)
        self._build = functools.partial(Runner, graph, outputs, training=training, eager=True, memory_limit=limit)
        self._built = self._build()

    @property
    def _runner(self) -> Runner:
        if self._edits != self._core.edits:  # a batch norm may have been frozen, or a matrix adapted
            self._built, self._edits = self._build(), self._core.edits
        return self._built

    def __call__(self, feeds: Any = None, *, on_device: bool = False) -> Results:
        arrays = self._runner(feeds, on_device, self._checked)
        return Results(zip(map(_NAME, self._outputs), arrays))  # noqa: B905 (a keyword is slow)

    def __deepcopy__(self, memo: dict[int, Any]) -> CompiledFunction:
        return _compiled(deepcopy(self._core.sd, memo), deepcopy(self._outputs, memo), *self._options)

    def __reduce__(self) -> tuple[Any, ...]:
        return _compiled, (self._core.sd, self._outputs, *self._options)

    def profile(self, feeds: Any = None, repeats: int = 10) -> Profile:
        """The time that each kernel takes."""
        return self._runner.profile(feeds, repeats)

    def explain(self, feeds: Any = None) -> str:
        """The kernels, buffers and memory for the shapes of `feeds`, or for those of the latest call."""
        return self._runner.explain(feeds)


def _compiled(sd: Any, outputs: Sequence[Variable], *options: Any) -> CompiledFunction:
    return CompiledFunction(core(sd), outputs, *options)
