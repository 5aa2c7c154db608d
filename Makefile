# Each target makes .venv and installs what it needs there. Pass options as in `make bench ARGS="conv --threads=1"`.
PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses=auto --maxprocesses=4
# Containers often set it, and each of the tests' many processes would then compile NumPy and torch again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test further conformance qemu gpu bench lint

# ResNet-50's layers, checked and timed.
demo: .venv/installed
	$(BIN)/tilewright bench $(ARGS)

# ARGS="--isa=avx2,all:50" chooses the instruction sets: see docs/reference/targets.md.
test: .venv/installed-test
	$(PYTEST) -m "not further and not qemu and not gpu" $(ARGS)

# The tests that need torch, oneDNN, its benchdnn inputs, a model from the hub, or the tools for exported programs.
# ARGS="tests/export --export-seeds=4" exports more problems of each primitive.
further: .venv/installed-further
	$(PYTEST) --dist=worksteal -m further $(ARGS)

# oneDNN's benchdnn files, on all cores: see docs/reference/bench.md. ARGS="--inputs=FOLDER" says where they are.
conformance: .venv/installed-test
	$(BIN)/python -m tests.conformance $(ARGS)

# A sample of the kernel tests as other processors. It needs Linux, qemu-user and micromamba.
qemu: .venv/installed-test
	$(BIN)/python -m tests.qemu
	$(PYTEST) --maxschedchunk=1 tests/runtime/test_qemu.py $(ARGS)

# The GPU engine's tests, on a GPU.
gpu: .venv/installed-gpu-test
	$(BIN)/pytest --numprocesses=auto --maxprocesses=12 -m gpu $(ARGS)

# The races against oneDNN and ONNX Runtime. It needs Linux and micromamba.
bench: .venv/installed-bench
	$(BIN)/python -m benchmarks $(ARGS)

lint: .venv/installed-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict src
	$(BIN)/lint-imports

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/installed: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable .
	@touch $@

.venv/installed-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile --editable ".[$*]"
	@touch $@
