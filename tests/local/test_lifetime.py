"""Sandboxes through the deaths of everything around them, and what a destroy leaves."""

import asyncio
import contextlib
import json
import os
import random
import shutil
import signal
import subprocess
import sys

import psutil
import pytest

from sandlease import Pool, Sandbox, SandboxGone
from sandlease.contract import Ref, Request, Spec
from sandlease.providers.local import LocalProvider
from tests.local.kernel import (
    folder_of,
    folders,
    fork_server_of,
    has_ended,
    init_of,
    kill_and_wait,
    marker,
    record_of,
    sleeping,
)
from tests.support.requirements import require_programs, require_root
from tests.support.waiting import wait_until


@pytest.fixture
async def provider(home):
    provider = LocalProvider()
    yield provider
    await provider.aclose()


def request(key, owner=None):
    return Request(ref=Ref(key, "test"), spec=Spec(), owner_pid=owner)


def inits_in(home):
    for folder in folders(home):
        with contextlib.suppress(FileNotFoundError, psutil.NoSuchProcess):
            yield psutil.Process(json.loads((folder / "record.json").read_text())["pid"])


def test_a_sandbox_survives_its_fork_server_and_another_takes_over():
    with Sandbox.ephemeral() as box:
        server = fork_server_of(box.id)
        assert server not in psutil.Process().children(recursive=True)
        kill_and_wait(server)
        assert box.run("echo alive").stdout == "alive\n"
        with Sandbox.ephemeral() as second:
            assert second.run("true").exit_code == 0
        init, folder = init_of(box.id), folder_of(box.id)
    assert has_ended(init)
    assert not folder.exists()


@pytest.mark.anyio
async def test_init_follows_its_owner_with_no_help(provider, home):
    first, second = (psutil.Popen(["sleep", "600"]) for _ in range(2))
    try:
        await provider.create(wanted := request("owned", first.pid))
        init = init_of("owned", home)
        await provider.aclose()
        await provider.set_owner(wanted.ref, second.pid)
        kill_and_wait(first)
        assert (await provider.inspect(wanted.ref)).phase == "running"
        second.kill()
        wait_until(lambda: has_ended(init), "init's exit")
        with pytest.raises(SandboxGone):
            await provider.set_owner(wanted.ref, None)
    finally:
        for owner in (first, second):
            with contextlib.suppress(psutil.NoSuchProcess):
                owner.kill()
            owner.wait()
        await provider.destroy(Ref("owned", "test"))
    assert not folders(home)


def test_a_member_that_was_killed_an_instant_ago_is_never_claimed(home):
    pool = Pool.apply("killed", size=1, ttl="10m")
    try:
        for _ in range(5):
            pool.wait()
            for init in [init_of(member.id) for member in Sandbox.list(status="running")]:
                init.kill()
            with pool.claim() as box:
                assert box.run("echo alive").stdout == "alive\n"
    finally:
        pool.delete(force=True)


KEEP_CREATING = """
import asyncio
from sandlease.contract import Ref, Request, Spec
from sandlease.providers.local import LocalProvider
async def main():
    provider = LocalProvider()
    for number in range(50):
        await provider.create(Request(ref=Ref(f"k{number}", "test"), spec=Spec()))
        print(flush=True)
    await asyncio.sleep(60)
asyncio.run(main())
"""


@pytest.mark.anyio
@pytest.mark.parametrize("victims", ["creator", "fork server", "both"])
async def test_a_create_killed_at_any_instant_is_removed_by_its_key(provider, home, victims):
    chance = random.Random(victims)
    for _ in range(3):
        output = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with psutil.Popen([sys.executable, "-c", KEEP_CREATING], **output) as creator:
            creator.stdout.readline()
            server = fork_server_of("k0", home)
            await asyncio.sleep(chance.uniform(0, 0.02))
            server.suspend()
            family = [server, *server.children()]
            if victims != "fork server":
                creator.kill()
            server.send_signal(signal.SIGCONT if victims == "creator" else signal.SIGKILL)
            if victims == "fork server":
                await asyncio.sleep(0.01)
                creator.kill()
        family += inits_in(home)
        await asyncio.gather(*(provider.destroy(Ref(f"k{n}", "test")) for n in range(50)))
        wait_until(lambda family=family: all(map(has_ended, family)), "every process's end")
        assert not folders(home)


@pytest.mark.anyio
async def test_a_destroy_wins_over_a_create_in_flight(provider, home):
    await provider.create(first := request("first", os.getpid()))
    server = fork_server_of("first", home)
    await provider.destroy(first.ref)
    other = LocalProvider()
    for number in range(30):
        wanted = request(f"k{number}")
        creating = asyncio.create_task(provider.create(wanted))
        if number % 2:
            await asyncio.sleep(number / 10_000)
            creating.cancel()
            await asyncio.wait([creating])
            await provider.destroy(wanted.ref)
        else:
            while not folders(home):  # noqa: ASYNC110
                await asyncio.sleep(0)
            await other.destroy(wanted.ref)
        await asyncio.gather(creating, return_exceptions=True)
        assert not folders(home)
    await other.aclose()
    family = [server, *server.children()]
    await provider.aclose()
    wait_until(lambda: all(map(has_ended, family)), "every process's end")


@pytest.mark.anyio
async def test_a_copy_of_the_home_never_touches_the_original(provider, home, monkeypatch):
    await provider.create(wanted := request("original", os.getpid()))
    init = init_of("original", home)
    copy = home.with_name("copy")
    shutil.copytree(home, copy, symlinks=True, ignore=shutil.ignore_patterns("control*", "work"))
    monkeypatch.setenv("SANDLEASE_HOME", str(copy))
    other = LocalProvider()
    await other.destroy(wanted.ref)
    await other.aclose()
    assert not folders(copy)
    assert not has_ended(init)
    await provider.destroy(wanted.ref)


@pytest.mark.anyio
async def test_a_reused_pid_is_not_signalled(provider, home):
    await provider.create(wanted := request("stale", os.getpid()))
    record = record_of("stale", home)
    kill_and_wait(init_of("stale", home))
    await asyncio.sleep(0.02)  # start times count in hundredths of a second
    with psutil.Popen(["sleep", "600"]) as innocent:
        path = folder_of("stale", home) / "record.json"
        path.write_text(json.dumps(record | {"pid": innocent.pid}))
        await provider.destroy(wanted.ref)
        survived = not has_ended(innocent)
        innocent.kill()
    assert survived


def test_a_very_deep_home_with_awkward_names_works(tmp_path, monkeypatch):
    home = tmp_path.joinpath(*["deep, with: a space and é" * 4] * 2)
    monkeypatch.setenv("SANDLEASE_HOME", str(home))
    with Sandbox.ephemeral() as box:
        box.files.write("file", "text")
        (fork,) = box.fork()
        assert fork.run("cat file").stdout == "text"
        fork.destroy()
    assert not folders(home)


def test_a_destroy_removes_the_deepest_and_most_locked_tree():
    script = (
        "import os\nfor _ in range(1500): os.mkdir('d' * 20); os.chdir('d' * 20); os.chmod('..', 0)"
    )
    with Sandbox.ephemeral() as box:
        box.run(["python3", "-c", script], check=True)
        folder = folder_of(box.id)
    assert not folder.exists()


def test_a_process_in_another_pid_namespace_can_use_and_destroy_it():
    require_root()
    require_programs("unshare")
    with Sandbox.ephemeral() as box:
        duration = marker()
        box.run(f"sleep {duration} &")
        wait_until(lambda: sleeping(duration), "the job's start")
        folder = folder_of(box.id)
        script = f"import sandlease; b = sandlease.Sandbox.connect({box.id!r}); "
        script += "b.run('true', check=True); b.destroy()"
        elsewhere = ["unshare", "--pid", "--fork", "--mount-proc"]
        subprocess.run([*elsewhere, sys.executable, "-c", script], check=True)
        assert not sleeping(duration)
        assert not folder.exists()


def test_after_a_reboot_a_persistent_sandbox_restarts_on_its_files():
    box = Sandbox.create(persistent=True)
    try:
        box.files.write("kept", "text")
        init, path = init_of(box.id), folder_of(box.id) / "record.json"
        path.write_text(json.dumps(record_of(box.id) | {"boot": "an earlier boot"}))
        kill_and_wait(init)
        again = Sandbox.connect(box.id)
        assert again.files.read_text("kept") == "text"
        assert (again.info.instance, again.errors) == (2, [])
    finally:
        box.destroy()


@pytest.mark.anyio
async def test_a_restart_finds_its_snapshot_though_a_power_cut_emptied_its_record(provider, home):
    await provider.create(source := request("source", os.getpid()))
    await provider.files(source.ref, None).mkdir("/saved")
    await provider.snapshot(source.ref, snapshot := Ref("snapshot", "test"))
    wanted = Request(ref=Ref("copy", "test"), spec=Spec(), owner_pid=os.getpid(), snapshot=snapshot)
    await provider.create(wanted)
    kill_and_wait(init_of("copy", home))
    (folder_of("copy", home) / "record.json").write_text("")
    await provider.restart(wanted)
    assert (await provider.files(wanted.ref, None).stat("/saved", False)).kind == "directory"
    for ref in (source.ref, wanted.ref):
        await provider.destroy(ref)
