"""ONNX's own node tests, on both executors, with two derivatives."""

import collections
import re
from pathlib import Path

import numpy as np
import onnx
import pytest

import anydiff as ad
from anydiff.serialization.onnx_import.functions import unsupported_ops
from anydiff.serialization.onnx_import.rewrites.expanding import EXPANSIONS
from anydiff.serialization.onnx_import.table import FOREIGN_RULES
from tests.serialization.models import assert_close, on_onnxruntime
from tests.serialization.node_cases import as_array, assert_answers, feeds_of, load_cases

CASES = load_cases()

# ONNX's expected values for these are themselves off, so each is held to another oracle below.
OVERHANG = "test_averagepool_3d_dilations_large_count_include_pad_is_1_ceil_mode_is_True"
NOISY = ["test_dft_inverse", "test_dft_inverse_opset19"]
HALF_PRECISION = "test_attention_4d_causal_fp16_expanded"

FAMILIES = collections.defaultdict(list)
for _name in CASES.keys() - {OVERHANG, HALF_PRECISION, *NOISY}:
    FAMILIES[_name.split("_")[1]].append(_name)


def floats(variables):
    return [variable for variable in variables if variable.dtype.kind == "f"]


def outputs_of(case, executor="numpy"):
    sd = ad.from_onnx(case.model, executor)
    results = sd.output(feeds_of(sd, case), sd.outputs)
    return sd, [results[output] for output in sd.outputs]


@pytest.mark.parametrize("executor", ["numpy", "native"])
@pytest.mark.parametrize("family", sorted(FAMILIES))
def test_answers(family, executor, is_long):
    """An expanded case is made of ops that have cases of their own, so it is compiled only with --long."""
    names = sorted(FAMILIES[family])
    plain = [name for name in names if "_expanded" not in name]
    for name in names if is_long or executor == "numpy" or not plain else plain:
        assert_answers(CASES[name], outputs_of(CASES[name], executor)[1], name)


@pytest.mark.parametrize("family", sorted(FAMILIES))
def test_second_derivatives_run(family):
    """Their values are checked in `import_rules`, at points where finite differences hold."""
    for name in (name for name in sorted(FAMILIES[family]) if "_expanded" not in name):
        sd = ad.from_onnx(CASES[name].model, "numpy")
        ys, xs, feeds = floats(sd.outputs), floats(sd.inputs), feeds_of(sd, CASES[name])
        if ys and xs:
            second = sd.grad([g * g for g in sd.grad([y * y for y in ys], xs)], xs)
            results = sd.output(feeds, second)
            assert [results[g].shape for g in second] == [feeds[x].shape for x in xs], name


def test_a_window_past_the_padding_counts_as_on_onnxruntime(sd):
    case = CASES[OVERHANG]
    imported, arrays = outputs_of(case, sd.executor)
    assert_close(arrays, on_onnxruntime(case.model, feeds_of(imported, case)))


@pytest.mark.parametrize("name", NOISY)
def test_the_inverse_dft_is_right_where_float32_noise_is_expected(sd, name):
    x = as_array(CASES[name].data_sets[0][0][0]).astype("float64")
    exact = np.fft.ifft(x[..., 0] + 1j * x[..., 1], axis=1)
    expected = np.stack([exact.real, exact.imag], -1)
    np.testing.assert_allclose(outputs_of(CASES[name], sd.executor)[1][0], expected, rtol=1e-6, atol=1e-7)


def test_half_precision_attention_is_as_near_the_truth_as_the_expected_values(sd):
    case = CASES[HALF_PRECISION]
    (q, k, v), (expected,) = ([as_array(x).astype("float64") for x in group] for group in case.data_sets[0])
    scores = np.exp(q @ k.mT / np.sqrt(q.shape[-1])) * np.tri(q.shape[2], k.shape[2])
    exact = scores / scores.sum(-1, keepdims=True) @ v
    assert abs(outputs_of(case, sd.executor)[1][0] - exact).max() <= abs(expected - exact).max()


def test_the_manual_lists_the_ops_that_are_not_imported(request):
    standard = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    model = onnx.helper.make_model(onnx.GraphProto(node=[onnx.NodeProto(op_type=name) for name in standard]))
    page = (Path(__file__).parents[2] / "docs/onnx.md").read_text("utf-8")
    listed = re.search(r"These ops are not imported:(.*?)\n\n", page, re.DOTALL)[1]
    assert set(re.findall(r"`(\w+)`", listed)) == set(unsupported_ops(model))
    others = [onnx.NodeProto(op_type=s.name, domain=s.domain) for s in onnx.defs.get_all_schemas() if s.domain]
    foreign = [*unsupported_ops(onnx.helper.make_model(onnx.GraphProto(node=others))), *FOREIGN_RULES, *EXPANSIONS]
    for domain, _, op_type in (name.rpartition(".") for name in foreign if not name.startswith("anydiff.")):
        assert f"`{op_type}`" in page and (not domain or f"`{domain}`" in page)
    passing = sum(map(len, FAMILIES.values()))
    request.node.user_properties.append(
        ("summary", f"ONNX node tests at their own tolerance: {passing} of {len(CASES)}.")
    )
