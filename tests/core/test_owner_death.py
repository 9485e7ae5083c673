"""Real owners, ended in every way. Nothing here runs Sandlease again to clean up after them."""

import os
import random
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from sandlease import Sandbox
from tests.support.machine import Program, is_dead, running, sandbox_folders, sleeper, wardens
from tests.support.waiting import wait_until

ENDS = {
    "SIGINT": lambda owner: owner.send_signal(signal.SIGINT),
    "SIGTERM": lambda owner: owner.terminate(),
    "SIGHUP": lambda owner: owner.send_signal(signal.SIGHUP),
    "SIGKILL": lambda owner: owner.kill(),
    "killpg": lambda owner: os.killpg(owner.pid, signal.SIGKILL),
    "os._exit": lambda owner: owner.tell(),
}
OWNER = """
    box = Sandbox.create()
    box.spawn(sys.argv[1:] or "true")
    print(box.id)
    input()
    os._exit(0)
"""
# Forks one owner for each line, so that hundreds of them don't each pay for the imports.
OWNER_FACTORY = """
    import anyio._backends._asyncio, importlib.metadata, sandlease.providers.local
    while line := sys.stdin.readline():
        if (pid := os.fork()) == 0:
            os.setpgid(0, 0)
            try:
                if line == "warm\\n":
                    Sandbox.create().destroy()
                print(os.getpid())
                while True:
                    with Sandbox.ephemeral(setup=sys.argv[1] or None):
                        pass
            finally:
                os._exit(0)
        os.waitpid(pid, 0)
"""


@pytest.mark.parametrize("end", ENDS)
def test_local_ends_with_its_owner(home, end):
    marker = sleeper()
    with Program(OWNER, *marker) as owner:
        owner.line()
        wait_until(lambda: running(marker), "the command's start")
        ENDS[end](owner)
        wait_until(lambda: not running(marker), "the end of its processes")
        wait_until(lambda: not sandbox_folders(home), "the removal of its files")


@pytest.mark.parametrize("end", ENDS)
def test_the_warden_ends_it_where_the_provider_cant(vendor, end):
    with Program(OWNER) as owner:
        box_id = owner.line()
        assert vendor.inventory()
        ENDS[end](owner)
        wait_until(lambda: not vendor.inventory(), "the delete")
    assert Sandbox.get(box_id).end_reason == "owner_died"
    assert len(vendor.keys("destroy")) == 1


def kill_owners_at_random(setup, times, within, seed=2):
    chance = random.Random(seed)
    numbers = [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL, signal.SIGKILL]
    with Program(OWNER_FACTORY, setup) as factory:
        for count in range(times):
            # On a busy machine, every cold owner would die before its first create got anywhere.
            factory.tell("cold" if count % 4 else "warm")
            pid = int(factory.line())
            time.sleep(chance.uniform(0, within))  # the moment itself is what varies
            chance.choice([os.kill, os.killpg])(pid, chance.choice(numbers))
            wait_until(lambda pid=pid: is_dead(pid), "the owner's end")


def test_local_owners_killed_at_random_moments_leave_nothing(home):
    marker = sleeper()
    pipeline = "{0} | setsid {0} &".format(" ".join(marker))
    with ThreadPoolExecutor(2) as threads:
        list(threads.map(lambda seed: kill_owners_at_random(pipeline, 100, 0.2, seed), (1, 2)))
    wait_until(lambda: not running(marker), "the end of every pipeline")
    wait_until(lambda: not sandbox_folders(home), "the removal of every folder")
    ended = Sandbox.list(status="deleted")
    assert any(box.provider and box.end_reason == "owner_died" for box in ended)


def test_vendor_owners_killed_at_random_moments_leave_nothing(vendor):
    with Sandbox.ephemeral():  # keeps the warden up, or most kills would land before it answers
        kill_owners_at_random("", times=40, within=0.15)
    wait_until(lambda: not vendor.inventory(), "every delete")
    assert len(vendor.keys("created")) > 1


@pytest.mark.parametrize("lease", ["persistent=True", "owner=os.getppid()"])
def test_a_death_halfway_destroys_whatever_the_lease_would_have_been(vendor, lease):
    vendor.inject("create", "late_reply")
    with Program(f"Sandbox.create({lease})") as owner:
        wait_until(vendor.inventory, "the create")
        owner.kill()
        wait_until(lambda: not vendor.inventory(), "the delete")


def test_a_client_owns_what_its_server_child_borrows(home):
    marker = sleeper()
    client_source = """
        import subprocess
        box = Sandbox.create()
        child = "import sandlease, sys; box = sandlease.Sandbox.connect(sys.argv[1]); " \\
            "box.spawn(sys.argv[2:]); input()"
        print(box.id, subprocess.Popen([sys.executable, "-c", child, box.id, *sys.argv[1:]]).pid)
        time.sleep(1000)
    """
    with Program(client_source, *marker) as client:
        box_id, server = client.line().split()
        wait_until(lambda: running(marker), "the server's command")
        os.kill(int(server), signal.SIGKILL)
        wait_until(lambda: is_dead(int(server)), "the server's end")
        assert Sandbox.connect(box_id).run("echo alive").stdout == "alive\n"
        client.terminate()
        wait_until(lambda: not running(marker) and not sandbox_folders(home), "the sandbox's end")


def test_the_sandboxes_of_a_terminated_batch_all_go(home):
    marker = sleeper()
    source = """
        for _ in range(4):
            if os.fork() == 0:
                for _ in range(5):
                    Sandbox.create().spawn(sys.argv[1:])
                break
        time.sleep(1000)
    """
    with Program(source, *marker) as parent:
        wait_until(lambda: len(running(marker)) == 20, "twenty sandboxes")
        os.killpg(parent.pid, signal.SIGTERM)
        wait_until(lambda: not running(marker) and not sandbox_folders(home), "their end")


def test_a_forked_child_doesnt_end_its_parents_lease(home):
    source = """
        with Sandbox.ephemeral() as box, box.forward(80), box.spawn(["sleep", "60"]):
            if os.fork() == 0:
                try:
                    box.run("true")
                except ValueError as error:
                    print(error)
                with Sandbox.ephemeral() as own:
                    print(own.run("echo child").stdout, end="")
                sys.exit()
            os.wait()
            print(box.run("echo parent").stdout, end="")
    """
    with Program(source) as parent:
        assert "inherited through a fork" in parent.line()
        assert [parent.line(), parent.line(), parent.wait()] == ["child", "parent", 0]
    assert [box.end_reason for box in Sandbox.list(status="deleted")] == ["released"] * 2


@pytest.mark.parametrize("provider", ["local", "faulty"])
def test_a_forked_child_doesnt_prolong_it(home, vendor, provider):
    source = """
        Sandbox.create(provider=sys.argv[1])
        print(os.fork() or time.sleep(1000))
        input()
    """
    with Program(source, provider) as parent:
        child = int(parent.line())
        assert sandbox_folders(home) or vendor.inventory()
        parent.kill()
        wait_until(lambda: not sandbox_folders(home) and not vendor.inventory(), "the delete")
        assert not is_dead(child)


def test_a_stopped_owner_is_alive(vendor):
    with Program(OWNER) as stopped, Program(OWNER) as killed:
        stopped_id, _ = stopped.line(), killed.line()
        stopped.send_signal(signal.SIGSTOP)
        killed.kill()
        # The warden judged both owners when it deleted this one.
        wait_until(lambda: len(vendor.inventory()) < 2, "the delete")
        assert Sandbox.get(stopped_id).status == "running"
        assert len(vendor.inventory()) == 1


def test_the_owners_creating_thread_may_end(home):
    source = """
        from concurrent.futures import ThreadPoolExecutor
        with ThreadPoolExecutor() as threads:
            box = threads.submit(Sandbox.create).result()
        print(box.run("echo alive").stdout)
    """
    with Program(source) as owner:
        assert owner.line() == "alive"


def test_the_warden_is_apart_from_its_owner(home, vendor):
    with Program(OWNER) as owner:
        owner.line()
        [warden] = map(psutil.Process, wardens(home))
        assert warden not in psutil.Process(owner.pid).children(recursive=True)
        assert os.getsid(warden.pid) != os.getsid(owner.pid)
        held = {os.readlink(f"/proc/{warden.pid}/fd/{n}") for n in (0, 1, 2)}
        assert not held & {os.readlink(f"/proc/{owner.pid}/fd/{n}") for n in (0, 1)}


def test_the_warden_works_without_pidfds(vendor, tmp_path):
    """As on macOS."""
    (tmp_path / "sitecustomize.py").write_text("import os\ndel os.pidfd_open\n")
    with Program(f"    sys.path.insert(0, {str(tmp_path)!r})" + OWNER) as owner:
        owner.line()
        owner.kill()
        wait_until(lambda: not vendor.inventory(), "the delete")
