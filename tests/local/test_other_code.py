"""Inits and fork servers speak only with the code that started them."""

import subprocess

import pytest

from sandlease import Sandbox, SandboxGone
from sandlease.contract import Command, Ref
from sandlease.providers.local import LocalProvider
from tests.local.kernel import (
    folder_of,
    folders,
    fork_server_of,
    has_ended,
    init_of,
    kill_and_wait,
    marker,
    sleeping,
)
from tests.support.other_code import OtherCode

INIT = "providers/local/runtime/guest/init.py"


@pytest.fixture
def job():
    return marker()


@pytest.fixture
def kept(home, tmp_path, job):
    """The id of a running sandbox that other code started."""
    setup = f"echo kept >file; sleep {job} &"
    script = f"print(Sandbox.create(name='kept', persistent=True, ttl=600, setup={setup!r}).id)"
    yield OtherCode(tmp_path).change(INIT).run(script)
    Sandbox.delete("kept")
    assert not sleeping(job)
    assert not folders()


@pytest.mark.anyio
async def test_looking_at_it_disturbs_nothing(kept, job):
    folder, provider = folder_of(kept), LocalProvider()
    ref = Ref(folder.name, folder.parent.name)
    state = await provider.inspect(ref)
    assert state.phase == "stopped"
    assert "another version" in state.cause.message
    with pytest.raises(SandboxGone) as raised:
        await provider.start(ref, Command(argv=("true",), cwd="/"))
    assert raised.value.never_ran
    assert sleeping(job)


def test_it_comes_back_on_its_files_and_says_so(kept, job):
    old = init_of(kept)
    box = Sandbox.connect("kept")
    assert box.run("cat file").stdout == "kept\n"
    assert has_ended(old)
    assert not sleeping(job)
    assert "another version" in box.errors[-1].message
    assert len(list(folder_of(kept).glob("control*"))) == 2


OWNER = """
box = Sandbox.create(setup="echo mine >file")
print(box.id, flush=True)
input()
try:
    Sandbox.create()
except SandleaseError as error:
    print(error)
print(box.run("cat file").stdout)
box.destroy()
"""


def test_a_program_that_is_upgraded_as_it_runs_keeps_its_sandbox_and_is_told(home, tmp_path):
    installed = OtherCode(tmp_path)
    with installed.popen(OWNER, stdin=subprocess.PIPE) as owner:
        init = init_of(sandbox := owner.stdout.readline().strip())
        installed.change(INIT)
        kill_and_wait(fork_server_of(sandbox))  # as when it has left for want of work
        said, _ = owner.communicate("\n")
    assert owner.returncode == 0
    assert "start it again" in said
    assert said.split()[-1] == "mine"
    assert has_ended(init)
    assert not folders()
