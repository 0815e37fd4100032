"""The table of rules for ATen's ops, and the view of a call that a rule is given."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch

from anydiff.ir import DType, dtypes
from anydiff.support.errors import DTypeError, UnsupportedOpError


class Rule(NamedTuple):
    build: Callable[..., Any]
    switch: str | None


RULES: dict[str, Rule] = {}


def rule(names: str, switch: str | None = None) -> Callable[[Any], Any]:
    """Register `f(sd, call, *arguments)` for the ops in `names`, each as `name_of` writes it.

    The arguments are the op's positional ones, with defaults filled in. Results are cast to PyTorch's dtypes.
    An op that has no rule is decomposed by PyTorch, if it can be.

    `switch` names an argument that may be off in inference. The rule gets its value in training, and `call.training`.
    """

    def register(build: Callable[..., Any]) -> Callable[..., Any]:
        for name in names.split():
            assert name not in RULES, f"two rules for {name}"
            RULES[name] = Rule(build, switch)
        return build

    return register


def name_of(op: Any) -> str:
    """As in "relu" and "add.Tensor"."""
    return str(op).removeprefix("aten.").removesuffix(".default")


def dtype_of(dtype: torch.dtype) -> DType:
    try:
        return dtypes.as_dtype(str(dtype).removeprefix("torch."))
    except DTypeError:
        raise UnsupportedOpError(f"tensors of {dtype} are not supported") from None


class Call(NamedTuple):
    name: str  # without the overload
    node: torch.fx.Node
    keywords: dict[str, Any]  # the arguments that are not positional
    training: bool | None  # whether the switch is on; None if it follows `sd.training`

    @property
    def dtype(self) -> DType:
        """That of the first result, or of its parts if it is complex."""
        value = self.node.meta["val"]
        return dtype_of((value[0] if isinstance(value, tuple | list) else value).dtype.to_real())

    def refuse(self, variant: str) -> NoReturn:
        raise UnsupportedOpError(f"{variant} is not supported")
