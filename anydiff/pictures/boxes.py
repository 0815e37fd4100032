"""What a picture shows, whatever its format. All the text here is printable and of bounded length."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from anydiff.ir import Variable, core
from anydiff.ir.node import Function, Node, free_variables, positions, upstream
from anydiff.ir.printer import printable
from anydiff.ir.variable import is_literal, producer, stored_array, type_of
from anydiff.runtime.graph import BaseGraph
from anydiff.training.step import state_of, steps_of

T = TypeVar("T")
Line = TypeVar("Line")

# Text is dark on a light fill of its own, and lines are mid grey, so any page may lie behind them.
INK, LINE = "#1f2328", "#848d97"
_COLOURS = {  # fill, and ink
    "op": ("#f3f5f7", INK),
    "derivative": ("#ece0fb", "#5e2ca5"),
    "control": ("#cdf0ee", "#0b5f5a"),
    "loss": ("#ffd9d6", "#a4161a"),
    "placeholder": ("#d5f2d5", "#1a6328"),
    "variable": ("#d9eaff", "#0550ae"),
    "state": ("#ffebc7", "#8f4700"),
    "constant": ("#e4e7ea", "#57606a"),
}
_WIDEST_LABEL, _WIDEST_DETAIL = 36, 500
_MAX_ROWS, _MAX_DETAILS = 8, 60


class Row(NamedTuple):
    text: str
    ink: str = INK


class Box(NamedTuple):
    style: str  # a key of _COLOURS
    rows: list[Row]  # the first is the heading
    details: list[str]
    sources: list[int]  # the boxes that it reads, which all come before it

    @property
    def fill(self) -> str:
        return _COLOURS[self.style][0]


def shortened(value: object, most: int = _WIDEST_LABEL) -> str:
    """Printable text with its middle cut out, since scoped names differ at their ends."""
    text = printable(str(value))
    return text if len(text) <= most else f"{text[: most // 2 - 1]}…{text[-(most // 2) :]}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


class Diagram:
    """The ops of a graph, or those that `outputs` need. Its size is known before any text is made."""

    def __init__(self, sd: BaseGraph, outputs: Sequence[Variable] | None) -> None:
        with core(sd).build_lock:
            self._names = core(sd).names
            self._losses = {
                *core(sd).losses,
                *(loss for step in steps_of(sd).values() for loss in state_of(step).losses),
            }
            if outputs is None:
                ends, self._nodes, variables = [], list(core(sd).nodes), sd.variables()
            else:
                ends = core(sd).outputs_asked([outputs])
                self._nodes = upstream(ends, within=lambda node: node.outputs[0] in sd)
                variables = free_variables(ends, self._nodes)
        made = {variable for node in self._nodes for variable in node.outputs}
        read = {variable for node in self._nodes for variable in node.inputs}
        singled_out = self._losses.union(ends)
        self._leaves: list[Variable] = []
        self._unread: dict[str, list[Variable]] = {}  # by kind; an updater's many states would crowd out the rest
        for variable in variables:
            if variable in made:
                continue
            if variable in singled_out or (variable.kind == "placeholder" and variable in sd):
                self._leaves.append(variable)
            elif variable not in read:
                self._unread.setdefault(variable.kind, []).append(variable)

    def __len__(self) -> int:
        return len(self._leaves) + len(self._nodes) + len(self._unread)

    def boxes(self) -> list[Box]:
        boxes = [self._box(_style(leaf), leaf.kind, [leaf]) for leaf in self._leaves]
        homes = {leaf: place for place, leaf in enumerate(self._leaves)}
        for node in self._nodes:
            homes.update(dict.fromkeys(node.outputs, len(boxes)))
            boxes.append(self._op_box(node, homes))
        for kind, variables in self._unread.items():
            boxes.append(self._box(kind, f"{counted(len(variables), kind)} that no op here reads", variables))
        return boxes

    def _box(self, style: str, heading: str, variables: Sequence[Variable]) -> Box:
        if not self._losses.isdisjoint(variables):
            style, heading = "loss", f"{heading} (loss)"
        rows = [Row(heading, _COLOURS[style][1]), *_capped(variables, _MAX_ROWS, lambda v: Row(self._label(v)), Row)]
        details = _capped(variables, _MAX_DETAILS, lambda v: self._label(v, _WIDEST_DETAIL), str)
        return Box(style, rows, details, [])

    def _op_box(self, node: Node, homes: Mapping[Variable, int]) -> Box:
        style = "derivative" if node.spec.forward else "control" if node.regions else "op"
        box = self._box(style, shortened(node.op.name, 2 * _WIDEST_LABEL), node.outputs)
        box.details.insert(0, shortened(node.op.name, _WIDEST_DETAIL))
        operands = [(port, variable) for (port, _), variable in positions(node.arguments)]
        box.details.extend(_capped(operands, _MAX_DETAILS, self._operand_detail, str))
        for name, value in node.attributes.items():
            if isinstance(value, Function):
                box.rows.append(Row(f"{shortened(name)}: {counted(len(value.nodes), 'op')}", _COLOURS["control"][1]))
            box.details.append(shortened(f"{name}={value!r}".replace("\n", ""), _WIDEST_DETAIL))
        inside = [(port, variable) for port, variable in operands if variable not in homes]
        box.rows.extend(_capped(inside, _MAX_ROWS, self._operand_row, Row))
        box.sources.extend(dict.fromkeys(homes[v] for v in node.inputs + node.sized_by if v in homes))
        return box

    def _operand_row(self, operand: tuple[str, Variable]) -> Row:
        port, variable = operand
        role = variable.kind if self._names.holds(variable) else f"{shortened(port)} ="
        return Row(f"· {role} {self._label(variable)}", _COLOURS[_style(variable)][1])

    def _operand_detail(self, operand: tuple[str, Variable]) -> str:
        port, variable = operand
        return f"{shortened(port)}: {self._label(variable, _WIDEST_DETAIL)}"

    def _label(self, variable: Variable, most: int = _WIDEST_LABEL) -> str:
        type_ = shortened(type_of(variable), max(most, 2 * _WIDEST_LABEL))
        if is_literal(variable):
            return f"literal {type_}" if variable.shape else str(stored_array(variable))
        if producer(variable) is not None and not self._names.holds(variable):
            return "<random key>"  # the only unlisted work that listed ops read
        return f"{shortened(variable.name, most)} {type_}"


def _style(variable: Variable) -> str:
    return "constant" if variable.kind == "array" else variable.kind


def _capped(items: Sequence[T], most: int, show: Callable[[T], Line], note: Callable[[str], Line]) -> list[Line]:
    """At most `most` lines, the last of which counts the items left out."""
    if len(items) <= most:
        return list(map(show, items))
    return [*map(show, items[: most - 1]), note(f"… and {len(items) - most + 1:,} more")]
