"""The warden's loop. It sleeps until an owner dies, a deadline comes or a client nudges it."""

import contextlib
import math
import os
import socket
import time
from collections.abc import Hashable
from functools import partial
from pathlib import Path

import anyio

from sandlease.core.chains.chain import Chain
from sandlease.core.chains.registry import Bound, pick
from sandlease.core.context import Core, log
from sandlease.core.guarding import decisions, heartbeats
from sandlease.core.guarding.launch import listen, warden_file
from sandlease.core.guarding.reconcile import Jobs, Reconciler, Work, doom_orphans
from sandlease.core.guarding.survey import Survey, take_survey
from sandlease.core.lifecycle import health
from sandlease.core.pools import refills
from sandlease.errors import LedgerError
from sandlease.host.processes import wait_for_exit
from sandlease.ledger import sandboxes
from sandlease.ledger.rows import SCOPES, Binding, PoolRow, Resource, SandboxRow
from sandlease.warden.clients import Clients
from sandlease.warden.publisher import Publisher

LINGER = 3.0
"""How long it stays with nothing to guard, in case the next sandbox is on its way."""
_SWEEP_INTERVAL = 300.0
_REST = 0.05
_WATCH_AFTER = 0.25


class Warden:
    """Also the `Guard` of the core that runs inside it."""

    def __init__(self, home: Path, profile: str) -> None:
        self._core = Core(home, lambda core, chain: self)
        self._socket_path = warden_file(home, profile, "sock")
        self._space_lock = heartbeats.take_lock(home)
        self._woken = anyio.Event()
        self._stepped_at = time.time()
        self._woke_at = -math.inf

    async def run(self, bindings: list[Binding], listener: socket.socket) -> None:
        self._chain = Chain(tuple(map(self._core.registry.build, bindings)))
        os.chdir("/")  # or we would keep the owner's folder from being unmounted
        self._publisher = Publisher(self._core, self._chain.usable)
        self._clients = Clients(self._chain, self._publisher, self.nudge)
        while True:
            async with anyio.create_task_group() as tasks:
                self._jobs = Jobs(tasks, self.nudge, pause=1)
                self._watches = Jobs(tasks, self.nudge, pause=5)
                tasks.start_soon(self._clients.serve, listener)
                tasks.start_soon(self._keep_house)
                await self._guard_until_idle()
                tasks.cancel_scope.cancel()
            # A client writes the ledger before it writes to us. So either this survey sees its
            # lease, or its write fails on the closed socket and it starts another warden.
            if not self._has_work(await self._core.ledger.read(take_survey)):
                break
            listener = listen(self._socket_path)
        await self._core.ledger.scrub()
        for bound in self._chain.usable:
            await bound.provider.aclose()

    async def ensure(self) -> None:
        pass

    async def start(self) -> None:
        self.nudge()

    async def confirm(self, bound: Bound) -> None:
        self.nudge()

    async def publish(self, sandbox_id: str) -> None:
        await self._publisher.publish(sandbox_id)

    def nudge(self) -> None:
        self._woken.set()

    def refilled(self) -> anyio.Event:
        raise NotImplementedError("a warden makes no claims")

    async def _guard_until_idle(self) -> None:
        reconciler = Reconciler(self._core, self._chain.usable, self._jobs)
        busy_at = time.monotonic()
        while True:
            self._woken = anyio.Event()
            began = time.monotonic()
            try:
                survey, next_at = await reconciler.step(self._has_been_awake())
                await self._tend(survey)
                if self._has_work(survey) or self._clients.heard_since(busy_at):
                    busy_at = began
                elif began - busy_at >= LINGER:
                    return
                if not self._has_work(survey):
                    next_at = min(next_at, time.time() + LINGER)
            except LedgerError:
                log.exception("the step failed")
                next_at = time.time() + 1
            # A busy owner nudges often: keep to a small share of a core, however many leases.
            await anyio.sleep(min(0.25, max(_REST, 4 * (time.monotonic() - began))))
            with anyio.move_on_after(next_at - time.time()):
                await self._woken.wait()

    async def _tend(self, survey: Survey) -> None:
        """What only a process that stays can do: watch, publish ports and refill."""
        watches: dict[Hashable, Work] = {
            process: partial(wait_for_exit, process)
            for process, alive in survey.alive.items()
            if alive and process != self._core.me
        }
        for lease in survey.leases:
            resource = survey.resources.get(lease.resource or "")
            bound = resource and pick(self._chain.usable, resource)
            if resource and bound and lease.status in ("running", "paused"):
                watches[lease.id, lease.instance] = partial(
                    self._watch, bound, resource, lease.instance
                )
        self._watches.keep_only(watches)
        await self._publisher.follow(survey)

        ours = (pool for pool in survey.pools if decisions.is_refilled_by(pool, self._chain))
        if (
            any(decisions.shortfall(survey, pool) for pool in ours)
            and self._core.ledger.is_in_place()
        ):
            reserve = partial(refills.reserve_members, core=self._core, chain=self._chain)
            for pool, row in await self._core.ledger.write_new(reserve):
                self._jobs.start(row.id, partial(self._refill, pool, row))

    async def _watch(self, bound: Bound, resource: Resource, instance: int) -> None:
        # Many sandboxes are gone within moments, and their owners would notice a death themselves.
        await anyio.sleep(_WATCH_AFTER)
        try:
            async with contextlib.aclosing(bound.provider.watch(bound.ref(resource))) as changes:
                async for _ in changes:
                    row = (await health.examine(self._core, bound, resource.parent)).row
                    if not row.is_usable or row.instance != instance:
                        return
        except Exception:
            log.debug("watching %s failed", resource.parent, exc_info=True)
        finally:
            with anyio.CancelScope(shield=True):
                await bound.provider.disconnect(bound.ref(resource))
        # The stream ended or broke. One look records why, and the next step watches again.
        await health.examine(self._core, bound, resource.parent)
        await anyio.sleep(1)

    async def _refill(self, pool: PoolRow, row: SandboxRow) -> None:
        await refills.make_member(self._core, self._chain, pool, row)
        self._clients.announce_refill()

    async def _keep_house(self) -> None:
        ledger, swept_at = self._core.ledger, -math.inf
        while True:
            with contextlib.suppress(LedgerError):
                await ledger.write(heartbeats.beat)
                await ledger.write(sandboxes.prune, time.time())
                if time.monotonic() - swept_at > _SWEEP_INTERVAL:
                    swept_at = time.monotonic()
                    for scope in await ledger.read(SCOPES.all):
                        if bound := pick(self._chain.usable, scope):
                            self._jobs.start(scope.scope, partial(doom_orphans, self._core, bound))
            await anyio.sleep(heartbeats.INTERVAL)
            with contextlib.suppress(LedgerError):
                await ledger.scrub()
            self.nudge()

    def _has_been_awake(self) -> bool:
        """If the machine slept, so did the wardens that vouch for the owners that we can't see."""
        now, a_while = time.time(), 2 * heartbeats.INTERVAL
        if now - self._stepped_at > a_while:
            self._woke_at = now
        self._stepped_at = now
        return now - self._woke_at > a_while

    def _has_work(self, survey: Survey) -> bool:
        # With its home deleted nobody can reach it, so it only sees live owners out.
        owned = any(lease.owner and not lease.has_ended for lease in survey.leases)
        return decisions.has_work(survey, self._chain) and (
            owned or self._core.ledger.is_in_place()
        )
