"""Finding the engine. None of this needs one."""

import hashlib
import json
import os
import subprocess
import sys

import pytest

from sandlease import Sandbox
from sandlease.errors import InvalidSettings, NoProviderAvailable, ProviderUnavailable, Unsupported
from sandlease.providers.docker import DockerProvider


@pytest.fixture(autouse=True)
def config(tmp_path, monkeypatch):
    for name in list(os.environ):
        if name.startswith("DOCKER_"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("DOCKER_CONFIG", str(tmp_path))
    for name in ("current", "other"):
        folder = tmp_path / "contexts/meta" / hashlib.sha256(name.encode()).hexdigest()
        folder.mkdir(parents=True)
        meta = {"Name": name, "Endpoints": {"docker": {"Host": f"unix:///{name}.sock"}}}
        (folder / "meta.json").write_text(json.dumps(meta))
    (tmp_path / "config.json").write_bytes(b'\xef\xbb\xbf{\r\n"currentContext": "current"\r\n}\r\n')
    return tmp_path


def test_a_setting_beats_docker_host_which_beats_the_contexts(monkeypatch):
    assert DockerProvider().scope() == "unix:///current.sock"
    monkeypatch.setenv("DOCKER_CONTEXT", "other")
    assert DockerProvider().scope() == "unix:///other.sock"
    monkeypatch.setenv("DOCKER_HOST", "unix:///variable.sock")
    assert DockerProvider().scope() == "unix:///variable.sock"
    assert DockerProvider(context="current").scope() == "unix:///current.sock"
    assert DockerProvider(host="/setting.sock").scope() == "unix:///setting.sock"


@pytest.mark.parametrize(
    ("host", "tls", "scope"),
    [
        ("TCP://Engine.example.com", "", "tcp://engine.example.com:2375"),
        ("engine.example.com ", "1", "tcp://engine.example.com:2376"),
        ("tcp://user:secret@[::1]:99", "", "tcp://[::1]:99"),
    ],
)
def test_every_spelling_of_an_endpoint_has_one_scope(monkeypatch, host, tls, scope):
    monkeypatch.setenv("DOCKER_TLS_VERIFY", tls)
    assert DockerProvider(host=host).scope() == scope


@pytest.mark.parametrize(
    ("settings", "error", "words"),
    [
        ({"host": "ssh://me@example.com"}, Unsupported, "forward the socket"),
        ({"host": "tcp://example.com:port"}, InvalidSettings, "HOST:PORT"),
        ({"context": "missing"}, ProviderUnavailable, "no Docker context named 'missing'"),
        ({"host": "/a.sock", "context": "other"}, InvalidSettings, "not both"),
    ],
)
def test_a_bad_endpoint_is_explained(settings, error, words):
    with pytest.raises(error, match=words):
        DockerProvider(**settings).scope()


def test_a_broken_config_file_is_named(config):
    (config / "config.json").write_text("{")
    with pytest.raises(ProviderUnavailable, match=r"config\.json"):
        DockerProvider().scope()


def test_an_engine_that_is_not_running_is_an_outage(config):
    with pytest.raises(NoProviderAvailable, match="is it running") as failure:
        Sandbox.create(provider=DockerProvider(host=f"unix://{config}/absent.sock"))
    assert failure.value.retryable


def test_importing_and_scoping_load_no_http_client():
    script = """
import sys
from sandlease.providers.docker import DockerProvider
DockerProvider().scope()
print(*{"httpx", "httpcore", "h11"} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == ""
