"""Fine-tune a published ONNX file, Xenova/all-MiniLM-L6-v2, and write it back.

The task is to tell whether the cat or the dog is the one that acts. Both sentences of a pair have the same
words, so the pretrained embeddings hardly tell them apart. The sentences are made from templates.
"""

from __future__ import annotations

import itertools
import json
import re
import sys
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import anydiff as ad

MODEL = "Xenova/all-MiniLM-L6-v2"
LENGTH = 16
TRAINING_VERBS = ["chased", "followed", "watched", "pushed", "greeted", "scared", "ignored", "licked"]
HELD_OUT_VERBS = ["pulled", "noticed", "kicked", "carried"]
FORMS = ["the {doer} {verb} the {other}{ending}", "the {other} was {verb} by the {doer}{ending}"]
ENDINGS = [".", " in the garden.", " this morning.", " again and again."]


def sentences(vocabulary: dict[str, int], verbs: list[str]) -> dict[str, Any]:
    cases = list(itertools.product(FORMS, verbs, ENDINGS, [("cat", "dog"), ("dog", "cat")]))
    texts = [form.format(doer=a, other=b, verb=verb, ending=ending) for form, verb, ending, (a, b) in cases]
    # Each of these words is one token of the model's.
    tokens = [["[CLS]", *re.findall(r"\w+|\.", text), "[SEP]", *["[PAD]"] * LENGTH][:LENGTH] for text in texts]
    ids = np.array([[vocabulary[token] for token in row] for row in tokens])
    return {
        "input_ids": ids,
        "attention_mask": (ids != vocabulary["[PAD]"]).astype("int64"),
        "token_type_ids": np.zeros_like(ids),
        "labels": np.array([doer == "dog" for *_, (doer, _) in cases], "int64"),
    }


def main() -> int:
    vocabulary = json.loads(Path(hf_hub_download(MODEL, "tokenizer.json")).read_bytes())["model"]["vocab"]
    training, held_out = sentences(vocabulary, TRAINING_VERBS), sentences(vocabulary, HELD_OUT_VERBS)

    sd = ad.from_onnx(hf_hub_download(MODEL, "onnx/model.onnx"), seed=0)
    (states,), mask = sd.outputs, sd["attention_mask"][:, :, None]
    embedding = (states * mask).sum(1) / mask.sum(1)
    logits = sd.matmul(embedding, sd.var("head", shape=(384, 2), init=ad.init.Xavier()), name="logits")
    labels = sd.placeholder("labels", (sd["input_ids"].shape[0],), "int64")
    sd.set_loss_variables(sd.loss.sparse_softmax_cross_entropy(logits, labels))
    print(f"Held-out accuracy before: {sd.evaluate(held_out, logits).accuracy:.2f}")

    rate = ad.schedules.WarmUp(ad.schedules.Cosine(1e-4, 72), 8)
    updater = ad.AdamW(rate, clip_norm=1.0, groups={"head": {"learning_rate": 1e-3}})
    sd.fit(training, updater, epochs=10, batch_size=16, progress=True)
    accuracy = sd.evaluate(held_out, logits).accuracy
    print(f"Held-out accuracy after: {accuracy:.2f}")

    Path("out").mkdir(exist_ok=True)
    sd.to_onnx("out/minilm.onnx", [states, logits])
    inputs = {name: array for name, array in held_out.items() if name != "labels"}
    theirs = onnxruntime.InferenceSession("out/minilm.onnx").run(None, inputs)
    gap = max(np.abs(a - b).max() for a, b in zip(theirs, sd.output(inputs, states, logits).values(), strict=True))
    print(f"Wrote out/minilm.onnx. onnxruntime's outputs are within {gap:.1e} of ours.")
    return 0 if accuracy >= 0.9 and gap < 1e-3 else 1


if __name__ == "__main__":
    sys.exit(main())
