"""Real faults, each with its own code, through the sync and the async API."""

import inspect
from pathlib import Path

import pytest

from sandlease import AsyncSandbox, CommandTimeout, Sandbox, SandboxGone
from tests.local.kernel import cgroups_of, has_ended, init_of, kill_and_wait
from tests.support.waiting import wait_until

HOG = "python3 -c 'bytearray(b\"x\") * (300 << 20)'"


async def done(result):
    return await result if inspect.isawaitable(result) else result


@pytest.fixture(params=[Sandbox, AsyncSandbox], ids=["sync", "async"])
async def create(request):
    made = []

    async def create(**spec):
        made.append(await done(request.param.create(**spec)))
        return made[-1]

    yield create
    for box in made:
        await done(box.destroy())


def history(box):
    return [(error.code, error.fatal) for error in Sandbox.get(box.id).errors]


@pytest.mark.anyio
@pytest.mark.usefixtures("_cgroups")
async def test_a_command_over_the_memory_limit(create):
    box = await create(memory="48MiB")
    cgroups = cgroups_of(box.id)
    assert (await done(box.run(HOG))).out_of_memory
    assert not (await done(box.run("kill -KILL $$"))).out_of_memory
    await done(box.destroy())
    assert history(box) == [("OUT_OF_MEMORY", False)]
    assert not any(path.exists() for path in cgroups)


@pytest.mark.usefixtures("_cgroups")
def test_a_background_kill_for_memory_is_recorded_with_no_client_asking():
    own_cgroups = Path("/proc/self/cgroup").read_text()
    with Sandbox.ephemeral(memory="48MiB") as box:
        box.run(f"({HOG}; sleep 600) &")
        wait_until(lambda: history(box) == [("OUT_OF_MEMORY", False)], "the warden's note")
        assert "sandlease-" not in Path(f"/proc/{init_of(box.id).pid}/cgroup").read_text()
    assert Path("/proc/self/cgroup").read_text() == own_cgroups


@pytest.mark.anyio
async def test_a_killed_init(create):
    box = await create()
    assert history(box) == []
    process = await done(box.spawn("sleep 600"))
    kill_and_wait(init_of(box.id))
    for call in (process.wait, lambda: box.run("true"), lambda: box.files.list("/")):
        with pytest.raises(SandboxGone) as raised:
            await done(call())
        assert raised.value.cause.code == "VM_EXITED"
    await done(box.destroy())
    assert history(box) == [("VM_EXITED", True)]


@pytest.mark.usefixtures("_cgroups")
def test_restarts_keep_files_and_limits_and_are_bounded():
    with Sandbox.ephemeral(restart="on-failure", memory="48MiB") as box:
        box.files.write("kept", "text")
        for instance in range(1, 5):
            wait_until(lambda n=instance: Sandbox.get(box.id).instance == n, "the next boot")
            assert box.files.read_text("kept") == "text"
            assert instance < 4 or box.run(HOG).out_of_memory
            kill_and_wait(init_of(box.id))
        wait_until(lambda: Sandbox.get(box.id).status == "failed", "giving up")
        assert history(box) == [
            *[("VM_EXITED", False)] * 3,
            ("OUT_OF_MEMORY", False),
            ("VM_EXITED", True),
        ]


@pytest.mark.usefixtures("_cgroups")
def test_a_bomb_a_hog_and_a_flood_leave_the_neighbours_working():
    bomb = "bomb() { bomb | bomb & }; bomb; while :; do bomb; done"
    limits = {"pids": 48, "memory": "64MiB", "cpus": 0.3, "ttl": 120}
    with Sandbox.ephemeral(**limits) as rowdy, Sandbox.ephemeral() as neighbour:
        init = init_of(rowdy.id)
        assert rowdy.run(HOG).out_of_memory
        with pytest.raises(CommandTimeout) as flood:
            rowdy.run("yes", timeout=0.5, max_output=1000)
        assert flood.value.result.truncated

        rowdy.run("yes &")
        rowdy.spawn(["bash", "-c", bomb], max_output=1000)
        wait_until(lambda: len(init.children(recursive=True)) > 24, "the bomb's growth")
        assert neighbour.run("echo fine").stdout == "fine\n"
        with Sandbox.ephemeral() as expiring:
            its_init = init_of(expiring.id)
            expiring.renew(0.1)  # only the warden can end it now
            wait_until(lambda: has_ended(its_init), "the warden's work")
        assert init.memory_info().rss < 64 << 20
        family = init.children(recursive=True)
    assert all(map(has_ended, [init, *family]))
