"""After a power cut, a cache is whole or made anew, and what was called lasting is there."""

import pytest

from sandlease import Sandbox
from tests.support.images import busybox_archive, busybox_layer, layer, write_archive
from tests.support.power import across_a_cut

WRITE_AND_SYNC = """
import os
with open("/workspace/synced", "w") as file:
    print("synced", file=file, flush=True)
    os.fsync(file.fileno())
os.fsync(os.open("/workspace", os.O_RDONLY))
"""

# One for each cut, since putting one on disk may take the earlier ones along.
LASTING = {
    "a snapshot": (
        "Sandbox.create(setup='echo kept >file').snapshot('saved')",
        "Sandbox.create(snapshot='saved')",
    ),
    "a cached setup": (
        "Sandbox.create(setup='echo kept >file', cache_setup=True)",
        "Sandbox.create(setup='echo kept >file', cache_setup=True)",
    ),
    "a persistent sandbox": (
        "Sandbox.create(name='kept', persistent=True, setup='echo kept >file')",
        "Sandbox.connect('kept')",
    ),
    "a sandbox with many files": (
        "Sandbox.create(name='kept', persistent=True, setup='touch $(seq 99); echo kept >file')",
        "Sandbox.connect('kept')",
    ),
    "a detached fork": (
        "Sandbox.create(setup='echo kept >file').fork()[0].detach()",
        "Sandbox.connect(next(each for each in Sandbox.list() if each.persistent).id)",
    ),
}


def test_an_images_layers_and_the_made_up_files_are_whole(tmp_path):
    look = f"""
for image in (None, {str(busybox_archive())!r}):
    with Sandbox.ephemeral(image=image) as box:
        print(box.run("head -n1 /etc/hosts /etc/passwd | grep -c 'localhost\\\\|root'").stdout)
"""
    assert across_a_cut(tmp_path, look + "cut()", look).split() == ["2"] * 4


@pytest.mark.parametrize(("make", "reopen"), LASTING.values(), ids=LASTING)
def test_what_was_acknowledged_as_lasting_is_there(tmp_path, make, reopen):
    after = f"print({reopen}.files.read_text('file'), end='')"
    assert across_a_cut(tmp_path, f"{make}; cut(names_first=False)", after) == "kept\n"


def test_fsync_in_a_persistent_sandbox_and_its_drive_means_it(tmp_path):
    before = f"""
Drive.create("data")
box = Sandbox.create(name="kept", persistent=True, drives=["data/part:/data"])
box.run("echo drive >/data/file; sync /data/file /data", check=True)
box.run(["python3", "-c", {WRITE_AND_SYNC!r}], check=True)
cut(names_first=False)
"""
    after = "print(Sandbox.connect('kept').run('cat synced /data/file').stdout, end='')"
    assert across_a_cut(tmp_path, before, after) == "synced\ndrive\n"


def test_layers_that_were_never_flushed_and_came_back_short_are_unpacked_again(home, tmp_path):
    image = write_archive(tmp_path / "image.tar", [busybox_layer(), layer({"top": "whole"})])
    Sandbox.create(image=image).destroy()
    (top,) = home.glob("images/v1/unpacked/*/*/top")
    (busybox,) = home.glob("images/v1/unpacked/*/*/bin/busybox")
    untouched = busybox.stat().st_ino
    top.write_bytes(b"")
    for mark in home.glob("images/v1/images/*/derived/whole-*"):
        mark.unlink()
    with Sandbox.ephemeral(image=image) as box:
        assert box.run("cat /top").stdout == "whole"
    assert busybox.stat().st_ino == untouched
    assert not list(home.glob("images/v1/unpacked/*/.*"))
