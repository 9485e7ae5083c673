"""A state home that is deleted, that can hold no sandbox, or that holds a lot."""

import ctypes
import os
import select
import subprocess
import sys
import threading

import psutil
import pytest

from sandlease import Sandbox, Snapshot
from sandlease.contract import Command, Ref, Request, Spec
from sandlease.providers.local import LocalProvider
from tests.local.kernel import cgroups_of, has_ended, init_of, marker, sleeping
from tests.network.clients import proxy_processes
from tests.support.requirements import require_programs, require_root
from tests.support.waiting import wait_until

REF = Ref("key", "test")
_IN_OPEN = 0x20


@pytest.fixture
async def provider(home):
    """On its own, so that no warden does what is asked of the sandbox."""
    provider = LocalProvider()
    yield provider
    await provider.aclose()


async def start_a_job(provider):
    await provider.start(REF, Command(argv=("sleep", job := marker()), cwd="/"))
    return wait_until(lambda: sleeping(job), "the job's start")


def delete(home):
    # The guest is left alone: an ordinary user may not be able to delete all that it made.
    subprocess.run(["rm", "-rf", home], capture_output=True)


@pytest.mark.anyio
@pytest.mark.parametrize("is_paused", [False, True], ids=["running", "paused"])
async def test_a_sandbox_ends_with_its_home_with_nobody_else_alive(provider, home, is_paused):
    await provider.create(Request(ref=REF, spec=Spec(network=("example.com",))))
    family = [init_of("key"), *await start_a_job(provider), *proxy_processes()]
    if is_paused:
        await provider.pause(REF)
    await provider.aclose()
    delete(home)
    assert len(family) == 3
    wait_until(lambda: all(map(has_ended, family)), "the end of every process")


@pytest.mark.anyio
async def test_a_destroy_waits_for_processes_whose_home_is_gone(provider, home):
    await provider.create(Request(ref=REF, spec=Spec()))
    (job,), init = await start_a_job(provider), init_of("key")
    init.suspend()  # so that it is slow to notice
    delete(home)
    threading.Timer(1, init.resume).start()
    await provider.destroy(REF)
    assert has_ended(job)


@pytest.mark.anyio
@pytest.mark.usefixtures("_cgroups")
@pytest.mark.parametrize("sweeper", ["a destroy", "a search for orphans"])
async def test_cgroups_go_with_the_home_and_an_idle_neighbours_stay(provider, home, sweeper):
    ref = Ref(f"key{os.urandom(4).hex()}", "test")
    await provider.create(Request(ref=ref, spec=Spec(memory=64 << 20, cpus=1)))
    cgroups, init = cgroups_of(ref.key), init_of(ref.key)
    await provider.find("test")
    await provider.destroy(Ref(ref.key, "a copy's"))
    assert all(path.exists() for path in cgroups)
    delete(home)
    if sweeper == "a destroy":
        await provider.destroy(ref)
    else:
        wait_until(lambda: has_ended(init), "init's end")
        await provider.find("another")
    assert not any(path.exists() for path in cgroups)


@pytest.mark.anyio
async def test_an_idle_init_never_wakes_to_look_for_its_home(provider):
    await provider.create(Request(ref=REF, spec=Spec(), owner_pid=os.getpid()))
    init = init_of("key")

    def sleeps_for_a_second():
        before = init.num_ctx_switches()
        with pytest.raises(psutil.TimeoutExpired):
            init.wait(1)
        return init.num_ctx_switches() == before

    wait_until(sleeps_for_a_second, "init's rest")
    await provider.destroy(REF)


@pytest.mark.anyio
async def test_all_that_any_ledger_left_is_listed(provider):
    await provider.create(Request(ref=REF, spec=Spec(), owner_pid=os.getpid()))
    await provider.snapshot(REF, Ref("saved", "test"))
    await provider.create_drive(Ref("data", "test"))
    found = dict(await provider.leftovers())
    assert found == {"sandbox": REF, "snapshot": Ref("saved", ""), "drive": Ref("data", "")}
    await provider.destroy(found["sandbox"])
    await provider.delete_snapshot(found["snapshot"])
    await provider.delete_drive(found["drive"])
    assert await provider.leftovers() == []


@pytest.mark.parametrize(
    ("mount", "works"),
    [("-t overlay -o lowerdir=low,upperdir=up,workdir=work", False), ("-t ramfs", True)],
    ids=["overlayfs", "ramfs"],
)
def test_a_dry_run_says_what_a_create_would(home, tmp_path, mount, works):
    require_root()
    require_programs("unshare")
    script = f"""mkdir low up work home; mount {mount} none home
        for flag in --dry-run ''; do "$0" -m sandlease run $flag -- true >&2; echo $?; done"""
    command = ["unshare", "--mount", "sh", "-c", script, sys.executable]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert [code == "0" for code in done.stdout.split()] == [works, works], done.stderr
    assert done.stderr.count("Set SANDLEASE_HOME") == (0 if works else 2)


def test_deleting_snapshots_does_not_read_all_the_others_each_time(home):
    with Sandbox.ephemeral() as box:
        box.snapshot("bystander")
        (record,) = home.glob("local/snapshots/*/record.json")
        names = [box.snapshot(f"s{number}").name for number in range(8)]
    libc, readings = ctypes.CDLL(None), 0
    with open(libc.inotify_init(), "rb", buffering=0) as openings:
        assert libc.inotify_add_watch(openings.fileno(), os.fsencode(record), _IN_OPEN) > 0
        for name in names:
            Snapshot.delete(name)
            readings += bool(select.select([openings], [], [], 0)[0] and openings.read(4096))
    assert readings <= 2  # once for us, and once if the warden took a turn
    assert list(home.glob("local/snapshots/*")) == [record.parent]


def test_deleted_snapshots_go_with_their_last_child_whichever_program_deletes_it(home):
    with Sandbox.ephemeral(setup="echo 0 >file") as box:
        box.snapshot("s0")
    for number, parent in ((1, 0), (2, 1), (3, 1)):
        with Sandbox.ephemeral(snapshot=f"s{parent}", setup=f"echo {number} >{number}") as box:
            box.snapshot(f"s{number}")
    Snapshot.delete("s0")
    Snapshot.delete("s1")
    subprocess.run([sys.executable, "-m", "sandlease", "snapshot", "rm", "s2"], check=True)
    assert len(list(home.glob("local/snapshots/*"))) == 3
    with Sandbox.ephemeral(snapshot="s3") as box:
        assert box.run("cat *").stdout.split() == ["1", "3", "0"]
    Snapshot.delete("s3")
    assert not list(home.glob("local/snapshots/*"))
