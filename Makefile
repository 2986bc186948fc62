PYTHON ?= python3
ARCHS ?=
BIN := .venv/bin
VENV := .venv/.installed
CPP := $(shell find csrc tests torch-ext -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

.PHONY: demo test build bench memcheck lint format clean

demo: build
	$(BIN)/python examples/demo.py

test: lint
	$(BIN)/python -m builder
	$(BIN)/python -m pytest

build: $(VENV)
	$(BIN)/python -m builder --archs "$(ARCHS)"

bench: build
	$(BIN)/python -m benchmarks

# Without torch's caching allocator, each tensor's bounds are an allocation's.
memcheck: build
	PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --kernel-name kns=attention --error-exitcode 1 \
		$(BIN)/python -m pytest -m "gpu and edge"

lint: $(VENV)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	$(BIN)/mypy

format: $(VENV)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CPP)

clean:
	rm -rf build .cache

$(VENV): requirements-dev.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Building needs Python 3.11 or later: set PYTHON.")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --requirement $<
	touch $@
