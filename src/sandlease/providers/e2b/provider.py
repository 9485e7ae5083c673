"""The provider's settings, and its side of the contract. The SDK is loaded on first use."""

from __future__ import annotations

import math
import os
import time
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar

from anyio.abc import ByteStream

from sandlease.contract import (
    Capability,
    Command,
    Created,
    Files,
    Process,
    Provider,
    Ref,
    Request,
    State,
)
from sandlease.contract.hosted import account_of, import_sdk
from sandlease.contract.provider import secret
from sandlease.contract.shell import Exec, Shell
from sandlease.errors import CredentialsRejected, ProviderUnavailable, SandleaseError, Unsupported
from sandlease.model.image import Accepts, Image
from sandlease.model.records import Check, Metrics
from sandlease.model.spec import Isolation, Network, Spec
from sandlease.providers.e2b.network import allowed_hosts

if TYPE_CHECKING:
    from sandlease.providers.e2b.account import Account

_SPARE_WORKDIR = "/workspace"
_TRY_WORKDIR = """
folder=${1:-$HOME}
mkdir -p "$folder" && [ -w "$folder" ] && printf %s "$folder" && exit
printf %s "$(id -u):$(id -g)"; exit 1
"""
# A folder that the caller chose, and that exists, keeps its owner.
_GIVE_WORKDIR = f"""
[ -d "$1" ] && [ "$1" != {_SPARE_WORKDIR} ] && exit
mkdir -p "$1" && chown "$2" "$1"
"""


class E2bProvider(Provider):
    api_key: str | None = secret()
    """By default E2B_API_KEY."""
    api_url: str | None = None
    """By default E2B_API_URL, or E2B's cloud."""
    sandbox_url: str | None = None
    team: str | None = None
    """Any name for the account. Without it, another key counts as another account."""
    template: str = "base"
    """For a sandbox without an image."""
    max_lifetime: float = 3600.0
    """The longest timeout that the account's plan allows."""
    paused_retention: float = 24 * 3600.0
    rolling_deadline: float | None = 300.0
    settling_time: float = 30.0

    isolation: ClassVar[Isolation] = "vm"
    container_accepts = Accepts.NAME_OR_CONTEXT
    environment = ("E2B_",)
    capabilities = frozenset(Capability) - {Capability.PIDS, Capability.MOUNTS, Capability.RESTART}

    def scope(self) -> str:
        if not self._key:
            raise CredentialsRejected("E2B needs a key: set E2B_API_KEY")
        return f"{self._url} {self.team or account_of(self._key)}"

    async def check(self, spec: Spec) -> None:
        allowed_hosts(spec.network)
        if spec.cpus and spec.cpus % 1:
            raise Unsupported(f"E2B gives whole cores, so cpus can't be {spec.cpus:g}")
        if spec.memory and spec.memory % (1 << 20):
            raise Unsupported("E2B gives memory in whole MiB")
        if any(mount.read_only or mount.subpath for mount in spec.drives):
            raise Unsupported("E2B mounts a drive whole and writable, with no :ro or sub-path")
        await (await self._account()).require_key()

    async def prepare(self, image: Image | None) -> str | None:
        return await (await self._account()).template_for(image) if image else None

    async def create(self, request: Request) -> Created:
        account, spec, snapshot = await self._account(), request.spec, request.snapshot
        template = snapshot.native if snapshot else await self.prepare(spec.image)
        info = await account.create(
            request,
            template or self.template,
            timeout=self._timeout(request.lifetime),
            paused_retention=math.ceil(self.paused_retention),
        )
        ref = Ref(request.ref.key, request.ref.ledger, info.sandbox_id)
        return Created(
            native=ref.native,
            workdir=await self._make_workdir(ref, spec),
            isolation="vm",
            expires_at=info.end_at.timestamp(),
        )

    async def find(self, ledger: str) -> list[Ref]:
        return await (await self._account()).find(ledger)

    async def inspect(self, ref: Ref) -> State | None:
        info = await (await self._account()).look_up(ref)
        if info is None:
            return None
        return State("paused" if info.state == "paused" else "running")

    async def destroy(self, ref: Ref) -> None:
        await (await self._account()).kill(ref)

    async def renew(self, ref: Ref, lifetime: float | None) -> float | None:
        timeout = self._timeout(lifetime)
        info = await (await self._account()).set_timeout(ref, timeout)
        if info.state != "paused":
            return info.end_at.timestamp()
        # Its timeout has stopped. Naming no more than was asked keeps the renewals coming, which
        # it will need as soon as it is resumed.
        kept_until = info.paused_expires_at.timestamp() if info.paused_expires_at else math.inf
        return min(kept_until, time.time() + timeout)

    async def start(self, ref: Ref, command: Command) -> Process:
        return await self._shell(ref).start(command)

    def files(self, ref: Ref, user: str | None) -> Files:
        return self._shell(ref).files(user)

    async def dial(self, ref: Ref, port: int) -> ByteStream:
        return await self._shell(ref).dial(port)

    async def set_network(self, ref: Ref, network: Network) -> None:
        await (await self._account()).set_network(ref, network)

    async def metrics(self, ref: Ref) -> Metrics:
        return await (await self._account()).metrics(ref)

    async def pause(self, ref: Ref) -> None:
        await (await self._account()).pause(ref)

    async def resume(self, ref: Ref) -> None:
        # The longest, since nothing renews a persistent one. A renewal shortens any other's.
        await (await self._account()).resume(ref, self._timeout(None))

    async def snapshot(self, ref: Ref, snapshot: Ref) -> str | None:
        return await (await self._account()).snapshot(ref, snapshot)

    async def delete_snapshot(self, snapshot: Ref) -> None:
        await (await self._account()).delete_snapshot(snapshot)

    async def create_drive(self, drive: Ref) -> str | None:
        return await (await self._account()).create_volume(drive)

    async def delete_drive(self, drive: Ref) -> None:
        await (await self._account()).delete_volume(drive)

    async def disconnect(self, ref: Ref) -> None:
        (await self._account()).forget(ref)

    async def diagnose(self) -> list[Check]:
        try:
            await self.find("doctor")
        except SandleaseError as error:
            return [Check("E2B's API", False, str(error), "check E2B_API_KEY and the network")]
        return [Check("E2B's API", True, f"{self._url} accepts the key")]

    @cached_property
    def _key(self) -> str:
        return (self.api_key or os.environ.get("E2B_API_KEY", "")).strip()

    @cached_property
    def _url(self) -> str:
        cloud = f"https://api.{os.environ.get('E2B_DOMAIN') or 'e2b.app'}"
        return (self.api_url or os.environ.get("E2B_API_URL") or cloud).rstrip("/")

    @cached_property
    def _loaded_account(self) -> Account:
        from sandlease.providers.e2b.account import Account

        return Account(self._key, self._url, self.sandbox_url)

    async def _account(self) -> Account:
        if "_loaded_account" not in vars(self):
            await import_sdk(f"{__package__}.account", "e2b")
        return self._loaded_account

    def _timeout(self, lifetime: float | None) -> int:
        return math.ceil(min(lifetime or math.inf, self.max_lifetime))

    def _shell(self, ref: Ref) -> Shell:
        async def open_exec(command: Command) -> Exec:
            return await (await self._account()).open_exec(ref, command)

        return Shell(open_exec, passes_env=False)

    async def _make_workdir(self, ref: Ref, spec: Spec) -> str:
        shell = self._shell(ref)
        tried = await shell.run(_TRY_WORKDIR, spec.workdir or "", user=spec.user)
        if tried.exit_code == 0:
            return tried.stdout
        workdir = spec.workdir or _SPARE_WORKDIR
        given = await shell.run(_GIVE_WORKDIR, workdir, tried.stdout, user="root")
        if given.exit_code:
            raise ProviderUnavailable(f"can't make the workdir {workdir}: {given.stderr.strip()}")
        return workdir
