#!/bin/bash
# The machine of tests/support/systemd.py: Debian 13 with systemd, cgroup v2, AppArmor and sshd.
# It holds nothing of the checkout, which the tests hand it on a disk of its own.
set -euo pipefail

architecture=$(dpkg --print-architecture)
# Raise the number, here and in systemd.py, when the recipe changes.
machine="${SANDLEASE_TEST_CACHE:-/var/tmp/sandlease-test-cache}/systemd-1-$architecture"
[ -d "$machine" ] && exit 0
rm -rf --one-file-system "$machine.partial"
mkdir -p "$machine.partial"
root="$machine.partial/root"

packages="systemd-sysv udev dbus-user-session libpam-systemd openssh-server openssh-client sudo
    python3-venv libseccomp2 uidmap procps e2fsprogs busybox-static apparmor podman crun
    linux-image-cloud-$architecture initramfs-tools"

# shellcheck disable=SC2016  # mmdebstrap passes the new root as $1
unshare --mount --propagation private mmdebstrap --variant=apt --format=directory \
    --include="$packages" \
    --aptopt='Acquire::Check-Valid-Until "false"' --aptopt='Acquire::Check-Date "false"' \
    --dpkgopt='force-unsafe-io' \
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
    --dpkgopt='path-exclude=/usr/share/man/*' --dpkgopt='path-exclude=/usr/share/info/*' \
    --essential-hook='mkdir -p "$1/etc/initramfs-tools/conf.d"' \
    --essential-hook='echo MODULES=list >"$1/etc/initramfs-tools/conf.d/small"' \
    --essential-hook='printf "%s\n" virtio_pci virtio_blk ext4 crc32c_generic >"$1/etc/initramfs-tools/modules"' \
    trixie "$root"

# The tests' scripts run in this service, so that nobody need be logged in.
cat >"$root/etc/systemd/system/agent.service" <<'UNIT'
[Unit]
RequiresMountsFor=/opt/tests
After=ssh.service systemd-logind.service
[Service]
ExecStart=/usr/bin/python3 /opt/tests/agent.py
[Install]
WantedBy=multi-user.target
UNIT

chroot "$root" sh -eu <<'SETUP'
echo host >/etc/hostname
echo '127.0.0.1 localhost host' >/etc/hosts
: >/etc/resolv.conf
mkdir /opt/tests
echo '/dev/vdb /opt/tests ext4 ro 0 0' >/etc/fstab
systemctl enable agent.service
# The stock AppArmor profiles would take a third of each boot.
systemctl mask getty.target serial-getty@.service timers.target apparmor.service
systemctl disable podman.service podman-auto-update.service podman-restart.service podman-clean-transient.service

# Logins over SSH to loopback are real sessions of logind's.
useradd --create-home --shell /bin/bash user
ssh-keygen -q -t ed25519 -N '' -f /root/.ssh/id_ed25519
install -D -m 600 -o user /root/.ssh/id_ed25519.pub /home/user/.ssh/authorized_keys
chown user: /home/user/.ssh
cp /root/.ssh/id_ed25519.pub /root/.ssh/authorized_keys
echo "localhost $(cat /etc/ssh/ssh_host_ed25519_key.pub)" >/root/.ssh/known_hosts
SETUP

cp -L "$root"/boot/vmlinuz-* "$machine.partial/kernel"
cp -L "$root"/boot/initrd.img-* "$machine.partial/initrd"
mke2fs -q -t ext4 -d "$root" "$machine.partial/disk" 4G
rm -rf --one-file-system "$root"
chmod -R a+rX "$machine.partial"
mv "$machine.partial" "$machine"
