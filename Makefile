# Python 3.11 comes first because DGL, one of the rivals, has wheels for no later one.
PYTHON ?= $(shell for p in python3.11 python3 python; do $$p -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && echo $$p && break; done)
SCALE ?= quick
SITE ?= site
BIN := .venv/bin
INSTALLED := .venv/.installed
ORACLES := .venv/.oracles
ZIGZAG := .venv/zigzag
LOWEST := .venv-lowest
# The longest folder starts first, so that it does not end alone.
SUITES := tests/runner/ $(filter-out tests/runner/,$(sort $(dir $(wildcard tests/*/test_*.py)))) "$(wildcard tests/test_*.py)"
# Two folders of tests run at a time, so OpenMP's idle threads must sleep rather than spin.
EACH_SUITE := printf '%s\n' $(SUITES) | OMP_WAIT_POLICY=passive xargs -P 2 -L 1

.PHONY: reproduce lab test test-full test-lowest lint install docs readme

reproduce: $(INSTALLED)
	$(BIN)/workbench run --scale $(SCALE) --report $(if $(VERBOSE),--verbose)

lab: $(INSTALLED)
	$(BIN)/workbench lab

test: lint $(ORACLES) $(ZIGZAG)
	$(EACH_SUITE) $(BIN)/pytest

test-full: lint $(ORACLES) $(ZIGZAG)
	$(EACH_SUITE) $(BIN)/pytest -m "slow or not slow"
	$(MAKE) test-lowest

# Another Numba must not overwrite the compiled kernels of the usual one.
test-lowest: $(LOWEST)/.installed
	export NUMBA_CACHE_DIR="$(CURDIR)/$(LOWEST)/numba" PATH="$(CURDIR)/$(LOWEST)/bin:$$PATH"; \
		$(EACH_SUITE) $(LOWEST)/bin/pytest

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(INSTALLED)

docs: $(INSTALLED)
	$(BIN)/python -P docs/reference.py $(SITE)

readme: $(INSTALLED)
	$(BIN)/python -m workbench.start.overview README.md

# Every "name>=version" of pyproject.toml becomes "name==version". That torch is PyPI's, a download of 3 GB.
$(LOWEST)/.installed: pyproject.toml | $(INSTALLED)
	$(BIN)/uv venv --clear --seed --python $(BIN)/python $(LOWEST)
	grep -oE '"[A-Za-z0-9_-]+>=[0-9.]+' pyproject.toml | sed 's/"//; s/>=/==/' > $(LOWEST)/bounds.txt
	$(BIN)/uv pip install --python $(LOWEST) --constraint $(LOWEST)/bounds.txt --editable ".[all]"
	touch $@

# These need a C compiler. Without one, the tests that use them skip and say why.
$(ORACLES): $(INSTALLED)
	-$(BIN)/python -m pip install --constraint constraints.txt --editable ".[oracles]" && touch $@

# ZigZag's wheel holds a package named "tests", which would hide ours, so it gets a folder of its own.
$(ZIGZAG): $(ORACLES)
	rm -rf $@
	$(BIN)/python -m pip install --constraint constraints.txt --no-deps --target $@ \
		zigzag-dse cerberus dill multiprocessing-on-dill seaborn typeguard

$(INSTALLED): pyproject.toml constraints.txt
	@test -n "$(PYTHON)" || { echo "Python 3.11 or newer was not found; name it: make PYTHON=/path/to/python"; exit 1; }
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --constraint constraints.txt --editable ".[all]"
	touch $@
