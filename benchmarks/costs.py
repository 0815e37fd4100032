"""Costs other than a training step's. Name some of them, or none for all. Each runs in a process of its own."""

from __future__ import annotations

import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np

import anydiff as ad
from benchmarks.measuring import peak_bytes
from benchmarks.models import CORE
from benchmarks.problems import SMALL_SIZES, Problem, default_sizes
from benchmarks.with_anydiff import AnydiffTrainer, Network

_ROUNDS = 7


def seconds_of(action: Callable[[], object], calls: int = 1) -> float:
    began = time.perf_counter()
    for _ in range(calls):
        action()
    return (time.perf_counter() - began) / calls


def in_turn(*actions: Callable[[], object], calls: int = 1, samples: int = 5) -> list[float]:
    """Each action's lowest median. A pause lets the threads of the one before go to sleep."""

    def median(action: Callable[[], object]) -> float:
        time.sleep(0.3)
        action()
        return statistics.median(seconds_of(action, calls) for _ in range(samples))

    return [min(times) for times in zip(*([median(action) for action in actions] for _ in range(_ROUNDS)), strict=True)]


def minilm() -> None:
    import onnxruntime
    from huggingface_hub import hf_hub_download

    path = hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")
    sd, session = ad.from_onnx(path), onnxruntime.InferenceSession(path)
    compiled = sd.compile(sd.outputs)

    def compare(shape: tuple[int, int], calls: int) -> None:
        ids = np.random.default_rng(0).integers(1000, 20000, shape)
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        np.testing.assert_allclose(*compiled(feeds).values(), *session.run(None, feeds), atol=1e-4)
        ours, theirs = in_turn(lambda: compiled(feeds), lambda: session.run(None, feeds), calls=calls)
        print(f"MiniLM on {shape} tokens: {ours * 1e3:.1f} ms, and onnxruntime {theirs * 1e3:.1f} ms")

    compare((1, 32), 10)
    compare((8, 128), 1)


def tiny_call() -> None:
    import jax

    sd, array = ad.Graph(), np.ones(4, "float32")
    compiled = sd.compile(sd.math.tanh(sd.placeholder("x", (4,)) * sd.var("w", array)).sum())
    jitted, resident = jax.jit(lambda x, w: jax.numpy.tanh(x * w).sum()), jax.device_put(array)
    ours, theirs, with_numpy = in_turn(
        lambda: compiled({"x": array}),
        lambda: jitted(resident, resident).block_until_ready(),
        lambda: np.asarray(jitted(array, resident)),
        calls=2000,
    )
    print(f"A tiny call: {ours * 1e6:.1f} us; jax.jit {theirs * 1e6:.1f}, or {with_numpy * 1e6:.1f} with NumPy")


def _batch_of(model: str) -> str:
    return "points" if model == "pinn" else "batch"


def new_size(model: str) -> None:
    name, size = _batch_of(model), default_sizes(model)[_batch_of(model)]
    first, *others = (Problem(model, **{name: n}) for n in (size, size - 3, size * 3 // 2, size // 2))

    def shape(key: str) -> tuple[int | str, ...]:
        return tuple(
            a if a == b else "batch" for a, b in zip(first.data[key].shape, others[0].data[key].shape, strict=True)
        )

    began = time.perf_counter()
    network = Network(first, "auto", {key: shape(key) for key in first.data})
    step = network.sd.train_step(network.loss, ad.Adam())
    step(first.data)
    cold = time.perf_counter() - began
    shares = [(seconds_of(lambda p=p: step(p.data)) - seconds_of(lambda p=p: step(p.data))) / cold for p in others]
    print(f"{model}: new batch sizes cost {', '.join(f'{s:.0%}' for s in shares)} of the first compile, {cold:.1f} s")


def tenfold(model: str) -> None:
    name, times, peaks = _batch_of(model), [], []
    for factor in (1, 10):
        trainer = AnydiffTrainer(Problem(model, **{name: factor * default_sizes(model)[name]}))
        times += in_turn(trainer.step, samples=3)
        peaks.append(peak_bytes())
        del trainer
    print(f"{model}: at 10x the batch, {times[1] / times[0]:.1f}x the time and {peaks[1] / peaks[0]:.1f}x the memory")


def long_run() -> None:
    trainers = [AnydiffTrainer(Problem(model, **SMALL_SIZES[model])) for model in CORE]
    peaks = []
    for steps in (100, 10_000):
        for trainer in trainers:
            seconds_of(trainer.step, steps)
        peaks.append(peak_bytes())
    print(f"10,000 more steps of each model, at small sizes, add {(peaks[1] - peaks[0]) / 1e6:.2f} MB")


def fit() -> None:
    problem, batch = Problem("resnet", batch=640), default_sizes("resnet")["batch"]
    network = Network(problem, "auto", {key: ("batch", *array.shape[1:]) for key, array in problem.data.items()})
    sd, step = network.sd, network.sd.train_step(network.loss, ad.Adam())
    batches = [{key: array[at : at + batch] for key, array in problem.data.items()} for at in range(0, 640, batch)]
    fitted, looped = in_turn(
        lambda: sd.fit(problem.data, step, batch_size=batch, progress=False),
        lambda: list(map(step, batches)),
        samples=3,
    )
    print(f"fit on resnet takes {fitted / looped:.2f} times as long as a loop of steps")


COSTS: dict[str, Callable[..., None]] = {c.__name__: c for c in (minilm, tiny_call, new_size, tenfold, long_run, fit)}


def main(names: list[str]) -> int:
    if not set(names) <= set(COSTS):
        print(f"{__doc__}\nThey are: {', '.join(COSTS)}", file=sys.stderr)
        return 2
    status = 0
    for name in names or COSTS:
        for arguments in [(model,) for model in CORE] if COSTS[name] in (new_size, tenfold) else [()]:
            with tempfile.TemporaryDirectory() as cache:
                command = [sys.executable, "-c", f"from benchmarks.costs import {name}; {name}(*{arguments})"]
                environment = os.environ | {"ANYDIFF_CACHE_DIR": cache}
                status |= subprocess.run(command, env=environment, cwd=Path(__file__).parent.parent).returncode
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
