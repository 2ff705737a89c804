# Every target sets up what it needs: a .venv, torch and the extension.
NEWEST_TORCH := 2.16.0
ifeq ($(shell uname -s),Darwin)
# Older MPS kernels give wrong values. A universal Python would compile for x86-64 too.
TORCH ?= $(NEWEST_TORCH)
export ARCHFLAGS ?= -arch arm64
endif
TORCH ?= 2.13.0
# Left empty, it is the first that torch supports.
PYTHON ?=
ARGS ?=
REPORT ?= build/gpu-report.json
# For test-gpu and test-simulated: the seconds that the steps may take, and which of them to run.
DEADLINE ?= inf
ONLY ?=
CUDA_TORCH ?= 2.14.1
# For prebuilt and rehearse-gpu: the torch of the machine to be visited, and a venv that has it.
VISIT_TORCH ?= 2.11.0
VISIT ?= build/venv-visit-$(VISIT_TORCH)
# For wheel: the releases of torch to compile for. Left empty, it is all that are supported.
RELEASES ?=

VENV := .venv
VISION := build/venv-vision
CUDA := build/venv-cuda-$(CUDA_TORCH)
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
SOURCES = $(shell find csrc third_party -name '*.cpp' -o -name '*.h')
CXX_FILES = $(SOURCES) $(shell find tests -name '*.cpp' -o -name '*.h')

SYSTEM_PATH := $(PATH)
export PATH := $(abspath $(BIN)):$(PATH)
export WERROR ?= 0

.PHONY: bench test test-slow conformance test-ecosystem test-vision test-install sanitize check-macos
.PHONY: check-files test-programs test-newest newest-torch wheel visit-venv prebuilt rehearse-gpu
.PHONY: test-gpu test-simulated test-faults test-arm cuda-torch cuda-venv lint format build venv clean

bench: build
	$(BIN)/python -m torch_unimem bench transfer $(ARGS)

test: build $(VENV)/.extra-test
	$(BIN)/python -m pytest --numprocesses auto --dist worksteal -m 'not slow' $(ARGS)

test-slow: build $(VENV)/.extra-test
	$(BIN)/python -m pytest --numprocesses auto --dist worksteal -m slow $(ARGS)

conformance: build $(VENV)/.extra-conformance
	$(BIN)/python -m torch_unimem conformance $(ARGS)

test-ecosystem: build $(VENV)/.extra-ecosystem
	$(BIN)/python -m pytest --numprocesses auto --dist worksteal tests/ecosystem $(ARGS)

# torchvision needs its own torch, so this has a venv and an installed copy of its own.
test-vision:
	$(MAKE) VENV=$(VISION) TORCH=2.14.1 $(VISION)/.torch-2.14.1
	PATH="$(abspath $(VISION))/bin:$$PATH" pip install --quiet --no-build-isolation '.[vision]'
	$(VISION)/bin/pytest tests/vision $(ARGS)

test-install: build $(VENV)/.extra-test
	$(BIN)/python -m pytest tests/install $(ARGS)

# A Mac needs the newest torch. It runs in build/, as the simulated GPU's targets do.
NEWEST := build/venv-cuda-$(NEWEST_TORCH)
newest-torch:
	$(MAKE) cuda-torch CUDA_TORCH=$(NEWEST_TORCH)

test-newest: newest-torch
	PATH="$(abspath $(NEWEST))/bin:$$PATH" pip install --quiet --no-build-isolation '.[newest]'
	cd build && ../$(NEWEST)/bin/python -m pytest --numprocesses auto --dist worksteal -m 'not slow' \
	  $(addprefix ../tests/,bridge/test_bridge.py bridge/test_calls.py device moves/test_move.py \
	  moves/test_copy_on_write.py ops/test_training.py patches/test_like_the_cpu.py redirection stand_ins \
	  project/test_structure.py) $(ARGS)

WHEEL := $(abspath build/venv-wheel)/bin
wheel: export PATH := $(WHEEL):$(SYSTEM_PATH)
wheel:
	rm -rf build/wheel
	$(or $(PYTHON),python3) tools/make_venv.py build/venv-wheel $(NEWEST_TORCH) "$(PYTHON)"
	$(WHEEL)/python tools/build_binaries.py build/wheel/binaries $(RELEASES)
	BINARIES=$(abspath build/wheel/binaries) $(WHEEL)/python -m build --no-isolation --outdir build/wheel
ifeq ($(shell uname -s),Darwin)
	$(WHEEL)/python -m pip install --quiet delocate
	$(WHEEL)/delocate-wheel --ignore-missing-dependencies --wheel-dir dist build/wheel/*.whl
else
	$(WHEEL)/python -m pip install --quiet auditwheel patchelf
	$(WHEEL)/auditwheel repair --exclude 'libtorch*' --exclude libc10.so --exclude libshm.so \
	  --wheel-dir dist build/wheel/*.whl
endif

sanitize: build $(VENV)/.extra-test
	$(BIN)/python tools/sanitize.py $(ARGS)

check-macos: $(VENV)/.extra-macos-check
	$(BIN)/python tools/check_macos.py $(ARGS)

check-files: $(VENV)/.torch-$(TORCH)
	UNITY=0 $(BIN)/python setup.py --quiet build_ext --build-lib build/apart

test-arm: $(VENV)/.torch-$(TORCH)
	$(BIN)/python tools/emulate_arm.py $(ARGS)

# With a GPU it installs nothing: it builds in place, offline, against the torch that Python has.
# PREBUILT=1 takes the extension that is there. Without a GPU it runs on the simulated one.
STARTED := $(shell date +%s)
STEPS = --deadline $(DEADLINE) --only '$(ONLY)'
FIND_GPU = import torch; print(next(n for n in ("cuda", "xpu") if getattr(torch, n).is_available()))
GPU_PYTHON = $(or $(PYTHON),python3)
ifeq ($(shell uname -s),Darwin)
# Every Mac has its GPU, and the simulated one is for Linux.
test-gpu: build $(VENV)/.extra-test
	$(BIN)/python tools/gpu_report.py --engine mps --since $(STARTED) $(STEPS) $(REPORT)
else
test-gpu:
	@if engine=$(if $(REHEARSE),cuda,$$($(GPU_PYTHON) -c '$(FIND_GPU)' 2>/dev/null)); then \
	  $(GPU_PYTHON) tools/gpu_report.py --engine $$engine $(if $(PREBUILT),,--build) \
	    --rehearse '$(REHEARSE)' --since $(STARTED) $(STEPS) $(REPORT); \
	else \
	  echo "$(GPU_PYTHON) has no torch that finds a GPU, so this runs on the simulated one."; \
	  $(MAKE) test-simulated QUICK=; \
	fi
endif

# The software of a GPU machine that is to be visited, and the simulated GPU's headers. The package
# itself is not installed. What is built in place may replace .venv's extension, so its stamps go.
# The interpreter of torch 2.11's Triton fails on a later NumPy.
visit-venv:
	$(MAKE) cuda-torch CUDA=$(VISIT) CUDA_TORCH=$(VISIT_TORCH) PYTHON=$(or $(PYTHON),python3.12)
	PIP_EXTRA_INDEX_URL= $(VISIT)/bin/python -m pip install --quiet torch==$(VISIT_TORCH) \
	  accelerate hypothesis lightning nvidia-ml-py peft psutil pytest pytest-xdist rich scipy \
	  torchvision transformers wrapt 'numpy<2.4' 'nvidia-cuda-cccl==13.0.*' 'nvidia-cuda-crt==13.0.*'
	rm -f $(VENV)/.built-*

prebuilt: visit-venv
	PATH="$(abspath $(VISIT))/bin:$$PATH" python setup.py --quiet build_ext --inplace

rehearse-gpu: visit-venv
	rm -rf build/no-models
	HF_HOME=$(abspath build/no-models) HF_HUB_OFFLINE=1 \
	  $(MAKE) test-gpu PYTHON=$(abspath $(VISIT))/bin/python REHEARSE=$(or $(REHEARSE),discrete)

# These run in build/, where Python finds the installed copy and not the one that was built in place.
QUICK = --quick
test-simulated: cuda-venv
	cd build && ../$(CUDA)/bin/python ../tools/gpu_report.py --simulated $(QUICK) $(STEPS) $(abspath $(REPORT))

# It needs ffmpeg and espeak-ng. CHECKOUTS is a folder with the programs that are no packages.
test-programs: cuda-venv
	PATH="$(abspath $(CUDA))/bin:$$PATH" PIP_EXTRA_INDEX_URL= pip install --quiet --no-build-isolation '.[programs]'
	cd build && CHECKOUTS='$(abspath $(CHECKOUTS))' ../$(CUDA)/bin/pytest ../tests/programs $(ARGS)

test-faults: cuda-venv
	cd build && ../$(CUDA)/bin/python ../tools/plant_faults.py

# torch's CUDA build, which is PyPI's on Linux.
cuda-torch:
	PIP_EXTRA_INDEX_URL= $(MAKE) VENV=$(CUDA) TORCH=$(CUDA_TORCH) $(CUDA)/.torch-$(CUDA_TORCH)

cuda-venv: cuda-torch
	PATH="$(abspath $(CUDA))/bin:$$PATH" PIP_EXTRA_INDEX_URL= pip install --quiet --no-build-isolation '.[simulated]'

# The build is the compiler's share of the lint: it treats warnings as errors.
lint:
	$(MAKE) WERROR=1 build $(VENV)/.extra-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)

format: $(VENV)/.extra-lint
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .
	@$(BIN)/clang-format -i $(CXX_FILES)

build: $(VENV)/.built-$(WERROR)

clean:
	rm -rf build dist $(VENV) *.egg-info torch_unimem/*.so

# A venv that is made anew has lost its stamps, and this file is then newer than they were.
$(VENV)/pyvenv.cfg: venv
	@PATH="$(SYSTEM_PATH)" $(or $(PYTHON),python3) tools/make_venv.py $(VENV) $(TORCH) "$(PYTHON)"

$(VENV)/.torch-$(TORCH): $(VENV)/pyvenv.cfg
	$(PIP) 'pip>=24' 'setuptools>=77' ninja numpy 'torch==$(TORCH)'
	rm -f $(VENV)/.torch-*
	touch $@

$(VENV)/.built-$(WERROR): $(VENV)/.torch-$(TORCH) pyproject.toml setup.py $(SOURCES)
	@echo "Compiling the extension; the first time takes a few minutes."
	$(PIP) --no-build-isolation --editable .
	touch $@ $(VENV)/.built-0

$(VENV)/.extra-%: pyproject.toml $(VENV)/pyvenv.cfg | build
	$(PIP) --no-build-isolation --editable '.[$*]'
	touch $@
