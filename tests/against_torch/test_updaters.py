import functools

import numpy as np
import pytest
import torch

import anydiff as ad
from anydiff.training import updaters

ADAM = {"betas": (0.5, 0.9), "epsilon": 1e-2}
DECOUPLED = {"weight_decay": 0.3, "decoupled_weight_decay": True}
COUNTERPARTS = {
    "Sgd": (torch.optim.SGD, [{"momentum": 0.9, "dampening": 0.3}, {"momentum": 0.8, "nesterov": True}]),
    "Nesterovs": (functools.partial(torch.optim.SGD, momentum=0.9, nesterov=True), [{"momentum": 0.5}]),
    "Adam": (torch.optim.Adam, [ADAM, DECOUPLED, {"betas": (0.0, 0.0)}]),
    "AdamW": (torch.optim.AdamW, [ADAM, {"weight_decay": 0}]),
    "AMSGrad": (functools.partial(torch.optim.Adam, amsgrad=True), [ADAM, ADAM | DECOUPLED]),
    "AdaMax": (torch.optim.Adamax, [ADAM]),
    "Nadam": (torch.optim.NAdam, [ADAM | {"momentum_decay": 0.5}, DECOUPLED, {"betas": (0.0, 0.9)}]),
    "AdaGrad": (torch.optim.Adagrad, [{"lr_decay": 0.2, "initial_accumulator_value": 0.7, "epsilon": 1e-2}]),
    "AdaDelta": (torch.optim.Adadelta, [{"rho": 0.6, "epsilon": 1e-2}]),
    "RmsProp": (
        torch.optim.RMSprop,
        [{"alpha": 0.8, "epsilon": 1e-2}, {"momentum": 0.7}, {"centered": True}, {"momentum": 0.7, "centered": True}],
    ),
}
CASES = [
    pytest.param(name, settings, id=f"{name}-{'-'.join(settings)}")
    for name, (_, options) in COUNTERPARTS.items()
    for settings in [{}, *({"learning_rate": 0.05, "weight_decay": 0.1} | option for option in options)]
]


@pytest.fixture(autouse=True)
def double_precision():
    """NAdam keeps its product of momenta in the default dtype."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(before)


@pytest.mark.parametrize(("name", "settings"), CASES)
def test_step_for_step(sd, name, settings):
    start = np.random.default_rng(1).uniform(-1, 2, 7)  # round numbers would step onto 0, where no digit is left
    w, tensor = sd.var("w", start), torch.tensor(start, requires_grad=True)
    step = sd.train_step(sd.placeholder("x", (7,), "float64") * sd.math.sin(3 * w), getattr(updaters, name)(**settings))
    renamed = {{"learning_rate": "lr", "epsilon": "eps"}.get(key, key): value for key, value in settings.items()}
    optimizer = COUNTERPARTS[name][0]([tensor], **renamed)
    for x in np.random.default_rng(0).standard_normal((20, 7)):
        optimizer.zero_grad()
        (torch.tensor(x) * torch.sin(3 * tensor)).sum().backward()
        optimizer.step()
        step({"x": x})
        np.testing.assert_allclose(w.value, tensor.detach().numpy(), rtol=1e-12)


def valley(x, exp):
    return (100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2).sum()


def cliffs(x, exp):
    return (exp(3 * x) + exp(-x) - 2 * x * x[0] + x[0] ** 4).sum()


def plain(x, exp):
    """So flat that the first searches must grow."""
    return (((x - 40) ** 2 + 100) ** 0.5).sum() + (x[0] - x[1]) ** 2 / 100


@pytest.mark.parametrize(("function", "iterations"), [(valley, 30), (cliffs, 12), (plain, 8)])
@pytest.mark.parametrize(("rate", "history"), [(1.0, 10), (3.0, 2)])
def test_lbfgs_iteration_for_iteration(sd, function, iterations, rate, history):
    start = np.random.default_rng(1).uniform(-1, 2, 7)
    w, tensor = sd.var("w", start), torch.tensor(start, requires_grad=True)
    step = sd.train_step(function(w, sd.math.exp), ad.LBFGS(rate, history=history))
    optimizer = torch.optim.LBFGS([tensor], rate, 1, 26, 0, 0, history, "strong_wolfe")

    def closure():
        optimizer.zero_grad()
        loss = function(tensor, torch.exp)
        loss.backward()
        return loss

    for _ in range(iterations):
        assert step().loss == pytest.approx(optimizer.step(closure).item(), rel=1e-7)
        np.testing.assert_allclose(w.value, tensor.detach().numpy(), rtol=1e-6)
