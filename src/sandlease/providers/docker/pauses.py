"""Keeps a pause apart from the execs that are starting.

If Docker freezes an exec that is half started, it waits for it while holding a lock that the
unpause needs. Nothing can then resume or remove the container (moby/moby#27272).

So each side shows itself and then looks for the other. A pauser takes `LOCK`, then lists the execs.
An exec is created, which lists it, and is started only after a look at `LOCK`.
"""

import contextlib
from pathlib import Path

import anyio

from sandlease.errors import ProviderUnavailable
from sandlease.host.locks import locked
from sandlease.providers.docker.engine import Engine

LOCK = "held"
"""Its name in the container's folder."""

_POLL_SECONDS = 0.02
_UNCLAIMED_SECONDS = 1
_START_SECONDS = 60


async def outwait_pauser(folder: Path) -> None:
    """A lock's file exists only while it is held or after its holder was killed."""
    with contextlib.suppress(FileNotFoundError):
        while await anyio.Path(folder / LOCK).exists():
            async with locked(folder / LOCK, wait=False) as was_free:
                if was_free:
                    return
            await anyio.sleep(_POLL_SECONDS)


async def outwait_execs(engine: Engine, execs: list[str]) -> None:
    began = anyio.current_time()
    for name in execs:
        while (found := await engine.find(f"/exec/{name}/json")) and not found["Pid"]:
            waited = anyio.current_time() - began
            # One that waits for this pauser, or that was given up, is listed too.
            if not found["Running"] and waited > _UNCLAIMED_SECONDS:
                break
            if waited > _START_SECONDS:
                raise ProviderUnavailable(
                    f"a command has been starting for over {_START_SECONDS} s, and a pause now "
                    "would hang the container: try again once the engine has caught up"
                )
            await anyio.sleep(_POLL_SECONDS)
