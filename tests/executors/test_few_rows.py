"""Products of one row or a few with a large matrix, which is read where it lies."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import anydiff as ad
from anydiff.executors.native import assembler, packing, toolchain

TOLERANCES = {"float32": 1e-5, "float64": 1e-13}


def normal(dtype, *shape):
    return np.random.default_rng(shape).normal(size=shape).astype(dtype)


def assert_is_product(got, a, b):
    a, b = a.astype("float64"), b.astype("float64")
    assert_allclose(got, a @ b, rtol=0, atol=TOLERANCES[got.dtype.name] * a.shape[-1] ** 0.5)


def both_products(matrix):
    """Of the matrix with a vector on its right, and with one on its left."""
    sd, dtype = ad.Graph(executor="native"), matrix.dtype
    a, right, left = sd.var("a", matrix), *(sd.var(f"x{n}", normal(dtype, matrix.shape[n])) for n in (1, 0))
    return (a @ right).eval(), (left @ a).eval()


@pytest.mark.parametrize("dtype", TOLERANCES)
@pytest.mark.parametrize("shape", [(32, 128), (33, 129), (45, 1024), (39, 2055), (2101, 135), (515, 9001)], ids=str)
def test_a_matrix_times_a_vector(shape, dtype, monkeypatch):
    matrix, results = normal(dtype, *shape), []
    for threads in (1, 2, 40):
        monkeypatch.setattr(toolchain, "thread_count", lambda threads=threads: threads)
        along, across = both_products(matrix)
        results.append(along.tobytes() + across.tobytes())
    assert_is_product(along, matrix, normal(dtype, shape[1]))
    assert_is_product(across, normal(dtype, shape[0]), matrix)
    assert len(set(results)) == 1


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_a_fused_loop_gives_the_same_bits(dtype, monkeypatch):
    matrices = normal(dtype, 39, 2055), normal(dtype, 75, 131)
    own = both_products(matrices[0])[0], *both_products(matrices[1])
    monkeypatch.setattr(assembler, "matrix_vector_call", lambda *_: None)
    fused = both_products(matrices[0])[0], *both_products(matrices[1])
    assert [x.tobytes() for x in own] == [x.tobytes() for x in fused]


def test_a_long_weighted_sum_stays_accurate():
    sd, rows = ad.Graph(executor="native"), 100_000
    a, x = sd.var("a", np.full((rows, 128), 0.1, "float32")), sd.var("x", np.ones(rows, "float32"))
    assert_allclose((a * x[:, None]).sum(0).eval(), rows / 10, 1e-6)


@pytest.mark.parametrize("rows", [(), (3,), (17,)], ids=str)
def test_slices_of_named_sizes_never_read_their_neighbours(rows):
    sd = ad.Graph(executor="native")
    padded = sd.placeholder("padded", ("height", "width"))
    b = padded[-2:0:-1, 1:-1]
    left, right = sd.placeholder("left", (*rows, "height"))[..., 2:], sd.placeholder("right", ("width",))[2:]
    function = sd.compile([left @ b, b @ right])
    for height, width in [(1100, 258), (1030, 300), (2047, 511), (70, 131), (3, 3)]:
        feeds = {"padded": np.pad(normal("float32", height - 2, width - 2), 1, constant_values=np.nan)}
        feeds |= {"left": normal("float32", *rows, height), "right": normal("float32", width)}
        across, along = function(feeds).values()
        assert_is_product(across, feeds["left"][..., 2:], feeds["padded"][-2:0:-1, 1:-1])
        assert_is_product(along, feeds["padded"][-2:0:-1, 1:-1], feeds["right"][2:])


@pytest.mark.parametrize("dtype", TOLERANCES)
def test_a_few_rows_times_a_matrix(dtype):
    sd, cases = ad.Graph(executor="native"), {}
    for m, k, n in [(2, 70, 65), (3, 692, 345), (9, 333, 1025), (15, 1442, 637), (32, 300, 1024), (7, 9001, 146)]:
        for batch in (), (3,):
            a, b = normal(dtype, *batch, m, k), normal(dtype, *batch, k, n)
            cases[sd.var(f"a{len(cases)}", a) @ sd.var(f"b{len(cases)}", b)] = a, b
    for product, got in zip(cases, sd.output({}, list(cases)).values(), strict=True):
        assert_is_product(got, *cases[product])


def test_the_bits_do_not_depend_on_room_for_packed_weights(monkeypatch):
    def product():
        sd, x = ad.Graph(executor="native"), normal("float32", 20, 700)
        y = sd.placeholder("x", x.shape) @ sd.var("w", normal("float32", 700, 1024))
        return sd.compile(y)({"x": x})[y].tobytes()

    with_room = product()
    monkeypatch.setattr(packing, "memory_limit", lambda: 0)
    assert product() == with_room


def test_a_weights_rows_are_not_cut_into_tiles():
    sd = ad.Graph(executor="native")
    up, down = sd.var("up", normal("float32", 3072, 768)), sd.var("down", normal("float32", 768, 3072))
    assert "[768, 3072]" in sd.compile(down @ sd.math.tanh(up @ sd.placeholder("x", (768,)))).explain(
        {"x": normal("float32", 768)}
    )
