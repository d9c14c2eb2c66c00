PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint docs tutorials

demo: .venv/runtime
	$(BIN)/dustgen demo --overwrite

test: .venv/dev
	OMP_NUM_THREADS=1 $(BIN)/pytest -q -n 2

lint: .venv/dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: .venv/docs
	rm -rf docs/_build docs/generated
	$(BIN)/sphinx-build -q -W docs docs/_build

tutorials: .venv/dev
	$(BIN)/python docs/_tools/tutorials.py
	$(BIN)/dustgen galaxy --nside 128 --seed 0 --plot docs/sky.jpg --overwrite

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/runtime: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt -e .
	touch $@

.venv/docs: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt -e '.[docs]'
	touch $@ .venv/runtime

.venv/dev: pyproject.toml constraints.txt | $(BIN)/python
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@ .venv/runtime .venv/docs
