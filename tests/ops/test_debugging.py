import copy
import pickle

import numpy as np
import pytest

import anydiff as ad


def test_print_shows_each_trip_once_even_with_a_gradient(sd, capsys):
    w = sd.var("w", 2.0)
    scanned, _ = sd.scan(lambda c, _: (sd.print(c, "scan {0} %s") * w, None), w, length=2)
    (y,) = sd.while_loop(lambda v: v < 20, lambda v: sd.print(v, "while") * w, (scanned,))
    f = sd.compile(y, sd.grad(y, w))
    for _ in range(2):
        assert list(f().values()) == [32, 80]
        assert capsys.readouterr().out == "scan {0} %s: 2.0\nscan {0} %s: 4.0\nwhile: 8.0\nwhile: 16.0\n"


def test_print_inside_an_op_and_a_branch_inside_a_loop(capsys):
    @ad.op(inputs={"x": "T"}, outputs={"y": "T"}, dtypes={"T": ad.FLOATS})
    def loud_square(sd, x):
        return sd.print(x, "in") ** 2

    sd = ad.Graph(executor="numpy")
    w = sd.var("w", 2.0)
    y, _ = sd.scan(lambda c, _: (sd.if_cond(c < 5, lambda: loud_square(c), lambda: c), None), w, length=3)
    assert list(sd.output(None, y, sd.grad(sd.grad(y, w), w)).values()) == [16, 48]
    assert capsys.readouterr().out == "in: 2.0\nin: 4.0\n"


def test_print_changes_no_value_and_no_gradient(capsys):
    sd = ad.Graph()
    x = sd.var("x", np.array([-1.0, 4.0]))
    assert sd.grad(sd.where(x > 0, sd.print(sd.math.sqrt(x)), 0), x).eval().tolist() == [0, 0.25]
    assert (x * sd.print(0.1, "weak")).eval().tolist() == [-0.1, 0.4]
    sd.print(x).eval()
    assert capsys.readouterr().out == "weak: 0.1\nx: [-1.  4.]\n"


def test_check_finite_names_the_op(sd, capsys):
    x = sd.placeholder("x", ("n",))
    harmless = sd.where(x > 5, sd.math.sqrt(x - 5), 0)
    y = (harmless + sd.math.log(sd.print(x), name="culprit")).sum(name="y")
    f = sd.compile(y, check_finite=True)
    assert f({x: [1, 1]})[y] == 0 and np.isnan(y.eval({x: [-1, 1]}))
    capsys.readouterr()
    for run in (f, lambda feeds: sd.output(feeds, y, check_finite=True)):
        with pytest.raises(ad.NotFiniteError, match='log "culprit": it made a NaN that reached "y"\n'):
            run({x: [-1, 1]})
        with pytest.raises(ad.NotFiniteError, match='placeholder "x": it holds an infinity'):
            run({x: [np.inf, 1]})
    assert capsys.readouterr().out.count("x: ") == 4


def test_check_finite_of_gradients():
    sd = ad.Graph()
    w = sd.var("w", [0.0, 1.0])
    sd.set_loss_variables(sd.math.sqrt(w, name="root"))
    with pytest.raises(ad.NotFiniteError, match=r'"gradient of root": it made an infinity .* the gradient of "w"'):
        sd.calculate_gradients(None, check_finite=True)
    assert np.isinf(sd.calculate_gradients(None)[w][0])


@pytest.mark.parametrize("training", [False, True])
def test_check_finite_repeats_the_draw_and_the_mode(training):
    sd = ad.Graph(seed=0)
    draw = sd.random.normal(())
    y = sd.where(sd.training, sd.math.log(draw, name="True"), sd.math.sqrt(draw, name="False"))
    f, failures = sd.compile(y, training=training, check_finite=True), []
    for _ in range(12):
        try:
            assert np.isfinite(f()[y])
        except ad.NotFiniteError as error:
            failures.append(str(error))
    assert failures and all(f'"{training}": it made a NaN' in text for text in failures)


def test_check_finite_of_what_no_op_made_and_in_copies():
    sd = ad.Graph(executor="numpy")
    f = sd.compile(sd.var("w", np.nan), check_finite=True)
    for each in (f, copy.deepcopy(f), pickle.loads(pickle.dumps(f))):
        with pytest.raises(ad.NotFiniteError, match='variable "w": it holds a NaN'):
            each()
    with pytest.raises(ad.NotFiniteError, match="NaN"):
        sd.output(None, sd.full(2, np.nan), check_finite=True)


def test_print_and_a_transform_keep_the_examples_apart():
    sd = ad.Graph(executor="numpy")
    x, w = sd.placeholder("x", ("batch", 200)), sd.var("w", 1.0)
    step = sd.train_step(sd.fft.irfft(sd.fft.rfft(sd.print(x * w))).mean(), ad.Sgd(0.1, accumulate=2))
    for rows in (np.ones((1, 200)), np.full((3, 200), 5)):
        step({x: rows})
    assert w.value == pytest.approx(1 - 0.1 * 4)


def test_a_complex_array_is_printed_in_parts(capsys):
    sd = ad.Graph(executor="numpy")
    assert sd.print(sd.fft.rfft(sd.var("x", [1.0, 2, 0, 0])), "z").eval().tolist() == [3, 1 - 2j, -1]
    assert capsys.readouterr().out == "z.real: [ 3.  1. -1.]\nz.imag: [ 0. -2.  0.]\n"
