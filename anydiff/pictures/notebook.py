"""What a notebook shows for a graph. It is saved with the notebook, so it stays small for any graph."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from html import escape
from typing import TYPE_CHECKING

from anydiff.ir import ArgumentError, Variable
from anydiff.ir.printer import show_call
from anydiff.pictures.boxes import Diagram, counted, shortened
from anydiff.pictures.svg import draw

if TYPE_CHECKING:
    from anydiff.api.graph import Graph

_MOST_BOXES, _MOST_PICTURE_BYTES, _MOST_ROWS, _WIDEST_CELL = 400, 500_000, 200, 120
_SCROLLING = '<div style="max-height:600px;overflow:auto">'


def to_html(sd: Graph) -> str:
    variables, picture = sd.variables(), _picture(sd)
    trainable = sum(variable._array.size for variable in sd.variables("variable") if variable._array is not None)
    counts = [(len(variables), "variable"), (len(sd.ops()), "op"), (trainable, "trainable parameter")]
    return (
        '<div class="tex2jax_ignore mathjax_ignore">'  # or text between two dollar signs would be typeset
        f"<p>Graph of {', '.join(counted(*count) for count in counts)}</p>"
        + (f"{_SCROLLING}{picture}</div>" if picture else "<p>It is too large to draw here.</p>")
        + f"<details{'' if picture else ' open'}><summary>Variables</summary>"
        f"{_SCROLLING}{_table(variables)}</div></details></div>"
    )


def _picture(sd: Graph) -> str | None:
    with contextlib.suppress(ArgumentError):  # it is past a limit
        picture = draw(Diagram(sd, None), _MOST_BOXES)
        if len(picture.encode()) <= _MOST_PICTURE_BYTES:
            return picture
    return None


def _table(variables: Sequence[Variable]) -> str:
    shown = variables[:_MOST_ROWS]
    calls = {node: show_call(node) for node in {variable._node for variable in shown} if node is not None}
    rows = [_row("th", "name", "kind", "type", "computed by")]
    rows += [_row("td", v.name, v.kind, v._type, calls[v._node] if v._node else "") for v in shown]
    left_out = len(variables) - len(shown)
    note = f"<p>… and {left_out:,} more, which <code>summary()</code> lists.</p>" if left_out else ""
    return f"<table>{''.join(rows)}</table>{note}"


def _row(tag: str, *cells: object) -> str:
    texts = (escape(shortened(cell, _WIDEST_CELL), quote=False) for cell in cells)
    return "<tr>" + "".join(f'<{tag} style="text-align:left">{text}</{tag}>' for text in texts) + "</tr>"
