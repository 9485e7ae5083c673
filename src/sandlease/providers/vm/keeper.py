"""QEMU's parent: keeper.py FOLDER BUILDER_PID QEMU...

It writes down how QEMU ended, with the last of its output. The guest writes that output, so it
can't go to a file as it comes. This runs as a script, with the standard library alone.

It also spares the host: the kernel kills QEMU first when memory runs out, and a guest that is
eating the last of the disk is stopped.

With a builder's pid, the VM serves that process and no sandbox. No lease covers it, so the keeper
ends it and deletes its folder when the builder dies.
"""

import contextlib
import fcntl
import os
import select
import signal
import sys

_TAIL_BYTES = 16384
_PR_SET_PDEATHSIG = 1

_DISK = "../disk.qcow2"
_RESERVED_BYTES = 2 << 30
_HARMLESS_BYTES = 4 << 20
_FASTEST_WRITER = 8e9


class _Disk:
    def __init__(self) -> None:
        self.next_look = 0.0
        self._size = self._size_with_room = self._measure()

    def is_eaten(self) -> bool:
        """Since the space ran low, the guest has taken more than is left, and is still at it."""
        room = os.statvfs(".")
        free = room.f_bavail * room.f_frsize
        self.next_look = min(max(free / _FASTEST_WRITER, 0.05), 5)
        before, self._size = self._size, self._measure()
        if free >= min(room.f_blocks * room.f_frsize // 4, _RESERVED_BYTES):
            self._size_with_room = self._size
        taken = self._size - self._size_with_room
        return self._size > before and taken > max(free, _HARMLESS_BYTES)

    def _measure(self) -> int:
        try:
            return os.stat(_DISK).st_blocks * 512
        except OSError:
            return 0


def main(folder: str, builder: int, argv: list[str]) -> None:
    # QEMU inherits this, so whoever reads the FIFO sees it end when both of us have.
    alive = os.open(os.path.join(folder, "alive"), os.O_RDWR)
    os.set_inheritable(alive, True)
    os.chdir(folder)
    if not builder and os.fork():
        os._exit(0)  # the launcher is left with no child to reap
    os.dup2(1, 2)  # the launcher waits for stderr to close

    output, sink = os.pipe()
    keeper = os.getpid()
    if not (qemu := os.fork()):
        os.dup2(sink, 1)
        os.dup2(sink, 2)
        if builder:
            _die_with(keeper)
        _go_first()
        os.execv(argv[0], argv)
    os.close(sink)

    tail, disk, deletions = b"", _Disk(), _watch_folder()
    # Once its folder has been deleted, nothing else could find this VM to end it.
    while os.fstat(alive).st_nlink and (not builder or os.getppid() == builder):
        if not builder and disk.is_eaten():
            os.kill(qemu, signal.SIGKILL)
            with contextlib.suppress(OSError):
                open("disk-full", "w").close()
            break
        ready, _, _ = select.select([output, deletions], [], [], 0.2 if builder else disk.next_look)
        if deletions in ready:
            os.read(deletions, 4096)
        if output in ready:
            if not (data := os.read(output, _TAIL_BYTES)):
                break
            tail = (tail + data)[-_TAIL_BYTES:]
    else:
        os.kill(qemu, signal.SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(qemu, 0)[1])
    if builder and os.getppid() != builder:
        import shutil

        shutil.rmtree(folder, ignore_errors=True)
    elif os.fstat(alive).st_nlink:  # or a new file would trip whoever is deleting the folder
        with open("ending", "wb") as file:
            file.write(b"%d\n%s" % (code, tail))


def _watch_folder() -> int:
    """A descriptor that becomes readable when a file here is deleted, where the kernel can tell."""
    deletions, sink = os.pipe()
    os.set_blocking(sink, False)
    signal.set_wakeup_fd(sink)
    signal.signal(signal.SIGIO, lambda *_: None)
    if sys.platform == "linux":
        with contextlib.suppress(OSError):
            folder = os.open(".", os.O_DIRECTORY)
            fcntl.fcntl(folder, fcntl.F_NOTIFY, fcntl.DN_DELETE | fcntl.DN_MULTISHOT)
    return deletions


def _go_first() -> None:
    with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
        score.write("1000")


def _die_with(keeper: int) -> None:
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    if os.getppid() != keeper:
        os._exit(1)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3:])
