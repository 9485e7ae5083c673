"""Debian's kernel lacks Ubuntu's switch, so a profile that denies user namespaces stands in."""

from tests.support.systemd import VENV
from tests.systemd.places import USER_OVER_SSH

ALL_BUT_NAMESPACES = """
abi <abi/4.0>,
profile restricted flags=(attach_disconnected) {
    capability, network, signal, ptrace, unix, dbus, mount, umount, pivot_root,
    /{,**} rwlkm,
    /** pix,
}
"""
RESTRICTED = f"{USER_OVER_SSH} aa-exec -p restricted --"
TRY = """
import sandlease
try:
    with Sandbox.ephemeral(memory="64MiB") as box:
        said = box.run("echo hello").stdout
except sandlease.NoProviderAvailable as error:
    said = str(error)
script = subprocess.run([sys.executable, "-c", "import os; os.unshare(os.CLONE_NEWUSER)"])
report(said=said, another_script_may=script.returncode == 0)
"""


def test_one_command_allows_the_fork_server_and_no_other_script(machine, home):
    machine.run(f"echo '{ALL_BUT_NAMESPACES}' | apparmor_parser --replace")
    machine.run("echo 'user ALL=NOPASSWD: ALL' >/etc/sudoers.d/user")
    assert "creating a user namespace" in home.run(RESTRICTED, TRY)["said"]

    machine.run(f"{USER_OVER_SSH} {VENV}/bin/sandlease apparmor")
    assert home.run(RESTRICTED, TRY) == {"said": "hello\n", "another_script_may": False}

    machine.run(f"{USER_OVER_SSH} {VENV}/bin/sandlease apparmor --remove")
    assert "sandlease" not in machine.run(
        "cat /sys/kernel/security/apparmor/profiles; ls /etc/apparmor.d /usr/local/libexec"
    )
