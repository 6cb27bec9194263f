#!/usr/bin/env bash
# Makes, in the folder given, an environment with this clone and the oldest PyTorch that gradwire is tested on.
set -euo pipefail
cd "$(dirname "$0")/.."

version=2.10
prefix=$1
python="$prefix/bin/python"
stamp="$prefix/gradwire-inputs"
inputs="$PWD $(cat pyproject.toml setup.py .ci/prepare_older_torch.sh | cksum)"
[[ "$(cat "$stamp" 2>/dev/null)" != "$inputs" ]] || exit 0

if ! compgen -G "$prefix/lib/python*/site-packages/torch-$version.*" >/dev/null; then
  if command -v micromamba >/dev/null; then
    micromamba create --quiet --yes --prefix "$prefix" --channel conda-forge \
      python=3.11 pip "pytorch=$version.*=cpu_generic*"
  else
    # This build is several times larger, since it cannot be imported without CUDA's libraries.
    "${PYTHON:-python3}" -m venv "$prefix"
    "$python" -I -m pip install --quiet --disable-pip-version-check "torch==$version.*"
  fi
fi
"$python" -I -m pip install --quiet --disable-pip-version-check --editable . pytest pytest-timeout
echo "$inputs" >"$stamp"
