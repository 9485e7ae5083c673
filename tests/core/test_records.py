"""Listings, and what the ledger keeps and forgets."""

import pytest

from sandlease import InvalidArgument, Sandbox, SandboxNotFound
from tests.support.machine import Program, gc_after, wardens
from tests.support.waiting import wait_until


def test_filters_combine(vendor):
    first = Sandbox.create(labels={"run": "7", "kind": "a"})
    second = Sandbox.create(labels={"run": "7"}, provider="local")
    Sandbox.create(labels={"run": "7' OR '1'='1"}).destroy()

    def ids(**filters):
        return [box.id for box in Sandbox.list(**filters)]

    assert ids() == ids(labels={"run": "7"}) == ids(status="running") == [second.id, first.id]
    assert ids(labels={"run": "7", "kind": "a"}) == ids(provider="faulty") == [first.id]
    assert ids(status="deleted") == ids(status="deleted", labels={"run": "7' OR '1'='1"}) != []
    assert ids(status=["paused", "failed"]) == []


def test_paging_skips_and_repeats_nothing_while_sandboxes_come_and_go(home):
    boxes = [Sandbox.create() for _ in range(7)][::-1]
    page = Sandbox.list(page_size=3).page()
    assert [box.id for box in page.items] == [box.id for box in boxes[:3]]
    boxes[2].destroy()
    Sandbox.create()
    rest = Sandbox.list(page_size=3, cursor=page.next_cursor)
    assert [box.id for box in rest] == [box.id for box in boxes[3:]]
    with pytest.raises(InvalidArgument, match="no cursor"):
        Sandbox.list(cursor="nonsense").page()


def test_env_and_setup_are_private_and_erased(home):
    source = """
        with Sandbox.ephemeral(env={"KEY": "hunter2"}, setup=": hunter2") as box:
            print("hunter2" in repr([box.info, *Sandbox.list()]))
    """
    with Program(source) as owner:
        assert owner.line() == "False"
        assert (home / "ledger.db").stat().st_mode & 0o077 == home.stat().st_mode & 0o077 == 0
        wait_until(lambda: wardens(home), "the warden's start")
        assert owner.wait() == 0
    wait_until(lambda: not wardens(home), "the warden's leaving")
    assert not any(b"hunter2" in path.read_bytes() for path in home.rglob("*") if path.is_file())


def test_deleted_records_are_pruned_after_a_week(home):
    box = Sandbox.create()
    box.destroy()
    for days, kept in ((6, True), (8, False)):
        with gc_after(days * 86400) as sweep:
            assert sweep.wait() == 0
        assert bool(list(Sandbox.list(status="deleted"))) == kept
    with pytest.raises(SandboxNotFound):
        Sandbox.get(box.id)
