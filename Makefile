PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed
BUILDER ?= docker
CLUSTERS ?= 3
IMAGE ?= podtrain:$(shell sed -n 's/^VERSION = "\(.*\)"/\1/p' train_entry/pod_contract.py)

export AWS_EC2_METADATA_DISABLED := true
export HF_HUB_DISABLE_TELEMETRY := 1

.PHONY: install cluster-tools demo test test-cluster test-long bench gpu-check gpu-coverage lint pins manifests image test-image

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@

demo: install
	$(BIN)/python examples/docstrings.py runs/data/docstrings.csv
	$(BIN)/podtrain run examples/docstrings.yaml --procs 2
	$(BIN)/podtrain render examples/docstrings.yaml --set output=s3://my-bucket/docstrings \
		--set data.train=s3://my-bucket/docstrings.csv > runs/docstrings-job.yaml
	@head -n 12 runs/docstrings-job.yaml
	@echo "... The whole PyTorchJob is in runs/docstrings-job.yaml."
	$(BIN)/podtrain evaluate runs/docstrings

test: install
	$(BIN)/pytest -m "not cluster and not long" --ignore tests/cluster --numprocesses 2 --dist loadfile --durations 10

cluster-tools:
	tests/cluster/install

test-cluster: install cluster-tools
	PODTRAIN_TEST_CLUSTERS=$(CLUSTERS) tests/cluster/run --durations 10

# Every test, with those that are too slow for CI. Each command starts in a fresh interpreter.
test-long: install cluster-tools gpu-check
	tests/install-ollama
	PODTRAIN_TEST_FORK=0 $(BIN)/pytest -m "not cluster" --ignore tests/cluster --numprocesses 2 --dist loadfile
	tests/cluster/run -m cluster
	PODTRAIN_TEST_IPV6=1 tests/cluster/run -m cluster tests/cluster/network/test_pod_networks.py

bench: install
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[bench]"
	$(BIN)/python -m benchmarks.speed $(BENCH)

# Installs nothing, so that it works offline. It takes PYTHON if that is given or there is no .venv.
gpu-check:
	$(or $(if $(filter file,$(origin PYTHON)),$(wildcard $(BIN)/python)),$(PYTHON)) -m benchmarks.gpu_check $(CHECK)

# Fails if a line that only CUDA reaches neither runs on the simulated GPU nor is listed in docs/testing.md.
gpu-coverage: install
	$(BIN)/python -m tests.support.gpu.cuda_coverage

# The dashboard and manifests/. Needs helm, on PATH or from tests/cluster/install.
manifests: install
	PATH="$$PATH:$${PODTRAIN_TOOLS:-$(CURDIR)/.tools}/bin" $(BIN)/python -m deploy

image:
	$(BUILDER) build --tag $(IMAGE) $(IMAGE_FLAGS) \
		$(foreach name,BASE_IMAGE TORCH_INDEX_URL EXTRAS,$(if $($(name)),--build-arg '$(name)=$($(name))')) .

test-image: install
	tests/cluster/install buildah debootstrap
	tests/image/run

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

# Pins what .venv holds now. The local part of torch's version is left out, so that any build of it will do.
pins:
	$(BIN)/pip freeze --all --exclude-editable --exclude pip | sed 's/+.*//' > constraints.txt
