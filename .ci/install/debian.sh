#!/bin/bash
# The engines and tools in packages.txt. The tests start each engine in namespaces of its own.
set -euo pipefail

packages=$(grep -v '^#' .ci/packages.txt)
case $(dpkg --print-architecture) in
    arm64) packages+=" qemu-system-arm" ;;
    *) packages+=" qemu-system-x86" ;;
esac
command -v npm >/dev/null || packages+=" nodejs npm"

apt-get update -qq
# shellcheck disable=SC2086  # one word for each package
DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
    -o DPkg::Lock::Timeout=300 -o DPkg::Options::=--force-unsafe-io $packages
