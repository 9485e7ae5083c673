"""Published and forwarded ports: their traffic is activity, and a flood doesn't close them."""

import contextlib
import resource
import socket
import time

import psutil
import pytest

from sandlease import Sandbox
from tests.support.machine import Program, wardens
from tests.support.ports import SERVE, fetch
from tests.support.waiting import wait_until

IDLE = 4


@pytest.mark.parametrize("way", ["published", "forwarded"])
def test_traffic_counts_against_idle_timeout_and_a_silent_connection_doesnt(home, way):
    box = Sandbox.create(ports=[8000] if way == "published" else None, idle_timeout=IDLE)
    box.run(["sh", "-c", '"$@" >/dev/null 2>&1 &', "sh", *SERVE], check=True)
    box.wait_for_port(8000)
    port = box.ports[8000].host if way == "published" else box.forward(8000).port
    with socket.create_connection(("127.0.0.1", port), 30) as client:
        until = time.monotonic() + 2.5 * IDLE
        while time.monotonic() < until:
            client.sendall(b"x")
            assert client.recv(1) == b"x"
            time.sleep(0.2)
        wait_until(lambda: Sandbox.get(box.id).status == "deleted", "its end")
    assert (Sandbox.get(box.id).end_reason, Sandbox.get(box.id).errors) == ("idle", [])


def test_a_warden_at_its_limit_of_descriptors_serves_every_client_in_turn(home):
    box = Sandbox.create(ports=[8000])
    box.spawn(SERVE).wait_for_port(8000)
    port, [warden] = box.ports[8000].host, wardens(home)
    resource.prlimit(warden, resource.RLIMIT_NOFILE, (128, 128))
    with contextlib.ExitStack() as stack:
        address = ("127.0.0.1", port)
        clients = [stack.enter_context(socket.create_connection(address, 60)) for _ in range(200)]
        for client in clients:
            client.sendall(b"hello")
        wait_until(lambda: psutil.Process(warden).num_fds() > 90, "the flood")
        Sandbox.create(ports=[80]).destroy()  # it has kept some for its other work
        for client in clients:
            assert client.recv(100) == b"hello"
            client.close()
    assert (fetch(port), wardens(home)) == (b"hello", [warden])


def test_with_no_descriptor_left_each_call_works_or_names_that_cause(home):
    source = """
        import resource
        from sandlease import LimitReached, Snapshot

        box = Sandbox.create(name="dev")
        pool = Pool.apply("ci", size=1)
        calls = {
            "create": lambda: Sandbox.create().destroy(),
            "connect": lambda: Sandbox.connect("dev"),
            "list": lambda: list(Sandbox.list()),
            "read": lambda: box.files.read_bytes("/etc/passwd"),
            "forward": lambda: box.forward(80).close(),
            "renew": lambda: box.renew("1h"),
            "refresh": box.refresh,
            "claim": lambda: pool.acquire().release(),
            "drive": lambda: Drive.create(os.urandom(4).hex()),
            "snapshot": lambda: box.snapshot(os.urandom(4).hex()),
        }
        for call in calls.values():
            call()
        resource.setrlimit(resource.RLIMIT_NOFILE, (128, 128))
        for spare in range(4):
            for name, call in calls.items():
                held = []
                try:
                    while True:
                        held.append(os.open(os.devnull, os.O_RDONLY))
                except OSError:
                    for _ in range(spare):
                        os.close(held.pop())
                try:
                    call()
                except Exception as error:
                    if not (hasattr(error, "code") and "descriptors" in str(error)):
                        print(name, spare, repr(error))
                for descriptor in held:
                    os.close(descriptor)
        for call in calls.values():
            call()
        print("done")
    """
    with Program(source) as program:
        assert program.stdout.read() == "done\n"
