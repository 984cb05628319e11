PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/pip install --quiet --constraint requirements.txt
PYTEST := $(BIN)/pytest --numprocesses=auto --maxprocesses=4
SAMPLERS := confidence,less,less:published,klass,threshold@threshold=0.9/0.99,entropy,confidence@steps=4/12,ancestral@steps=12

.PHONY: demo test test-slow lint install

demo: .venv/.core
	$(BIN)/python train.py --config=sudoku --workdir=runs/sudoku
	$(BIN)/python -m eval score --checkpoint=runs/sudoku --task=sudoku --samplers=$(SAMPLERS) --output=runs/sudoku/report.json
	@echo "The plot is runs/sudoku/report.png."

test: install
	$(PYTEST) --dist=loadfile

# The quick tests check types and shapes as they run, which would only lengthen these.
test-slow: install
	JAXTYPING_DISABLE=1 $(PYTEST) --dist=worksteal -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

install: .venv/.dev

# The demo needs only the package. The checks also need PyTorch, the data libraries and the tools.
# Python compiles the modules that it imports, so --no-compile saves the bytecode of all the others.
.venv/.core: pyproject.toml requirements.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("mdlm needs Python 3.11 or later; run make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(PIP) --no-compile --editable .
	touch $@

.venv/.dev: .venv/.core
	$(PIP) --editable '.[dev]'
	touch $@
