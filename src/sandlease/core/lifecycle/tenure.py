"""Changes who holds a sandbox and for how long, and keeps its provider in step."""

import contextlib
import time

from sandlease.core.context import protect
from sandlease.core.guest.connection import Connection
from sandlease.core.lifecycle.leases import Terms, keep_deadline
from sandlease.host.processes import ProcessId, pid_of


async def begin(box: Connection, terms: Terms, **changes: object) -> None:
    """The last step of a create: from here on the terms hold."""
    changes |= {"status": "running", "idle_timeout": terms.idle_timeout}
    if terms.owner == box.record.row.owner:
        await box.change(**changes)
    else:
        await hand_over(box, terms.owner, **changes)


async def take_over(box: Connection, terms: Terms) -> None:
    """The last step of a claim. It proves that the member is alive."""
    if box.provider.watches_owner:
        async with box.diagnosed():
            await box.provider.set_owner(box.ref, box.core.pid)
    else:
        await box.require_unharmed(box.record.row.instance)
    if terms.ttl or terms.idle_timeout or terms.owner != box.core.me:
        await begin(box, terms, expires_at=terms.ttl and time.time() + terms.ttl)
    await box.guard.start()


async def hand_over(box: Connection, owner: ProcessId | None, **changes: object) -> None:
    """A provider that watches owners watches nobody while the ledger changes, so that the old
    owner's death can't end the new one's sandbox. The warden covers that moment."""
    await protect(box.guard, box.bound)
    if owner and box.record.row.is_persistent:
        await box.wake()  # only a persistent one may stay stopped
    row = box.record.row
    if owner is None and not row.is_spare and row.status != "stopped":
        async with box.diagnosed():
            await box.provider.sync(box.ref)
    watched = None
    await _watch_owner(box, None)
    await box.change(owner=owner, **changes)
    # Until the two agree, since another process may be adopting it too.
    while box.provider.watches_owner and watched != box.record.row.owner:
        await _watch_owner(box, watched := box.record.row.owner)
        await box.reload()
    await _keep_deadline(box)


async def renew(box: Connection, ttl: float) -> None:
    await box.change(expires_at=time.time() + ttl)
    await _keep_deadline(box)


async def keep(box: Connection, ttl: float, failure: BaseException) -> None:
    """Let a failed run outlive its owner for a while, unless it has been handed over."""
    await box.reload()
    if box.record.row.owner != box.core.me:
        return
    finish = {"status": "running"} if box.record.row.status == "creating" else {}
    await hand_over(box, None, expires_at=time.time() + ttl, idle_timeout=None, **finish)
    failure.add_note(f"The sandbox is kept for {ttl:g} s: sandlease shell {box.id}")


async def _watch_owner(box: Connection, owner: ProcessId | None) -> None:
    if box.provider.watches_owner and box.record.row.status != "stopped":
        async with box.diagnosed():
            with contextlib.suppress(ProcessLookupError):  # the warden will see that too
                await box.provider.set_owner(box.ref, pid_of(owner) if owner else None)


async def _keep_deadline(box: Connection) -> None:
    if box.provider.rolling_deadline:
        async with box.diagnosed():
            await keep_deadline(box.core, box.bound, box.id)
        await box.reload()
