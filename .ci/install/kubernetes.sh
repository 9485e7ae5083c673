#!/bin/bash
# What tests/support/kubernetes needs to start a real cluster.
set -euo pipefail

prefix="${SANDLEASE_TEST_CACHE:-/var/tmp/sandlease-test-cache}/kubernetes"
if ! [ -x "$prefix/bin/kubelet" ] || ! [ -x "$prefix/bin/etcd" ]; then
    rm -rf "$prefix"
    micromamba create -y -q -p "$prefix" -c conda-forge \
        kubernetes-server=1.34.3 kubernetes-client=1.34.3 etcd
fi
