#!/bin/sh
# E2B's JS SDK, which tests/e2b drives against `sandlease serve`.
set -eu

version=2.52.0
prefix="${SANDLEASE_TEST_CACHE:-/var/tmp/sandlease-test-cache}/e2b-js"

if ! grep -qs "\"version\": \"$version\"" "$prefix/node_modules/e2b/package.json"; then
    mkdir -p "$prefix"
    npm install --prefix "$prefix" --ignore-scripts --no-audit --no-fund --save-exact "e2b@$version"
fi
