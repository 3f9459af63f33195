PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/installed

# Tests start hundreds of commands, each of which would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: help install demo test test-rewrite test-long test-model lint chaos daemon-jar test-kafka test-integration test-aws profile-argument bench deb lock java browser

help: ## List the targets
	@sed -n 's/^\([a-z-]*\):.*## /\1\t/p' Makefile | expand -t 18

$(INSTALLED): pyproject.toml requirements.lock
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --disable-pip-version-check uv
	$(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python -r requirements.lock -e .
	touch $@

install: $(INSTALLED) ## Install into .venv, with every extra and the development tools

java:
	@scripts/need java openjdk-25-jre-headless

browser:
	@scripts/need chromium chromium

demo: $(INSTALLED) ## Record, search, replay and analyze a stream on a local AWS
	@scripts/need java openjdk-25-jre-headless || true
	$(BIN)/kinesis-vcr demo

test: $(INSTALLED) java browser ## Run the tests
	$(BIN)/pytest -n 3 --dist worksteal

test-rewrite: $(INSTALLED) ## Kill and interleave compact and erase on 100 times as many seeds, and run them on Dask
	REWRITE_CASES=100 $(BIN)/pytest -n 3 -m '' tests/archive/test_rewrite_properties.py tests/cli/test_compact.py

test-long: $(INSTALLED) java ## Run the slowest tests that have no target of their own
	$(BIN)/pytest -n 3 -m long tests/record tests/live tests/hotspots tests/docs

test-model: $(INSTALLED) ## Check coverage against a model of the stream, for 10,000 random histories
	MODEL_SEEDS=0:10000 $(BIN)/pytest -q -n 3 tests/model_check

lint: $(INSTALLED) ## Check style, types and the import order
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

chaos: $(INSTALLED) java ## Inject 200 faults into two recorders; CHAOS_SEED=N picks other ones
	$(BIN)/pytest -s -q -m long tests/chaos

daemon-jar: $(INSTALLED) ## Compile daemon/RecorderDaemon.java to properties/recorder-daemon.jar; needs a JDK
	daemon/build $(BIN)/python properties/recorder-daemon.jar

bench: $(INSTALLED) java ## Measure every command; docs/performance.md says how to run one part
	@scripts/need mvn maven
	$(BIN)/python -m benchmarks

deb: ## Build the Debian package in dist/
	deploy/debian/build

test-kafka: $(INSTALLED) java ## Test against a real Apache Kafka broker
	@scripts/need mvn maven
	$(BIN)/pytest -m long tests/schemas

test-integration: $(INSTALLED) java ## Test against third-party servers on loopback; see docs/testing.md
	@scripts/need mvn maven
	$(BIN)/pytest -m integration tests/integration

# A PROFILE variable from the environment does not count: the target creates billed resources.
profile-argument:
	@test "$(origin PROFILE)" = "command line" && test -n "$$PROFILE" || \
		{ echo "Name the AWS profile to create resources in: make test-aws PROFILE=name" >&2; exit 2; }

test-aws: profile-argument $(INSTALLED) java ## Record, verify and replay in the AWS account of PROFILE=name
	$(BIN)/pytest -s -q --tb=short -m aws tests/aws --aws-profile="$$PROFILE"

lock: $(INSTALLED) ## Pin the dependencies in requirements.lock
	$(BIN)/uv pip compile --quiet pyproject.toml --all-extras --group dev --universal --no-header --no-annotate -o requirements.lock
