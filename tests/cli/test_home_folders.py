"""A `~` is a home folder on either side, and never becomes a folder's name by mistake."""

import os

import pytest

from sandlease import InvalidArgument, Pool, Sandbox, Snapshot, Unsupported
from tests.cli.test_cli import sandlease
from tests.support.images import busybox_archive


@pytest.fixture
def mine(tmp_path, monkeypatch):
    """This machine's home, seen from an empty current folder."""
    for name in ("mine", "here"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "mine"))
    monkeypatch.chdir(tmp_path / "here")
    return tmp_path / "mine"


@pytest.fixture
def box():
    with Sandbox.ephemeral() as box:
        yield box


def test_transfers(box, mine):
    (mine / "in").write_text("text")
    box.files.upload("~/in", "~/note")
    box.files.download("~/note", "~/new/out")
    assert box.run('cat "$HOME/note"').stdout == (mine / "new/out").read_text() == "text"
    assert box.files.list() == os.listdir() == []


def test_an_export(mine):
    with Sandbox.ephemeral(image=busybox_archive()) as box:
        box.snapshot("exported")
    try:
        Snapshot.export("exported", "~/app.tar")
    finally:
        Snapshot.delete("exported")
    assert (os.listdir(mine), os.listdir()) == (["app.tar"], [])


def test_cp(box, mine):
    (mine / "in").write_text("text")
    sandlease("cp", "~/in", f"{box.id}:~")
    sandlease("cp", "~", f"{box.id}:/tmp")
    assert box.run('cat "$HOME/in" /tmp/mine/in').stdout == "texttext"
    (mine / "out").mkdir()
    sandlease("cp", f"{box.id}:~/in", "~/out")
    assert (mine / "out/in").read_text() == "text"
    assert "~/." in sandlease("cp", f"{box.id}:~", ".", code=125).stderr
    assert box.files.list() == os.listdir() == []


def test_flags(mine):
    (mine / "vars").write_text("A=1")
    (mine / "setup.sh").write_text("cp /in/vars copy")
    flags = ["--env-file=~/vars", "--setup-file=~/setup.sh", "--mount=~:/in"]
    assert sandlease("run", *flags, "sh", "-c", "cat copy; echo $A").stdout == "A=11\n"
    assert "whole path" in sandlease("run", "--mount=~:~/in", "true", code=125).stderr


def test_a_workdir_at_home_is_kept_by_forks_pools_and_the_setup_cache(home):
    options = {"workdir": "~/app", "setup": "pwd >made", "cache_setup": True}
    with Sandbox.ephemeral(**options) as box, box.fork()[0] as fork:
        folder = box.run("echo $HOME/app").stdout
        assert fork.run("pwd").stdout == box.run("cat made").stdout == folder
        assert sandlease("exec", "-w", "~/app", box.id, "pwd").stdout == folder
    pool = Pool.apply("p", **options)
    with pool.claim() as member:
        assert member.run("pwd; cat made").stdout == folder * 2
    pool.delete()
    with pytest.raises(Unsupported, match="~nobody-here"):
        Sandbox.create(workdir="~nobody-here/app")


def test_a_socket_in_the_settings(mine):
    host = os.environ | {"SANDLEASE_DOCKER_HOST": "unix://~/docker.sock"}
    verdict = sandlease("run", "--dry-run", "--provider", "docker", env=host, code=125).stdout
    assert f"{mine}/docker.sock" in verdict


def test_a_guests_folder_named_so_is_never_copied_into_our_home(box, mine):
    box.run("mkdir ./~ && echo planted >./~/.profile && cp ./~/.profile ~", check=True)
    (entry,) = box.files.list()
    for source, target in ((entry.path, entry.name), ("~/.profile", "~/.profile")):
        with pytest.raises(InvalidArgument, match="absolute path"):
            box.files.download(source, target)
    sandlease("cp", f"{box.id}:{entry.path}", ".")
    assert (os.listdir(mine), os.listdir("~")) == ([], [".profile"])


def test_our_folder_named_so_never_sends_our_home_in(box, mine):
    (mine / "secret").touch()
    os.mkdir("~")
    with pytest.raises(InvalidArgument, match="absolute path"):
        box.files.upload(*os.listdir())
    box.files.upload("./~")
    assert box.run("find .").stdout.split() == [".", "./~"]
