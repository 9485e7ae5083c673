"""Once a plan has been asked for twice running, the next such sandbox is furnished ahead.

A spare has run nothing of a guest's, and becomes one sandbox at most, by the renaming of its
folder. Until then the server holds that folder's lock, so one that is unlocked is rubbish.
"""

from __future__ import annotations

import contextlib
import os

from .. import layout, wire
from . import inits, jobs, mounts, trees
from .boots import Boot

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..loop import Loop, Task
    from .identity import Ids
    from .nursery import Nursery

_LIFETIME = 5.0


class Spares:
    def __init__(self, loop: Loop, ids: Ids, nursery: Nursery) -> None:
        self._loop = loop
        self._ids = ids
        self._nursery = nursery
        self._last_plan: wire.Message | None = None
        self._spare: Boot | None = None
        self._keeping: Task | None = None
        self._mount_table = mounts.Table()
        self._is_closed = False

    def take(self, plan: wire.Message, path: str) -> Boot | None:
        """Move the spare to `path`, if it is just what a boot of this plan would make now."""
        spare = self._spare
        if spare is None or spare.plan != plan:
            return None
        try:
            if spare.has_died() or self._mount_table.has_changed() or mounts.differ(spare.sources):
                raise FileNotFoundError
            os.rename(spare.path, path)
        except OSError:
            self._drop()
            return None
        spare.path = path
        self._let_go()
        return spare

    def expect_more_of(self, plan: wire.Message) -> None:
        last, self._last_plan = self._last_plan, plan
        if self._is_closed:
            return
        # Nobody's folders and drives are opened unasked.
        is_worth_it = plan == last and not plan["mounts"]
        if is_worth_it and self._spare and self._spare.plan != plan:
            self._drop()
        if is_worth_it and not self._keeping:
            self._keeping = self._keep(plan)
            self._loop.start(self._keeping)
        else:
            self._loop.start(self._nursery.refill(plan["pids"]))
        if last is None:
            with contextlib.suppress(OSError):
                sweep(plan["spares"])

    def close(self) -> None:
        self._is_closed = True
        if self._spare:
            self._drop()

    def _keep(self, plan: wire.Message) -> Task:
        spare = None
        # Whatever goes wrong here, the next create meets it too, and reports it.
        with contextlib.suppress(OSError, wire.Refusal):
            self._mount_table.has_changed()
            spare = _begin(plan)
            yield from spare.furnish(self._ids, self._nursery, {}, again=False)
            if not self._is_closed:
                self._spare = spare
                yield from spare.until_furnished()
                _tidy(spare.folder)
                self._loop.start(self._nursery.refill(plan["pids"]))
                yield _LIFETIME
        self._spare = self._keeping = None
        if spare:
            yield from _discard(spare)

    def _let_go(self) -> None:
        assert self._keeping
        self._loop.cancel(self._keeping)
        self._spare = self._keeping = None

    def _drop(self) -> None:
        assert self._spare
        discarding = _discard(self._spare)
        self._let_go()
        self._loop.start(discarding)


def sweep(store: str) -> None:
    """Remove the spares of servers that were killed. Their inits left with them."""
    for path in jobs.abandoned(store):
        trees.remove(path)


def _begin(plan: wire.Message) -> Boot:
    with contextlib.suppress(FileExistsError):
        os.mkdir(plan["spares"])
    os.mkdir(path := f"{plan['spares']}/{os.urandom(8).hex()}")
    folder = os.open(path, os.O_DIRECTORY)
    if not jobs.try_lock(folder):
        os.close(folder)
        raise OSError("a sweep took it for rubbish")
    return Boot(path, folder, plan)


def _tidy(folder: int) -> None:
    """Spare a destroy the marks of a `volatile` overlay, and let its user delete the home."""
    scratch = f"{layout.WORK}/work"
    os.chmod(scratch, 0o700, dir_fd=folder)
    with contextlib.suppress(FileNotFoundError):
        os.unlink(f"{scratch}/incompat/volatile/dirty", dir_fd=folder)
        os.rmdir(f"{scratch}/incompat/volatile", dir_fd=folder)
        os.rmdir(f"{scratch}/incompat", dir_fd=folder)


def _discard(spare: Boot) -> Task:
    with contextlib.closing(spare), contextlib.suppress(OSError):  # a sweep will try again
        yield from inits.stop(spare.record, spare.folder)
        trees.remove(spare.path)
