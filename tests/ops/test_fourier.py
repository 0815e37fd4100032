import numpy as np
import pytest
from numpy.testing import assert_allclose

import anydiff as ad
from tests.serialization.models import on_onnxruntime


def signal(*shape):
    return np.random.default_rng(0).normal(size=shape)


def assert_near(got, expected, share):
    assert_allclose(got, expected, rtol=0, atol=share * abs(expected).max())


def test_a_named_length_may_be_long_and_prime(sd):
    """A quadratic transform of the last would take 4e10 products."""
    x = sd.placeholder("x", (2, "n"), "float64")
    n = x.shape[1]
    slope = sd.fft.irfft(sd.fft.rfft(x) * (2j * np.pi * sd.fft.rfftfreq(n, 1 / n)), n)
    gradient = sd.grad((abs(sd.fft.fft(x)) ** 2).sum(), x)
    for count in (7, 100_003):
        angle = 2 * np.pi * np.arange(count) / count * [[1], [3]]
        values = sd.output({x: np.sin(angle) + 0.5}, slope, gradient)
        assert_near(values[slope], 2 * np.pi * np.cos(angle) * [[1], [3]], 1e-9)
        assert_near(values[gradient], 2 * count * (np.sin(angle) + 0.5), 1e-12)


@pytest.mark.parametrize("name", ["fft", "ifft", "rfft", "irfft"])
@pytest.mark.parametrize("n", [128, 129])
def test_both_sides_of_the_longest_product(name, n):
    sd, x = ad.Graph(executor="numpy"), signal(2, 100)
    for norm in ("backward", "ortho", "forward"):
        for dtype, share in (("float64", 1e-14), ("float32", 1e-6)):
            y = getattr(sd.fft, name)(x.astype(dtype), n, norm=norm)
            assert_near(y.eval(), getattr(np.fft, name)(x, n, norm=norm), share)


def test_a_short_declared_transform_stays_in_compiled_code():
    sd = ad.Graph(executor="native")
    y = sd.fft.irfft2(sd.fft.rfft2(sd.placeholder("x", ("batch", 16, 16))))
    assert "Python" not in sd.compile(y).explain()


def test_float16_is_scaled_before_it_is_rounded():
    y = ad.Graph().fft.ifft(np.full(1000, 100, "float16"))
    assert y.real.dtype == "float16" and y.eval()[0] == 100


def test_frequencies_and_shifts_of_a_dim():
    sd = ad.Graph(executor="numpy")
    x = sd.placeholder("x", ("n",), "float64")
    shifted = sd.fft.fftshift(sd.fft.fftfreq(x.shape[0], 0.1) * x)
    for n in (1, 6, 7):
        assert_allclose(shifted.eval({x: np.ones(n)}), np.fft.fftshift(np.fft.fftfreq(n, 0.1)), rtol=1e-15)
    with pytest.raises(ad.ShapeError, match="at least one point"):
        sd.fft.fft(x).eval({x: []})


@pytest.mark.parametrize(("opset", "length"), [(17, "n"), (20, 8)])
def test_export_uses_dft_and_keeps_its_digits(opset, length):
    sd = ad.Graph()
    x = sd.placeholder("x", (2, length))
    spectrum = sd.fft.rfft(x)
    model = sd.to_onnx(outputs=[spectrum.imag, sd.fft.irfft(spectrum, x.shape[1])], opset=opset)
    assert [node.op_type for node in model.graph.node].count("DFT") == 2
    for count in (1, 5, 4096, 10_007) if length == "n" else (length,):
        values = signal(2, count).astype("float32")
        for imag, again in (on_onnxruntime(model, {x: values}), run_imported(model, values)):
            assert_near(imag, np.fft.rfft(values.astype(float)).imag, 1e-6)
            assert_near(again, values, 1e-6)


def run_imported(model, values):
    sd = ad.from_onnx(model)
    return sd.output({"x": values}, sd.outputs).values()


@pytest.mark.parametrize("frequencies", [5, 65])
def test_before_dft_only_a_short_transform_exports(frequencies):
    sd = ad.Graph()
    x, values = sd.placeholder("x", (frequencies,)), signal(frequencies).astype("float32")
    model = sd.to_onnx(outputs=[sd.fft.irfft(x)], opset=13)
    assert_near(on_onnxruntime(model, {x: values})[0], np.fft.irfft(values), 1e-6)
    with pytest.raises(ad.UnsupportedOpError, match="needs opset 17"):
        sd.to_onnx(outputs=[sd.fft.irfft(x, 500)], opset=16)
