"""Timeouts and deadlines hold with no caller and no warden alive."""

import pytest

from tests.local.kernel import has_ended, init_of, marker, sleeping
from tests.support.machine import Program, kill_wardens, wardens
from tests.support.waiting import wait_until


def kill_everybody(caller, home):
    wait_until(lambda: wardens(home), "the warden's start")
    caller.kill()
    caller.wait()
    kill_wardens(home)


def test_a_timeout_outlives_its_caller(home):
    duration = marker()
    source = f"""
    box = Sandbox.create(persistent=True)
    box.spawn("(setsid sleep {duration} &); sleep {duration}", timeout=4)
    print(box.id)
    input()
    """
    with Program(source) as caller:
        init = init_of(caller.line())
        try:
            wait_until(lambda: len(sleeping(duration)) == 2, "the command's start")
            kill_everybody(caller, home)
            wait_until(lambda: not sleeping(duration), "the timeout")
            assert not has_ended(init)
        finally:
            init.kill()


@pytest.mark.parametrize(("option", "reason"), [("ttl", "expired"), ("idle_timeout", "idle")])
def test_a_deadline_needs_no_warden(home, option, reason):
    source = f"""
    box = Sandbox.create(persistent=True, {option}=4)
    box.run("sleep 600 &")
    print(box.id)
    input()
    """
    with Program(source) as caller:
        init = init_of(name := caller.line())
        family = [init, *init.children()]
        kill_everybody(caller, home)
    wait_until(lambda: all(map(has_ended, family)), "the sandbox's end")
    assert not wardens(home)
    source = f"""
    from sandlease.cli import main
    try:
        main(["gc"])
    finally:
        print("because", Sandbox.get({name!r}).end_reason)
    """
    with Program(source) as later:
        assert later.stdout.read().endswith(f"because {reason}\n")
