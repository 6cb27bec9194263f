# make demo    train a network with 2 workers; DATA=DIR uses Fashion-MNIST, ARGS=... goes to the script
# make test    run the tests, or one kind: test-go, test-c, test-python
# make test-frameworks   train with whole frameworks, which is slower; OLDER_TORCH=DIR installs and adds an older PyTorch
# make test-torch-suite   run torch's own distributed cases on gradwire and on Gloo; ARGS=--help lists the options
# make test-trainers   train under Hugging Face, Lightning, Ray and DeepSpeed, installed in TRAINERS; OLDER_TORCH adds TorchRec
# make test-sim   run the simulator's seeds, and check that it catches planted bugs
# make test-rdma   test the RDMA transport, on a device or else in an emulated guest
# make test-dist   install the packages in clean environments and use them; it takes OLDER_TORCH too
# make test-hosts   run jobs across network namespaces under ssh, mpirun, srun and Ray, which needs root
# make soak    run an elastic job under random faults for DURATION seconds (600), from SEED; it needs root
# make fuzz    run each Go fuzz target for DURATION seconds (5)
# make bench   compare with Gloo and MPI; ARGS=--help lists the sections
# make lint    check formatting, lints and types, or one language: lint-go, lint-python
# make lib     build libgradwire.so, which needs no Python; GRADWIRE_WITH_RDMA=1 requires RDMA, and 0 omits it
# make extension   also build the Python package's C extension, as `make lib` does where PYTHON has its headers
# make debug   build it with symbols; `make debug test` tests that build
# make dist    put the sdist and the manylinux wheels, for x86-64 and arm64, in dist/
# make install put the library, headers, pkg-config file and CMake package under PREFIX; it needs no Python either
#
# Each target sets up what it needs. Python packages go into VENV, which is made from PYTHON.

PYTHON ?= python3
VENV ?= .venv
TOOLS ?= build/bin
TRAINERS ?= build/trainers
GO ?= go
WORKERS ?= 2
PREFIX ?= /usr/local
LIBDIR ?= lib

GOLANGCI_LINT_VERSION := 2.15.0
GO_MODULE := $(shell sed -n 's/^module //p' go.mod)
GO_VERSION := $(shell sed -n 's/^go //p' go.mod)
VERSION := $(shell sed -n 's/^const Version = "\(.*\)"$$/\1/p' core/version.go)

SHELL := bash
.SHELLFLAGS := -euo pipefail -c
.DEFAULT_GOAL := lib
.DELETE_ON_ERROR:
.PHONY: lib extension debug install dist venv older-torch clean demo bench lint lint-go lint-python
.PHONY: test test-go test-c test-python test-frameworks test-hosts test-rdma test-dist test-sim
.PHONY: test-torch-suite test-trainers soak fuzz
.PHONY: check-go check-cc check-rdma check-python-headers new-settings

# Paths reach recipes through the environment, so that any character may be in them.
export VENV TOOLS TRAINERS OLDER_TORCH DATA PREFIX LIBDIR DESTDIR
VENV_PYTHON := "$$VENV/bin/python"

# ---- Build. setup.py runs `make extension`, so this is the only recipe. ----

LIBRARY_DIR := python/gradwire/lib
LIBRARY := $(LIBRARY_DIR)/libgradwire.so
SONAME := libgradwire.so.0
# Folders are listed too, so that removing a file rebuilds.
LIBRARY_SOURCES := Makefile go.mod go.sum include/gradwire.h \
	$(shell find capi core kvstore ! -name '*_test.go' ! -path '*/testdata/*' ! -path 'capi/packaging*')

RDMA_PROBE := $(CC) $(CGO_CPPFLAGS) $(CGO_CFLAGS) -fsyntax-only capi/packaging/rdma_probe.c
RDMA_REMEDY := install libibverbs-dev (Debian, Ubuntu) or rdma-core-devel (Fedora, RHEL, SUSE)
# "rdma" if the transport is to be built in, and otherwise empty.
GO_TAGS := $(if $(filter 0,$(GRADWIRE_WITH_RDMA)),,$(shell $(RDMA_PROBE) >/dev/null 2>&1 && echo rdma))

# It is exported so that the build which pip starts, for `make debug test`, is a debug one too.
ifneq ($(filter debug,$(MAKECMDGOALS)),)
export GRADWIRE_DEBUG := 1
endif

ifeq ($(GRADWIRE_DEBUG),1)
# Without -trimpath, a debugger finds the sources.
BUILD_FLAGS := '-gcflags=$(GO_MODULE)/...=-N -l'
STRIP_FLAGS :=
ifeq ($(SYMBOLIZER),1)
BUILD_FLAGS += -modfile=build/symbolizer/go.mod -overlay=capi/packaging/symbolizer-overlay.json
$(LIBRARY): build/symbolizer/go.mod
endif
else
BUILD_FLAGS := -trimpath
STRIP_FLAGS := -s -w
endif

# Go would preempt goroutines by sending their threads SIGURG, which belongs to the host. See capi/host.c.
RUNTIME_FLAGS := -X runtime.godebugDefault=asyncpreemptoff=1

# The library is rebuilt when these differ from the ones recorded beside it.
export LIBRARY_SETTINGS := $(strip tags=$(GO_TAGS) $(BUILD_FLAGS) \
	$(foreach name,CC GOARCH GOAMD64 GOARM64 CGO_CPPFLAGS CGO_CFLAGS CGO_LDFLAGS,$(name)=$($(name))))
ifneq ($(LIBRARY_SETTINGS),$(shell cat $(LIBRARY).settings 2>/dev/null))
$(LIBRARY): new-settings
endif

EXTENSION := $(LIBRARY_DIR)/extension.abi3.so
# The extension keeps to the stable ABI, so the headers of any Python from 3.10 on give the same result.
ifndef PYTHON_INCLUDE
PYTHON_INCLUDE := $(shell $(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("include"))' 2>/dev/null)
endif
export PYTHON_INCLUDE
EXTENSION_FLAGS := -Wall -Wextra -pthread -Iinclude -isystem "$$PYTHON_INCLUDE"
HAS_PYTHON_HEADERS := $(shell printf '\043include <Python.h>\n\043if PY_VERSION_HEX < 0x030A0000\n\043error\n\043endif\n' | \
	$(CC) -E -DPy_LIMITED_API=0x030A0000 -isystem '$(subst ','\'',$(PYTHON_INCLUDE))' -xc - >/dev/null 2>&1 && echo yes)

lib: check-rdma $(LIBRARY) $(LIBRARY_DIR)/$(SONAME) $(if $(HAS_PYTHON_HEADERS),$(EXTENSION))

extension: check-python-headers lib

debug: lib

# The rename leaves a running job's mapping intact. Go's cache does not look at headers outside a
# package, so their checksum goes into the flags, which it does look at. Go is looked for only
# when there is something to build, since `sudo make install` often has none on its PATH.
$(LIBRARY): $(LIBRARY_SOURCES) | check-rdma
	@$(MAKE) --no-print-directory check-go check-cc
	@echo "Building $@ $(if $(GO_TAGS),with,without) RDMA"
	@mkdir -p $(@D)
	@staging=$$(mktemp -d $(@D)/.build.XXXXXX); trap 'rm -rf "$$staging"' EXIT; \
	CGO_ENABLED=1 CGO_CPPFLAGS="$${CGO_CPPFLAGS:-} -DGW_HEADER_CHECKSUM=$$(cat include/*.h | cksum | cut -d' ' -f1)" \
	$(GO) build -tags=$(GO_TAGS) $(BUILD_FLAGS) -buildvcs=false -buildmode=c-shared -o "$$staging/$(@F)" \
		-ldflags "$(STRIP_FLAGS) $(RUNTIME_FLAGS) -extldflags '-Wl,-soname,$(SONAME) \"-Wl,--version-script=$$PWD/capi/exports.map\"'" ./capi; \
	mv -f "$$staging/$(@F)" $@; \
	printf '%s\n' "$$LIBRARY_SETTINGS" >$@.settings

# Unlike a RUNPATH, an RPATH comes before LD_LIBRARY_PATH, where another release of the library may be.
$(EXTENSION): $(wildcard python/extension/*) $(LIBRARY) | $(LIBRARY_DIR)/$(SONAME)
	@$(CC) -std=gnu11 $(if $(STRIP_FLAGS),-O2 -s,-g) $(EXTENSION_FLAGS) -shared -fPIC -fvisibility=hidden -o $@.$$$$ \
		python/extension/*.c -L$(LIBRARY_DIR) -lgradwire -Wl,--disable-new-dtags,-rpath,'$$ORIGIN'; \
	mv -f $@.$$$$ $@

# Only this copy requires the symbolizer, and only the overlay imports it, so `go mod tidy` sees neither.
build/symbolizer/go.mod: go.mod go.sum | check-go
	@mkdir -p $(@D)
	cp go.mod go.sum $(@D)
	$(GO) get -modfile=$@ github.com/ianlancetaylor/cgosymbolizer

$(LIBRARY_DIR)/$(SONAME): | $(LIBRARY)
	@ln -sfn $(notdir $(LIBRARY)) $@

# Programs ask the loader for the soname, and a wheel can hold no symlink of that name. A second copy would
# start a second Go runtime. So wheels get this empty library, which only depends on the libgradwire.so beside it.
# It follows the library, which may since have been built for another machine.
build/forwarder/$(SONAME): Makefile $(wildcard $(LIBRARY).settings)
	@mkdir -p $(@D)
	@$(CC) -shared -xc /dev/null -Wl,-soname,$(notdir $(LIBRARY)) -o $(@D)/placeholder.so
	@$(CC) -shared -Wl,--no-as-needed $(@D)/placeholder.so -Wl,--disable-new-dtags,-rpath,'$$ORIGIN' -o $@

install: lib
	@bash capi/packaging/install.sh $(LIBRARY) $(SONAME) $(VERSION)

dist: check-go check-cc check-rdma
	@PYTHON=$(PYTHON) bash capi/packaging/dist.sh "$$TOOLS/packaging"

# An older Go fetches the release that go.mod names. If it cannot, its own version is the one to report.
check-go:
	@found=$$({ $(GO) env GOVERSION || GOTOOLCHAIN=local $(GO) env GOVERSION; } 2>/dev/null | sed -n 's/^[^0-9]*\([0-9][0-9.]*\).*/\1/p') || true; \
	if ! printf '%s\n' $(GO_VERSION) "$${found:-0}" | sort --check=silent --version-sort; then \
		echo "gradwire needs Go $(GO_VERSION) or newer to build, but found $${found:-none}: install it from https://go.dev/dl/ and put it on PATH." >&2; \
		exit 1; \
	fi

check-cc:
	@$(CC) --version >/dev/null 2>&1 || \
		{ echo "gradwire needs a C compiler to build, but found none: install gcc, or name one in CC." >&2; exit 1; }

check-python-headers: check-cc
	@test -n "$(HAS_PYTHON_HEADERS)" || \
		{ echo "gradwire needs the headers of Python 3.10 or newer, with the GIL, to build: install python3-dev (Debian, Ubuntu) or python3-devel (Fedora, RHEL, SUSE), or name their folder in PYTHON_INCLUDE." >&2; exit 1; }

check-rdma:
ifneq ($(filter-out 0 1,$(GRADWIRE_WITH_RDMA)),)
	@echo "GRADWIRE_WITH_RDMA must be 1 (require RDMA), 0 (omit it) or unset (detect it)." >&2; exit 1
else ifeq ($(GO_TAGS)$(GRADWIRE_WITH_RDMA),1)
	@$(RDMA_PROBE) || echo "GRADWIRE_WITH_RDMA=1, but the RDMA headers do not compile: $(RDMA_REMEDY)." >&2; exit 1
else ifeq ($(GO_TAGS)$(GRADWIRE_WITH_RDMA),)
	@echo "Warning: RDMA is left out, since its headers do not compile: $(RDMA_REMEDY), or set GRADWIRE_WITH_RDMA=0." >&2
endif

venv: extension
	@$(PYTHON) .ci/prepare_venv.py "$$VENV"

older-torch: extension
	@test -z "$$OLDER_TORCH" || PYTHON=$(PYTHON) .ci/prepare_older_torch.sh "$$OLDER_TORCH"

clean:
	rm -rf build dist $(LIBRARY_DIR)

# ---- Run ----

demo: venv
	@$(VENV_PYTHON) -m gradwire launch -n $(WORKERS) -- \
		$(VENV_PYTHON) examples/train_digits.py $${DATA:+--data "$$DATA"} $(ARGS)

bench: venv
	@$(VENV_PYTHON) -m benchmarks $(ARGS)

# ---- Test. With CI=true, a skipped test is a failure unless it needs a GPU. ----

C_TESTS := $(addprefix build/,$(basename $(wildcard tests/c/*.c tests/c/*.cpp)))
C_TEST_INPUTS := $(wildcard tests/c/*.h include/*.h* include/gradwire/*) $(LIBRARY)
C_TEST_FLAGS := -Wall -Wextra -Werror -pedantic -pthread -Iinclude
# --as-needed leaves the library out of a program that loads it with dlopen.
C_TEST_LIBS := -L$(LIBRARY_DIR) -Wl,--as-needed -lgradwire -lm -Wl,-rpath,'$$ORIGIN/../../../$(LIBRARY_DIR)'
SANITIZE ?= -fsanitize=address,undefined -fno-sanitize-recover=all

# Most tests wait for their jobs' processes, so two files run at once. A file's tests may share a job.
TWO_FILES := --numprocesses=2 --dist=loadfile

test: test-go test-c test-python

test-go: check-go check-rdma
ifeq ($(CI),true)
	$(GO) test -tags=$(GO_TAGS) -race -json ./... | $(PYTHON) .ci/check_skips.py go
else
	$(GO) test -tags=$(GO_TAGS) -race ./...
endif
	$(GO) test -tags=$(GO_TAGS) -run AllocatesNothingPerChunk ./kvstore/worker
	$(GO) test -tags=$(GO_TAGS) ./core/collective/schedule
	$(GO) test -tags=$(GO_TAGS) -run SixtyFourRanks ./core/collective

test-c: $(C_TESTS)
	@test -n "$^" || { echo "tests/c holds no test" >&2; exit 1; }
	@for program in $^; do echo "$$program"; timeout --verbose --kill-after=5 300 "$$program"; done

build/tests/c/%: tests/c/%.c $(C_TEST_INPUTS) | lib
	@mkdir -p $(@D)
	$(CC) -std=c99 $(C_TEST_FLAGS) $(CFLAGS) -o $@ $< $(C_TEST_LIBS)

build/tests/c/%: tests/c/%.cpp $(C_TEST_INPUTS) | lib
	@mkdir -p $(@D)
	$(CXX) -std=c++17 $(C_TEST_FLAGS) $(SANITIZE) $(CXXFLAGS) -o $@ $< $(C_TEST_LIBS)

test-python: venv
	$(VENV_PYTHON) -m pytest $(TWO_FILES) --junitxml=build/pytest.xml $(ARGS)
ifeq ($(CI),true)
	$(PYTHON) .ci/check_skips.py pytest < build/pytest.xml
endif

test-frameworks: venv older-torch
	$(VENV_PYTHON) -m pytest $(TWO_FILES) tests/frameworks --junitxml=build/pytest-frameworks.xml $(ARGS)
ifeq ($(CI),true)
	$(PYTHON) .ci/check_skips.py pytest < build/pytest-frameworks.xml
endif

test-torch-suite: venv
	$(VENV_PYTHON) tests/torch_suite $(ARGS)

test-trainers: venv older-torch
	@.ci/prepare_trainers.sh "$$TRAINERS"
	$(VENV_PYTHON) -m pytest tests/trainers --junitxml=build/pytest-trainers.xml $(ARGS)
ifeq ($(CI),true)
	$(PYTHON) .ci/check_skips.py pytest < build/pytest-trainers.xml
endif

test-sim: check-go
	$(GO) test -v ./tests/sim $(ARGS)
	$(GO) run ./tests/sim/mutants

test-rdma: venv
	@test -n "$(GO_TAGS)" || { echo "make test-rdma needs RDMA built in: $(RDMA_REMEDY), and unset GRADWIRE_WITH_RDMA." >&2; exit 1; }
	PYTHON="$$(realpath --no-symlinks $(VENV_PYTHON))" tests/rdma/run.sh

test-dist: venv older-torch dist
	$(VENV_PYTHON) -m pytest tests/packaging --junitxml=build/pytest-dist.xml $(ARGS)
ifeq ($(CI),true)
	$(PYTHON) .ci/check_skips.py pytest < build/pytest-dist.xml
endif

test-hosts: venv
	$(VENV_PYTHON) -m pytest tests/hosts --junitxml=build/pytest-hosts.xml $(ARGS)
ifeq ($(CI),true)
	$(PYTHON) .ci/check_skips.py pytest < build/pytest-hosts.xml
endif

soak: venv
	$(VENV_PYTHON) tests/soak $(if $(DURATION),--duration $(DURATION)) $(if $(SEED),--seed $(SEED))

fuzz: check-go
	GO=$(GO) .ci/fuzz.sh $(or $(DURATION),5)

# ---- Lint ----

lint: lint-go lint-python

lint-go: check-go check-rdma
	@unformatted=$$("$$($(GO) env GOROOT)/bin/gofmt" -l $$(find benchmarks capi core kvstore tests -name '*.go')); \
	test -z "$$unformatted" || { echo "Run gofmt -w on:" $$unformatted >&2; exit 1; }
	$(GO) vet ./...
	$(if $(GO_TAGS),$(GO) vet -tags=$(GO_TAGS) ./...)
	@test "$$("$$TOOLS/golangci-lint" version --short 2>/dev/null)" = $(GOLANGCI_LINT_VERSION) || \
		GOBIN="$$(realpath -m "$$TOOLS")" $(GO) install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$(GOLANGCI_LINT_VERSION)
	"$$TOOLS/golangci-lint" run --build-tags=$(GO_TAGS)

PYTHON_SOURCES := setup.py python tests examples benchmarks .ci

lint-python: venv
	$(CC) -std=gnu11 $(EXTENSION_FLAGS) -Werror -fsyntax-only python/extension/*.c
	$(VENV_PYTHON) -m ruff check $(PYTHON_SOURCES)
	$(VENV_PYTHON) -m ruff format --check $(PYTHON_SOURCES)
	$(VENV_PYTHON) -m mypy --strict
