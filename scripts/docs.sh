#!/usr/bin/env bash
# The manual as a site. With no argument it is built into build/site; `serve` shows it at http://127.0.0.1:8000.
set -euo pipefail
EXTRAS=docs
source "$(dirname "${BASH_SOURCE[0]}")/_python.sh"

cd "$ROOT"
exec "$PYTHON" -m mkdocs "${@:-build}"
