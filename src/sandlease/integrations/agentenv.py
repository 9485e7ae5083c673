"""A sandbox provider for agentenv. Each sandbox is one image, running its own command."""

import contextlib
import hashlib
import shutil
import tarfile
import time
from pathlib import Path
from typing import Literal

import anyio
import httpx
from agent_env.artifact.artifacts.docker_image import DockerImageArtifact
from agent_env.config import get_config
from agent_env.providers.sandbox_providers.sandbox import NetworkPolicy, Sandbox
from agent_env.providers.sandbox_providers.sandbox_provider import (
    SANDBOX_MODE_CONTAINER,
    Accepts,
    SandboxNotFoundError,
    SandboxProvider,
)

from sandlease import (
    AsyncProcess,
    AsyncSandbox,
    Image,
    ImageRefused,
    SandboxGone,
    SandboxNotFound,
)
from sandlease.host.locks import locked
from sandlease.host.paths import state_home

# As long as agentenv itself waits for an agent's card.
_TIME_TO_LISTEN = 300
_KEEP_UNUSED = 7 * 86400


class SandleaseProvider(SandboxProvider):
    """The arguments come from `[sandbox.providers.sandlease.config]`."""

    CONTAINER_ACCEPTS = Accepts.LOADABLE

    def __init__(
        self,
        *,
        provider: str | None = None,
        isolation: Literal["process", "gvisor", "vm"] | None = None,
        limits: bool = True,
        persistent: bool = True,
    ) -> None:
        self._provider = provider
        self._isolation = isolation
        self._limits = limits
        self._persistent = persistent
        self._artifacts: dict[str, DockerImageArtifact] = {}

    @classmethod
    def supports_network_policy(cls, policy: NetworkPolicy) -> bool:
        return True

    async def prepare_image(
        self, image: DockerImageArtifact, *, attribution: dict[str, str] | None = None
    ) -> None:
        self._artifacts[image.image_name] = image

    async def create_sandbox(
        self,
        *,
        image_name: str,
        port: int,
        env: dict[str, str],
        cpu: float = 1.0,
        memory: int = 8192,
        disk_size_gb: float = 10,
        timeout: int = 3600 * 2,
        attribution: dict[str, str] | None = None,
        network_policy: NetworkPolicy | None = None,
    ) -> Sandbox:
        policy = self.effective_network_policy(network_policy)
        allowed = [*policy.allow_hosts, *policy.allow_cidrs]
        artifact = self._artifacts.get(image_name)
        image = await _image_of(artifact) if artifact else Image.from_registry(image_name)
        async with contextlib.AsyncExitStack() as undo:
            box = await AsyncSandbox.create(
                provider=self._provider,
                isolation=self._isolation,
                image=image,
                env=env,
                ports=[port],
                cpus=cpu if self._limits else None,
                memory=memory << 20 if self._limits else None,
                network=allowed if policy.restricts_egress else "public",
                labels={**(attribution or {}), "framework": "agentenv"},
                ttl=timeout,
            )
            await undo.enter_async_context(box)
            if not box.image_command:
                raise ImageRefused(
                    f"{box.provider} knows no ENTRYPOINT or CMD of {image_name}, "
                    f"so nothing would listen on port {port}"
                )
            server = await box.spawn(box.image_command)
            await server.wait_for_port(port, timeout=_TIME_TO_LISTEN)
            if self._persistent:  # agentenv finds its deployments again from other processes
                await box.detach()
            undo.pop_all()
        return SandleaseSandbox(box, policy)

    async def get_sandbox(self, sandbox_id: str) -> Sandbox:
        try:
            return SandleaseSandbox(await AsyncSandbox.connect(sandbox_id))
        except (SandboxNotFound, SandboxGone) as error:
            raise SandboxNotFoundError(str(error)) from error

    async def terminate_sandbox(self, sandbox_id: str) -> None:
        with contextlib.suppress(SandboxNotFound):
            await AsyncSandbox.delete(sandbox_id)


class SandleaseSandbox(Sandbox):
    type = "sandlease"
    mode = SANDBOX_MODE_CONTAINER
    vnc_url = None

    def __init__(self, sandbox: AsyncSandbox, network_policy: NetworkPolicy | None = None) -> None:
        self.sandbox = sandbox
        self.sandbox_id = sandbox.id
        self.tunnel_urls = {guest: port.url for guest, port in sandbox.ports.items()}
        self.network_policy = network_policy

    async def terminate(self) -> None:
        await self.sandbox.destroy()

    async def exec(self, *command: str) -> "_Process":
        return _Process(await self.sandbox.spawn(command))

    async def write_file_from_text(self, content: str, destination_path: str) -> None:
        await self.sandbox.files.write(destination_path, content)

    async def write_file_from_object(self, object_url: str, destination_path: str) -> None:
        store = get_config().get_object_store_at(object_url)
        with contextlib.closing(await anyio.to_thread.run_sync(store.open, object_url)) as content:
            await self.sandbox.files.write(destination_path, content)

    async def write_file_from_url(self, url: str, destination_path: str) -> None:
        async with (
            anyio.TemporaryFile() as file,
            httpx.AsyncClient(follow_redirects=True, timeout=120) as client,
            client.stream("GET", url) as response,
        ):
            async for chunk in response.raise_for_status().aiter_bytes():
                await file.write(chunk)
            await file.seek(0)
            await self.sandbox.files.write(destination_path, file.wrapped)


class _Process:
    """A process as agentenv expects it: `wait` gives the exit code."""

    def __init__(self, process: AsyncProcess) -> None:
        self._process = process
        self.stdout = process.stdout
        self.stderr = process.stderr

    async def wait(self) -> int:
        return (await self._process.wait()).exit_code


async def _image_of(artifact: DockerImageArtifact) -> Image:
    """The image in the form that agentenv's store keeps it in."""
    if artifact.tar_gz_object_url:
        return Image.from_archive(await _fetched(artifact.tar_gz_object_url, unpack=False))
    if artifact.context_only and artifact.build_context_object_url and artifact.dockerfile_path:
        context = await _fetched(artifact.build_context_object_url, unpack=True)
        return Image.from_context(context, dockerfile=artifact.dockerfile_path)
    return Image.from_registry(artifact.pinned_name)


async def _fetched(url: str, unpack: bool) -> Path:
    """The copy stays, because providers know an archive that they have imported by its file."""
    folder = await anyio.to_thread.run_sync(_folder_for, url)
    async with locked(folder / "lock"):
        return await anyio.to_thread.run_sync(_fetch, url, folder, unpack)


def _folder_for(url: str) -> Path:
    # An object is written once, but a store may be emptied and filled again.
    metadata = get_config().get_object_store_at(url).get_object_metadata_at(url)
    home = state_home()
    home.mkdir(mode=0o700, parents=True, exist_ok=True)
    folder = home / "agentenv" / hashlib.sha256(repr((url, metadata)).encode()).hexdigest()[:32]
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def _fetch(url: str, folder: Path, unpack: bool) -> Path:
    copy, partial = folder / ("context" if unpack else "image.tar.gz"), folder / "partial"
    if copy.exists():
        return copy
    # The coming and going of its lock gives a folder the time of its last use.
    for other in folder.parent.iterdir():
        with contextlib.suppress(FileNotFoundError):
            if other.stat().st_mtime < time.time() - _KEEP_UNUSED:
                shutil.rmtree(other, ignore_errors=True)
    shutil.rmtree(partial, ignore_errors=True)
    get_config().get_object_store_at(url).download_to_file(url, str(partial / "image.tar.gz"))
    if unpack:
        with tarfile.open(partial / "image.tar.gz") as archive:
            archive.extractall(partial / "context", filter="data")
    (partial / copy.name).rename(copy)
    shutil.rmtree(partial)
    return copy
