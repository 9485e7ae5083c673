import asyncio
import os
import runpy

import pytest

from sandlease import SandboxGone
from sandlease.integrations.deepagents import SandleaseBackend

pytestmark = pytest.mark.sandbox(image=os.environ["BUSYBOX"], user="app")


@pytest.fixture
def backend(sandbox):
    return SandleaseBackend(sandbox)


@pytest.fixture(params=["sync", "async"])
def execute(request, backend):
    if request.param == "sync":
        return backend.execute
    return lambda command, **options: asyncio.run(backend.aexecute(command, **options))


def sleepers(backend):
    return backend.execute("pidof sleep").output.split()


def test_the_docs_example(capsys):
    runpy.run_path("example.py")
    assert capsys.readouterr().out == "42\n\n"


def test_both_streams_come_in_order_and_stdin_is_at_its_end(execute):
    response = execute("echo one; echo two >&2; cat; echo three; exit 3")
    assert (response.output, response.exit_code) == ("one\ntwo\nthree\n", 3)


@pytest.mark.sandbox(image=os.environ["DEBIAN"])
def test_bash_runs_the_command_where_there_is_one(execute):
    assert execute("[[ a == a ]] && echo {1..3}").output == "1 2 3\n"


def test_a_command_may_be_longer_than_an_argument(execute):
    assert execute(f"wc -c <<'END'\n{'x' * 300_000}\nEND").output.strip() == "300001"


def test_a_background_job_neither_holds_the_call_nor_dies(execute, backend):
    assert execute("sleep 600 & until pidof sleep >/dev/null; do :; done").exit_code == 0
    assert len(sleepers(backend)) == 1


def test_a_timeout_kills_everything_and_keeps_the_output(execute, backend):
    response = execute("setsid sleep 600 & echo started; sleep 600", timeout=2)
    assert response.exit_code == 124
    assert response.output.startswith("started\n")
    assert "timeout of 2 s" in response.output
    assert not sleepers(backend)


async def test_an_interrupted_agent_kills_its_command(backend):
    running = asyncio.create_task(backend.aexecute("sleep 600"))
    async with asyncio.timeout(60):
        while not await asyncio.to_thread(sleepers, backend):
            assert not running.done()
    running.cancel()
    with pytest.raises(asyncio.CancelledError):
        await running
    assert not sleepers(backend)


def test_each_file_reports_its_own_failure(backend):
    uploads = backend.upload_files([("/bin/x", b""), ("/tmp/\0", b""), ("/tmp/fine", b"")])
    assert [each.error for each in uploads] == ["permission_denied", "invalid_path", None]
    assert backend.download_files(["/root/x"])[0].error == "permission_denied"


def test_a_broken_sandbox_is_no_failed_command(execute, backend, sandbox):
    sandbox.destroy()
    with pytest.raises(SandboxGone):
        execute("true")
    with pytest.raises(SandboxGone):
        backend.download_files(["/etc/passwd"])
