"""Finding where a program makes one example's values depend on the other examples, or on their order."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

from anydiff.executors.program import Instruction, Program, Value, flatten
from anydiff.executors.pruning import prune
from anydiff.ir import Dim, Shape, Size, dims, forms
from anydiff.ir.node import Function, Node
from anydiff.ir.record import spec, undifferentiated
from anydiff.ir.variable import is_literal
from anydiff.ops.batched import batched
from anydiff.ops.implicit import CG, FIXED_POINT
from anydiff.ops.integration import ODEINT
from anydiff.training.batch_dims import BatchDims

ADDITIONS = ("add", "accumulate")


def works_along_batch(batch: BatchDims, instruction: Instruction) -> bool:
    """As a flip, a sort or a product of all pairs does. Reductions and indexing are not counted."""
    attributes, op = instruction.node.attributes, instruction.node.op
    shape = (instruction.inputs or instruction.outputs)[0].type.shape
    for output in instruction.outputs:
        sizes = [output.type.shape[axis] for axis in batch.axes(output.type.shape)]
        if len(sizes) > 1 or not all(isinstance(size, Dim) and batch.adds_up(size) for size in sizes):
            return True
    if "spans" in attributes and spec(op).builtin:
        spans = [attributes["spans"][axis] for axis in batch.axes(attributes.get("shape", shape))]
        ends = [end for span in spans for end in span[:2] if end is not None and end != 0]
        are_whole_batches = all(isinstance(end, Dim) and batch.adds_up(end) for end in ends)
        return not are_whole_batches or any(span[2] != 1 for span in spans)
    if isinstance(instruction.form, forms.Convolution):
        return any(batch.axes(value.type.shape) not in ([], [0]) for value in instruction.inputs)
    is_kernel = spec(op).builtin and instruction.form is None and not spec(op).traits.runs_programs
    is_kernel = is_kernel and spec(op).body is None and op.name != "true_positions" and not spec(op).traits.prints
    if is_kernel or isinstance(instruction.form, forms.Cumulative):
        along = [attributes["axis"] % max(len(shape), 1)] if "axis" in attributes else range(len(shape))[-2:]
        return not set(along).isdisjoint(batch.axes(shape))
    return False


def only_adds_to_carries(scan: Instruction) -> bool:
    (body,) = scan.bodies

    def uses(value: Value) -> Sequence[Instruction | None]:
        readers = [instruction for instruction in body.instructions for v in instruction.inputs if v is value]
        return readers + [None] * body.outputs.count(value)

    def is_added_to(old: Value, new: Value) -> bool:
        first, *others = uses(old) or [None]
        is_addition = first is not None and first.node.op.name in ADDITIONS and first.outputs == (new,)
        return old is new or (is_addition and not others and len(uses(new)) == 1)

    return all(map(is_added_to, body.inputs[scan.constants :], body.outputs[: scan.carries]))


def is_batch_norm(node: Node) -> bool:
    """It mixes examples, but is meant for whatever part of the batch it is given."""
    op = undifferentiated(node.op)
    return spec(op).builtin and op.name == "batch_norm"


def mixes_inside(batch: BatchDims, node: Node) -> bool:
    """Whether the node mixes examples, given inputs that do not."""
    if node.op is batched and batch.are_in(node.attributes["size"]):
        shared = (x for x, is_mapped in zip(node.inputs, node.attributes["mapped"], strict=True) if not is_mapped)
        inner = [x.shape for x in shared] + [x.shape for x in node.attributes["use"].parameters]
        if not any(map(batch.are_in, inner)):
            return False
    times = [node.arguments["t"]] if node.op is ODEINT else []
    if node.op in (ODEINT, FIXED_POINT, CG) and not any(batch.are_in(t.shape) for t in times):
        # Examples share its steps or trips, but their solutions meet only in its equation.
        equation, totals = prune(flatten(node.attributes["body"], True)), set[Value]()
        return _mixes(batch, equation, totals) or not totals.isdisjoint(equation.outputs)
    leaves = tuple(v for v in dict.fromkeys(node.inputs) if not is_literal(v) and v is not v.graph.training)
    function = Function(leaves, (node,), node.outputs)
    program = flatten(function, True, body_of=lambda inner: None if is_batch_norm(inner) else inner.body)
    return _mixes(batch, prune(program), set())


def _mixes(batch: BatchDims, program: Program, totals: set[Value]) -> bool:
    """Adds to `totals` the values that come from the whole batch."""

    def is_rows(value: Value) -> bool:
        return batch.are_in(value.type.shape)

    for instruction in program.instructions:
        reads_rows, reads_totals = any(map(is_rows, instruction.inputs)), not totals.isdisjoint(instruction.inputs)
        batch.symbols.update(instruction.node.new_symbols if reads_rows else ())
        if works_along_batch(batch, instruction) or (reads_totals and any(map(is_rows, instruction.outputs))):
            return True
        if batch.are_in(instruction.node.attributes.get("length")) and not only_adds_to_carries(instruction):
            return True
        inner = set[Value]()
        for body in instruction.bodies:
            for _ in range(1 + bool(instruction.carries)):  # what one trip finds, the next is given
                inner.update(given for outer, given in instruction.passed_to(body) if outer in totals)
                if _mixes(batch, body, inner):
                    return True
                carried = zip(body.outputs[: instruction.carries], body.inputs[instruction.constants :], strict=False)
                inner.update(old for new, old in carried if new in inner)
        if instruction.form == forms.Control("while") and instruction.bodies[0].outputs[0] in inner:
            return True  # the batch decides the number of trips
        is_size = isinstance(instruction.form, forms.Fill) and batch.are_in(instruction.node.attributes["size"])
        if instruction.bodies:
            made = {n for body in instruction.bodies for n, value in enumerate(body.outputs) if value in inner}
            totals.update(value for n, value in enumerate(instruction.outputs) if n in made)
        elif reads_rows or reads_totals or is_size:
            totals.update(value for value in instruction.outputs if not is_rows(value))
    return False


def first_misalignment(batch: BatchDims, program: Program) -> Instruction | None:
    """The first instruction that pairs up the rows of two arrays in which the examples lie in different orders.

    An axis may run through the batch several times: twice in `concat([x, y])`, and once in `x.repeat(2, 0)`. Which
    rows of those two meet depends on how the batch is divided.
    """
    runs: dict[Value, Size] = dict.fromkeys(program.inputs, 1)  # absent where any order will do, or it is not known
    for instruction in program.instructions:
        given = [value for value in instruction.inputs if batch.axes(value.type.shape)]
        found = _runs_of(batch, instruction, given, runs)
        if found is None:
            return instruction
        rows = (value for value in instruction.outputs if batch.axes(value.type.shape))
        runs.update((value, count) for value in rows for count in found)
    return None


def _runs_of(
    batch: BatchDims, instruction: Instruction, given: Sequence[Value], runs: Mapping[Value, Size]
) -> Iterable[Size] | None:
    """The runs of the instruction's results: one count, or none if that is open. None if its inputs do not fit."""
    form, known = instruction.form, [value for value in given if value in runs]
    rows = [value.type.shape for value in instruction.outputs if batch.axes(value.type.shape)]

    def length(shape: Shape) -> Size:
        return shape[batch.axes(shape)[0]]

    def before(shape: Shape) -> Size:
        return dims.product(shape[: batch.axes(shape)[0]])

    def quotient(a: Size, b: Size) -> list[Size]:
        return [a // b] if a // b * b == a else []

    if isinstance(form, forms.Iota):
        return [1]
    if instruction.node.op.name == "random_bits" or instruction.finds_sizes:  # draws are alike in any order
        return []
    if isinstance(form, forms.Reshape) and known and rows:
        total = runs[known[0]] * before(known[0].type.shape)
        is_decided = isinstance(total, int) and isinstance(before(rows[0]), int)
        return quotient(total, before(rows[0])) or (None if is_decided else [])
    if isinstance(form, forms.Place | forms.View) and given and rows and length(rows[0]) != length(given[0].type.shape):
        if isinstance(form, forms.Place) and len(given) > 1:
            return [sum(runs.get(value, 1) for value in given)]
        return quotient(runs[known[0]] * length(rows[0]), length(known[0].type.shape)) if known else []
    if isinstance(form, forms.Gather | forms.Scatter) or instruction.bodies:
        counts = {runs[value] for value in known}
        return counts if len(counts) == 1 else []
    counts = {runs[value] for value in known}
    return None if len(counts) > 1 else counts
