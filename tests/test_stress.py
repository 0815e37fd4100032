"""Deep graphs, forks among threads, and too little memory."""

import gc
import inspect
import os
import signal
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest
from numpy.testing import assert_allclose

import anydiff as ad
from anydiff.executors.native import library
from anydiff.ir import core
from anydiff.support import forking, machine

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def test_a_deep_chain_needs_no_recursion_and_little_code(tmp_path, monkeypatch):
    sd, sources, original = ad.Graph(executor="numpy"), set(), library.addresses
    monkeypatch.setattr(library, "addresses", lambda tools, new: original(tools, sources.update(new) or new))
    y = x = sd.placeholder("x", (None,), "float64")
    value, slope, limit = 1.0, 1.0, sys.getrecursionlimit()
    sys.setrecursionlimit(len(inspect.stack(0)) + 300)
    try:
        for _ in range(600):
            y = sd.math.sin(y) * 1.001
            value, slope = np.sin(value) * 1.001, slope * np.cos(value) * 1.001
        sd.grad(y, x, name="slope")
        assert "2402 variables" in sd.summary() and "slope" in sd.to_dot()
        sd.copy().save(tmp_path / "chain")
        for graph in (sd, ad.load(tmp_path / "chain", "native")):
            assert_allclose(graph["slope"].eval({"x": [1]}), [slope], rtol=1e-9)
    finally:
        sys.setrecursionlimit(limit)
    assert max(len(source.text) for source in sources) < 50_000


def in_child(check):
    child = os.fork()
    if not child:
        try:
            signal.signal(signal.SIGALRM, signal.SIG_DFL)
            signal.alarm(60)  # a deadlock fails the test
            check()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0


@contextmanager
def repeating(*actions):
    """Each action over and over, in a thread of its own."""
    done, begun = threading.Event(), threading.Barrier(len(actions) + 1)

    def repeat(action):
        begun.wait()
        while not done.is_set():
            action()

    with ThreadPoolExecutor(len(actions)) as pool:
        futures = [pool.submit(repeat, action) for action in actions]
        try:
            begun.wait()
            yield
        finally:
            done.set()
    for future in futures:
        future.result()


@pytest.mark.cpu_only
def test_a_fork_among_busy_threads_gets_a_whole_graph(sd):
    a, b, x = sd.var("a", shape=(100_000,)), sd.var("b", shape=(100_000,)), sd.placeholder("x", (None,))
    step = sd.train_step(-(a + b), ad.Sgd(1.0))
    f = sd.compile(gap := abs(a - b[::-1]).max() + x.sum())
    step(), f({x: [0, 0]})
    sizes = iter(range(2, 10**9))

    def check():
        step()
        assert f({x: [1, 2]})[gap] == 3 and (a.value == step.count).all()
        assert (x + 1).name in sd

    with repeating(step, lambda: f({x: np.zeros(next(sizes) % 50 + 2)}), lambda: sd.copy()):
        for _ in range(4):
            in_child(check)


@contextmanager
def stuck(action):
    """`action(wait)` in a thread, which stays in `wait`."""
    arrived, released = threading.Event(), threading.Event()
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(action, lambda *_: (arrived.set(), released.wait()))
        try:
            assert arrived.wait(60)
            yield
        finally:
            released.set()
    future.result()


def test_a_child_does_not_wait_for_its_parents_readers():
    sd = ad.Graph(executor="numpy")
    w = sd.var("w", 1.0)

    def check():
        w.value = 2
        assert w.value == 2

    with stuck(core(sd).values.lock.reading):
        in_child(check)


@pytest.mark.parametrize("busy", ["storing", "building"])
def test_a_child_refuses_a_graph_that_was_left_half_changed(busy, monkeypatch):
    monkeypatch.setattr(forking, "_MAX_SECONDS_WAITED", 0.05)
    sd = ad.Graph(executor="numpy")
    w, other = sd.var("w", 1.0), ad.Graph(executor="numpy").var("w", 3.0)

    def build(wait):
        sd.while_loop(lambda v: wait() and v < 0, lambda v: (v,), (w,))

    def check():
        with pytest.raises(ad.Error, match="may be half changed"):
            w.eval()
        assert other.eval() == 3

    with stuck(build if busy == "building" else core(sd).values.lock.writing):
        in_child(check)
    assert w.eval() == 1


@pytest.mark.cpu_only
def test_what_cannot_fit_is_refused_and_views_take_no_room(sd, monkeypatch):
    monkeypatch.setattr(machine, "memory_limit", lambda: 2**26)
    x = sd.placeholder("x", (None,))
    f = sd.compile(table := x[:, None] * x)
    with pytest.raises(ad.DeviceError, match=r"needs (256|512)\.0 MiB, but this process may use 64\.0 MiB"):
        f({x: np.ones(8192)})
    assert f({x: [3]})[table] == 9
    assert sd.broadcast_to(x, (10**6, x.shape[0]))[5, 7].eval({x: np.arange(8192)}) == 7
    with pytest.raises(ad.DeviceError, match=r'(?s)"w": it needs 1\.0 GiB.*built at test_stress\.py'):
        sd.var("w", shape=(2**14, 2**14), init=ad.init.Xavier())


@pytest.mark.parametrize(("membership", "limits"), [("0::/a/b", [500]), ("5:cpu:/a\n4:memory:/c/d\n0::/", [70, 900])])
def test_cgroup_memory_limits(tmp_path, membership, limits):
    files = {"a/b/memory.max": "max\n", "a/memory.max": "500\n", "self": membership}
    files |= {"memory/c/d/memory.limit_in_bytes": "70\n", "memory/memory.limit_in_bytes": "900\n"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert machine.memory_limits(tmp_path, tmp_path / "self") == limits
    assert machine.memory_limits(tmp_path, tmp_path / "missing") == []


def test_collecting_a_graph_runs_no_python_code():
    """Python would drop a Ctrl-C that arrived in it."""
    gc.collect()
    sd, calls = ad.Graph(), []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_filename))
    try:
        del sd
        collected = gc.collect()
    finally:
        sys.setprofile(None)
    assert collected and not calls
