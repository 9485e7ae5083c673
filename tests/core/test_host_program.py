"""We stay out of the host program."""

import urllib.request

import anyio
import pytest
from blockbuster import blockbuster_ctx

from sandlease import AsyncDrive, AsyncPool, AsyncSandbox, AsyncSnapshot, SetupFailed
from tests.support.machine import Program, sandbox_folders
from tests.support.waiting import wait_until


@pytest.mark.anyio
async def test_the_async_api_makes_no_blocking_call(home, tmp_path):
    """blockbuster watches every event loop, our own included."""
    (tmp_path / "tree").mkdir()
    (tmp_path / "tree/setup.sh").write_text("echo set up > note")
    with blockbuster_ctx():
        drive = await AsyncDrive.create("data")
        options = {"setup": tmp_path / "tree/setup.sh", "drives": [drive.at("/data")]}
        async with AsyncSandbox.ephemeral(name="dev", idle_timeout="1h", **options) as box:
            assert (await box.run("cat note -", input="in", timeout=60)).stdout == "set up\nin"
            await box.files.upload(tmp_path / "tree")
            await box.files.download("tree", tmp_path / "copy")
            await box.files.download("note", tmp_path / "note")
            assert [chunk async for chunk in box.files.stream("note")] == [b"set up\n"]
            async with await box.spawn("python3 -m http.server 80") as server:
                await server.wait_for_port(80)
                async with await box.forward(80) as forward:
                    page = await anyio.to_thread.run_sync(urllib.request.urlopen, forward.url)
                    page.close()
            for step in (box.detach, box.adopt, box.refresh, box.metrics, box.pause, box.resume):
                await step()
            await box.renew("1h")
            await (await AsyncSandbox.connect("dev")).disconnect()
            await box.snapshot("base")
            for fork in await box.fork(1):
                await fork.destroy()
        assert [each.name async for each in AsyncSandbox.list(status="deleted")] == [None, "dev"]

        pool = await AsyncPool.apply("ci", snapshot="base")
        async with pool.claim() as member:
            assert await member.files.read_text("note") == "set up\n"
        await pool.delete()
        await AsyncSnapshot.delete("base")
        await drive.delete()
        with pytest.raises(SetupFailed):
            await AsyncSandbox.create(setup="exit 1")


def test_importing_starts_nothing_and_using_installs_no_handler(tmp_path):
    source = """
        import threading, psutil
        print(threading.active_count(), psutil.Process().children(), os.listdir(sys.argv[1]))
        handlers = lambda: [signal.getsignal(number) for number in signal.valid_signals()]
        before = handlers()
        with Sandbox.ephemeral() as box:
            box.run("true")
            print(handlers() == before, signal.set_wakeup_fd(-1))
    """
    with Program(source, tmp_path, SANDLEASE_HOME=str(tmp_path / "home")) as host:
        assert [host.line(), host.line(), host.wait()] == ["1 [] []", "True -1", 0]


CLEANS_UP_IN_DEL = """
    sys.unraisablehook = lambda event: print(event.exc_value)

    class Environment:
        def __init__(self):
            self.box = Sandbox.create()

        def __del__(self):
            self.box.destroy()
"""


def test_a_finalizer_doesnt_hang_the_exit(home):
    source = """
    sys.unraisablehook = sys.__unraisablehook__
    os.dup2(1, 2)
    kept = Environment()
    if os.fork():
        os.wait()
    """
    with Program(CLEANS_UP_IN_DEL + source) as host:
        assert host.communicate(timeout=60)[0].count("InvalidArgument: Python is exiting") == 2
    wait_until(lambda: not sandbox_folders(home), "the sandbox's end")


@pytest.mark.parametrize("thread", ["sandlease", "sandlease-ledger"])
def test_a_finalizer_that_runs_on_one_of_our_threads_doesnt_deadlock(home, thread):
    source = """
    import gc, threading

    def drop_it_there(phase, info):
        if threading.current_thread().name == sys.argv[1]:
            kept.clear()

    kept = [Environment()]
    gc.callbacks.append(drop_it_there)
    gc.set_threshold(1)
    while kept:
        list(Sandbox.list())
    gc.set_threshold(700)
    while list(Sandbox.list()):
        time.sleep(0.02)
    """
    with Program(CLEANS_UP_IN_DEL + source, thread) as host:
        assert "goes on in the background" in host.communicate(timeout=60)[0]
    assert sandbox_folders(home) == []


def test_every_public_name_resolves_and_each_async_class_has_its_twin():
    import sandlease

    for name in sandlease.__all__:
        assert getattr(sandlease, name).__name__ == name
        if name.startswith("Async"):
            public = [
                {each for each in dir(getattr(sandlease, twin)) if not each.startswith("_")}
                for twin in (name, name.removeprefix("Async"))
            ]
            assert public[0] == public[1]
