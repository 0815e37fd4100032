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
    "folx": ("folx", "#9a6700"),
    "diffrax": ("diffrax", "#8250df"),
}


def _best_forms(speed_ups: dict[str, float]) -> dict[str, float]:
    best: dict[str, float] = {}
    for entrant, speed_up in speed_ups.items():
        framework = entrant.split(":")[0]
        best[framework] = max(speed_up, best.get(framework, 0))
    return best


def draw(speed_ups: dict[str, dict[str, float]], path: Path) -> None:
    """`speed_ups` has, for each model, the speed of each framework that ran it over the fastest rival's."""
    speed_ups = {model: _best_forms(found) for model, found in speed_ups.items()}
    figure = Figure(figsize=(max(8, 0.55 * len(speed_ups)), 3.6), layout="constrained")
    axes, width = figure.subplots(), 0.8 / max(map(len, speed_ups.values()))
    for framework, (label, color) in _STYLES.items():
        heights = {
            place + (list(found).index(framework) - (len(found) - 1) / 2) * width: found[framework]
            for place, found in enumerate(speed_ups.values())
            if framework in found
        }
        if heights:
            bars = axes.bar(list(heights), list(heights.values()), width, label=label, color=color)
            if framework == "anydiff":
                axes.bar_label(bars, fmt="%.1f\N{MULTIPLICATION SIGN}")
    axes.axhline(1, color="black", linewidth=0.5)
    axes.set_xticks(range(len(speed_ups)), list(speed_ups), rotation=35, ha="right", rotation_mode="anchor")
    axes.set_ylabel("speed, over the fastest rival's")
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(frameon=False, ncols=len(_STYLES), loc="outside upper center")
    path.parent.mkdir(parents=True, exist_ok=True)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "anydiff"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
