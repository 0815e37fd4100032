"""ONNX's own node tests, which the installed package generates."""

import functools
import warnings

import numpy as np
import onnx
from onnx import TensorProto

from anydiff.serialization.onnx_common import ELEMENT_TYPES, STANDARD_DOMAINS, all_nodes

PLAIN = set(ELEMENT_TYPES.values()) - {TensorProto.BFLOAT16}
LEFT_OUT = {"ImageDecoder", "TfIdfVectorizer"}
RANDOM = {"Bernoulli", "RandomUniformLike"}


def has_random_answer(case):
    ops = {node.op_type for node in all_nodes(case.model.graph.node)}
    return bool(ops & RANDOM) or (case.name.startswith("test_training_dropout") and "zero_ratio" not in case.name)


@functools.cache
def load_cases():
    """By name, those in the default domain whose inputs and outputs are plain tensors, and whose answer is fixed."""
    from onnx.backend.test.case.node import collect_testcases

    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        cases = collect_testcases(None)
    return {
        case.name: case
        for case in cases
        if all(v.type.tensor_type.elem_type in PLAIN for v in (*case.model.graph.input, *case.model.graph.output))
        and all(n.domain in STANDARD_DOMAINS and n.op_type not in LEFT_OUT for n in all_nodes(case.model.graph.node))
        and not has_random_answer(case)
    }


def as_array(value):
    return onnx.numpy_helper.to_array(value) if isinstance(value, TensorProto) else np.asarray(value)


def feeds_of(sd, case):
    return dict(zip(sd.inputs, map(as_array, case.data_sets[0][0]), strict=True))


def assert_answers(case, arrays, name=""):
    for got, expected in zip(arrays, map(as_array, case.data_sets[0][1]), strict=True):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape), name
        if expected.dtype.kind == "f":
            np.testing.assert_allclose(got, expected, rtol=case.rtol, atol=case.atol, err_msg=name)
        else:
            np.testing.assert_array_equal(got, expected, err_msg=name)
