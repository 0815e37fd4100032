"""What a notebook shows for a graph. It is saved with the notebook, so it stays small for any graph."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from html import escape

from anydiff.ir import ArgumentError, Variable
from anydiff.ir.printer import show_call
from anydiff.ir.variable import producer, type_of
from anydiff.pictures.boxes import Diagram, counted, shortened
from anydiff.pictures.svg import draw
from anydiff.runtime.graph import BaseGraph
from anydiff.runtime.storage import require_stored

_MAX_BOXES, _MAX_PICTURE_BYTES, _MAX_ROWS, _WIDEST_CELL = 400, 500_000, 200, 120
_SCROLLING = '<div style="max-height:600px;overflow:auto">'


def to_html(sd: BaseGraph) -> str:
    variables, picture = sd.variables(), _picture(sd)
    trainable = sum(require_stored(variable).size for variable in sd.variables("variable"))
    counts = [(len(variables), "variable"), (len(sd.ops()), "op"), (trainable, "trainable parameter")]
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'  # or text between two dollar signs would be typeset
        f"<p>Graph of {', '.join(counted(*count) for count in counts)}</p>"
        + (f"{_SCROLLING}{picture}</div>" if picture else "<p>It is too large to draw here.</p>")
        + f"<details{'' if picture else ' open'}><summary>Variables</summary>"
        f"{_SCROLLING}{_table(variables)}</div></details></div>"
    )


def _picture(sd: BaseGraph) -> str | None:
    with contextlib.suppress(ArgumentError):  # it is past a limit
        picture = draw(Diagram(sd, None), _MAX_BOXES)
        if len(picture.encode()) <= _MAX_PICTURE_BYTES:
            return picture
    return None


def _table(variables: Sequence[Variable]) -> str:
    shown = variables[:_MAX_ROWS]
    calls: dict[object, str] = {
        node: show_call(node) for node in {producer(variable) for variable in shown} if node is not None
    }
    rows = [_row("th", "name", "kind", "type", "computed by")]
    rows += [_row("td", v.name, v.kind, type_of(v), calls.get(producer(v), "")) for v in shown]
    left_out = len(variables) - len(shown)
    note = f"<p>… and {left_out:,} more, which <code>summary()</code> lists.</p>" if left_out else ""
    return f"<table>{''.join(rows)}</table>{note}"


def _row(tag: str, *cells: object) -> str:
    texts = (escape(shortened(cell, _WIDEST_CELL), quote=False) for cell in cells)
    return "<tr>" + "".join(f'<{tag} style="text-align:left">{text}</{tag}>' for text in texts) + "</tr>"
