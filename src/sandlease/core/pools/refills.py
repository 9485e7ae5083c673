"""Makes the members that pools lack. Only a warden does this."""

from sandlease.core.chains.chain import Chain
from sandlease.core.chains.registry import as_ours
from sandlease.core.context import Core
from sandlease.core.guarding import decisions
from sandlease.core.guarding.survey import take_survey
from sandlease.core.lifecycle.creation import provision
from sandlease.core.lifecycle.leases import Terms
from sandlease.errors import SandboxGone
from sandlease.ledger import pools, sandboxes
from sandlease.ledger.rows import PoolRow, SandboxRow
from sandlease.ledger.table import Db


def reserve_members(db: Db, core: Core, chain: Chain) -> list[tuple[PoolRow, SandboxRow]]:
    """Record the members that this chain's pools lack. The write lock keeps wardens in step."""
    survey = take_survey(db)
    return [
        (pool, pools.reserve_member(db, pool, core.me))
        for pool in survey.pools
        if decisions.is_refilled_by(pool, chain)
        for _ in range(decisions.shortfall(survey, pool))
    ]


async def make_member(core: Core, chain: Chain, pool: PoolRow, row: SandboxRow) -> None:
    try:
        await (await provision(core, chain, row, Terms(owner=None))).disconnect()
    except Exception as error:
        ended = await core.ledger.read(sandboxes.get, row.id)
        if ended.row.end_reason != "retired":
            ours = as_ours(error)
            # A member that died, or was swept away, says nothing about the next one.
            may_pass = ours.retryable or isinstance(ours, SandboxGone)
            await core.ledger.write(pools.note_refill, pool, str(ours), may_pass)
    else:
        await core.ledger.write(pools.note_refill, pool, None)
