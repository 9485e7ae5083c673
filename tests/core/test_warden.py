"""The warden under faults: its own death, lost replies, refused deletes and deadlines."""

import asyncio
import contextlib
import json
import shutil
import signal
import socket
import sqlite3
import threading
import time

import pytest

from sandlease import (
    AsyncSandbox,
    CleanupFailed,
    NoProviderAvailable,
    Sandbox,
    SandboxGone,
    WardenUnavailable,
)
from tests.support.machine import (
    Program,
    gc_after,
    kill_wardens,
    running,
    sandbox_folders,
    sleeper,
    wardens,
)
from tests.support.requirements import require_programs
from tests.support.waiting import wait_until

OWNER = "print(Sandbox.create(name='dev').id); input()"


def gc(**env):
    with Program("from sandlease.cli import main; main()", "gc", "--json", **env) as sweep:
        return json.loads(sweep.stdout.read()), sweep.wait()


def kill_together(home, owner):
    owner.send_signal(signal.SIGSTOP)
    wait_until(lambda: kill_wardens(home), "the warden's start")
    owner.kill()
    owner.wait()


def test_a_live_owner_replaces_a_killed_warden(home, vendor):
    with Program(OWNER) as owner:
        owner.line()
        killed = kill_wardens(home)
        wait_until(lambda: set(wardens(home)) - set(killed), "another warden")
        assert vendor.inventory()
        owner.kill()
        wait_until(lambda: not vendor.inventory(), "the delete")


def test_it_leaves_when_idle_and_a_create_just_then_is_still_guarded(home, vendor):
    source = """
        Sandbox.create().destroy()
        print("idle")
        input()
        print(Sandbox.create().id)
        input()
    """
    with Program(source) as owner:
        owner.line()
        wait_until(lambda: not wardens(home), "the warden's leaving")
        owner.tell()
        owner.line()
        owner.kill()
        wait_until(lambda: not vendor.inventory(), "the delete")


def test_no_create_goes_ahead_on_a_warden_that_accepts_and_resets(home, vendor, monkeypatch):
    with Program("Sandbox.create().destroy()") as first:
        assert first.wait() == 0
    kill_wardens(home)
    [path] = home.glob("wardens/*.sock")
    path.unlink()
    monkeypatch.chdir(path.parent)

    def reset_everyone():
        try:
            while True:
                with stub.accept()[0] as client:
                    client.recv(1024)
        except OSError:
            pass

    with socket.socket(socket.AF_UNIX) as stub:
        stub.bind(path.name)
        stub.listen()
        threading.Thread(target=reset_everyone, daemon=True).start()
        with pytest.raises(WardenUnavailable, match="keeps exiting"):
            Sandbox.create()
        stub.shutdown(socket.SHUT_RDWR)
    assert len(vendor.keys("create")) == 1


def test_with_both_killed_local_ends_its_processes_and_gc_the_rest(home):
    marker = sleeper()
    with Program(f"Sandbox.create().spawn({marker}); print(); input()") as owner:
        owner.line()
        wait_until(lambda: running(marker), "the command's start")
        kill_together(home, owner)
    wait_until(lambda: not running(marker), "the end of its processes")
    assert sandbox_folders(home)
    report, code = gc()
    assert (len(report["deleted"]), code, sandbox_folders(home)) == (1, 0, [])


@pytest.mark.parametrize("step", ["hang", "hang_after"])
def test_a_cleaner_killed_midway_leaves_the_name_reusable(home, vendor, step):
    vendor.inject("destroy", step)
    with Program("Sandbox.create(name='dev').destroy()") as owner:
        wait_until(lambda: vendor.keys("destroy"), "the delete's start")
        kill_together(home, owner)
    with Sandbox.ephemeral(name="dev"):
        assert len(vendor.inventory()) == 1


def test_a_sandbox_that_turns_up_late_is_destroyed_also_after_fallback(vendor):
    vendor.inject("create", "late_commit")
    lagging = vendor.provider(listing_lag=1.5, settling_time=3)
    with Sandbox.ephemeral(provider=[lagging, "local"]) as box:
        assert box.provider == "local"
    wait_until(lambda: Sandbox.get(box.id).status == "deleted", "the settling")
    assert vendor.keys("deleted") == vendor.keys("created") != []


def test_a_lost_reply_strands_nothing(vendor):
    vendor.inject("create", "lost_reply")
    with pytest.raises(NoProviderAvailable) as caught:
        Sandbox.create()
    assert caught.value.retryable
    assert (len(vendor.keys("created")), vendor.inventory()) == (1, {})


def test_refused_deletes_outlive_the_owner_and_stay_visible(vendor):
    vendor.inject("destroy", "ProviderUnavailable", "CredentialsRejected", "ignore")
    with Program(OWNER) as owner:
        owner.line()
    wait_until(lambda: len(vendor.keys("destroy")) == 3, "three tries")
    info = Sandbox.get("dev")
    assert (info.status, [error.code for error in info.errors]) == ("deleting", ["CLEANUP_FAILED"])
    wait_until(lambda: Sandbox.get("dev").status == "deleted", "the fourth try", timeout=60)
    assert vendor.inventory() == {}


def test_an_authentication_error_doesnt_confirm_absence(vendor):
    box = Sandbox.create()
    vendor.inject("inspect", "CredentialsRejected*")
    with pytest.raises(CleanupFailed, match="keeps trying"):
        box.destroy()
    assert box.status == "deleting"
    assert gc()[1] == 1
    vendor.heal()
    assert gc()[1] == 0
    assert Sandbox.get(box.id).status == "deleted"


def test_an_error_while_polling_destroys_nothing(vendor):
    boxes = [Sandbox.create() for _ in range(50)]
    for box in boxes:
        vendor.inject("inspect", "ProviderUnavailable*")
        box.refresh()
    vendor.heal()
    assert {(box.status, box.errors[0].code) for box in boxes} == {
        ("running", "PROVIDER_UNAVAILABLE")
    }
    assert len(vendor.inventory()) == 50


def test_gc_destroys_our_orphans_and_nobody_elses(vendor):
    with Sandbox.ephemeral():
        [(ours, box)] = vendor.inventory().items()
        vendor.add("sl-orphan", box["ledger"])
        vendor.add("sl-foreign", "another-ledger")
        gc()
        assert vendor.inventory().keys() == {ours, "sl-foreign"}


def test_a_copied_home_is_another_ledger_and_a_moved_one_is_not(home, vendor, tmp_path):
    with Program("Sandbox.create(name='dev', persistent=True)") as creator:
        assert creator.wait() == 0
    kill_wardens(home)
    copy = shutil.copytree(home, tmp_path / "copy", ignore=shutil.ignore_patterns("*.sock"))
    source = "Sandbox.delete('dev'); print(Sandbox.get('dev').end_reason)"
    with Program(source, SANDLEASE_HOME=str(copy)) as in_copy:
        assert in_copy.line() == "home_copied"
    gc(SANDLEASE_HOME=str(copy))
    assert vendor.inventory()

    home = home.rename(tmp_path / "moved")
    with Program(source, SANDLEASE_HOME=str(home)) as in_original:
        assert in_original.line() == "released"
    assert vendor.inventory() == {}


def test_only_a_process_with_the_credentials_can_guard(home, vendor):
    (vendor.root / "needs_token").touch()
    token = {"SANDLEASE_FAULTY_TOKEN": "open-sesame"}
    with Program(OWNER, **token) as owner:
        owner.line()
        [warden] = wardens(home)
        with open(f"/proc/{warden}/cmdline") as command_line:
            assert "sesame" not in command_line.read()
        kill_together(home, owner)
    assert not any(b"sesame" in path.read_bytes() for path in home.rglob("*") if path.is_file())
    report, code = gc()
    assert (code, len(vendor.inventory())) == (1, 1)
    assert "no token is set" in report["unguarded"][0]["reason"]
    assert (gc(**token)[1], vendor.inventory()) == (0, {})


def test_an_owner_in_another_pid_namespace_isnt_taken_for_dead(vendor):
    require_programs("unshare")
    hidden = ["unshare", "--map-current-user", "--pid", "--fork", "--mount-proc", "--kill-child"]
    with Program(OWNER, prefix=hidden) as owner:
        owner.line()
        assert gc()[0]["deleted"] == []
        assert Sandbox.get("dev").status == "running"
    # Its warden died with its namespace. Once nobody has vouched for it in a while, it goes.
    with gc_after(200) as sweep:
        assert sweep.wait() == 0
    assert vendor.inventory() == {}


def test_the_providers_deadline_rolls_until_nobody_is_left_to_renew_it(home, vendor):
    with Program(OWNER, SANDLEASE_FAULTY_ROLLING_DEADLINE="6") as owner:
        owner.line()
        wait_until(lambda: len(vendor.keys("renew")) >= 2, "two renewals")
        assert Sandbox.get("dev").expires_at.timestamp() < time.time() + 6
        kill_together(home, owner)
    wait_until(lambda: not vendor.visible(), "the provider's own clean-up")
    assert vendor.keys("destroy") == []


def test_a_persistent_sandbox_gets_no_rolling_deadline(vendor):
    def seconds_left():
        [box] = vendor.inventory().values()
        return box["deadline"] and round(box["deadline"] - time.time(), -2)

    box = Sandbox.create(provider=vendor.provider(rolling_deadline=600), persistent=True)
    assert (seconds_left(), box.expires_at) == (None, None)
    box.renew("1h")
    assert seconds_left() == 3600
    box.adopt()
    assert seconds_left() == 600


def test_a_sandbox_that_expired_while_the_machine_slept_says_so(home, vendor):
    vendor.inject("renew", "ProviderUnavailable*")
    box = Sandbox.create(provider=vendor.provider(rolling_deadline=3))
    wait_until(lambda: not vendor.visible(), "the provider's deadline")
    with pytest.raises(SandboxGone) as caught:
        box.run("true")
    assert caught.value.cause.code == "DEADLINE_PASSED"


def test_a_local_sandbox_survives_a_jump_of_the_clock(home):
    with Sandbox.ephemeral() as box, gc_after(7200) as sweep:
        assert sweep.wait() == 0
        assert box.run("echo alive").stdout == "alive\n"


@pytest.mark.parametrize("elsewhere", ["machine = 'other', host = 'other'", "host = 'other'"])
def test_replicas_of_a_machine_image_leave_each_other_alone(home, vendor, elsewhere):
    with Program(OWNER) as original:
        original.line()
        # What a replica finds: the same path and inode, written before this sandbox was made.
        replica = home.parent / "replica"
        with Program("list(Sandbox.list())", SANDLEASE_HOME=str(replica)) as builder:
            assert builder.wait() == 0
        [box] = vendor.inventory().values()
        with contextlib.closing(sqlite3.connect(replica / "ledger.db")) as db, db:
            db.execute(
                f"UPDATE identity SET id = ?, boot = 'earlier', {elsewhere}", [box["ledger"]]
            )
        with Program("Sandbox.create().destroy()", SANDLEASE_HOME=str(replica)) as in_replica:
            assert in_replica.wait() == 0
        gc(SANDLEASE_HOME=str(replica))
        assert len(vendor.inventory()) == 1


def test_a_burst_of_creates_on_a_cold_warden_is_all_acknowledged(vendor):
    vendor.inject("check", "Unsupported*")  # which comes after the warden's word

    async def burst():
        creates = (AsyncSandbox.create() for _ in range(400))
        return await asyncio.gather(*creates, return_exceptions=True)

    assert {type(outcome) for outcome in asyncio.run(burst())} == {NoProviderAvailable}


def test_a_lease_that_ran_out_with_no_warden_cant_be_revived(home, vendor):
    with Program("Sandbox.create(name='dev', persistent=True, ttl='1h')") as creator:
        assert creator.wait() == 0
    kill_wardens(home)
    source = """
        real = time.time
        time.time = lambda: real() + 7200
        try:
            Sandbox.connect("dev").renew("1h")
        except Exception as error:
            print(error)
    """
    with Program(source) as latecomer:
        assert "ttl ran out" in latecomer.line()
        wait_until(lambda: not vendor.inventory(), "the delete")
