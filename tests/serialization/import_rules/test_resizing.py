import itertools

import numpy as np
import pytest
from onnx import helper

import anydiff as ad
from tests.serialization.import_rules.varying_sizes import check, imported, with_dims
from tests.serialization.models import assert_imports_as_onnxruntime_runs, make_model
from tests.serialization.one_node import floats, ints, on_reference

X = floats(2, 2, 5, 8)
NOTHING = np.float32([])
TRANSFORMS = ["half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"]
MODES = [
    *({"nearest_mode": mode} for mode in ("round_prefer_floor", "round_prefer_ceil", "floor", "ceil")),
    {"mode": "linear"},
    {"mode": "cubic"},
    {"mode": "cubic", "cubic_coeff_a": -0.5, "exclude_outside": 1},
    {"mode": "linear", "antialias": 1},
    {"mode": "cubic", "antialias": 1, "exclude_outside": 1},
]


def scales(*values):
    return np.float32([1, 1, *values])


@pytest.mark.parametrize(("transform", "mode"), list(itertools.product(TRANSFORMS, MODES)), ids=str)
def test_modes(transform, mode):
    options = {"coordinate_transformation_mode": transform, "also_fed": transform == "half_pixel", **mode}
    check("Resize", X, None, scales(3, 0.7), **options)
    check("Resize", X, None, None, ints(1, 16), axes=[-2, -1], oracle=on_reference, **options)


@pytest.mark.parametrize("mode", [MODES[0], MODES[4], MODES[7]], ids=str)
@pytest.mark.parametrize("factors", [(2, 0.5), (1.4, 0.7)])
def test_named_sizes_and_gradients(mode, factors):
    check("Resize", X, None, scales(*factors), named=(0, 2, 3), gradients=True, **mode)


def test_a_size_is_scaled_in_float32():
    assert imported("Resize", floats(10), None, np.float32([0.7])).shape == (7,)
    assert imported("Resize", floats(10), None, np.float32([0.7]), named=(0,)).shape == (7,)


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_old_opsets(mode):
    check("Upsample", X, mode=mode, scales=[1.0, 1.0, 2.0, 1.5], opset=7, named=(2, 3))
    check("Upsample", X, scales(2.5, 3), mode=mode, opset=9)
    check("Resize", X, scales(0.6, 1.7), mode=mode, opset=10, named=(2, 3))
    check("Resize", X, NOTHING, scales(0.6, 2), mode=mode, opset=11)
    check("Resize", X, NOTHING, NOTHING, ints(2, 2, 7, 3), mode=mode, opset=11)


@pytest.mark.parametrize("rounding", ["floor", "round_prefer_floor"])
def test_the_transform_that_only_opset_11_has(rounding):
    options = {"coordinate_transformation_mode": "tf_half_pixel_for_nn", "nearest_mode": rounding}
    check("Resize", X, NOTHING, scales(2, 0.4), opset=11, **options)


@pytest.mark.parametrize("policy", ["not_larger", "not_smaller"])
def test_aspect_ratio(policy):
    check(
        "Resize",
        X,
        None,
        None,
        ints(9, 7),
        axes=[3, 2],
        mode="linear",
        keep_aspect_ratio_policy=policy,
        named=(2, 3),
    )


@pytest.mark.parametrize("mode", ["nearest", "linear", "cubic"])
@pytest.mark.parametrize("sizes", [(4, 7), (1, 8)])
def test_a_region(mode, sizes):
    options = {"coordinate_transformation_mode": "tf_crop_and_resize", "extrapolation_value": 9.0, "mode": mode}
    roi = np.float32([0.13, -0.21, 0.93, 1.17])
    check("Resize", X, roi, None, ints(*sizes), axes=[2, 3], fed=2, gradients=True, oracle=on_reference, **options)
    check(
        "Resize", X, np.float32([0, 0, 0.25, 0, 1, 1, 1, 1]), None, ints(2, 2, *sizes), oracle=on_reference, **options
    )


@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_sizes_from_shape_arithmetic_stay_dims(mode):
    nodes = [
        helper.make_node("Shape", ["x"], ["shape"]),
        helper.make_node("Mul", ["shape", "times"], ["sizes"]),
        helper.make_node("Resize", ["x", "", "", "sizes"], ["y"], mode=mode),
    ]
    model = make_model(nodes, {"x": X}, stored={"times": ints(1, 1, 2, 3)}, shapes={"x": ["n", 2, "h", "w"]})
    sd = assert_imports_as_onnxruntime_runs(model, {"x": X}, {"x": floats(1, 2, 3, 1)})
    assert sd.outputs[0].shape == (ad.Dim("n"), 2, 2 * ad.Dim("h"), 3 * ad.Dim("w"))


@pytest.mark.parametrize("options", [{}, {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}])
def test_doubling_only_repeats(options):
    sd = ad.from_onnx(with_dims("Resize", X, None, scales(2, 2), named=(2, 3), **options)[0], "numpy")
    assert sd.outputs[0].shape == (2, 2, 2 * ad.Dim("n2"), 2 * ad.Dim("n3"))
    assert "take" not in sd.summary()


def test_other_dtypes():
    pixels = np.uint8([[0, 255, 255, 0, 7, 90]])
    check("Resize", pixels, None, np.float32([1, 2.5]), mode="cubic", oracle=on_reference)
    check("Resize", X.astype("float16"), None, scales(2, 2), mode="linear", oracle=on_reference, tolerance=1e-3)
    assert imported("Resize", ints(2**62 + 1, 5), None, np.float32([1.5])).tolist() == [2**62 + 1, 2**62 + 1, 5]


def test_empty_arrays():
    assert imported("Resize", X[:0], None, None, ints(0, 2, 3, 3), mode="linear").shape == (0, 2, 3, 3)
    assert imported("Resize", X, None, scales(0.1, 2), mode="linear").shape == (2, 2, 0, 16)


@pytest.mark.parametrize("fed", [1, 4])
@pytest.mark.parametrize(
    ("operands", "message"),
    [
        ((scales(-1, 2), None), "positive"),
        ((scales(np.nan, 2), None), "positive"),
        ((scales(2), None), "scales must have shape"),
        ((scales(2, 2), ints(2, 2, 3, 3)), "exactly one"),
        ((None, None), "exactly one"),
    ],
)
def test_bad_operands(operands, message, fed):
    with pytest.raises(ad.Error, match=message):
        imported("Resize", X, None, *operands, fed=fed)
