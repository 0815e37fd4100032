"""onnxruntime's own ops, against its kernels."""

import numpy as np
import pytest

import anydiff as ad
from tests.serialization.import_rules.foreign import case, check, foreign_node
from tests.serialization.import_rules.foreign import numbers as n

MICROSOFT = "com.microsoft"
X, V = n(0, 2, 3, 8), n(1, 8)
IDS = np.int32([[1, 4, 0], [3, 3, 2]])
MASK = np.int32([[1, 1, 0], [1, 1, 1]])


@pytest.mark.parametrize(
    ("op_type", "operands", "options"),
    [
        case("Gelu", X),
        case("BiasGelu", X, V),
        case("FastGelu", X),
        case("FastGelu", X, V),
        case("QuickGelu", X),
        case("FusedMatMul", X, n(2, 5, 8), transB=1, alpha=0.5),
        case("FusedMatMul", n(2, 4, 2, 3), n(3, 4, 2, 5), transA=1, transBatchA=1, transBatchB=1),
        case("FusedGemm", X[0], n(2, 5, 8), V[:5], transB=1, activation="LeakyRelu", activation_alpha=0.2),
        case("FusedGemm", X[0], n(2, 8, 5), activation="HardSigmoid", activation_alpha=0.2, activation_beta=0.4),
        case("FusedConv", n(2, 1, 2, 4, 4), n(3, 2, 1, 3, 3), V[:2], group=2, pads=[1] * 4, activation="Relu"),
        case(
            "FusedConv",
            *(n(2, 1, 2, 3, 3), n(3, 2, 2, 2, 2), None, n(4, 1, 2, 2, 2)),
            activation="Clip",
            activation_params=[-0.5, 1.0],
        ),
        case("SkipLayerNormalization", X, n(2, 2, 3, 8), V, n(3, 8), n(4, 8), outputs=4, used=(0, 3)),
        case("SkipLayerNormalization", X, n(2, 3, 8), V, epsilon=0.1),
        case("SkipSimplifiedLayerNormalization", X, n(2, 2, 3, 8), V, n(3, 8), outputs=4, used=(0, 3)),
        case("EmbedLayerNormalization", IDS, MASK, n(2, 5, 8), n(3, 4, 8), n(4, 2, 8), V, n(5, 8), MASK, outputs=3),
        case("EmbedLayerNormalization", IDS, None, n(2, 5, 8), n(3, 5, 8), None, V, V, None, IDS[:1], outputs=2),
    ],
)
def test_layers(op_type, operands, options):
    check(MICROSOFT, op_type, operands, options)


@pytest.mark.parametrize(
    ("op_type", "operands", "options"),
    [
        case("LayerNormalization", X, V, n(2, 8), opset=11),
        case("LayerNormalization", X, n(2, 3, 8), opset=14, axis=1, epsilon=0.1),
        case("SimplifiedLayerNormalization", X, V, opset=21),
    ],
)
def test_norms_in_the_standard_s_domain(op_type, operands, options):
    check("", op_type, operands, options)


W, B, K, PAST = n(2, 8, 24) / 3, n(3, 24), n(4, 2, 4, 8), n(5, 2, 2, 2, 2, 4)
ANGLES = n(6, 9, 8)
COS, SIN = np.cos(ANGLES), np.sin(ANGLES)
Q, KV, CACHE = n(7, 2, 3, 64), n(8, 2, 2, 3, 32), n(9, 2, 2, 2, 5, 16)
GROUPS = {"num_heads": 4, "kv_num_heads": 2, "outputs": 3, "smooth": False}


def lengths(*ends):
    return np.int32(ends) - 1, np.int32(max(ends))


@pytest.mark.parametrize(
    ("op_type", "operands", "options"),
    [
        case("Attention", X, W, B, MASK, num_heads=2),
        case("Attention", X, W, B, MASK[:, ::-1], num_heads=2, mask_filter_value=-3.0, scale=0.3),
        case("Attention", X, W, B, np.int32([2, 3]), None, n(4, 1, 2, 3, 3), num_heads=2),
        case("Attention", X, W, B, np.int32([3, 2, 1, 0]), num_heads=4, qkv_hidden_sizes=[4, 4, 16]),
        case("Attention", X, W, B, np.int32(n(4, 2, 3, 3) > -1), num_heads=2),
        case("Attention", X, W, B, np.int32([[0, 1, 1, 1, 1]] * 2), PAST, num_heads=2, unidirectional=1, outputs=2),
        case("MultiHeadAttention", X, K, n(5, 2, 4, 8), B, np.int32([[1, 1, 0, 1]] * 2), num_heads=2),
        case("MultiHeadAttention", X, K, K, None, np.int32([2, 4]), n(5, 2, 1, 3, 4), num_heads=2),
        case("MultiHeadAttention", X, X, X, B, None, None, *PAST, num_heads=2, unidirectional=1, outputs=3),
        case("MultiHeadAttention", X, *PAST, num_heads=2),
        case("RotaryEmbedding", X, IDS.astype("int64"), COS[:, :2], SIN[:, :2]),
        case("RotaryEmbedding", X, np.int64([2]), COS[:, :1], SIN[:, :1], num_heads=2, rotary_embedding_dim=2),
        case("RotaryEmbedding", n(2, 2, 2, 3, 4), np.int64([4]), COS[:, :2], SIN[:, :2], interleaved=1),
        case("GroupQueryAttention", Q, *KV, None, None, *lengths(3, 3), **GROUPS | {"smooth": True}),
        case("GroupQueryAttention", Q, *KV, None, None, *lengths(3, 3), local_window_size=2, softcap=2.0, **GROUPS),
        case("GroupQueryAttention", Q, *KV, *CACHE[..., :0, :], *lengths(3, 3), COS, SIN, do_rotary=1, **GROUPS),
        case("GroupQueryAttention", Q[:, :1], *KV[:, :, :1], *CACHE, *lengths(6, 6), COS, SIN, do_rotary=1, **GROUPS),
        case("GroupQueryAttention", Q[:1], *KV[:, :1], *CACHE[:, :1], *lengths(8), smooth_softmax=1, **GROUPS),
        case("GroupQueryAttention", Q[:, :1], *KV[:, :, :1], *CACHE, *lengths(3, 6), **GROUPS),
        case("GroupQueryAttention", Q[:, :1], *KV[:, :, :1], *CACHE, *lengths(3, 4), **GROUPS),
        case(
            "GroupQueryAttention",
            *(n(7, 2, 3, 128), None, None, None, None, *lengths(3, 3), COS, SIN),
            *(np.int64([[0, 1, 2]] * 2), n(8, 1, 4, 3, 3), V[:4]),
            do_rotary=1,
            rotary_interleaved=1,
            **GROUPS,
        ),
    ],
)
def test_attention(op_type, operands, options):
    check(MICROSOFT, op_type, operands, options)


def codes(*shape):
    return np.random.default_rng(shape).integers(256, size=shape).astype("uint8")


@pytest.mark.parametrize("bits", [2, 4, 8])
@pytest.mark.parametrize("zeros", ["none", "packed", "floats"])
def test_products_with_packed_weights(bits, zeros):
    given = {"none": None, "packed": codes(5, -(-3 * bits // 8)), "floats": n(1, 5, 3) + 4}[zeros]
    if zeros == "floats" and bits != 4:  # which onnxruntime lacks
        given = None
    operands = n(0, 2, 40), codes(5, 3, 2 * bits), n(2, 5, 3), given, None, V[:5]
    check(MICROSOFT, "MatMulNBits", operands, {"K": 40, "N": 5, "bits": bits, "block_size": 16, "smooth": False})


@pytest.mark.parametrize(
    ("op_type", "operands", "options", "message"),
    [
        ("Gelu", [X], {"approximate": 1}, "with the attribute 'approximate'"),
        ("Gelu", [X, V, V], {}, "with 3 inputs"),
        ("Attention", [X, W, B], {"num_heads": 2, "do_rotary": 1}, "do_rotary=1"),
        ("FusedGemm", [X[0], W], {"activation": "Swirl"}, "activation='Swirl'"),
    ],
)
def test_what_is_not_understood_is_refused(op_type, operands, options, message):
    with pytest.raises(ad.UnsupportedOpError, match=message):
        ad.from_onnx(foreign_node(MICROSOFT, op_type, *operands, **options)[0])


def test_the_weights_of_fused_layers_train_and_their_tables_do_not():
    for op_type, operands, options, weights in (
        ("SkipLayerNormalization", [X, X, np.ones(8, "float32")], {"fed": 2}, ["in2"]),
        ("RotaryEmbedding", [X, np.int64([0]), COS[:, :2], SIN[:, :2]], {"fed": 2}, []),
        ("MatMulNBits", [n(0, 2, 16), codes(5, 1, 8), V[:5]], {"fed": 1, "K": 16, "N": 5, "block_size": 16}, []),
    ):
        sd = ad.from_onnx(foreign_node(MICROSOFT, op_type, *operands, **options)[0])
        assert [weight.name for weight in sd.variables("variable")] == weights
