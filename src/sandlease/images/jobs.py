"""Work on files that other ids own. It is done by a child process: see `worker`."""

import os
import sys
from subprocess import DEVNULL

import anyio
import msgspec
from msgspec import Struct

from sandlease.errors import ImageRefused, ProviderUnavailable
from sandlease.images.idmap import IdMap

EXIT_REFUSED = 65


class Unpack(Struct, tag=True):
    ids: IdMap
    layers: list[str]
    folders: list[tuple[str, str]]
    """For each layer: its folder, and where to write one if that is missing or damaged.

    With no layers, the only one is an empty root.
    """


class Pack(Struct, tag=True):
    ids: IdMap
    tars: list[tuple[str, str]]
    """Each upper folder, with the tar to write for it."""


class Delete(Struct, tag=True):
    ids: IdMap
    folders: list[str]


Job = Unpack | Pack | Delete


async def run(job: Job) -> None:
    command = [sys.executable, "-P", "-m", "sandlease.images.worker", str(os.getpid())]
    done = await anyio.run_process(
        command, input=msgspec.json.encode(job), stdout=DEVNULL, check=False, start_new_session=True
    )
    if done.returncode:
        lines = done.stderr.decode(errors="replace").splitlines()
        reason = lines[-1] if lines else f"its process ended with status {done.returncode}"
        if done.returncode == EXIT_REFUSED:
            raise ImageRefused(reason)
        raise ProviderUnavailable(f"couldn't {type(job).__name__.lower()} image layers: {reason}")
