"""Pictures of a graph: DOT for Graphviz, SVG that needs no other program, and HTML for notebooks."""

from anydiff.pictures.dot import to_dot
from anydiff.pictures.notebook import to_html
from anydiff.pictures.svg import to_svg

__all__ = ["to_dot", "to_html", "to_svg"]
