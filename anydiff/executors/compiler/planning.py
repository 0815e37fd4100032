"""From a flat program and the fed sizes to a plan: fused kernels over buffers in one arena.

Nothing here knows the language that the kernels will be written in. `lowering` turns each primitive's form into
tensors, and `layout` turns those into launches. Every other pass changes tensors or launches in place.
"""

from __future__ import annotations

from collections.abc import Sequence

from anydiff.executors.compiler.copy_elision import elide_copies
from anydiff.executors.compiler.dead_results import drop_dead_results
from anydiff.executors.compiler.layout import lay_out
from anydiff.executors.compiler.lowering import lower
from anydiff.executors.compiler.memory import allocate
from anydiff.executors.compiler.passes import Pass, Pipeline
from anydiff.executors.compiler.plan import Plan
from anydiff.executors.compiler.ranges import require_fresh
from anydiff.executors.compiler.reassociation import factor_contractions
from anydiff.executors.compiler.report import report, tensors_report
from anydiff.executors.compiler.verifier import verify_plan, verify_tensors
from anydiff.executors.program import Bindings
from anydiff.executors.requests import CompileRequest


def _allocate(plan: Plan) -> None:
    plan.buffers, plan.arena_bytes = allocate(plan.launches)


def make_plan(
    request: CompileRequest,
    sizes: Bindings,
    vector_bytes: int,
    own_passes: Sequence[Pass],
    *,
    narrow_contractions: bool = False,
) -> Plan:
    """`vector_bytes` is the width of the target's vectors, which decides which way round contractions are done.

    `own_passes` are the back end's, which may add buffers. With `narrow_contractions`, a contraction reads
    float16 and bfloat16 as they are stored, and its result is float32.
    """
    pipeline = Pipeline()
    inputs, block = lower(request.program, sizes, narrow_contractions, pipeline.skipped)
    require_fresh(sizes)
    on_tensors = [Pass("lowering"), Pass("dead_results", drop_dead_results)]
    pipeline.run(on_tensors, block, tensors_report, verify_tensors)
    plan = lay_out(inputs, block, request, vector_bytes, fuses="fusion" not in pipeline.skipped)
    on_launches = [Pass("layout"), Pass("factoring", factor_contractions), Pass("copy_elision", elide_copies)]
    pipeline.run([*on_launches, *own_passes, Pass("allocation", _allocate)], plan, report, verify_plan)
    return plan
