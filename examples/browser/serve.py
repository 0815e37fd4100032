"""Export a training step, and serve a page on which onnxruntime-web runs it. Run `npm install` in this folder first.

The network tells two spirals apart. Its forward pass, dropout, gradient, schedule and AdamW are all in `step.onnx`.
"""

from __future__ import annotations

import contextlib
import functools
import json
import shutil
import sys
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any

import numpy as np

import anydiff as ad
from anydiff.layers import Dropout, Linear, Sequential

HERE = Path(__file__).parent
RUNTIME = HERE / "node_modules/onnxruntime-web/dist"
RUNTIME_FILES = ["ort.webgpu.bundle.min.mjs", "ort-wasm-simd-threaded.asyncify.wasm"]
STEPS, POINTS = 400, 256


def spirals() -> dict[str, Any]:
    generator = np.random.default_rng(0)
    labels, radius = np.arange(POINTS) % 2, generator.uniform(0.2, 2, POINTS)
    angle = 4 * radius + np.pi * labels + generator.normal(0, 0.15, POINTS)
    return {"points": np.float32([radius * np.cos(angle), radius * np.sin(angle)]).T, "labels": labels}


def training_step() -> ad.TrainStep:
    sd = ad.Graph(seed=0)
    network = Sequential(Linear(48), sd.nn.gelu, Linear(48), sd.nn.gelu, Dropout(0.1), Linear(2))
    logits, labels = network(sd.placeholder("points", ("batch", 2))), sd.placeholder("labels", ("batch",), "int64")
    loss = sd.loss.sparse_softmax_cross_entropy(logits, labels, name="loss")
    return sd.train_step(loss, ad.AdamW(ad.schedules.Cosine(0.02, STEPS), clip_norm=1.0))


def write_site(folder: Path) -> None:
    """Static files, which any web server can serve."""
    folder.mkdir(parents=True, exist_ok=True)
    for path in (HERE / "index.html", HERE / "train.js", *(RUNTIME / name for name in RUNTIME_FILES)):
        shutil.copy(path, folder)
    training_step().to_onnx(folder / "step.onnx", start=folder / "start.onnx")
    feeds = {name: {"type": x.dtype.name, "dims": x.shape, "data": x.ravel().tolist()} for name, x in spirals().items()}
    (folder / "task.json").write_text(json.dumps({"steps": STEPS, "feeds": feeds}))


class Handler(SimpleHTTPRequestHandler):
    # Windows' registry may call these plain text, which a browser will not run.
    extensions_map = {".js": "text/javascript", ".mjs": "text/javascript", ".wasm": "application/wasm"}  # noqa: RUF012


def local_server(folder: Path) -> ThreadingHTTPServer:
    return ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=str(folder)))


def main() -> None:
    if not RUNTIME.is_dir():
        sys.exit(f"onnxruntime-web is missing: run npm install in {HERE}")
    write_site(folder := Path("out/browser"))
    with local_server(folder) as server, contextlib.suppress(KeyboardInterrupt):
        print(f"Open http://127.0.0.1:{server.server_port}/ and press Train. Ctrl-C stops the server.", flush=True)
        server.serve_forever()


if __name__ == "__main__":
    main()
