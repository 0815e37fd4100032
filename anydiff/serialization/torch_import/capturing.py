"""Running `torch.export` so that what decides a gradient survives: it is made for inference, and drops some of that."""

from __future__ import annotations

import functools
import operator
import pickle
import random
import warnings
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple
from unittest import mock

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.overrides import TorchFunctionMode

from anydiff.serialization.torch_import import rules  # noqa: F401  (importing them fills the table)
from anydiff.serialization.torch_import.examples import Examples
from anydiff.serialization.torch_import.recurrences import Recurrences
from anydiff.serialization.torch_import.table import RULES, name_of
from anydiff.support.errors import ArgumentError, Error, UnsupportedOpError

# What PyTorch does with the values of tensors, or behind autograd's back, but which changes no result.
_REPLACEMENTS = {
    "torch.nn.modules.transformer._detect_is_causal_mask": lambda mask, hint=None, size=None: bool(hint),
    "torch.distributions.Distribution._validate_args": False,
    "torch.utils.checkpoint.CheckpointFunction.apply": lambda function, keeps_generators, *args: function(*args),
}


class Capture(NamedTuple):
    program: ExportedProgram  # functional, and of ops that have rules
    output_names: list[str]


def capture_modes(module: torch.nn.Module, examples: Examples) -> tuple[Capture, Capture]:
    """The module as it trains, and as it infers. It is left as it was."""
    for name, _ in (pair for pair in module.named_parameters() if pair[1]._backward_hooks):
        raise UnsupportedOpError(f'the parameter "{name}" has a hook on its gradient, which cannot be captured')
    modes = {part: part.training for part in module.modules()}
    # One that has been both frozen and put in evaluation mode, inside a model that trains, is meant to stay so.
    frozen = [part for part in modes if module.training and not part.training and _is_frozen(part)]
    try:
        module.train()
        for part in frozen:
            part.eval()
        training = _capture(module, examples, "training")
        module.eval()
        return training, _capture(module, examples, "evaluation")
    finally:
        module.train(modes[module])
        for part, mode in modes.items():
            part.training = mode


def _is_frozen(module: torch.nn.Module) -> bool:
    return {parameter.requires_grad for parameter in module.parameters()} == {False}


def _capture(module: torch.nn.Module, examples: Examples, mode: str) -> Capture:
    names: list[str] = []
    try:
        with (
            _watching(module, names),
            torch.inference_mode(False),
            torch.enable_grad(),
            warnings.catch_warnings(),
            # Or it takes every size to be 2 or more, and `if len(x) > 1` would leave no trace.
            torch.fx.experimental._config.patch(backed_size_oblivious=True),  # type: ignore[attr-defined]
        ):
            warnings.simplefilter("ignore", FutureWarning)  # PyTorch raises these about its own code
            warnings.filterwarnings("ignore", r"The tensor attributes? \S+_flat_weights|The \.grad attribute")
            program = torch.export.export(module, examples.args, examples.kwargs, dynamic_shapes=examples.shapes)
            program._guards_code = []  # decomposing would trace these checks too, and assume more than they say
            _detach_without_grad(program.graph_module)
            table = torch.export.default_decompositions()
            for op in [op for op in table if name_of(op) in RULES]:
                del table[op]
            table[torch.ops.aten.cross_entropy_loss.default] = _cross_entropy_of_rows
            return Capture(program.run_decompositions(table), names)
    except Error:
        raise
    except Exception as error:  # the module's own code runs, and may raise anything
        reason = f"{type(error).__name__}: {str(error).strip():.1500}"
        raise ArgumentError(f"torch.export cannot capture the module in {mode} mode: {reason}") from error


def _cross_entropy_of_rows(logits: Any, target: Any, weights: Any = None, reduction: int = 1, *rest: Any) -> Any:
    """PyTorch takes the losses of a varying number of rows for a scalar, unless the rows have one more axis."""
    if reduction or (logits.ndim, target.ndim) != (2, 1):
        return NotImplemented  # the op stays as it is
    return torch.ops.aten.cross_entropy_loss(logits[..., None], target[..., None], weights, 0, *rest)[..., 0]


@contextmanager
def _watching(module: torch.nn.Module, names: list[str]) -> Iterator[None]:
    """Have the module return a list of its tensors, and fill in their `names`."""
    mode, forward, generators = _Interceptor(), module.forward, []

    @functools.wraps(forward)
    def intercepted(*args: Any, **kwargs: Any) -> Any:
        generators.append(_host_generators())
        with mode:
            return forward(*args, **kwargs)

    def after(_: Any, inputs: Any, output: Any) -> Any:
        if generators.pop() != _host_generators():
            raise UnsupportedOpError(
                "the module draws from NumPy's or Python's generator, and a graph would repeat that one draw"
            )
        found = dict(_tensors(output, "" if isinstance(output, Mapping) else "output"))
        _refuse_own_backward(list(found.values()))
        names[:] = found
        return list(found.values())

    with (
        mock.patch.object(module, "forward", intercepted),
        module.register_forward_hook(after),
        mode.recurrences.unpacking(module),
        ExitStack() as patches,
    ):
        for target, replacement in _REPLACEMENTS.items():
            patches.enter_context(mock.patch(target, replacement))
        yield


def _host_generators() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


def _tensors(value: Any, name: str) -> Iterator[tuple[str, torch.Tensor]]:
    """Anything else that is returned, such as a cache object, is left out."""
    if isinstance(value, torch.Tensor):
        yield name, value
    elif isinstance(value, Mapping | tuple | list):
        keys = value if isinstance(value, Mapping) else getattr(value, "_fields", range(len(value)))
        for key, item in zip(keys, value.values() if isinstance(value, Mapping) else value, strict=True):
            yield from _tensors(item, f"{name}.{key}" if name else str(key))


def _refuse_own_backward(outputs: list[torch.Tensor]) -> None:
    """Only a function's `forward` is captured, and its derivative need not be the function's `backward`."""
    pending, seen = [output.grad_fn for output in outputs], set()
    for function in pending:
        name = type(function).__name__.removesuffix("Backward")
        if name == "BackwardHookFunction":
            raise UnsupportedOpError("a part of the module has a backward hook, which cannot be captured")
        if isinstance(function, torch.autograd.function.BackwardCFunction) and name != "CondAutogradOp":
            raise UnsupportedOpError(f"{name} is a torch.autograd.Function, whose backward cannot be captured")
        if function is not None and function not in seen:
            seen.add(function)
            pending.extend(earlier for earlier, _ in function.next_functions)


class _Interceptor(TorchFunctionMode):
    """Ordinary code that `torch.export` fails on.

    That is `x.data`, `x.requires_grad = True`, recurrent layers, and `if torch.rand([]) < rate` at a rate of 0.
    """

    def __init__(self) -> None:
        super().__init__()
        self.recurrences = Recurrences()
        self._draw: Any = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.register_hook:
            raise UnsupportedOpError("the module puts a hook on a gradient, which cannot be captured")
        if func is torch.autograd.grad:
            raise UnsupportedOpError("torch.autograd.grad cannot be captured; use sd.grad on the module's outputs")
        if func == torch.Tensor.data.__get__:  # type: ignore[attr-defined]
            return args[0].detach()
        if func == torch.Tensor.requires_grad.__set__ and args[1] and args[0].requires_grad:  # type: ignore[attr-defined]
            return None  # an example is not a leaf
        if (result := self.recurrences.stand_in(func, args)) is not None:
            return result
        is_comparison = getattr(func, "__name__", "") in ("lt", "__lt__") and args[0] is self._draw
        if is_comparison and args[0].ndim == 0 and isinstance(args[1], int | float) and args[1] <= 0:
            return torch.tensor(False)
        result = func(*args, **(kwargs or {}))
        self._draw = result if func is torch.rand else self._draw
        return result


def _detach_without_grad(holder: torch.fx.GraphModule) -> None:
    """What `torch.no_grad` computes is marked by a wrapper, which decomposing removes."""
    for inner in (inner for inner in holder.modules() if isinstance(inner, torch.fx.GraphModule)):
        for node in list(inner.graph.nodes):
            if getattr(node.target, "__name__", "") == "wrap_with_set_grad_enabled" and not node.args[0]:
                results = [user for user in node.users if user.target is operator.getitem] or [node]
                for result in (result for result in results if isinstance(result.meta.get("val"), torch.Tensor)):
                    users = list(result.users)
                    with inner.graph.inserting_after(result):
                        detached = inner.graph.call_function(torch.ops.aten.detach.default, (result,))
                    detached.meta = dict(result.meta)
                    for user in users:
                        user.replace_input_with(result, detached)
        inner.recompile()
