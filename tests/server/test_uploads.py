"""Uploads that don't reach their end."""

import contextlib
import gzip
import io
import os
import socket
from http.client import HTTPConnection

import pytest

from sandlease import Sandbox
from tests.server.calls import create, name_of, ok, run, secret_of
from tests.support.images import layer
from tests.support.waiting import wait_until

# More than the sockets between can hold, so that the provider has had some once this is sent.
DATA = os.urandom(1 << 10) * (24 << 10)
FORM = b'--b\r\nContent-Disposition: form-data; name="file"; filename="file"\r\n\r\n'


@pytest.fixture
def sandbox(api):
    return create(api, name="dev", setup="echo kept >file")


@contextlib.contextmanager
def begun(server, line, headers, first):
    with contextlib.closing(HTTPConnection("127.0.0.1", server.port, timeout=120)) as connection:
        connection.request(*line.split(), first, headers)
        yield connection


@pytest.fixture
def upload(server, api, sandbox):
    """All but four bytes of a file have been sent."""
    headers = {"Authorization": api.headers["Authorization"], "Content-Length": len(DATA) + 4}
    with begun(server, "PUT /v1/sandboxes/dev/files/content?path=file", headers, DATA) as half:
        yield half


def failures(api, operation):
    wanted = f'_count{{operation="{operation}",status="400"}}'
    return [line for line in api.get("/metrics").text.splitlines() if wanted in line]


def test_a_client_that_hangs_up_replaces_nothing_and_is_no_outage(api, upload):
    before = failures(api, "write_file")
    upload.close()
    wait_until(lambda: failures(api, "write_file") != before, "the end of the request")
    assert ok(api.get("/v1/sandboxes/dev/errors")) == []
    assert run(api, "dev", "ls -A; head -c 9 file")["stdout"] == "file\nkept\n"


def test_an_upload_ends_with_its_token(server, api, upload):
    server.tokens.revoke(name := name_of(api))
    with contextlib.suppress(ConnectionError):
        upload.send(b"rest")
    status = upload.getresponse().status
    with server.client(server.tokens.create(name)) as successor:
        written = run(successor, "dev", "head -c 9 file")["stdout"]
        ok(successor.delete("/v1/sandboxes/dev"))
    assert (status, written) == (403, "kept\n")


def test_an_archive_that_breaks_off_fails_and_replaces_nothing(server, api, sandbox):
    headers = {"Authorization": api.headers["Authorization"], "Content-Length": 1 << 26}
    before = failures(api, "unpack_folder")
    half = layer({"file": DATA * 2})[: len(DATA)]
    with begun(server, "PUT /v1/sandboxes/dev/files/tree?path=.", headers, half) as connection:
        connection.sock.shutdown(socket.SHUT_WR)
        wait_until(lambda: failures(api, "unpack_folder") != before, "the end of the request")
    assert run(api, "dev", "head -c 9 file")["stdout"] == "kept\n"


@pytest.mark.parametrize(
    ("headers", "body"),
    [
        ({"Content-Type": "multipart/form-data; boundary=b"}, FORM + b"half"),
        ({"Content-Encoding": "gzip"}, gzip.compress(DATA[: 1 << 20])[:-100]),
    ],
    ids=["multipart", "gzip"],
)
def test_an_e2b_upload_that_ends_early_replaces_nothing(api, sandbox, headers, body):
    details = ok(api.get(f"/sandboxes/{sandbox}", headers={"X-API-Key": secret_of(api)}))
    access = {"E2b-Sandbox-Id": sandbox, "X-Access-Token": details["envdAccessToken"]}
    path = run(api, "dev", "realpath file")["stdout"].strip()
    answer = api.post("/files", params={"path": path}, headers=headers | access, content=body)
    assert (answer.status_code, "ends early" in answer.text) == (400, True)
    assert run(api, "dev", "head -c 9 file")["stdout"] == "kept\n"


def test_a_source_that_fails_under_remote_replaces_nothing(server, remote):
    class Failing(io.BytesIO):
        def read1(self, size):
            if self.tell() > 4 << 20:
                raise OSError("the source failed")
            return super().read1(size)

    with server.client() as api, Sandbox.ephemeral(provider=remote, setup="echo kept >f") as box:
        before = failures(api, "write_file")
        with pytest.raises(OSError, match="the source failed"):
            box.files.write("f", Failing(DATA))
        wait_until(lambda: failures(api, "write_file") != before, "the end of the request")
        assert box.run("head -c 9 f").stdout == "kept\n"
