"""Results that could be wrong with no sign of it: cut output, a lost timeout, a false exit code."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor

import anyio
import pytest

from sandlease import AsyncSandbox, Sandbox
from sandlease.errors import LimitReached, ProviderUnavailable
from sandlease.testing.guest import sh
from tests.support.images import BUSYBOX, debian_archive
from tests.support.machine import Program, running, sleeper
from tests.support.waiting import wait_until

CALLER = """
box = Sandbox.connect(sys.argv[1])
script = 'setsid "$@" & "$@"'
box.spawn(["sh", "-c", script, "sh", *sys.argv[3:]], timeout=4, pty=sys.argv[2] == "True")
print("started")
time.sleep(600)
"""

CROWD = """
import asyncio, sandlease
async def main():
    async with sandlease.AsyncSandbox.ephemeral(provider="docker") as box:
        await box.run("true")
        results = await asyncio.gather(*(box.run("echo >>runs; sleep 1") for _ in range(40)))
        print(len(await box.files.read_text("runs")), {each.exit_code for each in results})
asyncio.run(main())
"""


def test_output_through_tee_is_whole(debian):
    def run(_):
        result = debian.run(["bash", "-c", "exec > >(tee /tmp/log) 2>&1; seq 3"])
        return result.stdout, result.truncated

    with ThreadPoolExecutor(4) as threads:
        assert set(threads.map(run, range(24))) == {("1\n2\n3\n", False)}


@pytest.mark.parametrize("input", [None, "unread"])
def test_a_filter_that_sleeps_is_waited_for(debian, input):
    result = debian.run(["bash", "-c", "exec > >(sleep 0.6; cat); seq 3"], input=input)
    assert result.stdout == "1\n2\n3\n"


@pytest.mark.anyio
async def test_a_write_that_is_cancelled_once_all_has_arrived_is_finished(on_debian):
    """The guest takes longer to copy it into place than a cancel waits."""
    slow_head = """#!/bin/sh
        printf n; touch /copying; sleep 10; /head "$@" | tail -c +2"""
    async with AsyncSandbox.ephemeral(**on_debian) as box:
        script = "mkdir /d; echo old >/d/f; cp /usr/bin/head /head; cat >/usr/bin/head"
        await box.run(script, input=slow_head, check=True)
        async with anyio.create_task_group() as writing:
            writing.start_soon(box.files.write, "/d/f", "new and whole")
            await box.run("until [ -e /copying ]; do sleep 0.1; done", timeout=120)
            writing.cancel_scope.cancel()
        await box.run('until [ "$(ls -A /d)" = f ]; do sleep 0.1; done', timeout=120)
        assert await box.files.read_text("/d/f") == "new and whole"


def test_a_timeout_spares_a_command_whose_output_is_only_awaited(debian):
    job = "(while echo noise; do sleep 0.05; done) & echo $! >&2"
    result = debian.run(job, timeout=1.8)
    assert (result.exit_code, result.truncated) == (0, True)
    time.sleep(1.5)  # past the time at which the guest itself would kill
    sh(debian, 'kill "$1"', result.stderr.strip())


def test_a_timeout_spares_a_command_that_ended_ahead_of_its_reader(debian):
    script = "printf .; read -r _; head -c 30000 /dev/zero; sleep 0.2; head -c 30000 /dev/zero"
    process = debian.spawn(f"{script}; sleep 0.2", stdin=True, timeout=4, max_output=1024)
    chunks = iter(process.stdout)
    assert next(chunks) == b"."
    process.write("\n")
    time.sleep(5)  # being slow is the point
    assert sum(map(len, chunks)) == 60000
    assert process.wait().exit_code == 0


@pytest.mark.parametrize("shell", ["dash", "bash"])
def test_a_command_that_terminates_every_process_keeps_its_result(on_debian, shell):
    with Sandbox.ephemeral(**on_debian, setup=f"ln -sf {shell} /bin/sh") as box:
        result = box.run("trap '' TERM; kill -TERM -1; sleep 0.3; echo on; exit 3", timeout=600)
        assert (result.exit_code, result.stdout, result.stderr) == (3, "on\n", "")


@pytest.mark.parametrize("pty", [False, True])
@pytest.mark.parametrize("image", [lambda: BUSYBOX, debian_archive], ids=["busybox", "debian"])
def test_a_timeout_outlives_its_caller(dockerd, image, pty):
    argv = sleeper()
    with Sandbox.ephemeral(provider=dockerd.provider(), image=image()) as box:
        with Program(CALLER, box.id, pty, *argv, **dockerd.environment()) as caller:
            caller.line()
            wait_until(lambda: len(running(argv)) == 2, "the command's start")
        wait_until(lambda: not running(argv), "the kill at the timeout")


def test_a_timeout_leaves_no_process_behind_and_no_sleep_to_find(on_debian):
    with Sandbox.ephemeral(**on_debian) as box:
        assert box.run(["pgrep", "sleep"], timeout=600).exit_code == 1
        assert box.spawn(["true"], pty=True, timeout=600).wait().exit_code == 0
        wait_until(lambda: box.run(["pgrep", "bash"]).exit_code == 1, "the watchdogs' end")


def test_whatever_room_is_left_a_command_runs_whole_or_not_at_all(engine, on_engine):
    outcomes = set()
    with Sandbox.ephemeral(**on_engine) as box:
        container = engine.details(engine.container_of(box))
        limit = _pids_limit(engine, container["State"]["Pid"])
        for room in range(2, 15):
            engine.namespaces.sh('echo "$1" >"$2"', room, limit)
            try:
                result = box.run(f"echo out; echo err >&2; : >ran-{room}; exit 3", timeout=600)
            except LimitReached:
                outcomes.add("refused")
                result = None
            engine.namespaces.sh('echo max >"$1"', limit)
            assert box.run(["test", "-e", f"ran-{room}"]).exit_code == (0 if result else 1)
            if result:
                outcomes.add((result.exit_code, result.stdout, result.stderr))
    assert outcomes == {"refused", (3, "out\n", "err\n")}


def test_a_command_that_fails_for_want_of_processes_has_that_in_the_history(on_docker):
    with Sandbox.ephemeral(**on_docker, pids=8) as box:
        assert box.run("exit 2").exit_code == 2
        assert Sandbox.get(box.id).errors == []
        assert box.run("while :; do sleep 600 >&- 2>&- & done").exit_code == 2
        errors = Sandbox.get(box.id).errors
        assert [(error.code, error.fatal) for error in errors] == [("LIMIT_REACHED", False)]


def test_a_stream_that_breaks_gives_no_exit_code_and_no_retry(on_docker, monkeypatch):
    from sandlease.providers.docker.exec import _EngineExec

    read = _EngineExec._read

    async def read_until_the_word(self):
        return b"" if b"cut here" in (data := await read(self)) else data

    with Sandbox.ephemeral(**on_docker) as box:
        monkeypatch.setattr(_EngineExec, "_read", read_until_the_word)
        with pytest.raises(ProviderUnavailable) as failure:
            box.run("sleep 0.3; echo cut here")
        assert not failure.value.retryable


def test_more_commands_than_descriptors_each_run_once(dockerd):
    with Program(CROWD, prefix=["prlimit", "--nofile=48"], **dockerd.environment()) as caller:
        assert caller.line() == "40 {0}"


def _pids_limit(engine, pid):
    groups = engine.namespaces.sh("cat /proc/$1/cgroup", pid).splitlines()
    paths = dict(line.split(":", 2)[1:] for line in groups)
    with contextlib.suppress(KeyError):
        return f"/sys/fs/cgroup/pids{paths['pids']}/pids.max"
    return f"/sys/fs/cgroup{paths['']}/pids.max"
