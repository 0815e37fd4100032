"""Cutting a program where a shape depends on data. What follows a cut is planned once that shape is known."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from anydiff.executors.interpreter import Interpreter, NDArray
from anydiff.executors.jobs import Executable, Job, Stopwatch, finish
from anydiff.executors.profiling import KernelTime
from anydiff.executors.program import Bindings, Program, Step, Value
from anydiff.ir.printer import printable


@dataclass(frozen=True)
class Backend:
    """An executor that compiles. `compile_job` takes a job with no cut, and `xp` is the library of its arrays."""

    compile_job: Callable[[Job, Backend], Executable]
    xp: Any = np
    may_interpret: bool = False  # what cannot be compiled

    def plain(self, array: Any) -> Any:
        """The array as generated code takes it."""
        if self.xp is np:
            return np.require(array, requirements=("C_CONTIGUOUS", "ALIGNED"))
        return self.xp.asarray(array, order="C")

    def interpreter(self, sizes: Bindings, kind: type[Interpreter] = Interpreter) -> Any:
        """For the steps that have no generated form. On the host, it is quicker to interpret their bodies too."""
        return kind(sizes, xp=self.xp, run_inner=self._run_inner, compiles_bodies=self.xp is not np)

    def _run_inner(self, program: Program, arrays: Sequence[NDArray], sizes: Bindings) -> list[NDArray]:
        if self not in program.compiled:
            program.compiled[self] = in_stages(Job(program, (), ()), self)
        executable: Executable = program.compiled[self]
        return executable.run(list(map(self.plain, arrays)), sizes)


def in_stages(job: Job, backend: Backend) -> Executable:
    return _Staged(job, backend) if any(map(_is_cut, job.program.steps)) else backend.compile_job(job, backend)


def _is_cut(step: Step) -> bool:
    return step.finds_sizes and not step.bodies  # what a body finds stays inside it


@dataclass
class _Stage:
    program: Program
    executable: Executable
    cut: Step | None  # runs after it


class _Staged:
    def __init__(self, job: Job, backend: Backend) -> None:
        self._job, self._backend, self._stages = job, backend, list[_Stage]()
        steps = job.program.steps
        cuts = [place for place, step in enumerate(steps) if _is_cut(step)]
        needed = dict.fromkeys(job.program.outputs)
        for start, end in reversed(list(zip([0, *(cut + 1 for cut in cuts)], [*cuts, len(steps)], strict=True))):
            cut = steps[end] if end < len(steps) else None
            needed |= dict.fromkeys(cut.inputs if cut else ())
            made = {value for step in steps[start:end] for value in step.outputs}
            read = (value for step in steps[start:end] for value in step.inputs)
            inputs = dict.fromkeys(value for value in read if value not in made and value.constant is None)
            program = Program(tuple(inputs), steps[start:end], tuple(value for value in needed if value in made))
            self._stages.insert(0, _Stage(program, backend.compile_job(Job(program, (), ()), backend), cut))
            needed |= inputs

    def run(self, feeds: Sequence[NDArray], sizes: Bindings) -> list[NDArray]:
        return finish(
            self._job, self._outputs(feeds, self._backend.interpreter(sizes), lambda stage, *given: stage.run(*given))
        )

    def profile(self, feeds: Sequence[NDArray], sizes: Bindings) -> list[KernelTime]:
        stopwatch, times = self._backend.interpreter(sizes, Stopwatch), list[KernelTime]()

        def run(stage: Executable, arrays: Sequence[NDArray], known: Bindings) -> list[NDArray]:
            times.extend(stage.profile(arrays, known))
            return stage.run(arrays, known)

        self._outputs(feeds, stopwatch, run)
        return [*times, *stopwatch.times()]

    def _outputs(self, feeds: Sequence[NDArray], interpreter: Interpreter, run: Callable[..., Any]) -> list[NDArray]:
        arrays = dict(zip(self._job.program.inputs, [*feeds, *self._job.stored], strict=True))

        def arrays_of(values: Sequence[Value]) -> list[NDArray]:
            return [
                self._backend.plain(arrays[value] if value.constant is None else value.constant) for value in values
            ]

        for stage in self._stages:
            if stage.program.steps:
                results = run(stage.executable, arrays_of(stage.program.inputs), dict(interpreter.sizes))
                arrays.update(zip(stage.program.outputs, results, strict=True))
            if stage.cut is not None:
                results = interpreter.run_step(stage.cut, arrays_of(stage.cut.inputs))
                arrays.update(zip(stage.cut.outputs, results, strict=True))
        return arrays_of(self._job.program.outputs)

    def explain(self, sizes: Bindings) -> str:
        cuts = ", ".join(f'"{printable(stage.cut.origin.label)}"' for stage in self._stages if stage.cut)
        first = self._stages[0].executable.explain(sizes)
        return f"{first}\n\nThe rest is planned after {cuts}, whose shapes depend on data."
