PYTHON ?= python3
BIN := .venv/bin
# Or each process that a test starts would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs test test-quick bench

demo: .venv/has-demo
	$(BIN)/slabwise demo

# Any warning, such as a broken link or a page that the README does not list, is an error.
docs: .venv/has-docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs . site

test: .venv/has-dev docs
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
