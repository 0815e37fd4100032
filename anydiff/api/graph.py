"""The front door: a graph of named variables that can be run, differentiated, trained and saved."""

from __future__ import annotations

import io
from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from anydiff.api.copying import copy_into
from anydiff.ir import ArgumentError, DTypeLike, Variable, core, shapes
from anydiff.runtime import storage
from anydiff.runtime.fans import ByName
from anydiff.runtime.graph import BaseGraph, VariableOrName
from anydiff.runtime.graph_core import StepExport
from anydiff.support.files import PathLike
from anydiff.support.forking import importing
from anydiff.training import evaluating, fitting, freezing
from anydiff.training.history import History
from anydiff.training.step import TrainStep, add_step
from anydiff.training.updater import Updater

# `serialization` and `pictures` are slow to import, so that waits until they are used.


class Graph(BaseGraph):
    """A static graph of named variables.

    `executor` is "numpy", "native" (generated C), "cupy" (a GPU) or "auto" (the CPU). `seed` fixes initial
    values and random draws; by default it is fresh, and `sd.seed` tells it. `dtype` is that of placeholders
    and stored values that are given no other. Setting `sd.tf32` lets a GPU round the
    operands of float32 products to 10 bits.
    """

    def __init__(self, seed: int | None = None, executor: str = "auto", *, dtype: DTypeLike = "float32") -> None:
        super().__init__(seed, executor, dtype=dtype)
        self._core.files = _Files(self)

    def set_values(self, mapping: Mapping[Any, Any], strict: bool = True) -> storage.Mismatches:
        """Set many stored values, all or nothing.

        With `strict`, every name must be known, and all trainable variables and states must be given, but a step's own.
        Without it, those that match are set, and the `missing` and `unknown` names are returned.
        """
        required = [variable for variable in freezing.model_values(self) if variable.kind != "constant"]
        arrays, mismatches = storage.checked_values(self, mapping, required, strict)
        self._core.values.store(arrays)
        return mismatches

    def copy(self) -> Graph:
        """A graph with the same variables, values, losses, steps and random state, sharing nothing."""
        new = Graph(self._core.seed, self._core.executor, dtype=self._core.dtype)
        with self._core.build_lock:
            self._core.values.on_host(copy_into, new, self)
        return new

    def __deepcopy__(self, memo: dict[int, Any]) -> Graph:
        return self.copy()

    def __copy__(self) -> Graph:
        return self.copy()

    def __reduce__(self) -> tuple[Any, ...]:
        with importing():
            from anydiff.serialization import saving

        file = io.BytesIO()
        with self._core.build_lock:
            self._core.values.on_host(saving.write, self, file)
            return _unpickled, (file.getvalue(), self.executor, self.tf32, self._core.unscaled.by_name())

    # Training

    def freeze(self, pattern: Any) -> list[Variable]:
        """Keep every step from changing the weights and states that match, and return them.

        `pattern` is a variable, a name, a scope, a shell pattern such as `"h.[0-3].*"`, or a list of them. A batch
        norm's statistics freeze with its scale and shift, and it then uses them in training too.
        """
        return freezing.freeze(self, pattern)

    def unfreeze(self, pattern: Any) -> list[Variable]:
        """Undo `freeze` for what matches, and return that. A step trains only the weights that it was made with."""
        return freezing.unfreeze(self, pattern)

    def train_step(
        self,
        loss: Any,
        updater: Updater,
        wrt: Any = None,
        outputs: Any = (),
        *,
        updates: Mapping[Any, Any] | None = None,
        gradients: Mapping[Any, Any] | None = None,
        memory_limit: int | None = None,
        name: str | None = None,
    ) -> TrainStep:
        """A function that runs forward, backward and `updater` as one compiled call.

        `wrt` takes variables, scopes and shell patterns, and defaults to every trainable variable that the loss
        depends on. `updates={state: new}` stores more, with `new` seeing the updated weights. The step keeps its
        moments and its counter as states under `<name>/`. `gradients={weight: own}` takes the place of the loss's
        gradient for those weights. With a `memory_limit`, in bytes, values are computed again rather than kept.
        """
        return add_step(self, loss, updater, wrt, outputs, updates or {}, name, gradients, memory_limit)

    def fit(
        self,
        data: Any,
        updater: Updater | TrainStep | None = None,
        *,
        wrt: Any = None,
        epochs: int = 1,
        batch_size: int | None = None,
        shuffle: bool = True,
        validation: Any = None,
        listeners: Any = (),
        metrics: tuple[VariableOrName, VariableOrName] | None = None,
        progress: bool | None = None,
        distributed: Any = False,
        reduction: str | None = None,
        memory_limit: int | None = None,
    ) -> History:
        """Train on the loss variables for `epochs` more passes over `data`.

        `data` and `validation` are dicts of arrays, cut into batches of `batch_size` (by default, one batch),
        or iterables of feeds, or functions that return one. `metrics=(predictions, labels)` scores those on
        the validation data. A later call, with no updater or an equal one, carries on where the last stopped.
        With `distributed`, true or an MPI communicator, the ranks share each batch. `reduction`, "mean" or "sum",
        then promises that your kernel ops treat each example alone, so that a rank need run them on its share only.
        A `memory_limit` is as in `train_step`, and the step keeps it.
        """
        team = fitting.Team()
        if distributed is not False and distributed is not None:
            with importing():
                from anydiff.training.distributed import Ranks

            team = Ranks(distributed, reduction)
        return fitting.fit(
            self,
            data,
            updater,
            wrt=wrt,
            epochs=epochs,
            batch_size=batch_size,
            shuffle=shuffle,
            validation=validation,
            listeners=listeners,
            metrics=metrics,
            progress=progress,
            memory_limit=memory_limit,
            team=team,
        )

    def evaluate(
        self,
        data: Any,
        predictions: VariableOrName | None = None,
        labels: VariableOrName | None = None,
        *,
        batch_size: int | None = None,
        kind: str | None = None,
        axis: int | None = -1,
        threshold: float | None = None,
        ignore_index: int | None = None,
    ) -> Any:
        """Score `predictions` against `labels`, a variable or a key of `data`, which is as for `fit`.

        Returns an `ad.Classification` or an `ad.Regression`, as `kind` says or else as the data suggest.
        By default the predictions are the one variable in `sd.outputs`, and the labels what they do not need.
        """
        options = {"kind": kind, "axis": axis, "threshold": threshold, "ignore_index": ignore_index}
        return evaluating.evaluate(self, data, predictions, labels, batch_size, **options)

    @property
    def steps(self) -> Mapping[str, TrainStep]:
        """The training steps by name."""
        return MappingProxyType(self._core.steps)

    # Files

    def save(self, path: PathLike) -> None:
        """Write the whole graph, with its values, steps and random state, for `ad.load`.

        If that fails, a file that was at `path` is left as it was.
        """
        with self._core.build_lock:
            with importing():
                from anydiff.serialization import saving

            self._core.values.on_host(saving.save, self, path)

    def save_weights(self, path: PathLike, *, match: Any = None) -> None:
        """Write the weights, states and constants, or those that `match`, to a safetensors file. No step's are."""
        with importing():
            from anydiff.serialization.weight_files import save_weights

        with self._core.build_lock:
            self._core.values.on_host(save_weights, self, path, match)

    def load_weights(self, path: PathLike, strict: bool = True) -> storage.Mismatches:
        """Set stored values from a safetensors file, all or nothing.

        With `strict`, the file must hold every weight and state, frozen or not, and nothing unknown. Without it, those
        that match are set, and the `missing` and `unknown` names are returned. PyTorch's `num_batches_tracked`, and
        the second name of a tied weight, are not unknown.
        """
        with importing():
            from anydiff.serialization.weight_files import load_weights

        return load_weights(self, path, shapes.as_flag(strict, "strict"))

    def to_onnx(
        self,
        path: PathLike | None = None,
        outputs: Any = None,
        opset: int | None = None,
        *,
        training: bool = False,
        external_data: bool | None = None,
    ) -> Any:
        """The `ModelProto` that computes `outputs` (by default `sd.outputs`), also written to `path` if one is given.

        `opset` is 18 by default. Weights go to `<path>.data` if `external_data`, and always beyond 2 GB.
        """
        with importing():
            from anydiff.serialization.onnx_export import export_graph

        if outputs is None and not self._core.outputs:
            raise ArgumentError("say what to export: pass outputs=, or set sd.outputs")
        variables = self._core.outputs_asked([self._core.outputs if outputs is None else outputs])
        arguments = self, path, variables, opset, shapes.as_flag(training, "training"), external_data
        with self._core.build_lock:
            return self._core.values.on_host(export_graph, *arguments)

    # Pictures

    def to_dot(self, outputs: Any = None) -> str:
        """The graph, or what `outputs` are computed from, in Graphviz's language."""
        with importing():
            from anydiff import pictures

        return pictures.to_dot(self, outputs)

    def to_svg(self, outputs: Any = None) -> str:
        """A picture of the graph, or of what `outputs` are computed from."""
        with importing():
            from anydiff import pictures

        return pictures.to_svg(self, outputs)

    def _repr_html_(self) -> str:
        with importing():
            from anydiff import pictures

        return pictures.to_html(self)

    def __repr__(self) -> str:
        names, nodes = len(self._core.names), len(self._core.nodes)
        return f"<Graph of {names} variables and {nodes} ops, executor {self.executor}>"


def load(path: PathLike, executor: str = "auto") -> Graph:
    """The graph that `sd.save` wrote. No code in the file is run, since it holds none."""
    with importing():
        from anydiff.serialization import saving

    sd = Graph(0, executor)
    saving.load(sd, path)
    return sd


def _unpickled(data: bytes, executor: str, tf32: bool, unscaled: ByName) -> Graph:
    with importing():
        from anydiff.serialization import saving

    sd = Graph(0, executor)
    saving.read(sd, io.BytesIO(data))
    sd.tf32 = tf32
    core(sd).unscaled.restore(sd, unscaled)
    return sd


class _Files:
    def __init__(self, sd: Graph) -> None:
        self._sd = sd

    def save(self, path: PathLike) -> None:
        self._sd.save(path)

    def load(self, path: PathLike) -> Graph:
        return load(path, "numpy")

    def export_step(self, step: StepExport, path: PathLike | None, opset: int | None, external: bool | None) -> Any:
        with importing():
            from anydiff.serialization.onnx_export import export_step

        return core(self._sd).values.on_host(export_step, self._sd, step, path, opset, external)
