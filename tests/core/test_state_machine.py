"""Random lifecycles with faults. The provider's inventory must always match the live leases."""

import contextlib
import subprocess
import warnings

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from sandlease import CleanupFailed, CleanupWarning, NoProviderAvailable, Sandbox, SetupFailed
from tests.support.machine import kill_wardens, sleeper
from tests.support.waiting import wait_until

picks = st.integers(0, 10)
with_a_sandbox = precondition(lambda self: self.live)


class Lifecycle(RuleBasedStateMachine):
    def __init__(self, vendor, home):
        super().__init__()
        self.vendor, self.home = vendor, home
        self.live = {}  # each handle whose lease holds, with its owner if that is another process
        self.other = subprocess.Popen(sleeper())

    def pick(self, number):
        return list(self.live)[number % len(self.live)]

    @rule(
        lease=st.sampled_from(["process", "other", "persistent"]),
        fault=st.sampled_from([None, None, None, "lost_reply", "Throttled", "bug"]),
        setup=st.sampled_from([None, None, "exit 1"]),
        delete_fails=st.booleans(),
    )
    def create(self, lease, fault, setup, delete_fails):
        self.vendor.inject("create", fault)
        self.vendor.inject("destroy", "bug" if delete_fails and (fault or setup) else None)
        owner = self.other.pid if lease == "other" else None
        try:
            with warnings.catch_warnings(action="ignore", category=CleanupWarning):
                box = Sandbox.create(owner=owner, persistent=lease == "persistent", setup=setup)
        except (NoProviderAvailable, SetupFailed):
            assert fault or setup
        else:
            assert not fault
            assert not setup
            self.live[box] = owner

    @with_a_sandbox
    @rule(number=picks, fails=st.booleans())
    def destroy(self, number, fails):
        self.vendor.inject("destroy", "ProviderUnavailable" if fails else None)
        with contextlib.suppress(CleanupFailed):
            (box := self.pick(number)).destroy()
        del self.live[box]

    @with_a_sandbox
    @rule(number=picks, adopt=st.booleans())
    def hand_over(self, number, adopt):
        box = self.pick(number)
        box.adopt() if adopt else box.detach()
        self.live[box] = None

    @with_a_sandbox
    @rule(number=picks)
    def borrow_and_fail(self, number):
        with contextlib.suppress(ZeroDivisionError), Sandbox.connect(self.pick(number).id):
            _ = 1 / 0

    @with_a_sandbox
    @rule(number=picks)
    def expire(self, number):
        (box := self.pick(number)).renew(0.01)
        del self.live[box]

    @rule()
    def kill_the_other_owner(self):
        self.other.kill()
        self.other.wait()
        self.live = {box: owner for box, owner in self.live.items() if owner is None}
        self.other = subprocess.Popen(sleeper())

    @with_a_sandbox
    @rule()
    def kill_the_warden(self):
        kill_wardens(self.home)

    @invariant()
    def exactly_the_leased_exist(self):
        leased = {box.workdir.rpartition("/")[2] for box in self.live}
        wait_until(lambda: self.vendor.inventory().keys() <= leased, "the clean-up")
        assert self.vendor.inventory().keys() == leased

    def teardown(self):
        self.vendor.heal()
        for box in self.live:
            box.destroy()
        self.other.kill()
        self.other.wait()


def test_the_lifecycle_under_faults(vendor, home):
    quick = settings(
        max_examples=6, stateful_step_count=12, derandomize=True, deadline=None, database=None
    )
    run_state_machine_as_test(lambda: Lifecycle(vendor, home), settings=quick)
    assert len(vendor.keys("deleted")) >= 5
