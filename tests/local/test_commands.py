"""What the conformance suite leaves open about commands and files."""

import os
import signal
import subprocess
import sys

import pytest
from blockbuster import blockbuster_ctx

from sandlease import AsyncSandbox, CommandTimeout, NoProviderAvailable, Sandbox, Unsupported
from tests.local.kernel import init_of, marker, sleeping
from tests.support.images import (
    busybox_archive,
    busybox_layer,
    layer,
    one_binary_archive,
    symlink,
    write_archive,
)
from tests.support.requirements import require_root
from tests.support.waiting import wait_until


def test_kill_reaches_its_own_strays_and_no_others(box):
    ours, theirs = marker(), marker()
    stray = "(setsid env -i sleep {} &) ; sleep 600"
    with box.spawn(stray.format(theirs)), box.spawn(stray.format(ours)) as process:
        wait_until(lambda: sleeping(ours) and sleeping(theirs), "both strays' start")
        process.kill()
        assert not sleeping(ours)
        assert sleeping(theirs)


def test_a_timeout_catches_a_process_that_keeps_changing_its_pid():
    hopper = "import os, time\nend = time.time() + 60\nif os.fork(): time.sleep(60)\n"
    hopper += "while time.time() < end and not os.fork(): os.setsid()\nos._exit(0)"
    with Sandbox.ephemeral(pids=64) as box:
        with pytest.raises(CommandTimeout):
            box.run(["python3", "-c", hopper], timeout=0.4)
        first, second = (int(box.run("echo $$").stdout) for _ in range(2))
        assert second == first + 1


def test_any_user_can_open_its_standard_streams_by_name(box, has_several_users):
    user = "nobody" if has_several_users else None
    result = box.run("cat /dev/stdin >/dev/stdout; echo e >/dev/stderr", input="o", user=user)
    assert (result.stdout, result.stderr) == ("o", "e\n")
    assert box.spawn(
        "echo t >/dev/stdout; echo t >/dev/tty", pty=True, user=user
    ).wait().stdout == ("t\r\nt\r\n")


def test_other_users_work_or_are_refused_with_the_fix(box, has_several_users):
    if has_several_users:
        assert box.run("id -un; touch ~/mine", user="user", check=True).stdout == "user\n"
        assert box.run("id -u; id -g", user="123:456").stdout == "123\n456\n"
    else:
        with pytest.raises(Unsupported, match="/etc/subuid"):
            box.run("id", user="user")
    with pytest.raises(Unsupported, match="no user named 'stranger'"):
        box.run("id", user="stranger")


def test_a_command_outlives_a_client_that_dies(box):
    chatty = "echo started; while echo noise; do echo >>beats; sleep 0.01; done"
    script = f"""
import sys, sandlease
process = sandlease.Sandbox.connect({box.id!r}).spawn({chatty!r})
print(next(process.stdout.lines()), flush=True)
sys.stdin.read()
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as client:
        assert client.stdout.readline().strip() == b"started"
        client.kill()
    wait_until(lambda: box.run("test -e beats").exit_code == 0, "the first beat")
    beats = box.files.stat("beats").size
    wait_until(lambda: box.files.stat("beats").size > beats + 5, "more beats")
    box.run("kill -KILL -1")


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_fork_of_the_caller_does_not_keep_stdin_open(box):
    process = box.spawn(["cat"], stdin=True)
    child = os.fork()
    if child == 0:
        signal.pause()
        os._exit(0)
    try:
        process.close_stdin()
        assert process.wait(timeout=30).exit_code == 0
    finally:
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)


def test_commands_and_file_calls_leave_no_descriptor_open():
    require_root()  # to count those of init, which is undumpable
    with Sandbox.ephemeral() as box:

        def descriptors():
            return len(os.listdir("/proc/self/fd")), len(os.listdir(f"/proc/{init.pid}/fdinfo"))

        def use():
            box.run("cat", input="x")
            box.spawn("true", pty=True).wait()
            box.files.write("file", "x")
            with pytest.raises(Unsupported):
                box.run("true", user="stranger")

        init = init_of(box.id)
        use()
        before = descriptors()
        for _ in range(10):
            use()
        allowed = [count + 5 for count in before]  # a leak would add at least ten
        wait_until(lambda: all(map(int.__le__, descriptors(), allowed)), "their closing")


def test_a_fifo_does_not_hang_a_file_call(box):
    box.run("mkfifo /tmp/fifo", check=True)
    with pytest.raises(OSError, match="not a regular file"):
        box.files.read_bytes("/tmp/fifo")
    with pytest.raises(OSError, match="/tmp/fifo"):
        box.files.write("/tmp/fifo", "x")


def test_a_folder_of_the_image_can_be_renamed(tmp_path):
    image = write_archive(tmp_path / "image.tar", [busybox_layer(), layer({"old/file": "text"})])
    with Sandbox.ephemeral(image=image) as box:
        box.files.rename("/old", "/new")
        assert box.run("cat /new/file; test ! -e /old", check=True).stdout == "text"


def test_an_images_links_lead_nowhere_on_the_host(tmp_path):
    (shared := tmp_path / "shared").mkdir()
    (outside := tmp_path / "outside").mkdir()
    links = {name: symlink(f"../../..{outside}") for name in ("proc", "dev", "run", "data")}
    image = write_archive(tmp_path / "image.tar", [busybox_layer(), layer(links)])
    with Sandbox.ephemeral(image=image, mounts=[f"{shared}:/data/in"], workdir="/data/out") as box:
        box.run("touch file; test -c /dev/null -a -d /proc/self -a -d /data/in", check=True)
    assert list(outside.iterdir()) == []


def test_an_image_needs_nothing_but_its_program():
    with Sandbox.ephemeral(image=one_binary_archive()) as box:
        box.files.write("/tmp/file", "text")
        assert box.run(["/busybox", "cat", "/tmp/file"]).stdout == "text"


@pytest.mark.parametrize("target", ["/proc", "/dev", "/usr/missing", "/etc/passwd"])
def test_a_mount_with_no_place_to_go_is_refused_by_its_target(tmp_path, target):
    with pytest.raises(NoProviderAvailable, match=f"nothing can be mounted at {target}"):
        Sandbox.create(mounts=[f"{tmp_path}:{target}"])


def test_a_guest_that_stops_every_process_cannot_hang_init():
    stopper = "echo; while :; do kill -STOP -1; done 2>/dev/null"
    with Sandbox.ephemeral() as box, box.spawn(stopper, timeout=60) as process:
        next(iter(process.stdout))
        for _ in range(5):
            with pytest.raises(CommandTimeout):
                box.run(["sleep", "60"], timeout=0.05)
        process.kill()
        assert box.run("echo answering", timeout=30).stdout == "answering\n"


@pytest.mark.anyio
async def test_nothing_blocks_the_loop(home):
    image = busybox_archive()
    with blockbuster_ctx():
        async with AsyncSandbox.ephemeral(image=image, network=["example.com"]) as box:
            assert len((await box.run("cat", input=bytes(1 << 20))).stdout_bytes) == 1 << 20
            await box.files.write("file", "text")
            await (await box.spawn("sh", pty=True)).kill()
            await box.set_network("none")
            await box.pause()
            await box.resume()
            assert (await box.metrics()).disk_bytes > 0
            for fork in await box.fork(2):
                assert await fork.files.read_text("file") == "text"
                await fork.destroy()
