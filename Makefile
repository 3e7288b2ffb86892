# Every target sets up whatever it needs, in .venv and build/.
PYTHON ?= python3
BIN := .venv/bin
CPP = $(shell git ls-files '*.cpp' '*.h')

PYTEST = OMP_WAIT_POLICY=passive $(BIN)/python -m pytest -q -n auto --maxprocesses 4 --dist worksteal

.PHONY: build configure demo test test-all test-cpp test-operators sanitize lint format benchmark clean

.venv/ready: requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile -r requirements-dev.txt
	@# pip would take minutes, mostly on models that we never import. Some files need a newer Python.
	$(BIN)/python -m compileall -qq -j 0 -x '/(tests|transformers/models)/' .venv/lib || true
	touch $@

.venv/installed: .venv/ready pyproject.toml
	$(BIN)/python scripts/build.py extension
	$(BIN)/python -m pip install --quiet --no-build-isolation --no-deps --editable .
	touch $@

# The list has all that the tests import, which is far less than these packages ask for.
.venv/libraries: .venv/ready tests/cases/libraries.txt
	$(BIN)/python -m pip install --quiet --no-compile --no-deps -r tests/cases/libraries.txt
	touch $@

build/googletest:
	scripts/get_googletest.sh

build/editors: .venv/ready
	$(BIN)/python scripts/build.py --for-editors

build: .venv/installed
	$(BIN)/python scripts/build.py extension

demo: build
	$(BIN)/python examples/poisson_pinn.py

test-cpp: build build/googletest
	$(BIN)/python scripts/build.py anf_tests
	build/anf_tests --gtest_brief=1
	ATEN_CPU_CAPABILITY=default build/anf_tests --gtest_brief=1 --gtest_filter='Kernel*'
	! grep -sq avx512f /proc/cpuinfo || ATEN_CPU_CAPABILITY=avx2 build/anf_tests --gtest_brief=1 --gtest_filter='Kernel*'

test: test-cpp .venv/libraries
	$(PYTEST)

test-all: test-cpp .venv/libraries
	$(PYTEST) -m ''

# The operators' samples that `test` leaves out.
test-operators: build
	$(PYTEST) -m slow tests/transforms/test_rules_opinfo.py

# `sanitize` and `lint` may run side by side, so this is done once for both.
configure: .venv/ready build/googletest
	$(BIN)/python scripts/build.py build.ninja

sanitize: configure
	$(BIN)/python scripts/sanitize.py address

lint: configure
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	$(BIN)/python scripts/tidy.py

format: .venv/ready
	$(BIN)/ruff check --fix
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CPP)

benchmark: build
	cd benchmarks && ../$(BIN)/python run.py -s eager anf

clean:
	rm -rf build torch_anf/*.so .venv/installed
