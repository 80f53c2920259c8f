BIN := .venv/bin
READY := .venv/ready

# pip compiles no bytecode below, so each module must be allowed to on its first import.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-long lint bench gpu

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

bench: $(READY)
	$(BIN)/python -m benchmarks.projection --json benchmarks/results/cpu.json
	$(BIN)/python -m benchmarks.survey --json benchmarks/results/survey.json
	$(BIN)/python -m benchmarks.report
	$(BIN)/python -m benchmarks.coincidence
	$(BIN)/python -m benchmarks.latency
	$(BIN)/python -m benchmarks.host
	$(BIN)/python -m benchmarks.build
	$(BIN)/python -m benchmarks.commands
	$(BIN)/python -m benchmarks.imaging speed
	$(BIN)/python -m benchmarks.learning.cellconv
	$(BIN)/python -m benchmarks.learning.neighbors
	$(BIN)/python -m benchmarks.learning.hits
	$(BIN)/python -m benchmarks.training
	$(BIN)/python -m benchmarks.export

# The caller's own Python, since its torch is the one that suits the machine's driver.
gpu:
	$(or $(PYTHON),python3) -m benchmarks.gpu

.venv/pyvenv.cfg: .python-version
	$(or $(PYTHON),python$(shell cat $<)) -m venv --clear .venv

$(READY): .venv/pyvenv.cfg pyproject.toml constraints.txt
	$(BIN)/pip install -q --no-compile -c constraints.txt -e ".[test]"
	touch $@
