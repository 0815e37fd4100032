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

HELD_OUT, BATCH, EPOCHS = 1000, 64, 6


def build() -> ad.Graph:
    sd = ad.Graph(seed=0)
    x = sd.placeholder("images", ("batch", 1, 28, 28))
    labels = sd.placeholder("labels", ("batch",), "int64")
    for layer, channels in enumerate((16, 32)):
        with sd.name_scope(f"layer{layer}"):
            filters = sd.var("filters", shape=(channels, x.shape[1], 5, 5), init=ad.init.He())
            moments = sd.state("mean", shape=(channels,)), sd.state("variance", 1.0, shape=(channels,))
            affine = sd.var("gamma", 1, shape=(channels,)), sd.var("beta", shape=(channels,))
            x = sd.cnn.max_pool2d(sd.nn.relu(sd.nn.batch_norm(sd.cnn.conv2d(x, filters), *moments, *affine)), 2)
    features = sd.nn.dropout(x.flatten(1), 0.25)
    weight = sd.var("weight", shape=(10, features.shape[1]), init=ad.init.Xavier())
    sd.outputs = [sd.nn.linear(features, weight, sd.var("bias", shape=(10,)), name="logits")]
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
