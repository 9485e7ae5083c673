#!/bin/bash
# One environment for each file in .ci/requirements, since the frameworks' pins exclude each other.
set -euo pipefail

cache="${SANDLEASE_TEST_CACHE:-/var/tmp/sandlease-test-cache}/frameworks"
mkdir -p "$cache"
DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300 install -y --no-install-recommends \
    buildah catatonit iproute2 runc

find_python() {
    local candidate
    for candidate in python3.12 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.12.*/bin/python3.12 \
        "$cache/python/bin/python3.12"; do
        # Run, because a pyenv shim is on PATH even when its version isn't selected.
        "$candidate" -c 'import sys, venv; print(sys.executable)' 2>/dev/null && return
    done
    micromamba create -y -q -p "$cache/python" -c conda-forge python=3.12 >&2
    echo "$cache/python/bin/python3.12"
}
python=$(find_python)

if ! uv=$(command -v uv) || ! "$uv" --version >/dev/null 2>&1; then
    uv="$cache/uv/bin/uv"
    [ -x "$uv" ] || { "$python" -m venv "$cache/uv" && "$cache/uv/bin/pip" install -q uv; }
fi

for framework in agentenv deepagents harbor inspect mcp; do
    environment="$cache/$framework"
    "$environment/bin/python" -c '' 2>/dev/null || "$uv" venv -q --clear -p "$python" "$environment"
    # The project is installed anew each time: the checkout and its entry points may have moved.
    # Without bytecode, each start of a framework would take several times as long.
    "$uv" pip install -q -p "$environment" --compile-bytecode --reinstall-package sandlease \
        -r ".ci/requirements/$framework.txt" -e .
done
