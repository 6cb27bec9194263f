# make demo    train a network with 2 workers; DATA=DIR uses Fashion-MNIST, ARGS=... goes to the script
# make test    run every test, or one kind: test-go, test-c, test-python
# make bench   compare with Gloo and Open MPI; ARGS=--help lists the sections
# make lint    check formatting, lints and types, or one language: lint-go, lint-python
# make lib     build libgradwire.so alone, which needs no Python
#
# Each target sets up what it needs. Python packages go into VENV, which is made from PYTHON.

PYTHON ?= python3
VENV ?= .venv
TOOLS ?= build/bin
GO ?= go
WORKERS ?= 2

GOLANGCI_LINT_VERSION := 2.15.0
GO_VERSION := $(shell sed -n 's/^go //p' go.mod)

SHELL := bash
.SHELLFLAGS := -euo pipefail -c
.DEFAULT_GOAL := lib
.DELETE_ON_ERROR:
.PHONY: lib venv demo bench test test-go test-c test-python lint lint-go lint-python clean check-go

# Paths reach recipes through the environment, so that any character may be in them.
export VENV TOOLS DATA
VENV_PYTHON := "$$VENV/bin/python"

# ---- Build. setup.py runs `make lib`, so this is the only recipe. ----

LIBRARY_DIR := python/gradwire/lib
LIBRARY := $(LIBRARY_DIR)/libgradwire.so
SONAME := libgradwire.so.0
# Folders are listed too, so that removing a file rebuilds.
LIBRARY_SOURCES := Makefile go.mod go.sum $(shell find capi core kvstore include ! -name '*_test.go' ! -path '*/testdata/*')

lib: $(LIBRARY) $(LIBRARY_DIR)/$(SONAME)

# The rename leaves a running job's mapping intact. Go's cache does not look at headers outside a
# package, so their checksum goes into the flags, which it does look at.
$(LIBRARY): $(LIBRARY_SOURCES) | check-go
	@echo "Building $@"
	@mkdir -p $(@D)
	@staging=$$(mktemp -d $(@D)/.build.XXXXXX); trap 'rm -rf "$$staging"' EXIT; \
	CGO_ENABLED=1 CGO_CPPFLAGS="$${CGO_CPPFLAGS:-} -DGW_HEADER_CHECKSUM=$$(cat include/*.h | cksum | cut -d' ' -f1)" \
	$(GO) build -trimpath -buildvcs=false -buildmode=c-shared -o "$$staging/$(@F)" \
		-ldflags "-extldflags '-Wl,-soname,$(SONAME) \"-Wl,--version-script=$$PWD/capi/exports.map\"'" ./capi; \
	mv -f "$$staging/$(@F)" $@

$(LIBRARY_DIR)/$(SONAME): | $(LIBRARY)
	@ln -sfn $(notdir $(LIBRARY)) $@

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

C_TESTS := $(patsubst %.c,build/%,$(wildcard tests/c/*.c))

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

build/tests/c/%: tests/c/%.c $(wildcard tests/c/*.h include/*.h) $(LIBRARY) | lib
	@mkdir -p $(@D)
	$(CC) -std=c99 -Wall -Wextra -Werror -pedantic -pthread $(CFLAGS) -Iinclude -o $@ $< \
		-L$(LIBRARY_DIR) -lgradwire -lm -Wl,-rpath,'$$ORIGIN/../../../$(LIBRARY_DIR)'

test-python: venv
	$(VENV_PYTHON) -m pytest --junitxml=build/pytest.xml $(ARGS)
ifeq ($(CI),true)
	$(PYTHON) .ci/check_skips.py pytest < build/pytest.xml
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
