"""The provider's face. What needs the SDK is imported on first use."""

from __future__ import annotations

import asyncio
import os
from typing import TYPE_CHECKING, ClassVar

import anyio
from anyio.abc import ByteStream

from sandlease.contract import (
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
from sandlease.contract.hosted import import_sdk
from sandlease.contract.shell import Exec, Shell
from sandlease.errors import CredentialsRejected, SandleaseError, Unsupported
from sandlease.model.image import Accepts, Image
from sandlease.model.spec import Isolation
from sandlease.providers.blaxel.options import CREDENTIALS_FIX, network_config

if TYPE_CHECKING:
    from sandlease.providers.blaxel.sandboxes import Sandboxes


class BlaxelProvider(Provider):
    api_key: str | None = secret()
    """Without it, BL_API_KEY."""
    workspace: str | None = None
    """Without it, BL_WORKSPACE."""
    region: str | None = None
    """Without it, BL_REGION, and then the nearest."""
    api_url: str = "https://api.blaxel.ai/v0"
    rolling_deadline: float | None = 600.0
    settling_time: float = 60.0

    capabilities: ClassVar[frozenset[Capability]] = frozenset(
        {
            Capability.MEMORY,
            Capability.PUBLIC_NETWORK,
            Capability.ALLOW_LIST,
            Capability.PORTS,
            Capability.DRIVES,
        }
    )
    isolation: ClassVar[Isolation] = "vm"
    container_accepts: ClassVar[Accepts] = Accepts.NAME_OR_CONTEXT
    environment: ClassVar[tuple[str, ...]] = ("BL_",)

    def __post_init__(self) -> None:
        self._key = (self.api_key or os.environ.get("BL_API_KEY", "")).strip()
        self._workspace = (self.workspace or os.environ.get("BL_WORKSPACE", "")).strip()
        self._region = self.region or os.environ.get("BL_REGION")
        self._opened: Sandboxes | None = None
        self._opening = asyncio.Lock()

    def scope(self) -> str:
        if not (self._key and self._workspace):
            missing = "workspace" if self._key else "API key"
            raise CredentialsRejected(f"there is no {missing} for Blaxel. {CREDENTIALS_FIX}")
        return f"{self.api_url.rstrip('/')} workspace {self._workspace}"

    async def check(self, spec: Spec) -> None:
        network_config(spec.network)
        if any(mount.subpath for mount in spec.drives):
            raise Unsupported(
                "Blaxel can't keep a guest to a drive's subpath: use a drive for each"
            )
        await self._sandboxes()

    async def prepare(self, image: Image | None) -> str | None:
        if image:
            await (await self._sandboxes()).images.prepare(image)
        return None  # a setup cache would need snapshots

    async def create(self, request: Request) -> Created:
        return await (await self._sandboxes()).create(request, self._region)

    async def find(self, ledger: str) -> list[Ref]:
        return await (await self._sandboxes()).find(ledger)

    async def inspect(self, ref: Ref) -> State | None:
        return await (await self._sandboxes()).inspect(ref)

    async def destroy(self, ref: Ref) -> None:
        await (await self._sandboxes()).destroy(ref)

    async def renew(self, ref: Ref, lifetime: float | None) -> float | None:
        return await (await self._sandboxes()).renew(ref, lifetime)

    async def start(self, ref: Ref, command: Command) -> Process:
        return await self._shell(ref).start(command)

    def files(self, ref: Ref, user: str | None) -> Files:
        return self._shell(ref).files(user)

    async def dial(self, ref: Ref, port: int) -> ByteStream:
        return await self._shell(ref).dial(port)

    async def create_drive(self, drive: Ref) -> str | None:
        return await (await self._sandboxes()).drives.create(drive, self._region)

    async def delete_drive(self, drive: Ref) -> None:
        await (await self._sandboxes()).drives.delete(drive)

    async def disconnect(self, ref: Ref) -> None:
        if self._opened:
            self._opened.forget(ref)

    async def diagnose(self) -> list[Check]:
        try:
            await self.inspect(Ref("sandlease-doctor", "doctor"))
        except SandleaseError as error:
            return [Check("account", False, str(error))]
        return [Check("account", True, self.scope())]

    async def aclose(self) -> None:
        opened, self._opened = self._opened, None
        self._opening = asyncio.Lock()
        if opened:
            await opened.aclose()

    def _shell(self, ref: Ref) -> Shell:
        async def open_exec(command: Command) -> Exec:
            return await (await self._sandboxes()).open_exec(ref, command)

        return Shell(open_exec)

    async def _sandboxes(self) -> Sandboxes:
        async with self._opening:
            if self._opened is None:
                self.scope()
                await import_sdk("sandlease.providers.blaxel.sandboxes", "blaxel")
                from sandlease.providers.blaxel.sandboxes import Sandboxes

                self._opened = await anyio.to_thread.run_sync(
                    Sandboxes, self.api_url, self._workspace, self._key
                )
            return self._opened
