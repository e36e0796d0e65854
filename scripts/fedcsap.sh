#!/usr/bin/env bash
# FedCSAP and its baselines on the federated base-to-new benchmark. DATASETS is a comma list, or `all`.
# DATA is the dataset root. CFG is vit_b16 (the default), cpu, or the path of a YAML file.
set -euo pipefail
if [ $# -lt 2 ]; then
  echo "usage: bash scripts/fedcsap.sh DATASETS SEED [KEY VALUE ...], as in: bash scripts/fedcsap.sh demo 1" >&2
  exit 2
fi
source "$(dirname "${BASH_SOURCE[0]}")/_python.sh"

exec "$PYTHON" "$ROOT/train.py" --trainer FedCSAP --preset "${CFG:-vit_b16}" --dataset "$1" --seed "$2" \
  --output-dir 'output/{dataset}/{trainer}/{settings}/seed{seed}' PROTOCOL base2new \
  TRAINER.ROWS ZeroshotCLIP,CoOp,FedCoOp,FedKgCoOp,FedCoCoOp,FedMaPLe,FedTPG,FedCSAP "${@:3}"
