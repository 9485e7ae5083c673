"""Boots and destroys sandboxes."""

from __future__ import annotations

import contextlib
import os
import socket

from .. import layout, wire
from . import cgroups, inits, jobs, snapshots, trees
from .boots import Boot

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

    from ..loop import Task
    from .identity import Ids
    from .nursery import Nursery
    from .spares import Spares


class Booter:
    def __init__(self, ids: Ids, nursery: Nursery, spares: Spares, no_scope: str) -> None:
        self._ids = ids
        self._nursery = nursery
        self._spares = spares
        self._no_scope = no_scope

    def boot(
        self,
        client: socket.socket,
        request: wire.Message,
        owner: list[int],
        check_wanted: Callable[[], None],
    ) -> Task:
        path, plan, again = request["folder"], request["plan"], request["again"]
        groups = cgroups.choose(os.path.basename(path), plan, self._no_scope)
        spare = None if again else self._spares.take(plan, path)
        if not (spare or again):
            jobs.make_folder(path, check_wanted)
        try:
            boot = spare or Boot(path, (yield from jobs.lock(path)), plan)
        except FileNotFoundError:
            raise wire.Refusal("SandboxGone", "it was destroyed as it started") from None
        with contextlib.closing(boot):
            if spare:
                try:
                    check_wanted()
                except wire.Refusal:
                    yield from inits.stop(spare.record, spare.folder)
                    trees.remove(path)
                    raise
                spare.claim(groups)
            else:
                yield from boot.furnish(self._ids, self._nursery, groups, again)
            boot.start(self._ids, groups, owner)
            yield from boot.until_furnished()
            wire.send(client, {})
        if not again:
            self._spares.after_create(plan)


def destroy(client: socket.socket, path: str) -> Task:
    try:
        folder = yield from jobs.lock(path)
    except FileNotFoundError:
        wire.send(client, {})
        return
    held, overlay = [folder], list[int]()
    try:
        record = layout.read(path) or {}
        if record.get("lasting") and inits.is_ours(record, folder):
            # Unmounting this one syncs the host's whole disk, so that is left until we've replied.
            with contextlib.suppress(OSError):
                overlay.append(os.open(f"/proc/{record['pid']}/ns/mnt", os.O_RDONLY))
        yield from inits.stop(record, folder, for_good=True)
        if inits.is_ours(record, folder):
            cgroups.remove(record["cgroups"])
        # What a deleted snapshot left for this sandbox's sake goes with it.
        store, layers, unneeded = snapshots.store_beside(path), record.get("layers"), []
        if layers and not layout.read(f"{store}/{layers[0]}"):
            os.unlink(layout.RECORD, dir_fd=folder)
            unneeded = snapshots.unneeded(store, layers)
        if not (unneeded or overlay) and _remove_if_small(path, held):
            wire.send(client, {})
            return
        held += (let_go := os.pipe())

        def finish() -> None:
            os.read(let_go[0], 1)  # or the server might be the one to hold the overlay last
            for each in (*unneeded, path):
                trees.remove(each)

        jobs.in_background(client, finish, folder, let_go[0], *overlay)
    finally:
        wire.close_all(overlay)
        wire.close_all(held)


def _remove_if_small(path: str, held: list[int]) -> bool:
    with contextlib.suppress(OSError):  # all that there is, unless the guest wrote something
        for name in (layout.SCRATCH, layout.WORK, layout.FILES):
            held.append(os.open(name, os.O_PATH, dir_fd=held[0]))
            os.rmdir(name, dir_fd=held[0])
        os.unlink(layout.RECORD, dir_fd=held[0])
        os.rmdir(path)
        return True
    return trees.remove_if_small(path, held)
