"""Asks the kernel about processes, and starts owners for tests to kill."""

import contextlib
import fcntl
import os
import random
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import psutil

from tests.support.waiting import wait_until

ROOT = Path(__file__).parents[2]
# A test runner that was started in the background hands SIGINT down ignored, and nohup SIGHUP.
_PRELUDE = """import os, signal, sys, time
from sandlease import Drive, Pool, Sandbox
signal.signal(signal.SIGINT, signal.default_int_handler)
signal.signal(signal.SIGHUP, signal.SIG_DFL)
"""


def sleeper():
    """A command that runs for a day, and whose argument no other process has."""
    return ["sleep", f"86400.{random.SystemRandom().randrange(10**9):09}"]


def running(argv):
    """The live processes with exactly this command line, in any namespace."""
    found = []
    for entry in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError):
            if Path("/proc", entry, "cmdline").read_bytes() == "\0".join([*argv, ""]).encode():
                found.append(int(entry))
    return found


def is_dead(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def sandbox_folders(home):
    """What `local` keeps on disk for sandboxes."""
    return list(Path(home).glob("local/sandboxes/*/*"))


def wardens(folder):
    """The pids of the wardens of each home in this folder. Only a live one holds its lock."""
    pids = []
    for path in [*Path(folder).glob("wardens/*.lock"), *Path(folder).glob("*/wardens/*.lock")]:
        with contextlib.suppress(FileNotFoundError), path.open() as lock:
            try:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                pids += [pid for pid in map(int, lock.read().split()[:1]) if _is_warden(pid)]
    return pids


def _is_warden(pid):
    with contextlib.suppress(psutil.Error):
        return "sandlease.warden" in psutil.Process(pid).cmdline()
    return False


def kill_wardens(folder):
    pids = wardens(folder)
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, signal.SIGKILL)
    wait_until(lambda: all(map(is_dead, pids)), "the wardens' end")
    return pids


class Program(subprocess.Popen):
    """Python source in a process group of its own, which is killed when the block ends."""

    def __init__(self, source, *args, prefix=(), **env):
        super().__init__(
            [
                *prefix,
                sys.executable,
                "-u",
                "-c",
                _PRELUDE + textwrap.dedent(source),
                *map(str, args),
            ],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONPATH": str(ROOT)} | env,
            start_new_session=True,
        )

    def line(self):
        line = self.stdout.readline()
        assert line, f"the program ended early, with {self.wait()}"
        return line.strip()

    def tell(self, line=""):
        print(line, file=self.stdin, flush=True)

    def __exit__(self, *exception):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.pid, signal.SIGKILL)
        super().__exit__(*exception)


def gc_after(seconds):
    """`sandlease gc`, in a process whose clock is that far ahead."""
    clock = f"real = time.time; time.time = lambda: real() + {seconds}"
    return Program(f"{clock}; from sandlease.cli import main; main()", "gc")


def sandlease(*arguments, code=0, **env):
    """Run the command, and require this exit code."""
    command = [sys.executable, "-m", "sandlease", *map(str, arguments)]
    done = subprocess.run(command, input="", capture_output=True, text=True, env=os.environ | env)
    assert done.returncode == code, done.stderr
    return done
