# Every target sets up .venv by itself. All it needs is Python 3.11 or newer: make test PYTHON=python3.12
PYTHON ?= python3
BIN := .venv/bin
PIP := -m pip --quiet --disable-pip-version-check

.PHONY: demo test lint constraints
.DELETE_ON_ERROR:

demo: .venv/.installed
	$(BIN)/governor demo

test: .venv/.installed-dev
	$(BIN)/pytest -n auto --maxprocesses 2

lint: .venv/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy --strict
	$(BIN)/lint-imports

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
	$(BIN)/python $(PIP) install --constraint constraints.txt --editable .
	touch $@

# Dependency groups need pip 25.1, which is newer than the pip that Python 3.11 brings.
.venv/.installed-dev: .venv/.installed
	$(BIN)/python $(PIP) install --constraint constraints.txt "pip>=25.1"
	$(BIN)/python $(PIP) install --constraint constraints.txt --group dev
	touch $@
