"""From a spec to a running sandbox, in one span that any failure or cancellation cleans up."""

import contextlib
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from typing import TypeVar

import anyio

from sandlease.contract import Fault
from sandlease.core.chains.chain import Chain, nobody_served
from sandlease.core.chains.registry import Bound, as_ours
from sandlease.core.context import Core, log
from sandlease.core.guarding.reconcile import reap
from sandlease.core.guest import homes
from sandlease.core.guest.commands import run_setup
from sandlease.core.guest.connection import Connection
from sandlease.core.lifecycle import teardown, tenure
from sandlease.core.lifecycle.attempt import Attempt, Served
from sandlease.core.lifecycle.leases import Terms
from sandlease.core.storage.snapshots import take_snapshot
from sandlease.errors import (
    NameTaken,
    ProviderUnavailable,
    SandleaseError,
    SetupFailed,
    Unsupported,
)
from sandlease.ledger import history, resources, sandboxes
from sandlease.ledger.rows import SandboxRow, Scope
from sandlease.ledger.table import Db
from sandlease.model.spec import Claim, Spec

T = TypeVar("T")

COOL_DOWN = 30.0


async def create(
    core: Core,
    chain: Chain,
    spec: Spec,
    terms: Terms,
    name: str | None = None,
    claim: Claim | None = None,
) -> Connection:
    """The caller owns the sandbox until this returns, whatever the terms say."""
    row = sandboxes.draft(spec, core.me, name)
    if chain.usable:
        await core.guard(chain).ensure()
    await under_name(core, name, partial(core.ledger.write_new, sandboxes.add, row))
    return await provision(core, chain, row, terms, claim)


async def provision(
    core: Core, chain: Chain, row: SandboxRow, terms: Terms, claim: Claim | None = None
) -> Connection:
    """Make the sandbox for a record that this process has just added."""
    kept: SetupFailed | None = None
    async with destroyed_on_failure(core, chain, row.id):
        served = await _try_in_turn(Attempt(core, core.guard(chain), row, terms, claim), chain)
        connection = Connection(core, chain, served.bound, served.record)
        if served.record.row.status == "running":
            await connection.guard.start()
            return connection
        if row.spec.ports:
            await connection.guard.publish(row.id)
        try:
            await _set_up(connection, served)
        except SetupFailed as error:
            if not terms.keep_on_failure:
                raise
            kept = error
            await core.ledger.write(history.add, row.id, [Fault(error.code, str(error))])
            try:
                await tenure.keep(connection, terms.keep_on_failure, error)
            except SandleaseError:
                raise error from None
        else:
            await tenure.begin(connection, terms)
    if kept:
        raise kept
    return connection


async def under_name(core: Core, name: str | None, write: Callable[[], Awaitable[T]]) -> T:
    """Take a name, also from a sandbox whose lease is over and that no warden has swept yet."""
    with contextlib.suppress(NameTaken):
        return await write()
    await reap(core, judge_unseen=False)
    bearer = await core.ledger.read(sandboxes.get, name or "")
    if bearer.row.has_ended:
        with anyio.move_on_after(10), contextlib.suppress(SandleaseError):
            await teardown.purge(core, bearer.row.id, [])
    return await write()


@contextlib.asynccontextmanager
async def destroyed_on_failure(core: Core, chain: Chain, sandbox_id: str) -> AsyncIterator[None]:
    try:
        yield
    except BaseException as error:
        cause = teardown.cause_of(error)
        destroy = teardown.destroy(
            core, sandbox_id, chain.usable, reason="create_failed", cause=cause
        )
        async with teardown.keeping_the_cause(error):
            await teardown.leaving_the_rest_to(core.guard(chain), destroy)
        raise


async def _try_in_turn(attempt: Attempt, chain: Chain) -> Served:
    ledger, members = attempt.core.ledger, list(chain.members)
    if len(chain.usable) > 1:
        cooling = await ledger.read(resources.cooling_scopes)
        members.sort(key=lambda member: isinstance(member, Bound) and member.scope in cooling)

    refusals: list[tuple[str, SandleaseError]] = []
    for number, member in enumerate(members, start=1):
        try:
            return await attempt.run(member, number)
        except Exception as raised:
            error = as_ours(raised)
            if not isinstance(error, Unsupported | ProviderUnavailable):
                raise error from raised.__cause__
            log.debug("%s didn't serve %s", member.name, attempt.row.id, exc_info=True)
        refusals.append((member.name, error))
        scope = None
        if isinstance(member, Bound) and isinstance(error, ProviderUnavailable):
            scope = Scope(member.scope, member.stored, time.time() + COOL_DOWN)
        fault = Fault(error.code, f"{member.name}: {error}")
        await ledger.write(_note_refusal, attempt.row.id, fault, scope)
    raise nobody_served(refusals)


def _note_refusal(db: Db, sandbox_id: str, fault: Fault, cooling: Scope | None) -> None:
    history.add(db, sandbox_id, [fault])
    if cooling:
        resources.note_scope(db, cooling)


async def _set_up(connection: Connection, served: Served) -> None:
    if homes.works_at_home(connection.spec):
        await homes.make_workdir(connection)
    if served.setup:
        await run_setup(connection, served.setup, connection.spec.setup_timeout)
    if served.cache_as:
        with contextlib.suppress(NameTaken):  # an identical create got there first
            await take_snapshot(connection, served.cache_as, {})
