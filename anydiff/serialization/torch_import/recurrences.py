"""Stand-ins for PyTorch's recurrent ops, which `torch.export` unrolls, and for packed sequences, which it fails on."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

_LAYERS = (torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu)

# It is only captured, and never runs.
torch.library.define(
    "anydiff::recurrent",
    "(str kind, Tensor x, Tensor? lengths, Tensor[] start, Tensor[] weights, bool has_biases, int layers, "
    "float dropout, bool train, bool is_bidirectional, bool is_batch_first) -> Tensor[]",
)


@torch.library.register_fake("anydiff::recurrent")  # type: ignore[untyped-decorator]
def _recurrent_results(kind: str, x: Any, lengths: Any, start: list[Any], *settings: Any) -> list[Any]:
    y = x.new_empty(*x.shape[:2], start[0].shape[2] * (1 + settings[-2]))
    return [y, *(state.new_empty(state.shape) for state in start)]


class _Packing:
    """In place of a `PackedSequence`'s `batch_sizes`.

    It remembers the padded form of what it packs. So unless the module reads the packed rows, they are never made.
    """

    device = torch.device("cpu")

    def __init__(self, lengths: torch.Tensor, time: int) -> None:
        self.lengths = lengths
        self._longest: Any = lengths.max().item()
        self._present = torch.arange(time)[:, None] < lengths
        self._padded: dict[torch.Tensor, torch.Tensor] = {}
        torch._check(self._longest >= 1)  # type: ignore[no-untyped-call]
        torch._check(self._longest <= time)  # type: ignore[no-untyped-call]

    def size(self, axis: int) -> Any:
        return self._longest

    def pack(self, padded: torch.Tensor) -> torch.Tensor:
        rows = padded[self._present]
        self._padded[rows] = padded
        return rows

    def unpack(self, rows: torch.Tensor) -> torch.Tensor:
        """(time, batch, ...), with anything at all in the padding."""
        if rows in self._padded and not rows._version:  # or it has been changed in place
            return self._padded[rows]
        return rows[(self._present.flatten().cumsum(0) - 1).view(self._present.shape)]

    def pad(self, rows: torch.Tensor, is_batch_first: bool, value: float, time: Any) -> tuple[Any, Any]:
        x = self.unpack(rows)
        x = torch.where(self._present[(..., *[None] * (x.ndim - 2))], x, value)
        if time is self._longest:
            x = x.narrow(0, 0, time)
        else:
            x = torch.nn.functional.pad(x, (0, 0) * (x.ndim - 1) + (0, time - x.shape[0]), value=value)
        return x.transpose(0, 1) if is_batch_first else x, self.lengths

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return args[1].pad(args[0], *args[2:]) if func is torch._pad_packed_sequence else NotImplemented


class Recurrences:
    """A layer that is given a packed sequence is run on the padded one, with its lengths."""

    def __init__(self) -> None:
        self._packed: Any = None  # what the layer that is running was given

    def stand_in(self, func: Any, args: Any) -> Any:
        """The result of a call of PyTorch's, or None if it needs no stand-in."""
        if func is torch._pack_padded_sequence:
            x = args[0].transpose(0, 1) if args[2] else args[0]
            packing = _Packing(args[1], x.shape[0])
            return packing.pack(x), packing
        if func not in _LAYERS or not isinstance(args[3], bool):
            return None
        (x, start, *others), packed = args, self._packed
        lengths = packed and _in_order(packed.batch_sizes.lengths, 0, packed.unsorted_indices)
        return torch.ops.anydiff.recurrent(func.__name__, x, lengths, start if func is torch.lstm else [start], *others)

    @contextmanager
    def unpacking(self, module: torch.nn.Module) -> Iterator[None]:
        with ExitStack() as hooks:
            for layer in (part for part in module.modules() if isinstance(part, torch.nn.RNNBase)):
                hooks.enter_context(layer.register_forward_pre_hook(self._unpack))
                hooks.enter_context(layer.register_forward_hook(self._pack, prepend=True))
            yield

    def _unpack(self, layer: Any, args: Any) -> Any:
        if not args or not isinstance(args[0], PackedSequence):
            return None
        packed = self._packed = args[0]
        if not isinstance(packed.batch_sizes, _Packing):
            raise TypeError("a PackedSequence must be made by pack_padded_sequence, inside the module")
        x = _in_order(packed.batch_sizes.unpack(packed.data), 1, packed.unsorted_indices)
        return x.transpose(0, 1) if layer.batch_first else x, *args[1:]

    def _pack(self, layer: Any, args: Any, results: Any) -> Any:
        packed, self._packed = self._packed, None
        if packed is None:
            return None
        y = _in_order(results[0].transpose(0, 1) if layer.batch_first else results[0], 1, packed.sorted_indices)
        return packed._replace(data=packed.batch_sizes.pack(y)), results[1]


def _in_order(x: torch.Tensor, axis: int, order: torch.Tensor | None) -> torch.Tensor:
    return x if order is None else x.index_select(axis, order)
