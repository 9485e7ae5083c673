"""Keeps records true while no warden watches, as after a logout or a reboot."""

import contextlib

import anyio

from sandlease.core.chains.registry import Bound
from sandlease.core.context import Core
from sandlease.core.guarding import heartbeats
from sandlease.core.lifecycle import health
from sandlease.errors import SandleaseError
from sandlease.ledger.rows import RESOURCES, SCOPES, Resource
from sandlease.ledger.table import Db

_AT_ONCE = 16
_PATIENCE = 5.0
_IS_UP = """
    scope = ? AND key IN (
        SELECT resource FROM sandboxes WHERE status <> 'deleted' AND status IN ('running', 'paused')
"""


async def catch_up(core: Core, name_or_id: str | None = None) -> None:
    """Ask about one sandbox or all, where no warden does. It boots nothing, and never fails."""
    unwatched = await core.ledger.read(_unwatched, core, name_or_id)
    if not unwatched:
        return
    turns = anyio.Semaphore(_AT_ONCE)

    async def look(bound: Bound, resource: Resource) -> None:
        async with turns:
            with contextlib.suppress(SandleaseError):
                await health.examine(core, bound, resource.parent, health.Boot.NONE)

    async with anyio.create_task_group() as tasks:
        tasks.cancel_scope.deadline = anyio.current_time() + _PATIENCE
        for resources in unwatched:
            with contextlib.suppress(SandleaseError):
                bound = await anyio.to_thread.run_sync(core.registry.in_scope_of, resources[0])
                for resource in resources:
                    tasks.start_soon(look, bound, resource)


def _unwatched(db: Db, core: Core, name_or_id: str | None) -> list[list[Resource]]:
    """By scope."""
    which = [name_or_id] if name_or_id else []
    where = _IS_UP + ("AND ? IN (id, name))" if which else ")")
    scopes = (each.scope for each in SCOPES.all(db))
    unwatched = (scope for scope in scopes if not heartbeats.has_warden(core.home, scope))
    return [up for scope in unwatched if (up := RESOURCES.all(db, where, scope, *which))]
