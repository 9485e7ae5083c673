#!/bin/sh
# The clients that tests/network runs in a guest, the tools that make its networks and its CA,
# and bubblewrap for the example provider.
set -eu

missing=
for need in bwrap:bubblewrap catatonit:catatonit curl:curl git:git ip:iproute2 npm:npm \
    openssl:openssl; do
    command -v "${need%:*}" >/dev/null || missing="$missing ${need#*:}"
done
[ -z "$missing" ] || apt-get -o DPkg::Lock::Timeout=300 install -y --no-install-recommends $missing
