PYTHON ?= python3
BIN := .venv/bin
PIP := $(BIN)/python -m pip install --quiet --constraint constraints.txt

.PHONY: demo test test-cookbook lint docs install

demo: .venv/installed
	$(BIN)/treadle train extract

install: .venv/installed

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist loadfile --ignore tests/cookbook

# tinker-cookbook's own recipes against the server, with its price look-up and telemetry switched off.
test-cookbook: .venv/installed-dev
	$(PIP) 'tinker-cookbook[math-rl]'
	$(BIN)/pytest tests/cookbook

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# The table of keys ends docs/configuration.md, and is generated from the config classes.
docs: .venv/installed
	sed '/^| Key | Default/,$$d' docs/configuration.md > .venv/configuration.md
	$(BIN)/treadle settings >> .venv/configuration.md
	mv .venv/configuration.md docs/configuration.md

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Treadle needs Python 3.11 or newer: set PYTHON.")'
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	@echo "Installing into .venv. The first time takes a few minutes."
	$(PIP) --upgrade 'pip>=25.1'
	$(PIP) --editable .
	touch $@

.venv/installed-dev: .venv/installed
	$(PIP) --editable '.[all]' --group dev
	touch $@
