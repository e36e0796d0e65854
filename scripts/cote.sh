#!/usr/bin/env bash
# COTE on the BRFL benchmark: train, personalise, adapt, and print the table.
# DATA is the dataset root. CFG is vit_b16 (the default), cpu, or the path of a YAML file.
set -euo pipefail
if [ $# -lt 2 ]; then
  echo "usage: bash scripts/cote.sh DATASET SEED [KEY VALUE ...], as in: bash scripts/cote.sh demo 1" >&2
  exit 2
fi
source "$(dirname "${BASH_SOURCE[0]}")/_python.sh"

exec "$PYTHON" "$ROOT/train.py" --trainer COTE --preset "${CFG:-vit_b16}" --dataset "$1" --seed "$2" \
  --output-dir 'output/{dataset}/{trainer}/{settings}/seed{seed}' PROTOCOL BRFL "${@:3}"
