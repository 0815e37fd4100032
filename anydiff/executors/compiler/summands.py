"""Products that are only added to each other, as the parts of a weight's gradient are."""

from __future__ import annotations

import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Container, Hashable, Iterator, Sequence

from anydiff.executors.compiler import plan as p
from anydiff.executors.compiler.algebra import COMBINE
from anydiff.executors.compiler.plan import Buffer, Compute, Contraction, Launch, Load, Strided, Sweep, dense
from anydiff.executors.compiler.strides import footprint
from anydiff.ir import dtypes

_LEAST_REUSE = 8  # how often a product multiplies each element of an operand, for adding first to be cheaper


def factored(launches: Sequence[Launch]) -> list[Launch]:
    """With `a @ b + a @ c` as `a @ (b + c)`."""
    return _factored(_factored(launches, 1), 0)


def _factored(launches: Sequence[Launch], side: int) -> list[Launch]:
    makers = {x.writes[0].buffer: x for x in launches if isinstance(x, Contraction)}
    order, dropped = {launch: n for n, launch in enumerate(launches)}, set[Launch]()
    before: dict[Launch, list[Launch]] = {}
    for sweep, results in _alike_terms(launches, makers, functools.partial(_common_factor, makers, side)):
        *others, last = products = sorted((makers[result] for result in results), key=order.__getitem__)
        adding = _adding([product.reads[side].buffer for product in products], last)
        before[last] = [adding]
        last.reads[side] = last.reads[side]._replace(buffer=adding.writes[0].buffer)
        dropped.update(others)
        _drop_terms(sweep, {product.writes[0].buffer for product in others})
    return [x for launch in launches for x in (*before.get(launch, ()), launch) if x not in dropped]


def _common_factor(makers: dict[Buffer, Contraction], side: int, result: Buffer) -> Hashable:
    """Equal for products that differ only in the array on that side. None if that is not worth adding up."""
    product = makers[result]
    own, shared = product.reads[side], product.reads[1 - side]
    is_whole = own.buffer.kind == "arena" and own.buffer.parent is None and footprint(own) >= own.buffer.size
    if (
        not is_whole
        or dtypes.is_narrow(own.dtype)
        or product.extent((product.columns, product.rows)[side]) < _LEAST_REUSE
    ):
        return None
    return shared, own[1:], own.buffer.size, product.writes[0][1:]


def _adding(addends: Sequence[Buffer], owner: Launch) -> Sweep:
    dtype, shape = addends[0].dtype, (addends[0].size,)
    values: list[Load | Compute] = [Load(n, (), dtype) for n in range(len(addends))]
    for n in range(1, len(addends)):
        values.append(Compute(COMBINE["add"], (len(values) - 1 if n > 1 else 0, n), dtype))
    reads, writes = [dense(addend, shape) for addend in addends], [dense(Buffer("arena", dtype, *shape), shape)]
    return Sweep(owner.origins, reads, writes, shape, (False,), values, [p.Store(len(values) - 1)])


def accumulated(launches: Sequence[Launch]) -> list[Launch]:
    """With each such product added to the one before it as it is computed."""
    # Whether a launch that is in one part is in strips depends on the threads, and the rounding must not.
    makers = {x.writes[0].buffer: x for x in launches if isinstance(x, Contraction) and not x.is_in_one_part}
    order = {buffer: n for n, buffer in enumerate(makers)}
    for sweep, results in _alike_terms(launches, makers, lambda result: result.size):
        first, *others = sorted(results, key=order.__getitem__)
        for result in others:
            _add_onto(makers[result], first)
        _drop_terms(sweep, others)
    return _sharing_partials(launches)


def _add_onto(product: Launch, buffer: Buffer) -> None:
    assert isinstance(product, Contraction)
    product.writes, product.adds = [product.writes[0]._replace(buffer=buffer)], True


def _sharing_partials(launches: Sequence[Launch]) -> list[Launch]:
    """The same in strips, which then leave one partial total to be combined."""
    partials = {
        inner.writes[0].buffer.storage: (strips, n, inner)
        for strips in launches
        if isinstance(strips, p.Strips)
        for n, inner in enumerate(strips.body)
        if isinstance(inner, Contraction)
    }
    sweeps = (launch for launch in launches if isinstance(launch, Sweep) and launch.combines_strips)
    combining = {sweep.writes[0].buffer: sweep for sweep in sweeps if sweep.reads[0].buffer in partials}

    def layout(total: Buffer) -> Hashable:
        (parts,), (target,) = combining[total].reads, combining[total].writes
        return partials[parts.buffer][0], parts[1:], target[1:]

    dropped = set[Launch]()
    for sweep, totals in _alike_terms(launches, combining, layout):
        kept, *others = sorted(totals, key=lambda total: partials[combining[total].reads[0].buffer][1])
        window = partials[combining[kept].reads[0].buffer][2].writes[0].buffer
        for total in others:
            strips, place, product = partials[combining[total].reads[0].buffer]
            unused = product.writes[0].buffer
            for body in filter(None, strips.blocks):
                _add_onto(body[place], window)
            strips.windows = [each for each in strips.windows if each.buffer is not unused]
            strips.writes = [each for each in strips.writes if each.buffer is not unused]
            dropped.add(combining[total])
        _drop_terms(sweep, others)
    return [launch for launch in launches if launch not in dropped]


def _alike_terms(
    launches: Sequence[Launch], candidates: Container[Buffer], kind_of: Callable[[Buffer], Hashable]
) -> Iterator[tuple[Sweep, list[Buffer]]]:
    """Candidates of one kind that a sweep adds to each other, element by element, and that nothing else uses."""
    uses: Counter[Buffer] | None = None
    for sweep in (x for x in launches if isinstance(x, Sweep) and not x.is_in_one_part):  # see `accumulated`
        if sum(place.buffer in candidates for place in sweep.reads) < 2:
            continue
        uses = uses or p.count_uses(launches)
        groups: dict[Hashable, list[Buffer]] = defaultdict(list)
        for total, place in _terms(sweep):
            buffer = place.buffer
            is_own = buffer in candidates and buffer.kind == "arena" and buffer.parent is None and uses[buffer] == 2
            if is_own and (kind := kind_of(buffer)) is not None:
                groups[total, place[1:], kind].append(buffer)
        yield from ((sweep, group) for group in groups.values() if len(group) > 1)


def _terms(sweep: Sweep) -> Iterator[tuple[int, Strided]]:
    """The reads that are only terms of a sum, each with that sum's number."""
    users: dict[int, list[int]] = defaultdict(list)
    for number, value in enumerate(sweep.values):
        for operand in value.operands if isinstance(value, Compute) else [index for index, _ in value.offsets]:
            users[operand].append(number)
    for store in sweep.stores:
        users[store.value].append(-1)
    sums: dict[int, int] = {}
    for number, value in reversed(list(enumerate(sweep.values))):
        outer = sums.get(users[number][0]) if len(users[number]) == 1 else None
        if isinstance(value, Compute) and value.expression == COMBINE["add"]:
            sums[number] = number if outer is None else outer
        elif isinstance(value, Load) and outer is not None and not value.offsets:
            yield outer, sweep.reads[value.read]


def _drop_terms(sweep: Sweep, dropped: Container[Buffer]) -> None:
    reads, values, numbers = list[Strided](), list[Load | Compute](), dict[int, int]()

    def renumbered(offsets: p.Offsets) -> p.Offsets:
        return tuple((numbers[index], stride) for index, stride in offsets)

    for number, value in enumerate(sweep.values):
        if isinstance(value, Load):
            if sweep.reads[value.read].buffer in dropped:
                continue
            reads.append(sweep.reads[value.read])
            values.append(Load(len(reads) - 1, renumbered(value.offsets), value.dtype))
        else:
            operands = tuple(numbers[operand] for operand in value.operands if operand in numbers)
            if len(operands) < len(value.operands):  # a sum of one term, or of none
                numbers.update((number, operand) for operand in operands)
                continue
            values.append(value._replace(operands=operands))
        numbers[number] = len(values) - 1
    sweep.reads, sweep.values = reads, values
    sweep.stores = [
        store._replace(value=numbers[store.value], offsets=renumbered(store.offsets)) for store in sweep.stores
    ]
