"""From a program's primitives to tensors, for a range of sizes. Each form has one method here."""

from __future__ import annotations

import operator
from collections.abc import Callable, Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import singledispatchmethod
from typing import Any, NamedTuple

import numpy as np

from anydiff.executors.compiler import contractions
from anydiff.executors.compiler import tensors as t
from anydiff.executors.compiler.algebra import Algebra
from anydiff.executors.compiler.extents import Extent, Number, is_extent, least
from anydiff.executors.compiler.outer_products import factorised
from anydiff.executors.compiler.ranges import checking, is_symbolic
from anydiff.executors.compiler.residuals import SavedResiduals
from anydiff.executors.compiler.scans import Scan
from anydiff.executors.compiler.sparse_updates import as_piece, as_scatter
from anydiff.executors.compiler.target import Target
from anydiff.executors.compiler.tensors import Block, Extents, Scope, View, shaped, squeeze
from anydiff.executors.interpreter import scan_trips, split_loop_inputs
from anydiff.executors.program import Bindings, Instruction, Program, Value
from anydiff.ir import dtypes, forms, scalars
from anydiff.ir.dims import Dim, Formula
from anydiff.ir.dtypes import DType
from anydiff.ir.node import symbols_in
from anydiff.ir.scalars import Scalar
from anydiff.ir.shapes import broadcast_shapes
from anydiff.support.errors import Error

# Forms that only move elements, and so work on float16 and bfloat16 as they are stored.
_MOVES = (forms.Reshape, forms.View, forms.Place, forms.Gather, forms.Convert, forms.Fill, forms.Barrier)
_COMPARISONS = {
    "equal": operator.eq,
    "not_equal": operator.ne,
    "less": operator.lt,
    "less_equal": operator.le,
    "greater": operator.gt,
    "greater_equal": operator.ge,
}


def lower(
    program: Program, sizes: Bindings, algebra: Algebra, target: Target, skipped: Container[str]
) -> tuple[list[t.Input], Block]:
    lowering = _Lowering(sizes, algebra, target, skipped)
    with checking(sizes):
        types: Any = [_with_usable_sizes(value.type.substitute(sizes)) for value in program.inputs]
    inputs = [lowering.algebra.input(type_.shape, type_.dtype) for type_ in types]
    views = [shaped(tensor, type_.shape) for tensor, type_ in zip(inputs, types, strict=True)]
    return inputs, lowering.block(lowering.program(program, views))


def _with_usable_sizes(type_: Any) -> Any:
    """Kernels are not made for empty arrays, so a plan serves only where each size that is an extent is above 0."""
    for size in type_.shape:
        if type(size) is Extent and size > 0:
            size.space.narrow(size)
        elif type(size) is Extent and size:  # finding that it is 0 has the plan made again, with a plain 0
            operator.index(size)
    return type_


class _Primitive(NamedTuple):
    instruction: Instruction
    operands: list[View]
    shape: Extents
    dtype: DType
    attributes: Mapping[str, Any]


class _Lowering:
    def __init__(self, sizes: Bindings, algebra: Algebra, target: Target, skipped: Container[str]) -> None:
        self.algebra, self._skipped = algebra, skipped
        self._reading_narrow = (*_MOVES, forms.MatMul, forms.Convolution) if target.has_narrow_contractions else _MOVES
        self._sizes, self._lower_form = sizes, self._lower  # finding such a method takes longer than most calls
        self._checks: dict[Any, t.Tensor] = {}  # of the current scope
        self._residuals = SavedResiduals(self.algebra)  # likewise
        self._pointwise_types: dict[Any, Any] = {}
        self._numbers: dict[View, Number] = {}  # the scalars that are sizes
        self._bounds: dict[t.Tensor, int] = {}  # indices that are known to be from 0 to below this

    def program(self, program: Program, inputs: Sequence[View]) -> list[View]:
        views = dict(zip(program.inputs, inputs, strict=True))

        def view_of(value: Value) -> View:
            return views[value] if value.constant is None else self.algebra.constant(value.constant)

        for instruction in program.instructions:
            self.algebra.origin = instruction
            try:
                views.update(
                    zip(
                        instruction.outputs,
                        self._instruction(instruction, list(map(view_of, instruction.inputs))),
                        strict=True,
                    )
                )
            except Error as error:
                raise instruction.blame(error, self._sizes) from None
        return list(map(view_of, program.outputs))

    def block(self, outputs: Sequence[View]) -> Block:
        return Block(self.algebra.scope, list(map(self.algebra.output, outputs)), list(self._checks.values()))

    def _instruction(self, instruction: Instruction, operands: list[View]) -> Sequence[View]:
        algebra, form = self.algebra, instruction.form
        with checking(self._sizes):
            types = list(map(_with_usable_sizes, self._output_types(instruction, [view.shape for view in operands])))
            attributes = {} if isinstance(form, forms.Fill) else instruction.attributes(self._sizes)
        if form is None or instruction.finds_sizes:
            return self._on_host(instruction, operands, types)
        if isinstance(form, forms.Control):
            return self._control(form, instruction, operands, types)
        ((dtype, shape),) = types
        if 0 in shape and not isinstance(form, forms.Gather | forms.Scatter):  # those still check their indices
            return [algebra.filled(shape, 0, dtype)]
        moves = isinstance(form, _MOVES)
        if not isinstance(form, self._reading_narrow):
            operands = [algebra.convert(view, dtypes.widened(view.dtype)) for view in operands]
        primitive = _Primitive(instruction, operands, shape, dtype if moves else dtypes.widened(dtype), attributes)
        return [algebra.convert(self._lower_form(form, primitive), dtype)]

    def _output_types(self, instruction: Instruction, shapes: list[Extents]) -> Any:
        # A user's rule may not take extents, and is run on the real shapes when the kernel is. Ours are run now,
        # since compiled code may take the kernel's place.
        is_deferred = instruction.finds_sizes or not instruction.node.spec.builtin
        if isinstance(instruction.form, forms.Fill) or (
            is_deferred and instruction.form is None and is_symbolic(self._sizes)
        ):
            return [output.type.substitute(self._sizes) for output in instruction.outputs]
        if not instruction.symbols or instruction.node.attributes or not isinstance(instruction.form, forms.Pointwise):
            return instruction.output_types(shapes, self._sizes)
        key = instruction.node.op, *shapes, *(value.type.dtype for value in instruction.inputs)
        if key not in self._pointwise_types:
            self._pointwise_types[key] = instruction.output_types(shapes, self._sizes)
        return self._pointwise_types[key]

    def _on_host(self, instruction: Instruction, operands: list[View], types: Any) -> list[View]:
        self.algebra.origin = instruction
        return self._results(
            self.algebra.fresh(
                t.HostCall((), dtypes.bool_, tuple(operands), instruction, tuple(shape for _, shape in types)),
                pinned=True,
            ),
            types,
        )

    def _control(self, form: forms.Control, instruction: Instruction, operands: list[View], types: Any) -> list[View]:
        if form.kind == "scan":
            return self._scan(instruction, operands, types)
        with suppress(Error):
            return (self._while if form.kind == "while" else self._branch)(instruction, operands, types)
        # A body does not fit these sizes. That is an error only if it runs, which the data decides.
        return self._on_host(instruction, operands, types)

    @singledispatchmethod
    def _lower(self, form: forms.Form, primitive: _Primitive) -> View:
        raise NotImplementedError(f"the compiler has no rule for {form}")

    @_lower.register
    def _pointwise(self, form: forms.Pointwise, primitive: _Primitive) -> View:
        constants = [view.scalar for view in primitive.operands]
        if all(constant is not None for constant in constants):
            return self._computed_now(primitive, list(map(np.asarray, constants)))
        if compare := _COMPARISONS.get(primitive.instruction.node.op.name):
            numbers = [self._numbers.get(view.squeezed(), view.scalar) for view in primitive.operands]
            if all(isinstance(number, Extent | int | np.integer) for number in numbers):
                with checking(self._sizes):  # so that a branch on sizes is chosen now
                    holds = compare(*(number if type(number) is Extent else int(number) for number in numbers))
                return self.algebra.filled(primitive.shape, holds, dtypes.bool_)
        expression = form.expression
        if not callable(expression):
            expression = expression.get(dtypes.kind_of(primitive.operands[-1].dtype)) or expression["any"]
        cheaper = form.specialize(*constants) if form.specialize else None
        arguments = cheaper or expression, primitive.shape, primitive.operands
        scatter = None if "sparse_updates" in self._skipped else as_scatter(self.algebra, *arguments)
        return scatter or self.algebra.map(*arguments)

    def _computed_now(self, primitive: _Primitive, arrays: list[Any]) -> View:
        assert primitive.instruction.node.spec.kernel is not None
        with np.errstate(all="ignore"):
            value = np.asarray(
                primitive.instruction.node.spec.kernel(np, *arrays, **primitive.attributes), primitive.dtype
            )
        return self.algebra.constant(value).broadcast(primitive.shape)

    @_lower.register
    def _fill(self, form: forms.Fill, primitive: _Primitive) -> View:
        size = primitive.instruction.node.attributes["size"]
        if not any(is_extent(self._sizes.get(symbol)) for symbol in symbols_in(size)):
            return self._computed_now(primitive._replace(attributes=primitive.instruction.attributes(self._sizes)), [])
        return self._size(size)

    def _size(self, size: Any) -> View:
        """A dim in int64, or a formula of dims in float64."""
        algebra = self.algebra
        if isinstance(size, Formula):
            operands = [algebra.convert(self._size(part), dtypes.float64) for part in size.arguments]
            return algebra.map(scalars.calling("pow") if size.function is operator.pow else size.function, (), operands)
        if not isinstance(size, Dim):
            return algebra.filled((), size, dtypes.float64)
        with checking(self._sizes):
            value = size.substitute(self._sizes)
        view = algebra.number(value)
        self._numbers[view] = value
        return view

    @_lower.register
    def _iota(self, form: forms.Iota, primitive: _Primitive) -> View:
        return self.algebra.iota(primitive.shape)

    @_lower.register
    def _convert(self, form: forms.Convert, primitive: _Primitive) -> View:
        return primitive.operands[0]

    @_lower.register
    def _barrier(self, form: forms.Barrier, primitive: _Primitive) -> View:
        return self.algebra.barrier(*primitive.operands)

    @_lower.register
    def _reshape(self, form: forms.Reshape, primitive: _Primitive) -> View:
        return self.algebra.reshape(primitive.operands[0], primitive.shape)

    @_lower.register
    def _view(self, form: forms.View, primitive: _Primitive) -> View:
        (x,) = primitive.operands
        view = x.reindex(primitive.shape, *form.index_map(x.shape, **primitive.attributes))
        return view if "sparse_updates" in self._skipped else as_piece(view)

    @_lower.register
    def _concat(self, form: forms.Place, primitive: _Primitive) -> View:
        maps = form.index_maps([view.shape for view in primitive.operands], **primitive.attributes)
        return self.algebra.concat(primitive.shape, primitive.dtype, list(zip(primitive.operands, maps, strict=True)))

    @_lower.register
    def _reduce(self, form: forms.Reduce, primitive: _Primitive) -> View:
        (x,) = primitive.operands
        result = self.algebra.reduce(form.combiner, x, form.axes(x.shape, **primitive.attributes))
        return self.algebra.reshape(self._factorised(result), primitive.shape)

    def _factorised(self, result: View) -> View:
        return result if "outer_products" in self._skipped else factorised(self.algebra, result)

    @_lower.register
    def _cumulative(self, form: forms.Cumulative, primitive: _Primitive) -> View:
        return self.algebra.cumulative(form.combiner, primitive.operands[0], primitive.attributes["axis"])

    @_lower.register
    def _matmul(self, form: forms.MatMul, primitive: _Primitive) -> View:
        result = contractions.matmul(
            self.algebra, primitive.operands[0], primitive.operands[1], primitive.shape, **primitive.attributes
        )
        return self.algebra.reshape(self._factorised(result), primitive.shape)

    @_lower.register
    def _convolution(self, form: forms.Convolution, primitive: _Primitive) -> View:
        lower: Callable[..., View] = {
            "output": contractions.convolve,
            "input": contractions.convolve_input,
            "weight": contractions.convolve_weight,
        }[form.result]
        geometry = contractions.Geometry(*(primitive.attributes[name] for name in contractions.Geometry._fields))
        return lower(self.algebra, *primitive.operands, primitive.shape, geometry)

    @_lower.register
    def _overlap_add(self, form: forms.OverlapAdd, primitive: _Primitive) -> View:
        stride, dilation = primitive.attributes["stride"], primitive.attributes["dilation"]
        return contractions.overlap_add(
            self.algebra, primitive.operands[0], primitive.shape, stride, dilation, [0] * len(stride)
        )

    @_lower.register
    def _check_index(self, form: forms.CheckIndex, primitive: _Primitive) -> View:
        return self._checked(
            primitive.operands[0], *(primitive.attributes[name] for name in ("size", "wrap", "message"))
        )

    def _checked(self, index: View, size: int, wrap: bool = True, message: str = "") -> View:
        """Indices that are safe to use at once: a bad one becomes 0, and the run stops before anything is stored."""
        algebra, unsigned = self.algebra, index.dtype == dtypes.uint64
        bound = _iota_bound(index) if isinstance(index.base, t.Iota) else self._bounds.get(index.base)
        if not index.size or (bound is not None and least(size - bound) >= 0):
            return algebra.convert(index, dtypes.int64)
        if (index, size, wrap) not in self._checks:
            ends = [algebra.reduce(end, index, range(len(index.shape))) for end in ("min", "max")]
            operands = tuple(algebra.convert(end, dtypes.int64) for end in ends)
            check = t.RangeCheck((), dtypes.bool_, operands, size, wrap and not unsigned, unsigned, message)
            self._checks[index, size, wrap] = algebra.fresh(check, pinned=True)
        operands = algebra.convert(index, dtypes.int64), algebra.number(size)
        safe = algebra.map(_in_range, index.shape, operands)
        self._bounds[safe.base] = size
        return safe

    def _all_checked(self, x: View, indices: Sequence[View]) -> list[View]:
        picked: Any = broadcast_shapes(*(index.shape for index in indices))
        return [self._checked(index, size).broadcast(picked) for index, size in zip(indices, x.shape, strict=False)]

    @_lower.register
    def _gather(self, form: forms.Gather, primitive: _Primitive) -> View:
        x, *indices = primitive.operands
        indices = self._all_checked(x, indices)
        if not x.size or 0 in primitive.shape:
            return self.algebra.filled(primitive.shape, 0, primitive.dtype)
        return self.algebra.gather(x, indices)

    @_lower.register
    def _scatter(self, form: forms.Scatter, primitive: _Primitive) -> View:
        x, *indices, updates = primitive.operands
        indices = self._all_checked(x, indices)
        updates = updates.broadcast(indices[0].shape + x.shape[len(indices) :])
        return self.algebra.scatter(x, indices, updates, primitive.attributes["mode"]) if x.size else x

    def _results(self, compound: t.Compound, types: Sequence[Any]) -> list[View]:
        self._keep_checks(compound)
        for dtype, shape in types:
            compound.results.append(self.algebra.fresh(t.Result(squeeze(shape), dtype, (compound.whole,))))
        return [shaped(result, type_[1]) for result, type_ in zip(compound.results, types, strict=True)]

    @contextmanager
    def _inner_scope(self) -> Iterator[None]:
        algebra = self.algebra
        outer = algebra.scope, algebra.origin, self._checks, self._residuals
        algebra.scope, self._checks, self._residuals = Scope(algebra.scope.depth + 1), {}, SavedResiduals(algebra)
        try:
            yield
        finally:
            algebra.scope, algebra.origin, self._checks, self._residuals = outer

    def _stand_ins(self, shapes: Sequence[Extents], like: Sequence[View]) -> tuple[list[t.Input], list[View]]:
        inputs = [self.algebra.input(shape, view.dtype) for shape, view in zip(shapes, like, strict=True)]
        return inputs, list(map(shaped, inputs, shapes))

    def _scan(self, instruction: Instruction, operands: list[View], types: Any) -> list[View]:
        constants, first, sequences = split_loop_inputs(instruction, operands)
        with checking(self._sizes):
            trips, reverse = scan_trips(instruction, [sequence.shape for sequence in sequences], self._sizes)
        if not trips:
            return first + [self.algebra.filled(shape, 0, dtype) for dtype, shape in types[len(first) :]]
        residuals = self._residuals
        with self._inner_scope():
            scan = Scan(self.algebra, first, sequences, trips)
            results = self.program(instruction.bodies[0], constants + scan.arguments)
            scan.close(results, list(self._checks.values()), residuals, self._skipped)
        loop, results = scan.finish(reverse, residuals)
        self._keep_checks(loop)
        return results

    def _keep_checks(self, compound: t.Compound) -> None:
        """Those inside it must be made even if no result needs it."""
        if any(block.checks for block in t.blocks_of(compound)):
            self._checks[compound] = compound

    def _while(self, instruction: Instruction, operands: list[View], types: Any) -> list[View]:
        algebra = self.algebra
        constants, first, _ = split_loop_inputs(instruction, operands)
        first.append(algebra.filled((), 0, dtypes.int64))  # the count of trips is one more carry
        blocks, carries = list[Block](), []
        for program in instruction.bodies:
            with self._inner_scope():
                stand_ins, (*carried, count) = self._stand_ins([view.shape for view in first], first)
                results = self.program(program, constants + carried)
                count = algebra.combine("add", [count, algebra.filled((), 1, dtypes.int64)])
                blocks.append(self.block([*results, count] if blocks else results))
                carries.append(stand_ins)
        test, body = blocks
        inputs = (*algebra.own_copies(first), *_captured(test), *_captured(body))
        loop = t.ScanOrWhile((), dtypes.bool_, inputs, carries, [], body, test, 0, False)
        return self._results(algebra.fresh(loop, pinned=True), types)

    def _branch(self, instruction: Instruction, operands: list[View], types: Any) -> list[View]:
        flag, *outer = operands
        if flag.scalar is not None:
            return self.program(instruction.bodies[0 if flag.scalar else 1], outer)
        blocks, stand_ins = [], []
        for program in instruction.bodies:
            with self._inner_scope():
                inputs, views = self._stand_ins([view.shape for view in outer], outer)
                blocks.append(self.block(self.program(program, views)))
                stand_ins.append(inputs)
        read = (flag, *(view.squeezed() for view in outer), *(view for block in blocks for view in _captured(block)))
        return self._results(
            self.algebra.fresh(t.Conditional((), dtypes.bool_, read, tuple(blocks), stand_ins), pinned=True), types
        )


def _in_range(index: Scalar, size: Scalar) -> Scalar:
    wrapped = scalars.select(index < 0, index + size, index)
    return scalars.select(wrapped.astype(dtypes.uint64) < size.astype(dtypes.uint64), wrapped, 0)


def _iota_bound(view: View) -> Number:
    return view.starts[0] + 1 if len(view.starts) == 1 and not any(view.axis_strides) else view.base.size


def _captured(block: Block) -> list[View]:
    return [tensor.whole for tensor in t.reachable(block)[1]]
