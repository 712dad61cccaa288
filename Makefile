# Every target sets up what it needs in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo test lint peers bench

demo: $(VENV)/.package
	$(BIN)/python examples/train_ctc.py

test: $(VENV)/.test
	$(BIN)/python -m pytest

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# NeMo and the other heavy peers. Once they are installed, `make test` runs the tests that need them.
peers: $(VENV)/.peers

bench: $(VENV)/.peers
	$(BIN)/python benchmarks/throughput.py

$(VENV)/.package: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.peers: $(VENV)/.%: $(VENV)/.package
	$(BIN)/python -m pip install --quiet --group $*
	touch $@
