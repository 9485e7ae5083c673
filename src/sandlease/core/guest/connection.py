"""One process's use of one sandbox."""

import contextlib
import os
import posixpath
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import TypeVar

import anyio
from anyio.abc import ByteStream
from msgspec import structs

from sandlease.contract import Capability, Fault, Ref
from sandlease.core.chains.chain import Chain
from sandlease.core.chains.registry import Bound, as_ours
from sandlease.core.context import Core
from sandlease.core.guest.traffic import Traffic
from sandlease.core.lifecycle import deadlines, health, teardown
from sandlease.core.lifecycle.health import Boot
from sandlease.core.lifecycle.leases import end_if_over, holding, keep_deadline
from sandlease.errors import (
    InvalidArgument,
    LedgerError,
    LimitReached,
    NotReady,
    ProviderUnavailable,
    SandboxGone,
    SandboxPaused,
    SandleaseError,
)
from sandlease.host import descriptors
from sandlease.ledger import history, sandboxes
from sandlease.ledger.rows import LEASES, PRESENCE, RESOURCES, Lease, Presence
from sandlease.ledger.sandboxes import Record
from sandlease.ledger.table import Db, new_id
from sandlease.model.spec import Network

T = TypeVar("T")

# A guest's connection breaks a moment before its provider can say that it died.
_DIAGNOSIS_DELAYS = (0, 0.02, 0.1, 0.3, 0.6, 1.0, 2.0)


async def connect(core: Core, name_or_id: str, revives: bool = True) -> "Connection":
    record = await core.ledger.read(sandboxes.get, name_or_id)
    if record.row.has_ended or not (record.row.is_usable or record.row.is_persistent):
        raise health.gone(record)
    await core.ledger.write(end_if_over, record.row.id)
    if record.row.status == "creating" or record.resource is None:
        raise NotReady(f"sandbox {name_or_id} is still being created: connect once it is running")
    if record.row.is_spare:
        raise NotReady(f"sandbox {name_or_id} waits in the pool {record.row.pool!r}: claim it")
    connection = Connection(core, *await core.reach(record.resource), record)
    connection.revives = revives
    await connection.guard.start()
    await connection.wake()
    if not connection.record.row.is_usable:
        raise health.gone(connection.record)
    return connection


class Connection:
    def __init__(self, core: Core, chain: Chain, bound: Bound, record: Record) -> None:
        assert record.resource
        self.core = core
        self.chain = chain
        self.guard = core.guard(chain)
        self.bound = bound
        self.provider = bound.provider
        self.record = record
        self.id = record.row.id
        self.ref = bound.ref(record.resource)
        self.spec = record.row.whole_spec
        self.on_disconnect: set[Callable[[], None]] = set()
        self.revives = True
        """A use boots a persistent sandbox that has died. Otherwise only `resume` does."""
        self._resource = record.resource
        self._traffic = Traffic(core, bound, self.id, self.ref)

    @property
    def is_own_process(self) -> bool:
        return os.getpid() == self.core.pid

    def require_own_process(self) -> None:
        if not self.is_own_process:
            raise InvalidArgument(
                f"this handle was inherited through a fork: use Sandbox.connect({self.id!r})"
            )

    def resolve(self, path: str) -> str:
        """Not normalized: only the guest knows what ".." means after a symlink."""
        return posixpath.join(self.record.row.workdir or "/", path)

    @contextlib.asynccontextmanager
    async def in_use(
        self, needs: Capability | None = None, paused_too: bool = False, retries: bool = False
    ) -> AsyncIterator[None]:
        """Wraps each use of the guest. It counts as activity, and a death gets its cause.

        Unless the caller `retries` after a restart, a sandbox that would come back is looked at
        first, since no warden may have noticed its death yet.
        """
        if needs:
            self.bound.require(needs)
        if not retries and self._would_come_back():
            await self.wake()
        presence = None
        if self.record.row.idle_timeout:
            presence = Presence(
                id=new_id("use"), subject=self.id, process=self.core.me, since=time.time()
            )
        transact = self.core.ledger.write if presence else self.core.ledger.read
        try:
            await transact(self._admit, paused_too, presence)
        except (SandboxGone, SandboxPaused):
            row = self.record.row
            may_come_back = row.status in ("stopped", "failed") and row.is_persistent
            # A server's other clients can resume it.
            if not (may_come_back or (row.status == "paused" and self.provider.catalog)):
                raise
            await self.wake()
            await transact(self._admit, paused_too, presence)
        try:
            async with self.diagnosed():
                yield
        finally:
            if presence:
                with anyio.CancelScope(shield=True):
                    await self.core.ledger.write(self._leave, presence)
                    if needs or paused_too:  # unlike a command, the guest doesn't see it as use
                        with contextlib.suppress(SandleaseError):
                            await deadlines.restart_idle_time(self.core, self.bound, self.id)
                self.guard.nudge()

    @contextlib.asynccontextmanager
    async def diagnosed(self) -> AsyncIterator[None]:
        instance = self.record.row.instance
        try:
            yield
        except SandboxGone as error:
            for delay in _DIAGNOSIS_DELAYS:
                await anyio.sleep(delay)
                await self.require_unharmed(instance)
            message = f"the connection to sandbox {self.id} broke, though it still runs: {error}"
            raise SandboxGone(message, retryable=True) from error
        except (ProviderUnavailable, LimitReached) as error:
            await health.note_outage(self.core, self.bound, self.id, error)
            raise
        except SandleaseError:
            raise
        except OSError as error:
            # A guest's errors come as OSError too.
            if descriptors.ran_out(error) and descriptors.are_short(reserve=16):
                raise descriptors.refusal() from error
            raise
        except Exception as error:
            await health.note_outage(self.core, self.bound, self.id, error)
            raise as_ours(error) from error

    async def observe(self, look: Callable[[Ref], Awaitable[T]]) -> T:
        """Ask the provider about the sandbox. That isn't activity, and works while it is paused."""
        await self.core.ledger.read(self._admit, True, None)
        async with self.diagnosed():
            return await look(self.ref)

    async def dial(self, port: int) -> ByteStream:
        """Connect to the guest's loopback. The traffic counts as activity."""
        return await self._traffic.dial(port)

    async def require_unharmed(self, instance: int) -> None:
        await self.wake()
        row = self.record.row
        if not row.is_usable or row.status == "stopped" or row.instance != instance:
            self.guard.nudge()
            raise health.gone(self.record)

    async def wake(self) -> None:
        """Refresh it for a use, which boots it if it is stopped."""
        await self.refresh(Boot.PERSISTENT if self.revives else Boot.INTERRUPTED)

    async def refresh(self, boot: Boot = Boot.ON_FAILURE) -> None:
        instance = self.record.row.instance
        self.record = await health.examine(self.core, self.bound, self.id, boot)
        if self.record.row.instance != instance:
            self.guard.nudge()

    async def reload(self) -> None:
        self.record = await self.core.ledger.read(sandboxes.get, self.id)

    async def note(self, *faults: Fault) -> None:
        await self.core.ledger.write(history.add, self.id, faults)
        await self.reload()

    async def change(self, **changes: object) -> None:
        """Update the record of a sandbox that must still be usable, and tell the warden."""

        def change(db: Db) -> tuple[Lease | None, Record | None]:
            end_if_over(db, self.id)
            usable = "status IN ('creating', 'running', 'paused', 'stopped')"
            before = sandboxes.lease(db, self.id)
            return before, sandboxes.change(db, self.id, usable, active_at=time.time(), **changes)

        known = self.record.row
        async with contextlib.AsyncExitStack() as stack:
            if "expires_at" in changes or changes.get("idle_timeout") or known.idle_timeout:
                moving = deadlines.changing(self.core, self.bound, self.id, changes)
                await stack.enter_async_context(moving)
            before, changed = await self.core.ledger.write(change)
        if changed is None:
            self.guard.nudge()
            await self.reload()
            raise health.gone(self.record)
        self.record = changed
        if changed.row.is_persistent or (before and before.is_persistent):
            await self.core.ledger.persist(self.id)
        await self.guard.start()

    async def set_paused(self, paused: bool) -> None:
        await self.reload()
        is_down = self.record.row.status in ("stopped", "failed")
        if is_down:
            await (self.wake() if paused else self.refresh(Boot.PERSISTENT))
            if self.record.row.status == "running" and not paused:
                await self.change()
                return
        self.bound.require(Capability.PAUSE)
        async with self.diagnosed(), holding(self.core, self.id) as (self.record, held):
            if held:
                with anyio.CancelScope(shield=True):
                    await (self.provider.pause if paused else self.provider.resume)(self.ref)
                    status = "paused" if paused else "running"
                    await self.core.ledger.write(sandboxes.change, self.id, status=status)
                    if not paused:  # A resume starts the provider's own deadline afresh.
                        await self.core.ledger.write(
                            RESOURCES.update, "key = ?", held.key, deadline_goal="resumed"
                        )
        if not paused:
            with contextlib.suppress(ProviderUnavailable):  # the warden tries again
                await keep_deadline(self.core, self.bound, self.id)
        await self.change()

    async def set_network(self, network: Network) -> None:
        if network != "none":
            wide = network == "public"
            self.bound.require(Capability.PUBLIC_NETWORK if wide else Capability.ALLOW_LIST)
        # Held and shielded, or a restart or a fork could bring the old rules back.
        async with self.in_use(Capability.SET_NETWORK, True):
            with anyio.CancelScope(shield=True):
                async with holding(self.core, self.id):
                    await self.provider.set_network(self.ref, network)
                    spec = structs.replace(self.record.row.spec, network=network)
                    await self.core.ledger.write(sandboxes.change, self.id, spec=spec)
                await self.change()

    async def disconnect(self) -> None:
        while self.on_disconnect:
            self.on_disconnect.pop()()
        # Whatever goes wrong in hanging up must not hide why we are leaving.
        with anyio.CancelScope(shield=True), contextlib.suppress(Exception):
            await self.provider.disconnect(self.ref)

    async def destroy(self, only_if_mine: bool = False) -> None:
        destroy = teardown.destroy(self.core, self.id, [self.bound], only_if_mine=only_if_mine)
        try:
            self.record = await teardown.leaving_the_rest_to(self.guard, destroy)
        except Exception as error:
            with anyio.CancelScope(shield=True):
                has_ledger = await anyio.to_thread.run_sync(self.core.ledger.is_in_place)
            if isinstance(error, LedgerError) and not has_ledger:
                if not only_if_mine or self.record.row.owner == self.core.me:
                    await teardown.destroy_unrecorded(self.bound, self._resource)
                    row = structs.replace(self.record.row, status="deleted", end_reason="released")
                    self.record = Record(row, None, self.record.errors)
                return
            with anyio.CancelScope(shield=True):
                await self.reload()
            raise
        finally:
            await self.disconnect()

    def _would_come_back(self) -> bool:
        can_restart = Capability.RESTART in self.provider.capabilities
        is_near = self.provider.catalog is None  # asking a server would double each call's time
        return self.revives and self.record.row.is_persistent and can_restart and is_near

    def _admit(self, db: Db, paused_too: bool, presence: Presence | None) -> None:
        lease = sandboxes.lease(db, self.id)
        known = self.record.row
        if not lease or (lease.status, lease.instance) != (known.status, known.instance):
            self.record = sandboxes.get(db, self.id)
        if not self.record.row.is_usable or self.record.row.status == "stopped":
            raise health.gone(self.record)
        if self.record.row.status == "paused" and not paused_too:
            raise SandboxPaused(f"sandbox {self.id} is paused: resume it first")
        if presence:
            PRESENCE.insert(db, presence)

    def _leave(self, db: Db, presence: Presence) -> None:
        PRESENCE.delete(db, "id = ?", presence.id)
        LEASES.update(db, "id = ?", self.id, active_at=time.time())
