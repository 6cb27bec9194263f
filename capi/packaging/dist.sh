#!/usr/bin/env bash
# The recipe of `make dist`: dist.sh FOLDER, which keeps the packaging tools, with PYTHON and PYTHON_INCLUDE set.
set -euo pipefail
python=$1/bin/python
tools=(build "auditwheel>=6.8")

if [[ "$(cat "$1/installed" 2>/dev/null)" != "${tools[*]}" || ! -x $python ]]; then
  "$PYTHON" -m venv --clear "$1"
  "$python" -I -m pip install --quiet --disable-pip-version-check "${tools[@]}"
  echo "${tools[*]}" >"$1/installed"
fi

staging=$(mktemp -d)
trap 'rm -rf "$staging"' EXIT
# setuptools adds whatever an earlier build listed here, even if MANIFEST.in no longer does.
rm -f python/gradwire.egg-info/SOURCES.txt
# A wheel's tag promises every CPU of its kind.
export GOAMD64=v1 GOARM64=v8.0
# Wheels are built from the sdist, which proves that complete.
"$python" -I -m build --quiet --outdir "$staging" .

# cross_build MACHINE GOARCH adds the wheel of the other kind of machine.
cross_build() {
  local compiler=$1-linux-gnu-gcc
  [[ $1 != "$(uname -m)" ]] || return 0
  if ! command -v "$compiler" >/dev/null; then
    echo "Warning: there is no wheel for $1, since $compiler is not on PATH." >&2
    return 0
  fi
  mkdir "$staging/source"
  tar -xf "$staging"/*.tar.gz -C "$staging/source" --strip-components 1
  # Both machines have 64-bit longs and pointers, which is all that the stable ABI takes from Python's configuration.
  cp -RL "$PYTHON_INCLUDE" "$staging/headers"
  # Debian's pyconfig.h only chooses among those that are installed for each machine.
  local chosen
  chosen=/usr/include/$(uname -m)-linux-gnu/$(basename "$PYTHON_INCLUDE")/pyconfig.h
  if grep -q multiarch "$staging/headers/pyconfig.h"; then cp "$chosen" "$staging/headers"; fi
  # MAKEFLAGS would bring the variables of the command line, such as CC, in place of these.
  MAKEFLAGS='' GOARCH=$2 CC=$compiler PYTHON_INCLUDE=$staging/headers _PYTHON_HOST_PLATFORM=linux-$1 \
    "$python" -I -m build --quiet --wheel --outdir "$staging" "$staging/source"
}
cross_build aarch64 arm64
cross_build x86_64 amd64

# auditwheel works out the oldest tag from the symbols in use. With no patcher, it can bundle no library.
for wheel in "$staging"/*.whl; do
  "$python" -I -m auditwheel repair --patcher none --wheel-dir "$staging/audited" "$wheel"
done

mkdir -p dist
rm -f dist/gradwire-*.whl dist/gradwire-*.tar.gz
mv "$staging"/*.tar.gz "$staging"/audited/*.whl dist
ls dist/gradwire-*
