PYTHON ?= python3
BIN := .venv/bin
# Idle threads sleep, where they would spin on the other worker's core.
PYTEST := OPENBLAS_THREAD_TIMEOUT=4 OMP_WAIT_POLICY=passive \
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder
# Or each process that a test starts would compile the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs test types suite test-quick bench

demo: .venv/has-demo
	$(BIN)/slabwise demo

# Any warning, such as a broken link or a page that the README does not list, is an error.
docs: .venv/has-docs
	$(BIN)/sphinx-build --quiet --fail-on-warning --fresh-env --conf-dir docs . site

# Two at a time, so that no core waits for mypy.
test: .venv/has-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(MAKE) --no-print-directory --jobs 2 types docs suite

types: .venv/has-dev
	$(BIN)/mypy

suite: .venv/has-dev
	$(PYTEST) $(ARGS)

test-quick: .venv/has-dev
	$(BIN)/ruff check .
	$(PYTEST) --quick $(ARGS)

# No first import is to be timed while it compiles.
.venv/has-bench: INSTALLING := --compile-bytecode
bench: .venv/has-bench
	$(BIN)/python -m benchmarks $(ARGS)

# uv resolves and fetches in parallel, where pip takes several minutes.
$(BIN)/uv:
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv

.venv/has-%: pyproject.toml | $(BIN)/uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable ".[$*]" $(INSTALLING)
	touch $@ $(if $(filter dev,$*),.venv/has-docs)
