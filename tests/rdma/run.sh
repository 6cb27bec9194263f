#!/usr/bin/env bash
# Tests the RDMA transport on this machine's device, or else on soft-RoCE in an emulated guest.
# PYTHON has NumPy, PyTorch, pytest, and a gradwire that was built with RDMA. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/../.."
export PYTHONPATH=$PWD/python${PYTHONPATH:+:$PYTHONPATH}

suite=build/rdma/transport.test
mkdir -p "${suite%/*}"
"${GO:-go}" test -c -tags rdma -o "$suite" ./core/transport

machine=()
if ! grep -qs ACTIVE /sys/class/infiniband/*/ports/*/state; then
  echo "No RDMA port is active here, so the tests run in a guest."
  machine=(tests/rdma/guest.sh)
fi
"${machine[@]}" env SUITE="$PWD/$suite" PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 \
  "${PYTHON:-python3}" -m pytest -p no:cacheprovider -v -s tests/rdma/checks.py "$@"
