"""Padding a transposed convolution's output by writing it into zeros, with a float64 array mixed in."""

import numpy as np

import anydiff as ad

sd = ad.Graph(seed=0)
x = sd.placeholder("x", ("batch", 2, 3, 3))
y = ad.layers.ConvTranspose2d(1, 2, stride=2)(x)

assigned = sd.zeros((x.shape[0], 1, 8, 8)).at[:, :, 1:-1, 1:-1].set(y) + np.zeros((1, 1, 8, 8))
padded = sd.pad(y, ((0, 0), (0, 0), (1, 1), (1, 1)))
print("Adding NumPy's float64 zeros leaves it", assigned.dtype)

feeds = {"x": np.random.default_rng(0).standard_normal((4, 2, 3, 3))}
for how, result in (("at[].set", assigned), ("pad", padded)):
    print(f"The gradient through {how}:", sd.grad((result**2).sum(), "weight").eval(feeds).ravel())
