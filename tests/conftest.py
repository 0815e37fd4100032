import gc

import pytest

import anydiff as ad


def pytest_addoption(parser):
    text = "run tests/cuda, and the tests that take the fixture `sd`, on a stand-in for CuPy or on a real GPU"
    parser.addoption("--cupy", choices=["double", "real"], help=text)


def pytest_configure(config):
    config.addinivalue_line("markers", "cpu_only: for a test of the CPU executors that takes `sd`")
    config.addinivalue_line("markers", "double_only: for a test that looks inside the stand-in for CuPy")
    if config.getoption("--cupy") == "real":
        try:
            ad.Graph(executor="cupy")
        except ad.DeviceError as error:
            raise pytest.UsageError(f"these tests need a GPU, but {error}") from None


def pytest_collection_finish():
    """Or the collector would go through all that has been imported, again and again."""
    gc.freeze()
    gc.set_threshold(20_000)


def pytest_generate_tests(metafunc):
    if "executor_name" in metafunc.fixturenames:
        metafunc.parametrize("executor_name", ["cupy"] if metafunc.config.getoption("--cupy") else ["numpy", "native"])


def pytest_collection_modifyitems(config, items):
    def belongs(item):
        mode, is_for_cuda = config.getoption("--cupy"), item.path.parent.name == "cuda"
        if mode is None:
            return not is_for_cuda
        if item.get_closest_marker("cpu_only") or (mode == "real" and item.get_closest_marker("double_only")):
            return False
        return is_for_cuda or "executor_name" in item.fixturenames

    items[:] = filter(belongs, items)


@pytest.fixture(scope="session", autouse=True)
def device(request, tmp_path_factory):
    """The stand-in for CuPy, if one is asked for."""
    if request.config.getoption("--cupy") != "double":
        yield None
        return
    from tests.cuda.double import install

    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if hasattr(request.config, "workerinput") else base) / "kernels"
    folder.mkdir(exist_ok=True)
    with pytest.MonkeyPatch.context() as patch:
        yield install(folder, patch)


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
