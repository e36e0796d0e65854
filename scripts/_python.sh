# Sourced by the other scripts. Sets PYTHON to the active Python if that has the project and the packages of its EXTRAS.
# Otherwise it is .venv, which is made on first use, and filled again whenever pyproject.toml has changed.
ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
VENV=$ROOT/.venv
EXTRAS=${EXTRAS:-}

# A bare `import fed` proves nothing inside a checkout, so this asks for the packages' metadata.
has_project() {
  "$1" -P - "$ROOT/pyproject.toml" "$EXTRAS" 2>/dev/null <<'PY'
import re
import sys
import tomllib
from importlib.metadata import version

with open(sys.argv[1], "rb") as file:
    project = tomllib.load(file)["project"]
wanted = [f"fedprompt[{sys.argv[2]}]", *project["dependencies"]]
for requirement in wanted:
    name, extras = re.match(r"([\w.-]+)(?:\[(.*)\])?", requirement).groups("")
    version(name)
    for extra in re.findall(r"\w+", extras) if name == "fedprompt" else ():
        wanted += project["optional-dependencies"][extra]
PY
}

# For the project and for each extra, .venv keeps a copy of the pyproject.toml that it was installed from.
is_current() {
  for PART in project ${EXTRAS//,/ }; do
    cmp -s "$ROOT/pyproject.toml" "$VENV/installed-$PART.toml" || return 1
  done
  has_project "$VENV/bin/python"
}

install_project() {
  if [ ! -x "$VENV/bin/pip" ]; then
    for BASE in python python3 python3.13 python3.12 python3.11 ""; do
      "$BASE" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
    done
    if [ -z "$BASE" ]; then
      echo "fedprompt: error: no Python 3.11 or newer is on the PATH; install or activate one" >&2
      exit 2
    fi
    "$BASE" -m venv "$VENV"
  fi
  echo "Installing fedprompt into $VENV. The first time, this takes a few minutes."
  "$VENV/bin/python" -m pip install --quiet --editable "$ROOT${EXTRAS:+[$EXTRAS]}"
  for PART in project ${EXTRAS//,/ }; do
    cp "$ROOT/pyproject.toml" "$VENV/installed-$PART.toml"
  done
}

PYTHON=$(command -v python || command -v python3 || true)
if [ "$(dirname "$PYTHON")" -ef "$VENV/bin" ] || ! has_project "$PYTHON"; then
  is_current || install_project
  PYTHON=$VENV/bin/python
fi
