PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
UV := .tools/bin/uv

.PHONY: install demo test setup quick lint bench generate lock

install: $(INSTALLED)

demo: $(INSTALLED)
	$(BIN)/ax demo

test: export AX_RUNSC := $(or $(AX_RUNSC),debian)
test: $(INSTALLED)
	$(MAKE) --jobs 2 --no-print-directory lint setup
	$(BIN)/pytest --numprocesses 3 --dist loadfile --no-loadscope-reorder

setup: $(INSTALLED)
	$(BIN)/ax setup

quick: $(INSTALLED)
	$(BIN)/pytest --quiet tests/docs/test_links.py tests/ax_api/resources tests/substrate/model tests/scheduler \
		--ignore-glob '*/test_simulation.py' --ignore-glob '*/test_on_redis.py' --ignore-glob '*/test_records.py'

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports
	$(BIN)/python scripts/generate_grpc.py --check

bench: $(INSTALLED)
	$(BIN)/python -m bench

generate: $(INSTALLED)
	$(BIN)/python scripts/generate_grpc.py

lock: $(UV)
	$(UV) pip compile --quiet --universal --python-version 3.11 --generate-hashes --no-header --no-annotate \
		--group dev pyproject.toml -o requirements.lock

$(UV):
	$(PYTHON) -m venv .tools
	.tools/bin/pip install --quiet uv

$(INSTALLED): pyproject.toml requirements.lock | $(UV)
	$(UV) venv --quiet --allow-existing --python $(PYTHON) .venv
	$(UV) pip install --quiet --python $(BIN)/python --compile-bytecode --requirements requirements.lock
	$(UV) pip install --quiet --python $(BIN)/python --no-deps --editable .
	touch $@
