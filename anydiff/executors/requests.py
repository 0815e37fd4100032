"""What an executor is asked to run, and the NumPy executor's way of running it."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from anydiff.executors.capacity import bytes_of, min_bytes_interpreted
from anydiff.executors.interpreter import Interpreter, NDArray
from anydiff.executors.profiling import KernelTime
from anydiff.executors.program import Bindings, Instruction, Program
from anydiff.ir.printer import printable, table
from anydiff.support.machine import require_memory, require_within

_MAX_REMEMBERED_SIZES = 256


@dataclass(eq=False)
class CompileRequest:
    """A program whose last inputs are stored arrays, and whose last outputs replace some of those."""

    program: Program
    stored: Sequence[NDArray]  # they keep their addresses for the life of the graph
    updated: Sequence[int]  # indices into `stored`
    revision: Callable[[], int] | None = None  # changes whenever a stored array does
    memory_limit: int | None = None  # in bytes, for what is neither an input nor a result

    @property
    def result_count(self) -> int:
        return len(self.program.outputs) - len(self.updated)

    @property
    def steady_inputs(self) -> range:
        """Those that are likely to be the same in the next run, and can be seen not to be."""
        count = len(self.program.inputs)
        return range(count - len(self.stored) if self.revision and not self.updated else count, count)


class Executable(Protocol):
    def run(self, feeds: Sequence[NDArray], sizes: Bindings) -> list[NDArray]:
        """The request's results, as new arrays. Its updates are stored if, and only if, the run succeeds."""

    def profile(self, feeds: Sequence[NDArray], sizes: Bindings) -> list[KernelTime]:
        """Run once, and time each kernel."""

    def explain(self, sizes: Bindings) -> str: ...


class Stopwatch(Interpreter):
    """Times each primitive that it runs."""

    def __init__(self, sizes: Bindings, **options: Any) -> None:
        super().__init__(sizes, **options)
        self._seconds: dict[Instruction, float] = defaultdict(float)

    def _kernel(self, instruction: Instruction, inputs: list[NDArray], types: Any) -> list[NDArray]:
        began = time.perf_counter()
        results = super()._kernel(instruction, inputs, types)
        self._seconds[instruction] += time.perf_counter() - began
        return results

    def times(self) -> list[KernelTime]:
        return [
            KernelTime(
                instruction.node.op.name,
                str(instruction.outputs[0].type.substitute(self.sizes)),
                (instruction.origin.label,),
                spent,
            )
            for instruction, spent in self._seconds.items()
        ]


class Interpreted:
    def __init__(self, request: CompileRequest) -> None:
        self._request = request
        self._fitting: set[tuple[Any, ...]] = set()

    def _require_memory(self, sizes: Bindings) -> None:
        key = tuple(sizes.items())
        if key not in self._fitting:
            program = self._request.program
            require_memory(needed := min_bytes_interpreted(program, sizes))
            require_within(needed - 2 * sum(bytes_of(x, sizes) for x in program.outputs), self._request.memory_limit)
            if len(self._fitting) >= _MAX_REMEMBERED_SIZES:
                self._fitting.clear()
            self._fitting.add(key)

    def run(self, feeds: Sequence[NDArray], sizes: Bindings) -> list[NDArray]:
        self._require_memory(sizes)
        return finish(self._request, Interpreter(sizes).run(self._request.program, [*feeds, *self._request.stored]))

    def profile(self, feeds: Sequence[NDArray], sizes: Bindings) -> list[KernelTime]:
        self._require_memory(sizes)
        stopwatch = Stopwatch(sizes)
        stopwatch.run(self._request.program, [*feeds, *self._request.stored])
        return stopwatch.times()

    def explain(self, sizes: Bindings) -> str:
        if self._request.memory_limit:
            self._require_memory(sizes)
        rows = [("primitive", "result", "for")]
        for instruction in self._request.program.instructions:
            types = ", ".join(str(output.type.substitute(sizes)) for output in instruction.outputs)
            rows.append((instruction.node.op.name, printable(types), printable(instruction.origin.label)))
        return f"{table(rows)}\n\n{len(rows) - 1} NumPy kernels; each buffer is freed after its last use"


def copy_of(array: Any) -> Any:
    return np.array(array, order="C") if isinstance(array, np.ndarray | np.generic) else array.copy(order="C")


def finish(request: CompileRequest, outputs: Sequence[NDArray]) -> list[NDArray]:
    """Store the updates, and return the results."""
    arrays = [copy_of(output) for output in outputs]  # any of them may be a view of an input
    updates = list(zip(request.updated, arrays[request.result_count :], strict=True))
    try:
        for index, array in updates:
            request.stored[index][...] = array
    except KeyboardInterrupt:  # half of the updates must not be left behind
        for index, array in updates:
            request.stored[index][...] = array
        raise
    return arrays[: request.result_count]
