PYTHON ?= python3
BIN := .venv/bin
# Or each process that a test starts would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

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
	$(BIN)/pytest --numprocesses 2 --dist loadfile --quick $(ARGS)

bench: .venv/has-bench
	$(BIN)/python -m benchmarks $(ARGS)

# uv resolves, fetches and compiles in parallel, where pip takes several minutes.
$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/has-%: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python --editable ".[$*]"
	touch $@
