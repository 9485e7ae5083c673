import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandlease import (
    ClaimTimeout,
    InvalidArgument,
    NoProviderAvailable,
    NotReady,
    Pool,
    PoolNotFound,
    Sandbox,
)
from tests.support.machine import Program, sandbox_folders
from tests.support.pools import PoolScenarios, refreshed
from tests.support.waiting import wait_until


class TestOnLocal(PoolScenarios):
    @pytest.fixture
    def spec(self):
        return {"provider": "local"}

    @pytest.fixture
    def inventory(self, home):
        return lambda: sandbox_folders(home)


def test_apply_is_idempotent_and_resizes_in_place(vendor):
    Pool.apply("ci", size=3, setup="true").wait()
    members = set(vendor.inventory())
    Pool.apply("ci", size=3, setup="true").wait()
    assert set(vendor.inventory()) == members
    Pool.apply("ci", size=1, setup="true")
    wait_until(lambda: len(vendor.inventory()) == 1, "the shrinking")
    assert set(vendor.inventory()) < members


def test_starting_and_deleting_members_count_toward_the_cap(vendor):
    vendor.inject("create", "late_reply*")
    vendor.inject("destroy", "ProviderUnavailable*")
    pool = Pool.apply("ci", size=10, max_size=12, provider=vendor.provider(create_timeout=1))
    wait_until(lambda: refreshed(pool).deleting == 12, "the cap")
    with pytest.raises(ClaimTimeout, match="12 deleting"):
        pool.acquire(timeout=2)
    assert len(vendor.keys("create")) == 12


def test_waiters_are_served_in_order_and_a_dead_one_is_passed_over(vendor):
    pool, served = Pool.apply("ci", size=1, max_size=1), []

    def wait_in_line(number):
        with pool.claim():
            served.append(number)

    with ThreadPoolExecutor() as threads, pool.claim(), Program("Pool.get('ci').acquire()"):
        wait_until(lambda: refreshed(pool).waiting == 1, "the first in line")
        for number in range(3):
            threads.submit(wait_in_line, number)
            wait_until(lambda n=number: refreshed(pool).waiting == n + 2, "the next in line")
    assert served == [0, 1, 2]


def test_a_member_that_died_is_never_handed_out(vendor):
    pool = Pool.apply("ci", size=2)
    pool.wait()
    for key in vendor.inventory():
        vendor.change(key, phase="dead")
    with pool.claim() as box:
        assert box.run("echo alive").stdout == "alive\n"


def test_a_claim_has_its_own_env_name_labels_and_ttl(vendor):
    pool = Pool.apply("ci", env={"A": "pool", "B": "pool"}, labels={"team": "x"})
    box = pool.acquire(env={"B": "claim"}, name="mine", labels={"run": "7"}, ttl="1h")
    assert Sandbox.connect("mine").run("echo $A $B").stdout == "pool claim\n"
    assert [each.id for each in Sandbox.list(labels={"team": "x", "run": "7"})] == [box.id]
    assert box.expires_at.timestamp() > time.time() + 3000
    with pool.claim() as other:
        assert other.run("echo $B").stdout == "pool\n"
    box.renew(0.1)
    wait_until(lambda: Sandbox.get(box.id).end_reason == "expired", "the claim's expiry")


def test_an_expired_pool_drains_and_spares_running_work(vendor):
    pool = Pool.apply("ci", size=2)
    with pool.claim() as box:
        Pool.apply("ci", size=2, ttl=0.1)
        wait_until(lambda: refreshed(pool).status == "draining", "the expiry")
        wait_until(lambda: len(vendor.inventory()) == 1, "the drain")
        with pytest.raises(PoolNotFound, match="expired"):
            pool.acquire()
        with pytest.raises(NotReady, match="expired"):
            pool.wait(timeout=30)
        assert box.run("echo alive").stdout == "alive\n"
    wait_until(lambda: not list(Pool.list()), "the pool's end")


def test_a_pool_of_size_zero_makes_members_on_demand_and_a_forked_worker_may_claim(vendor):
    source = """
        pool = Pool.apply("ci", size=0)
        if os.fork() == 0:
            with pool.claim() as box:
                print(box.run("echo worker").stdout)
        else:
            os.wait()
    """
    with Program(source) as parent:
        assert (parent.line(), parent.wait()) == ("worker", 0)
    wait_until(lambda: not vendor.inventory(), "an empty pool")


def test_a_pool_that_could_never_fill_is_refused(vendor):
    with pytest.raises(NoProviderAvailable, match="memory"):
        Pool.apply("ci", memory="1GiB")
    with pytest.raises(InvalidArgument, match="max_size"):
        Pool.apply("ci", size=3, max_size=2)
    assert list(Pool.list()) == []
