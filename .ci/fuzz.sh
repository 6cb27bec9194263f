#!/usr/bin/env bash
# Runs each Go fuzz target in the repository for $1 seconds. Go keeps a failing input under the package's testdata.
set -euo pipefail
cd "$(dirname "$0")/.."

grep -rEo --include='*_test.go' '^func Fuzz\w+' capi core kvstore tests | sort | while IFS=': ' read -r file _ target; do
  echo "==> $(dirname "$file") $target"
  "${GO:-go}" test "./$(dirname "$file")" -run='^$' -fuzz="^$target\$" -fuzztime="$1s" -fuzzminimizetime=1s </dev/null
done
