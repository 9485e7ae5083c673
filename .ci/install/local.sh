#!/bin/bash
# newuidmap, for tests as a user with subordinate ids, and bubblewrap, the benchmark's baseline.
set -euo pipefail
apt-get -o DPkg::Lock::Timeout=300 install -y --no-install-recommends \
    bubblewrap libseccomp2 uidmap util-linux
