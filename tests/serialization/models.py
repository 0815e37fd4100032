"""Small ONNX models for tests, and onnxruntime as their oracle."""

import numpy as np
import onnxruntime
from onnx import ValueInfoProto, helper, numpy_helper

import anydiff as ad


def value_info(name, array, shape=None):
    code = helper.np_dtype_to_tensor_dtype(np.asarray(array).dtype)
    return helper.make_tensor_value_info(name, code, np.shape(array) if shape is None else shape)


def make_model(nodes, feeds, outputs=("y",), stored=None, opset=18, shapes=None, **fields):
    """`feeds` give the inputs' types, unless `shapes` has dims for them. An output may be just a name."""
    graph = helper.make_graph(
        nodes,
        "test",
        [value_info(name, array, (shapes or {}).get(name)) for name, array in feeds.items()],
        [ValueInfoProto(name=output) if isinstance(output, str) else output for output in outputs],
        [numpy_helper.from_array(np.asarray(array), name) for name, array in (stored or {}).items()],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", opset)], ir_version=10, **fields)


def session(model):
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    source = model.SerializeToString() if hasattr(model, "SerializeToString") else str(model)
    return onnxruntime.InferenceSession(source, options, providers=["CPUExecutionProvider"])


def on_onnxruntime(model, feeds):
    """The outputs in order. Feeds that the model does not take are left out."""
    running = session(model)
    named = {getattr(key, "name", key): np.asarray(value) for key, value in feeds.items()}
    taken = {value.name for value in (*running.get_inputs(), *running.get_overridable_initializers())}
    return running.run(None, {name: array for name, array in named.items() if name in taken})


def assert_close(got, expected, tolerance=1e-5):
    assert len(got) == len(expected)
    for ours, theirs in zip(got, expected, strict=True):
        assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
        if ours.dtype.kind == "f":
            floor = tolerance * np.abs(theirs[np.isfinite(theirs)]).max(initial=0)
            np.testing.assert_allclose(ours, theirs, rtol=tolerance, atol=floor)
        else:
            np.testing.assert_array_equal(ours, theirs)


def assert_imports_as_onnxruntime_runs(model, *feeds, tolerance=1e-5, executor="numpy"):
    """Returns the imported graph."""
    sd = ad.from_onnx(model, executor)
    for fed in feeds:
        results = sd.output(fed, sd.outputs)
        assert_close([results[output] for output in sd.outputs], on_onnxruntime(model, fed), tolerance)
    return sd
