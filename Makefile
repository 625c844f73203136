# Each target installs what it lacks: Debian's packages, and for Python, a virtual environment.

BUILD := build/dev
VENV := .venv
PYTHON := $(VENV)/bin/python
EXAMPLE := examples/attention_block.ir --size tokens=256
CPP_FILES = $(shell find bench examples include src python tests -name '*.cpp' -o -name '*.c' -o -name '*.h')

SECONDS := 1200
SEED := 0
TORCH_VERSIONS := 2.11 2.13 newest
CROSS_TESTS := attention convolution elementwise fusion kernels operators pooling scatters sorting \
	special_functions
FORMATS := archive onnx safetensors npy

BUILD_PACKAGES := ccache clang-22 cmake g++ libcli11-dev libdlpack-dev libfmt-dev \
	libprotozero-dev libzip-dev libzstd-dev llvm-19-dev ninja-build nlohmann-json3-dev zlib1g-dev
# Built models are tested for AArch64 too, and on processors that lack their instructions.
CROSS_PACKAGES := qemu-user \
	$(if $(filter x86_64,$(shell uname -m)),gcc-aarch64-linux-gnu libc6-dev-arm64-cross)
TEST_PACKAGES := $(CROSS_PACKAGES) clang-format-22 clang-tidy-22 libgtest-dev llvm-19-tools python3-dev python3-venv
SANITIZER_PACKAGES := libclang-rt-22-dev libgtest-dev llvm-19-tools

# Python keeps what it compiles, since many tests start a process that imports PyTorch.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test bench docs architectures onnx-nodes opinfo nn-tables cross torch-versions \
	fuzz fuzz-python fuzz-parser fuzz-formats sanitize race lint format core build packages \
	test-packages sanitizer-packages wheel check-install
.NOTPARALLEL:

demo: core
	$(BUILD)/fuseline opt $(EXAMPLE)
	$(BUILD)/fuseline run $(EXAMPLE) --check
	$(BUILD)/fuseline bench $(EXAMPLE)

test: build lint
	ctest --test-dir $(BUILD) --output-on-failure
	$(PYTHON) -m pytest -q -n auto
	tools/build_site.sh $(PYTHON)

# These targets record their tables, from which `make docs` takes the manual's figures.
bench onnx-nodes opinfo nn-tables: export RESULTS := bench/results.json

bench: build
	$(PYTHON) -m pip install --quiet --group bench
	$(PYTHON) bench/race.py fused small models
	$(PYTHON) bench/race.py others --engines onnxruntime,openvino,fuseline
	$(PYTHON) bench/race.py resnet18 mobilenet_v2 minilm --engines onnxruntime,openvino,fuseline --batch 8
	$(PYTHON) bench/families.py
	$(PYTHON) bench/science.py
	$(PYTHON) bench/detectors.py
	$(PYTHON) bench/start.py
	$(PYTHON) bench/libraries.py
	test -d build/llama/bin || tools/build_llama.sh build/llama
	PATH="$(CURDIR)/build/llama/bin:$$PATH" $(PYTHON) bench/decode.py
	PATH="$(CURDIR)/build/llama/bin:$$PATH" $(PYTHON) bench/decode.py --large --rounds 3
	$(PYTHON) bench/precision.py
	$(PYTHON) bench/onnx_files.py published
	$(PYTHON) bench/scaling.py models
	$(BUILD)/bench/barrier
	$(PYTHON) bench/graph_passes.py --rounds 3
	$(PYTHON) bench/minifier.py early_operator middle_operator late_operator first_nan wrong_fusion
	$(PYTHON) bench/dynamic_sizes.py
	$(PYTHON) bench/control_flow.py
	$(PYTHON) bench/training.py
	$(PYTHON) bench/deploy.py --rounds 5
	$(PYTHON) bench/peak_memory.py

docs: build
	PYTHONPATH=tools:bench $(PYTHON) -m manual
	tools/build_site.sh $(PYTHON)

wheel: packages $(VENV)/ready
	$(PYTHON) -m pip install --quiet --group wheel
	rm -rf build/plain dist
	CC=clang-22 CXX=clang++-22 $(PYTHON) -m pip wheel . --no-deps --wheel-dir build/plain \
		-C build-dir=build/wheel -C cmake.define.FUSELINE_PORTABLE=ON
	PATH="$(CURDIR)/$(VENV)/bin:$$PATH" auditwheel repair build/plain/*.whl --wheel-dir dist \
		--plat manylinux_2_34_$(shell uname -m)

check-install: wheel
	$(PYTHON) tools/check_install.py dist/*.whl
	$(PYTHON) tools/check_install.py "git+file://$(CURDIR)"

architectures: build
	$(PYTHON) -m pip install --quiet --group bench
	$(PYTHON) tools/check_architectures.py

onnx-nodes: build
	$(PYTHON) tools/onnx_nodes.py

opinfo: build
	$(PYTHON) tools/opinfo.py --dtypes float32,float64,int64,bool,bfloat16,complex64,complex128

nn-tables: build
	$(PYTHON) tools/nn_tables.py
	$(PYTHON) tools/nn_tables.py --saved

fuzz: build
	PYTHONPATH=tools $(PYTHON) -m fuzz --seconds $(SECONDS) --seed $(SEED)

fuzz-python: build
	PYTHONPATH=tools $(PYTHON) -m fuzz_python --seconds $(SECONDS) --seed $(SEED)

# Nothing links against PyTorch, so one build serves all its releases.
torch-versions: build
	set -e; for version in $(TORCH_VERSIONS); do \
		python=build/torch-$$version/bin/python; \
		wanted=$$([ $$version = newest ] && echo torch || echo "torch==$$version.*"); \
		python3 -m venv build/torch-$$version; \
		$$python -m pip install --quiet 'pip>=25.1'; \
		$$python -m pip install --quiet --no-compile --upgrade --group pytest "$$wanted"; \
		$$python tools/link_checkout.py; \
		$$python -m pytest -q -n auto; \
	done

fuzz-parser: sanitizer-packages
	cmake --preset sanitize --log-level=WARNING
	cmake --build build/sanitize --target parser_fuzzer --parallel $(shell nproc)
	mkdir -p build/sanitize/corpus
	cp tests/ir/parser_fuzzer.seed tests/*/*.ir build/sanitize/corpus
	build/sanitize/tests/parser_fuzzer build/sanitize/corpus -dict=tests/ir/parser_fuzzer.dict \
		-max_total_time=$(SECONDS) -seed=$(SEED) -max_len=1000 -timeout=30 -artifact_prefix=build/sanitize/

fuzz-formats: build sanitizer-packages
	cmake --build $(BUILD) --target $(FORMATS:=_fuzzer) --parallel $(shell nproc)
	PYTHONPATH=tests/helpers:tools $(PYTHON) tests/formats/make_seeds.py build/corpus
	printf '%s\n' $(FORMATS) | xargs -P 0 -I @ env $(BUILD)/tests/@_fuzzer build/corpus/@ \
		-seed=$(SEED) -max_total_time=$(SECONDS) -timeout=30 -verbosity=0 -print_final_stats=1 -print_funcs=0 \
		-artifact_prefix=build/@-

cross: build
	FUSELINE_BUILT_FOR=aarch64-linux-gnu $(PYTHON) -m pytest -q -n auto \
		$(wildcard $(CROSS_TESTS:%=tests/*/test_%.py))

sanitize: sanitizer-packages
	cmake --preset sanitize --log-level=WARNING
	cmake --build build/sanitize --parallel $(shell nproc)
	ctest --test-dir build/sanitize --output-on-failure

race: sanitizer-packages
	cmake --preset race --log-level=WARNING
	cmake --build build/race --target runtime_tests --parallel $(shell nproc)
	build/race/tests/runtime_tests --gtest_brief=1 --gtest_repeat=10

lint: build
	@clang-format-22 --dry-run --Werror $(CPP_FILES)
	$(PYTHON) -m ruff format --check .
	$(PYTHON) -m ruff check .
	$(PYTHON) -m mypy
	$(PYTHON) tools/check_batches.py
	cmake --preset lint --log-level=WARNING
	cmake --build build/lint --target $$(ninja -C build/lint -t targets all | grep -o '^[^:]*\.pch')
	run-clang-tidy-22 -p build/lint -quiet -j $(shell nproc) '^$(CURDIR)/(bench|src|python|tests)/'

format: $(VENV)/ready
	@clang-format-22 -i $(CPP_FILES)
	$(PYTHON) -m ruff format .

core: packages
	cmake --preset core --log-level=WARNING
	cmake --build $(BUILD) --target fuseline_cli --parallel $(shell nproc)

build: packages $(VENV)/ready
	cmake --preset dev --log-level=WARNING
	cmake --build $(BUILD) --parallel $(shell nproc)
	$(PYTHON) -m compileall -q python/fuseline

packages:
	@tools/install_packages.sh $(BUILD_PACKAGES)

test-packages:
	@tools/install_packages.sh $(TEST_PACKAGES)

sanitizer-packages: packages
	@tools/install_packages.sh $(SANITIZER_PACKAGES)

$(VENV)/ready: pyproject.toml | test-packages
	python3 -m venv $(VENV)
	$(PYTHON) -m pip install --quiet 'pip>=25.1'
	$(PYTHON) -m pip install --quiet --no-compile --group test
	$(PYTHON) tools/link_checkout.py
	touch $@
