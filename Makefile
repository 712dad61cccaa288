# Every target sets up what it needs in .venv.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
LOWEST := build/lowest
LHOTSE2 := build/lhotse2
TOKEN_PEERS := build/token-peers
DOCS_ENV := build/docs-env
PARALLEL := --numprocesses auto --maxprocesses 4
PYTEST := $(BIN)/python -m pytest $(PARALLEL)
BENCHMARKS ?= throughput training speech_tasks crops whisper_features text_tasks token_throughput token_scale remote packing batching startup indexing scale soak regression tool_memory picture
KERNEL := setup.py $(wildcard tarred_datasets/audio/kernel/*.[ch])
COMPILED := $(KERNEL) tarred_datasets/formats/tokens/_scan.c
SANITIZE := -g -fsanitize=address,undefined -fno-sanitize-recover=all -fno-wrapv
FUZZER := clang -O1 $(SANITIZE) -fsanitize=fuzzer $(filter-out %/module.c,$(filter %.c,$(KERNEL)))

.PHONY: demo test test-slow test-forkserver test-lowest test-sanitized test-lhotse2 lint docs peers bench fuzz fuzz-kernel

demo: $(VENV)/.package
	$(BIN)/python examples/train_ctc.py

test: $(VENV)/.test
	$(PYTEST) -m "not slow" --dist worksteal

# Training, installs, servers and the heavy peers.
test-slow: $(VENV)/.test
	$(PYTEST) -m slow --dist loadfile

# The quick tests, with workers started as Python 3.14 starts them.
test-forkserver: $(VENV)/.test
	$(PYTEST) -m "not slow" --dist worksteal --forkserver

# The quick tests, in an environment of their own that has the oldest version of each dependency.
test-lowest: $(LOWEST)/.test
	$(LOWEST)/bin/python -m pytest $(PARALLEL) -m "not slow" --dist worksteal

# The comparisons with Lhotse, against its version 2.
test-lhotse2: $(LHOTSE2)/.installed
	PYTHONPATH=$(LHOTSE2) $(BIN)/python -m pytest tests/catalogs/test_lhotse_peer.py

# The tests of compiled code, on a copy of the package that is built with ASan and UBSan. Python itself frees little at exit.
test-sanitized: $(VENV)/.test
	rm -rf build/sanitized
	CC=gcc CFLAGS="$(SANITIZE) -Wall -Werror" \
		$(BIN)/python setup.py --quiet build --force --build-lib build/sanitized --build-temp build/sanitized-objects
	LD_PRELOAD="$$(gcc -print-file-name=libasan.so) $$(gcc -print-file-name=libstdc++.so)" ASAN_OPTIONS=detect_leaks=0 \
		PYTHONMALLOC=malloc PYTHONPATH=build/sanitized TARRED_REQUIRE_PEERS=1 \
		$(BIN)/pytest --capture=sys tests/audio/test_kernel.py tests/audio/test_flac.py tests/formats/test_shortcuts.py \
		-k "not (test_flac and without)"

lint: $(VENV)/.lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports --no-cache
	$(BIN)/mypy

# The site, in build/site. Any warning fails the build. Ruff, which lays out the signatures, is looked for in PATH.
docs: $(DOCS_ENV)/.installed
	PATH="$(abspath $(DOCS_ENV))/bin:$$PATH" mkdocs build --strict

# NeMo and the other heavy peers. Once they are installed, `make test-slow` runs the tests that need them.
peers: $(VENV)/.peers

bench: $(VENV)/.bench $(LHOTSE2)/.installed $(TOKEN_PEERS)/.installed
	$(BIN)/python benchmarks/corpora.py
	for name in $(BENCHMARKS); do $(BIN)/python benchmarks/$$name.py || exit; done

fuzz: $(VENV)/.fuzz
	for name in tar wav patterns npy pickle tokens megatron state kernel_files kernel_streams audio; do $(BIN)/python fuzz/run.py $$name 600 || exit; done

# The kernel against libsndfile, and against plain libopus. It needs clang with libFuzzer, and the libraries' headers.
fuzz-kernel:
	$(PYTHON) fuzz/flac_streams.py build/fuzz/kernel
	$(FUZZER) -Wl,--wrap=crc8,--wrap=crc16 fuzz/kernel.c -lsndfile -lz -o build/fuzz/kernel-fuzzer
	$(FUZZER) fuzz/opus.c -lopus -o build/fuzz/opus-fuzzer
	cd build/fuzz && ./kernel-fuzzer kernel -max_total_time=1800 -max_len=20000
	cd build/fuzz && ./opus-fuzzer -max_total_time=600 -max_len=2000 -len_control=0

$(VENV)/.package: pyproject.toml $(COMPILED)
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet 'pip>=25.1'
	rm -f tarred_datasets/audio/kernel/*.so tarred_datasets/formats/tokens/*.so  # A failed compile would leave them.
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.test $(VENV)/.lint $(VENV)/.peers $(VENV)/.fuzz: $(VENV)/.%: $(VENV)/.package
	$(BIN)/python -m pip install --quiet --group $*
	touch $@

$(VENV)/.bench: $(VENV)/.peers
	$(BIN)/python -m pip install --quiet --group bench
	touch $@

# NeMo pins Lhotse 1.33, so 2.0 gets a folder of its own. It finds its dependencies among NeMo's.
$(LHOTSE2)/.installed: $(VENV)/.peers
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(LHOTSE2) lhotse==2.0.0a7
	touch $@

# Mosaic Streaming pins old versions of NumPy and transformers, so it and LitData get only what NeMo has not brought.
$(TOKEN_PEERS)/.installed: $(VENV)/.peers
	$(BIN)/python -m pip install --quiet --no-deps --upgrade --target $(TOKEN_PEERS) \
		litdata==0.2.78 tifffile mosaicml-streaming==0.13.0 brotli catalogue cramjam python-snappy torchvision zstd
	touch $@

# pip takes many minutes to find the S3 packages that go with an old s3fs, so uv resolves this one.
$(LOWEST)/.test: pyproject.toml .ci/lowest.py
	$(PYTHON) -m venv --clear $(LOWEST)
	$(LOWEST)/bin/python -m pip install --quiet uv
	$(LOWEST)/bin/python .ci/lowest.py >$(LOWEST)/constraints.txt
	$(LOWEST)/bin/uv pip install --quiet --compile-bytecode --python $(LOWEST) \
		--constraints $(LOWEST)/constraints.txt --editable . --group test
	touch $@

# The reference is read from the source, so this environment has neither the package nor torch.
$(DOCS_ENV)/.installed: pyproject.toml
	test -x $(DOCS_ENV)/bin/python || $(PYTHON) -m venv $(DOCS_ENV)
	$(DOCS_ENV)/bin/python -m pip install --quiet 'pip>=25.1'
	$(DOCS_ENV)/bin/python -m pip install --quiet --group docs
	touch $@
