PYTHON ?= python3
BIN := .venv/bin
HELM ?= helm
FAULTS ?= 2000
# Compiling every file of every package takes minutes, and few of them are ever imported.
INSTALL = -m pip install --quiet --no-compile
PIP = $(INSTALL) --constraint constraints.txt
PYTEST := -m pytest -q -n 3 --dist worksteal \
	$(addprefix --ignore tests/,cluster libraries llm sandbox soak trainers peers)

# What Cython reads. After an edit of one of these, the next target compiles it again.
TYPED := $(basename $(shell find envshard envpod -name '*.pxd'))
DATA_PLANE := $(wildcard $(foreach suffix,.py .pyx .pxd,$(addsuffix $(suffix),$(TYPED))))

# The tests start hundreds of processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-uncompiled test-slow test-cluster test-soak test-libraries test-trainers test-peers \
	test-sandbox test-gvisor test-oldest lint soak fuzz \
	bench bench-cluster constraints

demo: .venv/.base
	$(BIN)/envshard run CartPole-v1 --shards 2 --envs 64

test: .venv/.dev
	$(BIN)/python $(PYTEST) -m 'not slow'

test-uncompiled: .venv/.dev
	ENVSHARD_NO_EXTENSIONS=1 $(BIN)/python $(PYTEST) -m 'not slow'

test-slow: .venv/.dev
	$(BIN)/python $(PYTEST) -m slow

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
	$(HELM) lint charts/envshard

soak: .venv/.dev
	$(BIN)/python -m tests.soak --faults $(FAULTS)

fuzz: .venv/.dev
	$(BIN)/python $(PIP) atheris
	hack/fuzz $(ONLY)

test-cluster: .venv/.dev .venv-trainers/.ready .venv-harbor/.harbor
	hack/test-cluster

test-soak: .venv/.dev
	$(BIN)/pytest -q tests/soak

# Torch's threads spin, which is many times slower on a busy machine.
test-trainers: export OMP_NUM_THREADS := 1
test-trainers: .venv-trainers/.ready .venv-llm/.skyrl
	.venv-trainers/bin/pytest -q tests/trainers
	.venv-llm/bin/pytest -q --timeout 600 tests/llm

test-libraries: .venv-libraries/.ready
	.venv-libraries/bin/pytest -q tests/libraries

test-peers: .venv-peers/.ready
	.venv-peers/bin/pytest -q --timeout 600 tests/peers

# It needs root, uidmap, skopeo, docker-registry, and the base image of `hack/cluster install`.
test-sandbox: .venv/.dev .venv-harbor/.harbor
	hack/confine $(BIN)/pytest -q -p no:cacheprovider tests/sandbox/confined
	hack/confine --masked-proc $(BIN)/pytest -q -p no:cacheprovider \
		$(addprefix tests/sandbox/confined/test_,hostile.py scoring.py background.py)
	hack/confine --no-range $(BIN)/pytest -q -p no:cacheprovider tests/sandbox/confined/no_range.py
	$(BIN)/pytest -q --timeout 600 tests/sandbox --ignore tests/sandbox/confined

# The same, with a masked /proc as in a pod. It also needs runsc, tmux and PostgreSQL 15.
test-gvisor: ON_GVISOR := env SANDBOX_RUNTIME=gvisor $(BIN)/pytest -q -p no:cacheprovider
test-gvisor: .venv/.dev
	hack/confine --masked-proc $(ON_GVISOR) tests/sandbox/confined
	hack/confine --no-range $(ON_GVISOR) tests/sandbox/confined/no_range.py

# The lowest version of each dependency that pyproject.toml allows.
test-oldest:
	$(PYTHON) -m venv --clear .venv-oldest
	.venv-oldest/bin/python -m pip install --quiet --editable . --requirement requirements/dev.txt \
		$$(sed -n '/^dependencies/,/^]/s/ *"\(.*\)>=\([^,"]*\).*/\1==\2/p' pyproject.toml)
	.venv-oldest/bin/python $(PYTEST) -m 'not slow' --ignore tests/operator

bench: .venv-peers/.bench
	.venv-peers/bin/python -m benchmarks $(ONLY)

bench-cluster: .venv/.dev
	hack/test-cluster bench

constraints:
	$(PYTHON) -m venv --clear .venv
	$(BIN)/python -m pip install --quiet --editable '.[operator]' --requirement requirements/dev.txt
	(echo '# The versions that the tests and the image use. Made by `make constraints`.'; \
		$(BIN)/python -m pip freeze --exclude-editable) >constraints.txt

.venv/.base: pyproject.toml constraints.txt $(DATA_PLANE)
	$(PYTHON) -m venv .venv
	$(BIN)/python $(PIP) --editable .
	touch $@

.venv/.dev: .venv/.base requirements/dev.txt
	$(BIN)/python $(PIP) --editable '.[operator]' --requirement requirements/dev.txt
	touch $@

# Trainers and peers bring hundreds of packages and pins of their own, so they are kept apart.
.venv-%/.ready: pyproject.toml $(DATA_PLANE) requirements/%.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python $(INSTALL) --editable . --requirement requirements/$*.txt
	touch $@

# The tests need only its config, dataset and generator, and its pins conflict with verl's.
.venv-llm/.skyrl: .venv-llm/.ready
	.venv-llm/bin/python $(INSTALL) --no-deps skyrl==0.3.0
	touch $@

# Harbor needs a later Python than the other tests use. Compiling for it would take minutes.
.venv-harbor/.harbor: pyproject.toml
	[ -x $(@D)/bin/python ] || micromamba create -y -q -p $(CURDIR)/$(@D) -c conda-forge python=3.12 pip
	ENVSHARD_NO_EXTENSIONS=1 $(@D)/bin/python $(INSTALL) --editable . harbor==0.26.* mini-swe-agent==2.4.*
	touch $@

.venv-peers/.bench: .venv-peers/.ready requirements/bench.txt
	.venv-peers/bin/python $(INSTALL) --requirement requirements/bench.txt
	touch $@
