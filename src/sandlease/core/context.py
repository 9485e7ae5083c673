"""What one process holds for one state home."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any, Protocol

import anyio

from sandlease.core.chains.chain import Chain, resolve_chain
from sandlease.core.chains.registry import Bound, Registry
from sandlease.errors import SandleaseError
from sandlease.host.processes import identify
from sandlease.ledger.database import Ledger
from sandlease.ledger.rows import Kind, Resource

log = logging.getLogger("sandlease")


class Guard(Protocol):
    """Whatever watches a chain's leases from outside their owner."""

    async def ensure(self) -> None:
        """Start it unless it is known to be running, without waking it."""

    async def start(self) -> None:
        """Make sure that it is running or starting, and will look at the ledger again."""

    async def confirm(self, bound: Bound) -> None:
        """Wait for its word that it is running and can reach this provider."""

    async def publish(self, sandbox_id: str) -> None:
        """Have it publish a sandbox's ports."""

    def nudge(self) -> None:
        """Tell it, if it is running, that the ledger has changed."""

    def refilled(self) -> anyio.Event:
        """An event for the next time that it has finished a pool's member."""


async def protect(guard: Guard, bound: Bound) -> None:
    """Return once something outside this process will clean up after it at this provider."""
    await (guard.start() if bound.provider.watches_owner else guard.confirm(bound))


class Core:
    """Making one blocks: it opens the ledger, so that a bad one is found before anything starts."""

    def __init__(self, home: Path, make_guard: Callable[["Core", Chain], Guard]) -> None:
        self.home = home
        self.ledger = Ledger(home)
        self.registry = Registry(self.ledger)
        self.pid = os.getpid()
        me = identify(self.pid)
        assert me is not None
        self.me = me
        self._make_guard = make_guard
        self._guards: dict[str, Guard] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def guard(self, chain: Chain) -> Guard:
        if chain.profile not in self._guards:
            self._guards[chain.profile] = self._make_guard(self, chain)
        return self._guards[chain.profile]

    async def rebuild(self, chain: Chain) -> Chain:
        """This process's own copy of a chain that it inherited through a fork."""
        return await anyio.to_thread.run_sync(
            lambda: Chain(tuple(map(self.registry.build, chain.bindings)))
        )

    async def reach(self, resource: Resource) -> tuple[Chain, Bound]:
        """The provider of something that exists, in the default chain if it is there, so that
        the two share a warden."""

        def reach() -> tuple[Chain, Bound]:
            bound = self.registry.in_scope_of(resource)
            with contextlib.suppress(SandleaseError):
                if bound in (default := resolve_chain(self.registry, None)).members:
                    return default, bound
            return Chain((bound,)), bound

        return await anyio.to_thread.run_sync(reach)

    def intent(self, bound: Bound, kind: Kind, key: str, parent: str, seconds: float) -> Resource:
        """The record of something about to be asked for, held by this process meanwhile."""
        return Resource(
            key=key,
            kind=kind,
            parent=parent,
            binding=bound.stored,
            scope=bound.scope,
            settling_time=bound.provider.settling_time,
            holder=self.me,
            held_until=time.time() + seconds,
        )

    def in_background(self, work: Coroutine[Any, Any, None]) -> None:
        """Run work that outlives the call that began it."""
        task = asyncio.create_task(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
