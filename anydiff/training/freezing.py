"""Which stored values are the model's, and freezing them by name."""

from __future__ import annotations

from collections.abc import Container, Iterable
from typing import Any

from anydiff.ir import ArgumentError, Variable, core, dtypes
from anydiff.ir.names import matching, no_match
from anydiff.ir.variable import has_value, holds_state, is_fixed
from anydiff.runtime.graph import BaseGraph
from anydiff.runtime.graph_core import flattened
from anydiff.training.listeners import is_best_figure
from anydiff.training.state_updates import keepers
from anydiff.training.step import state_of, steps_of


def model_values(sd: BaseGraph) -> list[Variable]:
    """The stored values that can change, without what steps and listeners keep for themselves."""
    of_steps = {state for step in steps_of(sd).values() for state in state_of(step).own_states}
    stored = (variable for variable in core(sd).names if has_value(variable) and not is_fixed(variable))
    return [variable for variable in stored if variable not in of_steps and not is_best_figure(variable)]


def is_learned(variable: Variable) -> bool:
    """Whether it is a weight or a state, frozen or not. Other constants, such as masks, never were."""
    return variable.kind != "constant" or holds_state(variable) or variable in core(variable.graph).names.frozen


def selected(sd: BaseGraph, patterns: Any, what: str, *choices: list[Variable]) -> list[Variable]:
    """What each pattern matches in the first of `choices` that has a match. A variable stands for itself."""
    given, found = flattened([patterns]), list[Variable]()
    if not given:
        raise ArgumentError("give at least one name, scope or pattern")
    for pattern in given:
        if isinstance(pattern, Variable):
            name, own = pattern.name, core(sd).own(pattern)
            matches = ([v for v in among if v is own] for among in choices)
        else:
            name, matches = pattern, (matching(pattern, among) for among in choices)
        first = next(filter(None, matches), None)
        if first is None:
            raise no_match(name, what, choices[0])
        found += first
    return list(dict.fromkeys(found))


def freeze(sd: BaseGraph, patterns: Any) -> list[Variable]:
    with core(sd).build_lock:
        return [core(sd).convert(variable, "constant") for variable in _with_statistics(sd, _meant(sd, patterns))]


def unfreeze(sd: BaseGraph, patterns: Any) -> list[Variable]:
    with core(sd).build_lock:
        found = _with_statistics(sd, _meant(sd, patterns))
        for variable in (variable for variable in found if variable.kind == "constant"):
            core(sd).convert(variable, "state" if holds_state(variable) else "variable")
        return found


def freeze_model(sd: BaseGraph, sparing: Container[Variable]) -> None:
    """All weights and running statistics. States that only `updates=` changes go on changing."""
    statistics = [state for kept in keepers(core(sd).nodes) for state in kept.states]
    for variable in (*sd.variables("variable"), *statistics):
        if variable not in sparing:
            core(sd).convert(variable, "constant")


def _meant(sd: BaseGraph, patterns: Any) -> list[Variable]:
    """A plain constant is meant only by a pattern that matches nothing else, so that "*" makes no mask trainable."""
    stored = model_values(sd)
    floats = [variable for variable in stored if dtypes.is_float(variable.dtype)]
    return selected(sd, patterns, "weight or state", list(filter(is_learned, stored)), floats)


def _with_statistics(sd: BaseGraph, variables: Iterable[Variable]) -> list[Variable]:
    """A batch norm's mean and variance go together, and go with its scale and shift, whatever they are called."""
    found = set(variables)
    for kept in keepers(core(sd).nodes):
        if not found.isdisjoint(kept.states) or (kept.weights and found.issuperset(kept.weights)):
            found.update(kept.states)
    return [variable for variable in core(sd).names if variable in found]
