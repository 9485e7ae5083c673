"""What a guest can do to its host, and what holds there when the caller has gone."""

from pathlib import Path

import pytest

from sandlease import Sandbox
from sandlease.errors import LimitReached
from sandlease.testing.guest import alive, sh
from tests.support.machine import Program
from tests.support.requirements import require_programs, require_root
from tests.support.vm import vm_environment
from tests.support.waiting import wait_until
from tests.vm.host import qemu_of

CALLER = """
box = Sandbox.connect(sys.argv[1])
script = "setsid sleep 600 & echo $! $$; exec sleep 600"
print(next(iter(box.spawn(script, timeout=8).stdout.lines())))
time.sleep(600)
"""

DISK_HOG = """
import sandlease, shutil
home = os.environ["SANDLEASE_HOME"]
with Sandbox.ephemeral(provider="vm") as hog:
    with open(f"{home}/others", "wb") as others:
        os.posix_fallocate(others.fileno(), 0, shutil.disk_usage(home).free - (24 << 20))
    hog.run("head -c 1000000 /dev/zero >small; sync", check=True)
    try:
        print(hog.run("while head -c 1000000 /dev/zero >>big; do sync; done"))
    except sandlease.SandboxGone as error:
        print(error.cause.code)
    print(shutil.disk_usage(home).free > 1 << 20)
print("done")
"""


def test_a_timeout_outlives_its_caller_and_the_kernel_kills_qemu_first(vm_provider):
    with Sandbox.ephemeral(provider=vm_provider) as box:
        assert Path(f"/proc/{qemu_of(box).pid}/oom_score_adj").read_text() == "1000\n"
        with Program(CALLER, box.id, **vm_environment(vm_provider)) as caller:
            pids = caller.line().split()
        wait_until(lambda: not alive(box, pids), "the kill at the timeout", timeout=120)


def test_a_command_with_no_room_to_start_has_no_exit_code(vm_provider):
    with Sandbox.ephemeral(provider=vm_provider) as box:
        sh(box, "echo 0 >/sys/fs/cgroup/sandbox/pids.max")
        for pty in (False, True):
            with pytest.raises(LimitReached):
                box.spawn(["true"], pty=pty)


def test_the_guest_that_eats_the_last_of_the_disk_is_stopped(vm_provider, home):
    require_root()
    require_programs("unshare")
    home.mkdir(exist_ok=True)
    mount = 'mount -t tmpfs -o size=256m,mode=700 disk "$SANDLEASE_HOME" && exec "$@"'
    inside = ["unshare", "--mount", "sh", "-c", mount, "sh"]
    with Program(DISK_HOG, prefix=inside, **vm_environment(vm_provider)) as owner:
        assert [owner.line() for _ in range(3)] == ["DISK_FULL", "True", "done"]
