"""The process that does one job from `jobs`, as root or as root of a user namespace."""

import ctypes
import errno
import itertools
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import msgspec

from sandlease.errors import Unsupported
from sandlease.host.files import flush_filesystem
from sandlease.images import overlay, tree
from sandlease.images.idmap import IdMap
from sandlease.images.jobs import EXIT_REFUSED, Delete, Job, Pack, Unpack

_CLONE_NEWUSER = 0x10000000
_PR_SET_PDEATHSIG = 1


def main(parent: int) -> None:
    libc = ctypes.CDLL(None, use_errno=True)
    job: Job = msgspec.json.decode(sys.stdin.buffer.read(), type=Job)
    ids = job.ids if os.geteuid() == 0 else _become_root(libc, job.ids)
    # The signal follows the thread that started us, which is the one that awaits us.
    libc.prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != parent:
        return

    match job:
        case Unpack():
            layers = [Path(layer) for layer in job.layers]
            steps = itertools.pairwise(tree.trees(layers)) if layers else [(tree.EMPTY, tree.EMPTY)]
            for (folder, scratch), (old, new) in zip(job.folders, steps, strict=True):
                if not overlay.is_whole(Path(folder), old, new):
                    overlay.write_folder(layers, old, new, Path(scratch), ids)
            flush_filesystem(Path(folder).parent)
        case Pack():
            for upper, tar in job.tars:
                overlay.write_layer(Path(upper), Path(tar), ids)
        case Delete():
            for folder in job.folders:
                shutil.rmtree(folder)


def _become_root(libc: ctypes.CDLL, ids: IdMap) -> IdMap:
    if (ids.uids, ids.gids) == (((0, os.geteuid(), 1),), ((0, os.getegid(), 1),)):
        _unshare(libc)
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"0 {ids.uids[0][1]} 1")
        Path("/proc/self/gid_map").write_text(f"0 {ids.gids[0][1]} 1")
        return ids.seen_from_inside()

    # newuidmap is setuid, so it has to start outside the namespace and wait for us to enter.
    uids, gids = (" ".join(str(n) for row in rows for n in row) for rows in (ids.uids, ids.gids))
    script = f"read _ && newuidmap {os.getpid()} {uids} && newgidmap {os.getpid()} {gids}"
    with subprocess.Popen(["/bin/sh", "-c", script], stdin=subprocess.PIPE) as mapper:
        _unshare(libc)
        mapper.communicate(b"\n")
    if mapper.returncode:
        sys.exit(1)  # It has said why.
    return ids.seen_from_inside()


def _unshare(libc: ctypes.CDLL) -> None:
    if libc.unshare(_CLONE_NEWUSER):
        sys.exit(f"no user namespace can be made: {os.strerror(ctypes.get_errno())}")


if __name__ == "__main__":
    try:
        main(int(sys.argv[1]))
    except (Unsupported, OSError) as error:
        print(f"{error!s:.500}", file=sys.stderr)
        refused = not isinstance(error, OSError) or error.errno == errno.ENAMETOOLONG
        sys.exit(EXIT_REFUSED if refused else 1)
