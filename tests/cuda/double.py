"""A strict stand-in for CuPy, whose device is this machine's memory.

It has only what the real CuPy has, and puts each call through the real one's checks. It refuses host arrays and
another device's, counts transfers and launches, fills new memory with rubbish, and finds writes beyond an allocation.
"""

import ast
import contextlib
import functools
import importlib
import inspect
import operator
import re
import sys
import types

import numpy as np
import pytest

from anydiff.executors.cupy import cublas
from tests.cuda.driver import DEVICES, Driver, Stream
from tests.cuda.kernels import Kernels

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
        return self.block.start + self.offset

    def __add__(self, offset):
        assert type(offset) is int
        return Pointer(self.block, self.offset + offset)


def _radix_argsort(a, axis=-1, kind=None):
    """CuPy sorts a vector of floats by their bits, so a NaN goes first if its sign bit is set."""
    if a.ndim == 1 and a.dtype.kind == "f":
        return np.lexsort([a, ~(np.isnan(a) & np.signbit(a))])
    return np.argsort(a, axis, kind="stable")


def _solve_triangular(a, b, trans, lower):
    triangle = np.tril(a) if lower else np.triu(a)
    return np.linalg.solve(triangle.mT if trans else triangle, b)


def install(folder, patch, optimises=False):
    """Put a new stand-in in CuPy's place. `patch` is a `MonkeyPatch`. See `Kernels` for `optimises`."""
    patch.setenv("CUDA_VISIBLE_DEVICES", "")  # the real CuPy is shown arrays with no memory, and must stop at those
    patch.setenv("CUPY_CI", "1")  # so that it imports its bindings without cuBLAS and cuSOLVER themselves
    patch.setenv("ANYDIFF_CACHE_DIR", str(folder))
    device = Device(importlib.import_module("cupy"), importlib.import_module("cupyx"), folder, optimises)
    for name, module in device.modules.items():
        patch.setitem(sys.modules, name, module)
    patch.setattr(cublas, "library", lambda: device.cublas)
    return device


class Device(Driver):
    """`modules` are to be put in `sys.modules`."""

    def __init__(self, real, real_cupyx, folder, optimises):
        super().__init__(Kernels(real.cuda.nvrtc, folder, optimises))
        self.real, self._accepted = real, set()
        self.compute_type = real._core._routines_linalg.COMPUTE_TYPE_TBD
        self.ndarray = _array_class(self)
        triangular = types.SimpleNamespace(solve_triangular=_solve_triangular)
        self.modules = {
            "cupy": self._cupy(),
            "cupyx": real_cupyx,
            "cupyx.scipy.linalg": self._namespace(importlib.import_module("cupyx.scipy.linalg"), triangular),
        }

    def empty(self, shape, dtype=float, order="C"):
        return self.ndarray(shape, dtype, Pointer(self.allocate(int(np.prod(shape)) * np.dtype(dtype).itemsize), 0))

    def _hollow(self, value):
        """With each array as a real one of CuPy's, at an address that nothing can read."""
        if isinstance(value, tuple | list):
            return type(value)(map(self._hollow, value))
        if not isinstance(value, self.ndarray):
            return value
        memory = self.real.cuda.MemoryPointer(self.real.cuda.UnownedMemory(256, value.values.nbytes, None, 0), 0)
        return self.real.ndarray(value.shape, value.dtype, memory)

    def _summary(self, value):
        if isinstance(value, tuple | list):
            return [*map(self._summary, value)]
        return (value.shape, value.dtype) if isinstance(value, self.ndarray) else value

    def require_accepted(self, theirs, args, kwargs):
        """Run CuPy's own function, and so its checks of the arguments, until it first needs a device."""
        require_fit(theirs, *args, **kwargs)
        key = theirs, repr((self._summary(args), list(kwargs), self._summary(list(kwargs.values()))))
        if key not in self._accepted:
            with pytest.MonkeyPatch.context() as patch, contextlib.suppress(*self._without_a_device):
                patch.setitem(sys.modules, "cupy", self.real)
                theirs(*self._hollow(args), **{name: self._hollow(value) for name, value in kwargs.items()})
            self._accepted.add(key)

    @property
    def _without_a_device(self):
        return self.real.cuda.runtime.CUDARuntimeError, self.real.cuda.driver.CUDADriverError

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
            assert value.block.device == self.current, "an array is another device's"
            sources.append(value)
            return value.values
        return value

    def call(self, function, args, kwargs):
        sources = []
        args, values = self.unwrapped(args, sources), self.unwrapped(list(kwargs.values()), sources)
        with np.errstate(all="ignore"):
            return self.wrapped(function(*args, **dict(zip(kwargs, values, strict=True))), sources)

    def _asarray(self, a, dtype=None, order=None):
        if not isinstance(a, self.ndarray):
            self.counts["uploads"] += 1
            return self.wrapped(np.asarray(a, dtype))
        return self.call(
            np.asarray, (a if a.block.device == self.current else self.wrapped(a.values), dtype, order), {}
        )

    def _unowned(self, ptr, size, owner, device_id):
        block = self.block_at(ptr, size)
        return Pointer(block, ptr - block.start)

    def _namespace(self, real, numpy, **own):
        @functools.cache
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
                if name in own:
                    require_fit(theirs, *args, **kwargs)
                    return own[name](*args, **kwargs)
                self.require_accepted(theirs, args, kwargs)
                return self.call(_radix_argsort if name == "argsort" else getattr(numpy, name), args, kwargs)

            return function

        module = types.ModuleType(real.__name__)
        module.__getattr__ = find
        return module

    def _cupy(self):
        real = self.real
        runtime = self._namespace(
            real.cuda.runtime,
            None,
            getDeviceCount=lambda: DEVICES,
            getDevice=lambda: self.current,
            setDevice=self.set_device,
            getDeviceProperties=self.properties,
            deviceGetPCIBusId=lambda device: f"0000:0{device}:00.0",
            driverGetVersion=lambda: 12_000,
            memGetInfo=lambda: (2**32, 2**32),
        )
        cuda = self._namespace(
            real.cuda,
            None,
            runtime=runtime,
            nvrtc=self._namespace(real.cuda.nvrtc, None, **self.compiler()),
            Module=self.module,
            Stream=lambda non_blocking=False: Stream(self),
            get_current_stream=lambda: self.stream,
            alloc_pinned_memory=self.pinned,
            UnownedMemory=self._unowned,
            MemoryPointer=operator.add,
        )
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
            linalg=self._namespace(real.linalg, np.linalg),
            fft=self._namespace(real.fft, np.fft),
            cuda=cuda,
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
            return Pointer(self.block, self.values.ctypes.data - self.block.start if self.size else 0)

        def get(self):
            device.counts["downloads"] += 1
            device.stream.synchronize()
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
                device.require_accepted(theirs, (self, *args), kwargs)
                return device.call(lambda array, *a, **k: getattr(array, name)(*a, **k), (self, *args), kwargs)

            return method

    def delegate(name):
        def method(*args):
            device.require_accepted(getattr(real, name), args, {})
            return device.call(getattr(np.ndarray, name), args, {})

        return method

    names = [f"{side}{name}" for name in _OPERATORS.split() for side in ("", "r", "i")]
    for name in [*names, *["lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "invert", "getitem", "setitem", "len"]]:
        if hasattr(real, f"__{name}__"):
            setattr(ndarray, f"__{name}__", delegate(f"__{name}__"))
    for kind in (bool, int, float):
        setattr(ndarray, f"__{kind.__name__}__", lambda self, kind=kind: kind(self.get()))
    return ndarray
