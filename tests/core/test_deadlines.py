"""What a provider that keeps deadlines itself is told, and when."""

import contextlib
import json
import sqlite3
import time
from pathlib import Path

import anyio
import pytest

from sandlease import Pool, Sandbox, SandboxGone
from tests.support.faulty import FaultyProvider
from tests.support.machine import Program, kill_wardens
from tests.support.waiting import wait_until


class PunctualProvider(FaultyProvider):
    """Logs each call's deadlines, beside what the ledger holds at that moment."""

    async def create(self, request):
        await self._log("lasting", request.lasting)
        return await super().create(request)

    async def restart(self, request):
        await self._log("lasting", request.lasting)
        await super().restart(request)

    async def set_deadlines(self, ref, expires_at, idle_timeout):
        with contextlib.closing(sqlite3.connect(self.home / "ledger.db", timeout=60)) as db:
            query = "SELECT expires_at FROM sandboxes WHERE resource = ?"
            (recorded,) = db.execute(query, [ref.key]).fetchone() or [None]
        await self._log("deadlines", [*map(hours_until, (expires_at, recorded)), idle_timeout])

    async def _log(self, name, value):
        async with await anyio.open_file(Path(self.root, name), "a") as log:
            await log.write(json.dumps(value) + "\n")


def hours_until(moment):
    return moment and round((moment - time.time()) / 3600)


@pytest.fixture
def told(vendor, monkeypatch):
    monkeypatch.setenv("SANDLEASE_PROVIDER", "tests.core.test_deadlines:PunctualProvider")
    monkeypatch.setenv("SANDLEASE_PUNCTUAL_ROOT", str(vendor.root))

    def told(name="deadlines"):
        (path := vendor.root / name).touch()
        lines = path.read_text().splitlines()
        path.unlink()
        return list(map(json.loads, lines))

    return told


def test_it_hears_of_a_later_deadline_before_the_ledger_and_of_an_earlier_one_after(told):
    box = Sandbox.create(ttl="1h")
    assert told() == [[1, None, None]]
    box.renew("5h")
    assert told() == [[5, 1, None]]
    box.renew("2h")
    assert told() == [[5, 5, None], [2, 2, None]]


def test_a_sandbox_with_neither_costs_no_call(told):
    box = Sandbox.create(setup="true")
    for call in (box.detach, box.adopt, box.pause, box.resume, box.destroy):
        call()
    Pool.apply("ci").acquire().release()
    assert told() == []


def test_setup_a_claim_and_a_kept_failure_each_pass_theirs_on(told):
    Sandbox.create(ttl="1h", idle_timeout=600, setup="true")
    calls = told()
    assert (calls[0], calls[-1]) == ([1, None, None], [1, 1, 600])  # setup is never idle
    claim = Pool.apply("ci").claim(ttl="2h", idle_timeout=600, keep_on_failure="3h")
    with contextlib.suppress(KeyError), claim:
        assert told() == [[2, 2, 600]]
        raise KeyError
    assert told() == [[3, 2, None]]


def test_a_restart_passes_them_on_and_says_that_it_lasts(told, vendor):
    Sandbox.create().destroy()
    box = Sandbox.create(persistent=True, ttl="1h", idle_timeout=600)
    assert (told("lasting"), told()[-1]) == ([False, True], [1, 1, 600])
    vendor.change(*vendor.inventory(), phase="dead")
    Sandbox.connect(box.id)
    assert (told("lasting"), told()) == ([True], [[1, 1, 600]])


@pytest.mark.parametrize(("option", "reason"), [("ttl", "expired"), ("idle_timeout", "idle")])
def test_one_that_ended_itself_with_nobody_alive_hasnt_failed(told, home, vendor, option, reason):
    with Program(f"Sandbox.create(name='dev', persistent=True, {option}='1h')") as creator:
        assert creator.wait() == 0
    kill_wardens(home)
    vendor.change(*vendor.inventory(), phase="dead")
    with Program("real = time.time; time.time = lambda: real() + 7200; list(Sandbox.list())") as ls:
        assert ls.wait() == 0
    assert (Sandbox.get("dev").end_reason, Sandbox.get("dev").errors) == (reason, [])
    with pytest.raises(SandboxGone):
        Sandbox.connect("dev")
    Sandbox.delete("dev")
    wait_until(lambda: not vendor.inventory(), "the delete")
