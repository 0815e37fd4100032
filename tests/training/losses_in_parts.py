"""Losses for comparing a batch in parts with the same batch whole."""

import numpy as np

import anydiff as ad

RANDOM = np.random.default_rng(0)
DATA = {"x": RANDOM.standard_normal((11, 4, 3)), "labels": RANDOM.integers(3, size=(11, 4))}
DATA["labels"][RANDOM.random((11, 4)) < 0.4] = -100
DATA["labels"][8:10] = -100


def entropy(sd, y, labels, **options):
    return sd.loss.sparse_softmax_cross_entropy(y, labels, axis=-1, **options)


def errors(y):
    return ((y - 1) ** 2).sum(-1)


def with_own_rule(sd, y):
    @ad.op(inputs={"y": "T"}, outputs={"loss": "T"}, dtypes={"T": ad.FLOATS})
    def parts_rounded_mean(sd, y):
        return sd.math.rint(y).mean()

    @ad.derivative(parts_rounded_mean, inputs={"y": "T", "dloss": "T"}, outputs={"dy": "T"})
    def parts_rounded_mean_bp(sd, y, dloss):
        return y * dloss / y.size

    return parts_rounded_mean(y)


def over_time(sd, y, reduce):
    def trip(carry, item):
        h = sd.math.tanh(carry[0] @ sd["w"] + item)
        return (h, carry[1] + reduce(h**2)), None

    return sd.scan(trip, (sd.zeros_like(y[:, 0]), 0.0), y.swapaxes(0, 1))[0][1]


# Each is a function of (sd, y, labels, mask, w).
SEPARABLE = {
    "mean": lambda sd, y, *_: errors(y).mean(),
    "sum": lambda sd, y, *_: errors(y).sum() / 10,
    "each": lambda sd, y, *_: errors(y) / 10,
    "ignored": lambda sd, y, labels, *_: entropy(sd, y, labels),
    "class weights": lambda sd, y, labels, *_: entropy(sd, y, labels, weights=[1, 9, 0.5]),
    "masked": lambda sd, y, labels, mask, w: (errors(y) * mask).sum() / mask.sum(),
    "at least one": lambda sd, y, labels, mask, w: (errors(y) * mask).sum() / sd.math.maximum(mask.sum(), 1),
    "selected": lambda sd, y, labels, mask, w: errors(y)[mask].mean(),
    "divided first": lambda sd, y, labels, mask, w: (errors(y) * (1 / y.shape[0])).sum(),
    "by columns": lambda sd, y, *_: (y**2).mean(0).sum(),
    "unbiased": lambda sd, y, *_: errors(y).sum() / (y.shape[0] + 3),
    "two means and a penalty": lambda sd, y, labels, mask, w: entropy(sd, y, labels) + y.mean() / 2 + (w**2).sum(),
    "a sum and a penalty": lambda sd, y, labels, mask, w: errors(y).sum() / 10 + (w**2).sum(),
    "root": lambda sd, y, labels, mask, w: sd.math.sqrt(errors(y).mean() + (w**2).sum()),
    "dice": lambda sd, y, labels, mask, w: ((errors(y) * mask).sum() + 1) / (errors(y).sum() + mask.sum() + 1),
    "relative norm": lambda sd, y, labels, mask, w: sd.linalg.norm(y - 1) / sd.linalg.norm(sd["x"]),
    "weights scaled first": lambda sd, y, labels, mask, w: (errors(y) * (mask / mask.mean())).mean(),
    "mean over a mean": lambda sd, y, labels, mask, w: (errors(y) * mask).mean() / mask.mean(),
    "perplexity": lambda sd, y, labels, *_: sd.math.exp(entropy(sd, y, labels)) / 10,
    "own rule": lambda sd, y, *_: with_own_rule(sd, y),
    "means in a scan": lambda sd, y, *_: over_time(sd, y, sd.mean),
    "sums in a scan": lambda sd, y, *_: over_time(sd, y, sd.sum) / 10,
    "penalised slope": lambda sd, y, *_: (sd.grad(sd.math.tanh(y), "x") ** 2).mean(),
    "picked": lambda sd, y, labels, mask, w: y[sd.arange(y.shape[0]), 1, labels[:, 0] % 3].mean(),
}


def normalized(sd, y):
    return sd.nn.batch_norm(y, sd.state("mean", np.zeros(3)), sd.state("variance", np.ones(3)), axis=-1, momentum=0.5)


# These need statistics of the whole batch, which ranks can share, and calls one after another cannot.
COUPLED = {
    "batch norm": lambda sd, y, labels, *_: entropy(sd, normalized(sd, y), labels),
    "slope of batch norm": lambda sd, y, *_: (sd.grad((normalized(sd, y) ** 3).mean(), "x") ** 2).sum(),
    "dropout": lambda sd, y, *_: errors(sd.nn.dropout(y)).mean() + errors(sd.nn.dropout(y.swapaxes(0, 1))).mean(),
    "extremes": lambda sd, y, *_: y.max() - y.min(0).sum() + sd.stop_gradient((1 + y / 50).prod()) * y.mean(),
    "centred": lambda sd, y, *_: (y * (sd["x"] - sd["x"].mean())).mean(),
    "softmax over examples": lambda sd, y, *_: (sd.nn.softmax(y, 0) * sd["x"]).sum(),
    "slope of a mean": lambda sd, y, *_: (sd.grad(errors(y).mean(), "x") ** 2).sum(),
    "covariance": lambda sd, y, *_: ((y[:, 0].T @ y[:, 1]) ** 2).mean() / 10,
    "joined": lambda sd, y, *_: errors(sd.split(normalized(sd, sd.concat([y, y**2])), 2)[1]).mean(),
    "normalised in a scan": lambda sd, y, *_: over_time(sd, y, lambda h: h.std(0).sum()),
    "until all are small": lambda sd, y, *_: sd.while_loop(lambda z: z.max() > 0.3, lambda z: (z / 2,), (y,))[0].mean(),
    "one at a time": lambda sd, y, *_: sd.scan(lambda _, row: (None, errors(row @ sd["w"]).sum()), None, y)[1].mean(),
    "segments": lambda sd, y, labels, *_: (sd.zeros((3, 3), "float64").at[labels % 3].add(y) ** 2).mean(),
}
MIXING = {
    "pairs": lambda sd, y, *_: (y[:, 0] @ y[:, 1].T).mean(),
    "flipped": lambda sd, y, *_: (y * y[::-1]).mean(),
    "first": lambda sd, y, *_: y[0].sum(),
    "running": lambda sd, y, *_: y.cumsum(0).mean(),
    "sorted": lambda sd, y, *_: (sd.sort(y, 0) * y).mean(),
    "permuted": lambda sd, y, labels, *_: (y[labels[:, 0] % 2] * y).mean(),
}


def graph(name, executor="numpy", batch="batch"):
    sd = ad.Graph(0, executor, dtype="float64")
    x, labels = sd.placeholder("x", (batch, 4, 3)), sd.placeholder("labels", (batch, 4), "int64")
    w = sd.var("w", shape=(3, 3), init=ad.init.Xavier())
    sd.set_loss_variables(
        (SEPARABLE | COUPLED | MIXING)[name](sd, sd.identity(x @ w, name="y"), labels, labels >= 0, w)
    )
    return sd


def part(start, stop):
    return {name: array[start:stop] for name, array in DATA.items()}
