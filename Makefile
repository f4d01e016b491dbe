PYTHON ?= python3
BIN := .venv/bin
VERSION := $(shell cat .python-version)
# Exits with 1 in an older Python.
IS_NEW_ENOUGH := -c 'import sys; sys.exit(sys.version_info < tuple(map(int, "$(VERSION)".split("."))))'

.PHONY: demo test lint test-wheel test-slow test-cuda rehearse always

demo: .venv/installed
	$(BIN)/python train_ddp.py --dataset demo --model HuggingFaceTB/SmolVLM-256M-Instruct --use-lora \
		--image-size 512 --epochs 2

test: .venv/installed-dev
	$(BIN)/pytest -q -n 2

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

test-wheel: .venv/installed-dev
	$(BIN)/pytest -q -m wheel

test-slow: .venv/installed-dev
	$(BIN)/pytest -q -s -m slow

test-cuda: .venv/installed-dev
	VLM_DDP_TEST_CUDA=1 $(BIN)/pytest -q -rs tests/test_cuda.py

# See "Versions" in docs/extending.md.
GPU_PYTHON ?= python3.12
rehearse: .venv-gpu/installed
	.venv-gpu/bin/python -m benchmarks.gpu --tiny --work benchmarks/.work/rehearsal

.venv-gpu/installed: requirements.txt
	$(GPU_PYTHON) -m venv --clear .venv-gpu
	.venv-gpu/bin/pip install -q torch==2.11.0 torchvision==0.26.0 numpy==2.5.2 \
		$$(grep -vE '^(#|torch|numpy)' requirements.txt) \
		pytest pytest-timeout pytest-xdist psutil hypothesis scipy trl
	touch $@

# A .venv that is missing, or that an older Python made, is made anew.
ifneq ($(shell $(BIN)/python $(IS_NEW_ENOUGH) 2>/dev/null && echo usable),usable)
.venv/pyvenv.cfg: always
	$(if $(shell $(PYTHON) $(IS_NEW_ENOUGH) 2>/dev/null && echo usable),,\
		$(error $(PYTHON) is not Python $(VERSION) or later. Install that, and run: make PYTHON=python$(VERSION)))
	$(PYTHON) -m venv --clear .venv
endif

.venv/installed: .venv/pyvenv.cfg requirements.txt
	$(BIN)/pip install -q -r requirements.txt
	touch $@

.venv/installed-dev: .venv/installed pyproject.toml
	$(BIN)/pip install -q -e '.[dev]'
	touch $@
