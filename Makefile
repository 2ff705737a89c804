# Every target sets up what it needs: a .venv, torch and the extension.
TORCH ?= 2.13.0
PYTHON ?= python3
ARGS ?=
REPORT ?= build/gpu-report.json

VENV := .venv
VISION := build/venv-vision
CUDA := build/venv-cuda
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
SOURCES = $(shell find csrc third_party -name '*.cpp' -o -name '*.h')
CXX_FILES = $(SOURCES) $(shell find tests -name '*.cpp' -o -name '*.h')

export PATH := $(abspath $(BIN)):$(PATH)
export WERROR ?= 1

.PHONY: bench test conformance test-ecosystem test-vision test-install sanitize check-macos
.PHONY: test-gpu test-simulated test-faults cuda-venv lint format build clean

bench: build
	$(BIN)/python -m torch_unimem bench transfer $(ARGS)

test: build $(VENV)/.extra-test
	$(BIN)/python -m pytest --numprocesses auto $(ARGS)

conformance: build $(VENV)/.extra-conformance
	$(BIN)/python -m torch_unimem conformance $(ARGS)

test-ecosystem: build $(VENV)/.extra-ecosystem
	$(BIN)/python -m pytest --numprocesses auto tests/ecosystem $(ARGS)

# torchvision needs its own torch, so this has a venv and an installed copy of its own.
test-vision:
	$(MAKE) VENV=$(VISION) TORCH=2.14.1 $(VISION)/.torch-2.14.1
	PATH="$(abspath $(VISION))/bin:$$PATH" pip install --quiet --no-build-isolation '.[vision]'
	$(VISION)/bin/pytest tests/vision $(ARGS)

test-install: build $(VENV)/.extra-test
	$(BIN)/python -m pytest tests/install $(ARGS)

sanitize: build $(VENV)/.extra-test
	$(BIN)/python tools/sanitize.py $(ARGS)

check-macos: $(VENV)/.extra-macos-check
	$(BIN)/python tools/check_macos.py

# With a GPU it installs nothing: it builds in place, offline, against the torch that $(PYTHON) has.
# Without one it runs on the simulated GPU.
HAS_GPU = import torch; assert any(m.is_available() for m in (torch.cuda, torch.mps, torch.xpu))
test-gpu:
	@if $(PYTHON) -c '$(HAS_GPU)' 2>/dev/null; then \
	  WERROR=0 $(PYTHON) setup.py --quiet build_ext --inplace && \
	  $(PYTHON) tools/gpu_report.py $(REPORT); \
	else \
	  echo "$(PYTHON) has no torch that finds a GPU, so this runs on the simulated one."; \
	  $(MAKE) test-simulated QUICK=; \
	fi

# These run in build/, where Python finds the installed copy and not the one that was built in place.
QUICK = --quick
test-simulated: cuda-venv
	cd build && ../$(CUDA)/bin/python ../tools/gpu_report.py --simulated $(QUICK) $(abspath $(REPORT))

test-faults: cuda-venv
	cd build && ../$(CUDA)/bin/python ../tools/plant_faults.py

# torch's CUDA build, which is PyPI's on Linux.
cuda-venv:
	PIP_EXTRA_INDEX_URL= $(MAKE) VENV=$(CUDA) TORCH=2.14.1 $(CUDA)/.torch-2.14.1
	PATH="$(abspath $(CUDA))/bin:$$PATH" pip install --quiet --no-build-isolation '.[simulated]'

# The build is the compiler's share of the lint: it treats warnings as errors.
lint: build $(VENV)/.extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: $(VENV)/.extra-lint
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	@$(BIN)/clang-format -i $(CXX_FILES)

build: $(VENV)/.built

clean:
	rm -rf build $(VENV) *.egg-info torch_unimem/*.so

$(VENV)/.torch-$(TORCH):
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) 'pip>=24' 'setuptools>=77' ninja numpy 'torch==$(TORCH)'
	rm -f $(VENV)/.torch-*
	touch $@

$(VENV)/.built: $(VENV)/.torch-$(TORCH) pyproject.toml setup.py $(SOURCES)
	@echo "Compiling the extension; the first time takes a few minutes."
	$(PIP) --no-build-isolation --editable .
	touch $@

$(VENV)/.extra-%: pyproject.toml | $(VENV)/.built
	$(PIP) --no-build-isolation --editable '.[$*]'
	touch $@
