"""Writes the state home that test_formats.py opens, with whatever Sandlease is installed.

home-1.tar.xz came from the first release and never changes. A new format gets a new archive:
`python -m tests.vm.formats.write_home home-2.tar.xz CACHE`, where CACHE has a prepared guest.
"""

import contextlib
import json
import os
import sqlite3
import subprocess
import sys
from pathlib import Path

from sandlease import Sandbox
from sandlease.providers.vm import VmProvider
from tests.support.images import file, layer, write_archive
from tests.support.machine import kill_wardens
from tests.support.waiting import wait_until
from tests.vm.host import boot_folder, key_of, processes_of, qemu_of

HOME = Path("/tmp/sandlease-home")


def fill(cache):
    """The image has no programs, which keeps the archive small."""
    files = {f"app/{name}": file("image", uid=1000) for name in ("gone", "kept", "changed")}
    settings = {"Env": ["FROM=image"], "User": "1000:1000", "WorkingDir": "/app"}
    image = write_archive(HOME / "image.tar", [layer(files)], **settings)
    provider = VmProvider(emulation="allowed", cache=cache, disk="64MiB")
    box = Sandbox.create(provider=provider, name="kept", persistent=True, image=image)
    box.files.write("own", "own", mode=0o640)
    box.files.write("changed", "sandbox")
    box.files.remove("gone")
    box.run(["/dev/.sandlease/busybox", "sync"], check=True)

    # As a reboot leaves it.
    kill_wardens(HOME)
    record = boot_folder(box).with_name("record")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"host_boot": "an earlier boot"}))
    qemu_of(box).kill()
    wait_until(lambda: not processes_of(key_of(box)), "the end of QEMU")


def pack(archive, cache):
    with contextlib.closing(sqlite3.connect(HOME / "ledger.db")) as ledger:
        ledger.execute("UPDATE identity SET machine = '', host = '', boot = ''")
        ledger.execute("DELETE FROM heartbeats")
        (version,) = ledger.execute("PRAGMA user_version").fetchone()
        lines = [*ledger.iterdump(), f"PRAGMA user_version = {version};"]
    (HOME / "ledger.sql").write_text("\n".join(lines).replace(cache, "@CACHE@"))
    options = ["--sparse", "--numeric-owner", "-C", HOME]
    subprocess.run(["tar", "cJf", archive, *options, "ledger.sql", "images", "vm"], check=True)


if __name__ == "__main__":
    HOME.mkdir()
    os.environ["SANDLEASE_HOME"] = str(HOME)
    fill(sys.argv[2])
    pack(*sys.argv[1:])
