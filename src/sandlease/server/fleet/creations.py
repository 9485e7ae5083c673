"""Creates and claims that are under way."""

from dataclasses import dataclass, field

import anyio

from sandlease.errors import SandboxGone
from sandlease.server.fleet.box import Box


@dataclass(eq=False)
class Creation:
    """It outlives its request, so that a retry can join it."""

    owner: str
    name: str | None
    request: str
    body: str
    scope: anyio.CancelScope = field(default_factory=anyio.CancelScope)
    finished: anyio.Event = field(default_factory=anyio.Event)
    outcome: Box | Exception = field(
        default_factory=lambda: SandboxGone("it was destroyed while it was being created")
    )

    async def result(self) -> Box:
        await self.finished.wait()
        if isinstance(self.outcome, Exception):
            raise self.outcome
        return self.outcome
