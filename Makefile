PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.installed
DEMO_READY := .venv/.demo-installed
OLD := .venv-py38
NEW := .venv-py313
LIBRARIES := .venv-libraries
# Tensors in tests are small, so two processes do more than two threads.
PARALLEL := OMP_NUM_THREADS=1
# The commit picks one of the shares of the rotated tests. Amending or rebasing it keeps its time, and so its share.
SHARE ?= $(shell git log -1 --format=%at)

.PHONY: env demo test test-slow test-share test-py38 test-py313 test-libraries lint docs benchmark gpu-check

env: $(READY)

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	touch $@ $(DEMO_READY)

# The demo needs none of the development tools. A later `make test` adds them to the same environment.
$(DEMO_READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[demo]'
	touch $@

demo: $(DEMO_READY)
	$(BIN)/padlight fit --config examples/quickstart.yaml
	$(BIN)/padlight test --ckpt_path runs/quickstart/best.ckpt

test: $(READY)
	$(PARALLEL) $(BIN)/pytest --numprocesses 2

test-slow: $(READY)
	$(BIN)/pytest -m slow

test-share: $(READY)
	$(PARALLEL) $(BIN)/pytest --numprocesses 2 --dist worksteal -m slow --share $(SHARE)

# The stack of an IPU machine. pip must leave its torch alone, as PopTorch works with that one only.
$(OLD)/.installed: pyproject.toml
	rm -rf $(OLD)
	micromamba create --quiet --yes --prefix "$(CURDIR)/$(OLD)" --channel conda-forge python=3.8 pip 'pytorch=2.0.*=cpu_generic*'
	$(OLD)/bin/pip list --format=freeze | grep '^torch==' > $(OLD)/torch.txt
	$(OLD)/bin/pip install --editable '.[cli,test]'
	$(OLD)/bin/pip list --format=freeze | grep '^torch==' | diff - $(OLD)/torch.txt
	$(OLD)/bin/python -c "import lightning; assert lightning.__version__ == '2.3.3'"
	touch $@

test-py38: $(OLD)/.installed
	$(PARALLEL) $(OLD)/bin/pytest --numprocesses 2

# The newest torch that pyproject.toml allows.
$(NEW)/.installed: pyproject.toml
	rm -rf $(NEW)
	micromamba create --quiet --yes --prefix "$(abspath $(NEW))" --channel conda-forge python=3.13 pip 'pytorch=2.14.*=cpu*'
	$(NEW)/bin/pip install --editable '.[cli,test]'
	$(NEW)/bin/python -c "import torch; assert torch.__version__.startswith('2.14.')"
	touch $@

test-py313: $(NEW)/.installed
	$(PARALLEL) $(NEW)/bin/pytest --numprocesses 2 tests/lowering tests/tracing

# MACE needs an older e3nn than the others, which lies in a folder of its own.
$(LIBRARIES)/.installed: $(READY) tests/libraries/requirements.txt
	rm -rf $(LIBRARIES)
	$(BIN)/pip install --quiet --no-deps --no-compile --target $(LIBRARIES)/all --requirement tests/libraries/requirements.txt
	$(BIN)/pip install --quiet --no-deps --no-compile --target $(LIBRARIES)/mace e3nn==0.4.4
	touch $@

test-libraries: $(LIBRARIES)/.installed
	$(PARALLEL) PYTHONPATH=$(LIBRARIES)/mace:$(LIBRARIES)/all $(BIN)/pytest tests/libraries -m libraries -k mace & mace=$$!; \
	$(PARALLEL) PYTHONPATH=$(LIBRARIES)/all $(BIN)/pytest tests/libraries -m libraries -k "not mace" && wait $$mace

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

docs: $(READY)
	$(BIN)/mkdocs build --strict

benchmark: $(READY)
	$(BIN)/python benchmarks/epochs.py

# With PYTHON given, it runs in that environment as it is, and builds none.
GIVEN := $(filter-out file,$(origin PYTHON))
gpu-check: $(if $(GIVEN),,$(READY))
	$(if $(GIVEN),$(PYTHON),$(BIN)/python) gpu_check/run.py
