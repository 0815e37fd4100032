"""The speed-ups as bars."""

from __future__ import annotations

from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

_STYLES = {
    "anydiff": ("anydiff", "#1f6feb"),
    "torch": ("PyTorch", "#c4c9cf"),
    "compile": ("torch.compile", "#8c959f"),
    "jax": ("JAX", "#57606a"),
}


def draw(speed_ups: dict[str, dict[str, float]], path: Path) -> None:
    """`speed_ups` has, for each model, each framework's speed over the fastest rival's."""
    figure = Figure(figsize=(8, 2.8), layout="constrained")
    axes, frameworks = figure.subplots(), list(next(iter(speed_ups.values())))
    width = 0.8 / len(frameworks)
    for place, framework in enumerate(frameworks):
        label, color = _STYLES[framework]
        centers = [model - 0.4 + (place + 0.5) * width for model in range(len(speed_ups))]
        bars = axes.bar(centers, [found[framework] for found in speed_ups.values()], width, label=label, color=color)
        if not place:
            axes.bar_label(bars, fmt="%.1f\N{MULTIPLICATION SIGN}")
    axes.axhline(1, color="black", linewidth=0.5)
    axes.set_xticks(range(len(speed_ups)), list(speed_ups))
    axes.set_ylabel("speed, over the fastest rival's")
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, ncols=2)
    path.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "anydiff"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
