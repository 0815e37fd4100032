"""Graph breaks, where a shape depends on data. The stage after a break is planned once that shape is known."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from anydiff.executors.interpreter import Interpreter, NDArray
from anydiff.executors.profiling import KernelTime
from anydiff.executors.program import Bindings, Instruction, Program, Value
from anydiff.executors.requests import CompileRequest, Executable, Stopwatch
from anydiff.ir.dims import Symbol
from anydiff.ir.printer import printable

_MAX_SIZES_UNCUT, _MAX_SIZES_CUT = 3, 2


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
        """For instructions with no generated form. Their bodies are compiled."""
        return kind(sizes, xp=self.xp, run_inner=self._run_inner, compiles_bodies=True)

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


def _parts(instructions: Sequence[Instruction]) -> Iterator[tuple[tuple[Instruction, ...], Instruction | None]]:
    """Each stage's instructions, and the graph break that follows them, if one does."""
    breaks = [index for index, instruction in enumerate(instructions) if _is_graph_break(instruction)]
    for start, end in itertools.pairwise([-1, *breaks, len(instructions)]):
        *earlier, last = _with_few_sizes(instructions[start + 1 : end])
        yield from ((tuple(part), None) for part in earlier)
        yield tuple(last), instructions[end] if end < len(instructions) else None


def _with_few_sizes(instructions: Sequence[Instruction]) -> list[list[Instruction]]:
    """Many sizes from data, such as the loads of experts, would have too many combinations of ranges for one stage."""
    found = [{symbol for symbol in instruction.symbols if symbol.from_data} for instruction in instructions]
    if len(set().union(*found)) <= _MAX_SIZES_UNCUT:
        return [list(instructions)]
    parts, held = [list[Instruction]()], set[Symbol]()
    for instruction, own in zip(instructions, found, strict=True):
        if own and own != held and len(own | held) > _MAX_SIZES_CUT:
            parts.append([])
            held = set()
        parts[-1].append(instruction)
        held |= own
    return parts


@dataclass
class _Stage:
    fed: Sequence[Value]
    results: Sequence[Value]
    executable: Executable | None
    graph_break: Instruction | None  # runs after it


class _Staged:
    """The last stage gives the request's results and stores its updates."""

    def __init__(self, request: CompileRequest, backend: Backend) -> None:
        self._request, self._backend, self._stages = request, backend, list[_Stage]()
        instructions, inputs = request.program.instructions, request.program.inputs
        self._stored = dict(zip(inputs[len(inputs) - len(request.stored) :], request.stored, strict=True))
        needed = dict[Value, None]()
        for own, graph_break in reversed(list(_parts(instructions))):
            is_last = not self._stages
            needed |= dict.fromkeys(graph_break.inputs if graph_break else ())
            made = {value for instruction in own for value in instruction.outputs}
            outputs = request.program.outputs if is_last else tuple(value for value in needed if value in made)
            read = (*(value for instruction in own for value in instruction.inputs), *outputs)
            fed = dict.fromkeys(x for x in read if x not in made and x.constant is None and x not in self._stored)
            program, updated = Program((*fed, *self._stored), own, outputs), request.updated if is_last else ()
            revision = None if request.updated else request.revision
            part = CompileRequest(program, request.stored, updated, revision, request.memory_limit)
            executable = backend.compile_request(part, backend) if outputs else None
            self._stages.insert(0, _Stage(list(fed), outputs, executable, graph_break))
            needed |= fed

    def run(self, feeds: Sequence[NDArray], sizes: Bindings) -> list[NDArray]:
        return self._results(feeds, self._backend.interpreter(sizes), lambda stage, *given: stage.run(*given))

    def profile(self, feeds: Sequence[NDArray], sizes: Bindings) -> list[KernelTime]:
        stopwatch, times = self._backend.interpreter(sizes, Stopwatch), list[KernelTime]()

        def run(stage: Executable, arrays: Sequence[NDArray], known: Bindings) -> list[NDArray]:
            times.extend(stage.profile(arrays, known))
            return [] if stage is self._stages[-1].executable else stage.run(arrays, known)

        self._results(feeds, stopwatch, run)
        return [*times, *stopwatch.times()]

    def _results(self, feeds: Sequence[NDArray], interpreter: Interpreter, run: Callable[..., Any]) -> list[NDArray]:
        arrays = dict(zip(self._request.program.inputs, feeds, strict=False)) | self._stored
        for stage in self._stages:
            fed = [arrays[value] for value in stage.fed]
            results: list[NDArray] = run(stage.executable, fed, dict(interpreter.sizes)) if stage.executable else []
            if stage is not self._stages[-1]:
                arrays.update(zip(stage.results, results, strict=True))
            if stage.graph_break is not None:
                plain, given = self._backend.plain, stage.graph_break.inputs
                found = interpreter.run_instruction(
                    stage.graph_break, [plain(arrays[x] if x.constant is None else x.constant) for x in given]
                )
                arrays.update(zip(stage.graph_break.outputs, map(plain, found), strict=True))
        return results

    def explain(self, sizes: Bindings) -> str:
        breaks = ", ".join(
            f'"{printable(stage.graph_break.origin.label)}"' for stage in self._stages if stage.graph_break
        )
        first = self._stages[0].executable.explain(sizes) if self._stages[0].executable else "0 kernels"
        return f"{first}\n\nThe rest is planned after {breaks}, whose shapes depend on data."
