"""Each way into a sandbox, and what ends it."""

import os
import subprocess
import time
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pytest

from sandlease import (
    CleanupWarning,
    InvalidArgument,
    NameTaken,
    ProviderUnavailable,
    Sandbox,
    SandboxGone,
    SandboxNotFound,
    SetupFailed,
)
from tests.support.machine import Program, running, sandbox_folders, sleeper
from tests.support.waiting import wait_until


def assert_destroyed_once(vendor):
    assert len(vendor.keys("created")) == 1
    assert vendor.keys("destroy") == vendor.keys("created")
    assert vendor.inventory() == {}


@pytest.mark.parametrize("way_in", [Sandbox.ephemeral, Sandbox.create])
def test_a_normal_exit_destroys_once(vendor, way_in):
    with way_in() as box:
        assert len(vendor.inventory()) == 1
    box.destroy()
    assert_destroyed_once(vendor)
    assert (box.status, box.info.end_reason, box.errors) == ("deleted", "released", [])


def test_an_exception_in_the_block_destroys_once(vendor):
    with pytest.raises(ZeroDivisionError), Sandbox.ephemeral():
        _ = 1 / 0
    assert_destroyed_once(vendor)


@pytest.mark.parametrize("lease", [{}, {"persistent": True}, {"owner": os.getppid()}])
def test_a_setup_that_exits_non_zero_destroys_once(vendor, lease):
    with pytest.raises(SetupFailed, match="exited with 3:\nno such package") as caught:
        Sandbox.create(name="dev", setup="echo no such package >&2; exit 3", **lease)
    assert caught.value.result.exit_code == 3
    assert_destroyed_once(vendor)
    assert [(e.code, e.fatal) for e in Sandbox.get("dev").errors] == [("SETUP_FAILED", True)]


def test_a_setup_that_raises_destroys_once(vendor):
    vendor.inject("start", "ProviderUnavailable")
    with pytest.raises(ProviderUnavailable):
        Sandbox.create(setup="true")
    assert_destroyed_once(vendor)


@pytest.mark.parametrize("setup_file", ["missing.sh", "."])
def test_a_setup_file_that_cant_be_read_creates_nothing(vendor, tmp_path, setup_file):
    with pytest.raises(InvalidArgument, match="can't read the setup file"):
        Sandbox.create(setup=tmp_path / setup_file)
    assert vendor.keys("create") == []


def test_a_borrowed_sandbox_survives_every_failure_of_its_borrower(vendor):
    with Sandbox.ephemeral(name="dev") as owned:
        with Sandbox.connect("dev"):
            pass
        with pytest.raises(ZeroDivisionError), Sandbox.connect("dev"):
            _ = 1 / 0
        with pytest.raises(SetupFailed):
            Sandbox.connect("dev", setup="exit 1")
        with pytest.raises(InvalidArgument):
            Sandbox.connect("dev", setup=Path("missing.sh"))
        vendor.inject("start", "ProviderUnavailable")
        with pytest.raises(ProviderUnavailable):
            Sandbox.connect("dev", setup="true")
        assert vendor.keys("destroy") == []
        assert owned.run("echo alive").stdout == "alive\n"


def test_a_failed_delete_doesnt_hide_a_failed_setup(vendor):
    vendor.inject("destroy", "ProviderUnavailable")
    with pytest.warns(CleanupWarning, match="didn't delete"), pytest.raises(SetupFailed):
        Sandbox.create(name="dev", setup="exit 1")
    wait_until(lambda: not vendor.inventory(), "the warden's retry")
    errors = Sandbox.get("dev").errors
    assert [(e.code, e.fatal) for e in errors] == [
        ("SETUP_FAILED", True),
        ("CLEANUP_FAILED", False),
    ]


@pytest.mark.filterwarnings("error")
def test_warnings_as_errors_dont_hide_the_cause_either(vendor):
    vendor.inject("destroy", "bug")
    with pytest.raises(ZeroDivisionError) as caught, Sandbox.ephemeral():
        _ = 1 / 0
    assert "a bug in destroy" in caught.value.__notes__[0]


def test_setup_stops_at_its_first_failing_line():
    with pytest.raises(SetupFailed):
        Sandbox.create(setup="false\necho carried on")


def test_a_setup_file_saved_on_windows_runs_with_its_own_interpreter(tmp_path):
    script = tmp_path / "setup.sh"
    script.write_bytes(b"\xef\xbb\xbf#!/bin/bash\r\n\r\nwords=(a b)\r\necho ${words[1]} > out\r\n")
    with Sandbox.ephemeral(setup=script) as box:
        assert box.files.read_text("out") == "b\n"


def test_the_options_reach_commands():
    with Sandbox.ephemeral(env={"A": "1", "B": "2"}, workdir="/workspace/app") as box:
        assert box.run("echo $A $B $PWD", env={"B": "3"}).stdout == "1 3 /workspace/app\n"


def test_a_persistent_sandbox_outlives_its_creator(home):
    marker = sleeper()
    source = f"""
        with Sandbox.create(name="dev", persistent=True) as box:
            box.run("{" ".join(marker)} &")
    """
    with Program(source) as creator:
        assert creator.wait() == 0
    with Sandbox.connect("dev") as box:
        assert box.info.persistent
        assert box.run("echo alive").stdout == "alive\n"
    assert running(marker)
    Sandbox.delete("dev")
    assert not running(marker)
    assert sandbox_folders(home) == []


def test_another_process_can_be_the_owner(home):
    marker = sleeper()
    with subprocess.Popen(sleeper()) as owner:
        with Sandbox.create(owner=owner.pid) as box:
            box.spawn(marker)
        wait_until(lambda: running(marker), "the command's start")
        owner.kill()
    wait_until(lambda: not running(marker) and not sandbox_folders(home), "the sandbox's end")
    info = Sandbox.get(box.id)
    assert (info.end_reason, info.errors) == ("owner_died", [])
    with pytest.raises(InvalidArgument, match="running process"):
        Sandbox.create(owner=owner.pid)


def test_a_handed_over_sandbox_survives_its_maker_and_a_sweep(home):
    marker = sleeper()
    maker_source = """
        with Sandbox.create(name="dev"):
            print("made")
            input()
    """
    taker_source = f"""
        box = Sandbox.connect("dev")
        box.adopt()
        box.spawn({marker})
        print("adopted")
        input()
    """
    with Program(maker_source) as maker:
        maker.line()
        with Program(taker_source) as taker:
            taker.line()
            maker.tell()
            assert maker.wait() == 0
            with Program("from sandlease.cli import main; main()", "gc") as sweep:
                assert sweep.wait() == 0
            assert Sandbox.connect("dev").run("echo alive").stdout == "alive\n"
            assert running(marker)
    wait_until(lambda: not running(marker) and not sandbox_folders(home), "the sandbox's end")


def test_detach_keeps_a_sandbox_past_its_block_and_its_owner(home):
    with Program("with Sandbox.ephemeral(name='dev') as box: box.detach()") as creator:
        assert creator.wait() == 0
    assert Sandbox.connect("dev").run("echo alive").stdout == "alive\n"


def test_a_ttl_ends_the_lease_and_renew_counts_from_now(vendor):
    box = Sandbox.create(ttl="1h")
    assert abs(box.expires_at - datetime.now(UTC) - timedelta(hours=1)) < timedelta(minutes=1)
    box.renew(0.2)
    wait_until(lambda: not vendor.inventory(), "the expiry")
    with pytest.raises(SandboxGone, match="ttl ran out"):
        box.run("true")
    assert box.errors == []


def test_a_running_command_holds_off_the_idle_timeout(home):
    box = Sandbox.create(idle_timeout=3)
    assert box.run("sleep 4; echo done").stdout == "done\n"
    wait_until(lambda: not sandbox_folders(home), "the idle timeout")
    assert Sandbox.get(box.id).end_reason == "idle"


def test_a_command_cut_short_by_the_ttl_is_no_command_failure():
    with Sandbox.ephemeral() as box:
        box.renew(0.5)
        with pytest.raises(SandboxGone, match="ttl ran out"):
            box.run(sleeper())


@pytest.mark.parametrize("failure", ["setup", "block"])
def test_keep_on_failure_keeps_it_for_that_long(vendor, failure):
    setup = "exit 1" if failure == "setup" else None
    with (
        pytest.raises((SetupFailed, ZeroDivisionError)) as caught,
        Sandbox.ephemeral(name="dev", setup=setup, keep_on_failure="15m"),
    ):
        _ = 1 / 0
    kept = Sandbox.connect("dev")
    assert f"sandlease shell {kept.id}" in caught.value.__notes__[0]
    assert kept.info.persistent
    assert 800 < kept.expires_at.timestamp() - time.time() <= 900
    with Sandbox.ephemeral(keep_on_failure="15m"):
        pass
    assert len(vendor.inventory()) == 1


def test_names_are_unique_among_the_undeleted(vendor):
    with Sandbox.ephemeral(name="dev") as first, pytest.raises(NameTaken, match=first.id):
        Sandbox.create(name="dev")
    with pytest.raises(SandboxGone, match="it was destroyed"):
        Sandbox.connect("dev")
    with Sandbox.ephemeral(name="dev") as second:
        assert Sandbox.get("dev").id == second.id != first.id
    with pytest.raises(SandboxNotFound):
        Sandbox.get("other")


def test_keep_on_failure_gives_no_deadline_to_what_was_handed_over(vendor):
    def detach_and_fail():
        with Sandbox.ephemeral(name="dev", keep_on_failure="15m") as box:
            box.detach()
            _ = 1 / 0

    with pytest.raises(ZeroDivisionError):
        detach_and_fail()
    assert (Sandbox.get("dev").status, Sandbox.get("dev").expires_at) == ("running", None)
