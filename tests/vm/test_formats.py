"""A state home that an earlier release wrote opens whole. formats/write_home.py made each."""

import contextlib
import lzma
import sqlite3
import subprocess
from pathlib import Path

import pytest

from sandlease import Sandbox
from sandlease.host.processes import boot_id
from tests.support.waiting import wait_until
from tests.vm.host import folders, key_of, processes_of

ARCHIVES = sorted(Path(__file__).with_name("formats").glob("home-*.tar.xz"))


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name)
def old_home(request, home, vm_provider):
    home.mkdir(0o700)
    tar = lzma.decompress(request.param.read_bytes())
    subprocess.run(["tar", "-xf", "-", "--no-same-owner", "-C", home], input=tar, check=True)
    dump = (home / "ledger.sql").read_text().replace("@CACHE@", vm_provider.cache)
    with contextlib.closing(sqlite3.connect(home / "ledger.db")) as ledger, ledger:
        ledger.executescript(dump)
        # Or it would count as a copy, which has no claim to the original's sandboxes.
        file = (home / "ledger.db").stat()
        place = (boot_id(), str(file.st_dev), str(file.st_ino))
        ledger.execute("UPDATE identity SET boot = ?, device = ?, inode = ?", place)


@pytest.mark.usefixtures("old_home")
def test_its_stopped_sandbox_boots_on_its_files_and_can_be_deleted():
    kept = Sandbox.connect("kept")
    try:
        found = {entry.name: entry for entry in kept.files.list("/app")}
        texts = {name: kept.files.read_text(name) for name in found}
        assert texts == {"kept": "image", "changed": "sandbox", "own": "own"}
        assert (found["own"].mode, found["own"].uid) == (0o640, 1000)
        # The image has no programs, so this is the guest's own shell.
        said = kept.run(["/dev/.sandlease/sh", "-c", "echo $FROM $(id -u) $PWD"], check=True)
        assert said.stdout == "image 1000 /app\n"
        assert (kept.info.instance, kept.errors) == (2, [])
    finally:
        kept.destroy()
    assert not folders()
    wait_until(lambda: not processes_of(key_of(kept)), "the end of its processes")
