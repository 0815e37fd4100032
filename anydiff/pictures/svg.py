"""A graph as SVG. It has no ids and no style sheet, so any number of pictures can share a page."""

from __future__ import annotations

import itertools
import math
import unicodedata
from collections.abc import Sequence
from html import escape

from anydiff.ir import ArgumentError, Variable
from anydiff.pictures.boxes import LINE, Box, Diagram
from anydiff.pictures.layout import Drop, Point, lay_out
from anydiff.runtime.graph import BaseGraph

MAX_BOXES, MAX_EDGES = 3_000, 30_000
_FONT_SIZE, _CELL_WIDTH, _LINE_HEIGHT, _PADDING, _ARROW = 11, 6.7, 14, 7, 6


def to_svg(sd: BaseGraph, outputs: Sequence[Variable] | None = None) -> str:
    return draw(Diagram(sd, outputs), MAX_BOXES)


def draw(diagram: Diagram, most_boxes: int) -> str:
    _require_at_most(most_boxes, len(diagram), "nodes")
    boxes = diagram.boxes()
    _require_at_most(MAX_EDGES, sum(len(box.sources) for box in boxes), "edges")
    sizes = list(map(_size, boxes))
    (width, height), corners, routes = lay_out(sizes, [box.sources for box in boxes])
    arrows = "".join(f"M{end.x} {end.top}l-3 -{_ARROW}h6z" for *_, end in routes)
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
            f'font-family="Menlo, Consolas, DejaVu Sans Mono, monospace" font-size="{_FONT_SIZE}" '
            'style="max-width:none">',  # or a notebook would shrink a wide picture until it could not be read
            *(f'<path d="{_path(route)}" fill="none" stroke="{LINE}"/>' for route in routes),
            f'<path d="{arrows}" fill="{LINE}"/>',
            *map(_group, boxes, corners, sizes),
            "</svg>",
        ]
    )


def _require_at_most(most: int, count: int, things: str) -> None:
    if count > most:
        raise ArgumentError(
            f"the picture would have {count:,} {things}, and the limit for SVG is {most:,}; "
            "draw a part of the graph with outputs=, or use DOT, which has no limit"
        )


def _size(box: Box) -> Point:
    cells = max(_cells(row.text) for row in box.rows)
    return math.ceil(cells * _CELL_WIDTH) + 2 * _PADDING, len(box.rows) * _LINE_HEIGHT + _PADDING + 1


def _cells(text: str) -> int:
    return len(text) + (0 if text.isascii() else sum(unicodedata.east_asian_width(char) in "WF" for char in text))


def _path(route: list[Drop]) -> str:
    *passing, end = route
    steps = [f"M{route[0].x} {route[0].top}"]
    for above, below in itertools.pairwise([*passing, end._replace(top=end.top - _ARROW)]):
        middle = (above.bottom + below.top) // 2
        steps.append(f"V{above.bottom}C{above.x} {middle} {below.x} {middle} {below.x} {below.top}")
    return "".join(steps)


def _group(box: Box, corner: Point, size: Point) -> str:
    (x, y), (width, height) = corner, size
    tooltip = escape("\n".join(box.details), quote=False)
    radius, border = (12 if box.style == "placeholder" else 4), (2 if box.style == "loss" else 1)
    parts = [
        f'<g><title>{tooltip}</title><rect x="{x}" y="{y}" width="{width}" height="{height}" rx="{radius}" '
        f'fill="{box.fill}" stroke="{LINE}" stroke-width="{border}"/>'
    ]
    for place, (text, ink) in enumerate(box.rows, 1):
        weight = ' font-weight="bold"' if place == 1 else ""
        where = f'x="{x + _PADDING}" y="{y + place * _LINE_HEIGHT}"'
        parts.append(f'<text {where} fill="{ink}"{weight}>{escape(text, quote=False)}</text>')
    return "".join([*parts, "</g>"])
