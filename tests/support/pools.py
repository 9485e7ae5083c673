"""The ways in which pools fail, as tests for any real provider.

Subclass `PoolScenarios` and give it two fixtures: `spec`, a dict of spec options that JSON can
carry, and `inventory`, a function that asks the provider itself what exists. It also needs `home`.
"""

import json
import random

import pytest

from sandlease import InUse, NotReady, Pool, PoolNotFound, Sandbox
from tests.support.machine import Program, kill_wardens
from tests.support.waiting import wait_until

CLAIMER = """
    pool = Pool.get("ci")
    print("ready")
    while sys.stdin.readline():
        with pool.claim() as box:
            marker = f"{os.getpid()}-{time.time()}"
            seen = box.run(f"echo {marker} >> /tmp/marks; cat /tmp/marks").stdout
            print(box.id, seen == marker + "\\n")
            input()
"""


def refreshed(pool):
    pool.refresh()
    return pool.info


class PoolScenarios:
    @pytest.fixture(autouse=True)
    def _nothing_is_left(self, home, spec, inventory):
        yield
        for pool in Pool.list():
            Pool.get(pool.name).delete(force=True)
        wait_until(lambda: not inventory(), "the end of every member", timeout=120)

    def test_claims_map_one_to_one_while_claimers_and_wardens_are_killed(self, home, spec):
        Pool.apply("ci", size=5, **spec)
        chance, served = random.Random(5), []
        claimers = [Program(CLAIMER) for _ in range(5)]
        try:
            for claimer in claimers:
                claimer.line()
            for _ in range(10):
                for claimer in claimers:
                    claimer.tell()
                if chance.random() < 0.4:
                    kill_wardens(home)
                served += [claimer.line().split() for claimer in claimers]
                for position, claimer in enumerate(claimers):
                    if chance.random() < 0.15:
                        claimer.__exit__(None, None, None)
                        claimers[position] = Program(CLAIMER)
                        claimers[position].line()
                    else:
                        claimer.tell()
        finally:
            for claimer in claimers:
                claimer.__exit__(None, None, None)
        assert len({box_id for box_id, _ in served}) == 50
        assert {only_its_own for _, only_its_own in served} == {"True"}

    def test_a_member_released_while_the_warden_restarts_is_never_reused(self, home, spec):
        pool = Pool.apply("ci", size=1, max_size=1, **spec)
        with pool.claim() as used:
            used.run("touch /tmp/left; sleep 4242 &")
            kill_wardens(home)
        with pool.claim() as fresh:
            assert fresh.id != used.id
            assert fresh.run(["test", "-e", "/tmp/left"]).exit_code == 1
            assert "4242" not in fresh.run(["sh"], input="cat /proc/[0-9]*/cmdline").stdout

    def test_a_changed_spec_is_served_at_once_and_claims_keep_theirs(self, spec):
        probe = "echo $A $PWD $(cat /tmp/set-up)"
        changes = [
            ({"env": {"A": "1"}}, lambda box: box.run(probe).stdout.startswith("1 ")),
            ({"workdir": "/tmp/app"}, lambda box: "/tmp/app" in box.run(probe).stdout),
            ({"setup": "echo new > /tmp/set-up"}, lambda box: "new" in box.run(probe).stdout),
            ({"labels": {"v": "2"}}, lambda box: box.info.labels == {"v": "2"}),
            ({"pids": 99}, lambda box: box.info.created_at > pool_changed_at),
        ]
        pool = Pool.apply("ci", size=2, **spec)
        with pool.claim() as early:
            before = early.run(probe).stdout
            for change, is_new in changes:
                pool.wait()
                spec = spec | change
                pool_changed_at = max(box.created_at for box in Sandbox.list())
                with Pool.apply("ci", size=2, **spec).claim() as box:
                    assert is_new(box), change
            assert early.run(probe).stdout == before

    def test_failing_refills_back_off_show_their_cause_and_recover(self, spec, inventory):
        pool = Pool.apply("ci", size=3, **spec, setup="echo the mirror is down >&2; exit 1")
        wait_until(lambda: refreshed(pool).error, "a failed refill", timeout=120)
        for call in (pool.acquire, pool.wait):  # which would otherwise wait for five minutes
            with pytest.raises(NotReady, match=r"keep failing.*\sthe mirror is down"):
                call()
        assert len(list(Sandbox.list(status="deleted"))) <= 8
        pool = Pool.apply("ci", size=3, **spec)
        pool.wait()
        assert pool.info.error is None
        wait_until(lambda: len(inventory()) == 3, "the failed members' end")

    def test_a_claim_ends_with_its_owner_and_the_pool_stays(self, spec, inventory):
        source = "pool = Pool.apply('ci', size=1, **json.loads(sys.argv[1])); "
        source += "print(pool.acquire().id); input()"
        with Program(f"import json; {source}", json.dumps(spec)) as owner:
            box_id = owner.line()
        wait_until(lambda: Sandbox.get(box_id).status == "deleted", "the claim's end")
        pool = Pool.get("ci")
        pool.wait()
        assert len(inventory()) == 1

    def test_delete_refuses_while_claims_exist_and_then_leaves_nothing(self, spec, inventory):
        pool = Pool.apply("ci", size=2, **spec)
        box = pool.acquire()
        box.disconnect()
        with pytest.raises(InUse, match=box.id):
            pool.delete()
        assert Sandbox.connect(box.id).run("echo kept").stdout == "kept\n"
        pool.delete(force=True)
        assert not inventory()
        with pytest.raises(PoolNotFound):
            pool.acquire()
