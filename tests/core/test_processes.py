"""What the core adds to a provider's processes: buffers, readiness and ports."""

import os
import socket
import urllib.request

import pytest

from sandlease import CommandTimeout, InUse, InvalidArgument, NotReady, Sandbox, StillRunning
from tests.support.machine import Program, kill_wardens, running, sleeper
from tests.support.waiting import wait_until

SERVER = "echo $WHO > index.html; exec python3 -m http.server 8000"


@pytest.fixture(scope="module")
def box():
    with Sandbox.ephemeral() as box:
        yield box


def fetch(url):
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as page:
            return page.read().decode().strip()
    except OSError:
        return None


def test_a_truncated_result_keeps_the_end(box):
    result = box.run("seq 100000", max_output=14)
    assert (result.stdout, result.truncated) == ("\n99999\n100000\n", True)


def test_lines_can_be_read_a_few_at_a_time(box):
    process = box.spawn(r"printf 'one\ntwo\r\n\nthree'")
    assert next(process.stdout.lines()) == "one"
    assert process.wait().stdout == "two\r\n\nthree"
    assert list(process.stdout.lines()) == ["two", "", "three"]


def test_a_process_that_is_no_longer_read_doesnt_block(box):
    process = box.spawn("echo ready; head -c 30000000 /dev/zero; touch done", max_output="1MiB")
    assert next(process.stdout.lines()) == "ready"
    wait_until(lambda: "done" in [entry.name for entry in box.files.list()], "its carrying on")
    assert process.wait().truncated


def test_a_wait_that_times_out_leaves_the_process_and_a_block_kills_it(box):
    marker = sleeper()
    with box.spawn(marker) as process:
        with pytest.raises(StillRunning):
            process.wait(timeout=0.05)
        assert process.exit_code is None
        assert running(marker)
    assert (process.exit_code, running(marker)) == (137, [])


def test_a_spawned_process_has_a_timeout_too(box):
    with pytest.raises(CommandTimeout):
        box.spawn(sleeper(), timeout=0.05).wait()


def test_a_readiness_wait_ends_with_the_process_and_shows_its_output(box):
    server = box.spawn("echo no module named flask >&2; exit 1")
    with pytest.raises(NotReady, match="exited with 1 before it opened port 8000:\nno module"):
        server.wait_for_port(8000, timeout=600)
    with pytest.raises(NotReady, match="nothing listened"):
        box.wait_for_port(8000, timeout=0.05)


def test_the_same_guest_port_in_many_sandboxes_with_the_network_off():
    with (
        Sandbox.ephemeral(env={"WHO": "first"}, ports=[8000]) as first,
        Sandbox.ephemeral(env={"WHO": "second"}) as second,
    ):
        for box in (first, second):
            box.spawn(SERVER).wait_for_port(8000)
        published, forward = first.ports[8000], second.forward(8000)
        assert published.url.startswith("http://127.0.0.1:")
        assert (fetch(published.url), fetch(forward.url)) == ("first", "second")
    wait_until(lambda: not fetch(published.url) and not fetch(forward.url), "the ports' closing")


def test_a_published_port_outlives_its_creator_and_its_warden(home):
    source = f"""
        box = Sandbox.create(name="web", persistent=True, ports=[8000], env={{"WHO": "web"}})
        box.spawn({SERVER!r}).wait_for_port(8000)
    """
    with Program(source) as creator:
        assert creator.wait() == 0
    [port] = Sandbox.get("web").ports
    assert fetch(port.url) == "web"
    kill_wardens(home)
    Sandbox.connect("web")
    wait_until(lambda: fetch(port.url) == "web", "the next warden's listening")


def test_a_host_port_that_is_taken_fails_the_create(home):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ports = [f"{taken.getsockname()[1]}:8000"]
        with pytest.raises(InUse, match="choose another port"):
            Sandbox.create(ports=ports)
    assert list(Sandbox.list()) == []
    for _ in range(2):
        with Sandbox.ephemeral(ports=ports) as box:
            assert f"{box.ports[8000].host}:8000" == ports[0]


def test_a_download_doesnt_replace_a_pipe(box, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    box.files.write("file", "text")
    with pytest.raises(InvalidArgument, match="name a regular file"):
        box.files.download("file", tmp_path / "pipe")
    assert (tmp_path / "pipe").is_fifo()


def test_a_download_never_writes_through_a_link(box, tmp_path):
    (tmp_path / "outside").mkdir()
    box.run(f"mkdir -p tree; ln -s {tmp_path}/outside tree/folder", check=True)
    box.files.download("tree", tmp_path / "copy")
    box.run("rm tree/folder; mkdir tree/folder; echo x > tree/folder/file; chmod 4755 tree/*/file")
    box.files.download("tree", tmp_path / "copy")
    assert list((tmp_path / "outside").iterdir()) == []
    assert (tmp_path / "copy/folder/file").stat().st_mode & 0o7777 == 0o755
