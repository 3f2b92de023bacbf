PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test test-quick bench

demo: .venv/has-demo
	$(BIN)/slabwise demo

test: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest --numprocesses 2 --dist loadfile

test-quick: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/pytest --numprocesses 2 --dist loadfile -m "not slow" $(ARGS)

bench: .venv/has-bench
	$(BIN)/python -m benchmarks $(ARGS)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/has-%: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[$*]"
	touch $@
