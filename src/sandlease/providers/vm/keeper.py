"""QEMU's parent: keeper.py FOLDER BUILDER_PID QEMU...

It writes down how QEMU ended, with the last of its output. The guest writes that output, so it
can't go to a file as it comes. This runs as a script, with the standard library alone.

With a builder's pid, the VM serves that process and no sandbox. No lease covers it, so the keeper
ends it and deletes its folder when the builder dies.
"""

import os
import select
import sys

_TAIL_BYTES = 16384
_SIGKILL = 9
_PR_SET_PDEATHSIG = 1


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
        os.execv(argv[0], argv)
    os.close(sink)

    tail = b""
    # Once its folder has been deleted, nothing else could find this VM to end it.
    while os.fstat(alive).st_nlink and (not builder or os.getppid() == builder):
        if select.select([output], [], [], 0.2 if builder else 5)[0]:
            if not (data := os.read(output, _TAIL_BYTES)):
                break
            tail = (tail + data)[-_TAIL_BYTES:]
    else:
        os.kill(qemu, _SIGKILL)
    code = os.waitstatus_to_exitcode(os.waitpid(qemu, 0)[1])
    if builder and os.getppid() != builder:
        import shutil

        shutil.rmtree(folder, ignore_errors=True)
    else:
        with open("ending", "wb") as file:
            file.write(b"%d\n%s" % (code, tail))


def _die_with(keeper: int) -> None:
    if sys.platform == "linux":
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, _SIGKILL)
    if os.getppid() != keeper:
        os._exit(1)


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), sys.argv[3:])
