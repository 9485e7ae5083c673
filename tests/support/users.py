"""Runs a program as an ordinary user, from a test that runs as root.

The account exists only in a mount namespace made for that program: the machine's /etc is as it was.
"""

import contextlib
import os
import shlex
import shutil
import stat
import subprocess
import sys
import tempfile
from pathlib import Path

import sandlease
from tests.support.requirements import require_programs, require_root

UID = 61234
FIRST_SUBORDINATE_ID = 1_500_000_000
REPOSITORY = Path(__file__).parents[2]


class OrdinaryUser:
    """Has a private `home`, and owns the Python interpreter, as with pyenv or uv."""

    def __init__(self, folder, subordinate_ids):
        self.home = folder / "home"
        self.home.mkdir(0o700)
        os.chown(self.home, UID, UID)

        etc = folder / "etc"
        etc.mkdir()
        etc.chmod(0o755)
        ids = f"tester:{FIRST_SUBORDINATE_ID}:65536\n" if subordinate_ids else ""
        for name, text in {
            "passwd": f"root:x:0:0::/root:/bin/sh\ntester:x:{UID}:{UID}::{self.home}:/bin/sh\n",
            "group": f"root:x:0:\ntester:x:{UID}:\n",
            "subuid": ids,
            "subgid": ids,
        }.items():
            (etc / name).write_text(text)
            (etc / name).chmod(0o644)

        python = os.path.realpath(sys.executable)
        os.chown(shutil.copy(python, folder / "python"), UID, UID)
        self._steps = [
            ["mount", "--bind", folder / "python", python],
            ["mount", "-t", "overlay", "-o", f"lowerdir={etc}:/etc", "overlay", "/etc"],
            *_open_the_way(folder / "stage"),
        ]

    def command(self, *argv, env=None):
        """The argv that runs `argv` as this user, in the repository, with a fresh environment."""
        kept = {k: v for k, v in os.environ.items() if k.startswith(("SANDLEASE_TEST_", "LD_"))}
        variables = {
            **kept,
            "HOME": self.home,
            "TMPDIR": self.home,
            "PATH": f"{os.path.dirname(sys.executable)}:/usr/local/bin:/usr/bin:/bin",
            **(env or {}),
        }
        steps = [
            *self._steps,
            ["cd", REPOSITORY],
            [
                *("exec", "setpriv", f"--reuid={UID}", f"--regid={UID}", "--clear-groups"),
                *("env", "-i", *(f"{name}={value}" for name, value in variables.items()), *argv),
            ],
        ]
        script = "\n".join(shlex.join(map(str, step)) for step in steps)
        return ["unshare", "--mount", "sh", "-ec", f"umask 022\n{script}"]

    def run(self, *argv, env=None, **options):
        command = self.command(*argv, env=env)
        return subprocess.run(command, capture_output=True, text=True, **options)


@contextlib.contextmanager
def ordinary_user(subordinate_ids=False):
    require_root()
    require_programs("unshare", "setpriv", *["newuidmap"] * subordinate_ids)
    # Not pytest's own temporary folder, which only root may enter.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        os.chmod(folder, 0o755)
        yield OrdinaryUser(Path(folder), subordinate_ids)


def _open_the_way(stage):
    """Cover each private folder above the code, such as /root, with one of just the code."""
    needed = (sys.base_prefix, sys.prefix, REPOSITORY, Path(sandlease.__file__).parent)
    paths = sorted({Path(path).resolve() for path in needed})
    behind = {}
    for path in paths:
        above = [*reversed(path.parents), path]
        if closed := next((each for each in above if not each.stat().st_mode & stat.S_IXOTH), None):
            behind.setdefault(closed, []).extend(path.iterdir() if closed == path else [path])
    for number, (closed, inside) in enumerate(behind.items()):
        cover = stage / str(number)
        for path in inside:
            place = cover / path.relative_to(closed)
            yield ["mkdir", "-p", place if path.is_dir() else place.parent]
            if not path.is_dir():
                yield ["touch", place]
            yield ["mount", "--rbind", path, place]
        yield ["mount", "--rbind", cover, closed]
