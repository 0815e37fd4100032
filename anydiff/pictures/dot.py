"""A graph in Graphviz's language."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from anydiff.ir import Variable
from anydiff.pictures.boxes import INK, LINE, Diagram
from anydiff.runtime.graph import BaseGraph

# Graphviz expands HTML's entities even in plain strings.
_ESCAPES = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})


def to_dot(sd: BaseGraph, outputs: Sequence[Variable] | None = None) -> str:
    lines = [
        "digraph {",
        '  graph [bgcolor="transparent", ranksep="0.35"];',
        f'  node [shape="box", style="filled,rounded", color="{LINE}", fontcolor="{INK}", '
        'fontname="monospace", fontsize="10"];',
        f'  edge [color="{LINE}", arrowsize="0.6"];',
    ]
    for place, box in enumerate(Diagram(sd, outputs).boxes()):
        label = _quoted((row.text for row in box.rows), "\\l")
        tooltip = _quoted((line.replace("\\", "\\\\") for line in box.details), "\\n")  # Graphviz unescapes it twice
        lines.append(f'  n{place} [label={label}, tooltip={tooltip}, fillcolor="{box.fill}"];')
        lines += [f"  n{source} -> n{place};" for source in box.sources]
    return "\n".join([*lines, "}", ""])


def _quoted(lines: Iterable[str], ending: str) -> str:
    return '"' + "".join(line.translate(_ESCAPES) + ending for line in lines) + '"'
