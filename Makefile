# Needs only Python 3.10+ and make. Each target installs what it needs, once.
PYTHON ?= python3
VENV ?= .venv
OLDEST ?= .venv-oldest
TESTS ?=

BIN := $(VENV)/bin
DEMO := build/demo
PIP := -m pip install --quiet --disable-pip-version-check

.PHONY: demo install test test-oldest lint pin docs clean

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py $(DEMO)/model.onnx
	$(BIN)/trt-rewriter optimize $(DEMO)/model.onnx -o $(DEMO)/gpu.onnx --report $(DEMO)/gpu.html
	$(BIN)/trt-rewriter optimize $(DEMO)/model.onnx -o $(DEMO)/dla.onnx --report $(DEMO)/dla.html --target orin-dla

install: $(VENV)/.installed

test: $(VENV)/.installed-test
	$(BIN)/python -m pytest -n 2 $(TESTS)

# The oldest versions that pyproject.toml allows have wheels for Python 3.10 to 3.12.
test-oldest: $(OLDEST)/.installed-oldest
	$(OLDEST)/bin/python -m pytest -n 2 -m "not network" $(TESTS)

lint: $(VENV)/.installed-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy --strict rewriter passes cli.py docs/generate.py

# Records the public interface after a deliberate change.
pin: $(VENV)/.installed-test
	PYTHONPATH=tests $(BIN)/python tests/project/test_public_api.py

# Writes docs/*-reference.md from the code.
docs: $(VENV)/.installed
	$(BIN)/python docs/generate.py

clean:
	rm -rf build dist *.egg-info .hypothesis .mypy_cache .pytest_cache .ruff_cache .venv .venv-oldest

$(VENV)/pyvenv.cfg $(OLDEST)/pyvenv.cfg:
	@$(PYTHON) -c 'import sys; sys.exit("Python 3.10 or later is needed: make PYTHON=..." if sys.version_info < (3, 10) else 0)'
	$(PYTHON) -m venv $(@D)

$(VENV)/.installed: pyproject.toml constraints.txt | $(VENV)/pyvenv.cfg
	$(BIN)/python $(PIP) -c constraints.txt -e .
	@touch $@

$(VENV)/.installed-test: pyproject.toml constraints.txt | $(VENV)/pyvenv.cfg
	$(BIN)/python $(PIP) -c constraints.txt -e ".[test]"
	@touch $@ $(VENV)/.installed

$(OLDEST)/.installed-oldest: pyproject.toml constraints-oldest.txt | $(OLDEST)/pyvenv.cfg
	$(OLDEST)/bin/python $(PIP) -c constraints-oldest.txt -e . hypothesis pytest pytest-xdist
	@touch $@
