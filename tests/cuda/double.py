"""A strict stand-in for CuPy, whose device is this machine's memory.

It has only what the real CuPy has, and binds each call to the real signature. It refuses host arrays, counts
transfers and launches, fills new memory with rubbish, and finds writes beyond an allocation.
"""

import ast
import contextlib
import functools
import inspect
import re
import types
import weakref
from collections import Counter

import numpy as np

from tests.cuda.kernels import Kernels

_MARGIN, _RUBBISH, _FENCE = 2048, 0xFB, 0xA5
_CYTHON_TYPE = re.compile(r"(?<=[(,])\s*\w+ (?=\w+\s*[=,)])")
_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"


@functools.cache
def _signature(function):
    with contextlib.suppress(ValueError, TypeError):
        if not isinstance(function, type) or "(" not in function.__doc__.split("\n")[0]:
            return inspect.signature(function)
    line = (function.__doc__ or "").strip().split("\n")[0].replace("\\*", "*")
    found = re.match(r"[\w.]+(\(.*\))( -> .*)?$", line)
    if found is None:
        return None
    parameters = ast.parse(f"lambda {_CYTHON_TYPE.sub('', found[1])[1:-1]}: 0", mode="eval")
    arguments = parameters.body.args
    arguments.defaults = [ast.Constant(None) for _ in arguments.defaults]
    arguments.kw_defaults = [default and ast.Constant(None) for default in arguments.kw_defaults]
    return inspect.signature(eval(compile(ast.fix_missing_locations(parameters), "signature", "eval")))


def require_fit(real, *args, **kwargs):
    signature = _signature(real)
    if signature is not None:
        signature.bind(*args, **kwargs)


class Pointer:
    def __init__(self, block, offset):
        self.block, self.offset = block, offset

    @property
    def ptr(self):
        return self.block.bytes.ctypes.data + self.offset

    def __add__(self, offset):
        assert type(offset) is int
        return Pointer(self.block, self.offset + offset)


class _Block:
    def __init__(self, size):
        self.fenced = np.full(size + 2 * _MARGIN, _FENCE, np.uint8)
        self.bytes = self.fenced[_MARGIN : _MARGIN + size]
        self.bytes[...] = _RUBBISH
        self.start = self.fenced.ctypes.data + _MARGIN

    def require_intact(self):
        ends = self.fenced[:_MARGIN].tobytes() + self.fenced[-_MARGIN:].tobytes()
        assert ends.count(_FENCE) == len(ends), "a kernel wrote beyond an allocation"


class Device:
    """`modules` are to be put in `sys.modules`."""

    def __init__(self, real, real_cupyx, folder):
        self.real, self.counts = real, Counter()
        self.backward = None  # the order of threads; by default it changes with each launch
        self.edit_source = lambda code: code
        self.compute_type = real._core._routines_linalg.COMPUTE_TYPE_TBD
        self.compute_types_used = set()
        self._kernels = Kernels(real.cuda.nvrtc, folder)
        self._runs = True
        self._blocks = weakref.WeakSet()
        self.ndarray = _array_class(self)
        self.modules = {"cupy": self._cupy(), "cupyx": real_cupyx}

    @contextlib.contextmanager
    def only_counting(self):
        """Kernels are compiled but not run, so full-size models are quick, and their numbers are rubbish."""
        self._runs = False
        try:
            yield
        finally:
            self._runs = True

    def empty(self, shape, dtype=float, order="C"):
        block = _Block(int(np.prod(shape)) * np.dtype(dtype).itemsize)
        self._blocks.add(block)
        return self.ndarray(shape, dtype, Pointer(block, 0))

    def wrapped(self, value, sources=()):
        if isinstance(value, tuple | list):
            return (
                [self.wrapped(item, sources) for item in value]
                if type(value) is list
                else tuple(self.wrapped(list(value), sources))
            )
        if not isinstance(value, np.ndarray | np.generic):
            return value
        for source in sources:  # a view stays a view
            if isinstance(value, np.ndarray) and np.may_share_memory(value, source.block.bytes):
                array = object.__new__(self.ndarray)
                array.values, array.block = value, source.block
                return array
        array = self.empty(value.shape, value.dtype)
        array.values[...] = value
        return array

    def unwrapped(self, value, sources):
        if isinstance(value, tuple | list):
            return type(value)(self.unwrapped(item, sources) for item in value)
        if isinstance(value, np.ndarray):
            raise TypeError("a host array was given to CuPy")
        if isinstance(value, self.ndarray):
            sources.append(value)
            return value.values
        return value

    def call(self, function, args, kwargs):
        sources = []
        args, values = self.unwrapped(args, sources), self.unwrapped(list(kwargs.values()), sources)
        with np.errstate(all="ignore"):
            return self.wrapped(function(*args, **dict(zip(kwargs, values, strict=True))), sources)

    def _asarray(self, a, dtype=None, order=None):
        if isinstance(a, self.ndarray):
            return self.call(np.asarray, (a, dtype, order), {})
        self.counts["uploads"] += 1
        return self.wrapped(np.asarray(a, dtype))

    def _matmul(self, a, b, out=None):
        if out is not None:  # or CuPy would make copies
            assert out.values.flags.c_contiguous and a.dtype == b.dtype == out.dtype
            assert all(x.values.flags.c_contiguous or (x.ndim == 2 and x.values.flags.f_contiguous) for x in (a, b))
            assert not any(np.may_share_memory(x.values, out.values) for x in (a, b))
        self.counts["products"] += 1
        self.compute_types_used.add(self.compute_type)
        return self.call(np.matmul, (a, b), {"out": out}) if self._runs else out

    def _raw_module(self, *, code, options):
        self.counts["modules"] += 1
        kernels = self._kernels.build(self.edit_source(code), options)
        return types.SimpleNamespace(get_function=lambda name: functools.partial(self._launch, *kernels[name]))

    def _launch(self, parameters, run, grid, block, args):
        # CuPy checks none of this.
        (blocks,), (threads,) = grid, block
        assert type(blocks) is type(threads) is int and 0 < blocks < 2**31 and 0 < threads <= 256
        assert type(args) is tuple and [type(word) for word in args] == [np.int64] * len(parameters)
        self.counts["launches"] += 1
        if not self._runs:
            return
        live, used = list(self._blocks), set()
        for address in {int(word) for word, parameter in zip(args, parameters, strict=True) if "*" in parameter}:
            holders = [b for b in live if 0 <= address - b.start <= b.bytes.size]
            assert holders, "a kernel was given an address that is not the device's"
            used.update(holders)
        run(blocks, threads, args, self.counts["launches"] % 2 if self.backward is None else self.backward)
        for each in used:
            each.require_intact()

    def _namespace(self, real, numpy, **own):
        def find(name):
            theirs = getattr(real, name)
            if name in own and not callable(theirs):
                return own[name]
            if name not in own and (numpy is None or not callable(theirs) or name.endswith("Error")):
                assert numpy is not None or not callable(theirs) or inspect.isclass(theirs), f"the double has no {name}"
                return theirs
            if name == "ndarray":
                return own[name]

            def function(*args, **kwargs):
                require_fit(theirs, *args, **kwargs)
                return own[name](*args, **kwargs) if name in own else self.call(getattr(numpy, name), args, kwargs)

            return function

        module = types.ModuleType(real.__name__)
        module.__getattr__ = find
        return module

    def _cupy(self):
        real = self.real
        runtime = self._namespace(real.cuda.runtime, None, getDeviceCount=lambda: 1, deviceSynchronize=lambda: None)
        settings = self._namespace(
            real._core._routines_linalg,
            None,
            get_compute_type=lambda dtype: self.compute_type,
            set_compute_type=lambda dtype, compute_type: setattr(self, "compute_type", compute_type),
        )
        return self._namespace(
            real,
            np,
            ndarray=self.ndarray,
            empty=self.empty,
            asarray=self._asarray,
            matmul=self._matmul,
            RawModule=self._raw_module,
            linalg=self._namespace(real.linalg, np.linalg),
            cuda=self._namespace(real.cuda, None, runtime=runtime),
            _core=self._namespace(real._core, None, _routines_linalg=settings),
        )


def _array_class(device):
    real = device.real.ndarray

    class ndarray:
        __array_ufunc__ = None
        __hash__ = None

        def __init__(self, shape, dtype, memptr, strides=None):
            require_fit(real, shape, dtype, memptr, strides)
            assert memptr.ptr % np.dtype(dtype).itemsize == 0
            self.block = memptr.block
            self.values = np.ndarray(shape, dtype, memptr.block.bytes, memptr.offset, strides)

        @property
        def data(self):
            return Pointer(self.block, self.values.ctypes.data - self.block.bytes.ctypes.data)

        def get(self):
            device.counts["downloads"] += 1
            return np.array(self.values, order="C")

        def set(self, arr):
            assert type(arr) is np.ndarray and (arr.dtype, arr.shape) == (self.dtype, self.shape)
            assert self.values.flags.c_contiguous
            device.counts["uploads"] += 1
            self.values[...] = arr

        def __array__(self, *args, **kwargs):
            raise TypeError("Implicit conversion to a NumPy array is not allowed")

        def __dlpack_device__(self):
            return 2, 0

        def __dlpack__(self, *, dl_device=None, **options):
            if dl_device != (1, 0):
                raise BufferError("the array is on the device")
            return self.get().__dlpack__(**options)

        def __getattr__(self, name):
            theirs, ours = getattr(real, name), getattr(self.values, name)
            if name in ("item", "tolist"):
                return getattr(self.get(), name)
            if not callable(ours):
                return device.wrapped(ours, [self])

            def method(*args, **kwargs):
                require_fit(theirs, self, *args, **kwargs)
                return device.call(lambda array, *a, **k: getattr(array, name)(*a, **k), (self, *args), kwargs)

            return method

    def delegate(name):
        return lambda *args: device.call(getattr(np.ndarray, name), args, {})

    names = [f"{side}{name}" for name in _OPERATORS.split() for side in ("", "r", "i")]
    for name in [*names, *["lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "invert", "getitem", "setitem", "len"]]:
        if hasattr(real, f"__{name}__"):
            setattr(ndarray, f"__{name}__", delegate(f"__{name}__"))
    for kind in (bool, int, float):
        setattr(ndarray, f"__{kind.__name__}__", lambda self, kind=kind: kind(self.get()))
    return ndarray
