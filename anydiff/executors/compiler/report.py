"""Tensors and plans as text."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

from anydiff.executors.compiler import plan as p
from anydiff.executors.compiler import tensors as t
from anydiff.executors.compiler.expressions import c_text
from anydiff.executors.compiler.extents import Number, actual
from anydiff.executors.profiling import KernelTime, list_names
from anydiff.ir.printer import table
from anydiff.ir.shapes import show


def report(plan: p.Plan) -> str:
    temporaries = plan.buffers or [buffer for buffer in p.count_uses(plan.launches) if buffer.kind == "arena"]
    numbers = {buffer: number for number, buffer in enumerate(temporaries)}
    kernels = [("kernel", "over", "reads", "writes", "for"), *_rows(plan.launches, numbers, "")]
    buffers = [("buffer", "type", "offset")]
    buffers += [(f"t{number}", f"{b.dtype.name}[{b.size}]", str(b.offset)) for b, number in numbers.items()]
    unshared = sum(buffer.nbytes for buffer in plan.buffers)
    summary = (
        f"{len(kernels) - 1} kernels and {len(numbers)} buffers. Memory: an arena of {plan.arena_bytes:,} bytes "
        f"({unshared:,} if no buffers shared any)"
    )
    summary += f", and {plan.private_bytes:,} for each thread's tile" if actual(plan.private_bytes) else ""
    return "\n\n".join([table(kernels), table(buffers), summary])


def tensors_report(block: t.Block) -> str:
    def rows(block: t.Block, indent: str) -> Iterator[tuple[str, ...]]:
        for x in t.reachable(block)[0]:
            operands = [f"%{view.base.serial}{'' if view.is_whole else show(view.shape)}" for view in x.operands]
            text = c_text(x.expression, operands) if isinstance(x, t.Map) else ", ".join(operands)
            yield f"{indent}%{x.serial}", type(x).__name__, f"{x.dtype.name}{show(x.shape)}", text
            for inner in t.blocks_of(x):
                yield from rows(inner, indent + "  ")

    return table([("tensor", "kind", "type", "of"), *rows(block, "")])


def _rows(launches: Sequence[p.Launch], numbers: dict[p.Buffer, int], indent: str) -> Iterator[tuple[str, ...]]:
    def names(views: Sequence[p.StridedView]) -> str:
        buffers = (view.buffer.storage for view in views)
        labels = {"input": "in", "output": "out"}
        texts = (
            f"t{numbers[b]}" if b in numbers else f"{labels[b.kind]}{b.index}"
            for b in buffers
            if b in numbers or b.kind in labels
        )
        return " ".join(dict.fromkeys(texts))

    for launch in launches:
        kind, extent = describe(launch)
        yield indent + kind, extent, names(launch.reads), names(launch.writes), list_names(owners(launch))
        for block in [launch.body] if isinstance(launch, p.TileLoop) else launch.blocks:
            yield from _rows(block, numbers, indent + "  ")


def owners(launch: p.Launch) -> tuple[str, ...]:
    return tuple(dict.fromkeys(instruction.origin.label for instruction in launch.origins))


def kernel_time(launch: p.Launch, seconds: float, value: Callable[[Number], int] = actual) -> KernelTime:
    return KernelTime(*describe(launch, value), owners(launch), seconds)


def describe(launch: p.Launch, value: Callable[[Number], int] = actual) -> tuple[str, str]:
    """Its kind, and what it runs over. `value` gives an extent's number."""
    if launch.label is not None:
        return launch.label
    if isinstance(launch, p.FusedLoop):
        count = sum(isinstance(each, p.Compute) and each.expression.op != "operand" for each in launch.values)
        kind = "scatter" if launch.scatters else "reduce" if any(launch.reduced) else "map" if count else "copy"
        return f"{kind} of {count} ops" if count else kind, show(tuple(map(value, launch.shape)))
    if isinstance(launch, p.ContractionLaunch):
        batch, rows, inner, columns = (
            value(launch.extent(dims)) for dims in (launch.batch, launch.rows, launch.inner, launch.columns)
        )
        return "contraction", f"{batch} x " * (batch != 1) + f"[{rows}, {inner}] @ [{inner}, {columns}]"
    if isinstance(launch, p.Loop):
        return (
            ("tiles" if launch.is_parallel else "scan", f"{value(launch.trips)} trips")
            if launch.flag is None
            else ("while", "")
        )
    if isinstance(launch, p.TileLoop):
        return "tiles", f"{value(launch.count)} of them"
    if isinstance(launch, p.Interpret):
        return f"{launch.instruction.node.op.name} in Python", ""
    return type(launch).__name__.removesuffix("Launch").lower(), show(tuple(map(value, launch.reads[0].shape)))
