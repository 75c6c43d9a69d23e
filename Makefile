# Each target sets up what it needs in .venv. PYTHON must be 3.15 or later.
PYTHON ?= $(shell command -v python3.15 || echo python3)
BIN := .venv/bin
# The directory of public data sets, laid out as docs/figures.md describes.
DATA ?= $(wildcard ../shared/data)
WITH_DATA = $(if $(DATA),--data "$(DATA)")

# Without cached bytecode, each of the many processes that tests and benchmarks start compiles the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test lint bench quality reproduce soak scale

demo: .venv/has-demo
	$(BIN)/edgesketch demo $(ARGS)

test: .venv/has-test
	$(BIN)/pytest --numprocesses auto --dist worksteal $(ARGS)

lint: .venv/has-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: .venv/has-bench
	$(BIN)/python -m benchmarks.speed $(ARGS) $(WITH_DATA)

quality: .venv/has-bench
	$(BIN)/python -m benchmarks.quality $(ARGS) $(WITH_DATA)

reproduce: .venv/has-bench
	$(BIN)/python -m benchmarks.reproduce $(ARGS) $(WITH_DATA)

scale: .venv/has-bench
	$(BIN)/python -m benchmarks.scale $(ARGS)

soak: .venv/has-demo
	$(BIN)/python -m benchmarks.soak $(ARGS)

$(BIN)/python:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 15) or sys.exit("edgesketch needs Python 3.15: see docs/deploying.md, then run make PYTHON=/path/to/python3.15")'
	$(PYTHON) -m venv .venv

.venv/has-demo: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[demo]'
	@touch $@

.venv/has-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable '.[demo,modbus,parquet,postgresql,sparkplug,workbook]' --group $*
	@touch $@
