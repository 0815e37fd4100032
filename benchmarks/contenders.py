"""What `benchmarks.published` runs. Each function has a process of its own, and imports only what it needs.

A contender returns a function to time, and the bytes that its imports took.
"""

from __future__ import annotations

import inspect
import logging
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks.measuring import peak_bytes

LEARNING_RATE, WEIGHT_DECAY = 1e-5, 0.01
Contender = tuple[Callable[[], Any], int]


class Job(NamedTuple):
    name: str
    batch: int | None
    length: int
    folder: Path

    def feeds(self) -> dict[str, Any]:
        with np.load(self.folder / "feeds.npz") as saved:
            return dict(saved)


def _labels(shape: Any) -> Any:
    """Classes along the last axis of an output."""
    return np.random.default_rng(0).integers(shape[-1], size=tuple(shape[:-1]))


def _example(model: Any, job: Job) -> dict[str, Any]:
    config, main, rng = model.config, model.main_input_name, np.random.default_rng(0)
    batch = job.batch or {"input_ids": 2, "pixel_values": 4}.get(main, 1)

    def tokens(length: int) -> Any:
        return rng.integers(3, min(config.get_text_config().vocab_size, 5000), size=(batch, length))

    if main == "input_ids":
        feeds = {main: tokens(job.length), "attention_mask": np.ones((batch, job.length), "int64")}
    elif main == "pixel_values":
        side = getattr(getattr(config, "encoder", config), "image_size", 224)
        feeds = {main: rng.standard_normal((batch, 3, side, side), "float32")}
    elif main == "input_features":
        feeds = {main: rng.standard_normal((batch, config.num_mel_bins, 2 * config.max_source_positions), "float32")}
    elif main == "input_values":
        feeds = {main: rng.standard_normal((batch, 5 * 16000), "float32")}
    else:
        raise ValueError(f"there is no example for a model whose input is {main}")
    if config.is_encoder_decoder and "decoder_input_ids" in inspect.signature(model.forward).parameters:
        feeds["decoder_input_ids"] = tokens(max(job.length // 4, 2))
    return feeds


def _loaded(job: Job) -> tuple[Any, dict[str, Any], int]:
    """A module that returns the model's first output, its inputs, and the bytes that imports took."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    import torch
    import tqdm
    import transformers

    tqdm.tqdm.set_lock(threading.RLock())  # its own is a semaphore, which a worker that is killed would leak
    transformers.logging.disable_progress_bar()
    config = transformers.AutoConfig.from_pretrained(job.name)
    kind = getattr(transformers, (config.architectures or [""])[0], transformers.AutoModel)
    imports = peak_bytes()
    model = kind.from_pretrained(job.name, dtype=torch.float32)
    inputs = {name: torch.from_numpy(array) for name, array in _example(model, job).items()}
    options = {"use_cache": False} if getattr(config, "use_cache", False) else {}

    class FirstOutput(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = model

        def forward(self, *tensors: Any) -> Any:
            return self.model(**dict(zip(inputs, tensors, strict=True)), **options)[0]

    return FirstOutput().eval(), inputs, imports


def write_our_files(job: Job) -> Iterator[None]:
    import anydiff as ad

    module, inputs, _ = _loaded(job)
    np.savez(job.folder / "feeds.npz", allow_pickle=False, **{name: x.numpy() for name, x in inputs.items()})
    sd = ad.from_torch(module, tuple(inputs.values()))
    sd.save(job.folder / "graph")
    sd.to_onnx(job.folder / "ours.onnx", external_data=True)
    yield None


def write_torch_export(job: Job) -> Iterator[None]:
    import torch

    module, inputs, _ = _loaded(job)
    torch.onnx.export(module, tuple(inputs.values()), job.folder / "theirs.onnx", verbose=False)
    yield None


def torch_training(job: Job) -> Contender:
    import torch

    module, inputs, imports = _loaded(job)
    adam = torch.optim.AdamW(module.train().parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)

    def step() -> float:
        logits = module(*inputs.values())
        labels = torch.from_numpy(_labels(logits.shape))
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, -2), labels.flatten())
        del logits
        loss.backward()
        adam.step()
        adam.zero_grad()
        return float(loss.item())

    return step, imports


def _graph(job: Job) -> tuple[Any, dict[Any, Any], int]:
    import anydiff as ad

    imports, sd = peak_bytes(), ad.load(job.folder / "graph", "native")
    return sd, dict(zip(sd.inputs, job.feeds().values(), strict=True)), imports


def anydiff_training(job: Job) -> Contender:
    import anydiff as ad

    sd, feeds, imports = _graph(job)
    labels = _labels(sd.outputs[0].shape)
    fed = sd.placeholder("labels", labels.shape, "int64")
    loss = sd.loss.sparse_softmax_cross_entropy(sd.outputs[0], fed, axis=-1)
    step = sd.train_step(loss, ad.AdamW(LEARNING_RATE, weight_decay=WEIGHT_DECAY))
    return lambda: step(feeds | {fed: labels}).loss, imports


def anydiff_inference(job: Job) -> Contender:
    sd, feeds, imports = _graph(job)
    (y,) = sd.outputs
    function = sd.compile(y)
    return lambda: function(feeds)[y], imports


def _on_onnxruntime(job: Job, file: str) -> Contender:
    import onnxruntime

    imports, options = peak_bytes(), onnxruntime.SessionOptions()
    if hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) < (os.cpu_count() or 1):
        options.intra_op_num_threads = len(os.sched_getaffinity(0))  # or it would count cores that it cannot use
    session = onnxruntime.InferenceSession(job.folder / file, options, ["CPUExecutionProvider"])
    feeds = {value.name: array for value, array in zip(session.get_inputs(), job.feeds().values(), strict=True)}
    return lambda: session.run(None, feeds)[0], imports


def anydiff_export(job: Job) -> Contender:
    return _on_onnxruntime(job, "ours.onnx")


def torch_export(job: Job) -> Contender:
    return _on_onnxruntime(job, "theirs.onnx")
