"""Real faults, each with its own code, through the sync and the async API."""

import inspect
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from sandlease import AsyncSandbox, Sandbox
from sandlease.errors import NoProviderAvailable, ProviderUnavailable, SandboxGone
from tests.support.docker import running_dockerd
from tests.support.images import BUSYBOX
from tests.support.machine import running, sleeper
from tests.support.waiting import wait_until

pytestmark = pytest.mark.anyio

HOG = "head -c 400000000 /dev/zero | tail -n 1 >/dev/null"


async def done(outcome):
    return await outcome if inspect.isawaitable(outcome) else outcome


def history(box):
    return [(error.code, error.fatal) for error in Sandbox.get(box.id).errors]


@pytest.fixture(params=[Sandbox, AsyncSandbox])
async def create(request):
    """Gives a sandbox of either API, and its container."""
    boxes = []

    async def create(engine, **options):
        before = engine.containers()
        boxes.append(
            await done(request.param.create(provider=engine.provider(), image=BUSYBOX, **options))
        )
        (container,) = engine.containers() - before
        return boxes[-1], container

    yield create
    for box in boxes:
        await done(box.destroy())


@pytest.fixture(scope="module")
def certificates(tmp_path_factory):
    """One self-signed certificate that serves as the authority, the server and the client."""
    folder = tmp_path_factory.mktemp("tls")
    request = "req -x509 -newkey rsa:2048 -nodes -subj /CN=engine -keyout key.pem -out cert.pem"
    names = ["-addext", "subjectAltName=IP:127.0.0.1"]
    subprocess.run(
        ["openssl", *request.split(), *names], cwd=folder, check=True, capture_output=True
    )
    (folder / "ca.pem").symlink_to("cert.pem")
    return folder


@pytest.fixture(scope="module")
def own_dockerd(certificates):
    """One that the tests may stop. It also listens with TLS, on its own loopback."""
    files = {"tlscacert": "ca.pem", "tlscert": "cert.pem", "tlskey": "key.pem"}
    tls = {setting: str(certificates / name) for setting, name in files.items()}
    with running_dockerd(hosts=["tcp://127.0.0.1:2376"], tlsverify=True, **tls) as engine:
        yield engine


async def test_a_command_out_of_memory_and_a_later_kill_are_told_apart(dockerd, create):
    box, container = await create(dockerd, memory="32MiB")
    assert (await done(box.run(HOG))).out_of_memory
    process = await done(box.spawn(["sleep", "600"]))
    dockerd.cli("kill", container)
    with pytest.raises(SandboxGone) as failure:
        await done(process.wait())
    assert failure.value.cause.code == "VM_EXITED"
    assert history(box) == [("OUT_OF_MEMORY", False), ("VM_EXITED", True)]


async def test_a_sandbox_out_of_memory_is_gone_with_that_cause(dockerd, create, monkeypatch):
    # At the usual score, the highest, init couldn't be put ahead of the others.
    monkeypatch.setattr("sandlease.providers.docker.blueprint._FIRST_TO_BE_KILLED", 0)
    make_init_the_victim = "echo 1000 >/proc/1/oom_score_adj"
    box, _ = await create(dockerd, memory="32MiB", setup=make_init_the_victim)
    with pytest.raises(SandboxGone) as failure:
        await done(box.run(HOG))
    assert failure.value.cause.code == "OUT_OF_MEMORY"
    assert history(box) == [("OUT_OF_MEMORY", True)]


async def test_a_stopped_dockerd_is_an_outage_and_the_files_come_back(own_dockerd, create):
    box, _ = await create(own_dockerd, setup="echo kept >file")
    process = await done(box.spawn(["sleep", "600"]))
    own_dockerd.stop()
    try:
        with pytest.raises((ProviderUnavailable, SandboxGone)):
            await done(process.wait())
        with pytest.raises(ProviderUnavailable, match="can't be reached"):
            await done(box.run(["true"]))
    finally:
        own_dockerd.start()
    assert (await done(box.run(["cat", "file"]))).stdout == "kept\n"
    assert set(history(box)) == {("PROVIDER_UNAVAILABLE", False)}


def test_a_build_that_a_stopping_dockerd_fails_is_an_outage_and_no_bad_image(own_dockerd, tmp_path):
    sleep = sleeper()
    step = f"trap 'exit 1' TERM; {' '.join(sleep)} & wait"
    (tmp_path / "Dockerfile").write_text(f"FROM {BUSYBOX}\nRUN {step}\n")
    with ThreadPoolExecutor() as threads:
        creating = threads.submit(Sandbox.create, provider=own_dockerd.provider(), image=tmp_path)
        try:
            wait_until(lambda: running(sleep), "the build's step")
        finally:
            own_dockerd.stop()
        try:
            with pytest.raises(NoProviderAvailable) as failure:
                creating.result()
        finally:
            own_dockerd.start()
    (reason,) = failure.value.reasons.values()
    assert (reason.code, reason.retryable) == ("PROVIDER_UNAVAILABLE", True), reason


@pytest.mark.filterwarnings("ignore::sandlease.errors.CleanupWarning")
def test_a_stopping_dockerd_is_given_nothing_to_start(own_dockerd):
    options = {"provider": own_dockerd.provider(), "image": BUSYBOX}
    with (
        Sandbox.ephemeral(**options),  # which leaves a connection open
        own_dockerd.stopping(),
        pytest.raises(NoProviderAvailable) as failure,
    ):
        Sandbox.create(**options)
    (reason,) = failure.value.reasons.values()
    assert (reason.code, reason.retryable) == ("PROVIDER_UNAVAILABLE", True), reason
    wait_until(lambda: not own_dockerd.containers(), "the containers' removal")


def test_a_death_is_recorded_while_no_client_looks(engine, on_engine):
    with Sandbox.ephemeral(**on_engine) as box:
        engine.crash(engine.container_of(box))
        wait_until(lambda: Sandbox.get(box.id).status == "failed", "the warden's notice")
    assert history(box) == [("VM_EXITED", True)]


def test_a_background_job_out_of_memory_is_recorded(on_docker):
    with Sandbox.ephemeral(**on_docker, memory="32MiB") as box:
        box.run(f"(sleep 2; {HOG}) &")
        wait_until(lambda: history(box), "the warden's notice")
        assert history(box) == [("OUT_OF_MEMORY", False)]


def test_an_engine_behind_tls_is_found_through_dockers_variables(own_dockerd, certificates, home):
    script = f"""
from sandlease import Sandbox
with Sandbox.ephemeral(provider="docker", image="{BUSYBOX}") as box:
    print(box.run(["wc", "-c"], input=bytes(1 << 20), timeout=60).stdout)
"""
    env = os.environ | {
        "DOCKER_HOST": "tcp://127.0.0.1",
        "DOCKER_TLS_VERIFY": "1",
        "DOCKER_CERT_PATH": str(certificates),
    }
    assert own_dockerd.namespaces.run(sys.executable, "-c", script, env=env).split() == ["1048576"]
