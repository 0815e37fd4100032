"""Importing a PyTorch module. The work is in `serialization`, and only this call imports PyTorch."""

from __future__ import annotations

from typing import Any

from anydiff.api.graph import Graph
from anydiff.support.forking import importing


def from_torch(
    module: Any, example_inputs: Any, *, dynamic_shapes: Any = None, executor: str = "auto", seed: int | None = None
) -> Graph:
    """A graph that computes and trains as a `torch.nn.Module` does, with `sd.inputs` and `sd.outputs` set.

    `example_inputs` is a tensor, a tuple of arguments or a dict of them. `dynamic_shapes` names the axes that may
    vary, as in `({0: "batch"},)`; it also takes what `torch.export` does. Stored values are copies, with the names
    and layouts of `module.state_dict()`. What the module does only in training mode follows `sd.training`.
    """
    with importing():
        from anydiff.serialization.torch_import import fill_from_module

    sd = Graph(seed, executor)
    fill_from_module(sd, module, example_inputs, dynamic_shapes)
    return sd
