# Each target makes its own virtual environment under .venv/, with only the extras that it needs.
# With ENVIRONMENT=all, they share one.
PYTHON ?= python3
CUDA ?= 12
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo examples fine-tune test test-ops test-files test-torch test-mpi test-cuda test-gpu
.PHONY: browser test-browser test-long test-exhaustive test-random test-sanitized test-arm
.PHONY: lint bench bench-costs bench-gpu gpu-report generate clean
.PRECIOUS: .venv/%/ready

.venv/%/ready: pyproject.toml
	test -e .venv/$*/bin/pip || $(PYTHON) -m venv .venv/$*
	$(if $(BASE_$*),$(call packages,$(BASE_$*)) >"$$($(call packages,$*))/base.pth")
	.venv/$*/bin/python -m pip install --quiet --no-compile --editable ".[$(EXTRAS_$*)]"
	touch $@

packages = .venv/$(1)/bin/python -c 'import sysconfig; print(sysconfig.get_path("purelib"))'

# This one sees the packages of another, and installs only the rest.
BASE_all = test
.venv/all/ready: .venv/test/ready

EXTRAS_demo = examples
EXTRAS_test = test
EXTRAS_torch = test,torch
EXTRAS_mpi = test,mpi,nvrtc
EXTRAS_cuda = test,nvrtc
EXTRAS_gpu = test,cuda$(CUDA)
EXTRAS_fine-tune = fine-tune
EXTRAS_browser = browser
EXTRAS_lint = lint
EXTRAS_bench = bench
EXTRAS_bench-gpu = bench,test,cuda$(CUDA),jax-cuda$(CUDA)
EXTRAS_all = examples,test,torch,mpi,nvrtc,lint

needs = .venv/$(or $(ENVIRONMENT),$(1))/ready
RUN = $(<D)/bin/python
# There is a worker on each core already.
PYTEST = OPENBLAS_NUM_THREADS=1 $(RUN) -m pytest -q -n auto --dist worksteal
OP_TESTS = tests/ops/test_registry.py tests/ops/test_registry_vmap.py
FILE_TESTS = tests/serialization tests/ops/test_registry_onnx.py tests/ops/test_registry_saving.py

# make demo MNIST=folder trains on that folder's IDX files.
demo: $(call needs,demo)
	$(RUN) examples/gon_mnist.py $(if $(MNIST),"$(MNIST)") $(ARGS)

# make examples STEPS=20 cuts all but the last short.
examples: $(call needs,demo)
	$(RUN) examples/wgan_lstm.py $(if $(STEPS),--steps $(STEPS))
	$(RUN) examples/poisson_pinn.py $(if $(STEPS),--steps $(STEPS))
	$(RUN) examples/burgers_pinn.py $(if $(STEPS),--steps $(STEPS))
	$(RUN) examples/force_field.py $(if $(STEPS),--steps $(STEPS))
	$(RUN) examples/fourier_operator.py $(if $(STEPS),--steps $(STEPS))
	$(RUN) examples/maml.py $(if $(STEPS),--steps $(STEPS))
	$(RUN) examples/private_training.py $(if $(STEPS),--steps $(STEPS))
	$(RUN) examples/cnn_mnist.py

# Downloads two models (440 MB) from Hugging Face.
fine-tune: $(call needs,fine-tune)
	$(RUN) examples/fine_tune_minilm.py
	$(RUN) examples/lora_distilgpt2.py

WEB_RUNTIME = examples/browser/node_modules/.package-lock.json
$(WEB_RUNTIME): examples/browser/package.json
	cd examples/browser && npm install --ignore-scripts --no-audit --no-fund

# Serves a page on this machine only, until Ctrl-C. Needs npm.
browser: $(call needs,demo) $(WEB_RUNTIME)
	$(RUN) examples/browser/serve.py

# Needs npm, and Chromium on the PATH or in $CHROMIUM.
test-browser: $(call needs,browser) $(WEB_RUNTIME)
	$(RUN) -m pytest -q tests/long/browser.py $(ARGS)

test: $(call needs,test)
	$(PYTEST) $(addprefix --ignore=,$(FILE_TESTS) $(OP_TESTS)) $(ARGS)

test-ops: $(call needs,test)
	$(PYTEST) $(OP_TESTS) $(ARGS)

test-files: $(call needs,test)
	$(PYTEST) $(FILE_TESTS) $(ARGS)

test-torch: $(call needs,torch)
	$(PYTEST) tests/against_torch/test_*.py $(ARGS)

test-mpi: $(call needs,mpi)
	$(RUN) -m pytest -q tests/mpi/test_*.py $(ARGS)

# Needs g++, and no GPU.
test-cuda: $(call needs,cuda)
	$(PYTEST) --cupy double $(ARGS)

test-gpu: $(call needs,gpu)
	$(RUN) -m pytest -q --cupy real $(ARGS)

# What takes too long for CI.
test-long: test-exhaustive test-random test-sanitized demo examples fine-tune test-browser test-arm

test-exhaustive:
	$(MAKE) test test-ops test-files test-torch test-mpi test-cuda ARGS=--long

# make test-random SEED=number repeats a run.
SEED := $(shell date +%s)
test-random: $(call needs,test)
	ANYDIFF_SEED=$(SEED) ANYDIFF_EXAMPLES=$${ANYDIFF_EXAMPLES:-300} $(PYTEST) -k "random or fuzzing" \
	tests/test_random_graphs.py tests/executors tests/serialization/test_damaged_files.py $(ARGS)

# Needs gcc on Linux.
test-sanitized: $(call needs,test)
	ANYDIFF_CC=gcc ANYDIFF_CFLAGS="-fsanitize=address,undefined -fno-sanitize-recover=all" ASAN_OPTIONS=detect_leaks=0 \
	LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" \
	$(PYTEST) --capture=sys tests/ops/test_registry.py::test_native_agrees_with_numpy tests/executors/test_passes.py \
	tests/executors/test_scans.py tests/executors/test_winograd.py tests/executors/test_moving_data.py \
	tests/executors/test_native.py::test_products_of_awkward_sizes tests/test_random_graphs.py \
	tests/executors/test_*_rows.py tests/executors/test_routines.py tests/executors/test_interleaving.py $(ARGS)

# The native executor on aarch64, under qemu. Needs Debian's qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross.
ARM_TESTS = tests/executors tests/ops/test_registry.py::test_native_agrees_with_numpy tests/long/test_*.py
# qemu 7.2 itself aborts when the forked child of any program with threads starts one.
ARM_TESTS += --deselect tests/executors/test_native.py::test_it_survives_fork_and_sleeps_when_idle
ARM_COMPILERS = aarch64-linux-gnu-gcc "ziglang -target aarch64-linux-gnu"

.venv/arm/ready: $(call needs,test) tools/arm_python.sh
	tools/arm_python.sh $(RUN) $(@D)
	touch $@

test-arm: .venv/arm/ready
	for compiler in $(ARM_COMPILERS); do \
	  export ANYDIFF_CC="$$compiler"; $(RUN) -m anydiff selftest && $(PYTEST) $(ARM_TESTS) $(ARGS) || exit; \
	done

lint: $(call needs,lint)
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

bench: $(call needs,bench)
	$(RUN) -m benchmarks $(ARGS)
ifndef ARGS
	for each in derivatives solvers products ragged published; do $(RUN) -m benchmarks.$$each || exit; done
endif

bench-costs: $(call needs,bench)
	$(RUN) -m benchmarks.costs $(ARGS)

bench-gpu: $(call needs,bench-gpu)
	$(RUN) -m benchmarks --device gpu $(ARGS)

gpu-report: $(call needs,bench-gpu)
	$(RUN) -m benchmarks.gpu_report $(ARGS)

generate: $(call needs,test)
	$(RUN) tools/generate.py

clean:
	rm -rf .venv out build *.egg-info
