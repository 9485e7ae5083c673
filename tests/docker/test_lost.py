"""An engine keeps what a home has made, whatever becomes of the home."""

import json
import shutil
import subprocess

from sandlease import Drive, Sandbox, Snapshot
from tests.support.machine import is_dead, kill_wardens, sandlease, wardens
from tests.support.waiting import wait_until


def store(on_docker):
    Drive.create("data", provider=on_docker["provider"])
    with Sandbox.ephemeral(**on_docker, setup="echo saved >/note") as source:
        source.snapshot("base")
    options = {"snapshot": "base", "drives": ["data:/data"], "setup": "echo shared >/data/note"}
    Sandbox.create(name="dev", persistent=True, provider=on_docker["provider"], **options)


def marked_by(dockerd, home):
    """Return a function that counts the engine's containers, images and volumes of this home."""
    [ledger] = home.glob("backups/*")
    mark = ["--quiet", "--filter", f"label=sandlease.ledger={ledger.name}"]
    listings = (["ps", "--all"], ["images"], ["volume", "ls"])
    return lambda: [len(dockerd.cli(*listing, *mark).split()) for listing in listings]


def test_a_deleted_home_leaves_no_container_and_a_copy_of_it_still_has_its_storage(
    dockerd, on_docker, home, tmp_path
):
    store(on_docker)
    counts, guards = marked_by(dockerd, home), wardens(home)
    assert counts() == [1, 1, 1]
    subprocess.run(["cp", "-a", home, tmp_path / "copy"], check=True)
    wait_until(lambda: shutil.rmtree(home, ignore_errors=True) or not home.exists(), "its removal")
    wait_until(lambda: all(map(is_dead, guards)), "the warden's leaving", timeout=120)
    assert counts() == [0, 1, 1]

    (tmp_path / "copy").rename(home)
    with Sandbox.ephemeral(
        provider=on_docker["provider"], snapshot="base", drives=["data:/d"]
    ) as box:
        assert box.run("cat /note /d/note").stdout == "saved\nshared\n"
    Sandbox.delete("dev")
    Snapshot.delete("base")
    Drive.get("data").delete()
    assert counts() == [0, 0, 0]


def test_all_that_a_lost_ledger_held_is_recovered(dockerd, on_docker, home):
    store(on_docker)
    counts = marked_by(dockerd, home)
    (home / "ledger.db").unlink()
    assert len(json.loads(sandlease("lost", "ls", "--json").stdout)) == 3
    sandlease("lost", "recover", "--all")
    with Sandbox.ephemeral(
        provider=on_docker["provider"], snapshot="base", drives=["data:/d"]
    ) as box:
        assert box.run("cat /note /d/note").stdout == "saved\nshared\n"
    assert Sandbox.connect("dev").run("cat /data/note").stdout == "shared\n"
    Sandbox.delete("dev")
    Snapshot.delete("base")
    Drive.get("data").delete()
    assert counts() == [0, 0, 0]
    kill_wardens(home)
