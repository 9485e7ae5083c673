"""The `docker` provider."""

from __future__ import annotations

import contextlib
import functools
import shutil
from collections.abc import AsyncGenerator
from functools import cached_property
from pathlib import Path

import anyio
from anyio.abc import ByteStream
from anyio.to_thread import run_sync
from msgspec import structs

from sandlease.contract import (
    Accepts,
    Capability,
    Check,
    Command,
    Created,
    Files,
    Network,
    Process,
    Provider,
    Ref,
    Request,
    Spec,
    State,
)
from sandlease.contract.shell import ShellFiles
from sandlease.errors import SandboxGone, SandleaseError, Unsupported
from sandlease.model.image import Image, parse_image
from sandlease.model.records import Metrics, NetworkRefusal
from sandlease.network import HOST_VARIABLES, check_upstream
from sandlease.providers.docker import blueprint, boot, names
from sandlease.providers.docker.container import Container, remove
from sandlease.providers.docker.drives import Drives
from sandlease.providers.docker.endpoint import find_endpoint
from sandlease.providers.docker.engine import Engine, Json, filters
from sandlease.providers.docker.events import Events
from sandlease.providers.docker.images import Images
from sandlease.providers.docker.network import Networks
from sandlease.providers.docker.seccomp import profile_without_setuid
from sandlease.providers.docker.snapshots import Snapshots


class DockerProvider(Provider):
    """Containers on Docker or Podman. The image needs `/bin/sh`."""

    host: str | None = None
    """`unix://PATH` or `tcp://HOST:PORT`. By default the engine is found as the Docker CLI does."""
    context: str | None = None
    """The Docker context to use, in place of `host`."""
    default_image: str = "python:3.13-slim"
    gvisor_runtime: str = "runsc"
    """The engine's name for gVisor."""
    unfiltered_network: str | None = None
    """An engine network, such as "bridge", to stand for "public". It also reaches private hosts."""
    cgroup_parent: str | None = None
    settling_time: float = 5.0

    capabilities = frozenset(Capability)
    isolation = "gvisor"
    container_accepts = Accepts.LOADABLE
    environment = ("DOCKER_", *HOST_VARIABLES)

    def scope(self) -> str:
        return self._engine.endpoint.url

    async def check(self, spec: Spec) -> None:
        engine = await self._connect()
        blueprint.refuse_the_unenforceable(spec, engine, await engine.info(), self.gvisor_runtime)
        if spec.network != "none" and not self._is_unfiltered(spec.network):
            check_upstream()
        if spec.image:
            await self._images.check(spec.image)

    async def prepare(self, image: Image | None) -> str:
        return str((await self._resolve(image))["Id"])

    async def create(self, request: Request) -> Created:
        engine, spec = await self._connect(), request.spec
        if request.snapshot:
            image = await self._snapshots.get(request.snapshot)
        else:
            image = await self._resolve(spec.image)
        config = await self._configure(request, image)
        async with self._drives.mounts(request, image["Id"]) as mounts:
            config["HostConfig"]["Mounts"] += mounts
            native = await boot.create(engine, request.ref, config)
            container = await self._container(structs.replace(request.ref, native=native))
            await boot.start(container)
        await boot.furnish(container, spec)
        if spec.network != "none" and not self._is_unfiltered(spec.network):
            await self._networks.set_rules(container, spec.network)
        return Created(
            workdir=config["WorkingDir"],
            native=native,
            isolation=spec.isolation,
            command=blueprint.command_of(image),
        )

    async def restart(self, request: Request) -> None:
        container = await self._container(request.ref)
        await self._networks.stop(container.folder)
        async with self._drives.mounts(request, container.details["Image"]):
            await boot.start(container)
        await boot.furnish(container, request.spec)

    async def find(self, ledger: str) -> list[Ref]:
        engine = await self._connect()
        query = {"all": "1"} | filters(label=[f"{names.LEDGER}={ledger}"])
        refs = set()
        for entry in await engine.call("GET", "/containers/json", params=query):
            ref = Ref(entry["Labels"].get(names.KEY, ""), ledger)
            # Whatever a user runs from a snapshot's image inherits its labels, but not our name.
            if {f"/{names.name(ref)}", f"/{names.helper_name(ref)}"} & set(entry["Names"] or ()):
                refs.add(ref)
        return list(refs)

    async def inspect(self, ref: Ref) -> State | None:
        if container := await Container.look_up(await self._connect(), ref, self._root):
            with contextlib.suppress(SandboxGone):
                state = await container.state()
                if ref.key in self._events.out_of_memory and container.status == "running":
                    with contextlib.suppress(SandleaseError), anyio.move_on_after(10):
                        self._events.out_of_memory.remove(ref.key)
                        return State("running", faults=await container.shell.memory_faults())
                return state
        has_folder = await run_sync((self._root / ref.key).exists)
        return State("deleting") if has_folder or await self._helper(ref) else None

    async def destroy(self, ref: Ref) -> None:
        engine = await self._connect()
        if container := await Container.look_up(engine, ref, self._root):
            await remove(engine, container.details)
        if helper := await self._helper(ref):
            await remove(engine, helper)
        folder = self._root / ref.key
        if await run_sync(folder.exists):
            await self._networks.stop(folder)
            await run_sync(functools.partial(shutil.rmtree, folder, ignore_errors=True))

    async def watch(self, ref: Ref) -> AsyncGenerator[None]:
        await self._connect()
        async with contextlib.aclosing(self._events.watch(ref.key)) as news:
            async for _ in news:
                yield

    async def start(self, ref: Ref, command: Command) -> Process:
        container = await self._container(ref)
        env = await self._networks.environment(container) | command.env
        return await boot.start_command(container, structs.replace(command, env=env))

    def files(self, ref: Ref, user: str | None) -> Files:
        async def start(command: Command) -> Process:
            return await boot.start_command(await self._container(ref), command)

        return ShellFiles(start, user)

    async def dial(self, ref: Ref, port: int) -> ByteStream:
        return await (await self._container(ref)).shell.dial(port)

    async def set_network(self, ref: Ref, network: Network) -> None:
        container = await self._container(ref)
        attached = (container.details["NetworkSettings"].get("Networks") or {}).keys() - {"none"}
        if attached and network == "public":
            return
        call, body = container.engine.call, {"Container": container.id}
        for name in attached:
            await call("POST", f"/networks/{name}/disconnect", json=body | {"Force": True})
        if attached and not container.engine.is_podman:
            # At its next start, Docker would give a container with no network its first one back.
            await call("POST", "/networks/none/connect", json=body)
        await self._networks.set_rules(container, network)

    async def network_refusals(self, ref: Ref) -> list[NetworkRefusal]:
        await self._connect()
        return await self._networks.refusals(self._root / ref.key)

    async def metrics(self, ref: Ref) -> Metrics:
        container = await self._container(ref)
        path, call = f"/containers/{container.id}", container.engine.call
        stats = await call("GET", f"{path}/stats", params={"stream": "0", "one-shot": "1"})
        sized = await call("GET", f"{path}/json", params={"size": "1"})
        return Metrics(
            cpu_seconds=stats["cpu_stats"]["cpu_usage"]["total_usage"] / 1e9,
            memory_bytes=stats["memory_stats"].get("usage"),
            disk_bytes=sized.get("SizeRw"),
        )

    async def pause(self, ref: Ref) -> None:
        container = await self._container(ref)
        async with container.held():
            if container.status != "paused":
                await container.post("pause")

    async def resume(self, ref: Ref) -> None:
        container = await self._container(ref)
        async with container.held():
            if container.status == "paused":
                await container.post("unpause")

    async def snapshot(self, ref: Ref, snapshot: Ref) -> str:
        container = await self._container(ref)
        return await self._snapshots.take(container, snapshot)

    async def delete_snapshot(self, snapshot: Ref) -> None:
        await self._connect()
        await self._snapshots.delete(snapshot)

    async def export_snapshot(self, snapshot: Ref, tag: str, path: Path) -> None:
        await self._connect()
        await self._snapshots.export(snapshot, tag, path)

    async def create_drive(self, drive: Ref) -> str:
        await self._connect()
        return await self._drives.create(drive)

    async def delete_drive(self, drive: Ref) -> None:
        await self._connect()
        await self._drives.delete(drive)

    async def diagnose(self) -> list[Check]:
        try:
            engine = await self._connect()
            info = await engine.info(fresh=True)
        except SandleaseError as error:
            return [
                Check("engine", False, str(error), "start Docker or Podman, or set DOCKER_HOST")
            ]
        product = "Podman" if engine.is_podman else "Docker"
        checks = [Check("engine", True, f"{product} {info['ServerVersion']} at {self.scope()}")]
        try:
            limited = Spec(memory=1 << 30, cpus=1, pids=100)
            blueprint.refuse_the_unenforceable(limited, engine, info, self.gvisor_runtime)
        except Unsupported as error:
            return [*checks, Check("limits", False, *str(error).split(": ", 1))]
        return [*checks, Check("limits", True, "it enforces memory, cpus and pids")]

    async def aclose(self) -> None:
        if "_engine" in vars(self):
            self._events.close()
            self._networks.close()
            await self._engine.aclose()

    async def _connect(self) -> Engine:
        """Finding the engine and the home reads files, so the first look is made in a thread."""
        if not {"_engine", "_root"} <= vars(self).keys():
            await run_sync(lambda: (self._engine, self._root))
        return self._engine

    async def _container(self, ref: Ref) -> Container:
        if container := await Container.look_up(await self._connect(), ref, self._root):
            return container
        raise SandboxGone("its container was removed")

    async def _helper(self, ref: Ref) -> Json | None:
        details: Json | None = await self._engine.find(f"/containers/{names.helper_name(ref)}/json")
        return details if details and names.carries(details["Config"]["Labels"], ref) else None

    async def _resolve(self, image: Image | None) -> Json:
        await self._connect()
        return await self._images.resolve(image or await run_sync(parse_image, self.default_image))

    async def _configure(self, request: Request, image: Json) -> Json:
        config = blueprint.configure(request, image, await self._engine.info())
        host, spec = config["HostConfig"], request.spec
        if self.cgroup_parent:
            host["CgroupParent"] = self.cgroup_parent
        if spec.isolation == "gvisor":
            host["Runtime"] = self.gvisor_runtime
        if self._is_unfiltered(spec.network):
            host["NetworkMode"] = self.unfiltered_network
        if blueprint.writes_to_host(spec):
            profile = profile_without_setuid()
            if self._engine.is_podman:  # which takes only a path
                profile = await run_sync(
                    _keep, self._root / request.ref.key / "seccomp.json", profile
                )
            host["SecurityOpt"].append(f"seccomp={profile}")
        return config

    def _is_unfiltered(self, network: Network) -> bool:
        return network == "public" and self.unfiltered_network is not None

    @cached_property
    def _engine(self) -> Engine:
        return Engine(find_endpoint(self.host, self.context))

    @cached_property
    def _root(self) -> Path:
        return self.home / "docker"

    @cached_property
    def _images(self) -> Images:
        return Images(self._engine, self.home)

    @cached_property
    def _snapshots(self) -> Snapshots:
        return Snapshots(self._engine, self._root)

    @cached_property
    def _drives(self) -> Drives:
        return Drives(self._engine, self._root)

    @cached_property
    def _events(self) -> Events:
        return Events(self._engine)

    @cached_property
    def _networks(self) -> Networks:
        return Networks()


def _keep(path: Path, text: str) -> str:
    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    path.write_text(text)
    return str(path)
