"""Checking derivatives against finite differences, in float64."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from anydiff.api.graph import Graph
from anydiff.executors.interpreter import Interpreter, NDArray
from anydiff.executors.program import Instruction, Program
from anydiff.executors.pruning import split_at_input
from anydiff.ir import ArgumentError, Variable, core, dtypes, forms, shapes
from anydiff.ir.cloning import expand
from anydiff.ir.node import Node, map_slots, positions, upstream
from anydiff.ir.record import spec
from anydiff.ir.variable import has_value, set_name
from anydiff.runtime.feeds import bind_sizes, read_feeds, require_fed
from anydiff.runtime.graph_core import key_base
from anydiff.runtime.running import program_for, sizes_needed
from anydiff.support.errors import GradientError
from anydiff.support.source import warn
from anydiff.transforms.derivatives import float_variable

_TOLERANCE = 1e-5  # relative to the size of the derivative
_ROUNDING = 1e-9  # relative to the size of the function: what a central difference loses to rounding
_STEPS = (1e-5, 1e-7, 1e-3, 1e-9)  # the later ones are for functions that bend sharply, or are far from 0
_MAX_SINGLE_ELEMENTS = 3
_RANDOM_DIRECTIONS = 3
_PROBE_STREAMS = 2**40  # far from the streams that the graph uses


def check_gradients(y: Any, wrt: Any, feeds: Any = None, order: int = 1, *, training: bool = False) -> None:
    """Compare the derivatives of `y` with respect to `wrt`, up to `order`, with finite differences.

    Everything is computed in float64, whatever the graph's dtypes. Random draws and the results of
    `stop_gradient` are held fixed. Raises `GradientError` naming the first op whose derivative is
    wrong, and warns if `y` has a kink at these values, where differences say nothing.
    """
    candidates = [
        *(y if isinstance(y, list | tuple) else [y]),
        *(wrt if isinstance(wrt, list | tuple) else [wrt]),
        *(feeds if isinstance(feeds, Mapping) else ()),
    ]
    sd = next((v.graph for v in candidates if isinstance(v, Variable)), None)
    if not isinstance(sd, Graph):
        raise ArgumentError("y or wrt must be a variable, so that the graph is known")
    (order,) = shapes.as_ints(order, 1, "order")
    outputs = [float_variable(sd, output, "y") for output in core(sd).resolve_all(y)]
    inputs = [
        float_variable(sd, x, "each of wrt")
        for x in (sd.variables("variable") if wrt is None else core(sd).resolve_all(wrt))
    ]
    if not outputs or not inputs:
        raise ArgumentError(f"there is nothing to check: {'wrt' if outputs else 'y'} holds no variable")
    with core(sd).unlisted():
        streams, core(sd).root.streams = core(sd).root.streams, core(sd).root.streams + _PROBE_STREAMS
        try:
            _Checker(sd, feeds, training, order).check(outputs, inputs)
        finally:
            core(sd).root.streams = streams


class _Checker:
    def __init__(self, sd: Graph, feeds: Any, training: bool, order: int) -> None:
        self._sd, self._training, self._order = sd, shapes.as_flag(training, "training"), order
        self._fed = read_feeds(sd, feeds)
        self._sizes = bind_sizes(sd, {p: array.shape for p, array in self._fed.items()}, ())
        self._generator = np.random.default_rng(0)

    def check(self, outputs: list[Variable], wrt: list[Variable]) -> None:
        mismatch = next(self._mismatches(outputs, wrt, lenient=False), None)
        if mismatch is not None:
            raise self._culprit(upstream(outputs), set(wrt)) or GradientError(mismatch[1])

    def _mismatches(self, outputs: list[Variable], wrt: list[Variable], lenient: bool) -> Iterator[tuple[int, str]]:
        """Order by order: each gradient, weighed at random, is the function whose gradient is checked next."""
        sd, magnitude = self._sd, 0.0
        wrt = list(wrt)
        for order in range(1, self._order + 1):
            probes = [sd.random.normal(output.shape, dtype=output.dtype) for output in outputs]
            terms = [output * probe for output, probe in zip(outputs, probes, strict=True)]
            found = core(sd).backpropagate(list(zip(outputs, probes, strict=True)), wrt)
            gradients = [sd.zeros_like(x) if g is None else g for x, g in zip(wrt, found, strict=True)]
            values = self._evaluate([*wrt, *gradients, *terms])
            magnitude = max(magnitude, sum(float(np.abs(t[np.isfinite(t)]).sum()) for t in values[2 * len(wrt) :]))
            for x, at, gradient in zip(wrt, values, values[len(wrt) :], strict=False):
                problem = self._compare(terms, x, at, gradient, magnitude, lenient)
                if problem is not None:
                    yield order, f'the derivative of order {order} with respect to "{x.name}" {problem}'
            outputs = [gradient for gradient in found if gradient is not None]
            if not outputs:
                return
            if order == 1:  # a `_bp` op is a function of the arriving gradient too, which jvp relies on
                for probe in probes:
                    set_name(probe, "the output's gradient")
                wrt += probes

    def _program(
        self, outputs: Sequence[Variable], cut_at: Mapping[Variable, NDArray]
    ) -> tuple[Program, dict[Variable, NDArray]]:
        """The program, and its inputs with their values."""
        program, inputs = program_for(outputs, self._training, list(cut_at))
        key = np.array(key_base(self._sd.seed, "check"), np.uint64)
        known = {v: v.value for v in inputs if has_value(v)} | {**self._fed, core(self._sd).run_key: key, **cut_at}
        require_fed(inputs, known)
        bind_sizes(self._sd, {p: array.shape for p, array in self._fed.items()}, sizes_needed(program))
        return program, {variable: known[variable] for variable in inputs}

    def _evaluate(self, outputs: Sequence[Variable]) -> list[NDArray]:
        program, inputs = self._program(outputs, {})
        interpreter = Interpreter(self._sizes, wide=True)
        results = interpreter.run(program, list(inputs.values()))
        self._sizes = interpreter.sizes
        return results

    def _function(self, outputs: Sequence[Variable], x: Variable, at: NDArray) -> Callable[[NDArray], list[NDArray]]:
        """`outputs` as a function of `x`'s value. What `stop_gradient` gives in the first call, it keeps giving."""
        program, inputs = self._program(outputs, {x: at})
        fixed, moving = split_at_input(program, program.inputs[[v is x for v in inputs].index(True)])
        once = Interpreter(self._sizes, wide=True)
        others = once.run(fixed, list(inputs.values()))
        held: list[list[NDArray]] = []

        def run(value: NDArray) -> list[NDArray]:
            earlier = iter(list(held))

            def hold(instruction: Instruction, results: list[NDArray]) -> list[NDArray]:
                if not _is_held(instruction):
                    return results
                kept = next(earlier, None)
                if kept is None:
                    held.append(results)
                return kept if kept is not None and kept[0].shape == results[0].shape else results

            return Interpreter(once.sizes, wide=True, watch=hold).run(moving, [value, *others])

        return run

    def _directions(self, shape: tuple[int, ...], size: int) -> Iterator[NDArray]:
        if size <= _MAX_SINGLE_ELEMENTS:
            yield from np.eye(size).reshape((size, *shape))
        else:
            yield from self._generator.standard_normal((_RANDOM_DIRECTIONS, *shape))

    def _compare(
        self,
        terms: list[Variable],
        x: Variable,
        at: NDArray,
        gradient: NDArray,
        magnitude: float,
        lenient: bool,
    ) -> str | None:
        function = self._function(terms, x, at)
        center = function(at)

        def slope(direction: NDArray, step: float) -> float:
            moved = function(np.asarray(at + step * direction))
            if any(a.shape != b.shape for a, b in zip(moved, center, strict=True)):
                return float("nan")
            # Terms that are not finite to begin with, such as masked logits, have no slope to compare.
            return (
                sum(float(np.where(np.isfinite(b), a - b, 0).sum()) for a, b in zip(moved, center, strict=True)) / step
            )

        with np.errstate(all="ignore"):
            for direction in self._directions(at.shape, at.size):
                parts = np.where(direction == 0, 0, gradient * direction)
                claimed, scale = float(parts.sum()), float(np.sqrt(np.square(parts).sum()))
                if lenient and not np.isfinite(claimed):
                    continue
                sides = []
                for step in _STEPS:
                    sides.append((slope(direction, -step), slope(direction, step)))
                    if abs(sum(sides[-1]) / 2 - claimed) <= _TOLERANCE * scale + _ROUNDING * magnitude < np.inf:
                        break
                else:
                    if not _has_kink(sides, magnitude):
                        measured = sum(sides[0]) / 2
                        return f"is {claimed:.8g} along a test direction, but finite differences give {measured:.8g}"
                    if not lenient:
                        warn(
                            f'there is a kink or a jump at this value of "{x.name}", so its derivative was not checked'
                        )
                    return None
        return None

    def _culprit(self, nodes: Sequence[Node], active: set[Variable]) -> GradientError | None:
        """Check each op alone, on the values that it has in the graph."""
        sd = self._sd
        for node in nodes:
            ports = core(sd).gradient_ports(node.op)
            moving = {at: v for at, v in positions(node.arguments) if at[0] in ports and v in active}
            if not moving:
                continue
            active.update(output for output in node.outputs if dtypes.is_float(output.dtype))
            # Each input gets a variable of its own: in my_mul(x, x), two mistakes could cancel.
            own = {at: sd.identity(variable) for at, variable in moving.items()}
            for (port, _), variable in own.items():
                set_name(variable, port)
            arguments = map_slots(node.arguments, lambda at, variable, own=own: own.get(at, variable))  # type: ignore[misc]
            alone = core(sd).add_node(node.op, arguments, node.attributes, key=node.key, request=node.request)
            outputs = [output for output in alone.outputs if dtypes.is_float(output.dtype)]
            mismatch = next(self._mismatches(outputs, list(own.values()), lenient=True), None)
            if mismatch is not None:
                return self._within(alone, set(own.values())) or self._blame(node, mismatch[1])
        return None

    def _within(self, node: Node, active: set[Variable]) -> GradientError | None:
        """If the node's derivative comes from its body, the op at fault is in there."""
        rule, inputs = core(self._sd).derivative_of(node.op), node.inputs
        if isinstance(form := node.spec.traits.form, forms.Control):
            bodies = node.regions[-1:] if form.kind == "while" else node.regions
            sequences = node.arguments.get("sequences", ())
            firsts = {sequence: sequence[-1 if node.attributes["reverse"] else 0] for sequence in sequences}
            inputs = tuple(firsts.get(variable, variable) for variable in inputs[form.kind == "branch" :])
            active = {variable for variable in inputs if dtypes.is_float(variable.dtype)}
        else:
            bodies = [node.body] if node.body is not None and rule is not None and spec(rule).derived else []
        found = (self._culprit(expand(self._sd, body, inputs)[0], set(active)) for body in bodies)
        return next(filter(None, found), None)

    def _blame(self, node: Node, problem: str) -> GradientError:
        rule = core(self._sd).derivative_of(node.op)
        error = GradientError(f"{rule.name if rule else 'its derivative'} is wrong: {problem}")
        node.blame(error, self._sizes)
        return error


def _is_held(instruction: Instruction) -> bool:
    """Whether it is a `stop_gradient` of the forward pass. One in a derivative rule makes higher orders wrong."""
    if not isinstance(instruction.form, forms.Reshape) or not instruction.form.blocks_gradient:
        return False
    op = instruction.origin.op
    while (forward := spec(op).forward) is not None and (
        spec(op).derived or isinstance(spec(forward).traits.form, forms.Control)
    ):
        op = forward
    return spec(op).forward is None


def _has_kink(sides: Sequence[tuple[float, float]], magnitude: float) -> bool:
    """Whether the slopes to the left and the right differ, and come no closer as the step shrinks."""
    coarse, fine = (abs(right - left) for left, right in sides[:2])
    return bool(fine > 0.5 * coarse > 1e3 * _ROUNDING * magnitude) and all(np.isfinite(sides[1]))
