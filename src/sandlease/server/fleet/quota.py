"""How much one token may have."""

from __future__ import annotations

import contextlib
import json
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Literal

from sandlease.errors import QuotaExceeded
from sandlease.ledger.rows import LEASES, POOLS, STORAGE
from sandlease.ledger.table import Db
from sandlease.server.fleet.space import LEASED, OWNER, REQUEST
from sandlease.server.policy import MAX_OF_A_KIND

if TYPE_CHECKING:
    from sandlease.server.fleet.tenant import Tenant

_LABELLED = "EXISTS (SELECT 1 FROM labels WHERE subject = id AND key = ? AND value = ?)"
_REQUESTED_BY = (
    "EXISTS (SELECT 1 FROM labels WHERE subject = id AND key = ? "
    "AND value IN (SELECT value FROM json_each(?)))"
)


@contextlib.asynccontextmanager
async def room_for(tenant: Tenant, count: int, holder: str) -> AsyncIterator[None]:
    """Reserve part of the quota for a request or a pool, until the ledger has it."""
    owner, most = tenant.token.name, tenant.token.max_sandboxes
    reserved = tenant.fleet.reserved[owner]
    ahead = dict(reserved)

    def recorded(db: Db) -> int:
        # Those ahead may be recorded at any moment, and must count once.
        skipped = [*ahead, holder]
        live = f"status <> 'deleted' AND {_LABELLED} AND NOT {_REQUESTED_BY}"
        count = LEASES.count(db, live, LEASED, owner, REQUEST, json.dumps(skipped))
        pools = POOLS.all(db, _LABELLED, OWNER, owner)
        return count + sum(pool.size for pool in pools if pool.name not in skipped)

    reserved[holder] = count
    try:
        used = sum(ahead.values()) + await tenant.fleet.core.ledger.read(recorded)
        if count and used + count > most:
            raise QuotaExceeded(
                f"the token {owner!r} may have {most} sandboxes, counting its pools' sizes, "
                f"and has {used}: destroy some, or ask for a token with a larger quota"
            )
        yield
    finally:
        del reserved[holder]


async def require_room(tenant: Tenant, kind: Literal["pool", "snapshot", "drive"]) -> None:
    ledger, mine = tenant.fleet.core.ledger, (OWNER, tenant.token.name)
    if kind == "pool":
        count = await ledger.read(POOLS.count, _LABELLED, *mine)
    else:
        count = await ledger.read(STORAGE.count, f"{_LABELLED} AND kind = ?", *mine, kind)
    if count >= MAX_OF_A_KIND:
        raise QuotaExceeded(f"a token may have {MAX_OF_A_KIND} {kind}s: delete some")
