# The daily jobs. Each one first installs what is missing and builds what is stale.
PYTHON ?= python3
BIN := .venv/bin
JOBS ?= $(shell nproc)
FUZZ_SECONDS ?= 15
# Without cached bytecode, every process that a test starts spends seconds compiling PyTorch.
unexport PYTHONDONTWRITEBYTECODE
CXX_FILES = $(shell git ls-files -co --exclude-standard '*.c' '*.h' '*.cpp' '*.cu' '*.cuh')

.PHONY: build demo test test-cpp test-python test-minio test-newest test-oldest tsan asan wheel package-check
.PHONY: frameworks test-frameworks test-torchtitan test-transformers-4 ptx ptx-check lint style types tidy format bench
.PHONY: gpu-sim gpu-sim-build gpu-rehearsal gpu-check offline-deps clean

.venv/.created: scripts/system-packages.sh
	scripts/system-packages.sh
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	touch $@

.venv/.ready: .venv/.created pyproject.toml requirements-dev.txt
	$(BIN)/pip install --quiet --no-compile -r requirements-dev.txt
	$(BIN)/pip install --quiet --no-compile --no-build-isolation --config-settings=wheel.cmake=false -e .
	touch $@

# Without the rest of .venv, so that `make style` need not wait for PyTorch.
.venv/.checkers: .venv/.created requirements-dev.txt
	scripts/system-packages.sh checkers
	$(BIN)/pip install --quiet $$(grep ^ruff requirements-dev.txt)
	touch $@

build/tsan/build.ninja build/asan/build.ninja: | .venv/.checkers
build/%/build.ninja: CMakePresets.json | .venv/.ready
	cmake --preset $*
	touch $@

build: .venv/.ready build/dev/build.ninja
	cmake --build build/dev -j $(JOBS)

demo: build
	scripts/demo.sh

test: test-cpp test-python

test-cpp: build
	build/dev/tests/cpp/tidemill_tests --gtest_brief=1

# A file's tests share its fixtures, so they stay in one process. PyTorch's idle threads must not spin.
test-python: build
	OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest -q --numprocesses=auto --maxprocesses=4 --dist=loadfile

# The Python tests with the newest and the oldest dependencies. ARGS goes to pytest.
test-newest test-oldest: test-%: build
	scripts/test-versions.sh $* $(ARGS)

# Exports, loaded by transformers 4.57. Its folder goes first on a subprocess's path, so PyTorch is shared.
test-transformers-4: build
	$(BIN)/uv pip install --quiet --python $(BIN)/python --target build/transformers-4 --no-deps \
	  transformers==4.57.6 tokenizers==0.22.2 huggingface-hub==0.36.2
	PYTHONPATH=tests/transformers_4 $(BIN)/pytest -q tests/transformers_4

# A folder apart, since Accelerate and PEFT import these libraries whenever they find them.
build/frameworks/.ready: requirements-frameworks.txt | .venv/.ready
	rm -rf build/frameworks
	$(BIN)/uv pip install --quiet --python $(BIN)/python --target build/frameworks --no-deps -r $<
	touch $@

frameworks: build build/frameworks/.ready

# The integrations with the libraries that .venv lacks, and on several ranks. ARGS goes to pytest.
test-frameworks: frameworks
	PYTHONPATH=$(CURDIR)/build/frameworks $(BIN)/pytest -q -m 'not gpu' -o testpaths=tests/frameworks $(ARGS)

# torchtitan needs a newer PyTorch than .venv has, so it borrows build/newest. ARGS goes to pytest.
test-torchtitan: build | $(filter test-newest,$(MAKECMDGOALS))
	scripts/test-torchtitan.sh $(ARGS)

# The S3 tests again, against a real server in place of moto.
test-minio: build
	scripts/minio.sh
	$(BIN)/pytest -q --minio tests/python/storage/test_s3.py tests/python/storage/test_s3_https.py

tsan: build/tsan/build.ninja
	cmake --build build/tsan -j $(JOBS)
	TSAN_OPTIONS=halt_on_error=1 build/tsan/tests/cpp/tidemill_tests --gtest_brief=1

# The C++ tests and then each fuzz target, under AddressSanitizer and UndefinedBehaviorSanitizer.
asan: build/asan/build.ninja
	cmake --build build/asan -j $(JOBS)
	build/asan/tests/cpp/tidemill_tests --gtest_brief=1
	cd build/asan && printf '%s\n' tests/cpp/*_fuzz | xargs -P $(JOBS) -I{} env {} \
	  -max_total_time=$(FUZZ_SECONDS) -timeout=10 -seed=1 -verbosity=0 -print_final_stats=1

wheel: .venv/.ready
	scripts/wheel.sh . dist

# `make package-check ARGS=--full` builds a wheel, the sdist and a git URL as users do.
package-check: build gpu-sim-build
	scripts/package-check.sh $(ARGS)

# The CUDA kernels ship as PTX. Run `make ptx` after changing them or a header that they include.
ptx:
	scripts/ptx.sh

ptx-check: .venv/.ready
	scripts/ptx.sh --check

lint: style types tidy

style: .venv/.checkers
	clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/ruff check
	$(BIN)/ruff format --check

# mypy reads the extension's stub, which is made from the built extension.
types: .venv/.ready build/dev/build.ninja
	cmake --build build/dev -j $(JOBS) --target core_stub
	$(BIN)/mypy

tidy: .venv/.ready .venv/.checkers
	scripts/tidy.sh

format: .venv/.checkers
	clang-format -i $(CXX_FILES)
	$(BIN)/ruff check --fix-only --quiet
	$(BIN)/ruff format --quiet

# `make bench BENCH=codec.cpu` runs one. ARGS goes to the benchmark.
BENCH ?= codec.cpu codec.differences codec.gpu checkpoint.saving checkpoint.ranks checkpoint.many_kept checkpoint.differences \
  checkpoint.convert frameworks.trainer frameworks.accelerate frameworks.deepspeed frameworks.lightning \
  frameworks.torchtitan \
  engine.adamw engine.cpu engine.objectives engine.ranks engine.lora engine.disk engine.traffic engine.memory \
  engine.plan engine.real_model engine.gpu engine.gpu_train
bench: frameworks
	$(BIN)/pip install --quiet -r requirements-bench.txt
	for name in $(BENCH); do case $$name in \
	  frameworks.torchtitan) scripts/test-torchtitan.sh bench $(ARGS) ;; \
	  frameworks.deepspeed) PYTHONPATH=$(CURDIR)/build/frameworks $(BIN)/python -m bench.$$name $(ARGS) ;; \
	  *) $(BIN)/python -m bench.$$name $(ARGS) ;; \
	esac || exit 1; done

# The GPU tests on a simulated GPU: see tests/gpu_sim/README.md. ARGS goes to pytest.
gpu-sim: build gpu-sim-build
	tests/gpu_sim/run build/dev/tests/cpp/tidemill_tests --gtest_brief=1 --gtest_filter='Device.*'
	tests/gpu_sim/run pytest -q -m gpu -o testpaths="tests/python tests/gpu_sim/tests" $(ARGS)

gpu-sim-build: build/gpu-sim/build.ninja
	cmake --build build/gpu-sim -j $(JOBS)

build/gpu-sim/build.ninja: | .venv/.ready
	cmake -S tests/gpu_sim -B build/gpu-sim -G Ninja -DPython_EXECUTABLE=$(CURDIR)/$(BIN)/python \
	  -DCMAKE_PROJECT_INCLUDE=$(CURDIR)/cmake/ccache.cmake

# Every stage of gpu-check on the simulated GPU, at small sizes.
gpu-rehearsal: build gpu-sim-build
	OUT=build/gpu-rehearsal tests/gpu_sim/run $(BIN)/python scripts/gpu_check.py --simulated $(STAGE)

# For a GPU host, with or without a network. `make gpu-check STAGE=codec` runs one part. See docs/gpu.md.
gpu-check:
	$(PYTHON) scripts/gpu_check.py $(STAGE)

offline-deps:
	scripts/system-packages.sh
	scripts/offline-deps.sh

clean:
	rm -rf build python/tidemill/_core*
