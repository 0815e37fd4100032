"""A PyTorch module as a graph. `torch.export` captures it in both its modes, and the two are built as one."""

from __future__ import annotations

from typing import Any

import torch

from anydiff.ir import core
from anydiff.runtime.graph import BaseGraph
from anydiff.serialization.torch_import.building import build_graph
from anydiff.serialization.torch_import.capturing import capture_modes
from anydiff.serialization.torch_import.examples import Examples
from anydiff.support.errors import ArgumentError
from anydiff.support.source import user_line


def fill_from_module(sd: BaseGraph, module: Any, example_inputs: Any, dynamic_shapes: Any) -> None:
    if not isinstance(module, torch.nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise ArgumentError(f"expected a torch.nn.Module that is not scripted, not a {type(module).__name__}")
    examples = Examples(module, example_inputs, dynamic_shapes)
    training, inference = capture_modes(module, examples)
    with core(sd).setting(source=user_line()):
        build_graph(sd, module, examples, training, inference)
