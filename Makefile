# `make serve` and `make test` each create the environment in .venv if it is missing.
#
#   make serve ARGS="Qwen/Qwen3-0.6B --port 8001"
#   make test ARGS="-k promise"          # add "-n 0 -s" to see what tests print
#   make serve TORCH="torch==2.13.0"     # choose the torch that a new environment gets

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Any torch from 2.11 on works. This is the release that CI tests.
TORCH ?= torch==2.13.0
# Most tests use tiny models, so two files side by side are quicker than two threads in one.
ONE_THREAD := OMP_NUM_THREADS=1 GOMP_SPINCOUNT=2000
# The tests start many processes, which should not each compile the modules again.
export PYTHONDONTWRITEBYTECODE :=

.PHONY: serve test lint

serve: $(VENV)/installed
	exec $(BIN)/isotoken serve $(ARGS)

test: $(VENV)/installed-dev
	$(ONE_THREAD) $(BIN)/pytest -n 2 --dist loadfile --no-loadscope-reorder $(ARGS)

lint: $(VENV)/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	mkdir -p build/types && ln -sfn ../.. build/types/isotoken
	$(BIN)/mypy

$(VENV)/installed: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet "$(TORCH)" -e .
	touch $@

# Compiling every module would double the time, and the tests import few of them.
$(VENV)/installed-dev: pyproject.toml
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet --no-compile "$(TORCH)" -e ".[dev]"
	touch $(VENV)/installed $@
