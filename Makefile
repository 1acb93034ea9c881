PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready

.PHONY: setup demo test lint format lock

setup: $(READY)

$(READY): pyproject.toml requirements.lock compat/pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements.lock
	$(BIN)/pip install --quiet --no-deps --no-build-isolation -e . -e compat
	$(BIN)/python -m compileall -q src  # An editable install leaves this undone.
	touch $@

demo: $(READY)
	$(BIN)/undeterred run examples/mnist/const.yaml
	@echo
	$(BIN)/python examples/mnist/analyze.py

test: $(READY)
	$(BIN)/pytest --numprocesses auto --maxprocesses 8 --dist worksteal

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

# Resolves pyproject.toml afresh, in an environment of its own.
lock:
	$(PYTHON) -m venv --clear build/lock
	build/lock/bin/pip install --quiet torch==2.13.0 '.[dev]'
	{ echo '# Written by `make lock`, for Python 3.11 and later.'; \
	  build/lock/bin/pip freeze --exclude undeterred | sed 's/+cpu$$//'; } > requirements.lock
	rm -r build/lock
