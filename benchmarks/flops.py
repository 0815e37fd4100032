"""PyTorch's count of a step's arithmetic in products, convolutions and factorisations."""

from __future__ import annotations

import json
import math
import sys
from collections.abc import Sequence
from typing import Any, TypeAlias

import torch
from torch._subclasses import FakeTensorMode
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.flop_counter import FlopCounterMode

from benchmarks.problems import Problem
from benchmarks.with_torch import CompiledTrainer

Shape: TypeAlias = Sequence[int]


def _attention(q: Shape, k: Shape, v: Shape, dropout: float = 0.0, is_causal: bool = False, **_: Any) -> int:
    return (2 if is_causal else 4) * math.prod(q) * k[-2]


def _attention_backward(dy: Shape, q: Shape, k: Shape, v: Shape, *others: Any, **_: Any) -> int:
    return 2 * _attention(q, k, v, is_causal=others[-1])


def _convolution_backward(dy: Shape, x: Shape, kernel: Shape, *others: Any, **_: Any) -> int:
    *_, transposed, _, _, wanted = others
    return 2 * math.prod(x if transposed else dy) * math.prod(kernel[1:]) * sum(wanted[:2])


# PyTorch counts none of these but the last, and that as if it had no groups.
_FORMULAS = {
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu: _attention,
    torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward: _attention_backward,
    torch.ops.aten.linalg_cholesky_ex: lambda a, **_: math.prod(a) * a[-1] // 3,
    torch.ops.aten.linalg_solve_triangular: lambda a, b, **_: math.prod(b) * a[-1],
    torch.ops.aten.convolution_backward: _convolution_backward,
}


def count_flops(problem: Problem) -> int:
    trainer, counter = CompiledTrainer(problem), FlopCounterMode(display=False, custom_mapping=_FORMULAS)
    # Fake tensors have no data, so this counts sizes that PyTorch has no room for too.
    with FakeTensorMode(allow_non_fake_inputs=True), counter, sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        trainer.whole_step()
    return int(counter.get_total_flops())


if __name__ == "__main__":
    print(count_flops(Problem(sys.argv[1], **json.loads(sys.argv[2]))))
