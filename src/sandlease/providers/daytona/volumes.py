"""Drives, as disk volumes. Daytona may refuse to delete its other kind, a bucket, unless empty."""

import contextlib

import anyio
from daytona import AsyncDaytonaV2Client, v2

from sandlease.contract import Ref, Request
from sandlease.errors import ProviderUnavailable
from sandlease.providers.daytona.failures import translated
from sandlease.providers.daytona.options import name_of


def mounts_for(request: Request) -> list[v2.VolumeMount]:
    return [
        v2.VolumeMount(
            volume_id=name_of(request.drives[mount.drive]),
            mount_path=mount.target,
            subpath=mount.subpath,
        )
        for mount in request.spec.drives
    ]


class Volumes:
    def __init__(self, client: AsyncDaytonaV2Client) -> None:
        self._volumes = client.volumes

    async def create(self, drive: Ref) -> str:
        with translated():
            volume = await self._volumes.create(name=name_of(drive), type="disk")
        if volume.status != "ready":
            raise ProviderUnavailable(f"Daytona couldn't make the volume: {volume.error!s:.300}")
        return volume.id

    async def delete(self, drive: Ref) -> None:
        """A read by name or id doesn't lag, as a search does."""
        with translated(), contextlib.suppress(v2.NotFoundError):
            volume = await self._volumes.get(drive.native or name_of(drive))
            if volume.status not in ("deleting", "deleted"):
                await self._volumes.delete(volume.id)
            while (volume := await self._volumes.get(volume.id)).status != "deleted":
                if volume.status == "error":
                    raise ProviderUnavailable(f"Daytona kept the volume: {volume.error!s:.300}")
                await anyio.sleep(0.5)
