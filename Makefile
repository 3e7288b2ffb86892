# Every target sets up whatever it needs, in .venv and build/.
PYTHON ?= python3
BIN := .venv/bin
CPP = $(shell git ls-files '*.cpp' '*.h')

.PHONY: build demo test lint format benchmark clean

.venv/ready: requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements-dev.txt
	touch $@

.venv/installed: .venv/ready pyproject.toml
	$(BIN)/python scripts/build.py extension
	$(BIN)/pip install --quiet --no-build-isolation --no-deps --editable .
	touch $@

build/googletest:
	scripts/get_googletest.sh

build: .venv/installed
	$(BIN)/python scripts/build.py extension

demo: build
	$(BIN)/python examples/poisson_pinn.py

test: build build/googletest
	$(BIN)/python scripts/build.py tests
	build/anf_tests --gtest_brief=1
	ATEN_CPU_CAPABILITY=default build/anf_tests --gtest_brief=1 --gtest_filter='Kernel*'
	$(BIN)/python -m pytest -q

lint: .venv/ready build/googletest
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
