"""Rewriting a program so that ranks, each with a share of the batch, compute what one process would.

A value either has the batch on one axis, and each rank holds its share, or it is the same on all. A sum over the
batch is *partial* until the ranks add theirs up. That is put off while the ops are linear, so that a step's gradients
travel together. Derivatives are already in the program, so every order is completed alike.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

from anydiff.executors.program import Instruction, Program, Value, flatten
from anydiff.executors.pruning import prune
from anydiff.ir import ArgumentError, Builder, Dim, Op, Variable, core, dims, dtypes, forms, tracing
from anydiff.ir.node import Function, upstream
from anydiff.ir.record import kernel_of, spec
from anydiff.support.errors import Error
from anydiff.training.batch_dims import BatchDims
from anydiff.training.whole_batch_kernels import is_users_kernel, kernels_keep_examples, on_whole_batch

_MOVES = (forms.Reshape, forms.View, forms.Convert)
_ADDITIONS = ("add", "accumulate")


class Sharing(NamedTuple):
    """`all_reduce` adds up the ranks' arrays, less those of ranks that have no examples. The last rank has some.

    With `is_separable`, users' kernel ops treat each example alone.
    """

    sd: Builder
    batch: BatchDims
    all_reduce: Op
    rank: int
    ranks: int
    is_separable: bool

    def summed(self, x: Variable) -> Variable:
        total: Variable = self.sd.apply(self.all_reduce, x.flatten())
        return total.reshape(x.shape)

    def summed_together(self, *values: Variable) -> list[Variable]:
        sd, dtype = self.sd, _message_dtype(values[0].dtype)
        flat = self.summed(sd.concat([sd.as_variable(value, dtype).flatten() for value in values]))
        pieces = sd.split(flat, list(itertools.accumulate(value.size for value in values[:-1])))
        return [sd.as_variable(piece.reshape(v.shape), v.dtype) for piece, v in zip(pieces, values, strict=True)]

    def gathered(self, x: Variable) -> Variable:
        """Each rank's, stacked. It is zeros for one that has no examples."""
        is_own = (self.sd.arange(self.ranks) == self.rank).reshape((self.ranks, *[1] * x.ndim))
        return self.summed_together(self.sd.where(is_own, x, self.sd.zeros((), x.dtype)))[0]

    def as_partial(self, x: Variable) -> Variable:
        return x * int(self.rank == self.ranks - 1)  # not a choice: all ranks must go on needing what `x` needs

    def whole_size(self, size: Dim) -> Variable:
        return self.summed(self.sd.as_variable(size, dtypes.float64))


def _message_dtype(dtype: dtypes.DType) -> dtypes.DType:
    return dtypes.widened(dtype) if dtypes.is_float(dtype) else dtypes.int64


def complete(sharing: Sharing, program: Program) -> Program:
    if not kernels_keep_examples(sharing.batch, program):  # one that takes a mean, say, and so its derivative too
        sharing = sharing._replace(is_separable=False)
    return prune(_Rewriter(sharing, program, ()).finish(()))


def _refusal(instruction: Instruction) -> Error:
    return instruction.blame(ArgumentError("it mixes the batch's examples, which ranks cannot do between them"), {})


def _may_stay_partial(instruction: Instruction) -> bool:
    form = instruction.form
    if isinstance(form, forms.Convert):
        return all(dtypes.is_float(value.type.dtype) for value in instruction.inputs + instruction.outputs)
    is_sum = isinstance(form, forms.Reduce) and form.combiner == "add"
    return (
        is_sum or isinstance(form, forms.Reshape | forms.View | forms.Place) or instruction.node.op.name in _ADDITIONS
    )


class _Rewriter:
    def __init__(self, sharing: Sharing, program: Program, partial_inputs: Iterable[Value]) -> None:
        self._sharing, self._batch, self._program = sharing, sharing.batch, program
        self._instructions: list[Instruction] = []
        self.partial = dict.fromkeys(partial_inputs)
        self._whole: dict[Value, Value] = {}  # what a partial sum, a size or a position is for the whole batch
        self._positions: set[Value] = set()  # along this rank's share, where they can index it
        self._needed_whole = {
            v for instruction in program.instructions if not _may_stay_partial(instruction) for v in instruction.inputs
        }
        for instruction in program.instructions:
            self._instruction = instruction
            if (
                any(map(self._is_rows, instruction.inputs))
                and is_users_kernel(instruction)
                and not sharing.is_separable
            ):
                self._whole_batch_kernel(instruction)
                continue
            if any(map(self._is_rows, instruction.inputs)):
                self._batch.symbols.update(() if instruction.bodies else instruction.node.new_symbols)
            for value in instruction.outputs:
                axes = self._batch.axes(value.type.shape)
                if len(axes) > 1 or not all(self._batch.adds_up(value.type.shape[axis]) for axis in axes):  # type: ignore[arg-type]
                    raise _refusal(instruction)
            self._control(instruction) if instruction.bodies else self._primitive(instruction)

    def finish(self, partial_outputs: Collection[int]) -> Program:
        """The outputs at those places are partial, and the others whole."""
        outputs = self._program.outputs
        self._needed_whole = {value for place, value in enumerate(outputs) if place not in partial_outputs}
        results = [(self._partial if n in partial_outputs else self._completed)(v) for n, v in enumerate(outputs)]
        return Program(self._program.inputs, tuple(self._instructions), tuple(results))

    def _is_rows(self, value: Value) -> bool:
        return self._batch.are_in(value.type.shape)

    def _emit(self, build: Callable[..., Any], *values: Value) -> tuple[Value, ...]:
        """Add the instructions of `build`, a function of variables."""
        sd = self._sharing.sd
        frame = tracing.new_frame(sd)
        parameters = tuple(tracing.parameter(sd, frame, "x", value.type) for value in values)
        with core(sd).setting(frame=frame):
            made = build(*parameters)
        results = tuple(made) if isinstance(made, list) else (made,)
        piece = flatten(Function(parameters, tuple(upstream(results)), results), True)
        given = dict(zip(piece.inputs, values, strict=True))
        for instruction in piece.instructions:
            self._add(instruction, [given.get(value, value) for value in instruction.inputs])
        return tuple(given.get(value, value) for value in piece.outputs)

    def _add(self, instruction: Instruction, inputs: Iterable[Value], **changes: Any) -> None:
        self._instructions.append(dataclasses.replace(instruction, inputs=tuple(inputs), **changes))

    def _partial(self, value: Value) -> Value:
        return value if value in self.partial else self._emit(self._sharing.as_partial, self._completed(value))[0]

    def _completed(self, value: Value) -> Value:
        if value in self.partial and value not in self._whole:
            kind = _message_dtype(value.type.dtype)
            waiting = (v for v in self.partial if v not in self._whole and (v is value or v in self._needed_whole))
            together = [v for v in waiting if _message_dtype(v.type.dtype) == kind]
            self._whole.update(zip(together, self._emit(self._sharing.summed_together, *together), strict=True))
        if value in self._positions and value not in self._whole:
            raise _refusal(self._instruction)
        return self._whole.get(value, value)

    def _primitive(self, instruction: Instruction) -> None:
        form, inputs = instruction.form, instruction.inputs
        if (
            _may_stay_partial(instruction)
            and all(v in self.partial for v in inputs)
            and not self._is_rows(instruction.outputs[0])
        ):
            self._instructions.append(instruction)
            self.partial[instruction.outputs[0]] = None
        elif isinstance(form, forms.Fill) and self._batch.are_in(instruction.node.attributes["size"]):
            self._whole[instruction.outputs[0]] = self._emit(self._size)[0]
        elif isinstance(form, forms.Iota) and self._is_rows(instruction.outputs[0]):
            self._instructions.append(instruction)
            self._positions.add(instruction.outputs[0])
            self._whole[instruction.outputs[0]] = self._emit(self._counting_whole, instruction.outputs[0])[0]
        elif not self._is_per_example(instruction):
            raise _refusal(instruction)
        elif self._keeps_positions(instruction):
            self._move_positions(instruction)
        elif isinstance(form, forms.Gather | forms.Scatter):
            self._indexing(instruction)
        else:
            self._add(instruction, list(map(self._completed, inputs)))
            if any(map(self._is_rows, inputs)):
                self._across_ranks(instruction)

    def _size(self) -> Variable:
        sd, attributes = self._sharing.sd, self._instruction.node.attributes
        value = self._batch.as_ops(sd, attributes["size"], self._sharing.whole_size)
        if value is None:
            raise _refusal(self._instruction)
        return sd.as_variable(value, attributes["dtype"])

    def _counting_whole(self, places: Variable) -> Variable:
        """Random draws are made from these, so they are those of one process."""
        (axis,) = self._batch.axes(places.shape)
        size, inner = places.shape[axis], dims.product(places.shape[axis + 1 :])
        sizes = self._sharing.gathered(self._sharing.sd.as_variable(size, dtypes.int64))
        skipped = sizes[: self._sharing.rank + 1].sum() - size
        return places + (skipped + places // (size * inner) * (sizes.sum() - size) if axis else skipped) * inner

    def _is_per_example(self, instruction: Instruction) -> bool:
        """False if it works along the batch's axis. Sums and indices are looked at later."""
        attributes, op = instruction.node.attributes, instruction.node.op
        shape = (instruction.inputs or instruction.outputs)[0].type.shape
        if "spans" in attributes and spec(op).builtin:
            spans = [attributes["spans"][axis] for axis in self._batch.axes(attributes.get("shape", shape))]
            ends = [end for span in spans for end in span[:2] if end is not None and end != 0]
            are_whole_batches = all(isinstance(end, Dim) and self._batch.adds_up(end) for end in ends)
            return are_whole_batches and all(span[2] == 1 for span in spans)
        if isinstance(instruction.form, forms.Convolution):
            return all(self._batch.axes(value.type.shape) in ([], [0]) for value in instruction.inputs)
        if isinstance(instruction.form, forms.CheckIndex):
            return instruction.inputs[0] in self._positions or not self._batch.are_in(attributes["size"])
        is_kernel = (
            instruction.form is None
            and spec(op).builtin
            and not spec(op).traits.runs_programs
            and op.name != "true_positions"
        )
        if is_kernel or isinstance(instruction.form, forms.Cumulative):
            along = [attributes["axis"]] if "axis" in attributes else range(len(shape))[-2:]
            return set(along).isdisjoint(self._batch.axes(shape))
        return True

    def _keeps_positions(self, instruction: Instruction) -> bool:
        if (
            not instruction.inputs
            or instruction.inputs[0] not in self._positions
            or not self._is_rows(instruction.outputs[0])
        ):
            return False
        unit, other = (
            {"add": 0, "multiply": 1}.get(instruction.node.op.name),
            instruction.inputs[-1].constant,
        )  # as in `arange`
        is_idle = unit is not None and other is not None and bool((other == unit).all())
        return is_idle or isinstance(instruction.form, (*_MOVES, forms.CheckIndex))

    def _move_positions(self, instruction: Instruction) -> None:
        (output,), whole = instruction.outputs, self._whole.get(instruction.inputs[0])
        self._instructions.append(instruction)
        self._positions.add(output)
        if whole is not None and isinstance(instruction.form, forms.CheckIndex):
            self._whole[output] = whole
        elif whole is not None:
            self._whole[output] = Value(output.type)
            self._add(instruction, [whole, *instruction.inputs[1:]], outputs=(self._whole[output],))

    def _indexing(self, instruction: Instruction) -> None:
        x, inputs, is_scatter = instruction.inputs[0], [], isinstance(instruction.form, forms.Scatter)
        for axis, index in enumerate(instruction.inputs[1 : len(instruction.inputs) - is_scatter]):
            is_along_batch = self._batch.are_in(x.type.shape[axis])
            if is_along_batch and index not in self._positions:
                raise _refusal(instruction)
            is_local = is_along_batch or (index in self._positions and index not in self._whole)
            inputs.append(index if is_local else self._completed(index))
        is_sum = is_scatter and not self._is_rows(x) and any(map(self._is_rows, instruction.inputs))
        if is_sum and instruction.node.attributes["mode"] != "add":
            raise _refusal(instruction)
        updates = [self._completed(instruction.inputs[-1])] if is_scatter else []
        self._add(instruction, [self._partial(x) if is_sum else self._completed(x), *inputs, *updates])
        self.partial.update(dict.fromkeys(instruction.outputs if is_sum else ()))

    def _across_ranks(self, instruction: Instruction) -> None:
        """Deal with the outputs of an instruction that has just been added, and that reads examples."""
        form = instruction.form
        if instruction.node.op.name == "true_positions":
            self._positions.update(instruction.outputs)
        for output in itertools.filterfalse(self._is_rows, instruction.outputs):
            if isinstance(form, forms.Reduce) and form.combiner != "add":
                self._whole[output] = self._emit(self._extreme, output)[0]
            elif isinstance(form, forms.Reduce | forms.MatMul | forms.Convolution):
                self.partial[output] = None
            else:
                raise _refusal(instruction)

    def _whole_batch_kernel(self, instruction: Instruction) -> None:
        sharing = self._sharing
        node = on_whole_batch(instruction.node, self._batch, kernel_of(sharing.all_reduce), sharing.rank, sharing.ranks)
        if node is None:
            raise _refusal(instruction)
        self._add(instruction, list(map(self._completed, instruction.inputs)), node=node)

    def _extreme(self, x: Variable) -> Variable:
        sd, form = self._sharing.sd, self._instruction.form
        assert isinstance(form, forms.Reduce)
        every, has_examples = self._sharing.gathered(x), self._sharing.gathered(sd.ones(x.shape, "bool"))
        if form.combiner == "mul":
            return sd.where(has_examples, every, 1).prod(0)
        extreme: Variable = getattr(sd.where(has_examples, every, every[-1]), form.combiner)(0)
        return extreme

    def _control(self, instruction: Instruction) -> None:
        assert isinstance(instruction.form, forms.Control)
        carries, bodies = range(instruction.constants, instruction.constants + instruction.carries), instruction.bodies
        partial: set[int] = set()  # among the outputs
        if self._batch.are_in(instruction.node.attributes.get("length")):
            if any(map(self._is_rows, instruction.inputs[: carries.stop])) or not _only_adds_to_carries(instruction):
                raise _refusal(instruction)
            partial = set(range(instruction.carries))
        elif instruction.form.kind == "branch":
            bodies = tuple(_Rewriter(self._sharing, body, ()).finish(()) for body in bodies)
        else:
            while True:  # a carry that a trip leaves partial must begin so
                partial_inputs = [place + instruction.constants for place in partial if place < instruction.carries]
                *tests, trip = (_Rewriter(self._sharing, b, [b.inputs[n] for n in partial_inputs]) for b in bodies)
                found = {place for place, value in enumerate(bodies[-1].outputs) if value in trip.partial}
                if found <= partial:
                    break
                partial |= found
            bodies = (*(test.finish(()) for test in tests), trip.finish(partial))
        inputs = [
            self._partial(value)
            if place in carries and place - instruction.constants in partial
            else self._completed(value)
            for place, value in enumerate(instruction.inputs)
        ]
        self._add(instruction, inputs, bodies=bodies)
        self.partial.update(dict.fromkeys(instruction.outputs[place] for place in sorted(partial)))


def _only_adds_to_carries(scan: Instruction) -> bool:
    (body,) = scan.bodies

    def uses(value: Value) -> Sequence[Instruction | None]:
        return [instruction for instruction in body.instructions for v in instruction.inputs if v is value] + [
            None
        ] * body.outputs.count(value)

    def is_added_to(old: Value, new: Value) -> bool:
        first, *others = uses(old) or [None]
        is_addition = first is not None and first.node.op.name in _ADDITIONS and first.outputs == (new,)
        return is_addition and not others and len(uses(new)) == 1

    return all(map(is_added_to, body.inputs[scan.constants :], body.outputs[: scan.carries]))
