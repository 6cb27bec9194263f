# make demo    train a network with 2 workers; DATA=DIR uses Fashion-MNIST, ARGS=... goes to the script
# make test    run the tests, or one kind: test-go, test-c, test-python
# make test-frameworks   train with whole frameworks, which is slower; OLDER_TORCH=DIR installs and adds an older PyTorch
# make test-hosts   run jobs across network namespaces under ssh, mpirun, srun and Ray, which needs root
# make bench   compare with Gloo and Open MPI; ARGS=--help lists the sections
# make lint    check formatting, lints and types, or one language: lint-go, lint-python
# make lib     build libgradwire.so alone, which needs no Python
# make install put the library, headers, pkg-config file and CMake package under PREFIX; it needs no Python either
#
# Each target sets up what it needs. Python packages go into VENV, which is made from PYTHON.

PYTHON ?= python3
VENV ?= .venv
TOOLS ?= build/bin
GO ?= go
WORKERS ?= 2
PREFIX ?= /usr/local
LIBDIR ?= lib

GOLANGCI_LINT_VERSION := 2.15.0
GO_VERSION := $(shell sed -n 's/^go //p' go.mod)
VERSION := $(shell sed -n 's/^const Version = "\(.*\)"$$/\1/p' core/version.go)

SHELL := bash
.SHELLFLAGS := -euo pipefail -c
.DEFAULT_GOAL := lib
.DELETE_ON_ERROR:
.PHONY: lib install venv demo bench test test-go test-c test-python test-frameworks lint lint-go lint-python clean check-go

# Paths reach recipes through the environment, so that any character may be in them.
export VENV TOOLS OLDER_TORCH DATA PREFIX LIBDIR DESTDIR
VENV_PYTHON := "$$VENV/bin/python"

# ---- Build. setup.py runs `make lib`, so this is the only recipe. ----

LIBRARY_DIR := python/gradwire/lib
LIBRARY := $(LIBRARY_DIR)/libgradwire.so
SONAME := libgradwire.so.0
# Folders are listed too, so that removing a file rebuilds.
LIBRARY_SOURCES := Makefile go.mod go.sum include/gradwire.h \
	$(shell find capi core kvstore ! -name '*_test.go' ! -path '*/testdata/*' ! -path 'capi/packaging*')

lib: $(LIBRARY) $(LIBRARY_DIR)/$(SONAME)

# The rename leaves a running job's mapping intact. Go's cache does not look at headers outside a
# package, so their checksum goes into the flags, which it does look at. Go is looked for only
# when there is something to build, since `sudo make install` often has none on its PATH.
$(LIBRARY): $(LIBRARY_SOURCES)
	@$(MAKE) --no-print-directory check-go
	@echo "Building $@"
	@mkdir -p $(@D)
	@staging=$$(mktemp -d $(@D)/.build.XXXXXX); trap 'rm -rf "$$staging"' EXIT; \
	CGO_ENABLED=1 CGO_CPPFLAGS="$${CGO_CPPFLAGS:-} -DGW_HEADER_CHECKSUM=$$(cat include/*.h | cksum | cut -d' ' -f1)" \
	$(GO) build -trimpath -buildvcs=false -buildmode=c-shared -o "$$staging/$(@F)" \
		-ldflags "-extldflags '-Wl,-soname,$(SONAME) \"-Wl,--version-script=$$PWD/capi/exports.map\"'" ./capi; \
	mv -f "$$staging/$(@F)" $@

$(LIBRARY_DIR)/$(SONAME): | $(LIBRARY)
	@ln -sfn $(notdir $(LIBRARY)) $@

# Programs ask the loader for the soname, and a wheel can hold no symlink of that name. A second copy would
# start a second Go runtime. So wheels get this empty library, which only depends on the libgradwire.so beside it.
build/forwarder/$(SONAME): Makefile
	@mkdir -p $(@D)
	@$(CC) -shared -xc /dev/null -Wl,-soname,$(notdir $(LIBRARY)) -o $(@D)/placeholder.so
	@$(CC) -shared -Wl,--no-as-needed $(@D)/placeholder.so -Wl,-rpath,'$$ORIGIN' -o $@

install: lib
	@bash capi/packaging/install.sh $(LIBRARY) $(SONAME) $(VERSION)

check-go:
	@found=$$($(GO) env GOVERSION 2>/dev/null | sed -n 's/^[^0-9]*\([0-9][0-9.]*\).*/\1/p') || true; \
	if ! printf '%s\n' $(GO_VERSION) "$${found:-0}" | sort --check=silent --version-sort; then \
		echo "gradwire needs Go $(GO_VERSION) or newer to build, but found $${found:-no Go that can build it}: install it from https://go.dev/dl/ and put it on PATH." >&2; \
		exit 1; \
	fi

venv: lib
	@$(PYTHON) .ci/prepare_venv.py "$$VENV"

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
C_TEST_INPUTS := $(wildcard tests/c/*.h include/*) $(LIBRARY)
C_TEST_FLAGS := -Wall -Wextra -Werror -pedantic -pthread -Iinclude
C_TEST_LIBS := -L$(LIBRARY_DIR) -lgradwire -lm -Wl,-rpath,'$$ORIGIN/../../../$(LIBRARY_DIR)'
SANITIZE ?= -fsanitize=address,undefined -fno-sanitize-recover=all

test: test-go test-c test-python

test-go: check-go
ifeq ($(CI),true)
	$(GO) test -race -json ./... | $(PYTHON) .ci/check_skips.py go
else
	$(GO) test -race ./...
endif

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
	$(VENV_PYTHON) -m pytest --junitxml=build/pytest.xml $(ARGS)
ifeq ($(CI),true)
	$(PYTHON) .ci/check_skips.py pytest < build/pytest.xml
endif

test-frameworks: venv
	@test -z "$$OLDER_TORCH" || PYTHON=$(PYTHON) .ci/prepare_older_torch.sh "$$OLDER_TORCH"
	$(VENV_PYTHON) -m pytest tests/frameworks --junitxml=build/pytest-frameworks.xml $(ARGS)
ifeq ($(CI),true)
	$(PYTHON) .ci/check_skips.py pytest < build/pytest-frameworks.xml
endif

.PHONY: test-hosts
test-hosts: venv
	$(VENV_PYTHON) -m pytest tests/hosts --junitxml=build/pytest-hosts.xml $(ARGS)
ifeq ($(CI),true)
	$(PYTHON) .ci/check_skips.py pytest < build/pytest-hosts.xml
endif

# ---- Lint ----

lint: lint-go lint-python

lint-go: check-go
	@unformatted=$$("$$($(GO) env GOROOT)/bin/gofmt" -l $$(find capi core kvstore tests -name '*.go')); \
	test -z "$$unformatted" || { echo "Run gofmt -w on:" $$unformatted >&2; exit 1; }
	$(GO) vet ./...
	@test "$$("$$TOOLS/golangci-lint" version --short 2>/dev/null)" = $(GOLANGCI_LINT_VERSION) || \
		GOBIN="$$(realpath -m "$$TOOLS")" $(GO) install github.com/golangci/golangci-lint/v2/cmd/golangci-lint@v$(GOLANGCI_LINT_VERSION)
	"$$TOOLS/golangci-lint" run

PYTHON_SOURCES := setup.py python tests examples benchmarks .ci

lint-python: venv
	$(VENV_PYTHON) -m ruff check $(PYTHON_SOURCES)
	$(VENV_PYTHON) -m ruff format --check $(PYTHON_SOURCES)
	$(VENV_PYTHON) -m mypy --strict
