#!/usr/bin/env bash
# Starts one program in every role of a job on this host, with no Python.
# Across hosts, give each process the same variables, with GRADWIRE_RENDEZVOUS=tcp://SCHEDULER_HOST:PORT.
set -euo pipefail
if (($# < 3)) || [[ ! $1 =~ ^[1-9][0-9]*$ || ! $2 =~ ^(0|[1-9][0-9]*)$ ]]; then
  echo "usage: $0 WORKERS SERVERS PROGRAM [ARGUMENT...]" >&2
  exit 2
fi
workers=$1 servers=$2
shift 2

scratch=$(mktemp -d)
trap 'kill $(jobs -p) 2>/dev/null || true; rm -rf "$scratch"' EXIT
GRADWIRE_TOKEN=$(od -An -N32 -tx1 /dev/urandom | tr -d ' \n')
export GRADWIRE_TOKEN GRADWIRE_RENDEZVOUS=file://$scratch/rendezvous
export GRADWIRE_NUM_WORKERS=$workers GRADWIRE_NUM_SERVERS=$servers

# Each process reports its status on a pipe, so that the first failure ends the job whenever it comes.
mkfifo "$scratch/statuses"
exec 3<>"$scratch/statuses"
started=0
start() {
  (
    trap 'kill $! 2>/dev/null; exit' TERM
    GRADWIRE_ROLE=$1 GRADWIRE_RANK=$2 "${@:3}" 3>&- &
    wait $! && echo 0 >&3 || echo $? >&3
  ) &
  started=$((started + 1))
}

if ((servers > 0)); then start scheduler 0 "$@"; fi
for ((rank = 0; rank < servers; rank++)); do start server "$rank" "$@"; done
for ((rank = 0; rank < workers; rank++)); do start worker "$rank" "$@"; done

for (( ; started > 0; started--)); do
  read -r status <&3
  ((status == 0)) || exit "$status"
done
