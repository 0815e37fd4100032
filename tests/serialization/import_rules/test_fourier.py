import numpy as np
import pytest
from onnx import TensorProto

import anydiff as ad
from tests.serialization.import_rules.varying_sizes import check, imported
from tests.serialization.one_node import floats


def as_parts(z):
    return np.stack([z.real, z.imag], -1) if np.iscomplexobj(z) else z[..., None]


def numpy_oracle(transform, length=None, axis=1):
    def oracle(model, feeds):
        x = feeds["in0"]
        return [as_parts(transform(x[..., 0] if x.shape[-1] == 1 else x[..., 0] + 1j * x[..., 1], length, axis))]

    return oracle


KINDS = [
    (np.fft.fft, 1, {}),
    (np.fft.fft, 2, {}),
    (np.fft.ifft, 2, {"inverse": 1}),
    (np.fft.rfft, 1, {"onesided": 1}),
    (np.fft.irfft, 2, {"inverse": 1, "onesided": 1}),
]


@pytest.mark.parametrize("length", [2, 67, 400, 1031, 16000])
@pytest.mark.parametrize(("transform", "parts", "options"), KINDS)
def test_lengths(transform, parts, options, length):
    x, named = floats(2, length, parts, dtype="float64"), (0, 1) if length == 67 else ()
    check("DFT", x, oracle=numpy_oracle(transform), tolerance=1e-13, named=named, **options)


@pytest.mark.parametrize("length", [1, 4, 9])
@pytest.mark.parametrize(("transform", "parts", "options"), KINDS[2:])
def test_cutting_padding_and_gradients(transform, parts, options, length):
    x, oracle = floats(2, 6, 3, parts, dtype="float64"), numpy_oracle(transform, length)
    check("DFT", x, np.int32(length), oracle=oracle, opset=17, gradients=length == 9, also_fed=length != 4, **options)


def test_axes():
    x = floats(3, 4, 5, 2, dtype="float64")
    check("DFT", x, oracle=numpy_oracle(np.fft.fft, axis=2), opset=20)
    check("DFT", x, None, np.int64(-4), oracle=numpy_oracle(np.fft.fft, axis=0), opset=20)
    with pytest.raises(ad.Error, match="cannot be the last"):
        imported("DFT", x, None, np.int64(-1))
    with pytest.raises(ad.Error, match="complex signal and onesided"):
        imported("DFT", x, onesided=1)


def test_short_time_transforms():
    step, window = np.int64(3), floats(8)
    check("STFT", floats(2, 21, 1), step, window, named=(0, 1), gradients=True)
    check("STFT", floats(2, 21), step, window, np.int64(8))
    check("STFT", floats(1, 21, 2), step, None, np.int64(7), onesided=0)
    with pytest.raises(ad.Error, match="divided by zero"):
        imported("STFT", floats(2, 21, 1), np.int64(0), window, fed=2)
    with pytest.raises(ad.Error, match="frame_step"):
        imported("STFT", floats(2, 21, 1), np.int64(0), window)


@pytest.mark.parametrize("periodic", [0, 1])
@pytest.mark.parametrize("op", ["HannWindow", "HammingWindow", "BlackmanWindow"])
def test_windows(op, periodic):
    check(op, np.int32(9), fed=0, periodic=periodic, output_datatype=TensorProto.DOUBLE, opset=17)
    np.testing.assert_allclose(imported(op, np.int64(1), periodic=0), [1])


@pytest.mark.parametrize("settings", [(80, 400, 16000, 0, 8000), (20, 511, 22050, 120, 7600), (9, 8, 100, 3, 40)])
def test_mel_filters(settings):
    check("MelWeightMatrix", *np.int64(settings[:3]), *np.float32(settings[3:]), fed=0)


def test_mel_filters_past_the_highest_bin():
    with pytest.raises(ad.Error, match="mel edges"):
        imported("MelWeightMatrix", *np.int64([8, 16, 8000]), *np.float32([0, 8000]))
