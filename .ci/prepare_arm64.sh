#!/usr/bin/env bash
# prepare_arm64.sh FOLDER unpacks Debian's arm64 Python there, with NumPy and the libraries that they need, for
# `qemu-aarch64 -L FOLDER`. apt keeps its lists in a folder of this script's, so nothing is installed on this machine.
set -euo pipefail
root=$(realpath -m "$1")
[[ ! -e $root/ready ]] || exit 0

state=$(mktemp -d)
trap 'rm -rf "$state"' EXIT
mkdir -p "$state/lists/partial" "$state/archives/partial" "$root"
touch "$state/status"
apt=(apt-get -qq -o "Dir::State=$state" -o "Dir::State::status=$state/status" -o "Dir::Cache=$state"
  -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o Acquire::Languages=none -o "APT::Sandbox::User=$(id -un)")
"${apt[@]}" update
"${apt[@]}" install --download-only --no-install-recommends python3 libstdc++6
for package in "$state"/archives/*.deb; do dpkg-deb --extract "$package" "$root"; done
[[ -e $root/lib ]] || ln -s usr/lib "$root/lib"

version=$(readlink "$root/usr/bin/python3")
"${PYTHON:-python3}" -m pip install --quiet --disable-pip-version-check --no-compile --only-binary :all: --upgrade \
  --platform manylinux_2_28_aarch64 --python-version "${version#python}" --target "$root/usr/lib/python3/dist-packages" numpy
touch "$root/ready"
