"""The provider's face. What needs the SDK is imported on first use."""

from __future__ import annotations

import asyncio
import os
from typing import TYPE_CHECKING, ClassVar

import anyio
from anyio.abc import ByteStream

from sandlease.contract import (
    Accepts,
    Capability,
    Check,
    Command,
    Created,
    Files,
    Process,
    Provider,
    Ref,
    Request,
    Spec,
    State,
    secret,
)
from sandlease.contract.hosted import account_of, import_sdk
from sandlease.contract.shell import Exec, Shell
from sandlease.errors import CredentialsRejected, SandleaseError, Unsupported
from sandlease.model.image import Image
from sandlease.model.spec import Isolation, Network
from sandlease.providers.daytona.options import CREDENTIALS_FIX, network_policy, resources

if TYPE_CHECKING:
    from sandlease.providers.daytona.sandboxes import Sandboxes


def _api_url() -> str:
    """The SDK takes its address from this variable and from nowhere else."""
    return os.environ.get("DAYTONA_V2_API_URL", "").strip().rstrip("/") or "https://api.daytona.com"


class DaytonaProvider(Provider):
    api_key: str | None = secret()
    """Without it, DAYTONA_API_KEY."""
    region: str | None = None
    max_lifetime: float = 24 * 3600.0
    """The longest deadline to ask for. Daytona can't keep a sandbox without one."""
    rolling_deadline: float | None = 600.0
    settling_time: float = 120.0

    capabilities: ClassVar[frozenset[Capability]] = frozenset(
        {
            Capability.USER,
            Capability.PTY,
            Capability.CPUS,
            Capability.MEMORY,
            Capability.PUBLIC_NETWORK,
            Capability.ALLOW_LIST,
            Capability.SET_NETWORK,
            Capability.PORTS,
            Capability.PAUSE,
            Capability.SNAPSHOTS,
            Capability.DRIVES,
        }
    )
    isolation: ClassVar[Isolation] = "vm"
    container_accepts: ClassVar[Accepts] = Accepts.NAME_OR_CONTEXT
    environment: ClassVar[tuple[str, ...]] = ("DAYTONA_",)

    def __post_init__(self) -> None:
        self._url = _api_url()
        self._key = (self.api_key or os.environ.get("DAYTONA_API_KEY", "")).strip()
        self._opened: Sandboxes | None = None
        self._opening = asyncio.Lock()

    def scope(self) -> str:
        if not self._key:
            raise CredentialsRejected(f"there is no API key for Daytona. {CREDENTIALS_FIX}")
        return f"{self._url} {account_of(self._key)}"

    async def check(self, spec: Spec) -> None:
        network_policy(spec.network)
        resources(spec)
        if any(mount.read_only for mount in spec.drives):
            raise Unsupported("Daytona can't mount a disk volume read-only: leave out :ro")
        await self._sandboxes()

    async def prepare(self, image: Image | None) -> str | None:
        return await (await self._sandboxes()).images.prepare(image) if image else None

    async def create(self, request: Request) -> Created:
        sandboxes = await self._sandboxes()
        return await sandboxes.create(request, self._bounded(request.lifetime), self.create_timeout)

    async def find(self, ledger: str) -> list[Ref]:
        return await (await self._sandboxes()).find(ledger)

    async def inspect(self, ref: Ref) -> State | None:
        return await (await self._sandboxes()).inspect(ref)

    async def destroy(self, ref: Ref) -> None:
        await (await self._sandboxes()).destroy(ref)

    async def renew(self, ref: Ref, lifetime: float | None) -> float | None:
        return await (await self._sandboxes()).renew(ref, self._bounded(lifetime))

    async def start(self, ref: Ref, command: Command) -> Process:
        return await self._shell(ref).start(command)

    def files(self, ref: Ref, user: str | None) -> Files:
        return self._shell(ref).files(user)

    async def dial(self, ref: Ref, port: int) -> ByteStream:
        return await self._shell(ref).dial(port)

    async def set_network(self, ref: Ref, network: Network) -> None:
        await (await self._sandboxes()).set_network(ref, network)

    async def pause(self, ref: Ref) -> None:
        await (await self._sandboxes()).pause(ref)

    async def resume(self, ref: Ref) -> None:
        await (await self._sandboxes()).resume(ref)

    async def snapshot(self, ref: Ref, snapshot: Ref) -> str | None:
        sandboxes = await self._sandboxes()
        return await sandboxes.images.capture(await sandboxes.handle(ref), snapshot)

    async def delete_snapshot(self, snapshot: Ref) -> None:
        await (await self._sandboxes()).images.delete(snapshot)

    async def create_drive(self, drive: Ref) -> str | None:
        return await (await self._sandboxes()).volumes.create(drive)

    async def delete_drive(self, drive: Ref) -> None:
        await (await self._sandboxes()).volumes.delete(drive)

    async def disconnect(self, ref: Ref) -> None:
        if self._opened:
            self._opened.forget(ref)

    async def diagnose(self) -> list[Check]:
        try:
            await self.find("doctor")
        except SandleaseError as error:
            return [Check("account", False, str(error))]
        return [Check("account", True, self.scope())]

    async def aclose(self) -> None:
        opened, self._opened = self._opened, None
        self._opening = asyncio.Lock()
        if opened:
            await opened.aclose()

    def _bounded(self, lifetime: float | None) -> float:
        return min(lifetime or self.max_lifetime, self.max_lifetime)

    def _shell(self, ref: Ref) -> Shell:
        async def open_exec(command: Command) -> Exec:
            return await (await self._sandboxes()).open_exec(ref, command)

        return Shell(open_exec)

    async def _sandboxes(self) -> Sandboxes:
        async with self._opening:
            if self._opened is None:
                self.scope()
                await import_sdk("sandlease.providers.daytona.sandboxes", "daytona")
                from sandlease.providers.daytona.sandboxes import Sandboxes

                if _api_url() != self._url:
                    raise Unsupported(f"DAYTONA_V2_API_URL is no longer {self._url}: set it back")
                self._opened = await anyio.to_thread.run_sync(Sandboxes, self._key, self.region)
            return self._opened
