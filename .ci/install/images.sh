#!/bin/sh
# What tests/support/images.py and registry.py need. No registry is reachable, so Debian is made here.
set -eu
DEBIAN_FRONTEND=noninteractive apt-get -o DPkg::Lock::Timeout=300 install -y --no-install-recommends \
    buildah busybox-static docker-registry mmdebstrap openssl uidmap

cache="${SANDLEASE_TEST_CACHE:-/var/tmp/sandlease-test-cache}/images"
rootfs="$cache/debian-rootfs-1.tar"  # Raise the number, here and in images.py, when the recipe changes.
mkdir -p "$cache"
[ -f "$rootfs" ] && exit 0

# shellcheck disable=SC2016  # mmdebstrap passes the new root as $1
unshare --mount --propagation private mmdebstrap --variant=apt --format=tar \
    --include=python3,python-is-python3,python3-pip,git,bash,curl,procps,adduser,sudo,tar,ca-certificates \
    --aptopt='Acquire::Check-Valid-Until "false"' --aptopt='Acquire::Check-Date "false"' \
    --dpkgopt='force-unsafe-io' \
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
    --dpkgopt='path-exclude=/usr/share/man/*' --dpkgopt='path-exclude=/usr/share/info/*' \
    --customize-hook='chroot "$1" useradd --create-home --uid 1000 --shell /bin/bash app' \
    --customize-hook='rm -f "$1"/usr/lib/python3*/EXTERNALLY-MANAGED "$1"/etc/resolv.conf "$1"/etc/hostname' \
    bookworm "$rootfs.partial"
chmod a+r "$rootfs.partial"
mv "$rootfs.partial" "$rootfs"
