"""Inspect's sandbox interface: one sandbox for each sample."""

from __future__ import annotations

import contextlib
import errno
import io
import shlex
import warnings
from collections.abc import Iterator
from typing import Any, ClassVar, Literal, overload

import anyio
from inspect_ai.util import (
    ExecResult,
    OutputLimitExceededError,
    SandboxConnection,
    SandboxEnvironment,
    SandboxEnvironmentLimits,
    SandboxTimeoutError,
    SandboxUnavailableError,
    SandboxUserUnsupportedError,
    sandboxenv,
)
from pydantic import BaseModel

import sandlease
from sandlease.integrations.inspect.config import SandleaseConfig, options_of

Config = BaseModel | str | None

_LABELS = {"framework": "inspect"}
_KEPT_FOR = "24h"


@sandboxenv(name="sandlease")
class SandleaseEnvironment(SandboxEnvironment):
    # For each config with a setup, the sandbox that ran it. Samples are forks of that one.
    _templates: ClassVar[dict[Config, sandlease.AsyncSandbox]] = {}
    _uncleaned: ClassVar[set[sandlease.AsyncSandbox]] = set()

    def __init__(self, sandbox: sandlease.AsyncSandbox) -> None:
        super().__init__()
        self.sandbox = sandbox

    @classmethod
    def config_files(cls) -> list[str]:
        compose = ["compose.yaml", "compose.yml", "docker-compose.yaml", "docker-compose.yml"]
        return [*compose, "Dockerfile"]

    @classmethod
    def config_deserialize(cls, config: dict[str, Any]) -> BaseModel:
        return SandleaseConfig(**config)

    @classmethod
    async def task_init(cls, task_name: str, config: Config) -> None:
        """Pulls, builds and sets up before any sample starts, so a bad config fails just once."""
        if config in cls._templates:
            return
        options = await _options(config)
        sandbox = await sandlease.AsyncSandbox.create(**options)
        if options.get("setup") and not options.get("cache_setup"):
            cls._templates[config] = sandbox
        else:
            await sandbox.destroy()

    @classmethod
    async def sample_init(
        cls, task_name: str, config: Config, metadata: dict[str, str]
    ) -> dict[str, SandboxEnvironment]:
        sandbox = None
        with _as_inspect_errors():
            if template := cls._templates.get(config):
                # A provider with no snapshots has to run the setup for each sample.
                with contextlib.suppress(sandlease.Unsupported):
                    (sandbox,) = await template.fork()
            sandbox = sandbox or await sandlease.AsyncSandbox.create(**await _options(config))
        cls._uncleaned.add(sandbox)
        return {"default": cls(sandbox)}

    @classmethod
    async def sample_cleanup(
        cls,
        task_name: str,
        config: Config,
        environments: dict[str, SandboxEnvironment],
        interrupted: bool,
    ) -> None:
        for environment in environments.values():
            await cls._destroy(environment.as_type(cls).sandbox)

    @classmethod
    async def task_cleanup(cls, task_name: str, config: Config, cleanup: bool) -> None:
        """Inspect calls this once the whole run is over."""
        if template := cls._templates.pop(config, None):
            await cls._destroy(template)
        while cls._uncleaned:
            sandbox = cls._uncleaned.pop()
            await (cls._destroy(sandbox) if cleanup else _keep(sandbox))

    @classmethod
    async def cli_cleanup(cls, id: str | None) -> None:
        if id:
            await sandlease.AsyncSandbox.delete(id)
            return
        async for info in sandlease.AsyncSandbox.list(labels=_LABELS):
            if info.persistent:  # the others belong to evals that are running now
                await sandlease.AsyncSandbox.delete(info.id)

    async def exec(
        self,
        cmd: list[str],
        input: str | bytes | None = None,
        cwd: str | None = None,
        env: dict[str, str] | None = None,
        user: str | None = None,
        timeout: int | None = None,
        timeout_retry: bool = True,
        concurrency: bool = True,
    ) -> ExecResult[str]:
        with _as_inspect_errors(user):
            try:
                result = await self.sandbox.run(
                    cmd,
                    input=input,
                    cwd=cwd,
                    env=env,
                    user=user,
                    timeout=timeout or None,
                    max_output=SandboxEnvironmentLimits.MAX_EXEC_OUTPUT_SIZE,
                )
            except sandlease.InvalidArgument as error:
                # A NUL or an overlong argument is the model's mistake, and it can try again.
                return ExecResult(False, 126, "", str(error))
        if result.exit_code == 126 and result.stderr.endswith(f"{cmd[0]}: Permission denied\n"):
            raise PermissionError(errno.EACCES, "Permission denied", cmd[0])
        return ExecResult(result.exit_code == 0, result.exit_code, result.stdout, result.stderr)

    async def write_file(
        self, file: str, contents: str | bytes, *, user: str | None = None
    ) -> None:
        with self._files(file, user) as files:
            await files.write(file, contents)

    @overload
    async def read_file(
        self, file: str, text: Literal[True] = True, *, user: str | None = None
    ) -> str: ...

    @overload
    async def read_file(
        self, file: str, text: Literal[False], *, user: str | None = None
    ) -> bytes: ...

    async def read_file(
        self, file: str, text: bool = True, *, user: str | None = None
    ) -> str | bytes:
        limits, whole = SandboxEnvironmentLimits, io.BytesIO()
        with self._files(file, user) as files:
            async with contextlib.aclosing(files.stream(file)) as chunks:
                async for chunk in chunks:
                    if whole.tell() + len(chunk) > limits.MAX_READ_FILE_SIZE:
                        raise OutputLimitExceededError(limits.MAX_READ_FILE_SIZE_STR, None)
                    whole.write(chunk)
        return whole.getvalue().decode() if text else whole.getvalue()

    async def connection(self, *, user: str | None = None) -> SandboxConnection:
        words = ["sandlease", "shell", *(["--user", user] if user else []), self.sandbox.id]
        return SandboxConnection(type="sandlease", command=shlex.join(words))

    def default_polling_interval(self) -> float:
        return 0.2 if self.sandbox.provider in ("local", "docker") else 2

    @contextlib.contextmanager
    def _files(self, file: str, user: str | None) -> Iterator[sandlease.AsyncFiles]:
        with _as_inspect_errors(user):
            try:
                yield self.sandbox.files.as_user(user) if user else self.sandbox.files
            except sandlease.InvalidArgument as error:
                raise FileNotFoundError(errno.ENOENT, str(error), file) from error
            except OSError as error:
                # As for a FIFO. Inspect would end the sample on a plain OSError.
                if error.errno == errno.EINVAL:
                    raise PermissionError(errno.EACCES, error.strerror, file) from error
                raise

    @classmethod
    async def _destroy(cls, sandbox: sandlease.AsyncSandbox) -> None:
        cls._uncleaned.discard(sandbox)
        # The warden keeps trying, and a finished sample shouldn't be lost over it.
        with anyio.CancelScope(shield=True):
            try:
                await sandbox.destroy()
            except sandlease.CleanupFailed as error:
                warnings.warn(str(error), sandlease.CleanupWarning, stacklevel=1)


async def _options(config: Config) -> dict[str, Any]:
    options = await anyio.to_thread.run_sync(options_of, config)
    return options | {"labels": (options.get("labels") or {}) | _LABELS}


async def _keep(sandbox: sandlease.AsyncSandbox) -> None:
    with contextlib.suppress(sandlease.SandboxGone):
        await sandbox.renew(_KEPT_FOR)
        await sandbox.detach()
        print(f"Kept for {_KEPT_FOR}: sandlease shell {sandbox.id}")


@contextlib.contextmanager
def _as_inspect_errors(user: str | None = None) -> Iterator[None]:
    try:
        yield
    except sandlease.CommandTimeout as error:
        output = error.result.stdout + error.result.stderr
        raise SandboxTimeoutError(str(error), output or None, reason="command") from error
    except sandlease.SandleaseError as error:
        if user and isinstance(error, sandlease.Unsupported):
            raise SandboxUserUnsupportedError(str(error)) from error
        raise SandboxUnavailableError(f"{error.code}: {error}") from error
