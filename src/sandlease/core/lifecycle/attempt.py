"""One provider's turn at making a sandbox."""

import contextlib
import time
from dataclasses import dataclass

import anyio
from msgspec import structs

from sandlease.contract import Created, Provider, Request
from sandlease.core.chains.chain import MAX_CHAIN
from sandlease.core.chains.registry import Bound, Broken, as_ours
from sandlease.core.chains.screening import screen, screen_created
from sandlease.core.context import Core, Guard, protect
from sandlease.core.guarding.decisions import deadline_goal
from sandlease.core.guest.homes import works_at_home
from sandlease.core.lifecycle import deadlines, health
from sandlease.core.lifecycle.leases import Terms
from sandlease.core.lifecycle.teardown import discard
from sandlease.core.storage import attachments
from sandlease.errors import ImageRefused, InUse, NotFound, ProviderUnavailable, SnapshotNotFound
from sandlease.ledger import listing, resources, sandboxes, storage
from sandlease.ledger.rows import Resource, SandboxRow
from sandlease.ledger.sandboxes import Record
from sandlease.ledger.table import Db
from sandlease.model.spec import Claim, Spec


@dataclass(frozen=True)
class Served:
    bound: Bound
    record: Record
    setup: str | None
    """What is still to run. Nothing is, after a hit in the setup cache."""
    cache_as: str | None
    """The snapshot to take after that."""


@dataclass(frozen=True)
class Attempt:
    core: Core
    guard: Guard
    row: SandboxRow
    terms: Terms
    claim: Claim | None = None

    async def run(self, member: Bound | Broken, number: int) -> Served:
        spec = self.row.whole_spec
        if isinstance(member, Bound):
            await protect(self.guard, member)
        bound = await screen(member, spec)
        image_id = spec.snapshot or self.claim or await bound.provider.prepare_for(spec)
        if not (spec.cache_setup and spec.setup and image_id):
            return Served(bound, await self._create(bound, spec, number), spec.setup, None)

        cache = await self._cache_name(bound, str(image_id), spec)
        if await self._is_cached(bound, cache):
            cached = structs.replace(spec, image=None, snapshot=cache, setup=None)
            try:
                return Served(bound, await self._create(bound, cached, number), None, None)
            except (SnapshotNotFound, ImageRefused):
                await self._drop_cache(bound, cache)  # its files are lost, as by a power cut
            number += MAX_CHAIN  # a key is never used twice
        return Served(bound, await self._create(bound, spec, number), spec.setup, cache)

    async def _create(self, bound: Bound, spec: Spec, number: int) -> Record:
        provider = bound.provider
        timeout = provider.create_timeout + (self.claim.timeout if self.claim else 0)
        key = f"sl-{self.row.id.removeprefix('sb-')}-{number}"
        requested = self.core.intent(bound, "sandbox", key, self.row.id, timeout + 5)
        request = await self.core.ledger.write(self._record_intent, bound, requested, spec)
        created = None
        try:
            try:
                with anyio.move_on_after(timeout):
                    created = await provider.create(request)
                if created is None:
                    raise ProviderUnavailable(
                        f"it took over {timeout:g} s: raise its create_timeout if that is normal"
                    )
                created = await self._finish(provider, request, created)
                expires_at = self.terms.ttl and time.time() + self.terms.ttl
                idle_timeout = self.terms.idle_timeout if self._is_last_step(spec) else None
                ref = structs.replace(request.ref, native=created.native)
                await deadlines.begin(bound, ref, expires_at, idle_timeout)
            except Exception as error:
                raise as_ours(error) from error.__cause__
            record = await self.core.ledger.write(
                self._arrive, bound, requested, request, created, expires_at
            )
            if record.row.has_ended:
                raise health.gone(record)
        except BaseException as error:
            await discard(self.core, bound, requested, error, created)
            raise
        return record

    def _is_last_step(self, spec: Spec) -> bool:
        """If so the arrival finishes the create, which saves a transaction."""
        steps = spec.setup or spec.ports or works_at_home(self.row.spec)
        return self.terms.owner == self.row.owner and not steps

    async def _finish(self, provider: Provider, request: Request, created: Created) -> Created:
        if created.kind == "vm" and request.spec.image:
            loading = structs.replace(
                request, ref=structs.replace(request.ref, native=created.native)
            )
            created = structs.replace(await provider.load_image(loading, created), kind="vm")
        screen_created(provider, request.spec, created)
        return created

    async def _cache_name(self, bound: Bound, image_id: str, spec: Spec) -> str:
        if spec.snapshot:
            # A snapshot's name can be deleted and used again.
            image_id += await self._made_at(bound, spec.snapshot)
        return attachments.cached_setup_name(bound, image_id, spec)

    async def _is_cached(self, bound: Bound, name: str) -> bool:
        with contextlib.suppress(SnapshotNotFound):
            return bool(await self._made_at(bound, name))
        return False

    async def _drop_cache(self, bound: Bound, name: str) -> None:
        def drop(db: Db) -> None:
            row, _ = storage.get(db, "snapshot", name)
            # Unless another create has already rebuilt it.
            if row.id in storage.used(db, self.row.id):
                storage.end(db, row.id)

        with contextlib.suppress(NotFound, InUse):
            if catalog := bound.provider.catalog:
                await catalog.delete_snapshot(name)
            else:
                await self.core.ledger.write(drop)

    async def _made_at(self, bound: Bound, snapshot: str) -> str:
        if catalog := bound.provider.catalog:
            return str((await catalog.get_snapshot(snapshot)).created_at)
        row, _ = await self.core.ledger.read(storage.get, "snapshot", snapshot)
        return str(row.created_at)

    def _record_intent(self, db: Db, bound: Bound, requested: Resource, spec: Spec) -> Request:
        lease = sandboxes.lease(db, self.row.id)
        if lease is None or lease.has_ended:
            raise health.gone(sandboxes.get(db, self.row.id))
        if spec.cache_setup:
            storage.stop_using(db, self.row.id)  # the lost cache that an earlier attempt pinned
        if works_at_home(spec) and not bound.provider.catalog:
            spec = structs.replace(spec, workdir=None)  # it is made once the guest runs
        spec = attachments.attach(db, bound, self.row.id, spec)
        snapshot, drives = attachments.attached(db, bound, self.row.id)
        resources.request(db, requested)
        return Request(
            ref=bound.ref(requested),
            spec=spec,
            # A deadline that can't be moved starts at the maximum, or `renew` couldn't work.
            lifetime=bound.provider.rolling_deadline,
            owner_pid=self.core.pid,
            lasting=self.terms.owner is None and not self.row.is_spare,
            snapshot=snapshot,
            drives=drives,
            claim=self.claim,
        )

    def _arrive(
        self,
        db: Db,
        bound: Bound,
        requested: Resource,
        request: Request,
        created: Created,
        expires_at: float | None,
    ) -> Record:
        goal = deadline_goal(self.row)
        wanted = resources.arrive(
            db, requested, created.native, deadline=created.expires_at, deadline_goal=goal
        )
        finished = self._is_last_step(request.spec)
        record = wanted and sandboxes.change(
            db,
            self.row.id,
            status="running" if finished else "creating",
            idle_timeout=self.terms.idle_timeout if finished else None,
            active_at=time.time(),
            resource=requested.key,
            provider=bound.name,
            workdir=created.workdir,
            image_command=created.command,
            spec=created.spec or structs.replace(self.row.spec, user=request.spec.user),
            pool=self.claim.pool if self.claim else self.row.pool,
            expires_at=expires_at,
        )
        if created.spec:
            listing.set_labels(db, self.row.id, created.spec.labels)
        if not record:
            sandboxes.end(db, self.row.id, "create_failed")
        return record or sandboxes.get(db, self.row.id)
