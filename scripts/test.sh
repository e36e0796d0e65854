#!/usr/bin/env bash
# The tests. Arguments go to pytest; `-n 0` runs them in one process.
set -euo pipefail
EXTRAS=test
source "$(dirname "${BASH_SOURCE[0]}")/_python.sh"

cd "$ROOT"
exec "$PYTHON" -m pytest --numprocesses logical --maxprocesses 4 --dist worksteal "$@"
