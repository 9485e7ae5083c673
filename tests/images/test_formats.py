"""The store that release 0.1.0 wrote still opens whole.

`formats/v1.json` lists every path of such a store, with its mode and content. It holds a loaded
image that is pinned and unpacked for root, an archive's image and a build's. Never write it anew:
a new format gets a file beside it.
"""

import base64
import json
import os
import shutil
import stat
from pathlib import Path

import anyio
import pytest

from sandlease import Image, Sandbox
from sandlease.images import IdMap, inventory
from tests.support.requirements import require_root

APP = "example.com/app:1"
ROOT = IdMap(((0, 0, 1),), ((0, 0, 1),))
FILES = {
    "app": None,
    "app/again": b"exit 0\n",
    "app/run": b"exit 0\n",
    "etc": None,
    "etc/motd": b"released\n",
    "motd": "etc/motd",
    "tmp": None,
}


@pytest.fixture
def released(store):
    store.home.mkdir(0o700)
    listed = json.loads((Path(__file__).parent / "formats" / "v1.json").read_text())
    for name, entry in listed.items():
        path, mode = store.home / name, int(entry["mode"], 8)
        if "target" in entry:
            path.symlink_to(entry["target"])
            continue
        if stat.S_ISDIR(mode):
            path.mkdir()
        elif stat.S_ISCHR(mode):
            os.mknod(path, mode, 0)  # A whiteout, which any user may make.
        elif "same_as" in entry:
            path.hardlink_to(store.home / entry["same_as"])
        elif "text" in entry:
            path.write_text(entry["text"])
        else:
            path.write_bytes(base64.b64decode(entry["base64"]))
        path.chmod(stat.S_IMODE(mode))
    return store


def test_it_is_listed(released):
    listed = inventory.describe(released.store.cache)
    assert [(each.names, each.paths, each.size, each.in_use) for each in listed] == [
        ([], ["/tmp/example/context"], 10240, False),
        ([], ["/tmp/example/base.tar"], 10240, False),
        ([APP], [], 20480, True),
    ]


def test_its_files_pins_and_unpacked_layers_are_found(released):
    assert released.tree(APP) == FILES
    image = released.store.pinned(released.home / "pin")
    assert (image, image.command) == (released.resolve(APP), ("./run",))
    require_root()  # to look into folders that were unpacked for root
    before = {path: path.stat().st_ino for path in released.home.glob("images/v1/unpacked/*/*/")}
    top, bottom = anyio.run(released.store.unpack, image, ROOT)
    assert [before[top], before[bottom]] == [top.stat().st_ino, bottom.stat().st_ino]
    assert (top / "etc/old").is_char_device()
    assert (bottom / "etc/motd").read_text() == "released\n"


def test_a_context_that_it_built_is_not_built_again(released, tmp_path):
    (context := tmp_path / "context").mkdir()
    for name, text in {"Dockerfile": "FROM scratch\nCOPY built /\n", "built": "built\n"}.items():
        (context / name).write_text(text)
        (context / name).chmod(0o644)
    image = Image.from_context(context)
    assert released.store.cached(image)
    assert released.tree(image) == {"built": b"built\n"}


def test_a_sandbox_starts_from_it(released):
    with Sandbox.ephemeral(image=APP) as box:
        assert box.files.read_text("/motd") == "released\n"
        assert box.files.read_text("again") == "exit 0\n"
        with pytest.raises(FileNotFoundError):
            box.files.stat("/etc/old")


def test_it_is_pruned_once_nothing_pins_it(released):
    def prune():
        return anyio.run(lambda: inventory.prune(released.store.cache, named_too=True))

    if os.geteuid():  # Only root can delete what was unpacked for root.
        shutil.rmtree(released.store.cache.map_folder(ROOT))
    assert [each.names for each in prune()] == [[], []]
    assert released.tree(APP) == FILES
    (released.home / "pin").unlink()
    assert [each.names for each in prune()] == [[APP]]
    assert [path.name for path in released.files() if path.name != "ids"] == []
