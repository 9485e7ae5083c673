"""Build contexts: what is sent, when it is built again, and each real builder."""

import contextlib
import io
import json
import os
import shlex
import shutil
import tarfile
from concurrent.futures import ThreadPoolExecutor

import anyio
import psutil
import pytest

from sandlease.errors import ImageRefused, ProviderUnavailable
from sandlease.images import BuildContext
from sandlease.model.image import Image
from tests.support.docker import running_dockerd
from tests.support.images import BUSYBOX, archive_files, busybox_archive, layer
from tests.support.machine import Program, running, sleeper
from tests.support.namespaces import Namespaces
from tests.support.requirements import require_programs, require_root
from tests.support.waiting import wait_until

FILES = ["a.log", "a.py", "b/a.log", "b/keep.md", "b/c/a.log", "b/c/keep.md", "#x", "[x]"]
IGNORE_CASES = [
    ("*.log", "a.log"),
    ("**/*.log", "a.log b/a.log b/c/a.log"),
    ("**.log", "a.log b/a.log b/c/a.log"),
    ("*/a.lo?", "b/a.log"),
    ("/b/c/", "b/c/a.log b/c/keep.md"),
    ("b\n!b/c/keep.md", "b/a.log b/keep.md b/c/a.log"),
    ("b/**\n!**/keep.md\nb/c", "b/a.log b/c/a.log b/c/keep.md"),
    ("*\n!a.*", "b/a.log b/keep.md b/c/a.log b/c/keep.md #x [x]"),
    ("\ufeff#x\r\n\r\n  ./a.[^l]*  \r\n\\[x\\]\r\n", "a.py [x]"),
]


def make_context(folder, files, dockerfile="Dockerfile"):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
    return Image.from_context(folder, dockerfile=dockerfile)


def sent(image):
    buffer = io.BytesIO()
    BuildContext(image).write_tar(buffer)
    with tarfile.open(fileobj=io.BytesIO(buffer.getvalue())) as tar:
        return {each.name for each in tar if not each.isdir()}


def ignoring(folder, rules):
    files = {"Dockerfile": "FROM scratch\nCOPY . /", ".dockerignore": rules}
    return make_context(folder, dict.fromkeys(FILES, "") | files)


@pytest.mark.parametrize(("rules", "ignored"), IGNORE_CASES)
def test_dockerignore(tmp_path, rules, ignored):
    kept = set(FILES) - set(ignored.split())
    assert sent(ignoring(tmp_path / "app", rules)) == kept | {"Dockerfile", ".dockerignore"}


def test_the_digest_follows_content_and_nothing_else(tmp_path):
    files = {"Dockerfile": "FROM scratch", ".dockerignore": "*.log", "run": "1"}
    image = make_context(tmp_path / "app", files)
    first = BuildContext(image).digest()
    elsewhere = make_context(tmp_path / "copy", files | {"debug.log": "ignored"})
    os.utime(tmp_path / "copy/run", (0, 0))
    assert BuildContext(elsewhere).digest() == first

    run, digests = tmp_path / "app/run", {first}
    for change in (
        lambda: run.write_text("2"),
        lambda: run.chmod(0o700),
        lambda: run.rename(run.with_name("renamed")),
        lambda: run.symlink_to("renamed"),
    ):
        change()
        digests.add(BuildContext(image).digest())
    assert len(digests) == 5


def test_a_symlink_is_sent_as_one_and_an_outside_dockerfile_is_added(tmp_path):
    image = make_context(tmp_path / "app", {"../Build": "FROM scratch", "a": ""}, "../Build")
    (tmp_path / "app/up").symlink_to("..")
    assert sent(image) == {"a", "up", BuildContext(image).dockerfile}


def test_without_a_builder_the_refusal_says_so(store, registry, tmp_path, monkeypatch):
    image = make_context(tmp_path / "app", {"Dockerfile": "FROM scratch"})
    name = registry.push(archive_files([layer({"prebuilt": ""})]), "app:prebuilt")
    pulled = store.resolve(name)
    monkeypatch.setenv("PATH", str(tmp_path / "empty"))
    with pytest.raises(ImageRefused, match="no builder is installed; install Docker, Podman"):
        store.resolve(image)
    with pytest.raises(ImageRefused, match="there is no Other"):
        store.resolve(Image.from_context(tmp_path / "app", dockerfile="Other"))
    assert store.resolve(image | Image.from_registry(name)) == pulled


def only_builder(monkeypatch, folder, name, command):
    """Leave one builder on PATH, which runs `command`."""
    folder.mkdir()
    line = f"PATH={shlex.quote(os.environ['PATH'])} exec {shlex.join(map(str, command))}"
    (folder / name).write_text(f'#!/bin/sh\n{line} "$@"\n')
    (folder / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(folder))


@pytest.fixture(params=["docker", "podman", "buildah"])
def builder(request, tmp_path):
    """A real builder that holds BusyBox, as the only one on PATH."""
    name = request.param
    require_root()
    require_programs(name, "runc")
    with pytest.MonkeyPatch.context() as patch:
        if name == "docker":
            command = ["docker", "--host", request.getfixturevalue("dockerd").host]
            only_builder(patch, tmp_path / "bin", name, command)
            yield name
            return
        (tmp_path / "engine").mkdir()
        with Namespaces(tmp_path / "engine") as namespaces:
            program = ["env", "BUILDAH_ISOLATION=chroot", name, "--storage-driver", "vfs"]
            if name == "podman":
                program += ["--runtime", "runc", "--cgroup-manager", "cgroupfs"]
            namespaces.run(*program, "pull", f"docker-archive:{busybox_archive()}")
            # nsenter leaves the working folder behind.
            enter = shlex.join(map(str, namespaces.command("env")))
            script = f'exec {enter} -C "$PWD" "$@"'
            only_builder(patch, tmp_path / "bin", name, ["sh", "-c", script, "sh", *program])
            yield name


def test_a_context_is_built_once_for_each_content(store, builder, tmp_path):
    files = {
        "build/Recipe": f"FROM {BUSYBOX}\nCOPY . /app\nRUN rm /bin/vi\nENV BUILT=yes\n",
        ".dockerignore": "secret",
        "main": "one",
        "secret": "never sent",
    }
    image = make_context(tmp_path / "app", files, "build/Recipe")
    tree = store.tree(image)
    assert (tree["app/main"], store.resolve(image).env["BUILT"]) == (b"one", "yes")
    assert not {"app/secret", "bin/vi"} & set(tree)

    (tmp_path / "app/build/Recipe").write_text(f"FROM {BUSYBOX}\nCOPY absent /\n")
    before = store.files()
    with pytest.raises(ImageRefused, match=f"(?s)`{builder} build` failed.*absent"):
        store.resolve(image)
    assert store.files() == before

    shutil.rmtree(tmp_path / "bin")
    copy = make_context(tmp_path / "copy", files | {"secret": "changed"}, "build/Recipe")
    assert store.tree(copy) == tree


def test_cancelling_stops_the_build(store, dockerd, tmp_path, monkeypatch):
    only_builder(monkeypatch, tmp_path / "bin", "docker", ["docker", "--host", dockerd.host])
    image = make_context(tmp_path / "app", {"Dockerfile": f"FROM {BUSYBOX}\nRUN sleep 987"})

    def step_runs():
        daemons = psutil.Process(dockerd.namespaces.pid).children(recursive=True)
        with contextlib.suppress(psutil.NoSuchProcess):
            return any(each.cmdline() == ["sleep", "987"] for each in daemons)

    async def cancel_midway():
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(store.store.resolve, image)
            await anyio.to_thread.run_sync(wait_until, step_runs, "the build step", 120)
            tasks.cancel_scope.cancel()

    anyio.run(cancel_midway)
    wait_until(lambda: step_runs() is False, "the end of the build step")
    assert store.files() == {}


def test_a_killed_owners_build_stops_and_a_prune_clears_its_files(
    store, dockerd, tmp_path, monkeypatch
):
    only_builder(monkeypatch, tmp_path / "bin", "docker", ["docker", "--host", dockerd.host])
    sleep, before = sleeper(), dockerd.containers()
    make_context(tmp_path / "app", {"Dockerfile": f"FROM {BUSYBOX}\nRUN {' '.join(sleep)}"})
    with Program("Sandbox.create(image=sys.argv[1], provider='local')", tmp_path / "app") as owner:
        wait_until(lambda: running(sleep), "the build step", 120)
        owner.kill()
        wait_until(lambda: not running(sleep), "the end of the build step")
    wait_until(lambda: dockerd.containers() <= before, "the removal of the step's container")
    with Program("from sandlease.cli import main; main()", "image", "prune") as prune:
        assert prune.wait() == 0
    assert store.files() == {}


def test_docker_agrees_on_what_is_ignored(dockerd, tmp_path):
    for number, (rules, ignored) in enumerate(IGNORE_CASES):
        folder = tmp_path / str(number)
        ignoring(folder, rules)
        dockerd.cli("build", "--tag", "localhost/ignoring", folder)
        saved = io.BytesIO(dockerd.api.get("/images/localhost/ignoring/get").content)
        with tarfile.open(fileobj=saved) as outer:
            (top,) = json.load(outer.extractfile("manifest.json"))[0]["Layers"]
            with tarfile.open(fileobj=outer.extractfile(top)) as tar:
                assert set(FILES) - set(tar.getnames()) == set(ignored.split()), rules


def test_a_builder_whose_engine_is_down_is_an_outage(store, tmp_path, monkeypatch):
    require_programs("docker")
    command = ["docker", "--host", f"unix://{tmp_path}/no.sock"]
    only_builder(monkeypatch, tmp_path / "bin", "docker", command)
    with pytest.raises(ProviderUnavailable, match=r"no installed builder works \(docker: "):
        store.resolve(make_context(tmp_path / "app", {"Dockerfile": "FROM scratch"}))


def test_a_build_that_a_stopping_engine_fails_is_an_outage(store, tmp_path, monkeypatch):
    sleep = sleeper()
    step = f"trap 'exit 1' TERM; {' '.join(sleep)} & wait"
    image = make_context(tmp_path / "app", {"Dockerfile": f"FROM {BUSYBOX}\nRUN {step}"})
    with running_dockerd() as engine, ThreadPoolExecutor() as threads:
        only_builder(monkeypatch, tmp_path / "bin", "docker", ["docker", "--host", engine.host])
        building = threads.submit(store.resolve, image)
        try:
            wait_until(lambda: running(sleep), "the build step", 120)
        finally:
            engine.stop()
        with pytest.raises(ProviderUnavailable, match="docker stopped working during the build"):
            building.result()
