PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test quick-test lint llama

demo: .venv/.installed
	$(BIN)/splitaudit demo

test: .venv/.installed
	$(BIN)/pytest --numprocesses 2 --dist loadfile --no-loadscope-reorder

# The tests that run no audit of any size and start no server.
quick-test: .venv/.installed
	$(BIN)/pytest --numprocesses 2 tests/stats tests/capture tests/corpus tests/models

# The tests of llama.cpp are skipped until this has run. Its build is too slow for real models.
llama: .venv/.installed build/llama/.built
	$(BIN)/pip install --quiet build/llama/*.whl

build/llama/.built: .ci/llama.cmake
	CMAKE_ARGS="-DLLAVA_BUILD=OFF -DCMAKE_PROJECT_llama.cpp_INCLUDE=$(CURDIR)/.ci/llama.cmake" \
	    $(PYTHON) -m pip wheel --quiet --no-cache-dir --no-deps --wheel-dir build/llama llama-cpp-python==0.3.38
	touch $@

lint: .venv/.installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/.installed: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet torch==2.13.0
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@
