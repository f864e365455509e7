# Every target builds the environment it needs under .venvs/, from nothing but Python 3.11+.
# All paths are relative, because make cannot handle a space in one.

PYTHON ?= python3
ARGS ?=
# Processes for `test`; 0 runs it in one. Many tests wait, so it pays to have more than cores.
JOBS ?= 4
# The release that the tests are known to pass with.
TORCH ?= torch==2.13.0
# Modules are compiled when they are first imported, which halves the time to install.
unexport PYTHONDONTWRITEBYTECODE

PROTO := protos/shardwire_protos/v1/shardwire.proto
GENERATED := shardwire_protos/v1/shardwire_pb2.py shardwire_protos/v1/shardwire_pb2.pyi
PROTOC := .venvs/protos/bin/python -m grpc_tools.protoc -Iprotos
NATIVE := hatch_build.py $(wildcard core/shardwire_core/native/*.[ch])

# What pip installs into each environment.
install.demo := --editable .
install.test := --editable '.[test]'
install.all := --editable '.[test-all,lint]' $(TORCH)
install.bench := --editable '.[test-all,bench]' $(TORCH)
install.docs := --editable '.[docs]'
install.fuzz := --editable '.[fuzz]'
# OLMo-core's dependencies hold rich and huggingface-hub below what `all` needs.
install.olmo := --editable '.[olmo,test]' psutil $(TORCH)
# Mosaic holds numpy and transformers back. Both peers need torchvision, which picks its own torch.
install.loaders := --editable '.[s3,test]' psutil 'litdata>=0.2.76' 'mosaicml-streaming>=0.13' 'webdataset>=1'
install.deploy := --editable '.[test]' kubernetes-validate pyyaml
install.cross := hatchling 'ziglang==0.17.*'
# This generator's output runs on old and new protobuf alike; a later one's demands the newest.
install.protos := --only-binary :all: 'grpcio-tools==1.62.*'

.PHONY: help demo test test-all fork-stress bench lint format protos check-protos install-test clean
.PHONY: test-frameworks test-olmo seaweedfs fuzz check-python deploy-test deploy-tools image-test
.PHONY: docs azurite native-test simulate soak

help: ## List the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "make %-15s %s\n", $$1, $$2 }' Makefile

demo: .venvs/demo/ready ## Pack real files, serve them and read them from several workers
	.venvs/demo/bin/shardwire demo $(ARGS)

test: .venvs/test/ready ## Run the tests; ARGS goes to pytest
	.venvs/test/bin/python -m pytest -n $(JOBS) --dist worksteal $(ARGS)

test-all: test test-frameworks test-olmo ## Run those, and the tests against the heavy frameworks

test-frameworks: .venvs/all/ready seaweedfs azurite ## Run only the tests against the frameworks and stores
	.venvs/all/bin/python -m pytest tests/client/frameworks tests/server/storage/remote \
		tests/contract/remote tests/docs/test_tutorial.py $(ARGS)

test-olmo: .venvs/olmo/ready ## Run only the tests against OLMo-core
	.venvs/olmo/bin/python -m pytest tests/client/olmo $(ARGS)

simulate: .venvs/test/ready ## Read through 10,000 simulated faults; ARGS takes --seed or --replay
	PYTHONPATH=tests .venvs/test/bin/python -m simulation $(ARGS)

soak: .venvs/all/ready seaweedfs ## Train through half an hour of real faults; ARGS takes --minutes or --seed
	PYTHONPATH=tests .venvs/all/bin/python -m soak $(ARGS)

fork-stress: .venvs/test/ready ## Fork 10,000 times during traffic, half on each transport
	SHARDWIRE_TEST_FORKS=5000 .venvs/test/bin/python -m pytest --timeout=0 tests/system/test_fork.py $(ARGS)

native-test: .venvs/cross/ready .venvs/test/ready ## Compile the C for every system, and test it under sanitizers
	.venvs/cross/bin/python .ci/native-test.py .venvs/test/bin/python $(ARGS)

fuzz: .venvs/fuzz/ready ## Fuzz the parsers and the C; ARGS picks targets, or --seconds for each
	.venvs/fuzz/bin/python -m fuzz $(ARGS)

bench: .venvs/bench/ready .venvs/olmo/ready .venvs/loaders/ready seaweedfs ## Run the benchmarks; ARGS picks suites, or --quick
	@.venvs/bench/bin/python -m benchmarks --olmo-python .venvs/olmo/bin/python \
		--loaders-python .venvs/loaders/bin/python $(ARGS)

# It writes to standard error, because the output of `bench` is a document.
seaweedfs: ## Install the S3 server for tests and benchmarks, if micromamba is there
	@if [ -n "$$SHARDWIRE_TEST_WEED" ] || command -v weed >/dev/null || \
		[ -x .venvs/seaweedfs/bin/weed ]; then :; \
	elif command -v micromamba >/dev/null; then \
		rm -rf .venvs/seaweedfs && micromamba create --yes --quiet --prefix ./.venvs/seaweedfs \
			--override-channels --channel conda-forge 'seaweedfs>=4.18' >&2; \
	else \
		echo "Neither weed nor micromamba is on PATH, so what needs SeaweedFS cannot run." >&2; \
	fi

azurite: ## Install the Azure server for tests, if npm is there
	@if [ -n "$$SHARDWIRE_TEST_AZURITE" ] || command -v azurite-blob >/dev/null || \
		[ -x .venvs/azurite/node_modules/.bin/azurite-blob ]; then :; \
	elif command -v npm >/dev/null; then \
		rm -rf .venvs/azurite && mkdir -p .venvs/azurite && npm install --prefix .venvs/azurite \
			--no-package-lock --no-audit --no-fund --ignore-scripts --loglevel error azurite@3.35; \
	else \
		echo "Neither azurite-blob nor npm is on PATH, so what needs Azurite cannot run." >&2; \
	fi

deploy-test: .venvs/deploy/ready deploy-tools ## Check the Compose and Kubernetes files
	.venvs/deploy/bin/python -m pytest tests/system/deploy $(ARGS)

deploy-tools: ## Install docker-compose and kubectl for those checks, if micromamba is there
	@if PATH=".venvs/deploy-tools/bin:$$PATH" sh -c \
		'command -v docker-compose && command -v kubectl' >/dev/null; then :; \
	elif command -v micromamba >/dev/null; then \
		rm -rf .venvs/deploy-tools && micromamba create --yes --quiet \
			--prefix ./.venvs/deploy-tools --override-channels --channel conda-forge \
			docker-compose kubernetes-client; \
	else \
		echo "micromamba is not on PATH, so what needs docker-compose or kubectl may not run." >&2; \
	fi

image-test: .venvs/deploy/ready ## Build the image and read from it; BASE is an image or debootstrap
	BASE="$(BASE)" .venvs/deploy/bin/python -m pytest -s tests/system/deploy/check_image.py $(ARGS)

docs: .venvs/docs/ready ## Build the site in build/site; a broken link or anchor fails it
	PATH=".venvs/docs/bin:$$PATH" mkdocs build --strict $(ARGS)

lint: .venvs/all/ready ## Check style, types and the direction of imports
	.venvs/all/bin/ruff check .
	.venvs/all/bin/ruff format --check .
	.venvs/all/bin/mypy
	.venvs/all/bin/mypy --platform darwin --cache-dir .mypy_cache/darwin
	.venvs/all/bin/lint-imports --no-logo

format: .venvs/all/ready ## Sort imports and format the code
	.venvs/all/bin/ruff check --select I --fix .
	.venvs/all/bin/ruff format .

protos: .venvs/protos/ready ## Generate the protobuf code
	$(PROTOC) --python_out=protos --pyi_out=protos $(PROTO)

check-protos: .venvs/protos/ready ## Check that the generated code matches the .proto
	@rm -rf build/protos && mkdir -p build/protos
	$(PROTOC) --python_out=build/protos --pyi_out=build/protos $(PROTO)
	@for file in $(GENERATED); do \
		cmp -s protos/$$file build/protos/$$file || \
		{ echo "protos/$$file does not match the .proto. Run: make protos" >&2; exit 1; }; \
	done

install-test: check-python ## Run the demo from a built wheel and from a git URL
	bash .ci/install-test "$(PYTHON)"

clean: ## Remove environments, caches and build output
	rm -rf .venvs build dist .hypothesis .import_linter_cache .mypy_cache .pytest_cache .ruff_cache
	rm -f core/shardwire_core/native/*.so
	find . -name '.?*' -prune -o -name __pycache__ -prune -exec rm -rf {} +

# The marker is written last, so an interrupted install starts again. A change to the C alone keeps
# the packages, and installing again compiles it.
.venvs/%/ready: pyproject.toml $(NATIVE) | check-python
	$(if $(filter pyproject.toml,$?),"$(PYTHON)" -m venv --clear .venvs/$*)
	.venvs/$*/bin/python -m pip install --quiet --disable-pip-version-check --no-compile $(install.$*)
	@touch $@

check-python:
	@"$(PYTHON)" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null || { \
		found=$$("$(PYTHON)" --version 2>&1) || found="not installed"; \
		echo "shardwire needs Python 3.11 or newer, but $(PYTHON) is $$found." \
			"Name another, as in: make $(MAKECMDGOALS) PYTHON=python3.12" >&2; \
		exit 1; }
