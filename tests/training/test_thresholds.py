"""Where one score is cut. Logits are cut at 0 and probabilities at 0.5, so each case gets all four examples right."""

import numpy as np
import pytest

import anydiff as ad
from anydiff.ir.registry import registered_ops
from anydiff.training import thresholds

DATA = {"z": [[-2], [-0.2], [0.2], [2]], "labels": [0, 0, 1, 1]}


def read(sd, logits, scores, loss="sigmoid_cross_entropy"):
    getattr(sd.loss, loss)(logits, sd.ones_like(logits))
    return scores


def both(sd, z):
    return sd.concat([z, sd.nn.sigmoid(z)], 1)


def opaque(sd, z):
    """A logit and a probability, of which the graph says nothing."""
    return sd.concat([z, 1 / (1 + sd.math.exp(-z))], 1) * 1


def evaluated(build):
    sd = ad.Graph(0, "numpy")
    return sd.evaluate(DATA, build(sd, sd.placeholder("z", ("batch", 1))), "labels", kind="classification")


def test_every_name_is_an_op():
    assert {*thresholds.KEEPING, *thresholds.PICKING, *thresholds.MAKING, *thresholds.READING} <= set(registered_ops())


@pytest.mark.parametrize(
    ("build", "threshold"),
    [
        (lambda sd, z: read(sd, z, z, "hinge"), 0),
        (lambda sd, z: read(sd, z, z, "weighted_cross_entropy"), 0),
        (lambda sd, z: [sd.nn.hard_sigmoid(z), z][1], 0),
        (lambda sd, z: read(sd, (h := both(sd, z))[:, :1], h[:, 1:]), 0.5),
        (lambda sd, z: read(sd, (h := both(sd, z))[:, :1], h[:, 0]), 0),
        (lambda sd, z: sd.unstack(sd.stack([z, sd.nn.sigmoid(z)]))[1], 0.5),
        (lambda sd, z: sd.split(sd.flip(both(sd, z), 1), 2, 1)[0], 0.5),
        (lambda sd, z: read(sd, (h := opaque(sd, z))[:, :1], h.T[0]), 0),
        (lambda sd, z: read(sd, (h := opaque(sd, z))[:, 1], read(sd, h[:, 0], h[:, 1:]), "log_loss"), 0.5),
        (lambda sd, z: read(sd, (h := opaque(sd, z))[:, 1], read(sd, h[:, 0], h[:, :1]), "log_loss"), 0),
        (lambda sd, z: read(sd, (h := sd.math.clip(both(sd, z), sd.full(2, -9.0)[None]))[:, 0], h[:, :1]), 0),
        (lambda sd, z: read(sd, sd.concat([z * 2, z]), z), 0),
        (lambda sd, z: read(sd, p := sd.nn.sigmoid(z), p, "hinge"), 0.5),
        (lambda sd, z: read(sd, sd.math.clip(p := opaque(sd, z)[:, 1], 0.01, 0.99), p, "log_loss"), 0.5),
        (lambda sd, z: sd.math.clip(sd.nn.sigmoid(z), 0.01, 0.99)[:, 0], 0.5),
        (lambda sd, z: sd.nn.log_sigmoid(z), np.log(0.5)),
        (lambda sd, z: sd.nn.log_softmax(sd.concat([-z, z], 1), axis=1)[:, 1], np.log(0.5)),
        (lambda sd, z: sd.math.log(sd.nn.sigmoid(z)[:, 0]), np.log(0.5)),
        (lambda sd, z: sd.concat([sd.nn.sigmoid(z), sd.nn.log_sigmoid(z)], 1)[:, 1], np.log(0.5)),
    ],
)
def test_evidence_about_the_scores_settles_it(build, threshold):
    scores = evaluated(build)
    assert (scores.threshold, scores.accuracy) == (threshold, 1)


@pytest.mark.parametrize(
    "build",
    [
        lambda sd, z: read(sd, (h := opaque(sd, z))[:, :1], h[:, 1:]),
        lambda sd, z: read(sd, (parts := sd.split(opaque(sd, z), 2, 1))[0], parts[1]),
        lambda sd, z: read(sd, (p := opaque(sd, z)[:, 1])[:100], p),
        lambda sd, z: sd.concat([sd.nn.sigmoid(z)[:2], z[2:]]),
    ],
)
def test_evidence_about_other_elements_does_not(build):
    with pytest.raises(ad.ArgumentError, match="pass threshold="):
        evaluated(build)


def test_large_scores_are_not_followed_one_by_one():
    sd = ad.Graph()
    logits = sd.placeholder("z", (2**20, 2**20))
    assert thresholds.natural_threshold(read(sd, logits.flatten(), logits[:, -1])) == 0
    assert thresholds.natural_threshold(sd.nn.sigmoid(logits)[1:].astype(np.float64)) == 0.5
