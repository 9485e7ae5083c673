#!/bin/bash
# Wheels of the core dependencies and the build backend, so that tests/install needs no index.
set -euo pipefail

wheels="${SANDLEASE_TEST_CACHE:-/var/tmp/sandlease-test-cache}/wheels"
wanted=$(.venv/bin/python -c '
import tomllib
with open("pyproject.toml", "rb") as file:
    settings = tomllib.load(file)
print(*settings["project"]["dependencies"], *settings["build-system"]["requires"], sep="\n")')
stamp="$wheels/$(cat .ci/constraints.txt - <<<"$wanted" | sha256sum | cut -c-16).done"
[ -f "$stamp" ] && exit 0

rm -rf "$wheels"
for version in 3.11 3.13; do
    .venv/bin/pip download -q --python-version $version --only-binary :all: --dest "$wheels" \
        -c .ci/constraints.txt -r <(echo "$wanted")
done
touch "$stamp"
