"""The sandboxes of one Modal app. Importing this imports the SDK."""

import asyncio
import contextlib
import functools
from typing import Literal, NoReturn

import anyio
import modal
from modal.config import config
from modal.exception import AlreadyExistsError, ConflictError, NotFoundError
from modal.types import SandboxState, SandboxStatus, SandboxTerminationReason

from sandlease.contract import Command, Ref, Request, State
from sandlease.contract.hosted import KEY_LABEL, LEDGER_LABEL, is_ours, labels_for
from sandlease.contract.shell import Exec
from sandlease.errors import (
    CredentialsRejected,
    ProviderUnavailable,
    QuotaExceeded,
    SandboxGone,
    Unsupported,
)
from sandlease.model.image import Image
from sandlease.model.spec import Network
from sandlease.providers.modal.definitions import name_of, policy_for, recipe_for, volumes_for
from sandlease.providers.modal.exec import ModalExec, hang_up
from sandlease.providers.modal.failures import SDK_ERRORS, TOKEN_FIX, as_ours, cause_of, translated

_KEEP_ALIVE = ("/bin/sh", "-c", "while :; do sleep 3600; done")
_WITHOUT_STDIN = ("/bin/sh", "-c", 'exec "$@" </dev/null', "sh")
_ENDING = (SandboxState.TERMINATING, SandboxState.TERMINATED)
_OFFLINE = {"sandlease-network": "none"}
_REMEMBERED = 4096
_BUILD_SECONDS = 3600


class Account:
    def __init__(
        self, token_id: str | None, token_secret: str | None, app: str, patience: float
    ) -> None:
        self.token_id = (token_id or config["token_id"] or "").strip()
        self._token_secret = (token_secret or config["token_secret"] or "").strip()
        if not (self.token_id and self._token_secret):
            raise CredentialsRejected(f"Modal needs a token. {TOKEN_FIX}")
        self._app_name = app
        self._environment: str | None = config["environment"]
        self.place = f"{config['server_url']} {self._environment or ''}/{app}"
        self._patience = patience
        self._connecting = asyncio.Lock()
        self._connected: modal.Client | None = None
        self._images: dict[Image | None, modal.Image] = {}
        self._in_use: dict[Ref, modal.Sandbox] = {}
        self._keys: dict[str, str] = {}
        self._destroyed: dict[Ref, None] = {}

    async def build(self, image: Image | None) -> str:
        """Modal caches builds by their recipe. Only a context can change under this process."""
        if image not in self._images or (image and not image.name):
            with translated(self._patience):
                app = await self._app(create=True)
            with translated(_BUILD_SECONDS):
                recipe = await anyio.to_thread.run_sync(recipe_for, image)
                self._images[image] = await recipe.build.aio(app)
        return self._images[image].object_id

    async def create(
        self, request: Request, runtime: Literal["gvisor", "vm"], lifetime: int
    ) -> Ref:
        ref, spec = request.ref, request.spec
        if spec.image not in self._images:
            await self.build(spec.image)
        mebibytes = (spec.memory or 0) >> 20
        offline, listed = spec.network == "none", not isinstance(spec.network, str)
        with translated(self._patience):
            app = await self._app(create=True)
            try:
                sandbox = await modal.Sandbox.create.aio(
                    *_KEEP_ALIVE,
                    app=app,
                    client=await self._client(),
                    name=name_of(ref),
                    tags=labels_for(ref) | (_OFFLINE if offline else {}),
                    image=self._images[spec.image],
                    runtime=runtime,
                    timeout=lifetime,
                    # A lone number would be a request, with no limit.
                    cpu=(spec.cpus, spec.cpus) if spec.cpus else None,
                    memory=(mebibytes, mebibytes) if mebibytes else None,
                    block_network=offline,
                    outbound_policy=policy_for(spec.network) if listed else None,
                    volumes=volumes_for(request, self._environment, await self._client()),
                )
            except AlreadyExistsError:
                # The SDK's own retry, after a lost reply.
                if (found := await self._look_up(ref)) is None:
                    raise
                sandbox = found
        await self._wait_until_running(sandbox)
        ref = Ref(ref.key, ref.ledger, sandbox.object_id)
        self._in_use[ref] = sandbox
        return ref

    async def find(self, ledger: str) -> list[Ref]:
        with translated(self._patience):
            try:
                app = await self._app(create=False)
            except NotFoundError:
                return []
            listing = modal.Sandbox.list.aio(
                app_id=app.app_id, tags={LEDGER_LABEL: ledger}, client=await self._client()
            )
            live = {each.object_id: each async for each in listing if each.returncode is None}
        # The SDK drops the tags from a listing, so each new sandbox costs a call.
        self._keys = keys = {native: key for native, key in self._keys.items() if native in live}
        for native in live.keys() - keys.keys():
            with translated(self._patience), contextlib.suppress(NotFoundError):
                keys[native] = (await live[native].get_tags.aio()).get(KEY_LABEL, "")
        return [Ref(key, ledger, native) for native, key in keys.items() if key]

    async def inspect(self, ref: Ref) -> State | None:
        status = await self._status(ref)
        if status is None:
            return None
        if status.state not in _ENDING:
            return State("running" if status.is_running else "starting")
        on_purpose = status.termination_reason is SandboxTerminationReason.USER_TERMINATED
        if not (on_purpose or ref in self._destroyed):
            return State("dead", cause_of(status))
        # Modal keeps the record of a terminated sandbox, which is free and can't be deleted.
        return State("deleting") if status.state is SandboxState.TERMINATING else None

    async def terminate(self, ref: Ref) -> None:
        with translated(self._patience), contextlib.suppress(NotFoundError):
            if sandbox := await self._look_up(ref):
                await sandbox.terminate.aio()
        self.forget(ref)
        self._destroyed[ref] = None
        if len(self._destroyed) > _REMEMBERED:
            del self._destroyed[next(iter(self._destroyed))]

    async def set_network(self, ref: Ref, network: Network) -> None:
        policy = policy_for(network)
        await self._ensure_alive(ref)
        with translated(self._patience):
            if (sandbox := await self._look_up(ref)) is None:
                raise SandboxGone("Modal has no such sandbox")
            if not _OFFLINE.items() <= (await sandbox.get_tags.aio()).items():
                await sandbox.set_outbound_policy.aio(policy)
            elif network != "none":
                raise Unsupported(
                    "Modal can't open the network of a sandbox that was created without one: "
                    "create it with a network, and close that with set_network"
                )

    async def create_volume(self, drive: Ref) -> None:
        with translated(self._patience):
            await modal.Volume.objects.create.aio(
                name_of(drive),
                allow_existing=True,
                environment_name=self._environment,
                client=await self._client(),
            )

    async def delete_volume(self, drive: Ref) -> None:
        with translated(self._patience), contextlib.suppress(NotFoundError):
            await modal.Volume.objects.delete.aio(
                name_of(drive), environment_name=self._environment, client=await self._client()
            )

    async def open_exec(self, ref: Ref, command: Command) -> Exec:
        explain = functools.partial(self._explain, ref)
        on_terminal = command.terminal is not None
        prefix = () if command.stdin or on_terminal else _WITHOUT_STDIN
        try:
            with anyio.fail_after(self._patience):
                if (sandbox := await self._look_up(ref)) is None:
                    raise SandboxGone("Modal has no such sandbox")
                self._in_use[ref] = sandbox
                process = await sandbox.exec.aio(
                    *prefix, *command.argv, env=dict(command.env), text=False, pty=on_terminal
                )
        except SDK_ERRORS as error:
            await explain(error)
        return ModalExec(process, functools.partial(self._ensure_alive, ref), explain)

    async def image_workdir(self, ref: Ref) -> str | None:
        """An exec starts there, and the SDK has no other way to tell."""
        with translated(self._patience):
            process = await self._in_use[ref].exec.aio("/bin/sh", "-c", "pwd", text=False)
            said = await anext(process.stdout, b"")
            await hang_up(process.stdout)
        folder = said.decode(errors="replace").removesuffix("\n")
        return folder if folder.startswith("/") and folder != "/" else None

    def forget(self, ref: Ref) -> None:
        """The SDK closes the connection once no command uses it. `detach` would cut those off."""
        self._in_use.pop(ref, None)

    async def aclose(self) -> None:
        client, self._connected = self._connected, None
        self._in_use.clear()
        self._images.clear()
        if client:
            await client.close.aio()

    async def _client(self) -> modal.Client:
        async with self._connecting:
            if self._connected is None:
                self._connected = await modal.Client.from_credentials.aio(
                    self.token_id, self._token_secret
                )
            return self._connected

    async def _app(self, *, create: bool) -> modal.App:
        """Never cached, since an app that was stopped comes back with another id."""
        return await modal.App.lookup.aio(
            self._app_name,
            client=await self._client(),
            environment_name=self._environment,
            create_if_missing=create,
        )

    async def _look_up(self, ref: Ref) -> modal.Sandbox | None:
        if ref in self._in_use:
            return self._in_use[ref]
        client = await self._client()
        try:
            if ref.native:
                sandbox = modal.Sandbox.from_id(ref.native, client)
                return sandbox if is_ours(ref, await sandbox.get_tags.aio()) else None
            return await modal.Sandbox.from_name.aio(
                self._app_name,
                name_of(ref),
                environment_name=self._environment,
                include_terminated=True,
                client=client,
            )
        except NotFoundError:
            return None

    async def _status(self, ref: Ref) -> SandboxStatus | None:
        with translated(self._patience), contextlib.suppress(NotFoundError):
            if sandbox := await self._look_up(ref):
                return await sandbox.status.aio()
        return None

    async def _wait_until_running(self, sandbox: modal.Sandbox) -> None:
        delay = 0.05
        while True:
            with translated(self._patience):
                status = await sandbox.status.aio()
            if status.state in _ENDING:
                cause = cause_of(status)
                error = QuotaExceeded if cause.code == QuotaExceeded.code else ProviderUnavailable
                raise error(f"the sandbox never ran: {cause.message}")
            if status.is_running:
                return
            await anyio.sleep(delay := min(1, delay * 1.5))

    async def _ensure_alive(self, ref: Ref) -> None:
        status = await self._status(ref)
        if status is None or status.state in _ENDING:
            self.forget(ref)
            raise SandboxGone(cause_of(status).message if status else "Modal has no such sandbox")

    async def _explain(self, ref: Ref, error: Exception) -> NoReturn:
        """The router fails in many ways when a sandbox ends. Only its status says that it has."""
        await self._ensure_alive(ref)
        if isinstance(error, ConflictError | NotFoundError):
            # The host may know before the control plane does.
            for delay in (0.2, 1, 3):
                await anyio.sleep(delay)
                await self._ensure_alive(ref)
        raise as_ours(error) from error
