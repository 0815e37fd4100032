import ctypes
import gc
import os
import shlex
import shutil
import types
from pathlib import Path

import numpy as np
import pytest

import anydiff as ad
from anydiff.executors.native import library, running, toolchain

os.environ["ANYDIFF_VERIFY"] = "1"

TESTS = Path(__file__).parent
ABOUT_COMPILING = [TESTS / "executors", TESTS / "long", TESTS / "test_compilers.py"]


def pytest_addoption(parser):
    text = "run tests/cuda, and the tests that take the fixture `sd`, on a stand-in for CuPy or on a real GPU"
    parser.addoption("--cupy", choices=["double", "real"], help=text)
    parser.addoption("--long", action="store_true", help="try every combination, and optimise every kernel")


def pytest_configure(config):
    config.addinivalue_line("markers", "cpu_only: for a test of the CPU executors that takes `sd`")
    config.addinivalue_line("markers", "double_only: for a test that looks inside the stand-in for CuPy")
    config.addinivalue_line("markers", "long: for a test that runs only with --long")
    config.addinivalue_line("markers", "optimised: for a test whose C is to be compiled as a user's is")
    if config.getoption("--cupy") == "real":
        try:
            ad.Graph(executor="cupy")
        except ad.DeviceError as error:
            raise pytest.UsageError(f"these tests need a GPU, but {error}") from None


def pytest_collection_finish():
    """Or the collector would go through all that has been imported, again and again."""
    gc.freeze()
    gc.set_threshold(100_000)


def pytest_runtest_teardown():
    """Hypothesis leaves a timer on the collector, and Python would drop a later test's Ctrl-C that arrived in it."""
    gc.callbacks[:] = [callback for callback in gc.callbacks if not callback.__module__.startswith("hypothesis")]


def pytest_generate_tests(metafunc):
    if "executor_name" in metafunc.fixturenames:
        metafunc.parametrize("executor_name", ["cupy"] if metafunc.config.getoption("--cupy") else ["numpy", "native"])


def pytest_collection_modifyitems(config, items):
    def belongs(item):
        mode, is_for_cuda = config.getoption("--cupy"), item.path.parent.name == "cuda"
        if item.get_closest_marker("long") and not config.getoption("--long"):
            return False
        if mode is None:
            return not is_for_cuda
        if item.get_closest_marker("cpu_only") or (mode == "real" and item.get_closest_marker("double_only")):
            return False
        return is_for_cuda or "executor_name" in item.fixturenames

    items[:] = filter(belongs, items)


@pytest.fixture(scope="session")
def is_long(request):
    return request.config.getoption("--long")


@pytest.fixture(scope="session")
def may_skip_optimising(is_long):
    is_chosen = os.environ.get("ANYDIFF_CC") or os.environ.get("ANYDIFF_CFLAGS")
    return not is_long and not is_chosen and os.name == "posix" and shutil.which("cc") is not None


@pytest.fixture(autouse=True)
def compiler(request, may_skip_optimising):
    """Most tests run a kernel on a few numbers, and optimising it would take most of their time."""
    matters = request.node.get_closest_marker("optimised") or any(map(request.path.is_relative_to, ABOUT_COMPILING))
    with pytest.MonkeyPatch.context() as patch:
        if may_skip_optimising and not matters:
            patch.setenv("ANYDIFF_CC", shlex.quote(str(TESTS / "unoptimised_cc")))
            patch.setattr(library, "thread_count", lambda: 1)  # one compiler, since each core has a worker
        yield


@pytest.fixture(scope="session", autouse=True)
def same_caches_everywhere():
    """What is tiled, and so how much memory a plan takes, follows the caches. The random graphs try other sizes."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(toolchain, "cache_sizes", lambda: (32 << 10, 512 << 10))
        yield


@pytest.fixture(scope="session", autouse=True)
def poisoned_memory():
    """A plan's results and working memory start as NaNs. Zeros or old values would hide a missing write."""

    def empty(shape, dtype):
        array = np.empty(shape, dtype)
        ctypes.memset(array.ctypes.data, 0xFF, array.nbytes)
        return array

    def run(plan, feeds, memory, *more, run=running._SizedPlan.run):
        ctypes.memset(memory.address + plan._private, 0xFF, plan.memory_bytes - plan._private)
        return run(plan, feeds, memory, *more)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(running, "np", types.SimpleNamespace(**vars(np) | {"empty": empty}))
        patch.setattr(running._SizedPlan, "run", run)
        yield


@pytest.fixture(scope="session", autouse=True)
def device(request, tmp_path_factory, is_long):
    """The stand-in for CuPy, if one is asked for."""
    if request.config.getoption("--cupy") != "double":
        yield None
        return
    from tests.cuda.double import install

    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if hasattr(request.config, "workerinput") else base) / "kernels"
    folder.mkdir(exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        yield install(folder, patch, optimises=is_long)


@pytest.fixture
def sd(executor_name):
    """A new graph on each executor."""
    return ad.Graph(seed=0, executor=executor_name)


def pytest_terminal_summary(terminalreporter):
    """Print what tests recorded under "summary". A worker process's own output is never shown."""
    for report in terminalreporter.getreports("passed") + terminalreporter.getreports("failed"):
        for name, text in getattr(report, "user_properties", ()):
            if name == "summary":
                terminalreporter.write_line(text)
