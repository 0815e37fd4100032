"""The `sd` that an op's body sees: the ops, as methods."""

from __future__ import annotations

from abc import ABC, abstractmethod
from typing import Any, overload

import numpy as np

from anydiff.ir import namespaces, operands
from anydiff.ir.building import Core
from anydiff.ir.dtypes import DTypeLike, as_dtype
from anydiff.ir.record import Op
from anydiff.ir.types import Operand
from anydiff.ir.variable import Variable


class Builder(namespaces.ArrayOps, ABC):
    _core: Core

    def __init__(self) -> None:
        super().__init__(self)
        for name, namespace in namespaces.CLASSES.items():
            if name not in ("sd", "internal"):
                setattr(self, name, namespace(self))

    @property
    def training(self) -> Variable:
        """A boolean variable: true in a training step, and in a call given `training=True`."""
        return self._core.training

    def as_variable(self, value: Operand, dtype: DTypeLike | None = None) -> Variable:
        """A variable from a name, a number, a dim or an array, cast to `dtype` if one is given."""
        return operands.as_variable(self, value, None if dtype is None else as_dtype(dtype))

    def apply(self, op: Op | str, /, *args: Any, name: str | None = None, **kwargs: Any) -> Any:
        """Add one use of a registered op. Returns its output, or a tuple if it declares several."""
        return self._core.apply(op, args, kwargs, name)

    @overload
    def grad(
        self,
        y: Variable | str,
        x: Variable | str,
        dy: Operand | None = None,
        *,
        allow_unused: bool = False,
        name: str | None = None,
    ) -> Variable: ...
    @overload
    def grad(
        self,
        y: Variable | str,
        x: list[Any] | tuple[Any, ...],
        dy: Operand | None = None,
        *,
        allow_unused: bool = False,
        name: str | None = None,
    ) -> list[Variable]: ...
    @abstractmethod
    def grad(self, y: Any, x: Any, dy: Any = None, *, allow_unused: bool = False, name: str | None = None) -> Any: ...

    @abstractmethod
    def output(self, feeds: Any, *outputs: Any, training: bool = False) -> dict[Any, np.ndarray[Any, Any]]: ...
