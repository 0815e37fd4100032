"""Random graphs. One seed always gives the same graph, with the same feeds.

Values stay near 1, and thresholds are random numbers, so that rounding is never magnified or decides a choice.
"""

import math
import random

import numpy as np

import anydiff as ad
from anydiff.ir.variable import type_of

SMALL = (1, 1, 2, 2, 3, 3, 4, 5, 7)
LARGE = (1, 2, 3, 8, 13, 16, 17, 31, 33, 64, 67, 130, 259, 1024, 1031, 2053, 4099)
MAX_RANK = 4
MAX_DEPTH = 2


class RandomGraph:
    """`leaves` are the float inputs, and `stored` those of them that are trainable."""

    def __init__(self, seed, *, steps=10, large=False, dtype="float64", executor="numpy"):
        self.sd = ad.Graph(seed=seed, executor=executor)
        self.feeds, self.leaves, self.stored = {}, [], []
        self.random, self._numbers, self._dtype = random.Random(seed), np.random.default_rng(seed), dtype
        self._large, self._most = large, 300_000 if large else 300
        self._extents = LARGE if large else SMALL + (0,) * self._chance(0.3) * 2
        self._sizes, self._depth = {}, 0
        self._add_leaves()
        self._values = list(self.leaves)
        self._grow(steps)
        self.outputs = list(dict.fromkeys([*self._values[-2:], *self.random.choices(self._values, k=3)]))

    def _chance(self, probability):
        return self.random.random() < probability

    def _add_leaves(self):
        extents = self.random.choices(self._extents, k=3)
        for number in range(4):
            shape = self.random.choices(extents, k=self.random.choice((0, 1, 2, 2, 2, 3, 3, 4)))
            while math.prod(shape) > self._most:
                shape.pop()
            array = self._numbers.standard_normal(shape).astype(self._dtype)
            if number % 2:
                self.stored.append(leaf := self.sd.var(f"w{number}", array))
            else:
                declared = [self.random.choice((size, size, f"n{size}", None)) for size in shape]
                leaf = self.sd.placeholder(f"x{number}", declared, self._dtype)
                self._sizes |= {d.symbol: n for d, n in zip(leaf.shape, shape, strict=True) if isinstance(d, ad.Dim)}
                self.feeds[leaf.name] = array
            self.leaves.append(leaf)
        self._draws = self.sd.placeholder("draws", (11,), "int64")
        self.feeds["draws"] = self._numbers.integers(0, 10_000, 11)

    def shape_of(self, x):
        """The shape that `x` has with these feeds."""
        return type_of(x).substitute(self._sizes).shape

    def _concrete(self, shape):
        return self.shape_of(self.sd.zeros(shape))

    def _grow(self, steps):
        moves = [self._unary, self._binary, self._binary, self._reduce, self._reduce, self._broadcast, self._reshape]
        moves += [self._transpose, self._slice, self._pad, self._concat, self._gather, self._scatter, self._cumsum]
        moves += [self._matmul, self._convolve] * (1 + self._large) + [self._noise, self._pool]
        # In float32, some element of a large array would be within rounding of a threshold.
        moves += [self._where, self._where, self._extreme, self._sort, self._mask] if self._dtype == "float64" else []
        moves += [self._scan, self._if_cond, self._while_loop] if self._depth < MAX_DEPTH else []
        for _ in range(steps):
            made = self.random.choice(moves)(self.pick())
            for x in made if isinstance(made, list) else [made]:
                if x.ndim <= MAX_RANK and math.prod(max(size, 1) for size in self.shape_of(x)) <= self._most:
                    self._values.append(x)

    def pick(self):
        """Some value in scope, and most often a recent one."""
        return self.random.choice(self._values[-3:] if self._chance(0.6) else self._values)

    def _of_rank(self, x, rank):
        while x.ndim > rank:
            x = self._sum(x, (self._axis(x),))
        while x.ndim < rank:
            x = x.expand_dims(self.random.randint(0, x.ndim))
        return x

    def _axis(self, x):
        return self.random.randrange(x.ndim)

    def _ranked(self, x):
        return x if x.ndim else x.reshape(1)

    def _sum(self, x, axes, keepdims=False):
        return x.sum(axes, keepdims=keepdims) / max(math.prod(self.shape_of(x)[axis] for axis in axes), 1) ** 0.75

    def _operand(self, shape):
        """Some value, made to broadcast to `shape`."""
        alike = [x for x in self._values if x.shape == tuple(shape)]
        if alike and self._chance(0.6):
            return self.random.choice(alike[-4:])
        x, sizes = self._of_rank(self.pick(), len(shape)), self._concrete(shape)
        for axis in sorted(range(x.ndim), key=lambda axis: sizes[axis] - self.shape_of(x)[axis]):
            have, want = self.shape_of(x)[axis], sizes[axis]
            if have == 1 and self._chance(0.8):
                continue
            if have != want and self._chance(0.25):
                x = self._sum(x, (axis,), keepdims=True)
            elif have > want:
                start = self.random.randint(0, have - want)
                x = x[(slice(None),) * axis + (slice(start, start + want),)]
            elif have and have < want and self._chance(0.7):
                x = self.sd.take(x, self._indices((want,), have), axis)
            elif have < want:
                x = self.sd.pad(x, [(want - have, 0) if a == axis else (0, 0) for a in range(x.ndim)])
        if self._chance(0.5):  # whether it broadcasts may then be known only at run time
            return x
        sizes = zip(shape, sizes, self.shape_of(x), strict=True)
        return x.reshape([dim if have == want else 1 for dim, want, have in sizes])

    def value_of_shape(self, shape):
        x = self._operand(shape)
        return x if x.shape == tuple(shape) else self.sd.broadcast_to(x, shape)

    def _indices(self, shape, size):
        """Constant or fed, with repeats and negative ones."""
        if self._chance(0.5):
            return self.sd.as_variable(self._numbers.integers(-size, size, shape))
        return (self.sd.take(self._draws, self._numbers.integers(0, 11, shape)) % (2 * size)) - size

    def _threshold(self):
        return self.random.uniform(-0.5, 0.5)

    def _unary(self, x):
        sd = self.sd
        return self.random.choice(
            (sd.math.tanh, sd.math.sin, sd.math.cos, sd.math.negative, lambda x: sd.math.exp(-x * x), lambda x: x + 0.5)
        )(x)

    def _binary(self, x):
        y = self._operand(x.shape)
        kinds = (lambda: x + y, lambda: y - x, lambda: x * self.sd.math.tanh(y), lambda: y / (1 + x * x))
        return self.random.choice(kinds)()

    def _where(self, x):
        threshold, other = self._threshold(), self._operand(x.shape)
        risky = self.random.choice((self.sd.math.log, self.sd.math.sqrt))(
            x - threshold + 0.3
        )  # NaN where it is not selected
        if self._chance(0.5):
            risky = risky * self.sd.math.tanh(self._operand(x.shape))
        if self._chance(0.5):
            return self.sd.where(x > threshold, risky, other)
        return self.sd.where(x <= threshold, other, risky)

    def _reduce(self, x):
        return self._sum(x, tuple(axis for axis in range(x.ndim) if self._chance(0.5)), self._chance(0.5))

    def _extreme(self, x):
        axes = tuple(axis for axis, size in enumerate(self.shape_of(x)) if size and self._chance(0.5))
        return self.random.choice((self.sd.max, self.sd.min))(self._untied(x), axes, keepdims=self._chance(0.5))

    def _untied(self, x):
        return x + self._numbers.standard_normal(self.shape_of(x))

    def _sort(self, x):
        x = self._ranked(x)
        return self.sd.sort(self._untied(x), self._axis(x))

    def _mask(self, x):
        """By way of a shape that depends on the data."""
        x = self._ranked(x)
        chosen = x[x > self._threshold()]
        return self.pick() + self.sd.math.sin(chosen).sum() / (chosen.shape[0] + 1)

    def _pool(self, x):
        x = self._of_rank(x, 3)
        kernel = [self.random.randint(1, min(max(size, 1), 5)) for size in self.shape_of(x)[1:]]
        stride, padding = self.random.choices((1, 2, 3), k=2), [self.random.randint(0, k // 2) for k in kernel]
        return [] if 0 in self.shape_of(x)[1:] else self.sd.cnn.avg_pool2d(x, kernel, stride, padding)

    def _cumsum(self, x):
        axis = self._axis(x := self._ranked(x))
        return self.sd.cumsum(x, axis) / max(self.shape_of(x)[axis], 1)

    def _noise(self, x):
        return x * self.sd.random.uniform(x.shape, dtype=self._dtype)

    def _broadcast(self, x):
        axis = self.random.randint(0, x.ndim)
        size = self.random.choice((*self.pick().shape, self.random.choice(self._extents)))
        return self.sd.broadcast_to(x.expand_dims(axis), (*x.shape[:axis], size, *x.shape[axis:]))

    def _reshape(self, x):
        sizes = list(self.shape_of(x) if self._chance(0.5) else x.shape)
        self.random.shuffle(sizes)
        if len(sizes) > 1 and self._chance(0.6):
            sizes[:2] = [sizes[0] * sizes[1]]
        elif sizes and isinstance(sizes[-1], int):
            factor = self.random.choice([n for n in range(1, 9) if sizes[-1] % n == 0])
            sizes[-1:] = [sizes[-1] // factor, factor]
        return x.reshape(sizes)

    def _transpose(self, x):
        return x.transpose(self.random.sample(range(x.ndim), x.ndim))

    def _slice(self, x):
        def index(size):
            if size and self._chance(0.15):
                return self.random.randrange(-size, size)
            start, stop = self.random.choice((None, None, 1, 2)), self.random.choice((None, None, -1, size + 1))
            if size > 2 and self._chance(0.3):  # a plan's other sizes may end on either side of the cut
                start, stop = self.random.choice(((None, size * 7 // 8), (size * 3 // 4, None), (-size // 2, size - 1)))
            if size < 3 and 0 not in self._extents:
                start = stop = None
            step = self.random.choice((1, 1, 1, 2, 3, -1, -2))
            return slice(start, stop, step) if step > 0 else slice(stop, start, step)

        return x[tuple(map(index, self.shape_of(x)))]

    def _pad(self, x):
        x = self._ranked(x)
        widths = [self.random.choices((0, 0, 1, 2), k=2) for _ in x.shape]
        if min(self.shape_of(x)) > 2 and self._chance(0.3):
            return self.sd.pad(x, widths, self.random.choice(("reflect", "edge", "wrap")))
        return self.sd.pad(x, widths, constant_values=self.random.choice((0, 0, 0.5)))

    def _concat(self, x):
        axis = self._axis(x := self._ranked(x))
        sizes = self.random.choices((x.shape[axis], 1, 2), k=self.random.randint(1, 2))
        parts = [x, *(self.value_of_shape((*x.shape[:axis], size, *x.shape[axis + 1 :])) for size in sizes)]
        return self.sd.concat(self.random.sample(parts, len(parts)), axis)

    def _picks(self, x):
        """An axis, and indices along it."""
        axis = self._axis(x)
        size, count = self.shape_of(x)[axis], self.random.choice(self._extents)
        count = min(count, self._most * size // max(math.prod(self.shape_of(x)), 1))
        return axis, self._indices(self.random.choice(((), (count,), (count,), (2, 2))) if size else (0,), size or 1)

    def _gather(self, x):
        axis, indices = self._picks(x := self._ranked(x))
        return self.sd.take(x, indices, axis)

    def _scatter(self, x):
        axis, indices = self._picks(x := self._ranked(x))
        updates = self._operand((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
        mode = self.random.choice(("set", "add"))
        crowding = max(indices.size / max(self.shape_of(x)[axis], 1), 1) if mode == "add" else 1
        return self.sd.scatter(x, indices, updates / crowding, axis, mode=mode)

    def _matmul(self, x):
        x = self._ranked(x)
        *rows, inner = self.shape_of(x)
        columns = min(self.random.choice(self._extents), self._most // max(math.prod(rows), inner, 1))
        batch = x.shape[:-2] if self._chance(0.5) and math.prod(rows[:-1]) * inner * columns <= self._most else ()
        y = self.value_of_shape(self.random.choice([(*batch, x.shape[-1], columns)] * 3 + [x.shape[-1:]]))
        if self._chance(0.2) and x.ndim > 1 and math.prod(rows) * rows[-1] <= self._most:
            y = self.sd.swapaxes(x, -1, -2)
        return x @ self.sd.math.tanh(y) / max(inner, 1) ** 0.75 if self._chance(0.3) else x @ y / max(inner, 1)

    def _convolve(self, x):
        rank, transposed = self.random.randint(1, 2), self._chance(0.5)
        x = self._of_rank(x, rank + 2)
        batch, channels, *size = self.shape_of(x)
        groups = self.random.choice([n for n in (1, 1, 2, 3) if channels % n == 0])
        outward = self.random.choice((1, 2, 3, 9, 17) if self._large else (1, 2))
        if not channels or 0 in size or batch * outward * math.prod(size) > self._most // 4:
            return []
        kernel, stride, dilation = (self.random.choices(n, k=rank) for n in ((1, 2, 3), (1, 1, 2, 3), (1, 1, 2)))
        spans = [d * (k - 1) + 1 for k, d in zip(kernel, dilation, strict=True)]
        if transposed:
            shape, padding = (channels, outward), [self.random.randint(0, (span - 1) // 2) for span in spans]
        else:
            shape = groups * outward, channels // groups
            padding = [max(self.random.randint(0, 1), span - n) for span, n in zip(spans, size, strict=True)]
        weight = self.value_of_shape((*shape, *kernel))
        convolve = getattr(self.sd.cnn, f"{'de' * transposed}conv{rank}d")
        x = x.reshape((x.shape[0], channels, *x.shape[2:]))
        y = convolve(x, weight, stride=stride, padding=padding, dilation=dilation, groups=groups)
        return y / (channels * math.prod(kernel))

    def _body(self, parameters, shapes):
        """Values of `shapes`, computed from `parameters` and from anything outside."""
        outer = self._values
        self._values, self._depth = [*outer, *parameters], self._depth + 1
        self._grow(self.random.randint(1, 4))
        results = [self.pick() if shape is None else self.value_of_shape(shape) for shape in shapes]
        self._values, self._depth = outer, self._depth - 1
        return results

    def _carries(self, x):
        return [x, *(self.random.choice((x, self.pick())) for _ in range(self.random.randint(0, 2)))]

    def _scan(self, x):
        init, sequence = self._carries(x), self._ranked(self.pick())
        sequence = sequence[:5] if self.shape_of(sequence)[0] > 5 else sequence

        def trip(carry, item):
            results = self._body([item, *carry], [*(first.shape for first in init), None])
            return results[:-1], results[-1]

        last, stacked = self.sd.scan(trip, init, sequence, reverse=self._chance(0.3))
        return [*last, stacked]

    def _if_cond(self, x):
        shapes = [x.shape, self.pick().shape]
        flag = self._draws[self.random.randrange(11)] % 2 == 0
        if self._dtype == "float64" and self._chance(0.6):
            flag = self._operand(()) > self._threshold()
        return list(self.sd.if_cond(flag, lambda: self._body([], shapes), lambda: self._body([], shapes)))

    def _while_loop(self, x):
        init, trips = self._carries(x), self._draws[self.random.randrange(11)] % 4
        _, *last = self.sd.while_loop(
            lambda count, *_: count < trips,
            lambda count, *carry: (count + 1, *self._body(carry, [first.shape for first in init])),
            (0, *init),
        )
        return last


class RaggedGraph(RandomGraph):
    """Its fed dims are named, and its moves hold at other sizes too."""

    def _add_leaves(self):
        extents = [max(size, 2) for size in self.random.choices(self._extents, k=3)]
        dims = [ad.Dim("a"), ad.Dim("b"), extents[2]]
        self._sizes = {dim.symbol: size for dim, size in zip(dims[:2], extents, strict=False)}
        for number in range(3):
            shape = self.random.choices(dims, k=self.random.choice((1, 2, 2, 2, 3, 3, 4)))
            while math.prod(self._concrete(shape)) > self._most:
                shape.pop()
            self.leaves.append(self.sd.placeholder(f"x{number}", shape, self._dtype))
        self.stored.append(self.sd.var("w", self._numbers.standard_normal(min(extents[2], 300)), dtype=self._dtype))
        self.leaves += self.stored
        self._draws = self.sd.placeholder("draws", (11,), "int64")
        self.sd.placeholder("sizes", (dims[0], dims[1], 0))
        self.feeds = self.feeds_at(extents[:2])

    def feeds_at(self, sizes):
        sizes = dict(zip(self._sizes, sizes, strict=True))
        fed = {x.name: type_of(x).substitute(sizes).shape for x in [*self.leaves[:3], self.sd["sizes"]]}
        feeds = {name: self._numbers.standard_normal(shape).astype(self._dtype) for name, shape in fed.items()}
        return feeds | {"draws": self._numbers.integers(0, 10_000, 11)}

    def other_sizes(self):
        """Mostly those that the first plan serves, and often the least or the greatest of them."""

        def near(size):
            low = 1 << size.bit_length() - 1
            ends = (low // 2, 4 * low - 1) if low < 32 else ()  # the range may be a wide one
            return self.random.choice((low, 2 * low - 1, self.random.randrange(low, 2 * low), *ends))

        sizes = list(self._sizes.values())
        return [[*map(near, sizes)] for _ in range(4)] + [self.random.choices((0, 1, 1, 2, 5), k=2)]

    def _operand(self, shape):
        alike = [x for x in self._values if x.shape == tuple(shape)]
        if alike and self._chance(0.6):
            return self.random.choice(alike[-4:])
        x, sizes = self._of_rank(self.pick(), len(shape)), self._concrete(shape)
        for axis in sorted(range(x.ndim), key=lambda axis: sizes[axis] - self.shape_of(x)[axis]):
            have, want = x.shape[axis], shape[axis]
            if have in (1, want):
                continue
            if self._chance(0.3) or not self.shape_of(x)[axis]:
                x = self._sum(x, (axis,), keepdims=True)
            elif self._chance(0.6):
                x = self.sd.take(x, self._indices((want,), have), axis)
            else:
                x = self.sd.pad(x, [(0, want if a == axis else 0) for a in range(x.ndim)])
                x = x[(slice(None),) * axis + (slice(want),)].reshape((*x.shape[:axis], want, *x.shape[axis + 1 :]))
        return x

    def _indices(self, shape, size):
        return (self.sd.arange(math.prod(shape)).reshape(shape) * 7 + self._draws[0]) % (2 * size) - size

    def _picks(self, x):
        axis = self._axis(x)
        count = self.random.choice((x.shape[axis], 3, *self.pick().shape))
        if self._concrete([count])[0] > 2 * self.shape_of(x)[axis]:
            count = 2
        return axis, self._indices((count,) if self.shape_of(x)[axis] else (0,), x.shape[axis])

    def _scatter(self, x):
        axis, indices = self._picks(x := self._ranked(x))
        updates = self._operand((*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]))
        return self.sd.scatter(x, indices, updates / 2, axis, mode=self.random.choice(("set", "add")))

    def _untied(self, x):
        return x + self.sd.math.sin(self.sd.arange(x.size, dtype=self._dtype)).reshape(x.shape)

    def _slice(self, x):
        if not x.ndim or self._chance(0.6):
            return super()._slice(x)
        return x[self.random.choice((*self.pick().shape, self.shape_of(x)[0] * 7 // 8)) :]

    def _pad(self, x):
        if not x.ndim or self._chance(0.7):
            return super()._pad(x)
        run = self.random.choice((2, 3, 16))
        return self.sd.pad(x, [(0, -x.shape[0] % run)] + [(0, 0)] * (x.ndim - 1)).reshape((-1, run, *x.shape[1:]))

    def _reshape(self, x):
        sizes = self.random.sample(x.shape, x.ndim)
        return x.reshape([math.prod(sizes[:2]), *sizes[2:]] if self._chance(0.6) else sizes)

    def _convolve(self, x):
        x = self._of_rank(x, self.random.randint(3, 4))
        channels = self.random.choice((1, 2, 6))
        return super()._convolve(self.value_of_shape((x.shape[0], channels, *x.shape[2:])))


def random_product(sd, seed, dtype):
    """A matrix product or a convolution with many tiles and ragged tails, and its two operands."""
    choices, numbers, operands = random.Random(seed), np.random.default_rng(seed), []

    def extents(count, most):
        while math.prod(sizes := choices.choices(LARGE, k=count)) > most:
            pass
        return sizes

    def operand(shape, scale=1):
        """Stored with its axes in any order."""
        order = choices.sample(range(len(shape)), len(shape))
        array = numbers.standard_normal(shape) * scale
        operands.append(sd.var(f"operand{len(operands)}", array.transpose(order), dtype=dtype))
        return operands[-1].transpose(np.argsort(order).tolist())

    batch = choices.choice((1, 1, 2, 5))
    if choices.random() < 0.5:
        rows, inner, columns = extents(3, 100_000_000 // batch)
        return operand((batch, rows, inner)) @ operand(
            (choices.choice((1, batch)), inner, columns), inner**-0.5
        ), operands
    inward, outward, *size = extents(4, 1_000_000 // batch)
    groups, transposed = choices.choice((1, 1, 2)), choices.random() < 0.5
    kernel, stride, dilation = (choices.choices(n, k=2) for n in ((1, 2, 3, 4), (1, 1, 2, 3), (1, 1, 2)))
    padding = [d * (k - 1) // 2 if transposed else d * k // 2 for k, d in zip(kernel, dilation, strict=True)]
    channels = (groups * inward, outward) if transposed else (groups * outward, inward)
    x, weight = operand((batch, groups * inward, *size)), operand((*channels, *kernel), (9 * inward) ** -0.5)
    convolve = sd.cnn.deconv2d if transposed else sd.cnn.conv2d
    return convolve(x, weight, stride=stride, padding=padding, dilation=dilation, groups=groups), operands
