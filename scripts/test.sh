#!/usr/bin/env bash
# The tests. Arguments go to pytest.
set -euo pipefail
EXTRAS='[test]' NEEDS='pytest hypothesis matplotlib pot submitit tensorboard'
source "$(dirname "${BASH_SOURCE[0]}")/_python.sh"

cd "$ROOT"
exec "$PYTHON" -m pytest "$@"
