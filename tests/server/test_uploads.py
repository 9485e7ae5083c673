"""Uploads that don't reach their end."""

import contextlib
from http.client import HTTPConnection

import pytest

from tests.server.calls import create, name_of, ok, run
from tests.support.waiting import wait_until


@pytest.fixture
def upload(server, api):
    """Half of a file has arrived in the sandbox `dev`."""
    create(api, name="dev")
    with contextlib.closing(HTTPConnection("127.0.0.1", server.port, timeout=120)) as connection:
        headers = {"Authorization": api.headers["Authorization"], "Content-Length": "8"}
        connection.request("PUT", "/v1/sandboxes/dev/files/content?path=file", b"half", headers)
        wait_until(lambda: run(api, "dev", "cat file")["stdout"] == "half", "the first half")
        yield connection


def test_a_client_that_hangs_up_is_no_outage_of_the_provider(api, upload):
    def count(status):
        wanted = f'_count{{operation="write_file",status="{status}"}}'
        return [line for line in api.get("/metrics").text.splitlines() if wanted in line]

    before = count(400), count(503)
    upload.close()
    wait_until(lambda: (count(400), count(503)) != before, "the end of the request")
    assert ok(api.get("/v1/sandboxes/dev/errors")) == []


def test_an_upload_ends_with_its_token(server, api, upload):
    server.tokens.revoke(name := name_of(api))
    upload.send(b"rest")
    status = upload.getresponse().status
    with server.client(server.tokens.create(name)) as successor:
        written = run(successor, "dev", "cat file")["stdout"]
        ok(successor.delete("/v1/sandboxes/dev"))
    assert (status, written) == (403, "half")
