PYTHON ?= python3
TORCH ?= torch==2.13.0

.PHONY: test demo bench

test: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports
	.venv/bin/pytest

demo: .venv-demo/installed
	.venv-demo/bin/python -m examples.demo

bench: .venv/installed
	.venv/bin/python benchmarks/save_and_load.py

.venv/installed: EXTRA = dev
.venv-demo/installed: EXTRA = demo
%/installed: pyproject.toml
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet '$(TORCH)'
	$*/bin/pip install --quiet --editable '.[$(EXTRA)]'
	touch $@
