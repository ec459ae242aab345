#!/usr/bin/env bash
# Compiles for accelerators that this machine doesn't have. Needs Linux and Python 3.12 or newer.
# STATEOPS_JAX names a version of jax other than the newest, such as one that has Triton.
set -euo pipefail
cd "$(dirname "$0")/../.."
[ $# -gt 0 ] || set -- v5e v6e h100 a100 a10 l4 b200 rtx6000 t4
status=0
for target in "$@"; do
  case $target in
    v*) extra=tpu kernel=mosaic_tpu isolate=(unshare --map-root-user -n) ;;
    t4) extra=cuda13 kernel= isolate=() ;;
    *) extra=cuda13 kernel=mosaic_gpu isolate=() ;;
  esac
  venv=${STATEOPS_VENVS:-.venv}-$extra${STATEOPS_JAX:+-$STATEOPS_JAX}
  if [ ! -f "$venv/ready" ]; then
    python3 -m venv "$venv" && "$venv/bin/pip" install --quiet "jax[$extra]${STATEOPS_JAX:+==$STATEOPS_JAX}" flax optax
    touch "$venv/ready"
  fi
  echo "== $target"
  python=(env PYTHONPATH=. "${isolate[@]}" "$venv/bin/python")
  "${python[@]}" tests/offline/compile_check.py "$target" || status=1
  if [ -n "$kernel" ]; then
    "${python[@]}" tests/offline/compile_check.py "$target" --implementation "$kernel" || status=1
  fi
  "${python[@]}" tests/offline/attention_check.py "$target" || status=1
done
exit $status
