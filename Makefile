PYTHON ?= python3
PYTHON312 ?= python3.12
TORCH ?= torch==2.13.0

.PHONY: test test-gpu test-kills test-megatron-newest demo bench

test: .venv/installed .venv/transformer-engine
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports
	.venv/bin/pytest --numprocesses 2
	.venv/bin/pytest --numprocesses 2 tests/megatron

# Run it in an environment that has a CUDA torch, transformer-engine[pytorch] and this package's dev extra.
test-gpu:
	$(PYTHON) -c 'import torch; assert torch.cuda.is_available(), "this Python sees no CUDA GPU"'
	$(PYTHON) -m pytest -m gpu

test-kills: .venv/installed
	KILLS=500 .venv/bin/pytest --numprocesses 2 tests/plugin/test_kills.py -k random

# Releases after 0.16 need Python 3.12. An interpreter that has torch already spares the download.
test-megatron-newest:
	$(PYTHON312) -m venv --system-site-packages .venv-megatron
	.venv-megatron/bin/pip install --quiet '$(TORCH)'
	.venv-megatron/bin/pip install --quiet --upgrade --editable . megatron-core triton psutil pytest pytest-xdist
	.venv-megatron/bin/pip show megatron-core | grep Version
	.venv-megatron/bin/python -m pytest --numprocesses 2 tests/megatron

demo: .venv-demo/installed
	.venv-demo/bin/python -m examples.demo

bench: .venv/installed
	.venv/bin/pip install --quiet --editable '.[chart]'
	.venv/bin/python -m benchmarks --chart docs/benchmarks.svg

# Only its Python half, and off the path: without its kernels it would break `import megatron.core`.
.venv/transformer-engine: | .venv/installed
	.venv/bin/pip install --quiet --no-deps --target $@ transformer-engine==2.20.2

.venv/installed: EXTRA = dev
.venv-demo/installed: EXTRA = demo
%/installed: pyproject.toml
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet '$(TORCH)'
	$*/bin/pip install --quiet --editable '.[$(EXTRA)]'
	touch $@
