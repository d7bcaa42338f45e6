PYTHON ?= python3
PYTHON312 ?= python3.12
TORCH ?= torch==2.13.0

# The ends of the ranges in pyproject.toml. The S3 clients are pinned, or pip searches for many minutes.
OLDEST = torch==2.8.0 lightning==2.4.0 pytorch-lightning==2.4.0 lightning-utilities==0.15.0 numpy==1.26.4 \
	tqdm==4.66.0 zlib-ng==1.0.0 s3fs==2024.12.0 fsspec==2024.12.0 aiobotocore==2.26.0 boto3==1.41.5 botocore==1.41.5
S3 = s3fs==2026.9.0 fsspec==2026.9.0 aiobotocore==3.10.0 boto3==1.43.117 botocore==1.43.117
NEWEST = torch==2.16.0 lightning==2.6.6 torchao transformers $(S3)
TOOLS = einops flask flask-cors 'jsonargparse[signatures]' 'moto[s3]==5.2.7' omegaconf psutil pytest pytest-xdist safetensors torchdata
TRANSFORMER_ENGINE_PIN = transformer-engine==2.20.2
OLDER_TRANSFORMER_ENGINE_PIN = transformer-engine==2.11.0
TRANSFORMER_ENGINES = .venv/transformer-engine .venv/transformer-engine-2.11
TESTS ?= tests/test_contracts.py tests/test_compatibility.py tests/adapters/test_dtensor.py tests/plugin/test_fsdp1.py \
	tests/plugin/test_fabric.py tests/plugin/test_last.py

.PHONY: test lint test-main test-megatron test-slow test-gpu test-chaos test-stores test-megatron-newest test-nemo test-bridge test-versions test-oldest test-newest demo bench bench-stores

# Many tests wait for a timeout or a held-up writer, so it takes several runs side by side to keep two cores busy.
test: .venv/installed $(TRANSFORMER_ENGINES) .venv/litdata
	$(MAKE) --no-print-directory --jobs 3 --output-sync lint test-main test-megatron

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

test-main: .venv/installed $(TRANSFORMER_ENGINES) .venv/litdata
	.venv/bin/pytest --numprocesses 3 -m 'not slow'

test-megatron: .venv/installed $(TRANSFORMER_ENGINES)
	.venv/bin/pytest -m 'not slow' tests/megatron

# It installs nothing. PYTHON needs a CUDA torch, pytest and this package, and what needs another library skips.
test-gpu:
	$(PYTHON) -c 'import torch; assert torch.cuda.is_available(), "this Python sees no CUDA GPU"'
	$(PYTHON) -m pytest -m gpu tests/gpu
	$(PYTHON) -m benchmarks --parts A1

# This runs every sweep in full, and whatever else `make test` leaves out: the demo, the installs and a model download.
test-slow: .venv/installed $(TRANSFORMER_ENGINES) .venv/litdata
	.venv/bin/pytest --numprocesses 2 -m 'slow or sampled'
	.venv/bin/pytest --numprocesses 2 -m 'slow or sampled' tests/megatron

# 167 faults for each of three strategies and two modes. It mounts a tmpfs, and so needs root.
test-chaos: .venv/installed
	FAULTS=167 .venv/bin/pytest -rP --numprocesses 2 tests/plugin/test_chaos.py
	FAULTS=167 .venv/bin/pytest -rP --numprocesses 2 tests/megatron/test_chaos.py

# These two need micromamba and npm, which install the servers. Everything then runs on loopback.
test-stores: .venv-stores/installed .venv-stores/servers/ready
	STORE_SERVERS=.venv-stores/servers .venv-stores/bin/python -m pytest tests/stores

bench-stores: .venv-stores/installed .venv-stores/servers/ready
	STORE_SERVERS=.venv-stores/servers .venv-stores/bin/python -m benchmarks --parts uploads

# Releases after 0.16 need Python 3.12. An interpreter that has torch already spares the download.
# Transformer Engine is installed as for `make test`, and imports pydantic.
test-megatron-newest:
	$(PYTHON312) -m venv --system-site-packages .venv-megatron
	.venv-megatron/bin/pip install --quiet '$(TORCH)'
	.venv-megatron/bin/pip install --quiet --upgrade --editable '.[s3]' megatron-core pydantic triton $(S3) $(TOOLS)
	.venv-megatron/bin/pip install --quiet --no-deps --target .venv-megatron/transformer-engine $(TRANSFORMER_ENGINE_PIN)
	.venv-megatron/bin/pip install --quiet --no-deps --target .venv-megatron/transformer-engine-2.11 $(OLDER_TRANSFORMER_ENGINE_PIN)
	.venv-megatron/bin/pip show megatron-core | grep Version
	.venv-megatron/bin/python -m pytest --numprocesses 2 tests/megatron

test-nemo: .venv-nemo/installed
	.venv-nemo/bin/python -m pytest --numprocesses 2 tests/nemo

# It needs micromamba, and Linux on x86-64.
test-bridge: .venv-bridge/installed
	.venv-bridge/bin/python -m pytest tests/bridge

test-versions: test-oldest test-newest

# Each downloads gigabytes, unless PYTHON is an interpreter that has that torch already.
test-oldest: VERSIONS = $(OLDEST)
test-newest: VERSIONS = $(NEWEST)
test-oldest test-newest: test-%:
	$(PYTHON) -m venv --system-site-packages .venv-$*
	.venv-$*/bin/pip install --quiet --editable '.[s3]' $(VERSIONS) $(TOOLS) peft
	.venv-$*/bin/python -m pytest --numprocesses 2 $(TESTS)

demo: .venv-demo/installed
	.venv-demo/bin/python -m examples.demo

# It installs nothing either, and skips what needs a library that PYTHON lacks. The default is .venv's, if there is one.
ifeq ($(origin PYTHON),file)
bench: PYTHON := $(firstword $(wildcard .venv/bin/python) $(PYTHON))
endif
bench:
	$(PYTHON) -m benchmarks --chart docs/benchmarks.svg

# Only its Python half, and off the path: without its kernels it would break `import megatron.core`.
.venv/transformer-engine: | .venv/installed
	.venv/bin/pip install --quiet --no-deps --target $@ $(TRANSFORMER_ENGINE_PIN)

# This is the last release that megatron-core 0.16 allows.
.venv/transformer-engine-2.11: | .venv/installed
	.venv/bin/pip install --quiet --no-deps --target $@ $(OLDER_TRANSFORMER_ENGINE_PIN)

# It is not in the dev extra, since it asks for torchvision, which would replace torch. The tests need none of that.
.venv/litdata: | .venv/installed
	.venv/bin/pip install --quiet --no-deps litdata==0.2.78
	touch $@

.venv-stores/servers/ready: | .venv-stores/installed
	micromamba create --quiet --yes --prefix $(abspath $(@D))/seaweedfs --channel conda-forge seaweedfs=4.18
	npm install --no-audit --no-fund --prefix $(@D)/azurite azurite@3.35.0
	touch $@

# Bridge needs Python 3.12, for which conda-forge has a torch without CUDA. The last wheel is tagged for glibc 2.39, and
# works with older ones. Left to itself, pip would there take an old release that breaks `import megatron.core`.
.venv-bridge/installed: pyproject.toml tests/bridge/requirements.txt
	rm -rf $(@D)
	micromamba create --quiet --yes --prefix $(abspath $(@D)) --channel conda-forge python=3.12 pytorch-cpu=2.13 pip
	$(@D)/bin/pip install --quiet --no-deps --editable . --requirement tests/bridge/requirements.txt
	$(@D)/bin/pip install --quiet --no-deps --only-binary :all: --platform manylinux_2_39_x86_64 \
		--target $(@D)/lib/python3.12/site-packages nvidia-resiliency-ext==0.6.0
	touch $@

.venv/installed: PACKAGES = --editable '.[dev]'
.venv-demo/installed: PACKAGES = --editable '.[demo]'
.venv-stores/installed: PACKAGES = --editable '.[dev]' --requirement tests/stores/requirements.txt
.venv-nemo/installed: PACKAGES = --no-deps --editable . --requirement tests/nemo/requirements.txt
%/installed: pyproject.toml
	$(PYTHON) -m venv $*
	$*/bin/pip install --quiet '$(TORCH)'
	$*/bin/pip install --quiet $(PACKAGES)
	touch $@
