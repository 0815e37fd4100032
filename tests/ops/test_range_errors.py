"""A fed value that is out of range is reported under its argument's name, alike by every executor."""

import numpy as np
import pytest

import anydiff as ad

LOGITS = np.zeros((2, 3), "float32")
CASES = [
    (lambda sd, p: sd.random.binomial((2,), 5, p), [0.5, 1.5], "p must be from 0 to 1"),
    (lambda sd, p: sd.random.binomial((2,), 5, p), [-0.5, 1.0], "p must be from 0 to 1"),
    (lambda sd, p: sd.random.bernoulli((2,), p), [0.5, np.nan], "p must be from 0 to 1"),
    (
        lambda sd, n: sd.random.binomial((2,), n, dtype="uint8"),
        [3, -2],
        "-2 is out of range for n, which must be from 0 to 255",
    ),
    (
        lambda sd, target: sd.loss.sparse_softmax_cross_entropy(LOGITS, target),
        [0, 3],
        "3 is out of range for target, which must be from 0 to 2",
    ),
    (
        lambda sd, ids: sd.segment_sum(LOGITS, ids, 4),
        [7, 0],
        "7 is out of range for segment_ids, which must be from 0 to 3",
    ),
    (
        lambda sd, lengths: sd.reverse_sequence(LOGITS, lengths),
        [3, 4],
        "4 is out of range for lengths, which must be from 0 to 3",
    ),
    (lambda sd, target: sd.loss.ctc(LOGITS[:, None], target[None]), [1, 0], "target must not hold the blank, 0"),
    (lambda sd, indices: sd.take(LOGITS, indices, 1), [0, 3], "index 3 is out of range for an axis of size 3"),
]


@pytest.mark.parametrize("executor", ["numpy", "native"])
@pytest.mark.parametrize(("build", "values", "message"), CASES)
def test_the_error_names_the_argument(build, values, message, executor):
    sd, values = ad.Graph(executor=executor), np.array(values)
    result = build(sd, sd.placeholder("fed", values.shape, values.dtype))
    with pytest.raises(ad.IndexRangeError) as caught:
        result.eval({"fed": values})
    assert str(caught.value).splitlines()[0].endswith(f": {message}")


@pytest.mark.parametrize("inside", ["branch", "while_loop"])
def test_an_index_is_checked_even_where_the_result_is_empty(sd, inside):
    x, index = sd.placeholder("x", (2, "width")), sd.placeholder("index", (), "int64")
    if inside == "branch":
        y = sd.if_cond(index > 0, lambda: x[index], lambda: x[0])
    else:
        _, y = sd.while_loop(lambda n, _: n < index, lambda n, row: (n + 1, row + x[n]), (0, x[0]))
    with pytest.raises(ad.IndexRangeError):
        y.eval({x: np.zeros((2, 0), "float32"), index: 3})
