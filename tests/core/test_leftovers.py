"""What a dead owner, a lost reply or a copied home leaves behind misleads nobody."""

import contextlib
import sqlite3
import subprocess
from pathlib import Path

import anyio
import psutil
import pytest

from sandlease import NoProviderAvailable, Pool, Sandbox
from sandlease.contract import Capability
from tests.support.faulty import FaultyProvider
from tests.support.machine import Program, gc_after, wardens
from tests.support.waiting import wait_until


class SnapshottingProvider(FaultyProvider):
    """Its snapshots are files at the vendor, outside any home."""

    capabilities = frozenset({Capability.SNAPSHOTS})

    async def snapshot(self, ref, snapshot):
        await anyio.Path(self.root, snapshot.key).touch()

    async def delete_snapshot(self, snapshot):
        await anyio.Path(self.root, snapshot.key).unlink(missing_ok=True)


@contextlib.contextmanager
def stopped_warden(home):
    [warden] = map(psutil.Process, wardens(home))
    # Under the write lock, so that it isn't stopped while it holds that.
    with contextlib.closing(sqlite3.connect(home / "ledger.db", timeout=60)) as db:
        db.execute("BEGIN IMMEDIATE")
        warden.suspend()
        wait_until(lambda: warden.status() == psutil.STATUS_STOPPED, "the warden's stop")
    try:
        yield
    finally:
        warden.resume()


def test_a_claim_takes_a_dead_owners_name_before_any_warden_sweeps(home):
    pool = Pool.apply("ci")
    pool.wait()
    with Program("print(Sandbox.create(name='dev').id); input()") as owner:
        first = owner.line()
        with stopped_warden(home):
            owner.kill()
            owner.wait()
            with pool.claim(name="dev") as box:
                assert Sandbox.get("dev").id == box.id
    assert Sandbox.get(first).end_reason == "owner_died"


def test_a_create_that_lands_just_after_its_delete_is_deleted_again(vendor):
    vendor.inject("create", "lost_reply")
    vendor.inject("destroy", "ignore")
    with pytest.raises(NoProviderAvailable):
        Sandbox.create(name="dev")
    assert vendor.inventory() == {}
    assert "CLEANUP_FAILED" not in [error.code for error in Sandbox.get("dev").errors]


def test_a_copied_home_leaves_the_snapshot_behind_the_originals_forks(
    home, vendor, tmp_path, monkeypatch
):
    monkeypatch.setenv("SANDLEASE_PROVIDER", "tests.core.test_leftovers:SnapshottingProvider")
    monkeypatch.setenv("SANDLEASE_SNAPSHOTTING_ROOT", str(vendor.root))

    def snapshots():
        return list(Path(vendor.root).glob("sl-snapshot-*"))

    with Sandbox.ephemeral() as box, box.fork(1)[0]:
        with stopped_warden(home):
            # Not from this process: closing a file of the ledger would drop our locks on it.
            subprocess.run(["cp", "-a", home, tmp_path / "copy"], check=True)
        with monkeypatch.context() as in_copy:
            in_copy.setenv("SANDLEASE_HOME", str(tmp_path / "copy"))
            with gc_after(0) as sweep:
                assert sweep.wait() == 0
        assert len(snapshots()) == 1
    wait_until(lambda: not snapshots(), "the snapshot's deletion by its own home")
