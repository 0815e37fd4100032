"""Exports a function of arrays, with sizes declared and with sizes named, and runs it on onnxruntime."""

import numpy as np
import onnx

import anydiff as ad
from anydiff.serialization.onnx_common import all_nodes
from tests.serialization.models import assert_close, on_onnxruntime

NAN, INF = np.nan, np.inf
OPSETS = (13, 17, 18, 26)


def floats(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("float32")


def spoiled(x):
    """`x` with ties, NaN and both infinities."""
    generator = np.random.default_rng(x.shape)
    special = generator.choice([NAN, INF, -INF, -INF, 1, 1, 0, -0.0], x.shape)
    return np.where(generator.random(x.shape) < 0.3, special, x).astype(x.dtype)


def as_list(results):
    return list(results) if isinstance(results, tuple | list) else [results]


class Exported:
    """`named` says how many leading axes of each array have a run-time size: a number for all, or one for each."""

    def __init__(self, build, *arrays, named=0, opset=None, training=False):
        self.sd, self.feeds = ad.Graph(executor="numpy"), {}
        for array, count in zip(map(np.asarray, arrays), np.broadcast_to(named, len(arrays)), strict=True):
            shape = [None if axis < count else size for axis, size in enumerate(array.shape)]
            self.feeds[self.sd.placeholder(f"x{len(self.feeds)}", shape, array.dtype)] = array
        self.outputs = list(dict.fromkeys(as_list(build(self.sd, *self.feeds))))
        self.model = self.sd.to_onnx(outputs=self.outputs, opset=opset, training=training)
        self._training = training
        onnx.checker.check_model(self.model, full_check=True)
        self.op_types = [node.op_type for node in all_nodes(self.model.graph.node) if node.op_type != "Constant"]

    def run(self):
        return on_onnxruntime(self.model, self.feeds)

    def check(self, expected=None, tolerance=1e-5):
        """Against `expected`, or else the NumPy executor."""
        with np.errstate(all="ignore"):
            if expected is None:
                expected = list(self.sd.output(self.feeds, self.outputs, training=self._training).values())
        assert_close(self.run(), list(map(np.asarray, as_list(expected))), tolerance)
        return self


def check(build, *arrays, expected=None, opsets=(None,), tolerance=1e-5):
    """Only an export for training keeps NaN and infinities, so one for inference gets numbers in their place."""
    finite = [np.nan_to_num(array, nan=2, posinf=3, neginf=-3) for array in arrays]
    is_spoiled = not all(map(np.array_equal, arrays, finite))
    for opset in opsets:
        for named in (0, 9):
            Exported(build, *arrays, named=named, opset=opset, training=is_spoiled).check(expected, tolerance)
        if is_spoiled:
            Exported(build, *finite, named=9, opset=opset).check(None, tolerance)


def with_gradients(build):
    def both(sd, *inputs):
        y = as_list(build(sd, *inputs))[0]
        weights = sd.math.cos(sd.arange(y.size).astype(y.dtype)).reshape(y.shape)
        return [y, *sd.grad([y], [x for x in inputs if x.dtype.kind == "f"], [weights])]

    return both
