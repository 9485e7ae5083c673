"""Makes a snapshot or a drive, and leaves it whole or absent."""

import time
from collections.abc import Awaitable, Callable, Sequence

import anyio
from msgspec import structs

from sandlease.contract import Ref
from sandlease.core.chains.registry import Bound, as_ours
from sandlease.core.context import Core, Guard, protect
from sandlease.core.lifecycle.teardown import discard
from sandlease.errors import ProviderUnavailable
from sandlease.ledger import storage
from sandlease.ledger.rows import StorageKind, StorageRow
from sandlease.ledger.table import new_id
from sandlease.model.records import DriveRule
from sandlease.model.spec import Spec

# A snapshot of a large sandbox is slow, and a maker that dies frees its hold at once anyway.
_TIME_TO_MAKE = 6 * 3600


async def make(
    core: Core,
    guard: Guard,
    bound: Bound,
    kind: StorageKind,
    name: str | None,
    spec: Spec,
    ask: Callable[[Ref], Awaitable[str | None]],
    rules: Sequence[DriveRule] = (),
) -> StorageRow:
    """Record it, and then ask the provider. Without a name it is hidden."""
    key, now = new_id(f"sl-{kind}"), time.time()
    row = StorageRow(
        id=key,
        kind=kind,
        name=name or key,
        hidden=name is None,
        owner=core.me,
        provider=bound.name,
        spec=spec,
        rules=list(rules),
        created_at=now,
    )
    requested = core.intent(bound, kind, key, parent=key, seconds=_TIME_TO_MAKE)
    await guard.ensure()
    await core.ledger.write_new(storage.add, row, requested)
    try:
        await protect(guard, bound)
        try:
            native = await ask(bound.ref(requested))
            if name:
                await bound.provider.sync(structs.replace(bound.ref(requested), native=native))
        except Exception as error:
            raise as_ours(error) from error.__cause__
        if not await core.ledger.write(storage.ready, row, requested, native):
            raise ProviderUnavailable(f"the {kind} was swept away while it was being made")
        if name:
            await core.ledger.persist(key)
    except BaseException as error:
        with anyio.CancelScope(shield=True):
            await core.ledger.write(storage.end, key)
        await discard(core, bound, requested, error)
        raise
    finally:
        guard.nudge()
    return row
