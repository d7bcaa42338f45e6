PYTHON ?= python3
PYTHON312 ?= python3.12
TORCH ?= torch==2.13.0

.PHONY: test test-kills test-megatron-newest demo bench

test: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports
	.venv/bin/pytest --numprocesses 2
	.venv/bin/pytest --numprocesses 2 tests/megatron

test-kills: .venv/installed
	KILLS=500 .venv/bin/pytest --numprocesses 2 tests/plugin/test_kills.py -k random

# Releases after 0.16 need Python 3.12. An interpreter that has torch already spares the download.
test-megatron-newest:
	$(PYTHON312) -m venv --system-site-packages .venv-megatron
	.venv-megatron/bin/pip install --quiet '$(TORCH)'
	.venv-megatron/bin/pip install --quiet --upgrade --editable . megatron-core triton psutil pytest pytest-xdist
	.venv-megatron/bin/pip show megatron-core | grep Version
	.venv-megatron/bin/pytest --numprocesses 2 tests/megatron

demo: .venv-demo/installed
	.venv-demo/bin/python -m examples.demo

bench: .venv/installed
	.venv/bin/python benchmarks/save_and_load.py
	.venv/bin/python benchmarks/thread_or_spawn.py

.venv/installed: EXTRA = dev
.venv-demo/installed: EXTRA = demo
%/installed: pyproject.toml
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet '$(TORCH)'
	$*/bin/pip install --quiet --editable '.[$(EXTRA)]'
	touch $@
