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

# Installs nothing, and names whatever python3 lacks.
gpu-check:
	python3 -m benchmarks.gpu_check

.venv/%.installed: pyproject.toml
	test -x $(BIN)/pip || python3 -m venv .venv
	$(BIN)/pip install --quiet --editable '.[$*]'
	$(if $(filter dev,$*),$(BIN)/pip install --quiet --no-deps k-diffusion)  # a test needs only its samplers
	touch $@
