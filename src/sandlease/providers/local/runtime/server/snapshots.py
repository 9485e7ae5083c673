"""A snapshot is a copy of what one sandbox changed, laid over the snapshots that it came from.

It exists once its record does. Deleting it removes the record, and its files stay for as long as
the record of a sandbox or of another snapshot names them.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import os
import socket

from .. import layout, wire
from . import jobs, trees

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ..loop import Task

MAX_LAYERS = 100


def store_beside(sandbox: str) -> str:
    return os.path.normpath(f"{sandbox}/../../../snapshots")


def layers_of(snapshot: str) -> list[str]:
    record = layout.read(snapshot)
    if record is None:
        raise wire.Refusal("SnapshotNotFound", f"the snapshot's files in {snapshot} are gone")
    layers: list[str] = record["layers"]
    return layers


def take(client: socket.socket, path: str, sandbox: str, check_wanted: Callable[[], None]) -> Task:
    jobs.make_folder(path, check_wanted)
    folder = yield from jobs.lock(path)

    def save() -> None:
        try:
            _save(path, sandbox, client)
        except Exception as error:
            trees.remove(path)
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise OSError(f"the disk that holds {path} has no room for it") from None
            raise

    try:
        jobs.in_background(client, save, folder)
    finally:
        os.close(folder)


def _save(path: str, sandbox: str, client: socket.socket) -> None:
    gone = wire.Refusal("SandboxGone", "the sandbox ended before its snapshot was taken")
    with socket.socket(socket.AF_UNIX) as init:
        try:
            init.connect(layout.control_address(os.open(sandbox, os.O_PATH)))
        except (FileNotFoundError, ConnectionRefusedError):
            raise gone from None
        below = (layout.read(sandbox) or {}).get("layers", [])
        if len(below) >= MAX_LAYERS:
            raise wire.Refusal(
                "Unsupported",
                f"snapshots can be stacked {MAX_LAYERS} deep: export this one's parent, "
                "and start again from that image",
            )
        # Init thaws when this connection closes, however this process ends.
        wire.send(init, {"op": "freeze"})
        if wire.wait_for(init, []) is None:
            raise gone
        try:
            with contextlib.suppress(FileNotFoundError):
                os.link(f"{sandbox}/{layout.IMAGE}", f"{path}/{layout.IMAGE}")
            trees.copy(f"{sandbox}/{layout.FILES}", f"{path}/{layout.FILES}")
        except OSError:
            if not wire.has_hung_up(init):
                raise
        if wire.has_hung_up(init) or wire.has_hung_up(client):
            raise gone
        layout.write(path, {"layers": [os.path.basename(path), *below]})
        if wire.has_hung_up(init):  # a sweep may then have missed both records
            os.unlink(f"{path}/{layout.RECORD}")
            raise gone


def delete(path: str) -> None:
    try:
        folder = os.open(path, os.O_DIRECTORY)
    except FileNotFoundError:
        return
    fcntl.flock(folder, fcntl.LOCK_EX)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(f"{path}/{layout.RECORD}")
    with contextlib.suppress(OSError):
        os.rmdir(path)  # if its taking had hardly begun
    os.close(folder)
    sweep(os.path.dirname(path))


def sweep(store: str) -> None:
    """Remove the files of deleted snapshots that nothing is laid over any more."""
    sweeping = os.open(store, os.O_DIRECTORY)
    fcntl.flock(sweeping, fcntl.LOCK_EX)
    # One whose folder is locked is being taken. One that is empty is about to be locked.
    deleted = [
        path for path in jobs.unlocked_in(store) if jobs.children(path) and not layout.read(path)
    ]
    ledgers = jobs.children(os.path.join(os.path.dirname(store), "sandboxes"))
    # Sandboxes first: a new snapshot has its record before its source can lose its own.
    needed = {key for ledger in ledgers for key in _layers_in(ledger)} | _layers_in(store)
    for path in deleted:
        if os.path.basename(path) not in needed:
            trees.remove(path)


def _layers_in(parent: str) -> set[str]:
    records = filter(None, map(layout.read, jobs.children(parent)))
    return {key for record in records for key in record["layers"]}
