.PHONY: demo test lint bench gpu-check
BIN := .venv/bin

demo: .venv/all.installed
	$(BIN)/fastguide demo --out runs/demo

test: .venv/dev.installed
	$(BIN)/pytest -n 2 --dist worksteal

lint: .venv/dev.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

bench: .venv/dev.installed
	mkdir -p runs
	$(BIN)/pytest benchmarks --benchmark-json runs/benchmarks.json

# Installs nothing: python3 needs torch, Triton, safetensors, tqdm, hypothesis, pytest-xdist and pytest-benchmark.
gpu-check:
	python3 -c 'import sys, torch; sys.exit(0 if torch.cuda.is_available() else "gpu-check needs a GPU")'
	python3 -m pytest -q -n 8 tests/kernels tests/test_step.py tests/test_rules.py tests/test_gradients.py \
		tests/training/test_compile.py --deselect tests/kernels/test_compile.py
	mkdir -p runs
	python3 -m pytest -q benchmarks --quick --benchmark-json runs/benchmarks.json

.venv/%.installed: pyproject.toml
	test -x $(BIN)/pip || python3 -m venv .venv
	$(BIN)/pip install --quiet --editable '.[$*]'
	$(if $(filter dev,$*),$(BIN)/pip install --quiet --no-deps k-diffusion)  # a test needs only its samplers
	touch $@
