"""Finding the op that is to blame for a NaN or infinity."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from anydiff.executors.interpreter import Interpreter, NDArray
from anydiff.executors.program import Bindings, Instruction, Program, Value, flatten
from anydiff.executors.pruning import prune
from anydiff.ir import Variable, dtypes, forms
from anydiff.ir.node import Function, Node, upstream
from anydiff.ir.record import spec, undifferentiated
from anydiff.ir.variable import source_of
from anydiff.ops.logic import where
from anydiff.support.errors import NotFiniteError, details, located
from anydiff.support.source import Source


class _Cause(NamedTuple):
    maker: Node | Variable | None  # an op, or a feed or stored value; None is whatever a body was given
    is_nan: bool
    infinity: _Cause | None = None  # that the NaN was made from


def is_finite(array: NDArray) -> bool:
    return not dtypes.is_float(array.dtype) or bool(np.isfinite(array).all())


def _masks(array: NDArray) -> dict[bool, NDArray]:
    """Where it is NaN, under True, and then where it is infinite, for those of the two that it has."""
    masks = {} if is_finite(array) else {True: np.isnan(array), False: np.isinf(array)}
    return {is_nan: mask for is_nan, mask in masks.items() if mask.any()}


def _body_to_inline(node: Node) -> Function | None:
    """The derivative of a loop or branch stays whole. Inlined, it would take the blame for every op inside."""
    op = undifferentiated(node.op)
    return None if isinstance(spec(op).traits.form, forms.Control) else node.body


class _Tracer(Interpreter):
    """Follows each NaN and infinity from its maker. Many are harmless, such as those that a `where` drops."""

    def __init__(self, sizes: Bindings, training: bool) -> None:
        super().__init__(sizes)
        self._training = training
        self.causes: dict[Value, list[_Cause]] = {}  # that of its NaNs, then that of its infinities
        self._from_bodies: list[list[_Cause]] = []
        self._programs: dict[Function, Program] = {}

    def _run(self, program: Program, inputs: Sequence[NDArray]) -> list[NDArray]:
        for value, array in zip(program.inputs, inputs, strict=True) if self._from_bodies else ():
            self.note(value, array, None)
        results = super()._run(program, inputs)
        if self._from_bodies:
            self._from_bodies[-1] += [cause for value in program.outputs for cause in self.causes.get(value, ())]
        return results

    def note(self, value: Value, array: NDArray, maker: Variable | None) -> None:
        self.causes[value] = [_Cause(maker, is_nan) for is_nan in _masks(array)]

    def _run_instruction(self, instruction: Instruction, inputs: list[NDArray]) -> list[NDArray]:
        self._from_bodies.append([])
        body = instruction.node.body
        if body is not None and body not in self._programs:
            self._programs[body] = prune(flatten(body, self._training, body_of=_body_to_inline))
        results = (
            super()._run_instruction(instruction, inputs) if body is None else self._run(self._programs[body], inputs)
        )
        # An op with no line of the user's is the loop's own, such as the sum of the trips' gradients.
        inner = [cause for cause in self._from_bodies.pop() if cause.maker is not None and _source(cause.maker)]
        for value, array in zip(instruction.outputs, results, strict=True):
            self.causes[value] = [self._cause(instruction, inputs, *found, inner) for found in _masks(array).items()]
        return results

    def _kernel(self, instruction: Instruction, inputs: list[NDArray], types: Any) -> list[NDArray]:
        return inputs if instruction.node.spec.traits.prints else super()._kernel(instruction, inputs, types)

    def _cause(
        self, instruction: Instruction, inputs: list[NDArray], is_nan: bool, bad: NDArray, inner: list[_Cause]
    ) -> _Cause:
        """Why a result is NaN, or else infinite, at the places `bad`."""
        places = [bad, bad & inputs[0], bad & ~inputs[0]] if instruction.node.op is where else [bad] * len(inputs)
        given = [
            cause
            for value, array, read in zip(instruction.inputs, inputs, places, strict=True)
            for cause in self.causes.get(value, ())
            if not instruction.node.elementwise or (read & _masks(array)[cause.is_nan]).any()
        ] + inner
        alike = next((cause for cause in given if cause.is_nan == is_nan), None)
        return alike or _Cause(instruction.origin, is_nan, next(iter(given), None) if is_nan else None)


def blame(
    watched: Mapping[Variable, str],
    inputs: Mapping[Variable, NDArray],
    sizes: Bindings,
    *,
    training: bool,
    consequence: str = "",
) -> NotFiniteError | None:
    """Compute `watched` again, on NumPy, and name the op that made the first that is not finite, if any is.

    `watched` says what to call each. `inputs` has the values of all that they are computed from.
    """
    # Flattened anew, to keep the derivatives of loops apart from what is around them.
    function = Function(tuple(inputs), tuple(upstream(list(watched))), tuple(watched))
    program, tracer = prune(flatten(function, training, body_of=_body_to_inline)), _Tracer(sizes, training)
    for (leaf, array), value in zip(inputs.items(), program.inputs, strict=True):
        tracer.note(value, array, leaf)
    results = tracer.run(program, list(inputs.values()))
    for (variable, what), value, array in zip(watched.items(), program.outputs, results, strict=True):
        if value.constant is not None:
            tracer.note(value, array, variable)
        for cause in tracer.causes[value]:
            return _error(cause, f"that reached {what}{consequence}", tracer.sizes)
    return None


def _error(cause: _Cause, outcome: str, sizes: Bindings) -> NotFiniteError:
    kind, maker = "a NaN" if cause.is_nan else "an infinity", cause.maker
    if isinstance(maker, Variable):
        return located(NotFiniteError(f"it holds {kind} {outcome}"), _label(maker), source=source_of(maker))
    assert maker is not None
    error = NotFiniteError(f"it made {kind} {outcome}")
    maker.blame(error, sizes)
    earlier = cause.infinity.maker if cause.infinity else None
    if earlier is not None and earlier is not maker:
        where = f", built at {_source(earlier)}" if _source(earlier) else ""
        details(error).operands += (f"from an infinity of {_label(earlier)}{where}",)
    return error


def _source(maker: Node | Variable) -> Source | None:
    return source_of(maker) if isinstance(maker, Variable) else maker.source


def _label(maker: Node | Variable) -> str:
    return f'{maker.kind} "{maker.name}"' if isinstance(maker, Variable) else f'{maker.op.name} "{maker.label}"'
