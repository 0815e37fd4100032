import numpy as np
import pytest
import torch

import anydiff as ad


@pytest.mark.filterwarnings("ignore:A window was not provided")
@pytest.mark.parametrize("is_complex", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {"n_fft": 16},
        {"n_fft": 15, "hop_length": 4, "win_length": 8, "center": False},
        {"n_fft": 200, "win_length": 151, "window": np.hanning(151), "normalized": True, "pad_mode": "constant"},
        {"n_fft": 9, "window": np.hamming(9), "onesided": False},
    ],
)
def test_stft(options, is_complex):
    sd, values = ad.Graph(), np.random.default_rng(0).normal(size=(2, 2, 333))
    x, theirs = sd.placeholder("x", (2, "batch", "time"), "float64"), torch.tensor(values, requires_grad=True)
    y = sd.fft.stft(ad.Complex(*x) if is_complex else x[0], **options)
    tensors = {key: torch.tensor(v) if isinstance(v, np.ndarray) else v for key, v in options.items()}
    expected = torch.stft(torch.complex(*theirs) if is_complex else theirs[0], **tensors, return_complex=True)
    expected.abs().sum().backward()
    np.testing.assert_allclose(y.eval({x: values}), expected.detach().numpy(), atol=1e-12)
    np.testing.assert_allclose(sd.grad(abs(y), x).eval({x: values}), theirs.grad.numpy(), atol=1e-10)
