"""Has an installed Docker, Podman or Buildah turn a context into an archive."""

import contextlib
import os
import shutil
from collections.abc import AsyncIterator
from pathlib import Path
from subprocess import DEVNULL, STDOUT

import anyio
from anyio import to_thread

from sandlease.errors import ImageRefused, ProviderUnavailable
from sandlease.images import progress
from sandlease.images.context import BuildContext

# Each builder, with a command that fails if it can't work now.
_PROBES = {"docker": "version", "podman": "info", "buildah": "info"}
_PROBE_TIMEOUT = 30
_STOP_TIMEOUT = 5
_SHOWN_OUTPUT_BYTES = 2000

NO_BUILDER = (
    "it is a build context, and no builder is installed; install Docker, Podman or Buildah, "
    "or give the image as a registry name or an archive"
)


def installed_builders() -> list[str]:
    return [program for program in _PROBES if shutil.which(program)]


async def build(context: BuildContext, digest: str, work: Path) -> Path:
    """The builder keeps the image too, as its build cache, under a tag that says whose it is."""
    builder = await _working_builder(work)
    tag = f"localhost/sandlease-build:{digest[:32]}"
    sent, archive = work / "context.tar", work / "built.tar"

    def pack() -> None:
        with sent.open("wb") as file:
            context.write_tar(file)

    with progress.step(f"Building {context.folder.name} with {builder}"):
        # A tar and not the folder, so that each builder sees just what the digest covers.
        await to_thread.run_sync(pack)
        command = [builder, "build", "--force-rm", "--tag", tag, "--file", context.dockerfile, "-"]
        save = [builder, "save", "--output", archive.name, tag]
        if builder == "buildah":
            command.insert(2, "--layers")  # The others cache each step unasked.
            save = [builder, "push", tag, f"docker-archive:{archive.name}"]
        if failure := await _run(command, work, stdin=sent):
            # An engine that is stopping fails a build in the words that it has for a bad step.
            if problem := await _probe(builder, work):
                raise ProviderUnavailable(f"{builder} stopped working during the build: {problem}")
            raise ImageRefused(f"`{builder} build` failed:\n{failure}")
        if failure := await _run(save, work):
            raise ProviderUnavailable(f"{builder} built the image but couldn't save it: {failure}")
    return archive


async def _working_builder(work: Path) -> str:
    failures = []
    for builder in await to_thread.run_sync(installed_builders):
        if not (problem := await _probe(builder, work)):
            return builder
        failures.append(f"{builder}: {problem}")
    if not failures:
        raise ImageRefused(NO_BUILDER)
    raise ProviderUnavailable(f"no installed builder works ({'; '.join(failures)})")


async def _probe(builder: str, work: Path) -> str | None:
    """Say why the builder can't work now."""
    with anyio.move_on_after(_PROBE_TIMEOUT):
        failure = await _run([builder, _PROBES[builder]], work)
        return failure and failure.splitlines()[-1]
    return f"no answer in {_PROBE_TIMEOUT} s"


async def _run(command: list[str], work: Path, stdin: Path | None = None) -> str | None:
    """Return the end of its output if it fails."""
    log = work / "builder.log"
    async with (
        await anyio.open_file(log, "w+b") as output,
        await anyio.open_file(stdin or os.devnull, "rb") as source,
    ):
        process = await anyio.open_process(
            command, stdin=source.wrapped, stdout=output.wrapped, stderr=STDOUT, cwd=work
        )
        async with process:
            try:
                async with _stopped_if_we_die(process.pid):
                    if await process.wait() == 0:
                        return None
            finally:
                if process.returncode is None:
                    # Killed at once, Buildah would leave its build container behind.
                    with contextlib.suppress(ProcessLookupError):
                        process.terminate()
                    with anyio.move_on_after(_STOP_TIMEOUT, shield=True):
                        await process.wait()
        await output.seek(max(0, await output.seek(0, os.SEEK_END) - _SHOWN_OUTPUT_BYTES))
        text = (await output.read()).decode(errors="replace").strip()
        return text or f"exit status {process.returncode}"


@contextlib.asynccontextmanager
async def _stopped_if_we_die(pid: int) -> AsyncIterator[None]:
    """A shell waits on a pipe from this process, which closes however the process ends."""
    command = ["/bin/sh", "-c", f"read -r _ || kill {pid}"]
    watcher = await anyio.open_process(command, stdout=DEVNULL, stderr=DEVNULL)
    try:
        yield
    finally:
        with contextlib.suppress(ProcessLookupError):
            watcher.kill()
        with anyio.CancelScope(shield=True):
            await watcher.aclose()
