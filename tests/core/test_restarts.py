"""A persistent sandbox that has died comes back on its files, and is listed truly meanwhile."""

import contextlib
import sqlite3

import pytest

from sandlease import Pool, Sandbox, SandboxGone
from tests.local.kernel import init_of, kill_and_wait
from tests.support.machine import Program, kill_wardens, sandlease, wardens
from tests.support.waiting import wait_until


def history(name):
    return [(error.code, error.fatal, error.instance) for error in Sandbox.get(name).errors]


def test_exec_cp_and_snapshot_each_bring_it_back(home):
    box_id = sandlease("create", "--name", "dev", "--setup", "echo kept >note").stdout.strip()
    uses = {
        ("exec", "dev", "--", "cat", "note"): "kept\n",
        ("cp", "dev:note", "-"): "kept\n",
        ("snapshot", "create", "dev", "saved"): "saved\n",
    }
    for use, said in uses.items():
        kill_and_wait(init_of(box_id))
        wait_until(lambda: Sandbox.get("dev").status == "stopped", "the notice of its death")
        assert sandlease(*use).stdout == said
        assert Sandbox.get("dev").status == "running"
    assert history("dev") == [("VM_EXITED", False, instance) for instance in (1, 2, 3)]
    with Sandbox.ephemeral(snapshot="saved") as copy:
        assert copy.files.read_text("note") == "kept\n"


def test_a_handle_reaches_its_files_before_anyone_has_noticed_its_death(home):
    box = Sandbox.create(persistent=True, setup="echo kept >note")
    for use in (lambda: box.files.read_text("note"), lambda: box.run("cat note").stdout):
        kill_and_wait(init_of(box.id))
        assert use() == "kept\n"
    kill_and_wait(init_of(box.id))
    assert box.snapshot("saved").name == "saved"


def test_with_the_warden_killed_too_listings_tell_the_truth_and_boot_nothing(home):
    source = """
        Pool.apply("ci", size=1).wait()
        Sandbox.create(name="dev", persistent=True, restart="on-failure", setup="echo kept >note")
    """
    with Program(source) as creator:
        assert creator.wait() == 0
    inits = [init_of(info.id) for info in Sandbox.list()]
    kill_wardens(home)
    for init in inits:
        kill_and_wait(init)
    assert {info.name: info.status for info in Sandbox.list()} == {"dev": "stopped", None: "failed"}
    assert Pool.get("ci").info.ready == 0
    assert (Sandbox.get("dev").instance, wardens(home)) == (1, [])
    assert Sandbox.connect("dev").run("cat note").stdout == "kept\n"


def test_a_stopped_one_can_be_renewed_resumed_and_adopted(home):
    box = Sandbox.create(persistent=True, ttl="1h")

    def stop():
        kill_and_wait(init_of(box.id))
        wait_until(lambda: Sandbox.get(box.id).status == "stopped", "the notice of its death")

    stop()
    box.renew("2h")
    assert box.status == "stopped"
    box.resume()
    assert (box.status, box.info.instance) == ("running", 2)
    stop()
    box.adopt()
    assert (box.status, box.info.instance, box.info.persistent) == ("running", 3, False)

    kill_and_wait(init_of(box.id))
    with pytest.raises(SandboxGone):  # its owner would otherwise miss that its processes had gone
        box.run("true")
    assert box.status == "failed"


def test_one_that_an_earlier_release_marked_failed_comes_back(home, vendor):
    Sandbox.create(name="dev", persistent=True).files.write("note", "kept")
    [key] = vendor.inventory()
    vendor.change(key, phase="dead")
    wait_until(lambda: history("dev"), "the notice of its death")
    with contextlib.closing(sqlite3.connect(home / "ledger.db", timeout=60)) as db, db:
        db.execute("UPDATE sandboxes SET status = 'failed'")
        db.execute("UPDATE errors SET fatal = TRUE")
    assert Sandbox.connect("dev").files.read_text("note") == "kept"
    assert history("dev") == [("VM_EXITED", False, 1)]


def test_one_that_cant_boot_stays_stopped_and_says_why(vendor):
    box = Sandbox.create(persistent=True)
    [key] = vendor.inventory()
    vendor.inject("restart", "ProviderUnavailable")
    vendor.change(key, phase="dead")
    with pytest.raises(Exception, match="injected into restart"):
        Sandbox.connect(box.id)
    assert Sandbox.get(box.id).status == "stopped"
    assert box.run("echo back").stdout == "back\n"


def test_one_that_was_removed_has_failed_for_good(vendor):
    box = Sandbox.create(persistent=True)
    vendor.remove(*vendor.inventory())
    for _ in range(2):
        with pytest.raises(SandboxGone, match="SANDBOX_LOST"):
            Sandbox.connect(box.id)
    assert history(box.id) == [("SANDBOX_LOST", True, 1)]
