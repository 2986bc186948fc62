PYTHON ?= python3
ARCHS ?=
CUDA ?=
# With micromamba at hand, binaries are compiled as a release's are.
PORTABLE ?= $(if $(shell command -v micromamba),1)
BIN := .venv/bin
VENV := .venv/.installed
BUILDER := $(BIN)/python -m builder $(if $(PORTABLE),--portable)
OLDEST := .venv-oldest
OLDEST_TESTS := tests/route $(wildcard tests/*/test_*torch_integration.py) tests/exact/test_sdpa.py \
	tests/integrations/test_modules.py tests/integrations/test_patch_sdpa.py tests/exact/test_merge.py \
	tests/flash/test_rotary.py::test_opcheck_and_compile tests/mla/test_mla_interface.py tests/sage/test_sage_varlen.py::test_opcheck_compile_and_gradients
# Each process gets one core, and keeps its freed memory: mapping large tensors anew can take longer than using them.
TEST_ENV := OMP_NUM_THREADS=1 MALLOC_MMAP_MAX_=0 MALLOC_TRIM_THRESHOLD_=2000000000
PYTEST := -m pytest --numprocesses auto --dist worksteal
CPP := $(shell find csrc tests torch-ext -name '*.cpp' -o -name '*.h' -o -name '*.cu' -o -name '*.cuh')

# With CUDA's own allocator, each tensor's bounds are an allocation's. The sanitizer's backtraces of the host would keep
# every Python frame alive, and so every tensor. The tests run in JOBS processes.
JOBS ?= 1
in_parts = seq $(JOBS) | xargs -P $(JOBS) -I @ $(1) $(BIN)/python -m pytest -q --part @/$(JOBS)
sanitize = $(call in_parts,env PYTORCH_CUDA_ALLOC_CONF=backend:cudaMallocAsync \
	compute-sanitizer --tool $(1) --kernel-name kns=attention --show-backtrace device --error-exitcode 1) \
	-m "gpu and edge" $$(grep -l mark.edge tests/*/test_*.py)

as_capability = LOCAL_KERNELS=org/attention=$(CURDIR)/.cache/ptx/$(1) TEST_CAPABILITY=$(1) $(BIN)/python $(PYTEST) -m gpu

.PHONY: demo test build release publish stage wheel bench memcheck stress test-ptx lint format hooks clean

demo: $(VENV)
	$(BUILDER) --archs "$(ARCHS)" --cuda "$(CUDA)" --only-what-runs
	$(BIN)/python examples/demo.py

test:
	$(MAKE) --jobs 2 --output-sync lint $(OLDEST)/.installed
	$(BUILDER)
	$(TEST_ENV) $(BIN)/python $(PYTEST)
	$(TEST_ENV) $(OLDEST)/bin/python $(PYTEST) -m "not gpu" $(OLDEST_TESTS)

build: $(VENV)
	$(BUILDER) --archs "$(ARCHS)" --cuda "$(CUDA)"

release: $(VENV)
	$(BUILDER) --release --cuda "$(CUDA)"

publish: $(VENV)
	$(BIN)/python -m builder.publish "$(REPO)" --cuda "$(CUDA)" $(if $(DRY_RUN),--dry-run)

stage: $(VENV)
	$(BIN)/python -m builder.stage dist/source --archs "$(ARCHS)" --cuda "$(CUDA)"

wheel: $(VENV)
	ATTENTION_ARCHS="$(ARCHS)" ATTENTION_CUDA="$(CUDA)" ATTENTION_PORTABLE="$(PORTABLE)" \
		$(BIN)/python -m hatchling build --target wheel

bench: build
	$(BIN)/python -m benchmarks

memcheck: build
	$(call sanitize,memcheck)

stress: memcheck
	$(call sanitize,synccheck)
	$(in_parts) --stress -m "gpu and (seeds or stress)" $$(grep -lE "mark.(seeds|stress)" tests/*/test_*.py)

test-ptx: $(VENV)
	$(BIN)/python -m builder.ptx
	$(call as_capability,8.0)
	$(call as_capability,8.9)

lint: $(VENV)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	$(BIN)/mypy

format: $(VENV)
	$(BIN)/ruff check --fix-only
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CPP)

hooks: $(VENV)
	$(BIN)/pre-commit install

clean:
	rm -rf build dist .cache

$(OLDEST)/.installed: requirements-oldest.txt
	$(PYTHON) -m venv $(OLDEST)
	$(OLDEST)/bin/python -m pip install --requirement $<
	touch $@

$(VENV): requirements-dev.txt requirements-build.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Building needs Python 3.11 or later: set PYTHON.")'
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --requirement $<
	touch $@
