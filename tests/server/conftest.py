import secrets

import pytest

from tests.support.server import Server


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """Guests may reach the loopback, where the tests' own servers are."""
    flags = ["--network", "public,127.0.0.1,192.0.2.1", "--max-upload", "256MiB"]
    with Server(tmp_path_factory.mktemp("server"), *flags) as running:
        yield running
    assert "Traceback" not in running.log.read_text()


@pytest.fixture
def new_token(server):
    """Makes tokens that own nothing yet."""
    return lambda **options: server.tokens.create(f"t{secrets.token_hex(4)}", **options)


@pytest.fixture
def api(server, new_token):
    with server.client(new_token()) as client:
        yield client
