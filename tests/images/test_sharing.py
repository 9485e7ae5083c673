"""One cache, with several users at once and some of them killed."""

import contextlib
import os
import subprocess
import sys

import anyio
import psutil

from sandlease import Image, ProviderUnavailable
from sandlease.images import inventory
from tests.support.images import layer, write_archive
from tests.support.waiting import wait_until

UNPACK = """
import os, sys, anyio, pathlib
from sandlease import Image
from sandlease.images import IdMap, ImageStore
store = ImageStore(pathlib.Path(sys.argv[1]))
ids = IdMap(((0, os.getuid(), 1),), ((0, os.getgid(), 1),))
anyio.run(store.unpack, store.cached(Image.from_archive(sys.argv[2])), ids)
"""


def test_an_unpack_dies_with_its_owner_and_is_done_again(store, tmp_path):
    archive = write_archive(tmp_path / "a.tar", [layer({"first": "1", "second": "2"})])
    image = store.resolve(archive)
    # A FIFO in place of the layer holds the unpack at its first read.
    (tar,) = store.home.glob("images/*/layers/*/tar")
    kept = tar.rename(tmp_path / "kept")
    os.mkfifo(tar)
    with subprocess.Popen([sys.executable, "-c", UNPACK, store.home, archive]) as owner:
        wait_until(lambda: list(store.home.glob("images/*/unpacked/*/.*")), "the unpack", 120)
        (worker,) = psutil.Process(owner.pid).children()
        owner.kill()

    def worker_is_gone():
        with contextlib.suppress(psutil.NoSuchProcess):
            return worker.status() == psutil.STATUS_ZOMBIE
        return True

    wait_until(worker_is_gone, "the worker's end")
    kept.rename(tar)
    assert store.store.unpacked(image, store.ids) is None
    (root,) = store.unpack(archive)
    assert sorted(os.listdir(root)) == ["first", "second"]
    assert sorted(os.listdir(root.parent)) == sorted([root.name, "ids"])
    assert store.store.cache.pins(image.id) == 0


def test_a_pinned_image_is_whole_however_it_races_with_prune(store, tmp_path):
    archive = write_archive(tmp_path / "a.tar", [layer({"a": "1"}), layer({"b": "2"})])
    images = store.store
    held, pruned = [], []

    async def use(pin):
        while len(held) < 20 or len(pruned) < 5:
            image = await images.resolve(Image.from_archive(archive))
            with contextlib.suppress(ProviderUnavailable):
                await anyio.to_thread.run_sync(images.pin, image, pin)
                await anyio.sleep(0.005)
                held.append(all(map(os.path.exists, images.cache.layer_folders(image))))
                pin.unlink()
            await anyio.sleep(0.02)

    async def prune():
        while True:
            pruned.extend(await inventory.prune(images.cache, named_too=True))

    async def race():
        async with anyio.create_task_group() as pruning:
            pruning.start_soon(prune)
            async with anyio.create_task_group() as users:
                for number in range(2):
                    users.start_soon(use, store.home / f"pin-{number}")
            pruning.cancel_scope.cancel()

    anyio.run(race)
    assert all(held)
