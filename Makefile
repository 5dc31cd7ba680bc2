PYTHON ?= python3
BIN := .venv/bin
HELM ?= helm
PIP = -m pip install --quiet --constraint constraints.txt
SLOW := tests/cluster tests/trainers tests/peers tests/package

.PHONY: demo test lint soak fuzz test-cluster test-trainers test-peers test-package bench \
	bench-cluster constraints

demo: .venv/.base
	$(BIN)/envshard run CartPole-v1 --shards 2 --envs 64

test: .venv/.dev
	$(BIN)/pytest -q -n 3 $(addprefix --ignore ,$(SLOW))

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(HELM) lint charts/envshard

soak: .venv/.dev
	$(BIN)/python -m tests.soak

fuzz: .venv/.dev
	$(BIN)/python $(PIP) atheris
	$(BIN)/python -m tests.fuzz

test-cluster: .venv/.dev
	hack/test-cluster

test-trainers: .venv-trainers/.ready
	.venv-trainers/bin/pytest -q tests/trainers

test-peers: .venv-peers/.ready
	.venv-peers/bin/pytest -q tests/peers

test-package: .venv/.dev
	$(BIN)/pytest -q tests/package

bench: .venv-peers/.bench
	.venv-peers/bin/python -m benchmarks $(ONLY)

bench-cluster: .venv/.dev
	hack/test-cluster bench

constraints:
	$(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install --quiet --editable '.[operator]' --requirement requirements/dev.txt
	(echo '# The versions that the tests and the image use. Made by `make constraints`.'; \
		$(BIN)/python -m pip freeze --exclude-editable) >constraints.txt

.venv/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python $(PIP) --editable .
	touch $@

.venv/.dev: .venv/.base requirements/dev.txt
	$(BIN)/python $(PIP) --editable '.[operator]' --requirement requirements/dev.txt
	touch $@

# Trainers and peers bring hundreds of packages and pins of their own, so they are kept apart.
.venv-%/.ready: pyproject.toml requirements/%.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --editable . --requirement requirements/$*.txt
	touch $@

.venv-peers/.bench: .venv-peers/.ready requirements/bench.txt
	.venv-peers/bin/python -m pip install --quiet --requirement requirements/bench.txt
	touch $@
