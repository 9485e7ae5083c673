"""Notices that a sandbox has died, records why, and restarts, stops or fails it."""

import contextlib
import enum
import time

from sandlease.contract import Capability, Fault, Request, State
from sandlease.core.chains.registry import Bound, as_ours
from sandlease.core.context import Core
from sandlease.core.guarding import decisions
from sandlease.core.lifecycle import deadlines
from sandlease.core.lifecycle.leases import end_if_over, holding
from sandlease.core.storage.attachments import attached
from sandlease.errors import ProviderUnavailable, SandboxGone, SandleaseError
from sandlease.host.processes import pid_of
from sandlease.ledger import history, sandboxes
from sandlease.ledger.rows import Resource, SandboxRow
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
    "home_deleted": "its state home was deleted",
}


class Boot(enum.IntEnum):
    """Which sandboxes a look may boot again. Each includes those before it."""

    NONE = enum.auto()
    ON_FAILURE = enum.auto()
    """One that has died and has `restart="on-failure"`."""
    INTERRUPTED = enum.auto()
    """One that a reboot or an upgrade has stopped. A pool's member is replaced instead."""
    PERSISTENT = enum.auto()
    """One that has died and is persistent."""


async def examine(
    core: Core, bound: Bound, sandbox_id: str, boot: Boot = Boot.ON_FAILURE
) -> Record:
    """Ask the provider, and bring the record up to date."""
    record = await core.ledger.read(sandboxes.get, sandbox_id)
    has_failed = record.row.status == "failed"
    may_come_back = has_failed and boot == Boot.PERSISTENT and record.row.is_persistent
    if not (record.row.is_usable or may_come_back) or record.resource is None:
        return record
    state = await _inspect(core, bound, record.resource)
    if has_failed:
        if not _can_restart(bound, record.row, state):
            return record
        record = await core.ledger.write(_reopen, sandbox_id)
    if state and state.faults:
        await core.ledger.write(history.add, sandbox_id, state.faults)
    if state and state.instance and state.instance > record.row.instance:
        await core.ledger.write(sandboxes.change, sandbox_id, instance=state.instance)
    if _needs_action(bound, record.row, state, boot):
        # Look again under the hold: another process may have been restarting or pausing it.
        async with holding(core, sandbox_id) as (record, held):
            if held and _needs_action(
                bound, record.row, state := await _inspect(core, bound, held), boot
            ):
                if state and state.phase in ("running", "paused"):
                    await core.ledger.write(sandboxes.change, sandbox_id, status=state.phase)
                else:
                    await _handle_death(core, bound, record, held, state, boot)
    return await core.ledger.read(sandboxes.get, sandbox_id)


def gone(record: Record) -> SandboxGone:
    """The error for a call that a death or the end of the lease cut short."""
    row, errors = record.row, record.errors
    name = row.name or row.id
    if row.status == "stopped":
        cause = next((error for error in reversed(errors) if error.instance == row.instance), None)
        why = f" ({cause.code}: {cause.message})" if cause else ""
        return SandboxGone(f"sandbox {name} is stopped{why}: resume it to boot it again", cause)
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


def _needs_action(bound: Bound, row: SandboxRow, state: State | None, boot: Boot) -> bool:
    if state is None or state.phase == "deleting":
        return True
    if state.phase in ("running", "paused"):
        # A server's other clients can pause and resume it, and a restart can go unrecorded.
        is_shared = bound.provider.catalog is not None and row.status != "creating"
        return row.status != state.phase and (is_shared or row.status == "stopped")
    if state.phase == "dead":
        return row.status != "stopped" or boot == Boot.PERSISTENT
    if state.phase == "stopped":
        # With a cause it still runs, and a program of the release that started it may be using it.
        is_news = row.owner is None and row.status != "stopped" and not state.cause
        return is_news or boot >= Boot.INTERRUPTED
    return False


def _can_restart(bound: Bound, row: SandboxRow, state: State | None) -> bool:
    has_files = state is not None and state.phase in ("dead", "stopped")
    is_in_use = row.status != "creating" and not row.is_spare
    return has_files and is_in_use and Capability.RESTART in bound.provider.capabilities


async def _inspect(core: Core, bound: Bound, resource: Resource) -> State | None:
    try:
        return await bound.provider.inspect(bound.ref(resource))
    except Exception as error:
        await note_outage(core, bound, resource.parent, error)
        raise as_ours(error) from error


async def _handle_death(
    core: Core, bound: Bound, record: Record, held: Resource, state: State | None, boot: Boot
) -> None:
    row, write = record.row, core.ledger.write
    cause = (state and state.cause) or _presumed_cause(bound, held, state)
    was_interrupted = state is not None and state.phase == "stopped"
    ended_itself = cause.code == "DEADLINE_PASSED" and deadlines.are_kept_by(bound.provider)
    if await write(end_if_over, row.id, cause):
        return
    if ended_itself and row.idle_timeout:
        await write(sandboxes.end, row.id, "idle")
    elif was_interrupted and row.is_spare:
        await write(sandboxes.end, row.id, "retired")
    elif not _can_restart(bound, row, state):
        await write(_fail, row.id, cause)
    elif not was_interrupted:
        await _handle_crash(core, bound, record, held, cause, boot)
    elif boot >= Boot.INTERRUPTED:
        await _restart(core, bound, record, held, state.cause if state else None)
    else:
        await write(_stop, row.id, None)


async def _handle_crash(
    core: Core, bound: Bound, record: Record, held: Resource, cause: Fault, boot: Boot
) -> None:
    row = record.row
    # A server has already restarted it as often as it will.
    if row.spec.restart == "on-failure" and row.status != "stopped" and not bound.provider.catalog:
        if row.restarts >= MAX_RESTARTS:
            cause = Fault(cause.code, f"{cause.message} (after {row.restarts} restarts)")
        elif boot >= Boot.ON_FAILURE:
            try:
                await _restart(core, bound, record, held, cause, counts=True)
            except ProviderUnavailable:
                raise
            except SandleaseError as error:
                cause = Fault(cause.code, f"{cause.message}; restarting it failed: {error}")
            else:
                return
        elif not row.is_persistent:
            return  # the next warden restarts it
    await core.ledger.write(_stop if row.is_persistent else _fail, row.id, cause)
    if row.is_persistent and boot == Boot.PERSISTENT:
        await _restart(core, bound, record, held, None)


async def _restart(
    core: Core,
    bound: Bound,
    record: Record,
    held: Resource,
    cause: Fault | None,
    counts: bool = False,
) -> None:
    row = record.row
    try:
        await bound.provider.restart(await _request(core, bound, record, held))
    except Exception as error:
        await note_outage(core, bound, row.id, error)
        raise as_ours(error) from error
    await core.ledger.write(_note_restart, row, cause, counts)
    with contextlib.suppress(SandboxGone):  # the next look finds that
        await deadlines.begin(bound, bound.ref(held), row.expires_at, row.idle_timeout)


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
        lasting=row.is_persistent,
        snapshot=snapshot,
        drives=drives,
    )


def _note_restart(db: Db, row: SandboxRow, cause: Fault | None, counts: bool) -> None:
    if cause:
        also = [] if cause.code == "VM_EXITED" else [cause]
        restarted = Fault("VM_EXITED", f"{cause.message.rstrip('.')}; it was restarted")
        history.add(db, row.id, [*also, restarted])
    restarts = row.restarts + counts
    sandboxes.change(db, row.id, status="running", instance=row.instance + 1, restarts=restarts)


def _stop(db: Db, sandbox_id: str, cause: Fault | None) -> None:
    if sandboxes.change(db, sandbox_id, "status IN ('running', 'paused')", status="stopped"):
        history.add(db, sandbox_id, [cause] if cause else [])


def _reopen(db: Db, sandbox_id: str) -> Record:
    if sandboxes.change(db, sandbox_id, "status = 'failed'", status="stopped"):
        history.mark_survived(db, sandbox_id)
    return sandboxes.get(db, sandbox_id)


def _fail(db: Db, sandbox_id: str, cause: Fault) -> None:
    if sandboxes.change(db, sandbox_id, status="failed"):
        history.add(db, sandbox_id, [cause], fatal=True)
