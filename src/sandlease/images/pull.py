"""Pulls one image from a registry into staging."""

import contextlib

import anyio
from anyio import to_thread

from sandlease.errors import ImageRefused, SandleaseError
from sandlease.images import manifests, progress
from sandlease.images.cache import StoredImage, hex_of
from sandlease.images.limits import MAX_BYTES, MAX_INDEX_DEPTH, Budget
from sandlease.images.manifests import Descriptor, Manifest
from sandlease.images.mirrors import Location, locations_of
from sandlease.images.reference import Reference
from sandlease.images.registry import Repository
from sandlease.images.staging import Staging

_PARALLEL_DOWNLOADS = 4


async def pull(staging: Staging, reference: Reference) -> StoredImage:
    """The first location that has the image's manifest and config serves its layers too."""
    *mirrors, last = await to_thread.run_sync(locations_of, reference)
    async with contextlib.AsyncExitStack() as opened:
        with progress.step(f"Pulling {reference.familiar}"):
            repository, raw_config, layers = await _first_to_serve(opened, mirrors, last)
            config = manifests.decode_config(raw_config, len(layers))
            by_diff_id = dict(zip(config.diff_ids, layers, strict=True))
            await _fetch_layers(repository, staging, by_diff_id)
            return await to_thread.run_sync(staging.add_image, raw_config, config)


async def _first_to_serve(
    opened: contextlib.AsyncExitStack, mirrors: list[Location], last: Location
) -> tuple[Repository, bytes, list[Descriptor]]:
    async def ask(location: Location) -> tuple[Repository, bytes, list[Descriptor]]:
        repository = await to_thread.run_sync(Repository, location.reference, location.insecure)
        opened.push_async_callback(repository.aclose)
        config, layers = await _native_manifest(repository, location.reference)
        return repository, await repository.config(config), layers

    failures = []
    for mirror in mirrors:
        try:
            return await ask(mirror)
        except SandleaseError as error:
            failures.append(str(error))
    try:
        return await ask(last)
    except SandleaseError as error:
        if not failures:
            raise
        raise type(error)(f"{error}. Its mirrors failed too: {'; '.join(failures)}") from None


async def _native_manifest(
    repository: Repository, reference: Reference
) -> tuple[Descriptor, list[Descriptor]]:
    version = str(reference.digest or reference.tag)
    for _ in range(MAX_INDEX_DEPTH):
        manifest = manifests.decode("its manifest", await repository.manifest(version), Manifest)
        if manifest.config:
            return manifest.config, manifest.layers or []
        version = manifests.choose_native(manifest).digest
    raise ImageRefused(f"its indexes nest deeper than the limit of {MAX_INDEX_DEPTH}")


async def _fetch_layers(
    repository: Repository, staging: Staging, layers: dict[str, Descriptor]
) -> None:
    packed = sum(layer.size for layer in layers.values())
    if packed > MAX_BYTES:
        raise ImageRefused(f"it is larger than the limit of {MAX_BYTES >> 30} GiB")
    budget = Budget(packed)
    connections = anyio.Semaphore(_PARALLEL_DOWNLOADS)

    async def fetch(diff_id: str, layer: Descriptor) -> None:
        if await to_thread.run_sync(staging.borrow_layer, diff_id):
            return
        path = staging.work / hex_of(diff_id)
        async with connections:
            with progress.step(f"  {hex_of(layer.digest):.12}", layer.size) as step:
                await repository.download(layer, path, step.advance_to)
        await to_thread.run_sync(staging.add_layer, path, diff_id, budget)

    try:
        async with anyio.create_task_group() as downloads:
            for diff_id, layer in layers.items():
                downloads.start_soon(fetch, diff_id, layer)
    except ExceptionGroup as failures:
        raise failures.exceptions[0] from None
