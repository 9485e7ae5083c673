"""A lease's terms, the hold on its sandbox, and the provider's own deadline."""

import contextlib
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

import anyio

from sandlease.contract import Fault
from sandlease.core.chains.registry import Bound, as_ours
from sandlease.core.context import Core
from sandlease.core.guarding import decisions
from sandlease.errors import InvalidArgument, ProviderUnavailable, SandboxGone
from sandlease.host.processes import ProcessId, identify, is_alive
from sandlease.ledger import history, resources, sandboxes
from sandlease.ledger.rows import PRESENCE, RESOURCES, Resource
from sandlease.ledger.sandboxes import Record
from sandlease.ledger.table import Db
from sandlease.model.options import parse_count
from sandlease.model.units import Duration, parse_optional_duration


@dataclass(frozen=True)
class Terms:
    """How a new sandbox is held once it has been handed to its caller."""

    owner: ProcessId | None
    ttl: float | None = None
    idle_timeout: float | None = None
    keep_on_failure: float | None = None
    ends_with_block: bool = False


async def parse_terms(
    core: Core,
    persistent: bool,
    owner: int | None,
    ttl: Duration | None,
    idle_timeout: Duration | None,
    keep_on_failure: Duration | None,
) -> Terms:
    if not isinstance(persistent, bool):
        raise InvalidArgument(f"persistent is True or False, not {persistent!r:.80}")
    holder = None if persistent else core.me
    if owner is not None:
        if persistent:
            raise InvalidArgument("pass owner or persistent, not both: a persistent one has none")
        holder = await anyio.to_thread.run_sync(identify, parse_count(owner, "owner", 1, 2**31 - 1))
        if holder is None:
            raise InvalidArgument(f"owner must be a running process, and none has the pid {owner}")
    return Terms(
        holder,
        parse_optional_duration(ttl, "ttl"),
        parse_optional_duration(idle_timeout, "idle_timeout"),
        parse_optional_duration(keep_on_failure, "keep_on_failure"),
        ends_with_block=not persistent and owner is None,
    )


def end_if_over(db: Db, sandbox_id: str, death: Fault | None = None) -> bool:
    """Without waiting for a warden: such a sandbox hasn't failed, and can't be renewed.

    `death` is why it is down, which may be that it has kept its own deadlines.
    """
    lease, now = sandboxes.lease(db, sandbox_id), time.time()
    if lease is None or lease.has_ended:
        return True

    def has_idled(timeout: float) -> bool:
        if lease.active_at + timeout > now:
            return False
        users = (present.process for present in PRESENCE.all(db, "subject = ?", sandbox_id))
        # A user that has died may have done so just now, so only the sandbox's end shows idleness.
        return not any(death is None or is_alive(user) is not False for user in users)

    if lease.owner and is_alive(lease.owner) is False:
        sandboxes.end(db, sandbox_id, "owner_died")
    elif lease.expires_at and lease.expires_at <= now:
        sandboxes.end(db, sandbox_id, "expired")
    elif lease.idle_timeout and has_idled(lease.idle_timeout):
        sandboxes.end(db, sandbox_id, "idle")
    else:
        return False
    return True


@contextlib.asynccontextmanager
async def holding(core: Core, sandbox_id: str) -> AsyncIterator[tuple[Record, Resource | None]]:
    """Be the only process that acts on a sandbox. The resource is None if it's no longer usable."""

    def hold(db: Db) -> tuple[Record, Resource | None]:
        record = sandboxes.get(db, sandbox_id)
        key = record.row.resource if record.row.is_usable else None
        return record, resources.hold(db, key, core.me) if key else None

    while True:
        record, held = await core.ledger.write(hold)
        if held or not (record.row.is_usable and record.resource):
            break
        await anyio.sleep(0.02)
    try:
        with anyio.move_on_after(resources.HOLD - 5) as scope:
            yield record, held
    finally:
        if held:
            with anyio.CancelScope(shield=True):
                await core.ledger.write(resources.release, held)
    if scope.cancelled_caught:
        raise ProviderUnavailable(f"{record.row.provider} didn't answer in time")


async def keep_deadline(core: Core, bound: Bound, sandbox_id: str) -> None:
    """Move the provider's own deadline to where the lease needs it.

    Under a hold, so that a late rolling renewal can't undo a `detach`.
    """
    rolling = bound.provider.rolling_deadline
    if rolling is None:
        return
    async with holding(core, sandbox_id) as (record, held):
        if held is None or decisions.renewal_at(record.row, held, rolling) > time.time():
            return
        lifetime = decisions.lifetime(record.row, rolling, time.time())
        try:
            deadline = await bound.provider.renew(bound.ref(held), lifetime)
        except SandboxGone:
            raise
        except Exception as error:
            ours = as_ours(error)
            fault = Fault(ours.code, f"{bound.name} didn't renew its deadline: {ours}")
            await core.ledger.write(history.add_unless_repeated, sandbox_id, fault)
            raise ours from error
        await core.ledger.write(
            RESOURCES.update,
            "key = ? AND state = 'live'",
            held.key,
            deadline=deadline,
            deadline_goal=decisions.deadline_goal(record.row),
            retry_at=time.time() + rolling / 6,
        )
