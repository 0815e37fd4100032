"""The smallest Gradient Origin Network: its latent code is a gradient that passes through batch norm."""

import numpy as np

import anydiff as ad

sd = ad.Graph(seed=0)
x = sd.placeholder("x", ("batch", 6))
decode = ad.layers.Sequential(ad.layers.Linear(6, bias=False), ad.layers.BatchNorm(track_running_stats=False))


def loss_at(z: ad.Variable) -> ad.Variable:
    return sd.math.square(decode(z) - x).mean()


origin = sd.zeros((x.shape[0], 3))
loss = loss_at(-sd.grad(loss_at(origin), origin))

feeds = {"x": np.random.default_rng(0).standard_normal((16, 6))}
ad.check_gradients(loss, decode.weights, feeds)
print("The weights' gradients agree with finite differences.")

step = sd.train_step(loss, ad.Adam(0.02))
losses = [step(feeds).loss for _ in range(200)]
print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f}.")
