# Sourced by the other scripts. Sets PYTHON to the active Python if it has the project and the packages in NEEDS,
# and otherwise to .venv, which it makes and fills with the project and its EXTRAS.
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)

# A bare `import fed` proves nothing inside a checkout, so this asks for the distributions' metadata.
has_project() {
  "$1" -P - fedprompt ${NEEDS:-} 2>/dev/null <<'PY'
import sys
from importlib.metadata import version

for name in sys.argv[1:]:
    version(name)
PY
}

PYTHON=$(command -v python || command -v python3 || true)
if ! has_project "$PYTHON"; then
  if ! has_project "$ROOT/.venv/bin/python"; then
    for BASE in python python3 python3.13 python3.12 python3.11 ""; do
      "$BASE" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
    done
    if [ -z "$BASE" ]; then
      echo "fedprompt: error: no Python 3.11 or newer is on the PATH; install or activate one" >&2
      exit 2
    fi
    echo "Installing fedprompt into $ROOT/.venv. This happens once, and takes a few minutes."
    [ -x "$ROOT/.venv/bin/pip" ] || "$BASE" -m venv "$ROOT/.venv"
    "$ROOT/.venv/bin/python" -m pip install --quiet --editable "$ROOT${EXTRAS:-}"
  fi
  PYTHON=$ROOT/.venv/bin/python
fi
