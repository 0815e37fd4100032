"""The example inputs, and which of their axes may vary."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from anydiff.support.errors import ArgumentError


class Examples:
    """`dim_names` has, for each tensor among the inputs in order, the name of each axis that was given one."""

    def __init__(self, module: torch.nn.Module, inputs: Any, dynamic_shapes: Any) -> None:
        self.shapes: Any = torch.export.ShapesCollection()  # type: ignore[no-untyped-call]
        self.dim_names: list[dict[int, str]] = []
        is_named = isinstance(inputs, Mapping)
        values = list(inputs.values() if is_named else inputs if isinstance(inputs, tuple | list) else [inputs])
        names = list(inputs if is_named else inspect.signature(module.forward).parameters)[: len(values)]
        if isinstance(dynamic_shapes, Mapping) and len(values) == 1 and all(type(k) is int for k in dynamic_shapes):
            dynamic_shapes = [dynamic_shapes]
        if isinstance(dynamic_shapes, Mapping):
            for unknown in dynamic_shapes.keys() - names:
                raise ArgumentError(f"dynamic_shapes names {unknown!r}, but the inputs are: {', '.join(names)}")
            dynamic_shapes = [*map(dynamic_shapes.get, names), *[None] * (len(values) - len(names))]
        copies = self._copied(values, dynamic_shapes)
        self.args = () if is_named else tuple(copies)
        self.kwargs = dict(zip(names, copies, strict=True)) if is_named else {}

    def _copied(self, value: Any, axes: Any) -> Any:
        """Each tensor is copied, or one that is given twice would be taken for one input."""
        if isinstance(value, torch.Tensor | np.ndarray):
            with torch.inference_mode(False), torch.enable_grad():  # so that autograd records all that is done to it
                leaf = torch.tensor(value) if isinstance(value, np.ndarray) else value.detach().clone()
                return self._tensor(leaf.requires_grad_(leaf.is_floating_point()).clone(), axes)
        if isinstance(value, dict) and isinstance(axes, Mapping | None):
            return {key: self._copied(item, (axes or {}).get(key)) for key, item in value.items()}
        if isinstance(value, tuple | list) and (
            axes is None or (isinstance(axes, tuple | list) and len(axes) == len(value))
        ):
            items = list(map(self._copied, value, axes or [None] * len(value)))
            return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
        if axes is not None:
            raise ArgumentError(f"dynamic_shapes must have an entry for each input, but has {axes!r:.80}")
        return value

    def _tensor(self, tensor: torch.Tensor, axes: Any) -> torch.Tensor:
        given = dict(enumerate(axes)) if isinstance(axes, tuple | list) else axes or {}
        if not isinstance(given, Mapping) or not all(axis in range(-tensor.ndim, tensor.ndim) for axis in given):
            raise ArgumentError(f"dynamic_shapes has {axes!r:.80} for an input of rank {tensor.ndim}")
        given = {axis % tensor.ndim: dim for axis, dim in given.items() if dim is not None}
        for axis in (axis for axis, dim in given.items() if isinstance(dim, str) and tensor.shape[axis] < 2):
            raise ArgumentError(f'"{given[axis]}" needs an example of size 2 or more, or PyTorch takes it to be fixed')
        names = {axis: dim if isinstance(dim, str) else getattr(dim, "__name__", "") for axis, dim in given.items()}
        self.dim_names.append(names)
        self.shapes[tensor] = {a: torch.export.Dim.DYNAMIC if isinstance(d, str) else d for a, d in given.items()}
        return tensor
