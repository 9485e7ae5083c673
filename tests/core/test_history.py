"""Deaths are noticed with no client connected, and each leaves its cause."""

import pytest

from sandlease import ProviderUnavailable, Sandbox, SandboxGone, SandboxPaused
from tests.support.waiting import wait_until


def entries(box):
    return [(e.code, e.fatal, e.instance) for e in Sandbox.get(box.id).errors]


def kill(vendor):
    [key] = vendor.inventory()
    vendor.change(key, phase="dead")


def test_a_death_is_recorded_unasked_and_outlives_the_sandbox(vendor):
    with Sandbox.ephemeral() as box:
        assert box.errors == []
        kill(vendor)
        wait_until(lambda: Sandbox.get(box.id).status == "failed", "the warden's noticing")
        with pytest.raises(SandboxGone, match="the test killed it") as caught:
            box.run("true")
        assert (caught.value.cause.code, caught.value.retryable) == ("VM_EXITED", False)
        [listed] = Sandbox.list(status="failed")
        assert (listed.errors, listed.error_count) == ([], 1)
    assert entries(box) == [("VM_EXITED", True, 1)]
    assert vendor.inventory() == {}


def test_a_death_just_before_teardown_is_still_captured(vendor):
    with Sandbox.ephemeral() as box:
        kill(vendor)
    assert entries(box) == [("VM_EXITED", True, 1)]


def test_a_sandbox_removed_behind_our_back(vendor):
    box = Sandbox.create()
    vendor.remove(*vendor.inventory())
    with pytest.raises(SandboxGone):
        box.run("true")
    assert entries(box) == [("SANDBOX_LOST", True, 1)]


def test_restarts_are_bounded_and_end_in_exactly_one_fatal_entry(vendor):
    box = Sandbox.create(restart="on-failure", setup="echo kept > note")
    for _ in range(3):
        kill(vendor)
        assert box.run("cat note").stdout == "kept\n"
    kill(vendor)
    with pytest.raises(SandboxGone, match="after 3 restarts"):
        box.run("true")
    restarted = [("VM_EXITED", False, instance) for instance in (1, 2, 3)]
    assert entries(box) == [*restarted, ("VM_EXITED", True, 4)]
    assert len(vendor.keys("restart")) == 3


def test_after_a_reboot_connect_restarts_and_get_doesnt(vendor):
    Sandbox.create(name="dev", persistent=True)
    vendor.change(*vendor.inventory(), phase="stopped")
    assert (Sandbox.get("dev").instance, vendor.keys("restart")) == (1, [])
    box = Sandbox.connect("dev")
    assert (box.info.instance, box.errors, box.run("echo up").stdout) == (2, [], "up\n")


def test_a_pause_holds_for_every_handle_and_keeps_the_lease(vendor):
    box = Sandbox.create()
    other = Sandbox.connect(box.id)
    box.pause()
    with pytest.raises(SandboxPaused):
        other.run("true")
    other.resume()
    assert box.run("echo up").stdout == "up\n"
    box.pause()
    box.renew(0.1)
    wait_until(lambda: not vendor.inventory(), "the expiry")


def test_the_history_is_bounded_and_keeps_the_latest(vendor):
    box = Sandbox.create()
    [key] = vendor.inventory()
    for count in (50, 100, 150):
        vendor.change(key, faults=[f"fault {number}" for number in range(count)])
        box.refresh()
    kill(vendor)
    box.refresh()
    assert [error.message for error in box.errors[-2:]] == ["fault 149", "the test killed it"]
    assert (len(box.errors), sum(error.fatal for error in box.errors)) == (100, 1)


def test_a_providers_bug_is_an_outage_and_no_commands_failure(vendor):
    with Sandbox.ephemeral() as box:
        vendor.inject("start", "bug")
        with pytest.raises(ProviderUnavailable, match="a bug in start"):
            box.run("true")
    assert entries(box) == [("PROVIDER_UNAVAILABLE", False, 1)]


def test_a_timeout_in_a_sandbox_that_died_is_no_wrong_answer(vendor):
    with Sandbox.ephemeral() as box:
        process = box.spawn("sleep 60", timeout=1)
        kill(vendor)
        with pytest.raises(SandboxGone, match="the test killed it"):
            process.wait()
