import contextlib
import secrets
import tarfile
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from sandlease import Drive, DriveMount, InvalidArgument, Sandbox, SandleaseError, Snapshot
from sandlease.host.paths import state_home
from tests.local.kernel import fork_server_of, has_ended, init_of
from tests.support.images import busybox_layer, layer, write_archive
from tests.support.waiting import wait_until

CHANGES = """
rm /gone /kept/gone; rm -r /replaced; mkdir /replaced; echo new >/replaced/new
mkdir /made; cd /made
echo linked >one; ln one two; ln -s /nowhere dangling; ln -s /etc/passwd absolute; mkfifo fifo
echo secret >locked; chmod 0 locked; mkdir sticky; chmod 1777 sticky; touch setuid
chown 1000:1000 setuid sticky 2>/dev/null || true; chmod 4750 setuid
touch -d '2001-02-03 04:05:06' one; truncate -s 16M sparse; echo end >>sparse
"""
DESCRIBE = """
find /made /kept /replaced /gone 2>/dev/null | sort | xargs stat -c '%N %F %a %u:%g'
cd /made; stat -c '%h %Y %s' one two; stat -c %s sparse; cat locked; tail -c 4 sparse
"""


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    files = layer({"gone": "", "kept/gone": "", "kept/file": "", "replaced/old": ""})
    return write_archive(tmp_path_factory.mktemp("image") / "image.tar", [busybox_layer(), files])


@pytest.fixture
def name():
    """Makes names for snapshots, which are deleted afterwards with nothing left on the disk."""
    earlier, names = stored(), []
    yield lambda: names.append(secrets.token_hex(6)) or names[-1]
    for each in names:
        with contextlib.suppress(SandleaseError):
            Snapshot.delete(each)
    wait_until(lambda: stored() <= earlier, "the removal of the snapshots' files")


def stored():
    return set(state_home().glob("local/snapshots/*"))


def test_a_snapshot_keeps_everything_and_so_does_its_export(image, name, tmp_path):
    with Sandbox.ephemeral(image=image, setup=CHANGES, env={"TOKEN": "hunter2"}) as source:
        expected = source.run(DESCRIBE).stdout
        snapshot = source.snapshot(name()).name
    assert "fifo" in expected
    assert "gone" not in expected
    assert "old" not in expected
    Snapshot.export(snapshot, tmp_path / "export.tar")
    with tarfile.open(tmp_path / "export.tar") as archive:
        assert "manifest.json" in archive.getnames()
    for origin in ({"snapshot": snapshot}, {"image": tmp_path / "export.tar"}):
        with Sandbox.ephemeral(**origin) as restored:
            assert restored.run(DESCRIBE).stdout == expected
            assert "hunter2" not in restored.run("env").stdout


def test_files_of_every_size_keep_their_content_and_details(name):
    setup = """
    for size in 0 1 4096 4097 1048576 1048577 3000000 9000000; do
        head -c $size /dev/urandom >$size; chmod 640 $size; ln $size link-$size
    done
    """
    describe = "sha256sum *; stat -c '%n %a %h %y' *"
    with Sandbox.ephemeral(setup=setup) as source:
        expected = source.run(describe, check=True).stdout
        snapshot = source.snapshot(name()).name
    with Sandbox.ephemeral(snapshot=snapshot) as restored:
        assert restored.run(describe).stdout == expected


def test_holes_stay_holes(name):
    with Sandbox.ephemeral(setup="truncate -s 1T sparse; echo end >>sparse") as source:
        (fork,) = source.fork()
        with fork:
            assert fork.run("tail -c 4 sparse").stdout == "end\n"
            assert int(fork.run("du -k sparse").stdout.split()[0]) < 1024


def test_snapshots_outlive_their_parents_and_share_no_writes(name):
    with Sandbox.ephemeral(setup="echo 1 >first; echo 1 >doomed") as box:
        parent = box.snapshot(name()).name
        box.files.write("first", "changed later")
    with Sandbox.ephemeral(snapshot=parent, setup="echo 2 >second; rm doomed") as box:
        child = box.snapshot(name()).name
    Snapshot.delete(parent)
    for _ in range(2):
        with Sandbox.ephemeral(snapshot=child) as box:
            assert box.run("grep . *; echo 3 >>first").stdout == "first:1\nsecond:2\n"


def test_a_snapshot_is_of_one_instant(name):
    writer = """
import itertools, os
files = [os.open(f"f{n:03}", os.O_WRONLY | os.O_CREAT) for n in range(200)]
for turn in itertools.count():
    for file in files:
        os.pwrite(file, b"%09d\\n" % turn, 0)
    if turn == 1:
        print(flush=True)
"""
    with Sandbox.ephemeral() as box, box.spawn(["python3", "-c", writer]) as process:
        next(iter(process.stdout))
        snapshot = box.snapshot(name()).name
        before = box.files.read_text("f000")
        wait_until(lambda: box.files.read_text("f000") != before, "the writer's going on")
    with Sandbox.ephemeral(snapshot=snapshot) as restored:
        turns = list(map(int, restored.run("cat f*").stdout.split()))
    assert turns == sorted(turns, reverse=True)
    assert turns[0] - turns[-1] <= 1


def test_a_paused_sandbox_stays_paused_through_a_snapshot(name):
    with Sandbox.ephemeral(setup="sleep 600 &") as box:
        box.pause()
        box.snapshot(name())
        assert [job.status() for job in init_of(box.id).children()] == ["tracing-stop"]


@pytest.mark.parametrize("files_copied", [0, 1, 200, 400])
@pytest.mark.parametrize("victim", ["copier", "init"])
def test_a_kill_while_it_is_taken_leaves_it_whole_or_absent(name, victim, files_copied):
    with Sandbox.ephemeral(setup="touch $(seq 400); sleep 600 &") as box:
        init, earlier, snapshot = init_of(box.id), stored(), name()
        server = fork_server_of(box.id)

        def kill_on_time():
            while not taking.done():
                for folder in stored() - earlier:
                    if len(list(folder.glob("files/workspace/*"))) >= files_copied:
                        copiers = [p for p in server.children() if p.name() == server.name()]
                        return [each.kill() for each in (copiers if victim == "copier" else [init])]
                time.sleep(0.0005)
            return None

        with ThreadPoolExecutor() as threads:
            taking = threads.submit(box.snapshot, snapshot)
            with contextlib.suppress(psutil.NoSuchProcess, FileNotFoundError):
                kill_on_time()
        if victim == "copier":
            assert not has_ended(init)
            wait_until(lambda: init.children()[0].status() == "sleeping", "the thaw")

    if taking.exception() is None:
        with Sandbox.ephemeral(snapshot=snapshot) as restored:
            assert len(restored.files.list()) == 400
    else:
        assert isinstance(taking.exception(), SandleaseError)
        assert snapshot not in [each.name for each in Snapshot.list()]
        wait_until(lambda: stored() <= earlier, "the removal of the half-made snapshot")


def test_a_snapshot_holds_neither_mounts_nor_drives(name, tmp_path):
    (tmp_path / "file").touch()
    drive = Drive.create(secrets.token_hex(6))
    with Sandbox.ephemeral(mounts=[f"{tmp_path}:/mounted"], drives=[f"{drive.name}:/drive"]) as box:
        box.files.write("/drive/file", "")
        snapshot = box.snapshot(name()).name
    drive.delete()
    with Sandbox.ephemeral(snapshot=snapshot) as restored:
        assert restored.run("find /mounted /drive -type f").stdout == ""


def test_a_drives_sub_path_never_follows_a_guests_link(tmp_path):
    drive = Drive.create(secrets.token_hex(6))
    with Sandbox.ephemeral(drives=[f"{drive.name}:/d"]) as box:
        box.run(f"ln -s {tmp_path} /d/link; mkdir /d/real; echo text >/d/real/file", check=True)
    for subpath in ("link", "link/below"):
        with pytest.raises(InvalidArgument, match="no link"):
            Sandbox.create(drives=[DriveMount(drive.name, "/d", subpath=subpath)])
    with Sandbox.ephemeral(drives=[DriveMount(drive.name, "/d", True, "real")]) as box:
        assert box.run("cat /d/file; ls /d/../link").stdout == "text\n"
        assert "Read-only" in box.run("touch /d/new").stderr
    drive.delete()
    assert list(tmp_path.iterdir()) == []
    assert list(state_home().glob("local/drives/*/real")) == []
