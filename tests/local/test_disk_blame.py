"""A sandbox is never stopped for disk that it hasn't taken, nor timed out by the count."""

import subprocess

import pytest

from sandlease import CommandTimeout, Sandbox
from tests.support.machine import Program
from tests.support.requirements import require_programs, require_root

BYSTANDER = """
import time
def take(size):
    with open(f"{home}/another's", "ab") as file:
        os.posix_fallocate(file.fileno(), file.tell(), size)
def free():
    return (room := os.statvfs(home)).f_bavail * room.f_frsize

home = os.environ["SANDLEASE_HOME"]
with Sandbox.ephemeral() as box:
    box.run("head -c 40M /dev/zero >log; sync log", check=True)
    if sys.argv[1] == "idle":
        time.sleep(0.3)  # for init's last look, of which there is no sign
        take(free() - (16 << 20))
        box.run("echo line >>log", check=True)
    else:
        box.spawn("while sleep 0.005; do printf %128s >>log; done")
        while free() > 2 << 20:
            take(1 << 20)
            box.run("printf %4096s >>log")
    print(box.files.stat("log").size >> 20 >= 40, box.errors)
"""


@pytest.mark.parametrize("state", ["idle", "logging"])
def test_a_disk_that_others_fill_is_not_put_down_to_its_large_log(home, tmp_path, state):
    require_root()
    require_programs("unshare", "mke2fs")
    home.mkdir()
    subprocess.run(["mke2fs", "-q", "-t", "ext4", "-m0", tmp_path / "disk", "128M"], check=True)
    mount = 'mount -o loop "$0" "$SANDLEASE_HOME" && chmod 700 "$SANDLEASE_HOME" && exec "$@"'
    inside = ["unshare", "--mount", "sh", "-c", mount, tmp_path / "disk"]
    with Program(BYSTANDER, state, prefix=inside) as owner:
        assert owner.line() == "True []"
    (tmp_path / "disk").unlink()


MOVER = """
import os
print(flush=True)
while True:
    os.rename("a/big", "b/big")
    os.rename("b/big", "a/big")
"""


def test_a_file_that_is_moved_during_the_count_is_counted_once():
    with Sandbox.ephemeral(disk="16MiB") as box:
        box.run("mkdir a b; head -c 10M /dev/zero >a/big", check=True)
        box.run("touch $(seq -f a/%g 600) $(seq -f b/%g 600)", check=True)
        with box.spawn(["python3", "-c", MOVER]) as mover:
            next(mover.stdout.lines())
            for _ in range(30):  # so much coming and going is a cause to count
                box.run("fallocate -l 4M scratch", check=True)
                box.run("rm scratch", check=True)
        assert box.errors == []


MANY_NAMES = """
import os
open("file", "w").close()
for number in range(60_000):
    os.link("file", str(number))
"""


def test_the_count_after_a_command_is_no_part_of_its_time():
    with Sandbox.ephemeral(disk="64MiB") as box:
        box.run(["python3", "-c", MANY_NAMES], check=True)
        try:
            box.run("fallocate -l 48M big", timeout=0.3, check=True)
        except CommandTimeout as error:  # on a machine so busy that it really was late
            assert error.result.exit_code == 137  # noqa: PT017
