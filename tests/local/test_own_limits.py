"""A caller that is limited itself, or can't see its cgroups. tests/systemd has cgroup v2."""

import os
import subprocess
import sys
from pathlib import Path

from tests.support.machine import kill_wardens
from tests.support.requirements import require, require_programs, require_root
from tests.support.waiting import wait_until

CPU = Path("/sys/fs/cgroup/cpu")
ASK_FOR_TWO = """
import pathlib, sandlease, sys
try:
    with sandlease.Sandbox.ephemeral(cpus=2):
        (quota,) = pathlib.Path(sys.argv[1]).glob("sandlease-*/cpu.cfs_quota_us")
        print(quota.read_text())
except sandlease.NoProviderAvailable as error:
    print(repr(error.reasons["local"]))
"""


def ask_for_two(*before, cgroup=""):
    command = [*before, sys.executable, "-c", ASK_FOR_TWO, cgroup]
    return subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout


def test_more_cpus_than_the_caller_has_gives_what_it_has(home):
    require_root()
    require((CPU / "cpu.cfs_quota_us").exists(), "needs cgroup v1")
    cgroup = CPU / f"test-{os.urandom(4).hex()}"
    cgroup.mkdir()
    try:
        (cgroup / "cpu.cfs_quota_us").write_text("123456")
        within = "sh", "-c", f'echo $$ >{cgroup}/cgroup.procs && exec "$@"', "sh"
        assert int(ask_for_two(*within, cgroup=cgroup)) == 123456
    finally:
        kill_wardens(home)
        wait_until(lambda: not (cgroup / "cgroup.procs").read_text(), "the cgroup's emptying")
        cgroup.rmdir()


def test_cgroups_under_another_mount_are_refused_as_missing(home):
    require_root()
    require_programs("unshare")
    script = 'mount -t tmpfs none /sys/fs/cgroup && exec "$@"'
    said = ask_for_two("unshare", "--mount", "sh", "-c", script, "sh")
    assert said.startswith("Unsupported")
    assert "no cpu cgroup is mounted" in said
