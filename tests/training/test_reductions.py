import numpy as np
import pytest

import anydiff as ad
from anydiff.training.batches import Batch
from anydiff.training.reductions import which_are_sums


def are_sums(losses_of, x, reduction=None):
    sd = ad.Graph(0, "numpy")
    step = sd.train_step(losses_of(sd, sd.placeholder("x", ("batch", 3)), sd.var("w", [1, 1, 1])), ad.Sgd(0.1))
    return which_are_sums(step, Batch({sd["x"]: x}, len(x), len(x)), reduction)


@pytest.mark.parametrize("examples", [1, 2, 4, 16])
def test_a_random_loss_is_not_mistaken(examples):
    def losses_of(sd, x, w):
        errors = [((x + w * sd.random.normal(x.shape)) ** 2).sum(1) for _ in range(6)]
        return [error.mean() for error in errors[:3]] + [error.sum() for error in errors[3:]]

    assert are_sums(losses_of, np.full((examples, 3), 0.1)) == [False] * 3 + [True] * 3


@pytest.mark.parametrize("reduction", [None, "sum"])
def test_a_penalty_counts_once_but_a_draw_for_each_example_is_summed(reduction):
    def losses_of(sd, x, w):
        return [(x @ w).sum(), (w - 1).sum(), (sd.random.uniform(x.shape) @ w).sum()]

    assert are_sums(losses_of, np.ones((4, 3)), reduction) == [True, False, True]


def test_a_loss_of_zero_tells_nothing():
    with pytest.raises(ad.ArgumentError, match="too near 0"):
        are_sums(lambda sd, x, w: (x @ w).sum(), np.zeros((4, 3)))
