"""Layers, with the names, layouts and default initialisation of `torch.nn`.

A layer makes its weights at its first call, in its input's graph, and takes the input's size from that call.
"""

from anydiff.layers.attention import MultiHeadAttention, TransformerBlock
from anydiff.layers.base import Layer, Sequential
from anydiff.layers.convolution import Conv1d, Conv2d, Conv3d, ConvTranspose1d, ConvTranspose2d, ConvTranspose3d
from anydiff.layers.dense import Dropout, Embedding, Linear
from anydiff.layers.normalization import BatchNorm, GroupNorm, InstanceNorm, LayerNorm, RmsNorm
from anydiff.layers.parametrizations import spectral_norm, weight_norm
from anydiff.layers.recurrent import GRU, LSTM, RNN

__all__ = [
    "GRU",
    "LSTM",
    "RNN",
    "BatchNorm",
    "Conv1d",
    "Conv2d",
    "Conv3d",
    "ConvTranspose1d",
    "ConvTranspose2d",
    "ConvTranspose3d",
    "Dropout",
    "Embedding",
    "GroupNorm",
    "InstanceNorm",
    "Layer",
    "LayerNorm",
    "Linear",
    "MultiHeadAttention",
    "RmsNorm",
    "Sequential",
    "TransformerBlock",
    "spectral_norm",
    "weight_norm",
]
