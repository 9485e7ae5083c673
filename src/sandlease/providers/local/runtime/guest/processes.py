"""The guest's processes, as init sees them in /proc.

Each child of init gets a cgroup namespace of its own, purely as a tag. Descendants inherit it
through `setsid` and double forks, can't shed it, and it needs no delegated cgroup.
"""

from __future__ import annotations

import contextlib
import os
import signal
import time

from .. import layout, linux

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..loop import Task

_STATE, _TERMINAL, _CPU_TIMES = 0, 4, slice(11, 15)
_PATIENCE = 5.0
_EVERY_KIND_OF_CHILD = 0x40000000


def fork(joins: list[int]) -> int:
    """Fork under the present tag and into the guest's limits. Init takes a new tag."""
    pid = -1
    try:
        pid = os.fork()
    finally:
        if pid:
            renew_tag()
    if pid:
        return pid
    try:
        for member_list in joins:
            os.write(member_list, b"0")
        os.setsid()
        signal.pthread_sigmask(signal.SIG_SETMASK, ())
    except OSError:
        os._exit(126)
    return 0


def renew_tag() -> None:
    linux.unshare(linux.CLONE_NEWCGROUP)


def is_alone() -> bool:
    """Whether init is the sandbox's only process. Every other is a descendant of it."""
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT | _EVERY_KIND_OF_CHILD)
    except ChildProcessError:
        return True
    return False


def open_tag() -> int:
    """The tag of the next fork. Its number is not given out again while this is open."""
    return os.open("/proc/1/ns/cgroup", os.O_RDONLY)


def kill_tagged(tag: int) -> Task:
    wanted = os.fstat(tag).st_ino
    deadline = time.monotonic() + _PATIENCE
    while time.monotonic() < deadline:
        # Nothing is reaped meanwhile, so a fork bomb can't refill the places that it loses.
        seen: set[int] = set()
        found = False
        while time.monotonic() < deadline:
            fresh = [pid for pid in reversed(_pids()) if pid not in seen]
            seen.update(fresh)
            again = False
            for pid in fresh:
                its_tag = _tag_of(pid)
                if its_tag == wanted:
                    _signal(pid, signal.SIGKILL)
                    found = True
                again |= its_tag in (wanted, None)  # one that has just ended may have left a child
            if not again:
                break
        if not found:
            return
        yield 0.001


def _tag_of(pid: int) -> int | None:
    # By thread, since a process can outlive its main one.
    with contextlib.suppress(OSError):
        for thread in os.listdir(f"/proc/{pid}/task"):
            with contextlib.suppress(OSError):
                return os.stat(f"/proc/{pid}/task/{thread}/ns/cgroup").st_ino
    return None


class Freezer:
    """Stops every process while anybody wants that. Without root there is no cgroup to freeze."""

    def __init__(self) -> None:
        self.holders: set[object] = set()
        self._already_stopped: set[int] = set()

    def hold(self, holder: object) -> Task:
        if not self.holders:
            self._already_stopped = {pid for pid, now in _statuses().items() if now[_STATE] == "T"}
        self.holders.add(holder)
        # A shell that saw its job stop would move it to the background, so it stops first.
        for pid, status in _statuses().items():
            if status[_TERMINAL] != "0":
                yield from self._stop(pid, [pid])
        yield from self._stop(-1, None)

    def _stop(self, target: int, pids: list[int] | None) -> Task:
        deadline = time.monotonic() + _PATIENCE
        while self.holders and time.monotonic() < deadline:
            _signal(target, signal.SIGSTOP)
            if all(map(_is_still, pids or _pids())):
                return
            yield 0.001

    def release(self, holder: object) -> None:
        if self.holders == {holder}:
            for pid in reversed(_pids()):
                if pid not in self._already_stopped:
                    _signal(pid, signal.SIGCONT)
        self.holders.discard(holder)


def _is_still(pid: int) -> bool:
    try:
        threads = os.listdir(f"/proc/{pid}/task")
    except OSError:
        return True
    statuses = (layout.process_status(f"{pid}/task/{thread}") for thread in threads)
    return all(status is None or status[_STATE] in "TtZX" for status in statuses)


def usage() -> dict[str, float]:
    ended = os.times()
    ticks = sum(sum(map(int, status[_CPU_TIMES])) for status in _statuses().values())
    shared = os.statvfs("/dev/shm")
    memory = (shared.f_blocks - shared.f_bfree) * shared.f_frsize
    for pid in _pids():
        with contextlib.suppress(OSError, ValueError):
            words = layout.read_text(f"/proc/{pid}/smaps_rollup").split()
            memory += int(words[words.index("Pss:") + 1]) * 1024
    seconds = ended.children_user + ended.children_system + ticks / os.sysconf("SC_CLK_TCK")
    return {"cpu_seconds": seconds, "memory_bytes": memory}


def _pids() -> list[int]:
    return sorted(int(name) for name in os.listdir("/proc") if name.isdigit() and name != "1")


def _statuses() -> dict[int, list[str]]:
    return {pid: status for pid in _pids() if (status := layout.process_status(pid))}


def _signal(pid: int, number: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, number)
