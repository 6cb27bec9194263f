#!/usr/bin/env bash
# Makes the environments of tests/trainers in the folder given. They borrow PyTorch and this clone from VENV and OLDER_TORCH.
set -euo pipefail

prefix=$1

# prepare NAME LENDER INSTALL makes an environment that sees LENDER's packages after its own, and calls INSTALL in it.
prepare() {
  local folder=$prefix/$1 lender=$2/bin/python lent inputs
  local find_packages='import sysconfig; print(sysconfig.get_path("purelib"))'
  lent=$("$lender" -I -c "$find_packages")
  inputs="$lent $(cksum <"$0")"
  [[ "$(cat "$folder/gradwire-inputs" 2>/dev/null)" != "$inputs" ]] || return 0

  echo "Installing into $folder"
  "$lender" -m venv --without-pip "$folder"
  python=$folder/bin/python
  "$python" -I -c 'import sys; print(f"import site; site.addsitedir({sys.argv[1]!a})")' "$lent" \
    >"$("$python" -I -c "$find_packages")/lent-packages.pth"
  "$3"
  echo "$inputs" >"$folder/gradwire-inputs"
}

# The tests import a small part of these packages, so compiling all of them would take longer than it saves.
pip_install() {
  "$python" -I -m pip install --quiet --disable-pip-version-check --no-compile "$@"
}

install_trainers() {
  DS_ACCELERATOR=cpu DS_BUILD_OPS=0 pip_install transformers lightning deepspeed "ray[train]"
}

# FBGEMM's kernels load only on their own PyTorch, and these releases go with 2.10. TorchRec would ask for their CUDA build.
install_torchrec() {
  pip_install "tensordict==0.11.*" torchmetrics tqdm pyre-extensions iopath
  pip_install --no-deps "torchrec==1.5.*" "fbgemm-gpu-cpu==1.5.*"
}

prepare trainers "$VENV" install_trainers
[[ -z "${OLDER_TORCH:-}" ]] || prepare torchrec "$OLDER_TORCH" install_torchrec
