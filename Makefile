PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest --numprocesses=auto --maxprocesses=4
SAMPLERS := confidence,less,less:published,klass,threshold@threshold=0.9/0.99,entropy,confidence@steps=4/12,ancestral@steps=12

.PHONY: demo test test-slow lint install

demo: install
	$(BIN)/python train.py --config=sudoku --workdir=runs/sudoku
	$(BIN)/python -m eval score --checkpoint=runs/sudoku --task=sudoku --samplers=$(SAMPLERS) --output=runs/sudoku/report.json
	@echo "The plot is runs/sudoku/report.png."

test: install
	$(PYTEST) --dist=loadfile

test-slow: install
	$(PYTEST) --dist=worksteal -m slow

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

install: .venv/.installed

.venv/.installed: pyproject.toml requirements.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("mdlm needs Python 3.11 or later; run make PYTHON=python3.12")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --requirement requirements.txt --editable .
	touch $@
