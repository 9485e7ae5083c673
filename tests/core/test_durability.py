"""What is acknowledged as lasting has been synced, and a lost cache is rebuilt."""

import shutil

from sandlease import Sandbox, Snapshot
from tests.support.machine import Program

# Each step prints whether the ledger's log was synced, or else what was.
STEPS = """
    from sandlease import Snapshot

    log, fsync, synced = os.environ["SANDLEASE_HOME"] + "/ledger.db-wal", os.fsync, []

    def watched(file):
        synced.append(os.readlink(f"/proc/self/fd/{file}"))
        fsync(file)

    def step(name, call):
        synced.clear()
        result = call()
        print(name, "synced" if log in synced else synced)
        return result

    Sandbox.create().destroy()
    os.fsync = watched
    box = step("ephemeral", lambda: Sandbox.create(ttl="1h", setup="true"))
    step("fork", lambda: box.fork(1)[0].destroy())
    step("detach", box.detach)
    step("renew", lambda: box.renew("2h"))
    step("snapshot", lambda: box.snapshot("base"))
    step("destroy", box.destroy)
    step("persistent", lambda: Sandbox.create(persistent=True))
    step("unsnapshot", lambda: Snapshot.delete("base"))
    step("undrive", step("drive", lambda: Drive.create("data")).delete)
    pool = step("pool", lambda: Pool.apply("ci"))
    step("claim", lambda: pool.acquire().release())
    step("unpool", pool.delete)
"""


def test_what_lasts_is_synced_and_what_is_ephemeral_isnt(home):
    with Program(STEPS) as program:
        said = dict(line.split(" ", 1) for line in program.stdout.read().splitlines())
        assert program.wait() == 0
    assert [said.pop(step) for step in ("ephemeral", "fork", "claim")] == ["[]"] * 3
    assert list(said.values()) == ["synced"] * 10


def test_a_cached_setup_whose_files_are_lost_is_run_again(home):
    def token():
        with Sandbox.ephemeral(setup="head -c9 /dev/urandom >token", cache_setup=True) as box:
            assert box.errors == []
            return box.files.read_bytes("token")

    first = token()
    [folder] = home.glob("local/snapshots/*")
    shutil.rmtree(folder)
    assert first != token() == token()
    assert len(list(Snapshot.list())) == 1
