PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed

.PHONY: env demo test test-slow lint benchmark

env: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@

demo: $(READY)
	$(BIN)/padlight fit --config examples/quickstart.yaml
	$(BIN)/padlight test --config examples/quickstart.yaml --ckpt_path runs/quickstart/best.ckpt

test: $(READY)
	$(BIN)/pytest

test-slow: $(READY)
	$(BIN)/pytest -m slow

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

benchmark: $(READY)
	$(BIN)/python benchmarks/epochs.py
