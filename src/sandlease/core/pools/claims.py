"""Claims a pool's members, in the order that the claimers came."""

import time
from functools import partial

import anyio

from sandlease.core.chains.chain import Chain, nobody_served
from sandlease.core.chains.registry import Broken, pick
from sandlease.core.context import Core
from sandlease.core.guest.connection import Connection
from sandlease.core.lifecycle import tenure
from sandlease.core.lifecycle.creation import create, destroyed_on_failure, under_name
from sandlease.core.lifecycle.leases import Terms
from sandlease.errors import ClaimTimeout, SandboxGone
from sandlease.ledger import pools
from sandlease.ledger.rows import PRESENCE, PoolRow, Presence
from sandlease.ledger.sandboxes import Record
from sandlease.ledger.table import Db, new_id
from sandlease.model.spec import Claim, Spec

# In case the warden that finished a member isn't the one that we are linked to.
_LOOK_AGAIN = 0.5


async def chain_of(core: Core, pool: PoolRow) -> Chain:
    return await anyio.to_thread.run_sync(
        lambda: Chain(tuple(map(core.registry.restore, pool.chain)))
    )


async def claim(core: Core, chain: Chain, wanted: Claim, terms: Terms) -> Connection:
    """Wait in line for a member that is alive. The caller owns it until this returns."""
    if chain.catalog:
        spec = Spec(env=wanted.env, labels=wanted.labels)
        return await create(core, Chain(chain.members[:1]), spec, terms, wanted.name, wanted)
    if not chain.usable:
        raise nobody_served([(m.name, m.error) for m in chain.members if isinstance(m, Broken)])
    guard, now = core.guard(chain), time.time()
    place = Presence(
        id=new_id("wait"), subject="", process=core.me, since=now, until=now + wanted.timeout
    )
    first = chain.usable[0]
    # Woken now, the warden would only compete with us: `take_over` wakes it.
    await (guard.ensure() if first.provider.watches_owner else guard.confirm(first))
    while True:
        record = await _wait_for_member(core, chain, wanted, place)
        try:
            async with destroyed_on_failure(core, chain, record.row.id):
                assert record.resource
                known = pick(chain.usable, record.resource)
                reached = (chain, known) if known else await core.reach(record.resource)
                connection = Connection(core, *reached, record)
                await tenure.take_over(connection, terms)
                return connection
        except SandboxGone:
            # It died while it waited. Our place in line is kept.
            if time.time() > now + wanted.timeout:
                raise await core.ledger.read(_timed_out, wanted) from None


async def _wait_for_member(core: Core, chain: Chain, wanted: Claim, place: Presence) -> Record:
    guard, in_line = core.guard(chain), False
    take = partial(core.ledger.write, pools.take, wanted, place)
    try:
        while True:
            refilled = guard.refilled()
            if record := await under_name(core, wanted.name, take):
                in_line = False
                return record
            if not in_line:
                in_line = True
                await guard.start()
            if (left := place.since + wanted.timeout - time.time()) <= 0:
                raise await core.ledger.read(_timed_out, wanted)
            with anyio.move_on_after(min(left, _LOOK_AGAIN)):
                await refilled.wait()
    finally:
        if in_line:
            with anyio.CancelScope(shield=True):
                await core.ledger.write(PRESENCE.delete, "id = ?", place.id)
            guard.nudge()


def _timed_out(db: Db, wanted: Claim) -> ClaimTimeout:
    info = pools.describe(db, pools.get(db, wanted.pool))
    why = f"its last refill failed: {info.error}" if info.error else "wait longer or enlarge it"
    return ClaimTimeout(
        f"the pool {info.name!r} had no member to give within {wanted.timeout:g} s "
        f"({info.claimed} claimed, {info.starting} starting, {info.deleting} deleting): {why}"
    )
