"""A guest that takes all it can of memory, disk, processes or descriptors hurts only itself."""

import os
import subprocess
from pathlib import Path

import pytest

from sandlease import LimitReached, Sandbox, SandboxGone
from tests.support.machine import Program, kill_wardens
from tests.support.requirements import require, require_programs, require_root
from tests.support.waiting import wait_until

# The owner is the largest process, which makes it the kernel's natural choice.
NEIGHBOURHOOD = """
import sandlease
from tests.support.machine import wardens
from tests.support.waiting import wait_until
ballast = b"x" * (40 << 20)
neighbour = Sandbox.create()
server = neighbour.spawn(["python3", "-uc", "while True: print(input())"], stdin=True)
answers = server.stdout.lines()
warden = wait_until(lambda: wardens(os.environ["SANDLEASE_HOME"]), "the warden's start")

def check_the_neighbourhood():
    server.write("alive\\n")
    assert next(answers).strip() == "alive"
    neighbour.run("head -c 1M /dev/zero >file", check=True)
    with Sandbox.ephemeral() as newcomer:
        newcomer.run("true", check=True)
    assert wardens(os.environ["SANDLEASE_HOME"]) == warden
    # It may have noted the moment for which a hog had the whole disk.
    errors = {(error.code, error.fatal) for error in Sandbox.get(neighbour.id).errors}
    assert errors <= {("DISK_FULL", False)}, errors

check_the_neighbourhood()
"""

MEMORY_HOG = """
score = "cat /proc/$(pgrep -o python3)/oom_score_adj"
wait_until(lambda: neighbour.run(score).stdout != "1000\\n", "init's first look")
def kills():
    return int(open(sys.argv[1]).read().split()[-1])
with Sandbox.ephemeral() as hog:
    hog.spawn("while :; do (head -c 2M /dev/zero | sort | sleep 600) & sleep 0.005; done")
    wait_until(lambda: kills() > 20, "the kernel's kills", timeout=240)
check_the_neighbourhood()
neighbour.destroy()
print("well")
"""


@pytest.fixture
def small_cgroup(home):
    rows = (line.split(":") for line in Path("/proc/self/cgroup").read_text().splitlines())
    own = next((path for _, name, path in rows if name == "memory"), None)
    parent = f"/sys/fs/cgroup/memory{own}"
    require(os.access(parent, os.W_OK), "needs a memory cgroup of version 1 to make its own in")
    (cgroup := Path(parent, f"test-hog-{os.getpid()}")).mkdir()
    (cgroup / "memory.limit_in_bytes").write_text("400M")
    (cgroup / "memory.swappiness").write_text("0")
    yield cgroup
    kill_wardens(home)
    wait_until(lambda: not (cgroup / "cgroup.procs").read_text(), "the end of its processes")
    cgroup.rmdir()


def test_a_hog_of_many_small_processes_is_the_one_that_the_kernel_kills(small_cgroup):
    inside = ["sh", "-c", 'echo $$ >"$0/cgroup.procs" && exec "$@"', small_cgroup]
    source = NEIGHBOURHOOD + MEMORY_HOG
    with Program(source, small_cgroup / "memory.oom_control", prefix=inside) as owner:
        assert owner.line() == "well"


def test_a_command_that_the_host_had_no_memory_for_says_so(small_cgroup):
    inside = ["sh", "-c", 'echo $$ >"$0/cgroup.procs" && exec "$@"', small_cgroup]
    source = """
    with Sandbox.ephemeral() as box:
        result = box.run("sleep 0.5; tail /dev/zero")
        print(result.out_of_memory, *[error.code for error in box.errors])
    """
    with Program(source, prefix=inside) as owner:
        assert owner.line() == "True OUT_OF_MEMORY"


DISK_HOG = """
hog = Sandbox.create()
try:
    raise AssertionError(hog.run(sys.argv[1]))
except sandlease.SandboxGone as error:
    assert (error.cause.code, error.cause.fatal) == ("DISK_FULL", True), error
check_the_neighbourhood()
hog.destroy()
neighbour.destroy()
print("well")
"""


@pytest.mark.parametrize(
    "script",
    [
        "cat /dev/zero >big",
        "fallocate -l 1G big",
        "exec 3>big; rm big; cat /dev/zero >&3; sleep 600",
        "mkdir many; cd many; seq 100000 | xargs touch",
        "mkdir -p $(seq -s/ 300) && cd $(seq -s/ 300) && split -b 64k -a 8 /dev/zero",
    ],
    ids=["one file", "at a stroke", "a deleted file", "inodes", "small files, deep down"],
)
def test_a_disk_hog_is_stopped(home, tmp_path, script):
    require_root()
    require_programs("unshare", "mke2fs")
    home.mkdir()
    subprocess.run(["mke2fs", "-q", "-t", "ext4", "-m0", tmp_path / "disk", "128M"], check=True)
    mount = 'mount -o loop "$0" "$SANDLEASE_HOME" && chmod 700 "$SANDLEASE_HOME" && exec "$@"'
    inside = ["unshare", "--mount", "sh", "-c", mount, tmp_path / "disk"]
    with Program(NEIGHBOURHOOD + DISK_HOG, script, prefix=inside) as owner:
        assert owner.line() == "well"
    (tmp_path / "disk").unlink()


@pytest.mark.parametrize(
    "script", ["head -c 20M /dev/zero >big", "while :; do seq 99999; done >big"]
)
def test_a_sandbox_is_stopped_at_its_disk_limit(script):
    with Sandbox.ephemeral(disk="16MiB") as box:
        box.run("head -c 12M /dev/zero >fits; ln fits again; truncate -s 1T sparse", check=True)
        with pytest.raises(SandboxGone, match="limit of 16 MiB") as raised:
            box.run(script)
        assert raised.value.cause.code == "DISK_FULL"


def test_a_file_that_is_being_rewritten_counts_against_the_limit():
    with Sandbox.ephemeral(disk="16MiB") as box, open("/dev/zero", "rb") as endless:
        box.files.write("file", bytes(2 << 20))
        box.files.write("file", content := os.urandom(10 << 20))
        assert box.files.read_bytes("file") == content
        assert [entry.name for entry in box.files.list(".")] == ["file"]
        with pytest.raises(SandboxGone, match="limit of 16 MiB"):
            box.files.write("file", endless)


def test_with_no_room_for_a_process_nothing_pretends_to_have_run():
    with Sandbox.ephemeral(pids=8) as box:
        jobs = [box.spawn(["sleep", "600"]) for _ in range(8)]
        for call in (lambda: box.run("true"), lambda: box.files.list("/")):
            with pytest.raises(LimitReached, match="limit of 8 processes") as raised:
                call()
            assert raised.value.retryable
        assert [error.code for error in Sandbox.get(box.id).errors] == ["LIMIT_REACHED"]

        jobs.pop().kill()
        assert box.run("/bin/true; /bin/true").exit_code  # it began, and couldn't fork
        assert [error.code for error in Sandbox.get(box.id).errors] == ["LIMIT_REACHED"] * 2


@pytest.mark.usefixtures("home")
@pytest.mark.parametrize("limit", ["-Sn 256", "-n 256"], ids=["soft", "hard"])
def test_more_commands_than_descriptors_each_run_once(limit):
    source = """
    import asyncio, sandlease
    async def main():
        async with sandlease.AsyncSandbox.ephemeral() as box:
            script = "cat >>ran; sleep 0.3; echo ok"
            results = await asyncio.gather(*(box.run(script, input=f"{n}\\n") for n in range(300)))
            assert {result.stdout for result in results} == {"ok\\n"}
            ran = sorted(map(int, (await box.files.read_text("ran")).split()))
            print(ran == list(range(300)), box.errors)
    asyncio.run(main())
    """
    with Program(source, prefix=["sh", "-c", f'ulimit {limit} && exec "$@"', "sh"]) as owner:
        assert owner.line() == "True []"
