"""Graph breaks, where a shape depends on data. The stage after a break is planned once that shape is known."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from anydiff.executors.interpreter import Interpreter, NDArray
from anydiff.executors.profiling import KernelTime
from anydiff.executors.program import Bindings, Instruction, Program, Value
from anydiff.executors.requests import CompileRequest, Executable, Stopwatch, finish
from anydiff.ir.printer import printable


@dataclass(frozen=True)
class Backend:
    """An executor that compiles. `compile_request` needs a program with no graph break. `xp` is its array library."""

    compile_request: Callable[[CompileRequest, Backend], Executable]
    xp: Any = np
    may_interpret: bool = False  # what cannot be compiled

    def plain(self, array: Any) -> Any:
        """The array as generated code takes it."""
        if self.xp is np:
            return np.require(array, requirements=("C_CONTIGUOUS", "ALIGNED"))
        return self.xp.asarray(array, order="C")

    def interpreter(self, sizes: Bindings, kind: type[Interpreter] = Interpreter) -> Any:
        """For instructions with no generated form. On the host, it is quicker to interpret their bodies too."""
        return kind(sizes, xp=self.xp, run_inner=self._run_inner, compiles_bodies=self.xp is not np)

    def _run_inner(self, program: Program, arrays: Sequence[NDArray], sizes: Bindings) -> list[NDArray]:
        if self not in program.compiled:
            program.compiled[self] = in_stages(CompileRequest(program, (), ()), self)
        executable: Executable = program.compiled[self]
        return executable.run(list(map(self.plain, arrays)), sizes)


def in_stages(request: CompileRequest, backend: Backend) -> Executable:
    return (
        _Staged(request, backend)
        if any(map(_is_graph_break, request.program.instructions))
        else backend.compile_request(request, backend)
    )


def _is_graph_break(instruction: Instruction) -> bool:
    return instruction.finds_sizes and not instruction.bodies  # what a body finds stays inside it


@dataclass
class _Stage:
    program: Program
    executable: Executable
    graph_break: Instruction | None  # runs after it


class _Staged:
    def __init__(self, request: CompileRequest, backend: Backend) -> None:
        self._request, self._backend, self._stages = request, backend, list[_Stage]()
        instructions = request.program.instructions
        breaks = [index for index, instruction in enumerate(instructions) if _is_graph_break(instruction)]
        needed = dict.fromkeys(request.program.outputs)
        for start, end in reversed(
            list(zip([0, *(graph_break + 1 for graph_break in breaks)], [*breaks, len(instructions)], strict=True))
        ):
            graph_break = instructions[end] if end < len(instructions) else None
            needed |= dict.fromkeys(graph_break.inputs if graph_break else ())
            made = {value for instruction in instructions[start:end] for value in instruction.outputs}
            read = (value for instruction in instructions[start:end] for value in instruction.inputs)
            inputs = dict.fromkeys(value for value in read if value not in made and value.constant is None)
            program = Program(tuple(inputs), instructions[start:end], tuple(value for value in needed if value in made))
            self._stages.insert(
                0, _Stage(program, backend.compile_request(CompileRequest(program, (), ()), backend), graph_break)
            )
            needed |= inputs

    def run(self, feeds: Sequence[NDArray], sizes: Bindings) -> list[NDArray]:
        return finish(
            self._request,
            self._outputs(feeds, self._backend.interpreter(sizes), lambda stage, *given: stage.run(*given)),
        )

    def profile(self, feeds: Sequence[NDArray], sizes: Bindings) -> list[KernelTime]:
        stopwatch, times = self._backend.interpreter(sizes, Stopwatch), list[KernelTime]()

        def run(stage: Executable, arrays: Sequence[NDArray], known: Bindings) -> list[NDArray]:
            times.extend(stage.profile(arrays, known))
            return stage.run(arrays, known)

        self._outputs(feeds, stopwatch, run)
        return [*times, *stopwatch.times()]

    def _outputs(self, feeds: Sequence[NDArray], interpreter: Interpreter, run: Callable[..., Any]) -> list[NDArray]:
        arrays = dict(zip(self._request.program.inputs, [*feeds, *self._request.stored], strict=True))

        def arrays_of(values: Sequence[Value]) -> list[NDArray]:
            return [
                self._backend.plain(arrays[value] if value.constant is None else value.constant) for value in values
            ]

        for stage in self._stages:
            if stage.program.instructions:
                results = run(stage.executable, arrays_of(stage.program.inputs), dict(interpreter.sizes))
                arrays.update(zip(stage.program.outputs, results, strict=True))
            if stage.graph_break is not None:
                results = interpreter.run_instruction(stage.graph_break, arrays_of(stage.graph_break.inputs))
                arrays.update(zip(stage.graph_break.outputs, results, strict=True))
        return arrays_of(self._request.program.outputs)

    def explain(self, sizes: Bindings) -> str:
        breaks = ", ".join(
            f'"{printable(stage.graph_break.origin.label)}"' for stage in self._stages if stage.graph_break
        )
        first = self._stages[0].executable.explain(sizes)
        return f"{first}\n\nThe rest is planned after {breaks}, whose shapes depend on data."
