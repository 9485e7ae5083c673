"""Bad input gets one clear error, before anything is created."""

import io
import os
import pickle
import sqlite3
import tempfile
from datetime import timedelta
from pathlib import Path

import pytest

from sandlease import (
    CommandFailed,
    Image,
    InvalidArgument,
    InvalidSettings,
    LedgerError,
    NoProviderAvailable,
    Port,
    Sandbox,
)
from tests.support.faulty import Vendor
from tests.support.machine import Program, wardens
from tests.support.requirements import require_programs


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"imgae": "x"}, "unknown option 'imgae': did you mean 'image'"),
        ({"tll": 5}, "did you mean 'ttl'"),
        ({"provider": "locla"}, "unknown provider 'locla': did you mean 'local'"),
        ({"provider": " , "}, "name from 1 to 32 providers"),
        *(({"ttl": bad}, "ttl must be a duration") for bad in ("soon", "5x", 0, -1, 1e400, True)),
        ({"memory": "lots"}, "memory must be a size"),
        ({"cpus": 0}, "cpus must be"),
        ({"name": "../x"}, "no valid name"),
        ({"name": "x" * 129}, "at most 128"),
        ({"name": "sb-0123456789ab"}, "taken for an id"),
        ({"labels": {"a b": "c"}}, "label key"),
        ({"labels": {"a": "\x1b[2J"}}, "one line"),
        ({"labels": {str(n): "" for n in range(65)}}, "limited to 64"),
        ({"labels": {"run": 3.10}}, "must hold strings"),
        ({"env": {"A=B": "c"}}, "env name"),
        ({"env": {"A": "\0"}}, "NUL"),
        ({"env": dict.fromkeys("ABC", "x" * 100000)}, "256 KiB"),
        ({"workdir": "relative"}, "absolute path"),
        ({"user": "a;b"}, "user must be"),
        ({"ports": [70000]}, "no TCP port"),
        ({"ports": [Port(8000.0)]}, "no TCP port"),
        ({"ports": [Port(8000, bind=0)]}, "no TCP port"),
        ({"image": Image(name=3.13)}, "Image's name must be text"),
        ({"image": Image(name="app", dockerfile=None)}, "Image's dockerfile must be text"),
        ({"ports": {80: 8080}}, "must be a list"),
        ({"mounts": ["/no/such/folder:/in"]}, "doesn't exist"),
        ({"drives": ["data/../other:/in"]}, "must stay inside"),
        ({"image": "./no-such-folder"}, "doesn't exist"),
        ({"image": "caf\udce9"}, "isn't valid UTF-8"),
        ({"drives": ["caf\udce9:/in"]}, "isn't valid UTF-8"),
        ({"image": "app", "snapshot": "base"}, "not both"),
        ({"isolation": "strong"}, "one of 'process', 'gvisor', 'vm'"),
        ({"persistent": True, "owner": 1}, "not both"),
    ],
)
def test_an_option(home, options, message):
    with pytest.raises(InvalidArgument, match=message):
        Sandbox.create(**options)
    assert list(Sandbox.list(status=["creating", "running", "deleting", "deleted"])) == []


@pytest.mark.parametrize(
    "ttl", [5400, 5400.0, "5400", "90m", "1h30m", " 1.5H ", timedelta(hours=1.5)]
)
def test_the_ways_to_write_a_duration(ttl):
    with Sandbox.ephemeral(ttl=ttl) as box:
        assert (box.expires_at - box.info.created_at) // timedelta(minutes=1) == 90


@pytest.mark.parametrize("command", [[], [""], ["echo", 1], ["echo", "\0"], b"true", "x" * 2**21])
def test_a_command(command):
    with Sandbox.ephemeral() as box, pytest.raises(InvalidArgument):
        box.run(command)


def test_an_images_paths_may_be_relative_or_path_objects(home, tmp_path, monkeypatch):
    """The warden that fills a pool may have been started in another folder."""
    monkeypatch.chdir(tmp_path)
    for archive in ("app.tar", Path("app.tar")):
        with pytest.raises(NoProviderAvailable, match=str(tmp_path / "app.tar")):
            Sandbox.create(image=Image(archive=archive))


def test_text_of_a_subclass_such_as_numpys(home):
    class Text(str):
        pass

    with Sandbox.ephemeral(labels={"task": Text("7")}, env={Text("A"): Text("b")}) as box:
        assert (box.info.labels, box.run("echo $A").stdout) == ({"task": "7"}, "b\n")


def test_a_bad_file_call_is_no_outage_and_loses_nothing(home, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    closed = io.BytesIO(b"new")
    closed.close()
    with Sandbox.ephemeral() as box, open("sink", "wb") as write_only:
        box.files.write("note", "old")
        for content in (closed, write_only, "half of a pair: \ud83d"):
            with pytest.raises(InvalidArgument):
                box.files.write("note", content)
            with pytest.raises(InvalidArgument):
                box.run("cat", input=content)
        for local in (None, io.BytesIO(b"new"), "a\0b"):
            with pytest.raises(InvalidArgument, match="path on this machine"):
                box.files.upload(local, "note")
            with pytest.raises(InvalidArgument, match="path on this machine"):
                box.files.download("note", local)
        with pytest.raises(IsADirectoryError, match="name the file itself"):
            box.files.download("note", ".")
        with tempfile.NamedTemporaryFile("w+", dir=tmp_path) as wrapped:
            Path(wrapped.name).write_text("new")
            with pytest.raises(InvalidArgument, match="binary"):
                box.files.write("note", wrapped)
        assert (box.files.read_text("note"), Sandbox.get(box.id).errors) == ("old", [])


def test_errors_cross_process_pools():
    with Sandbox.ephemeral() as box, pytest.raises(CommandFailed, match="with 3:\nwhy") as caught:
        box.run("echo why; exit 3", check=True)
    assert pickle.loads(pickle.dumps(caught.value)).result.exit_code == 3


@pytest.fixture
def settings_file(home, tmp_path, monkeypatch):
    monkeypatch.delenv("SANDLEASE_PROVIDER")
    monkeypatch.setenv("SANDLEASE_CONFIG", str(tmp_path / "sandlease.toml"))
    return tmp_path / "sandlease.toml"


def test_a_settings_file_as_people_save_it(settings_file):
    text = '\ufeff\r\nProvider = "Mine, local"\r\n\r\n[Providers.MINE]\r\nType = "Local"\r\n'
    settings_file.write_bytes(text.encode())
    with Sandbox.ephemeral() as box:
        assert box.provider == "mine"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"provider = local", "line 1"),
        (b'provder = "local"', "did you mean 'provider'"),
        (b"provider = 3", "Expected"),
        (b'provider = "local"\nPROVIDER = "vm"', "given twice"),
        (b"[providers.local]\ncreate_timout = 1", "did you mean 'create_timeout'"),
        (b'[providers.local]\ncreate_timeout = "long"', "create_timeout"),
        ('provider = "local"'.encode("utf-16"), "save it as UTF-8"),
        (b"a = " + b"[" * 5000, "nested too deeply"),
        (None, "can't read the settings file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_settings_file(settings_file, content, message):
    if content:
        settings_file.write_bytes(content)
    with pytest.raises(InvalidSettings, match=message):
        Sandbox.create()


def test_arguments_win_over_variables_and_those_over_the_file(vendor, monkeypatch):
    by_variable = Vendor(vendor.root / "variable")
    monkeypatch.setenv("SANDLEASE_FAULTY_ROOT", str(by_variable.root))
    with Sandbox.ephemeral():
        assert (len(by_variable.inventory()), len(vendor.inventory())) == (1, 0)
    with Sandbox.ephemeral(provider=vendor.provider()):
        assert (len(by_variable.inventory()), len(vendor.inventory())) == (0, 1)


def test_a_provider_that_cant_be_imported_is_named(home):
    with pytest.raises(NoProviderAvailable, match="No module named 'nowhere'"):
        Sandbox.create(provider="nowhere:Provider")


def test_a_corrupt_ledger_is_left_as_it_is(home):
    home.mkdir()
    (home / "ledger.db").write_bytes(b"not a database" * 100)
    with pytest.raises(LedgerError, match="corrupt"):
        Sandbox.create()
    assert (home / "ledger.db").read_bytes() == b"not a database" * 100
    assert wardens(home) == []


def test_a_newer_ledger_is_left_as_it_is(home):
    home.mkdir()
    newer = sqlite3.connect(home / "ledger.db")
    newer.execute("PRAGMA user_version = 999")
    newer.close()
    before = (home / "ledger.db").read_bytes()
    with pytest.raises(LedgerError, match="Upgrade Sandlease"):
        Sandbox.create()
    assert (home / "ledger.db").read_bytes() == before


def test_a_full_disk_is_named_and_loses_nothing(tmp_path):
    require_programs("unshare")
    source = """
        import contextlib, sandlease
        kept = Sandbox.create(name="kept")
        with contextlib.suppress(OSError), open(sys.argv[1], "wb", 0) as filler:
            while filler.write(bytes(4096)):
                pass
        try:
            Sandbox.create()
        except sandlease.SandleaseError as error:
            print(error)
        print(kept.run("echo alive").stdout, end="")
        kept.destroy()  # with the disk still full
    """
    mount = f'mount -t tmpfs -o size=8m tmpfs {tmp_path} && exec "$@"'
    small_disk = ["unshare", "--mount", "sh", "-c", mount, "sh"]
    if os.geteuid():
        small_disk.insert(1, "--map-root-user")
    env = {"SANDLEASE_HOME": str(tmp_path / "home"), "SANDLEASE_FAULTY_ROOT": f"{tmp_path}-vendor"}
    env["SANDLEASE_PROVIDER"] = "tests.support.faulty:FaultyProvider"
    with Program(source, tmp_path / "filler", prefix=small_disk, **env) as program:
        assert "disk is full" in program.line()
        assert (program.line(), program.wait()) == ("alive", 0)
