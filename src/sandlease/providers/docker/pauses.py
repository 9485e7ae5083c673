"""Keeps a pause apart from the execs that are starting.

If Docker freezes an exec that is half started, it waits for it while holding a lock that the
unpause needs. Nothing can then resume or remove the container (moby/moby#27272).

So each side shows itself and then looks for the other. A pauser takes `LOCK`, then lists the execs.
An exec is created, which lists it, and is started only after a look at `LOCK`.
"""

import contextlib
from collections.abc import AsyncIterator
from pathlib import Path

import anyio

from sandlease.errors import ProviderUnavailable
from sandlease.host.locks import locked
from sandlease.providers.docker.engine import Engine, Json

LOCK = "held"
"""Its name in the container's folder."""

_POLL_SECONDS = 0.02
_UNCLAIMED_SECONDS = 1
_LANDING_SECONDS = 1
_START_SECONDS = 60


async def outwait_pauser(folder: Path) -> None:
    """A lock's file exists only while it is held or after its holder was killed."""
    with contextlib.suppress(FileNotFoundError):
        while await anyio.Path(folder / LOCK).exists():
            async with locked(folder / LOCK, wait=False) as was_free:
                if was_free:
                    return
            await anyio.sleep(_POLL_SECONDS)


async def outwait_execs(engine: Engine, container: Json) -> None:
    began = anyio.current_time()
    for name in container["ExecIDs"] or []:
        while True:
            waited = anyio.current_time() - began  # Before the look, whose answer may come late.
            found = await engine.find(f"/exec/{name}/json")
            if not found or found["Pid"]:
                break
            # One that waits for this pauser, or that was given up, is listed too.
            if not found["Running"] and waited > _UNCLAIMED_SECONDS:
                break
            if waited > _START_SECONDS:
                raise ProviderUnavailable(
                    f"a command is still starting in {container['Name'].lstrip('/')} after "
                    f"{_START_SECONDS} s, and a pause now would hang that container: try again "
                    "once the engine has caught up"
                )
            await anyio.sleep(_POLL_SECONDS)


@contextlib.asynccontextmanager
async def on_its_way() -> AsyncIterator[None]:
    """The engine carries out a pause whose caller was cancelled, so that one stays until it has."""
    landed = anyio.current_time() + _LANDING_SECONDS
    try:
        yield
    except anyio.get_cancelled_exc_class():
        with anyio.CancelScope(shield=True):
            await anyio.sleep_until(landed)
        raise
