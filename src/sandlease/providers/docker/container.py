"""One of our containers, as the engine last described it."""

from __future__ import annotations

import contextlib
import io
import secrets
import shlex
from collections.abc import AsyncIterator
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import NoReturn

import anyio
import anyio.to_thread
from msgspec import structs

from sandlease.contract import Command, Fault, Ref, State
from sandlease.contract.shell import Exec, Shell
from sandlease.errors import SandboxGone, SandboxPaused
from sandlease.host.locks import locked
from sandlease.providers.docker import names
from sandlease.providers.docker.blueprint import ORDERS, STOPPED_EXIT_CODE
from sandlease.providers.docker.engine import Engine, EngineError, Json, filters
from sandlease.providers.docker.exec import DROPPED_BYTES, open_exec

ROOT = "0:0"

_FOUND_DEAD_AT_BOOT = 255


@dataclass
class Container:
    engine: Engine
    ref: Ref
    folder: Path
    """Its private folder on this machine, which exists only once something is kept in it."""
    details: Json

    @classmethod
    async def look_up(cls, engine: Engine, ref: Ref, root: Path) -> Container | None:
        details = await engine.find(f"/containers/{ref.native or names.name(ref)}/json")
        if details and names.carries(details["Config"]["Labels"], ref):
            return cls(engine, ref, root / ref.key, details)
        return None

    @property
    def id(self) -> str:
        return str(self.details["Id"])

    @property
    def status(self) -> str:
        return str(self.details["State"]["Status"])

    @property
    def on_gvisor(self) -> bool:
        asked = self.details["Config"]["Labels"].get(names.ISOLATION) == "gvisor"
        return asked or "runsc" in self.details["HostConfig"].get("Runtime", "")

    @property
    def shell(self) -> Shell:
        boot = self.details["State"]["StartedAt"]
        padding = 0 if self.engine.is_podman else DROPPED_BYTES
        return Shell(self._exec, padding=padding, boot=boot, last_resort=self._order)

    async def post(self, action: str, **params: str) -> None:
        await self.engine.call("POST", f"/containers/{self.id}/{action}", params=params)

    async def refresh(self) -> None:
        details = await self.engine.find(f"/containers/{self.id}/json")
        if details is None:
            raise SandboxGone("its container was removed")
        self.details = details

    async def make_folder(self) -> Path:
        await anyio.to_thread.run_sync(self.folder.mkdir, 0o700, True, True)
        return self.folder

    @contextlib.asynccontextmanager
    async def held(self) -> AsyncIterator[None]:
        """Whoever pauses it for a moment holds it meanwhile, so that others know to wait."""
        async with locked(await self.make_folder() / "held"):
            await self.refresh()
            yield

    async def state(self) -> State:
        if self.status == "paused":
            async with locked(await self.make_folder() / "held", wait=False) as nobody_holds_it:
                if not nobody_holds_it:
                    return State("running")
                await self.refresh()
        match self.status:
            case "running" | "stopping":
                return State("running")
            case "paused":
                return State("paused")
            case "created" | "configured" | "initialized" | "restarting":
                return State("starting")
            case "removing":
                return State("deleting")
        stopped = self.details["State"]["ExitCode"] in (STOPPED_EXIT_CODE, _FOUND_DEAD_AT_BOOT)
        if stopped and not self.on_gvisor:  # whose files went with it
            return State("stopped")
        return State("dead", await self._cause())

    async def _cause(self) -> Fault:
        state = self.details["State"]
        ended = datetime.fromisoformat(state["FinishedAt"]).timestamp()
        if state["OOMKilled"] and await self._ran_out_of_memory_at(ended):
            code, message = "OUT_OF_MEMORY", "the sandbox went over its memory limit and was killed"
        elif state["ExitCode"] > 128:
            code, message = "VM_EXITED", f"the container died of signal {state['ExitCode'] - 128}"
        else:
            code, message = "VM_EXITED", f"the container exited with code {state['ExitCode']}"
        return Fault(code, message, id=f"exit-{state['StartedAt']}")

    async def _ran_out_of_memory_at(self, ended: float) -> bool:
        """The engine's flag stays set after any command's kill, so ask what led up to the end."""
        window = {"since": f"{ended - 3:.3f}", "until": f"{ended + 0.5:.3f}"}
        query = window | filters(container=[self.id], type=["container"])
        async with self.engine.stream("GET", "/events", params=query) as response:
            history = await response.aread()
        return b'"Action":"oom"' in history and b'"Action":"kill"' not in history

    async def _exec(self, command: Command) -> Exec:
        user = command.user or self.details["Config"]["Labels"].get(names.IMAGE_USER) or ROOT
        command = structs.replace(command, user=user)
        while True:
            try:
                return await open_exec(self.engine, self.id, command, self._confirm_alive)
            except EngineError as refusal:
                if "paused" not in str(refusal) and self.status != "paused":
                    await self._explain(refusal)
            async with self.held():
                if self.status == "paused":
                    raise SandboxPaused("the sandbox is paused: resume it first")

    async def _explain(self, refusal: EngineError) -> NoReturn:
        await self._confirm_alive()
        raise refusal

    async def _confirm_alive(self) -> None:
        boot = self.details["State"]["StartedAt"]
        await self.refresh()
        if self.status not in ("running", "paused"):
            raise SandboxGone("its container has stopped")
        if self.details["State"]["StartedAt"] != boot:
            raise SandboxGone("its container was restarted", retryable=True)

    async def _order(self, script: str, *arguments: str) -> None:
        """Have init run builtins, for a guest so full that no exec can start."""
        path = ORDERS + secrets.token_hex(8)
        text = f"order() {{\n{script}\n}}\n: >{path}\norder {shlex.join(arguments)}\n"
        await put(self.engine, self.id, path, text.encode())
        await self.post("kill", signal="SIGUSR1")


async def put(engine: Engine, container: str, path: str, content: bytes | None) -> None:
    """Have the engine make a file, or for None a folder that anyone can write."""
    import tarfile

    parent, _, name = path.rpartition("/")
    entry, buffer = tarfile.TarInfo(name), io.BytesIO()
    if content is None:
        entry.type, entry.mode = tarfile.DIRTYPE, 0o777
    else:
        entry.size = len(content)
    with tarfile.open(fileobj=buffer, mode="w") as tar:
        tar.addfile(entry, io.BytesIO(content or b""))
    await engine.call(
        "PUT",
        f"/containers/{container}/archive",
        params={"path": parent or "/"},
        content=buffer.getvalue(),
    )


async def remove(engine: Engine, details: Json) -> None:
    path = f"/containers/{details['Id']}"
    # Podman can't end a container while the output of one of its execs is left unread.
    for response in list(engine.execs.get(details["Id"], ())):
        await response.aclose()
    if engine.is_podman and details["State"]["Paused"]:
        with contextlib.suppress(EngineError):
            await engine.call("POST", f"{path}/unpause")
    with anyio.move_on_after(30):
        while True:
            try:
                return await engine.remove(path, force="1", v="1")
            except EngineError as error:
                if error.status != 409:  # somebody else is removing it
                    raise
            await anyio.sleep(0.05)
