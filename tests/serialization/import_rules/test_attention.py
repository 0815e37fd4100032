import numpy as np
import pytest

import anydiff as ad
from tests.serialization.models import assert_close, make_model
from tests.serialization.one_node import case, check, floats, ints, on_reference, one_node, result_of, run

Q, (K, V), (PAST_K, PAST_V) = floats(2, 4, 3, 2), floats(2, 2, 2, 3, 2), floats(2, 2, 2, 1, 2)
FIRST_SEES_NOTHING = np.tri(3, 4, -1, dtype=bool)
COS, SIN = floats(2, 5, 1)
TOKENS = floats(5, 2, 3, 4) / 2


def layer(op_type, *operands, opset=29, **options):
    return case(op_type, *operands, opset=opset, oracle=on_reference, **options)


CASES = [
    layer("Attention", Q, K, V, FIRST_SEES_NOTHING, PAST_K, PAST_V, opset=23, outputs=4, qk_matmul_output_mode=3),
    layer("Attention", Q, K, V, floats(3, 2), None, None, ints(2, 1), opset=24, is_causal=1, softcap=1.5),
    layer("Attention", *TOKENS[:3], q_num_heads=2, kv_num_heads=2, left_window_size=1, right_window_size=0, scale=0.3),
    layer("RotaryEmbedding", TOKENS[0], COS, SIN, np.array([[0, 4, 2], [1, 1, 3]]), num_heads=2),
    layer("RotaryEmbedding", floats(2, 2, 3, 6), *floats(2, 2, 3, 2), interleaved=1, rotary_embedding_dim=4),
    layer(
        "LinearAttention",
        *TOKENS[:3],
        floats(2, 2, 2, 2),
        TOKENS[3],
        floats(2, 3, 1),
        q_num_heads=2,
        kv_num_heads=2,
        outputs=3,
    ),
    layer(
        "LinearAttention",
        TOKENS[0],
        *floats(2, 2, 3, 2),
        q_num_heads=2,
        kv_num_heads=1,
        update_rule="linear",
        outputs=2,
    ),
    layer(
        "CausalConvWithState",
        TOKENS[0],
        floats(3, 1, 2),
        floats(3),
        floats(2, 3, 2),
        dilation=2,
        activation="silu",
        outputs=2,
    ),
    layer("CausalConvWithState", floats(2, 3, 0), floats(3, 1, 3), outputs=2, smooth=False),
    layer("GroupedMatMul", floats(3, 2), floats(4, 5, 2), np.array([[0, 3], [1, 1], [3, 0]]), floats(4, 5), transB=1),
]


@pytest.mark.parametrize(("op_type", "operands", "options"), CASES)
def test_matches_the_reference(op_type, operands, options):
    check(op_type, operands, options)


def test_a_cache_that_grows():
    def feeds_for(batch, new, past):
        q, k, v = floats(3, batch, 2, new, 2)
        return dict(zip(node.input, [q, k, v, floats(new, past + new), *floats(2, batch, 2, past, 2)], strict=True))

    (node,) = one_node("Attention", Q, K, V, Q, K, V, is_causal=1, outputs=3)[0].graph.node
    sizes = [*[("batch", 2, "new", 2)] * 3, ("new", "total"), *[("batch", 2, "past", 2)] * 2]
    model = make_model(
        [node], feeds_for(1, 1, 1), node.output, opset=24, shapes=dict(zip(node.input, sizes, strict=True))
    )
    sd = ad.from_onnx(model, "numpy")
    for feeds in (feeds_for(2, 3, 0), feeds_for(1, 1, 4)):
        assert_close(run(sd, feeds), on_reference(model, feeds))


def test_a_mask_of_one_column_broadcasts_at_opset_23():
    masked = result_of("Attention", Q, K, V, np.ones((3, 1), bool), opset=23)
    np.testing.assert_array_equal(masked, result_of("Attention", Q, K, V, opset=23))


def test_a_negative_group_is_an_error():
    with pytest.raises(ad.Error, match="out of range for group_indices"):
        result_of("GroupedMatMul", floats(1, 2), floats(2, 2, 2), np.array([[-1]]), opset=29)
