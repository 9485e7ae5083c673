"""The provider's settings, and its side of the contract. The SDK is loaded on first use."""

from __future__ import annotations

import math
import time
from functools import cached_property
from typing import TYPE_CHECKING, ClassVar, Literal

import anyio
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
from sandlease.contract.hosted import account_of, make_workdir
from sandlease.contract.provider import secret
from sandlease.contract.shell import Exec, Shell
from sandlease.errors import SandleaseError, Unsupported
from sandlease.model.image import Accepts, Image
from sandlease.model.records import Check
from sandlease.model.spec import Isolation, Network, Spec
from sandlease.providers.modal.network import routes_for

if TYPE_CHECKING:
    from sandlease.providers.modal.account import Account


class ModalProvider(Provider):
    token_id: str | None = secret()
    """By default MODAL_TOKEN_ID, or the active profile's."""
    token_secret: str | None = secret()
    workspace: str | None = None
    """Any name for the account. Without it, another token counts as another account."""
    app: str = "sandlease"
    """The Modal app that holds the sandboxes. It is made on first use."""
    runtime: Literal["gvisor", "vm"] = "gvisor"
    """A sandbox that asks for `isolation="vm"` is a VM either way."""
    max_lifetime: float = 24 * 3600.0
    """Every sandbox's timeout. Modal fixes it at creation."""
    request_timeout: float = 30.0
    """For one call with all of the SDK's retries, which wait out throttling without end."""
    settling_time: float = 30.0

    isolation: ClassVar[Isolation] = "vm"
    container_accepts = Accepts.NAME_OR_CONTEXT
    environment = ("MODAL_",)
    capabilities = frozenset(
        {
            Capability.PTY,
            Capability.CPUS,
            Capability.MEMORY,
            Capability.PUBLIC_NETWORK,
            Capability.ALLOW_LIST,
            Capability.SET_NETWORK,
            Capability.PORTS,
            Capability.DRIVES,
        }
    )

    def scope(self) -> str:
        account = self._loaded_account
        return f"{account.place} {self.workspace or account_of(account.token_id)}"

    async def check(self, spec: Spec) -> None:
        await self._account()
        routes_for(spec.network)
        if spec.memory and spec.memory % (1 << 20):
            raise Unsupported("Modal gives memory in whole MiB")
        if any(mount.subpath for mount in spec.drives):
            raise Unsupported("the modal provider mounts a drive whole, with no sub-path")
        if self.rolling_deadline is not None:
            raise Unsupported("Modal can't move a deadline: set max_lifetime, not rolling_deadline")
        if not 1 <= self.max_lifetime < 2**31:
            raise Unsupported(f"max_lifetime can't be {self.max_lifetime:g} seconds")

    async def prepare(self, image: Image | None) -> str | None:
        return await (await self._account()).build(image)

    async def create(self, request: Request) -> Created:
        account, spec = await self._account(), request.spec
        runtime: Literal["gvisor", "vm"] = "vm" if spec.isolation == "vm" else self.runtime
        lifetime = math.ceil(self.max_lifetime)
        # Modal's clock starts later than this, so the sandbox lasts at least as long as we say.
        expires_at = time.time() + lifetime
        ref = await account.create(request, runtime, lifetime)
        inherited = spec.image and not spec.workdir and await account.image_workdir(ref)
        return Created(
            native=ref.native,
            workdir=await make_workdir(self._shell(ref), spec, inherited or "/workspace"),
            isolation=runtime,
            expires_at=expires_at,
        )

    async def find(self, ledger: str) -> list[Ref]:
        return await (await self._account()).find(ledger)

    async def inspect(self, ref: Ref) -> State | None:
        return await (await self._account()).inspect(ref)

    async def destroy(self, ref: Ref) -> None:
        await (await self._account()).terminate(ref)

    async def start(self, ref: Ref, command: Command) -> Process:
        return await self._shell(ref).start(command)

    def files(self, ref: Ref, user: str | None) -> Files:
        return self._shell(ref).files(user)

    async def dial(self, ref: Ref, port: int) -> ByteStream:
        return await self._shell(ref).dial(port)

    async def set_network(self, ref: Ref, network: Network) -> None:
        await (await self._account()).set_network(ref, network)

    async def create_drive(self, drive: Ref) -> str | None:
        await (await self._account()).create_volume(drive)
        return None

    async def delete_drive(self, drive: Ref) -> None:
        await (await self._account()).delete_volume(drive)

    async def disconnect(self, ref: Ref) -> None:
        (await self._account()).forget(ref)

    async def diagnose(self) -> list[Check]:
        try:
            await self.find("doctor")
        except SandleaseError as error:
            return [Check("Modal's API", False, str(error), "check the token and the network")]
        return [Check("Modal's API", True, "it accepts the token")]

    async def aclose(self) -> None:
        if "_loaded_account" in vars(self):
            await self._loaded_account.aclose()

    @cached_property
    def _loaded_account(self) -> Account:
        """This takes seconds, and reads the SDK's own settings file."""
        try:
            from sandlease.providers.modal.account import Account
        except ModuleNotFoundError as error:
            raise Unsupported(
                f"the modal provider needs the package {error.name}. "
                "In the Sandlease checkout, run: pip install '.[modal]'"
            ) from None
        return Account(self.token_id, self.token_secret, self.app, self.request_timeout)

    async def _account(self) -> Account:
        if "_loaded_account" not in vars(self):
            await anyio.to_thread.run_sync(lambda: self._loaded_account)
        return self._loaded_account

    def _shell(self, ref: Ref) -> Shell:
        async def open_exec(command: Command) -> Exec:
            return await (await self._account()).open_exec(ref, command)

        return Shell(open_exec)
