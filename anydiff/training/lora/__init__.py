"""Low-rank adaptation (Hu et al., 2021): training two thin factors of a change to a matrix, in place of the matrix."""

from __future__ import annotations

import math
import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from anydiff.ir import ArgumentError, Variable, core, dtypes, shapes
from anydiff.ir.node import Node, free_variables, upstream
from anydiff.ir.variable import holds_state, is_literal
from anydiff.runtime.graph import BaseGraph
from anydiff.runtime.storage import require_stored
from anydiff.support.errors import UnsupportedOpError
from anydiff.training import freezing
from anydiff.training.lora import editing
from anydiff.training.lora.low_rank import Adapting, DroppingZeros, Update
from anydiff.training.lora.matrices import decoded_matrices, is_matrix

_RANDOM, _ZERO, _SCALE = ".lora_A", ".lora_B", ".lora_scale"


class _Adapter(NamedTuple):
    """The weight's matrix is used as if `scale * left @ right` were added to it."""

    weight: Variable
    left: Variable
    right: Variable
    scale: Variable

    @property
    def zero(self) -> Variable:
        """The factor on the side of the outputs, which starts as zeros."""
        return self.left if self.left.name.endswith(_ZERO) else self.right

    def added_to(self, matrix: Any) -> Any:
        wide = self.left.value * self.scale.value @ self.right.value
        wide += matrix
        return wide


class Lora:
    """A graph's adapters. `ad.lora` returns those that it made, and `ad.Lora(sd)` finds all, as after `ad.load`."""

    def __init__(self, sd: BaseGraph, weights: Sequence[Variable] | None = None) -> None:
        self._sd = _graph(sd)
        self._adapters = [own for own in _adapters_of(sd) if weights is None or own.weight in set(weights)]
        if not self._adapters:
            raise ArgumentError("the graph has no adapters; make them with ad.lora")

    @property
    def weights(self) -> list[Variable]:
        """The stored values that are adapted."""
        return [adapter.weight for adapter in self._adapters]

    @property
    def variables(self) -> list[Variable]:
        """The factors, which are what trains."""
        return [factor for adapter in self._adapters for factor in (adapter.left, adapter.right)]

    def merge(self) -> None:
        """Add each change to its weight, and take the adapters out. The graph computes what it did.

        A quantised weight gives way to a float one, `<name>.merged`, since rounding it again would lose the change.
        """
        sd = self._sd
        with core(sd).build_lock:
            self._adapters = [adapter for adapter in self._adapters if adapter.left in sd]
            if self._adapters:
                _merge(sd, self._adapters)
            self._adapters = []

    def __repr__(self) -> str:
        count = sum(require_stored(factor).size for factor in self.variables)
        return f"<LoRA of {len(self._adapters)} matrices, with {count:,} values to train>"


def lora(sd: BaseGraph, pattern: Any, *, rank: int, alpha: float | None = None) -> Lora:
    """Adapt the matrices that match `pattern`, in place, and freeze all other weights and running statistics.

    Wherever the graph multiplies by such a matrix or looks its rows up, it now adds the same for `alpha / rank` times
    the product of two trainable factors, `<name>.lora_A` and `<name>.lora_B`. By default `alpha` is `rank`.
    """
    if not shapes.is_int(rank) or rank < 1:
        raise ArgumentError(f"rank must be an integer of at least 1, not {rank!r:.60}")
    shapes.require_range(rank if alpha is None else alpha, "alpha", sys.float_info.min, sys.float_info.max)
    with core(_graph(sd)).transaction():
        nodes, earlier = editing.all_nodes(sd), _adapters_of(sd)
        matrices, summed_axes = _chosen(sd, pattern, nodes, earlier)
        updates, scale = dict[Variable, Update](), 1 if alpha is None else alpha / rank
        with core(sd).setting(reusing=False):
            adapters = [_new_adapter(sd, w, own[0], summed_axes[w], int(rank), scale) for w, own in matrices.items()]
        for weight, left, right, factor in adapters:
            with core(sd).unlisted():
                updates |= dict.fromkeys(matrices[weight], Update(weight, left * factor, right))
        editing.replace(sd, Adapting(sd, updates).replacements(nodes))
        freezing.freeze_model(sd, sparing={factor for own in earlier + adapters for factor in (own.left, own.right)})
        return Lora(sd, list(matrices))


def with_scales(sd: BaseGraph, values: Sequence[Variable]) -> list[Variable]:
    """`values`, and the scale of each adapter that has a factor among them, since that means nothing without it."""
    given = set(values)
    scales = [own.scale for own in _adapters_of(sd) if own.left in given or own.right in given]
    return list(dict.fromkeys([*values, *scales]))


def _graph(sd: Any) -> BaseGraph:
    if not isinstance(sd, BaseGraph):
        raise ArgumentError(f"expected an ad.Graph, not {sd!r:.60}")
    return sd


def _adapters_of(sd: BaseGraph) -> list[_Adapter]:
    """They are known by their names, and the left factor is the older, so files need to hold nothing more."""
    factors: dict[str, list[Variable]] = {}
    for variable in freezing.model_values(sd):
        if variable.name.endswith((_RANDOM, _ZERO)):
            factors.setdefault(variable.name.rpartition(".")[0], []).append(variable)
    return [
        _Adapter(sd[name], own[0], own[1], sd[name + _SCALE])
        for name, own in factors.items()
        if len(own) == 2 and name in sd and name + _SCALE in sd
    ]


def _stored_parts(adapters: Sequence[_Adapter]) -> set[Variable]:
    return {variable for adapter in adapters for variable in adapter[1:]}


def _chosen(
    sd: BaseGraph, pattern: Any, nodes: Sequence[Node], earlier: Sequence[_Adapter]
) -> tuple[dict[Variable, list[Variable]], dict[Variable, int]]:
    """The matrices of each weight that matches, and which of their axes products sum over."""
    parts = _stored_parts(earlier)
    decoded = decoded_matrices(nodes, parts)
    stored = [v for v in freezing.model_values(sd) if v not in parts and not holds_state(v)]
    matrices = {v: decoded.get(v, [v]) for v in stored if v in decoded or is_matrix(v)}
    with core(sd).unlisted():  # a trial, to see how each is used
        trials = {
            matrix: Update(weight, sd.zeros((matrix.shape[0], 1)), sd.zeros((1, matrix.shape[1])))
            for weight in freezing.selected(sd, pattern, "matrix", *_preferred(list(matrices), decoded))
            for matrix in matrices[weight]
        }
        trial = Adapting(sd, trials)
        trial.replacements(nodes)
    axes = dict.fromkeys(trial.looked_up, 1) | trial.summed_axes
    used = [weight for weight in matrices if weight in axes]
    chosen = freezing.selected(sd, pattern, "matrix that the graph multiplies by or looks up", used)
    for weight in chosen:
        if any(weight is adapter.weight for adapter in earlier):
            raise ArgumentError(f'"{weight.name}" has an adapter already; ad.Lora(sd).merge() adds it in')
        if len(matrices[weight]) > 1:
            raise UnsupportedOpError(f'"{weight.name}" is dequantised in more than one place, so it cannot be adapted')
    return {weight: matrices[weight] for weight in chosen}, axes


def _preferred(weights: list[Variable], decoded: Mapping[Variable, Any]) -> tuple[list[Variable], ...]:
    """A plain constant, such as a filter bank, is meant only by a pattern that matches no weight."""
    return [weight for weight in weights if weight in decoded or freezing.is_learned(weight)], weights


def _new_adapter(sd: BaseGraph, weight: Variable, matrix: Variable, axis: int, rank: int, scale: float) -> _Adapter:
    (rows, columns), dtype = map(int, matrix.shape), dtypes.widened(matrix.dtype)
    bound = 1 / math.sqrt((rows, columns)[axis])  # as PyTorch's linear layer starts

    def factor(is_random: bool, shape: tuple[int, int]) -> Variable:
        draw = (lambda shape, generator: generator.uniform(-bound, bound, shape)) if is_random else None
        return sd.var(weight.name + (_RANDOM if is_random else _ZERO), shape=shape, dtype=dtype, init=draw)

    with core(sd).names.unscoped():
        left, right = factor(axis == 0, (rows, rank)), factor(axis == 1, (rank, columns))
        return _Adapter(weight, left, right, sd.constant(weight.name + _SCALE, scale, dtype))


def _merge(sd: BaseGraph, adapters: Sequence[_Adapter]) -> None:
    nodes, parts = editing.all_nodes(sd), _stored_parts(adapters)
    decoded = decoded_matrices(nodes, _stored_parts(_adapters_of(sd)))
    values: dict[Variable, Any] = {adapter.zero: np.zeros_like(adapter.zero.value) for adapter in adapters}
    with core(sd).transaction(), core(sd).names.unscoped():
        replacements = DroppingZeros(sd, values).replacements(nodes)
        stale = _derived(parts, upstream(replacements))
        for adapter in adapters:
            if adapter.weight not in decoded:
                values[adapter.weight] = adapter.added_to(adapter.weight.value)
                continue
            matrix = decoded[adapter.weight][0]
            merged = sd.var(f"{adapter.weight.name}.merged", adapter.added_to(matrix.eval()), dtype=matrix.dtype)
            replacements[matrix], decoding = sd.convert_to_constant(merged), upstream([matrix])
            stale.update(free_variables([], decoding), (output for node in decoding[:-1] for output in node.outputs))
        # What was built on the adapters since, such as a gradient, still reads them, and must now get nothing.
        core(sd).values.write(values)
    editing.replace(sd, replacements)
    editing.drop_unused(sd, {variable for variable in stale if not is_literal(variable)})


def _derived(sources: set[Variable], nodes: Sequence[Node]) -> set[Variable]:
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.inputs):
            found.update(node.outputs)
    return found
