"""The vocabulary of the tables in `tests/samples`, which drive every generic test of an op."""

import importlib
import sys
import traceback
import zlib
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

import anydiff as ad
from anydiff.ir import dtypes, trees
from anydiff.ir.record import allowed_dtypes, spec

TABLES = {}
_generator = np.random.default_rng(0)


class Refused(Exception):
    """Raised by a reference for a combination of optional inputs that the op must refuse too."""


@dataclass
class Case:
    args: tuple
    kwargs: dict
    unknown: str | None = "all"  # which dims are also tried as unknown: "all", "first" or None
    smooth: bool = True
    error: type | None = None
    message: str = ""

    def declared(self, unknown=None):
        """This case needs declared sizes: on all axes, or with `"first"` on all but the first."""
        self.unknown = unknown
        return self

    def values_only(self):
        """This case is at a kink, a tie or an infinity, where finite differences say nothing."""
        self.smooth = False
        return self


@dataclass
class Table:
    name: str
    reference: object
    cases: list
    refusals: list
    call: object = None
    check: object = None
    tolerance: float = 1e-9
    op: ad.Op | None = None
    family: str = ""  # the file that it is in

    def build(self, sd, case, unknown=None):
        """Apply the op, with a placeholder for each NumPy array. Returns its results and the feeds."""
        feeds = {}

        def fed(value):
            if isinstance(value, list) and any(isinstance(item, np.ndarray) for item in value):
                return [fed(item) for item in value]
            if not isinstance(value, np.ndarray):
                return value
            hidden = {"all": value.ndim, "first": 1, None: 0}[unknown]
            shape = [None if axis < hidden else size for axis, size in enumerate(value.shape)]
            placeholder = sd.placeholder(f"input{len(sd.variables())}", shape, value.dtype)
            feeds[placeholder] = value
            return placeholder

        args, kwargs = [fed(arg) for arg in case.args], {key: fed(arg) for key, arg in case.kwargs.items()}
        results = self.call(sd, *args, **kwargs) if self.call else sd.apply(self.op, *args, **kwargs)
        return trees.leaves(results), feeds


def case(*args, **kwargs):
    """One call. NumPy arrays are fed through placeholders; anything else is passed as it is."""
    return Case(args, kwargs)


def refuses(error, message, *args, **kwargs):
    """A call that must raise `error`, matching the regular expression `message`, when it is built or run."""
    return Case(args, kwargs, error=error, message=message)


def table(name, reference, *cases, call=None, check=None, tolerance=1e-9):
    """Samples for the op `name`. The first is also run in every dtype, so its values must suit them all.

    `reference` takes a case's arguments and is written without anydiff. Where there is no single
    right answer (a random draw, a factorisation's signs), `check(results, *args, **kwargs)` asserts
    what must hold instead. `call(sd, *args, **kwargs)` is for an op that is reached through a function.
    """
    assert name not in TABLES, f"two tables for {name}"
    assert (reference is None) != (check is None)
    good, bad = [c for c in cases if c.error is None], [c for c in cases if c.error is not None]
    callers = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    family = next(Path(code.co_filename).stem for code in callers if code.co_name == "<module>")
    TABLES[name] = Table(name, reference, good, bad, call, check, tolerance, ad.registered_ops().get(name), family)


def floats(*shape, low=-2.0, high=2.0):
    return np.asarray(_generator.uniform(low, high, shape))


def positive(*shape):
    return floats(*shape, low=0.5, high=3.0)


def integers(*shape, low=0, high=8):
    return np.asarray(_generator.integers(low, high, shape))


def booleans(*shape):
    return np.asarray(_generator.random(shape) < 0.5)


def load_tables():
    global _generator
    for path in sorted(Path(__file__).with_name("samples").glob("*.py")):
        _generator = np.random.default_rng(zlib.crc32(path.stem.encode()))  # a file's data is its own
        importlib.import_module(f"tests.samples.{path.stem}")
    return TABLES


def differentiable(results, feeds):
    return [y for y in results if dtypes.is_float(y.dtype)], [x for x in feeds if dtypes.is_float(x.dtype)]


def drawn(sd, y):
    return sd.random.normal(y.shape, dtype=y.dtype)


def counted(sd, y):
    return ((sd.arange(y.size) * 5 % 11 - 4) / 4).reshape(y.shape).astype(y.dtype)


def stored(sd, y):
    """Unlike a draw, it leaves the generator out of each kernel. Unlike a constant, it is not folded."""
    if not all(isinstance(size, int) for size in y.shape):
        return counted(sd, y)
    number = len(sd.variables())
    return sd.state(f"weights{number}", np.random.default_rng(number).standard_normal(y.shape), dtype=y.dtype)


def gradients(sd, results, feeds, weights=stored):
    """`weights(sd, y)` is the gradient that arrives at `y`."""
    outputs, wrt = differentiable(results, feeds)
    return sd.grad(outputs, wrt, [weights(sd, y) for y in outputs]) if outputs else []


def retyped(table, letter, dtype):
    """The first case with its inputs of type `letter` in `dtype`, or None if it has no such arrays."""
    bound = spec(table.op).signature.bind(*table.cases[0].args, **table.cases[0].kwargs)

    def converted(value):
        if isinstance(value, list):
            return [converted(item) for item in value]
        if not isinstance(value, np.ndarray):
            return value
        changed.append(value)
        if dtypes.is_float(value.dtype) and not dtypes.is_float(dtype):
            value = np.ceil(np.abs(value)) if dtypes.kind_of(dtype) != "int" else np.ceil(value)
        with np.errstate(over="ignore"):
            return np.asarray(value).astype(dtype)

    changed = []
    for port, declared in table.op.inputs.items():
        if declared.base == letter and port in bound.arguments:
            bound.arguments[port] = converted(bound.arguments[port])
    return replace(table.cases[0], args=bound.args, kwargs=bound.kwargs) if changed else None


def dtype_cases(table):
    """(case, whether its dtype is accepted) for every dtype of every input type."""
    for letter, port in {port.base: port for port in table.op.inputs.values()}.items():
        allowed, promote = allowed_dtypes(table.op, port), spec(table.op).traits.promote or (lambda dtype: dtype)
        for dtype in ad.ALL_DTYPES:
            widens = len(allowed) == 1 and {dtype, allowed[0]} <= set(ad.INTEGERS) and np.can_cast(dtype, allowed[0])
            if (case := retyped(table, letter, dtype)) is not None:
                yield case, dtype, widens or promote(dtype) in allowed


def outputs_to_compare(sd, table, declared=(0,)):
    """Every case with its first derivatives, the first with its second too, and then every dtype.

    Only the cases numbered in `declared` have all of their sizes known in advance.
    """
    outputs, all_feeds = [], {}
    for number, case in enumerate(table.cases):
        results, feeds = table.build(sd, case, None if number in declared else case.unknown)
        first = gradients(sd, results, feeds)
        outputs += results + first + (gradients(sd, first, feeds) if number == 0 else [])
        all_feeds |= feeds
    for case, _, accepted in dtype_cases(table) if table.call is None else ():
        results, feeds = table.build(sd, case) if accepted else ([], {})
        outputs += results
        all_feeds |= feeds
    return trees.leaves(outputs), all_feeds
