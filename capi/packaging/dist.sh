#!/usr/bin/env bash
# The recipe of `make dist`: dist.sh FOLDER, which keeps the packaging tools, with PYTHON in the environment.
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
# The wheel is built from the sdist, which proves that complete. Its tag promises every x86-64 CPU.
GOAMD64=v1 "$python" -I -m build --quiet --outdir "$staging" .
# auditwheel works out the oldest tag from the symbols in use. With no patcher, it can bundle no library.
"$python" -I -m auditwheel repair --patcher none --wheel-dir "$staging/audited" "$staging"/*.whl

mkdir -p dist
rm -f dist/gradwire-*.whl dist/gradwire-*.tar.gz
mv "$staging"/*.tar.gz "$staging"/audited/*.whl dist
ls dist/gradwire-*
