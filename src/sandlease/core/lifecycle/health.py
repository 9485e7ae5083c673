"""Notices that a sandbox has died, records why, and restarts or fails it."""

import time

from sandlease.contract import Capability, Fault, Request, State
from sandlease.core.chains.registry import Bound, as_ours
from sandlease.core.context import Core
from sandlease.core.guarding import decisions
from sandlease.core.lifecycle.leases import holding
from sandlease.core.storage.attachments import attached
from sandlease.errors import ProviderUnavailable, SandboxGone
from sandlease.host.processes import is_alive, pid_of
from sandlease.ledger import history, sandboxes
from sandlease.ledger.rows import Resource
from sandlease.ledger.sandboxes import Record
from sandlease.ledger.table import Db

MAX_RESTARTS = 3

_ENDINGS = {
    "released": "it was destroyed",
    "owner_died": "its owner died",
    "expired": "its ttl ran out",
    "idle": "it was idle for longer than its idle_timeout",
    "create_failed": "it was never finished",
    "retired": "its pool removed it",
    "home_copied": "it belongs to the home that this one was copied from",
}


async def examine(core: Core, bound: Bound, sandbox_id: str, revive: bool = False) -> Record:
    """Ask the provider, and bring the record up to date. `revive` boots one that is stopped."""
    record = await core.ledger.read(sandboxes.get, sandbox_id)
    if not record.row.is_usable or record.resource is None:
        return record
    state = await _inspect(core, bound, record.resource)
    if state and state.faults:
        await core.ledger.write(history.add, sandbox_id, state.faults)
    if state and state.instance and state.instance > record.row.instance:
        await core.ledger.write(sandboxes.change, sandbox_id, instance=state.instance)
    if _needs_action(state, revive or record.row.is_spare):
        # Look again under the hold: another process may have been restarting it.
        async with holding(core, sandbox_id) as (record, held):
            if held and _needs_action(state := await _inspect(core, bound, held), True):
                await _handle_death(core, bound, record, held, state)
    return await core.ledger.read(sandboxes.get, sandbox_id)


def gone(record: Record) -> SandboxGone:
    """The error for a call that a death or the end of the lease cut short."""
    row, errors = record.row, record.errors
    name = row.name or row.id
    if row.is_usable:
        cause = next((error for error in reversed(errors) if error.instance < row.instance), None)
        why = f": {cause.message}" if cause else ""
        return SandboxGone(f"sandbox {name} was restarted under this call{why}", cause, True)
    if cause := next((error for error in errors if error.fatal), None):
        return SandboxGone(f"sandbox {name} is gone ({cause.code}): {cause.message}", cause)
    return SandboxGone(f"sandbox {name} is gone: {_ENDINGS[row.end_reason or 'released']}")


async def note_outage(core: Core, bound: Bound, sandbox_id: str, error: Exception) -> None:
    ours = as_ours(error)
    fault = Fault(ours.code, f"{bound.name}: {ours}")
    await core.ledger.write(history.add_unless_repeated, sandbox_id, fault)


def _needs_action(state: State | None, revive: bool) -> bool:
    return not state or state.phase in ("dead", "deleting") or (revive and state.phase == "stopped")


async def _inspect(core: Core, bound: Bound, resource: Resource) -> State | None:
    try:
        return await bound.provider.inspect(bound.ref(resource))
    except Exception as error:
        await note_outage(core, bound, resource.parent, error)
        raise as_ours(error) from error


async def _handle_death(
    core: Core, bound: Bound, record: Record, held: Resource, state: State | None
) -> None:
    row = record.row
    if await core.ledger.write(end_if_lease_is_over, row.id):
        return
    cause = (state and state.cause) or _presumed_cause(bound, held, state)
    rebooted = state is not None and state.phase == "stopped"
    crashed = state is not None and state.phase == "dead" and row.spec.restart == "on-failure"
    can_restart = Capability.RESTART in bound.provider.capabilities and row.status != "creating"

    if can_restart and (rebooted or (crashed and row.restarts < MAX_RESTARTS)) and not row.is_spare:
        try:
            await bound.provider.restart(await _request(core, bound, record, held))
        except Exception as error:
            if rebooted or isinstance(error, ProviderUnavailable):
                await note_outage(core, bound, row.id, error)
                raise as_ours(error) from error
            cause = Fault(cause.code, f"{cause.message}; restarting it failed: {error}")
        else:
            await core.ledger.write(_note_restart, record, None if rebooted else cause)
            return
    elif crashed and row.restarts:
        cause = Fault(cause.code, f"{cause.message} (after {row.restarts} restarts)")
    await core.ledger.write(_fail, row.id, cause)


def end_if_lease_is_over(db: Db, sandbox_id: str) -> bool:
    """Without waiting for a warden: such a sandbox hasn't failed, and can't be renewed."""
    lease = sandboxes.lease(db, sandbox_id)
    if lease is None or lease.has_ended:
        return True
    if lease.owner and is_alive(lease.owner) is False:
        sandboxes.end(db, sandbox_id, "owner_died")
    elif lease.expires_at and lease.expires_at <= time.time():
        sandboxes.end(db, sandbox_id, "expired")
    else:
        return False
    return True


def _presumed_cause(bound: Bound, resource: Resource, state: State | None) -> Fault:
    if resource.deadline and resource.deadline <= time.time() + 1:
        return Fault("DEADLINE_PASSED", f"{bound.name} ended it at its own deadline")
    if state is None or state.phase == "deleting":
        return Fault("SANDBOX_LOST", f"something outside Sandlease removed it from {bound.name}")
    return Fault("VM_EXITED", f"it stopped, and {bound.name} gave no reason")


async def _request(core: Core, bound: Bound, record: Record, held: Resource) -> Request:
    row, rolling = record.row, bound.provider.rolling_deadline
    snapshot, drives = await core.ledger.read(attached, bound, row.id)
    return Request(
        ref=bound.ref(held),
        spec=row.whole_spec,
        lifetime=rolling and decisions.lifetime(row, rolling, time.time()),
        owner_pid=pid_of(row.owner) if row.owner else None,
        snapshot=snapshot,
        drives=drives,
    )


def _note_restart(db: Db, record: Record, cause: Fault | None) -> None:
    row = record.row
    if cause:
        also = [] if cause.code == "VM_EXITED" else [cause]
        restarted = Fault("VM_EXITED", f"{cause.message.rstrip('.')}; it was restarted")
        history.add(db, row.id, [*also, restarted])
    restarts = row.restarts + bool(cause)
    sandboxes.change(db, row.id, status="running", instance=row.instance + 1, restarts=restarts)


def _fail(db: Db, sandbox_id: str, cause: Fault) -> None:
    if sandboxes.change(db, sandbox_id, status="failed"):
        history.add(db, sandbox_id, [cause], fatal=True)
