"""Boots and destroys sandboxes.

A boot holds the folder's lock, and records its init before that init may do anything. So a destroy
that has the lock knows every process and cgroup, wherever the boot was cut short.
"""

from __future__ import annotations

import contextlib
import os
import signal
import socket

from .. import layout, linux, wire
from . import cgroups, jobs, mounts, snapshots, trees

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Generator

    from ..loop import Task
    from .identity import Ids
    from .nursery import Nursery


class Sandboxes:
    def __init__(self, ids: Ids, nursery: Nursery) -> None:
        self._ids = ids
        self._nursery = nursery
        self._boot = layout.boot_id()
        # A pid and a start time only mean something within these.
        links = ("/proc/self/ns/pid", "/proc/self/ns/time")
        self._namespaces = [os.readlink(link) for link in links if os.path.exists(link)]

    def boot(
        self,
        client: socket.socket,
        plan: wire.Message,
        owner: list[int],
        check_wanted: Callable[[], None],
    ) -> Task:
        """Start an init, which then answers the client itself."""
        path = plan["folder"]
        if not plan["again"]:
            jobs.make_folder(path, check_wanted)
        with contextlib.ExitStack() as held:
            try:
                folder = yield from jobs.lock(path)
                held.callback(os.close, folder)
                layers = yield from self._clear(folder, plan)
                listener = held.enter_context(_listen(folder))
            except FileNotFoundError:
                raise wire.Refusal("SandboxGone", "it was destroyed as it started") from None
            blank = self._nursery.take(plan["pids"])
            held.enter_context(blank.channel)
            groups = cgroups.choose(os.path.basename(path), plan)
            record = {
                "boot": self._boot,
                "namespaces": self._namespaces,
                "inode": _inode(folder),
                "pid": blank.pid,
                "started": _start_time(blank.pid),
                "cgroups": sorted(set(groups.values())),
                "layers": layers,
            }
            layout.write(path, record)
            if plan["snapshot"] and not plan["again"]:
                snapshots.layers_of(plan["snapshot"])  # from here on, the record protects them

            fds: dict[str, list[int]] = {"layers": [], "mounts": [], "joins": [], "oom": []}
            for opened in fds.values():
                held.callback(wire.close_all, opened)
            cgroups.make(groups, plan, fds["joins"], fds["oom"])
            mounts.open_layers(plan, layers, self._ids, fds["layers"])
            mounts.open_mounts(plan, self._ids, blank.pid, fds["mounts"])
            sockets = [client.fileno(), listener.fileno()]
            blank.become(plan["guest"], fds | {"sockets": sockets, "owner": owner})
        self._nursery.refill(blank.pids)

    def _clear(self, folder: int, plan: wire.Message) -> Generator[int | float, None, list[str]]:
        """Ready the folder for an overlay, and return the snapshot layers that go under it."""
        path = plan["folder"]
        if plan["again"]:
            os.stat(layout.CONTROL, dir_fd=folder)
            record = layout.read(path) or {"layers": []}
            yield from self._stop(path, folder)
            trees.remove(f"{path}/{layout.WORK}")
            cgroups.remove(record.get("cgroups", []) if self._is_ours(record, folder) else [])
            layers: list[str] = record["layers"]
        else:
            layers = snapshots.layers_of(plan["snapshot"]) if plan["snapshot"] else []
            os.mkdir(layout.FILES, dir_fd=folder)
        os.mkdir(layout.WORK, dir_fd=folder)
        if self._ids.root:
            for name in (".", layout.WORK, *([] if plan["again"] else [layout.FILES])):
                os.chown(name, self._ids.base, self._ids.base, dir_fd=folder)
        return layers

    def destroy(self, client: socket.socket, path: str) -> Task:
        try:
            folder = yield from jobs.lock(path)
        except FileNotFoundError:
            wire.send(client, {})
            return
        try:
            record = layout.read(path) or {}
            yield from self._stop(path, folder, for_good=True)
            if self._is_ours(record, folder):
                cgroups.remove(record["cgroups"])
            # What a deleted snapshot left for this sandbox's sake goes with it.
            store = snapshots.store_beside(path)
            layers = record.get("layers")
            unneeded = layers and not layout.read(f"{store}/{layers[0]}")
            if not unneeded and trees.remove_if_small(path):
                wire.send(client, {})
                return

            def finish() -> None:
                trees.remove(path)
                if unneeded:
                    snapshots.sweep(store)

            jobs.in_background(client, finish, folder)
        finally:
            os.close(folder)

    def _is_ours(self, record: wire.Message, folder: int) -> bool:
        """False for a record from before a reboot, or in a copy of the state home."""
        return record.get("boot") == self._boot and record["inode"] == _inode(folder)

    def _stop(self, path: str, folder: int, for_good: bool = False) -> Task:
        """Return once init has gone. The kernel ends every other process before it."""
        record = layout.read(path) or {}
        init: list[int] = []
        visible = record.get("namespaces") == self._namespaces
        try:
            if self._is_ours(record, folder) and visible:
                _open_process(record["pid"], record["started"], init)
            elif self._is_ours(record, folder):
                yield from _ask_to_exit(folder, init)
            if for_good:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(layout.CONTROL, dir_fd=folder)
            for pidfd in init:
                if visible:
                    with contextlib.suppress(ProcessLookupError):
                        linux.signal_pidfd(pidfd, signal.SIGKILL)
                yield pidfd
        finally:
            wire.close_all(init)


def _inode(folder: int) -> list[int]:
    status = os.fstat(folder)
    return [status.st_dev, status.st_ino]


def _start_time(pid: int) -> str | None:
    status = layout.process_status(pid)
    return status[19] if status else None


def _open_process(pid: int, started: str | None, pidfds: list[int]) -> None:
    try:
        pidfds.append(linux.open_pidfd(pid))
    except OSError:
        if started and _start_time(pid) == started:
            raise
    # Checked after opening, so the descriptor can't be for a later process with the same pid.
    if not started or _start_time(pid) != started:
        wire.close_all(pidfds)


def _ask_to_exit(folder: int, pidfds: list[int]) -> Task:
    """For an init in another pid namespace, which no signal of ours reaches."""
    with socket.socket(socket.AF_UNIX) as connection:
        connection.setblocking(False)
        try:
            connection.connect(f"/proc/self/fd/{folder}/{layout.CONTROL}")
        except (FileNotFoundError, ConnectionRefusedError):
            return
        wire.send(connection, {"op": "exit"})
        yield from wire.receive(connection, pidfds)


def _listen(folder: int) -> socket.socket:
    address = f"/proc/self/fd/{folder}/{layout.CONTROL}"
    with contextlib.suppress(FileNotFoundError):
        os.unlink(f"{address}.new")
    listener = socket.socket(socket.AF_UNIX)
    listener.bind(f"{address}.new")
    listener.listen(4096)
    os.rename(f"{address}.new", address)
    return listener
