"""Gradients and products with Jacobians, as variables. All of them come from the one backward pass."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from anydiff.ir import ArgumentError, Builder, DTypeError, Operand, Variable, core, dtypes
from anydiff.ir.node import Node
from anydiff.ir.variable import describe, producer
from anydiff.support.errors import GradientError
from anydiff.support.source import warn


def float_variable(sd: Builder, variable: Variable | str, what: str) -> Variable:
    found = core(sd).resolve(variable)
    if not dtypes.is_float(found.dtype):
        raise DTypeError(f'{what} must be a float variable, but "{found.name}" is {found.dtype}')
    return found


def several(sd: Builder, x: Any, what: str) -> list[Variable]:
    return [float_variable(sd, item, what) for item in (x if isinstance(x, list | tuple) else [x])]


def require_used(sd: Builder, y: Any, x: Any, other_advice: str = "") -> None:
    """A derivative counts as computed from all that its function was, even if it has become constant."""
    pending, asked = several(sd, y, "y"), several(sd, x, "x")
    unseen, nodes = {variable for variable in asked if producer(variable) is not None}, set[Node]()
    while pending and unseen:
        variable = pending.pop()
        unseen.discard(variable)
        node: Any = producer(variable)
        while isinstance(node, Node) and node not in nodes:
            nodes.add(node)
            pending += node.inputs
            node = node.serves
            pending += node.outputs if isinstance(node, Node) else ()
    for variable in filter(unseen.__contains__, asked):
        raise GradientError(
            f"y was not computed from {describe(variable)}, so its derivative would be zeros. Differentiate by a "
            f"variable that y was made from, and index the result{other_advice}"
        )


def like(x: Any, results: list[Any]) -> Any:
    return results if isinstance(x, list | tuple) else results[0]


def _directions(sd: Builder, x: Any, dx: Any, what: str) -> list[tuple[Variable, Variable]]:
    """Each variable in `x` with its direction in `dx`, which is ones if None, in the variable's type."""
    variables = several(sd, x, what)
    given = [None] * len(variables) if dx is None else dx if isinstance(x, list | tuple) else [dx]
    if not isinstance(given, list | tuple) or len(given) != len(variables):
        raise ArgumentError(f"{what} is a list of {len(variables)}, so d{what} must be too")
    pairs = []
    for variable, direction in zip(variables, given, strict=True):
        seed = sd.ones_like(variable) if direction is None else sd.as_variable(direction, variable.dtype)
        pairs.append((variable, seed if seed.shape == variable.shape else sd.broadcast_to(seed, variable.shape)))
    return pairs


def _pulled_back(sd: Builder, seeds: Sequence[tuple[Variable, Variable]], wrt: list[Variable]) -> list[Variable]:
    given = {seed for _, seed in seeds}
    return [
        sd.zeros_like(x) if gradient is None else sd.identity(gradient) if gradient in given else gradient
        for x, gradient in zip(wrt, core(sd).backpropagate(seeds, wrt), strict=True)
    ]


def grad(sd: Builder, y: Any, x: Any, dy: Operand | None = None) -> Any:
    return like(x, _pulled_back(sd, _directions(sd, y, dy, "y"), several(sd, x, "x")))


def tangents(
    sd: Builder, outputs: Sequence[Variable], moves: Sequence[tuple[Variable, Variable]], only: Variable | None = None
) -> list[Variable]:
    """How the outputs change as each variable moves in its direction, or `only` where that mask is true."""
    # The gradient is linear in dy, and its derivative with respect to dy is the Jacobian itself.
    probes = [sd.zeros_like(output) for output in outputs]
    gradients = core(sd).backpropagate(list(zip(outputs, probes, strict=True)), [variable for variable, _ in moves])
    pairs = ((g, move) for g, (_, move) in zip(gradients, moves, strict=True) if g is not None)
    return _pulled_back(sd, [(g if only is None else sd.where(only, g, 0), move) for g, move in pairs], probes)


def jvp(sd: Builder, y: Any, x: Any, dx: Any) -> Any:
    return like(y, tangents(sd, several(sd, y, "y"), _directions(sd, x, dx, "x")))


def hvp(sd: Builder, y: Any, x: Any, dx: Any) -> Any:
    moves = _directions(sd, x, dx, "x")
    wrt = [variable for variable, _ in moves]
    seeds = [(g, move) for g, (_, move) in zip(grad(sd, y, wrt), moves, strict=True)]
    return like(x, _pulled_back(sd, seeds, wrt))


def loss_gradients(sd: Builder, losses: list[Variable], wrt: list[Variable]) -> tuple[list[Variable], list[Variable]]:
    """Unlisted gradients of the sum of `losses`, and those of `wrt` that it does not depend on."""
    with core(sd).unlisted():
        found = core(sd).backpropagate(_directions(sd, losses, None, "a loss"), several(sd, wrt, "each of wrt"))
        gradients = [sd.zeros_like(x) if g is None else g for x, g in zip(wrt, found, strict=True)]
    return gradients, [x for x, gradient in zip(wrt, found, strict=True) if gradient is None]


def warn_of_unreached(unreached: list[Variable]) -> None:
    if unreached:
        names = ", ".join(f'"{variable.name}"' for variable in unreached)
        warn(f"the loss has no derivative with respect to {names}, so the gradient there is zeros")
