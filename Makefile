# Each target makes its own virtual environment under .venv/, with only the extras that it needs.
PYTHON ?= python3
CUDA ?= 12

.PHONY: demo test test-torch test-mpi test-cuda test-gpu lint bench bench-costs bench-gpu examples fine-tune generate clean
.PRECIOUS: .venv/%/ready

.venv/%/ready: pyproject.toml
	$(PYTHON) -m venv .venv/$*
	.venv/$*/bin/python -m pip install --quiet --editable ".[$(EXTRAS_$*)]"
	touch $@

EXTRAS_demo = examples
EXTRAS_test = test
EXTRAS_torch = test,torch
EXTRAS_mpi = test,mpi
EXTRAS_cuda = test,nvrtc
EXTRAS_gpu = test,cuda$(CUDA)
EXTRAS_bench-gpu = bench,cuda$(CUDA),jax-cuda$(CUDA)
EXTRAS_lint = lint
EXTRAS_bench = bench

# make demo MNIST=folder trains on that folder's IDX files.
demo: .venv/demo/ready
	.venv/demo/bin/python examples/gon_mnist.py $(if $(MNIST),"$(MNIST)") $(ARGS)

examples: .venv/demo/ready
	.venv/demo/bin/python examples/wgan_lstm.py
	.venv/demo/bin/python examples/poisson_pinn.py
	.venv/demo/bin/python examples/cnn_mnist.py

# Downloads the model (90 MB) from Hugging Face.
fine-tune: .venv/demo/ready
	.venv/demo/bin/python examples/fine_tune_minilm.py

test: .venv/test/ready
	.venv/test/bin/python -m pytest -q -n auto --dist worksteal $(ARGS)

test-torch: .venv/torch/ready
	.venv/torch/bin/python -m pytest -q -n auto --dist worksteal tests/against_torch/test_*.py $(ARGS)

test-mpi: .venv/mpi/ready
	.venv/mpi/bin/python -m pytest -q tests/mpi/test_*.py $(ARGS)

# Needs g++, and no GPU.
test-cuda: .venv/cuda/ready
	.venv/cuda/bin/python -m pytest -q -n auto --dist worksteal --cupy double $(ARGS)

test-gpu: .venv/gpu/ready
	.venv/gpu/bin/python -m pytest -q --cupy real $(ARGS)

lint: .venv/lint/ready
	.venv/lint/bin/ruff check .
	.venv/lint/bin/ruff format --check .
	.venv/lint/bin/mypy

bench: .venv/bench/ready
	.venv/bench/bin/python -m benchmarks $(ARGS)

bench-costs: .venv/bench/ready
	.venv/bench/bin/python -m benchmarks.costs $(ARGS)

bench-gpu: .venv/bench-gpu/ready
	.venv/bench-gpu/bin/python -m benchmarks --device gpu $(ARGS)

generate: .venv/test/ready
	.venv/test/bin/python tools/generate.py

clean:
	rm -rf .venv out build *.egg-info
