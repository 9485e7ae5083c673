"""Keeps a lease's deadlines at a provider whose sandboxes can end themselves.

The provider's are never earlier than the ledger's, wherever a change is cut short.
"""

import contextlib
from collections.abc import AsyncIterator, Mapping
from typing import Any

from sandlease.contract import Provider, Ref
from sandlease.core.chains.registry import Bound
from sandlease.core.context import Core
from sandlease.core.lifecycle.leases import holding
from sandlease.errors import SandboxGone

_FIELDS = ("expires_at", "idle_timeout")


def are_kept_by(provider: Provider) -> bool:
    return type(provider).set_deadlines is not Provider.set_deadlines


async def begin(
    bound: Bound, ref: Ref, expires_at: float | None, idle_timeout: float | None
) -> None:
    """For a boot that no other process can renew yet."""
    if expires_at or idle_timeout:
        await bound.provider.set_deadlines(ref, expires_at, idle_timeout)


@contextlib.asynccontextmanager
async def changing(
    core: Core, bound: Bound, sandbox_id: str, changes: Mapping[str, Any]
) -> AsyncIterator[None]:
    """Wraps the write of these changes. What moves later does so before it, the rest after.

    It is under a hold, so that two processes can't leave the provider with the older terms.
    """
    if not are_kept_by(bound.provider):
        yield
        return
    async with holding(core, sandbox_id) as (record, held):
        old = [getattr(record.row, field) for field in _FIELDS]
        new = [changes.get(field, was) for field, was in zip(_FIELDS, old, strict=True)]
        later = [was and now and max(was, now) for was, now in zip(old, new, strict=True)]

        async def tell(deadlines: list[float | None]) -> None:
            # One that is down gets them when it restarts.
            with contextlib.suppress(SandboxGone):
                if held:
                    await bound.provider.set_deadlines(bound.ref(held), *deadlines)

        if any(old):
            await tell(later)
        yield
        if new != later:
            await tell(new)


async def restart_idle_time(core: Core, bound: Bound, sandbox_id: str) -> None:
    """Tell the provider of activity that it may not have seen."""
    async with changing(core, bound, sandbox_id, {}):
        pass
