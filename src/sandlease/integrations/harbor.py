"""`harbor run --env sandlease.integrations.harbor:SandleaseEnvironment`."""

from pathlib import Path
from typing import Literal

from harbor.environments.base import BaseEnvironment, ExecResult, SandboxBuildFailedError
from harbor.environments.capabilities import (
    EnvironmentCapabilities,
    EnvironmentResourceCapabilities,
)
from harbor.environments.definition import (
    COMPOSE_FILE_NAME,
    require_agent_environment_definition,
    should_use_prebuilt_docker_image,
)
from harbor.environments.options import EnvironmentOptions
from harbor.models.task.config import NetworkMode, NetworkPolicy
from harbor.models.trial.config import ResourceMode
from pydantic import Field

from sandlease import (
    AsyncFiles,
    AsyncSandbox,
    CommandTimeout,
    Image,
    ImageRefused,
    Mount,
    NoProviderAvailable,
    NotReady,
    Unsupported,
)


class SandleaseOptions(EnvironmentOptions):
    provider: str | None = Field(None, description="The chain of providers, such as local,docker.")
    isolation: Literal["process", "gvisor", "vm"] | None = Field(
        None, description="The least isolation to accept."
    )


class SandleaseEnvironment(BaseEnvironment):
    options_model = SandleaseOptions
    options: SandleaseOptions
    _sandbox: AsyncSandbox | None = None

    @staticmethod
    def type() -> str:
        return "sandlease"

    @property
    def capabilities(self) -> EnvironmentCapabilities:
        """What Sandlease can ask for. A provider that can't enforce one of them refuses it."""
        return EnvironmentCapabilities(
            disable_internet=True,
            network_allowlist=True,
            network_allowlist_hostnames=True,
            network_allowlist_wildcard_hostnames=True,
            network_allowlist_ipv4_addresses=True,
            network_allowlist_ipv6_addresses=True,
            network_allowlist_ipv4_cidrs=True,
            network_allowlist_ipv6_cidrs=True,
            dynamic_network_policy=True,
        )

    @classmethod
    def resource_capabilities(cls) -> EnvironmentResourceCapabilities:
        return EnvironmentResourceCapabilities(
            cpu_limit=True, memory_limit=True, fractional_cpus=True
        )

    @property
    def sandbox(self) -> AsyncSandbox:
        if self._sandbox is None:
            raise NotReady("this environment isn't running: start it first")
        return self._sandbox

    async def start(self, force_build: bool) -> None:
        memory_mb = self._resource_limit_value("memory", auto_mode=ResourceMode.LIMIT)
        try:
            self._sandbox = await AsyncSandbox.create(
                provider=self.options.provider,
                isolation=self.options.isolation,
                image=self._image(force_build),
                workdir=self.task_env_config.workdir,
                cpus=self._resource_limit_value("cpu", auto_mode=ResourceMode.LIMIT),
                memory=memory_mb << 20 if memory_mb else None,
                network=_network(self.network_policy),
                mounts=[
                    Mount(mount["source"], mount["target"], bool(mount.get("read_only")))
                    for mount in self._host_mounts
                ],
                labels={"framework": "harbor", "session": self.session_id},
            )
        except NoProviderAvailable as error:
            # Harbor doesn't retry a trial whose image is at fault.
            if all(isinstance(reason, ImageRefused) for reason in error.reasons.values()):
                raise SandboxBuildFailedError(str(error)) from error
            raise
        await self._upload_environment_dir_after_start()
        mounted = {mount["target"] for mount in self._host_mounts}
        await self.ensure_dirs([path for path in self._mount_targets() if path not in mounted])

    async def stop(self, delete: bool) -> None:
        """As with Harbor's Docker environment, the sandbox goes whatever `delete` says."""
        sandbox, self._sandbox = self._sandbox, None
        if sandbox:
            await sandbox.destroy()

    async def exec(
        self,
        command: str,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        timeout_sec: int | None = None,
        user: str | int | None = None,
    ) -> ExecResult:
        try:
            result = await self.sandbox.run(
                ["bash", "-c", command],
                cwd=cwd,
                env=self._merge_env(env),
                user=self._resolve_user(user),
                timeout=timeout_sec or None,
            )
        except CommandTimeout as error:
            # A TimeoutError would be taken for the end of the agent's or the verifier's own time.
            raise RuntimeError(f"Command timed out after {timeout_sec} seconds") from error
        if report := self._output_callback():
            if result.stdout_bytes:
                await report(result.stdout, "stdout")
            if result.stderr_bytes:
                await report(result.stderr, "stderr")
        return ExecResult(stdout=result.stdout, stderr=result.stderr, return_code=result.exit_code)

    async def upload_file(self, source_path: Path | str, target_path: str) -> None:
        await self._files.upload(source_path, target_path)

    async def upload_dir(self, source_dir: Path | str, target_dir: str) -> None:
        await self._files.upload(source_dir, target_dir)

    async def download_file(self, source_path: str, target_path: Path | str) -> None:
        await self._files.download(source_path, target_path)

    async def download_dir(self, source_dir: str, target_dir: Path | str) -> None:
        await self._files.download(source_dir, target_dir)

    @property
    def _files(self) -> AsyncFiles:
        """Harbor expects what `docker cp` does, whoever the image's user is."""
        return self.sandbox.files.as_user("root")

    def _validate_definition(self) -> None:
        if (self.environment_dir / COMPOSE_FILE_NAME).exists():
            raise Unsupported(f"the task has a {COMPOSE_FILE_NAME}: run it with --env docker")
        if any(mount["type"] != "bind" for mount in self._host_mounts):
            raise Unsupported("Sandlease has no volume or image mounts: use the type bind")
        require_agent_environment_definition(
            self.environment_dir, docker_image=self.task_env_config.docker_image
        )

    async def _apply_network_policy(self, network_policy: NetworkPolicy) -> None:
        await self.sandbox.set_network(_network(network_policy))

    def _image(self, force_build: bool) -> Image:
        name = self.task_env_config.docker_image
        if name and should_use_prebuilt_docker_image(
            self.environment_dir, docker_image=name, force_build=force_build
        ):
            return Image.from_registry(name)
        return Image.from_context(self.environment_dir)


def _network(policy: NetworkPolicy) -> str | list[str]:
    if policy.network_mode == NetworkMode.ALLOWLIST:
        return list(policy.allowed_hosts)
    return "public" if policy.network_mode == NetworkMode.PUBLIC else "none"
