#!/bin/sh
# Real engines for tests/docker. The tests start them, each in namespaces of its own.
set -eu
DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300 install -y --no-install-recommends \
    docker.io podman runc runsc catatonit busybox-static docker-registry iproute2 iptables \
    containernetworking-plugins openssl util-linux
