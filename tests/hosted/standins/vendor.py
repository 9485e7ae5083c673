"""A vendor without its protocol: an inventory of real `local` sandboxes, with deadlines."""

import asyncio
import contextlib
import dataclasses
import os
import secrets
import time

from anyio.from_thread import start_blocking_portal

from sandlease.contract import Ref, Request, Spec
from sandlease.providers.local import LocalProvider
from tests.hosted.standins.faults import Faults


@dataclasses.dataclass(eq=False)
class Machine:
    """One sandbox. A stand-in keeps its vendor's own record of it in `record`."""

    id: str
    ref: Ref
    labels: dict
    record: dict
    deadline: float | None
    """The Unix time at which it is deleted."""
    unlisted: bool
    booted: asyncio.Task = None
    deleted: bool = False


class Vendor:
    """`with SomeVendor(folder) as vendor`. Its coroutines run on a loop of its own.

    A subclass implements `serving`. A test runs one of the coroutines with `vendor.call`.
    """

    def __init__(self, folder):
        self.secret = f"secret-{secrets.token_hex(16)}"
        self.faults = Faults()
        self.machines = {}
        """Every sandbox by id, oldest first. The deleted ones stay."""
        self.complaints = []
        """Requests that weren't valid, and the stand-in's own failures. Any fails the run."""
        self.local = LocalProvider()
        self.local.home = folder / "vendor-home"
        self.local.home.mkdir(mode=0o700)
        self._exits = contextlib.ExitStack()

    def serving(self):
        """An async context manager that listens on loopback."""
        raise NotImplementedError

    def __enter__(self):
        portal = self._exits.enter_context(start_blocking_portal("asyncio"))
        self.call = portal.call
        self._exits.enter_context(portal.wrap_async_context_manager(self._running()))
        return self

    def __exit__(self, *_):
        self._exits.close()
        assert not self.complaints

    def billed(self):
        """The sandboxes that exist, whatever a listing says."""
        return [machine for machine in list(self.machines.values()) if not machine.deleted]

    def listed(self, labels=None):
        """What a listing may show, the deleted included."""
        return [
            machine
            for machine in self.machines.values()
            if (labels or {}).items() <= machine.labels.items()
            and not (machine.unlisted and self.faults.listing_lags)
        ]

    async def boot(self, id, *, labels, record=None, deadline=None, snapshot=None, **spec):
        """`spec` holds fields of `Spec`, such as `network`. A hang-up doesn't stop the boot."""
        ref = Ref(f"m-{secrets.token_hex(6)}", "vendor")
        machine = Machine(id, ref, labels, record or {}, deadline, self.faults.listing_lags)
        request = Request(ref=ref, spec=Spec(**spec), owner_pid=os.getpid(), snapshot=snapshot)
        machine.booted = asyncio.create_task(self.local.create(request))
        self.machines[id] = machine
        await asyncio.shield(machine.booted)
        return machine

    async def delete(self, machine):
        async def delete():
            await asyncio.wait([machine.booted])
            await self.local.destroy(machine.ref)
            machine.deleted = True

        await asyncio.shield(delete())

    @contextlib.asynccontextmanager
    async def _running(self):
        expiry = asyncio.create_task(self._expire())
        try:
            async with self.serving():
                try:
                    yield
                finally:
                    expiry.cancel()
                    for machine in self.billed():
                        await self.delete(machine)
        finally:
            await self.local.aclose()

    async def _expire(self):
        while True:
            await asyncio.sleep(0.2)
            for machine in self.billed():
                if machine.deadline and machine.deadline <= time.time():
                    await self.delete(machine)
