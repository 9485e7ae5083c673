#!/bin/sh
# A browser for the dashboard's tests, and the tools that give clients networks of their own.
set -eu
DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300 install -y --no-install-recommends \
    chromium catatonit iproute2 openssl util-linux
