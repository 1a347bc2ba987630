PYTHON ?= python3
BIN := .venv/bin
# Tests start many processes, which are quicker with bytecode. Those on Kafka mostly wait, so two share each core.
PYTEST := $(BIN)/python -m compileall -q src && OPENBLAS_NUM_THREADS=1 $(BIN)/pytest --dist loadgroup --no-loadscope-reorder
RIVER_TESTS := $(addprefix tests/bandit/test_,bandit_state.py named_features.py pickles.py river_contract.py)

.PHONY: install demo test lint kernels quick long river wheel chaos fuzz bench schemas surface lock

install: .venv/installed

.venv/installed: pyproject.toml requirements.lock
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "longplay needs Python 3.11 or later: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	@echo 'Installing the dependencies. That takes a minute or two.'
	$(BIN)/pip install --quiet --requirement requirements.lock
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

demo: install
	$(BIN)/longplay demo --world home --days 14 --out build/demo

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# With an empty cache, each test process and each worker would compile the same kernels at the same time.
kernels: install
	OPENBLAS_NUM_THREADS=1 $(BIN)/python -m longplay.cli.compiling

test: install
	$(MAKE) --no-print-directory --jobs 2 lint kernels
	$(PYTEST) --numprocesses 4 -m "not long"

quick: install
	$(PYTEST) --numprocesses 2 -m "not kafka and not slow and not long"

long: kernels
	$(PYTEST) --numprocesses 4 -m long

# The lock has the river whose models earlier releases stored. This tries the newest that may be installed.
river: install
	$(BIN)/pip install --quiet --upgrade --no-deps --target build/river 'river==0.28.*'
	export PYTHONPATH=$(CURDIR)/build/river && $(PYTEST) --numprocesses 2 $(RIVER_TESTS)

wheel: install
	$(BIN)/python -m tests.support.wheel

bench: install
	for name in backtest workers decisions features formats lookups history pages explaining coclustering; do $(BIN)/python -m benchmarks.$$name || exit; done

chaos: install
	$(BIN)/python -m tests.support.chaos

fuzz: install
	$(BIN)/python -m tests.fuzz.run

schemas: install
	$(BIN)/python -m longplay.schemas.descriptions docs/schemas

surface: schemas
	$(BIN)/python -m tests.support.surface

# Needs uv. The lock holds names and versions alone, so it installs from any index. uv keeps the versions that it has.
lock:
	uv pip compile pyproject.toml --extra dev --universal --python-version 3.11 --no-header --no-annotate --quiet -o requirements.lock
