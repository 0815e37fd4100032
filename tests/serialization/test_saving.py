import os
import resource
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

import anydiff as ad
from anydiff.serialization.saving import schema

AWKWARD = 'a "b"\n\\ é \udcff <c>'


def reloaded(sd, tmp_path):
    sd.save(tmp_path / "graph")
    return ad.load(tmp_path / "graph", sd.executor)


def in_new_process(program, *arguments):
    command = [
        sys.executable,
        "-W",
        "error",
        "-c",
        "import sys, numpy as np, anydiff as ad\n" + textwrap.dedent(program),
    ]
    done = subprocess.run([*command, *map(str, arguments)], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_names_kinds_dims_and_choices_come_back(sd, tmp_path):
    x = sd.placeholder(AWKWARD, ("batch", None, 2))
    with sd.name_scope("layer"):
        w, frozen = sd.var("w", np.ones(2, "float16")), sd.convert_to_constant(sd.var("frozen", [2.0, 3.0]))
        sd.state("flags", np.array([True, False]))
        sd.constant("empty", np.zeros((0, 3), "uint8"))
    y = (x * w * frozen)[1:, ::2] / x.shape[0]
    picked = y[y > 0]
    sd.set_loss_variables(picked.sum(), y)
    sd.outputs = [picked]
    loaded = reloaded(sd, tmp_path)
    assert loaded.summary() == sd.summary() and loaded.seed == sd.seed
    assert [v.name for v in loaded.loss_variables + loaded.outputs] == [v.name for v in [*sd.loss_variables, picked]]
    assert loaded[AWKWARD].shape[0] == "batch" and loaded["layer/flags"].value.tolist() == [True, False]
    gradient = loaded.calculate_gradients({AWKWARD: np.ones((4, 3, 2))}, "layer/w")["layer/w"]
    np.testing.assert_array_equal(gradient, np.array([6, 9], "float16"), strict=True)
    more = loaded.zeros(loaded.outputs[0].shape)  # a size from data can still be used
    assert more.eval({AWKWARD: np.ones((2, 1, 2))}).shape == (2,)


def test_a_loaded_graph_saves_the_same_bytes_and_draws_on(sd, tmp_path):
    noise = sd.scan(lambda c, _: (c + sd.random.normal(()), c), 0.0, length=3)[1]
    noise.eval()
    loaded = reloaded(sd, tmp_path)
    loaded.save(tmp_path / "again")
    assert (tmp_path / "again").read_bytes() == (tmp_path / "graph").read_bytes()
    np.testing.assert_array_equal(loaded[noise.name].eval(), noise.eval())
    np.testing.assert_array_equal(loaded.random.normal((2,)).eval(), sd.random.normal((2,)).eval())


def test_the_file_is_one_protobuf_message(tmp_path):
    sd = ad.Graph(seed=2**70)
    sd.var("w", [1.0, 2.0])
    assert reloaded(sd, tmp_path).seed == 2**70
    file = schema.File.FromString((tmp_path / "graph").read_bytes())
    assert (file.magic, file.version, list(file.data)) == ("anydiff", 2, [np.array([1, 2], "<f4").tobytes()])


def test_a_loaded_loop_is_not_run_twice_by_its_derivative(tmp_path):
    sd = ad.Graph(0, "native")
    w = sd.var("w", shape=(8, 2), init=ad.init.Xavier())
    x = sd.placeholder("x", ("time", 1, 2))
    sd.train_step((sd.grad(sd.rnn.lstm(x, w, w)[0], x) ** 2).sum(), ad.Sgd(0.1))
    counts = [g.steps["step"].explain().count(" trips") for g in (sd, reloaded(sd, tmp_path), sd.copy())]
    assert counts == counts[:1] * 3


def test_users_ops_load_without_their_code(tmp_path):
    @ad.op(inputs={"a": "T", "b": "T"}, outputs={"c": "T"}, dtypes={"T": ad.FLOATS}, elementwise=True)
    def saved_product(sd, a, b, *, how=None):
        return how(a) * b

    @ad.derivative(saved_product, inputs={"a": "T", "b": "T", "dc": "T"}, outputs={"da": "T", "db": "T"})
    def saved_product_bp(sd, a, b, dc, *, how=None):
        return 10 * a * b * dc, how(a) * dc  # not the body's derivative, so that the two can be told apart

    @ad.op(inputs={"x": "T"}, outputs={"y": "T"}, dtypes={"T": ad.FLOATS})
    def saved_wrapper(sd, x):
        return sd.math.rint(x) * x

    @ad.derivative("rint", inputs={"dy": "T"}, outputs={"dx": "T"})
    def saved_straight_through(sd, dy):
        return dy

    sd = ad.Graph(0)
    x, b = sd.placeholder("x", ("n",)), sd.var("b", 3.0)
    sd.set_derivative("rint", saved_straight_through)
    saved_product(x, b, how=lambda a: a * a, name="y")
    saved_wrapper(x, name="z")
    sd.save(tmp_path / "graph")
    shown = in_new_process(
        """
        sd = ad.load(sys.argv[1])
        first, other = sd.grad("y", "x"), sd.placeholder("other", (2,))
        moved = sd.substitute("y", {"x": other})
        asked = ["y", first, sd.grad(first, "x"), sd.grad("y", "b"), sd.grad("z", "x"), sd.grad(moved, other)]
        print(*(a.tolist() for a in sd.output({"x": [2.25], "other": [1, 2]}, asked).values()))
        assert "saved_product" not in ad.registered_ops()
        """,
        tmp_path / "graph",
    )
    assert shown.strip() == "[15.1875] [67.5] [30.0] 5.0625 [4.25] [30.0, 60.0]"


def test_a_redefined_op_does_not_change_a_saved_graph_but_can_be_given_a_rule(tmp_path):
    def define(factor):
        @ad.op(inputs={"x": "T"}, outputs={"y": "T"}, dtypes={"T": ad.FLOATS})
        def saved_scale(sd, x):
            return factor * x

        return saved_scale

    sd = ad.Graph(0)
    define(2)(sd.var("x", 1.0), name="y")
    later = define(5)
    loaded = reloaded(sd, tmp_path)
    assert (loaded["y"].eval(), loaded.grad("y", "x").eval()) == (2, 2)

    @ad.derivative(later, inputs={"dy": "T"}, outputs={"dx": "T"})
    def saved_seven(sd, dy):
        return 7 * dy

    loaded.set_derivative(later, saved_seven)
    assert loaded.grad("y", "x").eval() == 7


def test_a_kernel_op_is_named_if_it_is_missing(tmp_path):
    @ad.kernel_op(inputs={"x": "T"}, outputs={"y": "T"}, dtypes={"T": ad.FLOATS}, shapes=lambda x: [x])
    def saved_power(xp, x, *, by=3):
        return x**by

    sd = ad.Graph(0)
    saved_power(sd.var("x", 2.0), name="y")
    assert reloaded(sd, tmp_path)["y"].eval() == 8
    program = "try: ad.load(sys.argv[1])\nexcept ad.UnsupportedOpError as error: print(error)"
    assert "saved_power" in in_new_process(program, tmp_path / "graph")
    saved_power(sd["x"], by=object())
    with pytest.raises(ad.UnsupportedOpError, match="its attribute by"):
        sd.save(tmp_path / "graph")


def test_a_full_disk_leaves_the_old_file(tmp_path):
    sd = ad.Graph(0)
    sd.var("w", [1.0])
    sd.save(tmp_path / "graph")
    sd.var("large", shape=(100_000,))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
    try:
        with pytest.raises(OSError, match="too large"):
            sd.save(tmp_path / "graph")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert os.listdir(tmp_path) == ["graph"] and list(ad.load(tmp_path / "graph")) == ["w"]


def test_a_kill_during_a_save_leaves_the_old_file(tmp_path):
    program = """
import os, sys, anydiff as ad
sd = ad.Graph(0)
sd.var("w", [1.0])
sd.save(sys.argv[1])
sd["w"].value = [2.0]
os.fsync = lambda _: os.kill(os.getpid(), 9)
sd.save(sys.argv[1])
"""
    assert subprocess.run([sys.executable, "-c", program, tmp_path / "graph"], check=False).returncode == -9
    assert ad.load(tmp_path / "graph")["w"].value == [1]


def test_bad_paths_are_refused(tmp_path):
    with pytest.raises(ad.ArgumentError, match="there is no folder"):
        ad.Graph().save(tmp_path / "missing" / "graph")
    with pytest.raises(ad.FormatError, match="no such file"):
        ad.load(tmp_path / "missing")
    with pytest.raises(ad.FormatError, match="folder"):
        ad.load(tmp_path)


@pytest.mark.parametrize("version", range(1, schema.VERSION + 1))
def test_a_file_of_each_version_still_opens(version):
    """The file holds `x -> 2 * cumsum(x * w)` by a user's op and a scan, whose rule triples the gradient, after
    one step of Nesterovs(0.5, momentum=0.5) from w = [1, 2] on x = [[1, 1]]: the gradient was 6, so w fell by 4.5.
    """
    sd = ad.load(Path(__file__).with_name("saved") / f"version_{version}.anydiff")
    feeds = {"x": [[1, 1], [2, 3]]}
    assert [(v.name, v.kind) for v in sd.variables()[:2]] == [("x", "placeholder"), ("w", "variable")]
    assert sd["x"].shape == ("time", 2) and sd.steps["step"].count == 1
    np.testing.assert_array_equal(sd["y"].eval(feeds), [[-7, -5], [-21, -20]])
    np.testing.assert_array_equal(sd["dx"].eval(feeds), [[-42, -30], [-21, -15]])
    np.testing.assert_allclose(sd["normalized"].eval(feeds), np.array(feeds["x"]) / np.sqrt(1 + 1e-5), rtol=1e-6)
    sd.steps["step"]({"x": [[1, 1]]})  # the velocity becomes 9, so w falls by 0.5 * (6 + 4.5)
    np.testing.assert_array_equal(sd["w"].value, [-8.75, -7.75])
