"""Train a small batch-norm CNN with `fit`, score it on 1,000 held-out digits, and export it to ONNX.

`mpiexec -n 2 python examples/cnn_mnist.py --distributed` shares each batch between two processes.
"""

from __future__ import annotations

import argparse
import os
import sys
from pathlib import Path

import numpy as np
import onnxruntime
from mnist_digits import load_labelled_digits

import anydiff as ad
from anydiff.layers import BatchNorm, Conv2d, Linear, Sequential

HELD_OUT, BATCH, EPOCHS = 1000, 64, 6


def build() -> ad.Graph:
    sd = ad.Graph(seed=0)
    x = sd.placeholder("images", ("batch", 1, 28, 28))
    labels = sd.placeholder("labels", ("batch",), "int64")
    for number, channels in enumerate((16, 32)):
        block = Sequential(Conv2d(channels, 5, bias=False), BatchNorm(), sd.nn.relu, name=f"block{number}")
        x = sd.cnn.max_pool2d(block(x), 2)
    sd.outputs = [Linear(10, name="head")(sd.nn.dropout(x.flatten(1), 0.25)).rename("logits")]
    sd.set_loss_variables(sd.loss.sparse_softmax_cross_entropy("logits", labels))
    return sd


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--distributed", action="store_true")
    options = parser.parse_args()
    images, digits = load_labelled_digits()
    training = {"images": images[HELD_OUT:], "labels": digits[HELD_OUT:]}
    held_out = {"images": images[:HELD_OUT], "labels": digits[:HELD_OUT]}

    sd = build()
    updates = EPOCHS * -(-len(training["labels"]) // BATCH)
    history = sd.fit(
        training,
        ad.AdamW(ad.schedules.OneCycle(1e-2, updates)),
        epochs=EPOCHS,
        batch_size=BATCH,
        validation=held_out,
        metrics=("logits", "labels"),
        progress=True,
        distributed=options.distributed,
    )
    if os.environ.get("PMI_RANK", "0") != "0":
        return 0

    scores = sd.evaluate(held_out)
    print(scores)
    Path("out").mkdir(exist_ok=True)
    history.plot("out/cnn_mnist.png")
    sd.to_onnx("out/cnn_mnist.onnx")
    (theirs,) = onnxruntime.InferenceSession("out/cnn_mnist.onnx").run(None, {"images": held_out["images"]})
    gap = np.abs(theirs - sd["logits"].eval(held_out)).max()
    print(f"Wrote out/cnn_mnist.png and out/cnn_mnist.onnx. onnxruntime's logits are within {gap:.1e} of ours.")
    return 0 if scores.accuracy >= 0.96 and gap < 1e-3 else 1


if __name__ == "__main__":
    sys.exit(main())
