PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready

.PHONY: demo test test-long lint bench

demo: $(READY)
	$(BIN)/wirelap demo -o demo

test: $(READY)
	$(BIN)/pytest -q -n 2 --dist loadfile

test-long: $(READY)
	$(BIN)/pytest -q -m long

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

$(READY): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e ".[test]"
	touch $@
