"""A model at some sizes, with the weights and data that every framework starts from, and a framework's work on it."""

from __future__ import annotations

import dataclasses
from abc import ABC, abstractmethod

from benchmarks.models import CATALOG
from benchmarks.weights import Arrays, Weights

LEARNING_RATE, BETAS, ADAM_EPSILON = 1e-3, (0.9, 0.999), 1e-8
NORM_EPSILON, NORM_MOMENTUM = 1e-5, 0.1

SMALL_SIZES = {name: model.small for name, model in CATALOG.items()}
OTHER_SIZES = {name: model.other for name, model in CATALOG.items()}


def default_sizes(model: str) -> dict[str, int]:
    return dataclasses.asdict(CATALOG[model]())


class Problem(Weights):
    """The model `name`, with its dtype or any of its sizes replaced. `device` is "cpu" or "gpu"."""

    def __init__(self, name: str, dtype: str | None = None, device: str = "cpu", **sizes: int) -> None:
        self.name, self.device, self.model = name, device, CATALOG[name](**sizes)
        super().__init__(dtype or self.model.dtype)
        self.data = self.model.arrays(self)


class Job(ABC):
    """One framework's work on a problem."""

    @abstractmethod
    def step(self) -> object:
        """What is timed. It returns when the work is done."""

    @abstractmethod
    def first_results(self) -> Arrays:
        """What the frameworks must agree on, in the problem's layout. It is read after the first step."""


class Trainer(Job):
    @abstractmethod
    def step(self) -> float:
        """Forward, backward and an Adam update. Returns the loss before the update."""

    @abstractmethod
    def gradient_averages(self) -> Arrays:
        """Adam's first moment for each weight, in the problem's layout."""

    @abstractmethod
    def running_moments(self) -> Arrays:
        """Batch norm's statistics, named as in `Problem.moments`."""

    def first_results(self) -> Arrays:
        return first_gradients(self)


def first_gradients(trainer: Trainer) -> Arrays:
    """The gradients of a trainer's first and only step.

    They are read from Adam's state, so they come from the very code that is timed.
    """
    return {name: average / (1 - BETAS[0]) for name, average in trainer.gradient_averages().items()}
