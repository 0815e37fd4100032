"""What a file computes from shapes must end as dims, and not as sizes that depend on data."""

import numpy as np
import onnx
import pytest

import anydiff as ad
from tests.serialization.models import assert_imports_as_onnxruntime_runs

FEEDS = [{"x": np.arange(b * n * 6, dtype="float32").reshape(b, n, 6)} for b, n in ((1, 1), (2, 3), (3, 8))]
BATCH, SEQ = ad.Dim("batch"), ad.Dim("seq")


def model_of(body):
    """`b` and `n` are the first two sizes of `x`, as vectors of one element, and `f` is `n` as a float."""
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 18]>
        test (float[batch, seq, 6] x) => (y)
        <int64[1] zero = {{0}}, int64[1] one = {{1}}, int64[1] two = {{2}}, int64[1] four = {{4}},
         int64[1] minus = {{-1}}, int64[1] last = {{{2**63 - 1}}}, float[1] f0 = {{0}}, float[1] f1 = {{1}},
         float[1] f2 = {{2}}, float[1] half = {{0.5}}>
        {{
            s = Shape(x) b = Gather(s, zero) n = Slice(s, one, two) f = Cast<to=1>(n)
            {body}
        }}""")
    return model


def sized(body):
    return body + " y = ConstantOfShape(size)"


def ranged(start, limit, delta):
    return f"r0 = Squeeze({start}) r1 = Squeeze({limit}) r2 = Squeeze({delta}) y = Range(r0, r1, r2)"


# A body, and the shape of its result where that has a plain form.
CASES = [
    ("t = Concat<axis=0>(b, n, two, minus) y = Reshape(x, t)", (BATCH, SEQ, 2, 3)),
    ("h = Slice(s, zero, minus) p = ReduceProd(h) t = Concat<axis=0>(p, minus) y = Reshape(x, t)", (BATCH * SEQ, 6)),
    (
        "t = Concat<axis=0>(two, b, n, minus) e = Equal(t, minus) w = Where(e, one, t) y = Expand(x, w)",
        (2, BATCH, SEQ, 6),
    ),
    (ranged("zero", "n", "one"), (SEQ,)),
    (ranged("n", "zero", "minus"), (SEQ,)),
    ("e = Add(b, n) " + ranged("b", "e", "one"), (SEQ,)),
    (ranged("one", "n", "two"), None),
    (ranged("f0", "f", "f1"), (SEQ,)),
    (ranged("f0", "f", "half"), (2 * SEQ,)),
    (ranged("f1", "f", "f2"), None),
    ("y = Slice(x, zero, n, one)", (BATCH, SEQ, 6)),
    ("h = Div(n, two) y = Slice(x, h, last, one)", None),
    ("h = Sub(n, four) y = Slice(x, h, n, one)", None),
    ("h = Neg(b) y = Slice(x, h, last, one)", None),
    ("h = Sub(b, four) y = Slice(x, h, minus, one, minus)", None),
    ("h = Sub(n, one) t = Concat<axis=0>(h, one) y, z = Split<axis=1>(x, t)", (BATCH, SEQ - 1, 6)),
    ("t = Concat<axis=0>(n, one, b) y = Tile(x, t)", (BATCH * SEQ, SEQ, 6 * BATCH)),
    ('h = Sub(four, n) t = Concat<axis=0>(zero, h) y = Pad(x, t, "", one)', (BATCH, 4, 6)),
    ('g = Neg(n) h = Mod(g, four) t = Concat<axis=0>(zero, h) y = Pad<mode="edge">(x, t, "", one)', None),
    ("k = Min(n, two) y, z = TopK<axis=1>(x, k)", None),
    (sized("c = Cast<to=6>(n) d = Mul(c, c) size = Cast<to=7>(d)"), (SEQ * SEQ,)),
    (sized("size = Pow(n, two)"), (SEQ * SEQ,)),
    (sized("size = Div(n, two)"), (SEQ // 2,)),
    (sized("h = Sub(n, four) q = Div(h, two) size = Add(q, four)"), None),
    (sized("h = Sub(n, four) g = Neg(two) q = Div(h, g) size = Add(q, four)"), None),
    (sized("h = Sub(n, four) q = Mod<fmod=1>(h, two) size = Add(q, four)"), None),
    (sized("size = Clip(n, two, four)"), None),
    (sized("size = Max(n, b, two)"), None),
    (sized("size = ReduceMax(s)"), None),
    (sized("c = Less(n, four) size = Where(c, b, n)"), None),
    (sized("c = Equal(n, b) d = Greater(n, two) e = Not(d) g = Or(c, e) h = Xor(g, d) size = Cast<to=7>(h)"), None),
    (sized("h = Sub(n, one) c = Equal(h, minus) size = Where(c, one, h)"), None),
    (sized("h = Mul(f, half) g = Floor(h) size = Cast<to=7>(g)"), (SEQ // 2,)),
    (sized("h = Sub(f, f1) q = Div(h, f2) r = Add(q, f1) g = Ceil(r) size = Cast<to=7>(g)"), None),
    (sized("h = Sub(f1, f) q = Div(h, f2) r = Cast<to=7>(q) size = Add(r, four)"), None),
]


@pytest.mark.parametrize(("body", "shape"), CASES)
def test_it_ends_as_dims(body, shape):
    sd = assert_imports_as_onnxruntime_runs(model_of(body), *FEEDS)
    (y,) = sd.outputs
    assert "?" not in str(y.shape)
    assert shape is None or y.shape == shape


def test_a_size_in_a_branch_not_taken_may_be_negative():
    body = """
        h = Sub(n, four) large = Greater(n, four)
        z = If(large) <
            then_branch = a () => (float t) { c = ConstantOfShape(h) t = ReduceSum<keepdims=0>(c) },
            else_branch = b () => (float e) { e = ReduceSum<keepdims=0>(x) }>
        q = Div(h, two) g = Cast<to=1>(q) y = Add(z, g)"""
    assert_imports_as_onnxruntime_runs(model_of(body), *FEEDS)
