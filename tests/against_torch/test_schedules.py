import numpy as np
import pytest
import torch
from torch.optim import lr_scheduler as theirs

import anydiff as ad
from anydiff import schedules as ours


def one_cycle(**settings):
    return ours.OneCycle(0.1, 30, **settings), lambda optimizer: theirs.OneCycleLR(
        optimizer, 0.1, 30, cycle_momentum=False, **settings
    )


CASES = [
    (ours.Step(0.1, 7), lambda optimizer: theirs.StepLR(optimizer, 7)),
    (ours.Step(0.1, 3, 0.5), lambda optimizer: theirs.StepLR(optimizer, 3, 0.5)),
    (ours.Exponential(0.1, 0.9), lambda optimizer: theirs.ExponentialLR(optimizer, 0.9)),
    (ours.Polynomial(0.1, 20), lambda optimizer: theirs.PolynomialLR(optimizer, 20)),
    (ours.Polynomial(0.1, 20, power=2.5), lambda optimizer: theirs.PolynomialLR(optimizer, 20, 2.5)),
    (ours.Polynomial(0.1, 20, 0.02), lambda optimizer: theirs.LinearLR(optimizer, 1, 0.2, 20)),
    (ours.Piecewise({0: 0.1, 4: 0.05, 11: 0.025}), lambda optimizer: theirs.MultiStepLR(optimizer, [4, 11], 0.5)),
    (ours.Cosine(0.1, 29), lambda optimizer: theirs.CosineAnnealingLR(optimizer, 29)),
    (ours.Cosine(0.1, 29, 0.01), lambda optimizer: theirs.CosineAnnealingLR(optimizer, 29, 0.01)),
    one_cycle(),
    one_cycle(pct_start=0.25, anneal_strategy="linear", div_factor=10, final_div_factor=7),
    one_cycle(three_phase=True),
    one_cycle(three_phase=True, pct_start=0.5, anneal_strategy="linear"),
    one_cycle(three_phase=True, pct_start=0.01),
    one_cycle(pct_start=0.0),
    one_cycle(pct_start=1.0),
    (ours.WarmUp(0.1, 8, 0.25), lambda optimizer: theirs.LinearLR(optimizer, 0.25, 1, 8)),
    (
        ours.WarmUp(ours.Cosine(0.1, 24), 5, 0.1),
        lambda optimizer: theirs.SequentialLR(
            optimizer, [theirs.LinearLR(optimizer, 0.1, 1, 5), theirs.CosineAnnealingLR(optimizer, 24)], [5]
        ),
    ),
]


@pytest.mark.parametrize(("schedule", "make"), CASES, ids=[repr(schedule) for schedule, _ in CASES])
def test_rate_for_rate(sd, schedule, make):
    optimizer = torch.optim.SGD([torch.zeros(1, requires_grad=True)], lr=0.1)
    scheduler, w = make(optimizer), sd.var("w", np.float64(0))
    step = sd.train_step(-w, ad.Sgd(schedule))
    for done in range(30):
        if done:
            optimizer.step()
            scheduler.step()
        w.value = 0.0
        step()
        np.testing.assert_allclose([w.value, schedule(done)], scheduler.get_last_lr() * 2, rtol=1e-12, atol=1e-17)
