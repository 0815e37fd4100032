"""The page of `examples/browser`, in headless Chromium. `make test-browser` runs it."""

import os
import shutil
import threading

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

from examples.browser import serve

FLAGS = "--disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"
SOFTWARE_GPU = "--enable-unsafe-webgpu --use-webgpu-adapter=swiftshader"
PATIENCE = 600_000  # milliseconds


@pytest.fixture(scope="module")
def address(tmp_path_factory):
    serve.write_site(folder := tmp_path_factory.mktemp("site"))
    with serve.local_server(folder) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/"
        server.shutdown()


@pytest.fixture
def page(address):
    chromium = os.environ.get("CHROMIUM") or shutil.which("chromium")
    assert chromium, "install Chromium, or set CHROMIUM to its path"
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium, args=f"{FLAGS} {SOFTWARE_GPU}".split()).new_page()
        requested = []
        page.on("request", lambda request: requested.append(request.url))
        page.goto(address)
        yield page
        assert all(url.removeprefix("blob:").startswith(address) for url in requested)


def status_after_training(page, provider):
    page.get_by_label("Run on").select_option(provider)
    page.get_by_role("button", name="Train").click()
    expect(page.get_by_role("button", name="Train")).to_be_enabled(timeout=PATIENCE)
    return page.get_by_role("status").inner_text()


def plotted_losses(page):
    """As a reader finds them, from the labels of the grid's lines."""
    lines = [float(line.get_attribute("y1")) for line in page.locator("#grid line").all()]
    labels = list(map(float, page.locator("#grid line + text").all_text_contents()))
    heights = [float(point.split(",")[1]) for point in page.locator("#curve").get_attribute("points").split()]
    return np.exp(np.interp(heights, lines, np.log(labels)))


@pytest.mark.parametrize(("provider", "steps"), [("wasm", serve.STEPS), ("webgpu", 10)])  # a software GPU is slow
def test_the_page_plots_the_losses_that_the_step_has_here(page, provider, steps):
    page.route("**/task.json", lambda route: route.fulfill(json=route.fetch().json() | {"steps": steps}))
    assert status_after_training(page, provider).startswith(f"Step {steps} of {steps}: loss")
    step, feeds, plotted = serve.training_step(), serve.spirals(), plotted_losses(page)
    assert len(plotted) == steps
    np.testing.assert_allclose(plotted[:40], [step(feeds).loss for _ in plotted[:40]], rtol=1e-3)
    assert steps < serve.STEPS or plotted[-1] < 0.02


def test_a_damaged_model_is_reported(page):
    page.route("**/step.onnx", lambda route: route.fulfill(body=b"not a model"))
    assert status_after_training(page, "wasm").startswith("Failed: ")
