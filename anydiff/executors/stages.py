"""Cutting a program where a shape depends on data. What follows a cut is planned once that shape is known."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from anydiff._profiling import KernelTime
from anydiff.executors.interpreter import Interpreter, NDArray
from anydiff.executors.jobs import Executable, Job, Stopwatch, finish
from anydiff.executors.program import Bindings, Program, Step, Value


def in_stages(job: Job, compile_job: Callable[[Job], Executable]) -> Executable:
    return _Staged(job, compile_job) if any(map(_is_cut, job.program.steps)) else compile_job(job)


def inner_runner(compile_job: Callable[[Job], Executable]) -> Callable[[Program, Sequence[NDArray]], list[NDArray]]:
    """For `Interpreter(run_inner=)`."""

    def run(program: Program, arrays: Sequence[NDArray]) -> list[NDArray]:
        if compile_job not in program.compiled:
            program.compiled[compile_job] = in_stages(Job(program, (), ()), compile_job)
        executable: Executable = program.compiled[compile_job]
        return executable.run(list(map(_plain, arrays)), {})

    return run


def _plain(array: NDArray) -> NDArray:
    return np.require(array, requirements=("C_CONTIGUOUS", "ALIGNED"))


def _is_cut(step: Step) -> bool:
    return step.finds_sizes and not step.bodies  # what a body finds stays inside it


@dataclass
class _Stage:
    program: Program
    executable: Executable
    cut: Step | None  # runs after it


class _Staged:
    def __init__(self, job: Job, compile_job: Callable[[Job], Executable]) -> None:
        self._job, self._stages = job, list[_Stage]()
        self._run_inner = inner_runner(compile_job)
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
            self._stages.insert(0, _Stage(program, compile_job(Job(program, (), ())), cut))
            needed |= inputs

    def run(self, feeds: Sequence[NDArray], sizes: Bindings) -> list[NDArray]:
        interpreter = Interpreter(sizes, run_inner=self._run_inner)
        return finish(self._job, self._outputs(feeds, interpreter, lambda stage, *given: stage.run(*given)))

    def profile(self, feeds: Sequence[NDArray], sizes: Bindings) -> list[KernelTime]:
        stopwatch, times = Stopwatch(sizes, run_inner=self._run_inner), list[KernelTime]()

        def run(stage: Executable, arrays: Sequence[NDArray], known: Bindings) -> list[NDArray]:
            times.extend(stage.profile(arrays, known))
            return stage.run(arrays, known)

        self._outputs(feeds, stopwatch, run)
        return times + stopwatch.times()

    def _outputs(self, feeds: Sequence[NDArray], interpreter: Interpreter, run: Callable[..., Any]) -> list[NDArray]:
        arrays = dict(zip(self._job.program.inputs, [*feeds, *self._job.stored], strict=True))

        def arrays_of(values: Sequence[Value]) -> list[NDArray]:
            return [_plain(arrays[value] if value.constant is None else value.constant) for value in values]

        for stage in self._stages:
            if stage.program.steps:
                results = run(stage.executable, arrays_of(stage.program.inputs), dict(interpreter.sizes))
                arrays.update(zip(stage.program.outputs, results, strict=True))
            if stage.cut is not None:
                results = interpreter.run_step(stage.cut, arrays_of(stage.cut.inputs))
                arrays.update(zip(stage.cut.outputs, results, strict=True))
        return arrays_of(self._job.program.outputs)

    def explain(self, sizes: Bindings) -> str:
        cuts = ", ".join(f'"{stage.cut.origin.name}"' for stage in self._stages if stage.cut)
        first = self._stages[0].executable.explain(sizes)
        return f"{first}\n\nThe rest is planned after {cuts}, whose shapes depend on data."
