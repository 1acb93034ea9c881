PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
PARALLEL := --numprocesses auto --maxprocesses 8 --dist worksteal

# Suites whose packages cannot share .venv. Each has requirements-NAME.lock and build/envs/NAME.
SUITES := tensorflow estimator
SUITE_TOOLS := editables hatchling pytest pytest-timeout pytest-xdist

tensorflow_PACKAGES := '.[keras]' tensorflow-cpu
tensorflow_NEWEST_PYTHON := 3.13
tensorflow_TESTS := tests/e2e/keras tests/e2e/harness/test_contract.py -k keras
test-tensorflow: export KERAS_BACKEND := tensorflow

estimator_PACKAGES := '.[estimator]'
estimator_NEWEST_PYTHON := 3.11
estimator_TESTS := tests/e2e/estimator tests/e2e/harness/test_contract.py -k estimator

.PHONY: setup demo test test-e2e test-cluster servers test-all chaos docs lint format lock lock-main
.PHONY: $(SUITES:%=setup-%) $(SUITES:%=test-%) $(SUITES:%=lock-%)
.NOTPARALLEL:

setup: $(READY)

# $(call install,FOLDER,LOCK)
define install
	$(1)/bin/pip install --quiet -r $(2)
	$(1)/bin/pip install --quiet --no-deps --no-build-isolation -e . -e compat
	$(1)/bin/python -m compileall -q src  # An editable install leaves this undone.
	touch $(1)/.ready
endef

$(READY): pyproject.toml requirements.lock compat/pyproject.toml
	$(PYTHON) -m venv .venv
	$(call install,.venv,requirements.lock)

build/envs/%/.ready: requirements-%.lock pyproject.toml compat/pyproject.toml
	$(PYTHON) -m venv --clear $(@D)
	$(call install,$(@D),$<)

demo: $(READY)
	$(BIN)/undeterred run examples/mnist/const.yaml
	@echo
	$(BIN)/python examples/mnist/analyze.py

test: $(READY)
	$(BIN)/pytest $(PARALLEL) -m 'not cluster' tests/quick

test-all: test test-e2e test-cluster $(SUITES:%=test-%)

# All that neither `test` nor `test-cluster` runs: tests/e2e, tests/docs and tests/fuzz.
test-e2e: $(READY)
	$(BIN)/pytest $(PARALLEL) -m 'not cluster' --ignore tests/quick

# tests/cluster, and the cases of shared contracts that need a server.
test-cluster: $(READY) servers
	tests/services/isolated $(BIN)/pytest --numprocesses 2 --dist worksteal -rs -m cluster

chaos: $(READY)
	$(BIN)/python -m chaos --seed $(or $(SEED),1)

servers:
	tests/services/install

# Prints why a suite's wheels do not exist here, or nothing if they do.
obstacle = $(PYTHON) -c 'import platform, sys; \
	newest = tuple(map(int, "$($*_NEWEST_PYTHON)".split("."))); \
	fits = sys.version_info[:2] <= newest and (sys.platform, platform.machine()) == ("linux", "x86_64"); \
	fits or print("its TensorFlow needs Linux on x86-64, and Python $($*_NEWEST_PYTHON) or older")'

$(SUITES:%=setup-%): setup-%:
	@[ -n "$$($(obstacle))" ] || $(MAKE) --no-print-directory build/envs/$*/.ready

$(SUITES:%=test-%): test-%: setup-%
	@set -e; reason=$$($(obstacle)); \
	if [ -n "$$reason" ]; then echo "Skipping the $* suite: $$reason."; exit; fi; \
	set -x; build/envs/$*/bin/pytest $(PARALLEL) --forbid-skips $($*_TESTS)

docs: $(READY)
	$(BIN)/mkdocs build --strict

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

# $(call resolve,LOCK,PACKAGES,PYTHONS) resolves afresh, in an environment of its own.
define resolve
	$(PYTHON) -m venv --clear build/lock
	build/lock/bin/pip install --quiet --no-compile $(2)
	{ echo '# Written by `make lock`, for Python $(3).'; \
	  build/lock/bin/pip freeze --exclude undeterred | sed 's/+cpu$$//'; } > $(1)
	rm -r build/lock
endef

lock: lock-main $(SUITES:%=lock-%)

lock-main:
	$(call resolve,requirements.lock,torch==2.13.0 '.[dev]',3.11 and later)

$(SUITES:%=lock-%): lock-%:
	$(call resolve,requirements-$*.lock,$($*_PACKAGES) $(SUITE_TOOLS),3.11)
