"""From a flat program and the fed sizes to a plan: fused kernels over buffers in one arena.

Nothing here knows the language that the kernels will be written in. In order:

- `lowering` turns each primitive's form into tensors, which `algebra` simplifies and merges as they are made;
- `fusion` groups the tensors into kernels, and orders those;
- `layout` gives each stored tensor its strides, and describes the kernels in the terms of `plan`;
- `reassociation` makes one contraction of those that share a factor and are added;
- `memory` allocates the buffers in the arena.
"""

from __future__ import annotations

from collections.abc import Callable

from anydiff.executors.compiler.layout import lay_out
from anydiff.executors.compiler.lowering import lower
from anydiff.executors.compiler.memory import allocate
from anydiff.executors.compiler.plan import Plan
from anydiff.executors.compiler.ranges import require_fresh
from anydiff.executors.compiler.reassociation import factored
from anydiff.executors.program import Bindings
from anydiff.executors.requests import CompileRequest


def make_plan(
    request: CompileRequest,
    sizes: Bindings,
    vector_bytes: int,
    rewrite: Callable[[Plan], None],
    *,
    narrow_contractions: bool = False,
) -> Plan:
    """`vector_bytes` is the width of the target's vectors, which decides which way round contractions are done.

    `rewrite` is the back end's own last pass, which may add buffers. With `narrow_contractions`, a contraction reads
    float16 and bfloat16 as they are stored, and its result is float32.
    """
    inputs, block = lower(request.program, sizes, narrow_contractions)
    require_fresh(sizes)
    plan = lay_out(inputs, block, request, vector_bytes)
    plan.launches = factored(plan.launches)
    rewrite(plan)
    plan.buffers, plan.arena_bytes = allocate(plan.launches)
    return plan
