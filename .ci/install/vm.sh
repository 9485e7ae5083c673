#!/bin/sh
# The packages that tests/support/vm.py makes a guest from. They are only downloaded.
set -eu
architecture=$(dpkg --print-architecture)

packages="${SANDLEASE_TEST_CACHE:-/var/tmp/sandlease-test-cache}/vm/packages-1"
[ -d "$packages" ] && exit 0
rm -rf "$packages.partial"
mkdir -p "$packages.partial"
cd "$packages.partial"
kernel=$(LC_ALL=C apt-cache depends "linux-image-cloud-$architecture" | awk '/Depends: linux-image/ { print $2 }')
apt-get -o APT::Sandbox::User=root download "$kernel" \
    busybox-static dropbear-bin netpipes libc6 libcrypt1 libgmp10 libtomcrypt1 libtommath1 zlib1g
mv "$packages.partial" "$packages"
