"""Hugging Face's models follow PyTorch's losses for five steps, by each way in. The published ones are downloaded."""

import copy
import warnings

import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import hf_hub_download
from torch import nn

import anydiff as ad

STEPS = 5
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}  # whose draws could not be the same
TOKENS = {"vocab_size": 50, "bos_token_id": 1, "eos_token_id": 1}
# The class, the published name, settings, and the changes that make it small. Tables of positions stay large, or
# the newer exporter would keep only the rows that the example reads.
MODELS = {
    "distilgpt2": (
        transformers.GPT2LMHeadModel,
        "distilbert/distilgpt2",
        NO_DROPOUT,
        {"n_embd": 12, "n_layer": 2, "n_head": 2, **TOKENS},
    ),
    "resnet-50": (
        transformers.ResNetForImageClassification,
        "microsoft/resnet-50",
        {},
        {"embedding_size": 8, "hidden_sizes": [16, 16], "depths": [1, 1], "num_labels": 5},
    ),
    "whisper-tiny": (
        transformers.WhisperForConditionalGeneration,
        "openai/whisper-tiny",
        {},
        {
            "d_model": 12,
            "num_mel_bins": 4,
            "max_source_positions": 700,
            "max_target_positions": 700,
            "pad_token_id": 1,
            "decoder_start_token_id": 2,
        }
        | {f"{side}_{size}": n for side in ("encoder", "decoder") for size, n in (("layers", 1), ("ffn_dim", 8))}
        | TOKENS,
    ),
}


def example(model):
    """The model's arguments by name, and labels for its logits."""
    config = model.config
    if config.model_type == "resnet":
        return {"pixel_values": torch.randn(4, 3, 96, 96)}, torch.randint(config.num_labels, (4,))
    ids, labels = torch.randint(2, min(config.vocab_size, 5000), (2, 1 + (config.model_type == "gpt2"), 8))
    mask = torch.ones_like(ids)
    if config.model_type == "gpt2":
        mask[0, -2:] = 0
        return {"input_ids": ids, "attention_mask": mask}, labels
    sound = torch.randn(1, config.num_mel_bins, 2 * config.max_source_positions)
    return {"input_features": sound, "decoder_input_ids": ids, "decoder_attention_mask": mask}, labels


class Logits(nn.Module):
    """The exporters need a module that returns only tensors."""

    def __init__(self, model, names):
        super().__init__()
        self.model, self.names = model, names

    def forward(self, *inputs):
        options = {} if self.model.config.model_type == "resnet" else {"use_cache": False}
        return self.model(**dict(zip(self.names, inputs, strict=True)), **options).logits


def through_onnx(model, inputs, way, path):
    module = Logits(copy.deepcopy(model), list(inputs)).eval()
    options = {"training": torch.onnx.TrainingMode.TRAINING} if way == "traced in training" else {}
    torch.onnx.export(
        module,
        tuple(inputs.values()),
        path,
        input_names=list(inputs),
        output_names=["logits"],
        dynamo=way == "dynamo",
        verbose=False,
        **options,
    )
    return ad.from_onnx(path)


def fold_batch_norms(model):
    """As both exporters do by default. What is left trains as another model would."""
    for layer in (part for part in list(model.eval().modules()) if hasattr(part, "normalization")):
        layer.convolution = nn.utils.fuse_conv_bn_eval(layer.convolution, layer.normalization).requires_grad_()
        layer.normalization = nn.Identity()


@pytest.mark.parametrize("size", ["small", pytest.param("published", marks=pytest.mark.long)])
@pytest.mark.parametrize(
    ("name", "way"),
    [
        *((name, way) for name in MODELS for way in ("from_torch", "dynamo", "traced")),
        ("resnet-50", "traced in training"),
    ],
)
def test_losses_follow_pytorch_s(name, way, size, tmp_path):
    torch.manual_seed(0)
    kind, published, settings, small = MODELS[name]
    with warnings.catch_warnings(action="ignore"):
        if size == "small":
            model = kind(kind.config_class(**settings, **small)).eval()
        else:
            model = kind.from_pretrained(published, use_kernels=False, **settings)
        inputs, labels = example(model)
        sd = (
            ad.from_torch(model, inputs)
            if way == "from_torch"
            else through_onnx(model, inputs, way, tmp_path / "m.onnx")
        )
    feeds, is_folded = (
        {key: x.numpy() for key, x in inputs.items()},
        name == "resnet-50" and way in ("dynamo", "traced"),
    )
    if name == "resnet-50":  # in float32, PyTorch's own losses differ by 0.5% from one thread to two
        model, inputs = model.double(), {key: x.double() for key, x in inputs.items()}
    if is_folded:
        fold_batch_norms(model)
    if name == "whisper-tiny" and way != "from_torch":  # no file says what is frozen, and tracing folds this table
        model.model.encoder.embed_positions.requires_grad_(way == "dynamo")
    weights = {name: weight for name, weight in model.named_parameters() if weight.requires_grad}
    ours = {v.name.replace("folded_", ""): v.shape for v in sd.variables("variable")}
    prefix = "" if way == "from_torch" else "model."
    assert ours == {prefix + name: tuple(weight.shape) for name, weight in weights.items()}

    # Without its batch norms, ResNet-50 is so steep that at 1e-5 its loss jumps about.
    rate = 0.3 if size == "small" else 1e-6 if is_folded else 1e-5 if name == "resnet-50" else 1e-3
    loss = sd.loss.sparse_softmax_cross_entropy(sd["logits"], labels.numpy(), axis=-1)
    step, optimiser = sd.train_step(loss, ad.Sgd(rate)), torch.optim.SGD(weights.values(), rate)
    losses = []
    for _ in range(STEPS):
        expected = nn.functional.cross_entropy(model.train()(**inputs).logits.flatten(0, -2), labels.flatten())
        optimiser.zero_grad()
        expected.backward()
        optimiser.step()
        losses.append((step(feeds).loss, expected.item()))
    got, expected = np.transpose(losses)
    np.testing.assert_allclose(got, expected, rtol=1e-3)
    np.testing.assert_allclose(got[0] - got[-1], expected[0] - expected[-1], rtol=1e-2)


@pytest.mark.long
@pytest.mark.parametrize("dtype", [None, "float32"])
def test_a_published_quantised_file_has_the_float_model_s_gradients(dtype):
    ids = np.array([[101, 7592, 2088, 2003, 1037, 2204, 2173, 102], [101, 1996, 4937, 2938, 2006, 1996, 13523, 102]])
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
    seed = np.random.default_rng(0).standard_normal((2, 8, 384), "float32")
    quantised, exact = (
        ad.from_onnx(hf_hub_download("Xenova/all-MiniLM-L6-v2", f"onnx/{file}.onnx"), "numpy", dtype=dtype)
        for file in ("model_quantized", "model")
    )
    names = [weight.name for weight in quantised.variables("variable")]
    assert dtype is None or set(names) == {weight.name for weight in exact.variables("variable")}
    ours, theirs = (
        np.concatenate(list(sd.output(feeds, sd.grad(sd.outputs[0] * seed, names)).values()), None)
        for sd in (quantised, exact)
    )
    assert ours @ theirs > 0.9 * np.linalg.norm(ours) * np.linalg.norm(theirs)
