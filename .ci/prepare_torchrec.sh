#!/usr/bin/env bash
# Makes the environment in which the embeddings benchmark runs TorchRec, whose kernels load only on their own PyTorch.
set -euo pipefail

prefix=${TORCHREC_VENV:-$HOME/.cache/gradwire/torchrec}
pip=("$prefix/bin/python" -I -m pip install --quiet --disable-pip-version-check)

"${PYTHON:-python3}" -m venv "$prefix"
"${pip[@]}" "torch==2.14.*" "fbgemm-gpu-cpu==1.9.*" torchmetrics tensordict tqdm pyre-extensions iopath
# TorchRec itself would ask for FBGEMM's CUDA build.
"${pip[@]}" --no-deps "torchrec==1.9.*"
"$prefix/bin/python" -I -c "import torchrec"
