"""Teach distilgpt2 to turn requests into orders with LoRA, merge the adapters, and generate from the ONNX file.

The requests are made from templates. Those that the file is tested on name rooms and devices that training never saw.
"""

from __future__ import annotations

import itertools
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import transformers

import anydiff as ad

MODEL = "distilbert/distilgpt2"
PATH = Path("out/distilgpt2.onnx")
STEPS, BATCH_SIZE, MAX_NEW_TOKENS = 80, 8, 16
IGNORED = -100
FORMS = [
    "{room} {device} {state}",
    "Turn {state} the {device} in the {room}.",
    "Could you switch the {room} {device} {state}, please?",
    "I am leaving the {room}, so turn the {device} {state} for me.",
]
ANSWER = " room: {room}, device: {device}, state: {state}"
ROOMS = """kitchen, garage, attic, living room, hall, study, guest room, cellar, shed, bathroom, porch, office, nursery,
    pantry, workshop, gym, lobby, studio, barn, garden, basement, lounge, dining room, loft"""
DEVICES = """lamp, fan, radio, heater, kettle, printer, alarm, speaker, oven, camera, pump, router, television, toaster,
    washing machine, clock, dryer, monitor, sprinkler, boiler, charger, coffee maker, stove, computer"""
HELD_OUT_ROOMS, HELD_OUT_DEVICES = "library, bedroom", "projector, freezer"

Pair = tuple[str, str]


def pairs(rooms: str, devices: str) -> list[Pair]:
    """Prompts and their answers."""
    cases = itertools.product(re.split(r",\s+", rooms), re.split(r",\s+", devices), ["on", "off"])
    orders = [{"room": room, "device": device, "state": state} for room, device, state in cases]
    return [(f"Request: {form}\nOrder:".format(**order), ANSWER.format(**order)) for order in orders for form in FORMS]


def batch_of(tokenizer: Any, chosen: list[Pair]) -> dict[str, Any]:
    """Padded to its own longest text. No token attends to later ones, so padding on the right needs no mask."""
    encoded = [(tokenizer.encode(prompt), tokenizer.encode(answer + tokenizer.eos_token)) for prompt, answer in chosen]
    shape = len(encoded), max(len(prompt + answer) for prompt, answer in encoded) - 1
    ids, labels = np.zeros(shape, "int64"), np.full(shape, IGNORED)
    for row, (prompt, answer) in enumerate(encoded):
        end = len(prompt + answer) - 1
        ids[row, :end] = prompt + answer[:-1]
        labels[row, end - len(answer) : end] = answer
    return {"input_ids": ids, "labels": labels}


def batches(tokenizer: Any, examples: list[Pair]) -> Iterator[dict[str, Any]]:
    for places in np.random.default_rng(0).permutation(len(examples)).reshape(-1, BATCH_SIZE)[:STEPS]:
        yield batch_of(tokenizer, [examples[place] for place in places])


def generate(session: onnxruntime.InferenceSession, tokenizer: Any, prompt: str) -> str:
    given, made = tokenizer.encode(prompt), []
    while len(made) < MAX_NEW_TOKENS and tokenizer.eos_token_id not in made:
        (logits,) = session.run(None, {"input_ids": np.array([given + made], "int64")})
        made.append(int(logits[0].argmax()))
    return tokenizer.decode(made, skip_special_tokens=True)


def main() -> int:
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    training, held_out = pairs(ROOMS, DEVICES), pairs(HELD_OUT_ROOMS, HELD_OUT_DEVICES)[::3]
    sd = ad.from_torch(
        transformers.AutoModelForCausalLM.from_pretrained(MODEL, use_cache=False),
        {"input_ids": batch_of(tokenizer, training[:2])["input_ids"]},
        dynamic_shapes={"input_ids": {0: "batch", 1: "length"}},
        seed=0,
    )
    adapters = ad.lora(sd, "transformer.h", rank=8, alpha=16)
    print(adapters)

    logits, labels = sd["logits"], sd.placeholder("labels", sd["input_ids"].shape, "int64")
    sd.set_loss_variables(sd.loss.sparse_softmax_cross_entropy(logits, labels, axis=-1, ignore_index=IGNORED))
    test = batch_of(tokenizer, held_out)
    print(f"Held-out loss before: {sd.evaluate(test, ignore_index=IGNORED).loss:.3f}")
    rate = ad.schedules.WarmUp(ad.schedules.Cosine(2e-3, STEPS), 5)
    sd.fit(lambda: batches(tokenizer, training), ad.AdamW(rate, clip_norm=1.0), progress=True)
    print(f"Held-out loss after: {sd.evaluate(test, ignore_index=IGNORED).loss:.3f}")

    PATH.parent.mkdir(exist_ok=True)
    sd.save_weights(PATH.with_name("distilgpt2_adapters.safetensors"), match=adapters.variables)
    adapters.merge()
    sd.to_onnx(PATH, [sd.identity(logits[:, -1], name="next_logits")])

    session = onnxruntime.InferenceSession(PATH)
    texts = [generate(session, tokenizer, prompt) for prompt, _ in held_out]
    for (prompt, _), text in zip(held_out[:4], texts, strict=False):
        print(prompt + text)
    right = sum(text == answer for text, (_, answer) in zip(texts, held_out, strict=True))
    print(f"Wrote {PATH}. On onnxruntime, it answers {right} of {len(held_out)} held-out requests exactly.")
    return 0 if right >= 0.8 * len(held_out) else 1


if __name__ == "__main__":
    sys.exit(main())
