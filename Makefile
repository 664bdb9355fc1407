# Every target sets up .venv by itself. All it needs is Python 3.11 or newer: make test PYTHON=python3.12
PYTHON ?= python3
# The oldest and newest supported Python, for `make smoke`: a version to look for on PATH, or an executable.
OLDEST_PYTHON ?= 3.11
NEWEST_PYTHON ?= 3.15
BIN := .venv/bin
PIP := -m pip --quiet --disable-pip-version-check
PYTEST := $(BIN)/pytest -n auto --maxprocesses 2 --dist worksteal
SMOKE := .venv/smoke

# Without cached bytecode, each of the many processes that the tests start compiles the package again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo quick test lint smoke smoke-lowest smoke-newest wheel schema constraints
.DELETE_ON_ERROR:

demo: .venv/.installed
	$(BIN)/governor demo
	@printf '\nTo put `governor` on your PATH, first type:  . $(BIN)/activate\n'

# For use after each edit. tests/support/quick.py says which tests it runs.
quick: lint
	$(PYTEST) --quick --quiet

test: .venv/.installed-dev
	$(PYTEST)

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

# Runs the smoke test on the installed wheel, with the lowest and the newest versions that pyproject.toml allows.
smoke: smoke-lowest smoke-newest

smoke-lowest: SMOKE_PYTHON = $(OLDEST_PYTHON)
smoke-lowest: RESOLUTION = lowest-direct
smoke-newest: SMOKE_PYTHON = $(NEWEST_PYTHON)
smoke-newest: RESOLUTION = highest

# The tests are copied away from the checkout, so that they can import only the installed package.
smoke-lowest smoke-newest: smoke-%: wheel
	$(BIN)/uv venv --clear --python $(SMOKE_PYTHON) $(SMOKE)/$*
	$(BIN)/uv pip install --python $(SMOKE)/$* --resolution $(RESOLUTION) \
		--requirements pyproject.toml --all-extras $(SMOKE)/dist/*.whl
	$(BIN)/uv pip install --quiet --python $(SMOKE)/$* --group pytest
	cp -R pyproject.toml tests $(SMOKE)/$*
	cd $(SMOKE)/$* && PYTHONPATH= bin/pytest --quiet tests/integration/test_smoke.py

wheel: .venv/.installed-dev
	rm -rf $(SMOKE)/dist
	$(BIN)/python -m build --wheel --no-isolation --outdir $(SMOKE)/dist

schema: .venv/.installed
	$(BIN)/python -c 'import json, governor.protocol as p; print(json.dumps(p.json_schema(), indent=2))' \
		> protocols/protocol.schema.json

# Pins the newest versions that pyproject.toml allows, as installed in an empty environment.
constraints:
	$(PYTHON) -m venv --clear .venv/pins
	.venv/pins/bin/python $(PIP) install "pip>=25.1"
	.venv/pins/bin/python $(PIP) install --no-compile --editable . --group dev
	.venv/pins/bin/python -m pip list --format freeze --exclude-editable --exclude setuptools > .venv/pins/list
	mv .venv/pins/list constraints.txt
	rm -rf .venv/pins

.venv/.installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Python 3.11 or newer is needed: name it with PYTHON=...")'
	$(PYTHON) -m venv .venv
	$(BIN)/python $(PIP) install --constraint constraints.txt --editable ".[ui,sql]"
	touch $@

# Dependency groups need pip 25.1, which is newer than the pip that Python 3.11 brings.
.venv/.installed-dev: .venv/.installed
	$(BIN)/python $(PIP) install --constraint constraints.txt "pip>=25.1"
	$(BIN)/python $(PIP) install --constraint constraints.txt --group dev
	touch $@
