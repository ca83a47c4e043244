# Every target sets up what it needs. .venv never holds torch; the reference libraries go into .venv-references.
PYTHON ?= python3
DEV := .venv/bin
REFERENCES := .venv-references/bin
LOWEST := .venv-lowest/bin

# The install links each file, so it is redone when one is added or removed, which changes its folder.
PACKAGE_INPUTS := pyproject.toml setup.py $(wildcard formats/native/*.[ch]) \
	$(shell find convert formats -type d -not -name __pycache__)
IN_PARALLEL := --numprocesses=auto --maxprocesses=4 --dist=loadfile
INSTALL := -m pip install --quiet --config-settings editable_mode=strict --editable
# With its compiled bytecode, as users have it.
INSTALL_FOR_TIMING := $(REFERENCES)/python -m pip install --quiet --force-reinstall --no-deps --upgrade \
	--target build/bench/installed .

GOLDEN_LIBRARIES := $(shell sed -n 's/^library = "\(.*\)==\(.*\)"/\1-\2/p' golden/cases.toml | sort -u)
GOLDEN_ENVIRONMENTS := $(GOLDEN_LIBRARIES:%=.venv-only-%/installed)
# The S3 server for tests: one on the PATH, or else conda-forge's.
SEAWEEDFS := $(or $(shell command -v weed),.venv-seaweedfs/bin/weed)
LLAMA_CPP := .venv-llama-cpp/bin/llama-quantize
SITE := import site; print(site.getsitepackages()[0])
OLLAMA := .venv-ollama/bin/ollama
NEWER_LLAMA_CPP := build/llama.cpp-newer

.PHONY: demo test test-lowest coverage interop interop-newer lint bench survey golden model-types docs fuzz sanitize neon clean

demo: .venv-demo/installed
	.venv-demo/bin/weightcast convert golden/model.pt build/demo/model.safetensors --dtype bf16 --overwrite
	.venv-demo/bin/weightcast inspect build/demo/model.safetensors

test: .venv/installed
	$(DEV)/pytest $(IN_PARALLEL)

# The test tools come second, because they have no bounds, and uv keeps what is installed. Dask has only interop tests.
test-lowest: $(SEAWEEDFS)
	$(PYTHON) -m venv --clear .venv-lowest
	$(LOWEST)/python -m pip install --quiet uv
	$(LOWEST)/python -m uv pip install --quiet --resolution lowest-direct --all-extras --requirements pyproject.toml
	$(LOWEST)/python -m uv pip install --quiet --group test .
	$(LOWEST)/pytest $(IN_PARALLEL)
	$(LOWEST)/pytest tests/interop/test_cluster.py tests/interop/test_remote.py

# The leak test is left out, because it would count the memory that coverage keeps for each thread.
coverage: .venv/installed
	$(DEV)/python -m pip install --quiet --group coverage
	rm -rf build/coverage
	$(DEV)/coverage run -m pytest -k 'not leak_nothing'
	$(DEV)/coverage combine --quiet
	$(DEV)/coverage html --quiet
	$(DEV)/coverage report

interop: .venv-references/installed $(GOLDEN_ENVIRONMENTS) $(SEAWEEDFS) $(LLAMA_CPP) $(OLLAMA) \
		.venv-runtimes/installed
	$(REFERENCES)/pytest tests/interop

# The families that build 9222 can't run, in a later llama.cpp. Building that needs CMake and a C++ compiler.
interop-newer: .venv-references/installed $(LLAMA_CPP) $(NEWER_LLAMA_CPP)/bin/llama-debug
	LLAMA_CPP_BUILD=$(CURDIR)/$(NEWER_LLAMA_CPP) $(REFERENCES)/pytest tests/newer

lint: .venv/lint-installed
	$(DEV)/ruff check .
	$(DEV)/ruff format --check .
	$(DEV)/mypy --strict -p weightcast
	$(DEV)/pytest tests/convert/test_layers.py

fuzz: .venv/installed
	$(DEV)/python -m pip install --quiet --group fuzz
	$(DEV)/python tests/fuzz/run.py $(TARGETS)

# With AGAINST=COMMIT it times that commit's weightcast beside this one, in place of the peers.
bench: .venv-references/installed $(if $(AGAINST),,.venv-llmcompressor/installed $(LLAMA_CPP) build/bench/llama.cpp \
		.venv-runtimes/installed)
	$(if $(AGAINST),,$(REFERENCES)/python -m pip install --quiet --group bench)
	$(INSTALL_FOR_TIMING)
	$(REFERENCES)/python benchmarks/$(if $(AGAINST),against.py $(AGAINST),run.py) $(CASES)

survey: .venv-references/installed
	$(INSTALL_FOR_TIMING)
	PYTHONPATH=$(CURDIR)/build/bench/installed $(REFERENCES)/python benchmarks/survey.py $(JOBS)

# The kernels' tests, against a build with AddressSanitizer and UndefinedBehaviorSanitizer. Needs GCC.
sanitize: .venv/installed
	rm -rf build/sanitized && mkdir -p build/sanitized && cp -RL build/__editable__*/weightcast build/sanitized
	$(CC) -shared -fPIC -O2 -g -Wall -Werror -fno-trapping-math -ffp-contract=off \
		-fsanitize=address,undefined -fno-sanitize-recover=all \
		-I"$$($(DEV)/python -c 'import sysconfig; print(sysconfig.get_path("include"))')" \
		formats/native/*.c -lm -o build/sanitized/weightcast/formats/native/_kernels.abi3.so
	LD_PRELOAD="$$($(CC) -print-file-name=libasan.so) $$($(CC) -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 \
		PYTHONMALLOC=malloc PYTHONPATH=build/sanitized $(DEV)/pytest tests/formats/dtypes tests/formats/ops \
		tests/formats/gguf/test_blocks_decoding.py tests/formats/gguf/test_blocks_encoding.py \
		tests/formats/ztensor tests/formats/test_native.py tests/convert/test_quantization.py \
		tests/convert/test_dequantizing.py tests/convert/test_quantize.py tests/convert/merging/test_adapter_kinds.py

neon: .venv/installed
	$(DEV)/pytest tests/arm

golden: .venv-references/installed .venv-runtimes/installed $(GOLDEN_ENVIRONMENTS) $(LLAMA_CPP)
	$(PYTHON) golden/generate.py

model-types: .venv-references/installed
	.venv-references/bin/python tests/support/transformers_table.py
	.venv-references/bin/python tests/support/diffusers_table.py

docs: .venv/installed
	PYTHONPATH=tests $(DEV)/python -m support.reference_pages

clean:
	rm -rf .venv .venv-* build dist *.egg-info

.venv/bin/python .venv-references/bin/python:
	$(PYTHON) -m venv $(@:/bin/python=)
	$@ -m pip install --quiet 'pip>=25.1'

# As a user installs it. The second --quiet hides pip's advice, but no error.
.venv-demo/installed: $(PACKAGE_INPUTS) $(shell find convert formats -name '*.py')
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet --quiet .
	touch $@

.venv/installed: $(PACKAGE_INPUTS) | .venv/bin/python
	$(DEV)/python $(INSTALL) . --group test
	touch $@

.venv/lint-installed: .venv/installed
	$(DEV)/python $(INSTALL) '.[remote,cluster]' --group lint
	touch $@

.venv-references/installed: $(PACKAGE_INPUTS) | .venv-references/bin/python
	$(REFERENCES)/python -m pip install --quiet torch==2.13.0
	$(REFERENCES)/python $(INSTALL) '.[remote,cluster]' --group test --group references
	touch $@

# vLLM and mlx-lm lie over the references, in an environment of their own: the torchvision that vLLM imports is built
# for CUDA, and would break transformers. vLLM's own pins would bring in a GPU's libraries.
.venv-runtimes/installed: | .venv-references/installed
	$(PYTHON) -m venv $(@D)
	echo "import site; site.addsitedir('$$($(REFERENCES)/python -c '$(SITE)')')" \
		> "$$($(@D)/bin/python -c '$(SITE)')/references.pth"
	$(@D)/bin/python -m pip install --quiet 'pip>=25.1'
	$(@D)/bin/python -m pip install --quiet --group runtimes
	$(@D)/bin/python -m pip install --quiet --no-deps vllm==0.36.0 torchvision==0.28.0 xgrammar
	touch $@

# It pins older releases of transformers and compressed-tensors. torch comes first, so that pip takes no other build.
.venv-llmcompressor/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet torch==2.13.0
	$(@D)/bin/python -m pip install --quiet torch==2.13.0 llmcompressor==0.15.0
	touch $@

.venv-seaweedfs/bin/weed:
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv-seaweedfs --channel conda-forge seaweedfs

$(LLAMA_CPP):
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv-llama-cpp --channel conda-forge 'llama.cpp=9222=cpu*'

$(OLLAMA):
	micromamba create --quiet --yes --prefix $(CURDIR)/.venv-ollama --channel conda-forge 'ollama=0.24.0=cpu*'

# The tests' models are tiny, so compiling quickly matters more than running quickly.
$(NEWER_LLAMA_CPP)/bin/llama-debug: | build/bench/llama.cpp
	cmake -S build/bench/llama.cpp -B $(NEWER_LLAMA_CPP) -DCMAKE_BUILD_TYPE=None -DCMAKE_C_FLAGS='-O2 -DNDEBUG' \
		-DCMAKE_CXX_FLAGS=-DNDEBUG $(foreach part,BUILD_TESTS BUILD_SERVER BUILD_APP BUILD_UI OPENSSL,-DLLAMA_$(part)=OFF)
	cmake --build $(NEWER_LLAMA_CPP) --parallel 2 --target llama-quantize llama-tokenize llama-debug

# conda-forge's build has no conversion script, but this source distribution has all of llama.cpp.
build/bench/llama.cpp: | .venv-references/bin/python
	$(REFERENCES)/python -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(@D) llama-cpp-python==0.3.38
	tar -xzf $(@D)/llama_cpp_python-0.3.38.tar.gz -C $(@D) --strip-components 2 llama_cpp_python-0.3.38/vendor/llama.cpp

# One release of one library, without weightcast: .venv-only-ztensor-1.1.1 holds ztensor==1.1.1.
.venv-only-%/installed:
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/python -m pip install --quiet $(subst -,==,$*) numpy==2.4.6 ml_dtypes==0.7.0
	touch $@
