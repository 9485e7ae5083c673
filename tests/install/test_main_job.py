"""Each kind of install, on each Python, does the main job far from the checkout."""

import contextlib
import json
import os
import subprocess

import psutil
import pytest

from tests.support.machine import kill_wardens, running, sandbox_folders, sleeper
from tests.support.users import UID, ordinary_user
from tests.support.waiting import wait_until

PROGRAM = """
import json, os, sys
import sandlease
from sandlease import Pool, Sandbox

box = Sandbox.create(setup="echo set up >note")
box.files.write("greeting", "written\\n")
said = box.run(["cat", "note", "greeting"], check=True).stdout

pool = Pool.apply("ci", size=1, setup="echo warm >note")
with pool.claim() as claimed:
    said += claimed.run(["cat", "note"], check=True).stdout
pool.delete()

box.spawn(sys.argv[1:])
print(json.dumps([said, os.getuid(), sys.version, sandlease.__file__]), flush=True)
input()
"""


class Account:
    """Runs programs in its own home, with no variable of ours and so with the default settings."""

    def __init__(self, uid, home, wrap=lambda *argv: argv):
        self.uid, self.home, self._wrap = uid, home, wrap
        self.state = home / ".local/state/sandlease"

    def start(self, *argv):
        fresh = ["env", "-i", "-C", self.home, f"HOME={self.home}", "PATH=/usr/bin:/bin"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        return subprocess.Popen(self._wrap(*fresh, *argv), text=True, **pipes)


@pytest.fixture(params=["root", "ordinary_user"])
def account(request, tmp_path):
    with contextlib.ExitStack() as stack:
        if request.param == "root":
            account = Account(0, tmp_path)
        else:
            user = stack.enter_context(ordinary_user())
            account = Account(UID, user.home, user.command)
        yield account
        kill_wardens(account.state)


def pid_namespace(pid):
    with contextlib.suppress(OSError):
        return os.readlink(f"/proc/{pid}/ns/pid")


def test_it_runs_sandboxes_and_a_killed_owners_sandbox_vanishes(environment, version, account):
    with account.start(environment / "bin/sandlease", "run", "--", "echo", "hello") as cli:
        assert (cli.communicate()[0], cli.returncode) == ("hello\n", 0)

    marker = sleeper()
    with account.start(environment / "bin/python", "-c", PROGRAM, *marker) as owner:
        said, uid, python, package = json.loads(owner.stdout.readline())
        assert (said, uid) == ("set up\nwritten\nwarm\n", account.uid)
        assert python.startswith(f"{version}.")
        assert package.startswith(f"{environment}/")

        (job,) = wait_until(lambda: running(marker), "the job's start")
        namespace = pid_namespace(job)
        assert namespace != pid_namespace(owner.pid)
        guests = [each for each in psutil.process_iter() if pid_namespace(each.pid) == namespace]
        assert sandbox_folders(account.state)
        owner.kill()

    wait_until(lambda: not any(each.is_running() for each in guests), "the end of its processes")
    wait_until(lambda: not sandbox_folders(account.state), "the removal of its files")
