"""The interface of `onnx.backend`: `anydiff.backend.prepare(model).run(inputs)`."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto, helper
from onnx.backend import base

from anydiff.api.graph import Graph
from anydiff.ir import core
from anydiff.serialization.onnx_common import NEWEST_OPSET
from anydiff.serialization.onnx_import import import_model
from anydiff.serialization.onnx_import.functions import unsupported_ops
from anydiff.support.errors import DeviceError, Error, FeedError

__all__ = ["Backend", "BackendRep", "is_compatible", "prepare", "run_model", "run_node", "supports_device"]


class BackendRep(base.BackendRep):
    """A prepared model. `graph` is what was imported."""

    def __init__(self, model: Any, executor: str) -> None:
        self._model, self._executor = model, executor
        self._imported = functools.lru_cache(8)(self._import)
        self.graph = self._imported(frozenset())

    def _import(self, shapes: frozenset[tuple[str, Any]]) -> Graph:
        return import_model(lambda: Graph(None, self._executor), self._model, shapes=dict(shapes), as_written=True)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`inputs` is a list in the model's order, a dict by name, or one array."""
        sd = self.graph
        if not isinstance(inputs, Mapping):
            arrays = list(inputs) if isinstance(inputs, list | tuple) else [inputs]
            if len(arrays) != len(sd.inputs):
                listed = ", ".join(x.name for x in sd.inputs)
                raise FeedError(f"the model takes {len(sd.inputs)} inputs ({listed}), but is given {len(arrays)}")
            inputs = dict(zip((x.name for x in sd.inputs), arrays, strict=True))
        # An initializer that is fed may have another shape, or may have been built into the graph.
        fed = {key: np.shape(value) for key, value in inputs.items() if key in sd and sd[key] in core(sd).defaults}
        sd = self._imported(frozenset(fed.items())) if fed else sd
        results, names = sd.output(inputs, sd.outputs), [output.name for output in sd.outputs]
        return base.namedtupledict("Outputs", names)(*(results[name] for name in names))


class Backend(base.Backend):
    @classmethod
    def supports_device(cls, device: str) -> bool:
        try:
            Graph(0, _executor_for(device, "auto"))
        except DeviceError:
            return False
        return True

    @classmethod
    def is_compatible(cls, model: ModelProto, device: str = "CPU", **kwargs: Any) -> bool:
        try:
            return not unsupported_ops(model) and bool(cls.prepare(model, device, **kwargs))
        except Error:
            return False

    @classmethod
    def prepare(cls, model: Any, device: str = "CPU", **kwargs: Any) -> BackendRep:
        """`executor=` chooses among those for the CPU."""
        return BackendRep(model, _executor_for(device, kwargs.get("executor", "auto")))

    @classmethod
    def run_model(cls, model: Any, inputs: Any, device: str = "CPU", **kwargs: Any) -> tuple[Any, ...]:
        return cls.prepare(model, device, **kwargs).run(inputs)

    @classmethod
    def run_node(
        cls, node: NodeProto, inputs: Any, device: str = "CPU", outputs_info: Sequence[Any] | None = None, **kwargs: Any
    ) -> tuple[Any, ...]:
        """`opset_version=` is by default the newest."""
        names = [name for name in node.input if name]
        pairs = inputs.items() if isinstance(inputs, Mapping) else zip(names, inputs, strict=True)
        feeds = {name: np.asarray(array) for name, array in pairs}
        declared = [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
            for name, array in feeds.items()
        ]
        graph = helper.make_graph([node], "node", declared, [ValueInfoProto(name=name) for name in node.output if name])
        opsets = [helper.make_opsetid("", kwargs.get("opset_version", NEWEST_OPSET))]
        return cls.run_model(helper.make_model(graph, opset_imports=opsets), feeds, device, **kwargs)


def _executor_for(device: str, on_cpu: str) -> str:
    if device not in ("CPU", "CUDA", "CUDA:0"):
        raise DeviceError(f'the device must be "CPU" or "CUDA", not {device!r}')
    return on_cpu if device == "CPU" else "cupy"


is_compatible = Backend.is_compatible
prepare = Backend.prepare
run_model = Backend.run_model
run_node = Backend.run_node
supports_device = Backend.supports_device
