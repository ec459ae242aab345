#!/usr/bin/env bash
# Compiles for accelerators that this machine doesn't have. Needs Linux and Python 3.12 or newer.
set -euo pipefail
cd "$(dirname "$0")/../.."
[ $# -gt 0 ] || set -- v5e v6e h100 a100 b200 rtx6000 t4
status=0
for target in "$@"; do
  case $target in
    v*) extra=tpu isolate=(unshare --map-root-user -n) ;;
    *) extra=cuda13 isolate=() ;;
  esac
  venv=${STATEOPS_VENVS:-.venv}-$extra
  if [ ! -f "$venv/ready" ]; then
    python3 -m venv "$venv" && "$venv/bin/pip" install --quiet "jax[$extra]>=0.10.2" flax optax
    touch "$venv/ready"
  fi
  echo "== $target"
  for check in compile attention; do
    PYTHONPATH=. "${isolate[@]}" "$venv/bin/python" "tests/offline/${check}_check.py" "$target" || status=1
  done
done
exit $status
