#!/usr/bin/env bash
# COTE on the BRFL benchmark: train, personalise, adapt, and print the table.
# DATA is the dataset root. CFG is vit_b16 (the default), cpu, or the path of a YAML file.
set -euo pipefail
if [ $# -lt 2 ]; then
  echo "usage: bash scripts/cote.sh DATASET SEED [KEY VALUE ...], as in: bash scripts/cote.sh demo 1" >&2
  exit 2
fi
source "$(dirname "${BASH_SOURCE[0]}")/_python.sh"

# The demo also writes a page of charts. Given no settings, which Tally or Blend might refuse, it shows those two as well.
EXTRA=()
if [ "$1" = demo ]; then
  EXTRA=(--report)
  [ $# -gt 2 ] || EXTRA+=(TRAINER.ROWS ZeroshotCLIP,COTE,Tally TTA.METHODS COTE,Blend)
fi
exec "$PYTHON" "$ROOT/train.py" --trainer COTE --preset "${CFG:-vit_b16}" --dataset "$1" --seed "$2" \
  --output-dir 'output/{dataset}/{trainer}/{settings}/seed{seed}' PROTOCOL BRFL ${EXTRA[@]+"${EXTRA[@]}"} "${@:3}"
