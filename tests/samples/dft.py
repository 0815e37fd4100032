import numpy as np

import anydiff as ad
from tests.sampling import case, floats, refuses, table


def dft(x, length, kind):
    """From the definition."""
    roots = np.exp((2j if kind.startswith("i") else -2j) * np.pi * np.outer(range(length), range(length)) / length)
    z = x[..., 0] if kind == "rfft" else x[..., 0] + 1j * x[..., 1]
    if kind == "irfft":
        return (np.concatenate([z, z[..., 1 : (length + 1) // 2][..., ::-1].conj()], -1) @ roots).real[..., None]
    y = (z @ roots)[..., : length // 2 + 1 if kind == "rfft" else None]
    return np.stack([y.real, y.imag], -1)


for name in ("dft", "fast_dft"):
    table(
        name,
        dft,
        case(floats(2, 4, 1), 4, "rfft"),
        case(floats(3, 2), 3, "fft"),
        case(floats(0, 1, 2), 1, "ifft"),
        case(floats(2, 3, 2), 5, "irfft"),
        case(floats(3, 2), 4, "irfft"),
        refuses(ad.ShapeError, r"must end in \[4, 2\]", floats(3, 2), 4, "fft"),
    )


def in_parts(name, *cases, reference=None, is_complex=False):
    """With `is_complex`, the first argument holds both parts of the array."""

    def call(sd, *args, **kwargs):
        return getattr(sd.fft, name)(ad.Complex(args[0][0], args[0][1]) if is_complex else args[0], *args[1:], **kwargs)

    def expected(*args, **kwargs):
        first = args[0][0] + 1j * args[0][1] if is_complex else args[0]
        y = (reference or getattr(np.fft, name))(first, *args[1:], **kwargs)
        return (y.real, y.imag) if np.iscomplexobj(y) else y

    table(name, expected, *cases, call=call)


in_parts(
    "fft",
    case(floats(3, 2), 5, 0, "ortho"),
    refuses(ad.ArgumentError, "norm must be", floats(3), norm="none"),
    refuses(ad.ShapeError, "length must be", floats(3), 0),
    refuses(ad.ShapeError, "no point to transform", floats(0)),
)
in_parts("ifft", case(floats(2, 5), 3), is_complex=True)
in_parts("rfft", case(floats(5), norm="forward"), refuses(ad.DTypeError, "must be real", [1j]))
in_parts("irfft", case(floats(2, 3)), refuses(ad.ShapeError, "no point", floats(2, 1)), is_complex=True)
in_parts("fftn", case(floats(2, 3)), refuses(ad.ArgumentError, "s has 1 lengths", floats(2, 2), (2,), (0, 1)))
in_parts("ifftn", case(floats(2, 3), (2, -1), (1, 0)).declared())
in_parts("rfftn", case(floats(3, 2), axes=(1, 0)).declared())
in_parts("irfftn", case(floats(2, 3, 2), (2, 3), (0, 1)).declared(), is_complex=True)
for name in ("fft2", "ifft2", "rfft2", "irfft2"):
    in_parts(name, case(floats(1, 3, 4)).declared().values_only())
in_parts("fftshift", case(floats(3, 4)))
in_parts("ifftshift", case(floats(2, 3, 5), 1), is_complex=True)
in_parts("fftfreq", case(5, np.array(0.3)), case(4), refuses(ad.ShapeError, "n must be", 0))
in_parts("rfftfreq", case(6, np.array(0.3)), refuses(ad.DTypeError, "must be a float", 3, dtype="int32"))


def stft(x, n_fft, hop_length, win_length, window):
    x, window = np.pad(x, n_fft // 2, "reflect"), np.pad(window, (n_fft - win_length) // 2)
    return np.fft.rfft([x[at : at + n_fft] * window for at in range(0, len(x) - n_fft + 1, hop_length)]).T


in_parts(
    "stft",
    case(floats(9), 6, 2, 4, floats(4)),
    refuses(ad.ShapeError, r"window, .* must have shape \[4\]", floats(9), 4, window=floats(3)),
    refuses(ad.ShapeError, "more than n_fft", floats(9), 4, win_length=5),
    refuses(ad.ShapeError, "does not fit", floats(3), 4, center=False),
    reference=stft,
)
