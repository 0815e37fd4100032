"""Graphs in other processes."""

import multiprocessing
import pickle
import subprocess
import sys

import numpy as np
import pytest

import anydiff as ad
from tests.training.test_fit import DATA, assert_same_bits, classifier


def test_a_graph_and_what_belongs_to_it_can_be_pickled(sd):
    classifier(sd).fit(DATA, ad.Adam(0.01), batch_size=25)
    twin, logits, step, function = pickle.loads(pickle.dumps([sd, sd["logits"], sd.steps["fit"], sd.compile("logits")]))
    assert (twin.executor, logits.graph, step) == (sd.executor, twin, twin.steps["fit"])
    step(DATA), sd.steps["fit"](DATA)
    assert_same_bits(sd, twin)
    np.testing.assert_array_equal(function(DATA)["logits"], sd.compile("logits")(DATA)["logits"])


@pytest.mark.skipif(sys.platform == "win32", reason="it cannot fork")
def test_forked_workers_steps_draw_their_own_numbers_and_pickling_does_not_hang_them():
    program = """
import multiprocessing, anydiff as ad
sd = ad.Graph(0, "numpy")
step = sd.train_step(sd.var("w", 1) * sd.random.normal(()), ad.Sgd(0))
def draw(_):
    return step().loss
with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
    pool.map(abs, range(3), 1)
    print(len(set(pool.map_async(draw, [sd] * 4, 1).get(60))))
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "4"


def test_a_graph_goes_to_a_spawned_worker():
    w = ad.Graph(0).var("w", [1.0, 2.0])
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        assert pool.apply(ad.Variable.eval, [w * 2]).tolist() == [2, 4]


@pytest.mark.skipif(sys.platform == "win32", reason="it cannot fork")
def test_forked_workers_draw_their_own_numbers_and_the_same_in_each_run():
    program = """
import os, anydiff as ad
noise = ad.Graph(0, "numpy").random.normal(())
for _ in range(2):
    if not os.fork():
        print(noise.eval(), ad.Graph(0, "numpy").random.normal(()).eval(), flush=True)
        os._exit(0)
    os.wait()
print(noise.eval())
"""
    shown, again = (subprocess.check_output([sys.executable, "-c", program], text=True).split() for _ in range(2))
    first, new_in_first, second, new_in_second, parent = shown
    assert len({first, second, parent}) == 3 and new_in_first == new_in_second == parent and shown == again
