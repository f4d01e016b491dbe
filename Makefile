PYTHON ?= python3
BIN := .venv/bin
LOWEST := sed 's/>=/==/; s/,.*//'

.PHONY: demo test lint test-wheel test-lowest test-slow test-cuda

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

test-wheel: .venv/installed-dev .venv-lowest/installed
	$(BIN)/pytest -q -m wheel

test-lowest: .venv-lowest/installed
	.venv-lowest/bin/pip install -q $$(grep -E '^(qlora|video|tensorboard) =' pyproject.toml | cut -d'"' -f2 | $(LOWEST)) \
		$$($(LOWEST) requirements.txt) pytest pytest-xdist psutil hypothesis scipy
	.venv-lowest/bin/pip install -q --no-deps trl
	.venv-lowest/bin/pytest -q -n 2

test-slow: .venv/installed-dev
	$(BIN)/pytest -q -s -m slow

test-cuda: .venv/installed-dev
	VLM_DDP_TEST_CUDA=1 $(BIN)/pytest -q -rs tests/test_cuda.py

.venv/installed: requirements.txt
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -r requirements.txt
	touch $@

.venv/installed-dev: .venv/installed pyproject.toml
	$(BIN)/pip install -q -e '.[dev]'
	touch $@

.venv-lowest/installed: requirements.txt
	test -x .venv-lowest/bin/python || $(PYTHON) -m venv .venv-lowest
	.venv-lowest/bin/pip install -q $$($(LOWEST) requirements.txt) evaluate
	touch $@
