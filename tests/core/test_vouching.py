"""Owners that can't be seen from here, and what the warden says back to those that can."""

import psutil
import pytest

from sandlease import InvalidArgument, Sandbox
from tests.support.machine import Program, gc_after, is_dead
from tests.support.requirements import require_programs
from tests.support.waiting import wait_until

HIDDEN = ["unshare", "--map-current-user", "--pid", "--fork", "--mount-proc", "--kill-child"]


def test_a_sleep_of_the_machine_doesnt_end_the_leases_of_another_pid_namespace(vendor):
    require_programs("unshare")
    with Program("print(Sandbox.create(name='dev').id); input()", prefix=HIDDEN) as owner:
        owner.line()
        everyone = psutil.Process(owner.pid).children(recursive=True)
        # As gc finds things just after a long sleep: the warden there has yet to beat again.
        with gc_after(3 * 86400) as sweep:
            assert sweep.wait() == 0
        assert len(vendor.inventory()) == 1
        assert Sandbox.get("dev").status == "running"
    wait_until(lambda: all(is_dead(each.pid) for each in everyone), "the namespace's end")
    with gc_after(3 * 86400 + 600) as sweep:
        assert sweep.wait() == 0
    assert vendor.inventory() == {}


def test_an_address_that_the_warden_cant_listen_on_is_no_busy_port(home):
    with pytest.raises(InvalidArgument, match=r"can't listen on 192\.0\.2\.1:") as failure:
        Sandbox.create(ports=["192.0.2.1:8080:8000"])
    assert not failure.value.retryable
