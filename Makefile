PYTHON ?= python3
VENV := .venv
BIN := $(VENV)/bin
SOURCES := setup.py csrc/module.cpp $(wildcard csrc/*/*.h)

.PHONY: demo test lint bench sanitize portable other-gpus other-tritons gpu gpu-sweep

demo: $(VENV)/built
	$(BIN)/stegfast demo

test: $(VENV)/built
	OMP_NUM_THREADS=2 OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -q -n auto $(ARGS)

lint: $(VENV)/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# All of it takes over an hour; ARGS='-k front-end' picks cases.
bench: $(VENV)/built
	$(BIN)/pip install -q -r benchmarks/requirements.txt
	THP_MEM_ALLOC_ENABLE=1 $(BIN)/pytest benchmarks --benchmark-columns=median,iqr $(ARGS)

# The kernels' tests under AddressSanitizer, on a copy of the package.
sanitize: $(VENV)/installed
	rm -rf build/asan && mkdir -p build/asan && cp -r stegfast tests benchmarks conftest.py pyproject.toml build/asan
	CFLAGS='$(ASAN)' CXXFLAGS='$(ASAN)' $(BIN)/python setup.py -q build_ext -f -b build/asan -t build/asan/objects
	cd build/asan && ASAN_OPTIONS=detect_leaks=0 \
	LD_PRELOAD="$$(g++ -print-file-name=libasan.so) $$(g++ -print-file-name=libstdc++.so)" \
	$(abspath $(BIN))/pytest -q -n auto $(addprefix tests/test_,$(addsuffix .py,front_end blocks embedding autocast models random_graphs)) -k 'not triton and not 200'
sanitize: ASAN := -fsanitize=address

# Needs clang++ and aarch64-linux-gnu-g++.
portable: $(VENV)/installed
	CC=clang CXX=clang++ $(BIN)/python setup.py -q build_ext -f -b build/clang -t build/clang/objects
	aarch64-linux-gnu-g++ -std=c++17 -O3 -Wno-psabi -fPIC -c csrc/module.cpp -o build/aarch64.o \
	-DSTEGFAST_MODULE=_baseline -DSTEGFAST_LANES=4 $$($(BIN)/python -m pybind11 --includes)

# `make test` compiles for sm_90 and gfx942 with the pinned Triton. These compile for older GPUs, and
# with the Tritons of torch 2.11 and 2.13. Each takes -j.
other-gpus: compile-for-sm_75 compile-for-sm_80
other-tritons: compile-with-3.6.0 compile-with-3.7.1

compile-for-%: $(VENV)/built
	$(BIN)/python -m tests.compile_triton $* $(ARGS)

compile-with-%: $(VENV)/built
	test -d $(VENV)/triton-$* || $(BIN)/pip install -q --no-deps --target $(VENV)/triton-$* triton==$*
	PYTHONPATH=$(VENV)/triton-$* $(BIN)/python -m tests.compile_triton sm_90 $(ARGS)

# These two use the machine's own Python and packages, and need neither a network nor the extension.
gpu:
	$(PYTHON) -m benchmarks.gpu $(ARGS)

gpu-sweep:
	$(PYTHON) -m benchmarks.tiles $(ARGS)

$(VENV)/installed: requirements-dev.txt
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install -q -r requirements-dev.txt
	touch $@

$(VENV)/built: $(VENV)/installed pyproject.toml $(SOURCES)
	$(BIN)/pip install -q --no-build-isolation --no-deps -e .
	touch $@
