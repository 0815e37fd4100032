"""The native executor's machinery: plans, threads, the kernel cache, and life without a compiler."""

import os
import platform
import re
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose

import anydiff as ad
from anydiff.api.op_checking import check_executors_agree
from anydiff.executors.compiler.plan_cache import MAX_PLANS, PlanCache
from anydiff.executors.native import library, toolchain
from anydiff.support import machine

PRODUCT = """
import hashlib, numpy as np, anydiff as ad
sd = ad.Graph(executor=EXECUTOR)
x = sd.placeholder("x", (None, 70))
f = sd.compile(y := sd.math.tanh(x.T @ x / 3000) + x.sum(0))
data = np.random.default_rng(0).standard_normal((3001, 70)).astype("float32")
result = f({x: data})[y]
assert np.allclose(result, np.tanh(data.T @ data / 3000) + data.sum(0, dtype="float64"), atol=1e-4)
"""


def start(program, executor="native", **environment):
    source = PRODUCT.replace("EXECUTOR", repr(executor)) + textwrap.dedent(program)
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen([sys.executable, "-c", source], env=os.environ | environment, **pipes)


def finish(process, status=0):
    output, errors = process.communicate(timeout=120)
    assert process.returncode == status, errors
    return output, errors


def kernels(function, feeds=None):
    return int(re.search(r"(\d+) kernels", function.explain(feeds))[1])


def test_elementwise_work_and_sibling_reductions_share_one_kernel():
    sd = ad.Graph(executor="native")
    x, scale = sd.placeholder("x", (100, 64)), sd.var("scale", shape=(64,))
    y = sd.math.tanh(x * scale + 1)
    assert kernels(sd.compile(y, y.sum(0), (y * x).max(0))) == 1


def test_buffers_share_the_arena():
    sd = ad.Graph(executor="native")
    x, w = sd.placeholder("x", (64, 64)), sd.var("w", shape=(64, 64))
    for _ in range(20):
        x = sd.nn.relu(x @ w)
    assert int(re.search(r"arena of ([\d,]+)", sd.compile(x).explain())[1].replace(",", "")) < 3 * 64 * 64 * 4


def test_adam_is_one_kernel_that_writes_in_place():
    sd = ad.Graph(executor="native")
    w = sd.var("w", shape=(5000,))
    step = sd.train_step((w * sd.placeholder("x", (5000,))).sum(), ad.Adam())
    checking, updating = (line for line in step.explain().splitlines() if " [5000]" in line)
    assert "reduce" in checking and updating.count("in") >= 6


def test_a_new_batch_size_needs_no_new_kernel(monkeypatch):
    sd = ad.Graph(executor="native")
    x, w = sd.placeholder("x", ("batch", 48)), sd.var("w", shape=(48, 32))
    step = sd.train_step(sd.nn.batch_norm(sd.math.tanh(x @ w), None, None, training=True) ** 2, ad.Sgd())
    step({x: np.ones((200, 48))})
    monkeypatch.setattr(library, "_compile", None)
    assert step({x: np.ones((331, 48))}).loss == 0


def test_the_plan_used_least_recently_is_dropped():
    built = []
    plans = PlanCache(lambda sizes: built.append(sizes["n"]) or sizes["n"])
    asked = [*range(MAX_PLANS), 0, MAX_PLANS, 0, 2, 1]
    assert [plans.get({"n": n}) for n in asked] == asked and built == [*range(MAX_PLANS + 1), 1]


@pytest.mark.parametrize("dtype", ["float32", "bool", ml_dtypes.bfloat16])
@pytest.mark.parametrize("size", [0, 5])
def test_the_runtime_finds_any_arrays_data_and_keeps_no_reference(dtype, size):
    sd = ad.Graph(executor="native")
    x, array = sd.placeholder("x", (None,), dtype), np.arange(size).astype(dtype)
    f, references = sd.compile(y := x[::-1]), sys.getrefcount(array)
    for array.flags.writeable in (True, False):
        np.testing.assert_array_equal(f({x: array})[y], array[::-1], strict=True)
    assert sys.getrefcount(array) == references


def test_names_never_reach_generated_code(monkeypatch):
    seen, original = [], library.addresses
    monkeypatch.setattr(library, "addresses", lambda tools, sources: original(tools, seen.extend(sources) or sources))
    sd = ad.Graph(executor="native")
    x = sd.placeholder('*/ tell"tale\n#error', ("telltale",))
    assert sd.math.exp(x, name="telltale").eval({x: [0]}) == 1
    assert seen and not any("tale" in source.text for source in seen)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_products_of_awkward_sizes(dtype):
    sd, generator, feeds, results = ad.Graph(executor="native"), np.random.default_rng(0), {}, []
    for m, k, n in [(2, 2, 2), (7, 17, 65), (129, 530, 33), (9, 5001, 47), (301, 40, 1100), (64, 1030, 16)]:
        for trans_a, trans_b in [(False, False), (True, False), (False, True)]:
            shapes = (m, k)[:: -1 if trans_a else 1], (k, n)[:: -1 if trans_b else 1]
            a, b = (sd.placeholder(f"input{len(feeds) + i}", shape, dtype) for i, shape in enumerate(shapes))
            feeds |= {a: generator.normal(size=a.shape), b: generator.normal(size=b.shape)}
            results.append(sd.matmul(a, b, trans_a, trans_b))
    # Rows that are a power of two apart are copied before they are multiplied.
    wide, b = sd.placeholder("wide", (301, 256), dtype), sd.placeholder("b", (301, 256), dtype)
    feeds |= {wide: generator.normal(size=wide.shape), b: generator.normal(size=b.shape)}
    results += [sd.matmul(wide[:, 3:end], b[:, :190], True) for end in (104, 250)]
    check_executors_agree(sd, results, feeds)


def test_threads_each_get_their_own_answer():
    sd = ad.Graph(executor="native")
    x = sd.placeholder("x", (None, 64))
    f = sd.compile(y := (x @ np.eye(64)).sum(0))
    with ThreadPoolExecutor(8) as pool:
        answers = pool.map(lambda n: f({x: np.full((500 + n % 3, 64), n)})[y][0] / (500 + n % 3), range(200))
    assert list(answers) == list(range(200))


def test_a_new_plan_packs_the_weights_without_disturbing_another_threads_call(monkeypatch):
    monkeypatch.setattr(toolchain, "thread_count", lambda: 1)  # so that each caller has a core
    sd, generator = ad.Graph(executor="native"), np.random.default_rng(0)
    images, filters = (generator.integers(-2, 3, shape) for shape in [(40, 3, 3, 4096), (10, 4096, 3, 3)])
    expected, images = np.einsum("nhwc,ochw->no", images, filters), images.astype("float32")
    x = sd.placeholder("x", (None, 3, 3, 4096))
    f = sd.compile(y := sd.cnn.conv2d(x.transpose((0, 3, 1, 2)), sd.var("w", filters.astype("float32"))))

    def is_right(n):
        return (f({x: images[:n]})[y][..., 0, 0] == expected[:n]).all()

    with ThreadPoolExecutor(1) as pool:
        new_sizes, answers = pool.submit(lambda: all(map(is_right, [*range(2, 40)] * 4))), [is_right(40)]
        while not new_sizes.done():
            answers.append(is_right(40))
    assert new_sizes.result() and all(answers)


def test_steps_take_turns_and_readers_never_see_half_of_one(sd):
    a, b = sd.var("a", shape=(50_000,)), sd.var("b", shape=(50_000,))
    step, gap = sd.train_step(-(a + b), ad.Sgd(1.0)), abs(a - b[::-1]).max()
    with ThreadPoolExecutor(4) as pool:
        gaps = list(pool.map(lambda n: gap.eval() if n % 2 else step() and 0, range(200)))
    assert not any(gaps) and (a.value == 100).all()


def test_the_bits_do_not_depend_on_the_number_of_threads():
    processes = [start("print(hashlib.sha256(result.tobytes()).hexdigest())", OMP_NUM_THREADS=n) for n in "12"]
    assert len({finish(process)[0] for process in processes}) == 1


def test_it_survives_fork_and_sleeps_when_idle():
    program = """
    import os, time
    child = os.fork()
    assert (f({x: data})[y] == result).all()
    if not child:
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    time.sleep(0.3)
    before = time.process_time()
    time.sleep(0.3)
    assert time.process_time() - before < 0.1
    """
    finish(start(program, OMP_NUM_THREADS="2", OPENBLAS_NUM_THREADS="1"))


def test_a_fork_waits_for_a_plan_without_holding_up_its_kernels():
    """If it took the locks in another order than the planning thread does, it would time out and fork too early."""
    program = """
    import os, threading, time
    from anydiff.executors.native import library
    planning, compiled, find = threading.Event(), threading.Event(), library.addresses
    def slowly(*arguments):
        planning.set(), time.sleep(0.3)
        found = find(*arguments)
        compiled.set()
        return found
    library.addresses = slowly
    threading.Thread(target=f, args=[{x: data[:9]}]).start()
    planning.wait()
    child = os.fork()
    if not child:
        os._exit(not compiled.is_set() or f({x: data[:2]})[y].shape != result.shape)
    assert os.waitpid(child, 0)[1] == 0
    """
    finish(start(program))


def test_an_endless_loop_can_be_interrupted():
    program = """
    import signal
    endless = sd.compile(sd.while_loop(lambda v: v != x[0, 0], lambda v: (v + 0,), (0.0,))[0])
    endless({x: data * 0})
    signal.signal(signal.SIGALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_REAL, 0.3)
    try:
        endless({x: data})
    except KeyboardInterrupt:
        print("stopped")
    """
    assert finish(start(program))[0] == "stopped\n"


def test_racing_on_a_cache_and_then_damaging_it(tmp_path):
    for process in [start("", ANYDIFF_CACHE_DIR=str(tmp_path)) for _ in range(2)]:
        finish(process)
    libraries = sorted(tmp_path.glob("*/*.so"))
    inodes = [path.stat().st_ino for path in libraries]  # a rebuilt file gets a new one; mere use changes its time
    finish(start("", ANYDIFF_CACHE_DIR=str(tmp_path)))
    assert libraries and [path.stat().st_ino for path in sorted(tmp_path.glob("*/*.so"))] == inodes
    for path in libraries:
        path.write_bytes(path.read_bytes()[:2000])
    finish(start("", ANYDIFF_CACHE_DIR=str(tmp_path)))


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    finish(start("", ANYDIFF_CACHE_DIR=str(tmp_path / "file" / "cache")))


@pytest.mark.parametrize(
    "flags", ["-march=x86-64", "-march=native -mno-avx512f"] if platform.machine() == "x86_64" else ["-O1"]
)
def test_narrower_vectors(flags):
    finish(start("", ANYDIFF_CFLAGS=flags))


def test_without_a_compiler():
    _, errors = finish(start("sd.compile(x + 1)({x: data})", "auto", ANYDIFF_CC="no-such-compiler"))
    assert errors.count("running on NumPy") == 1
    _, errors = finish(start("", "native", ANYDIFF_CC="no-such-compiler"), status=1)
    assert "anydiff.DeviceError: the native executor needs a C compiler" in errors


def test_auto_compiles_only_what_is_worth_it(monkeypatch):
    sd = ad.Graph()
    x = sd.placeholder("x", ("n", "n"))
    y = (x @ x @ x @ x).sum()
    compiled, original = [], library.addresses
    monkeypatch.setattr(library, "addresses", lambda *args: compiled.append(True) or original(*args))
    assert (y.eval({x: np.eye(3)}), len(compiled)) == (3, 0)
    assert (y.eval({x: np.eye(2000)}), len(compiled)) == (2000, 1)
    assert (sd.compile(y)({x: np.eye(3)})[y], len(compiled)) == (3, 2)


def test_a_plan_too_large_for_memory_is_refused():
    sd = ad.Graph(executor="native")
    x = sd.placeholder("x", (None,))
    with pytest.raises(ad.DeviceError, match=r"needs 3,725\.3 GiB"):
        (x[:, None] * x).eval({x: np.ones(10**6)})


def test_shapes_that_depend_on_data(sd):
    x, w = sd.placeholder("x", (None,)), sd.var("w", 2.0)
    kept = (x * w)[x > 0]
    step = sd.train_step(kept[kept < 7].mean(), ad.Sgd(1.0))
    assert_allclose([step({x: [1, -2, 2, 5]}).loss, step({x: [4]}).loss, w.value], [3, 2, -3.5])


def test_cgroup_quotas(tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "cpu").mkdir()
    files = {"a/b/cpu.max": "max 100000", "a/cpu.max": "250000 100000", "self": "1:cpu:/x\n0::/a/b"}
    for name, text in (files | {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}).items():
        (tmp_path / name).write_text(text)
    assert machine.cpu_quotas(tmp_path, tmp_path / "self") == [3]


@pytest.mark.parametrize("compiler", [{}, {"ANYDIFF_CC": "no-such-compiler"}], ids=["compiled", "on NumPy"])
def test_training_needs_none_of_the_functions_that_windows_lacks(compiler, tmp_path):
    program = """
    import os, sys, onnx, platformdirs, scipy.special  # which go by sys.platform
    for name in ("fork", "register_at_fork", "getuid", "geteuid", "sched_getaffinity", "fchmod"):
        vars(os).pop(name, None)
    import anydiff as ad
    sd = ad.Graph()
    w = sd.var("w", 3.0)
    sd.train_step(w * w, ad.Sgd(0.25))()
    sd.save(sys.argv[1])
    print(ad.load(sys.argv[1])["w"].value)
    """
    command = [sys.executable, "-c", textwrap.dedent(program), tmp_path / "graph"]
    done = subprocess.run(command, env=os.environ | compiler, capture_output=True, text=True, check=False)
    assert done.stdout == "1.5\n" and ("running on NumPy" in done.stderr) == bool(compiler), done.stderr
