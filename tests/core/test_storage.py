"""The lifetimes of snapshots, forks, the setup cache and drives."""

import asyncio
import contextlib
import sqlite3
import subprocess
import sys

import pytest

from sandlease import (
    AccessDenied,
    AsyncSandbox,
    Drive,
    DriveNotFound,
    DriveRule,
    InUse,
    InvalidArgument,
    NameTaken,
    Pool,
    Sandbox,
    Snapshot,
    SnapshotNotFound,
)
from tests.support.machine import ROOT, Program, sandbox_folders
from tests.support.waiting import wait_until

RANDOM_NOTE = "head -c 16 /dev/urandom > note"


def stored(home):
    """Every sandbox, snapshot and drive that `local` has on disk."""
    return [*home.glob("local/*/sl-*"), *sandbox_folders(home)]


def test_a_snapshot_outlives_its_source_and_holds_no_env(home):
    with Sandbox.ephemeral(env={"KEY": "hunter2"}, workdir="/workspace/app") as source:
        source.files.write("note", "saved")
        info = source.snapshot("base", labels={"v": "1"})
        with pytest.raises(NameTaken):
            source.snapshot("base")
    assert (info.has_memory, list(Snapshot.list(labels={"v": "1"}))) == (False, [info])
    with Sandbox.ephemeral(snapshot=info) as copy:
        assert copy.run("cat note; echo $KEY").stdout == "saved\n"
        with pytest.raises(InUse, match=copy.id):
            Snapshot.delete("base")
    pool = Pool.apply("ci", size=0, snapshot="base")
    with pytest.raises(InUse, match="pool 'ci'"):
        Snapshot.delete("base")
    pool.delete()
    Snapshot.delete("base")
    assert stored(home) == []
    with pytest.raises(SnapshotNotFound):
        Sandbox.create(snapshot="base")


def test_forks_share_a_past_and_their_hidden_snapshot_goes_with_the_last(home):
    with Sandbox.ephemeral(env={"A": "1"}, setup="echo once >> log") as source:
        forks = source.fork(3)
    for number, fork in enumerate(forks):
        assert fork.run(f"echo $A-{number} >> log; cat log").stdout == f"once\n1-{number}\n"
    assert list(Snapshot.list()) == []
    for fork in forks:
        fork.destroy()
    wait_until(lambda: not stored(home), "the hidden snapshot's end")


@pytest.mark.anyio
async def test_a_fork_that_is_cancelled_as_its_snapshot_is_recorded_leaves_nothing(home):
    async with AsyncSandbox.ephemeral() as source:
        forking = asyncio.create_task(source.fork(1000))
        with contextlib.closing(sqlite3.connect(home / "ledger.db", timeout=60)) as ledger:
            # Once the snapshot has been asked for, our lock holds up the record of its arrival.
            while not ledger.execute("BEGIN IMMEDIATE").execute("SELECT * FROM storage").fetchall():
                ledger.rollback()
                await asyncio.sleep(0.001)
            await asyncio.sleep(0.3)
            forking.cancel()
            await asyncio.sleep(0.05)
        with pytest.raises(asyncio.CancelledError):
            await forking
    wait_until(lambda: not stored(home), "the hidden snapshot's end")


def test_a_killed_forker_leaves_nothing(home):
    with Program("Sandbox.create().fork(2); print(); input()") as owner:
        owner.line()
        assert stored(home)
    wait_until(lambda: not stored(home), "the clean-up")


def test_the_setup_cache_is_hit_only_by_an_identical_create(home):
    def note(**changes):
        with Sandbox.ephemeral(**{"setup": RANDOM_NOTE, "cache_setup": True} | changes) as box:
            return box.files.read_bytes("note")

    first = note()
    assert note(labels={"run": "2"}) == first
    changes = [{"setup": RANDOM_NOTE + " "}, {"env": {"A": "1"}}, {"workdir": "/workspace/app"}]
    changes += [{"network": ["example.com"]}, {"cache_setup": False}]
    assert first not in [note(**change) for change in changes]
    with pytest.raises(InvalidArgument, match="mounts or drives"):
        note(mounts=["/usr/share:/share"])


def test_a_drive_outlives_sandboxes_and_cant_be_deleted_under_one(home):
    drive = Drive.create("data", labels={"team": "x"})
    with Sandbox.ephemeral(drives=["data:/data"]) as writer:
        writer.files.write("/data/note", "shared")
        with pytest.raises(InUse, match=writer.id):
            drive.delete()
    with Sandbox.ephemeral(drives=[Drive.get("data").at("/in", read_only=True)]) as reader:
        assert reader.files.read_text("/in/note") == "shared"
    assert list(Drive.list(labels={"team": "x"})) == [drive.info]
    drive.delete()
    assert stored(home) == []
    with pytest.raises(DriveNotFound):
        Sandbox.create(drives=["data:/data"])


def test_a_drives_rules_go_by_label_mode_and_folder(home):
    rules = [
        DriveRule(labels={"team": "x", "role": "dev"}, subpath="x"),
        DriveRule(labels={"role": "audit"}, read_only=True),
    ]
    Drive.create("data", rules=rules)
    dev, audit = {"team": "x", "role": "dev", "run": "7"}, {"role": "audit"}
    for labels, mount in [(dev, "data/x/deep:/in"), (audit, "data:/in:ro")]:
        Sandbox.create(labels=labels, drives=[mount]).destroy()
    refused = [(dev, "data:/in"), (dev, "data/xy:/in"), (audit, "data:/in"), ({}, "data/x:/in:ro")]
    for labels, mount in refused:
        with pytest.raises(AccessDenied):
            Sandbox.create(labels=labels, drives=[mount])


def test_the_example_runs_200_rollouts_from_one_snapshot(home):
    printed = subprocess.check_output([sys.executable, ROOT / "examples/rollouts.py"], text=True)
    assert printed == "200 of 200 rollouts saw only their own writes\n"
    assert stored(home) == []


def test_a_fork_gets_the_network_that_its_source_has_now(home):
    with Sandbox.ephemeral(network=["example.com"]) as source:
        Sandbox.connect(source.id).set_network("none")
        assert [fork.info.network for fork in source.fork()] == ["none"]
