import json

import pytest

from sandlease import AccessDenied, InvalidSettings
from sandlease.model.network import parse_network
from sandlease.server.policy import Policy
from sandlease.server.tokens import Tokens


@pytest.mark.parametrize(
    ("allowed", "asked", "is_included"),
    [
        ("none", "none", True),
        ("none", ["example.com"], False),
        ("public", ["example.com", "*.example.com:443"], True),
        ("public", ["0.0.0.0/0"], False),
        (["example.com"], "public", False),
        (["example.com"], ["example.com:443"], True),
        (["example.com:443"], ["example.com"], False),
        (["example.com"], ["*.example.com"], False),
        (["*.example.com"], ["a.example.com", "*.b.example.com"], True),
        (["*.example.com"], ["example.com"], False),
        (["*.example.com"], ["badexample.com"], False),
        (["*:443"], ["example.com:80"], False),
        (["10.0.0.0/16"], ["10.0.1.0/24", "10.0.0.7:22"], True),
        (["10.0.0.0/16"], ["10.0.0.0/8"], False),
        (["10.0.0.0/16"], ["::/0"], False),
    ],
)
def test_a_network_policy_includes_only_what_is_narrower(allowed, asked, is_included):
    try:
        Policy(network=parse_network(allowed)).require_network(parse_network(asked))
    except AccessDenied:
        assert not is_included
    else:
        assert is_included


def test_an_image_pattern_covers_every_spelling_of_a_name():
    policy = Policy(images=("python:3.*", "registry.example.com/*"))
    for name in ("python:3.13", "docker.io/library/python:3.13", "registry.example.com/a/b"):
        policy.require_image(name)
    for name in ("python", "registry.example.com.example.org/a"):
        with pytest.raises(AccessDenied):
            policy.require_image(name)


@pytest.mark.parametrize(
    ("glob", "name", "is_allowed"),
    [
        ("*", "python", True),
        ("*", "registry.example.com/a/b:1", True),
        ("*", "localhost/sandlease/snapshot:any", False),
        ("*", "a.localhost/b", False),
        ("*", "127.0.0.1/a", False),
        ("*", "127.1/a", False),
        ("*", "[::1]/a", False),
        ("*", "192.0.2.1/a", False),
        ("*/*", "registry.example.com:8080/a", False),
        ("*", "sha256:0123", False),
        ("127.0.0.1:*", "127.0.0.1:5000/a", True),
        ("*.example.com/*", "registry.example.com/a/b", True),
        ("*.example.com/*", "example.org/a.example.com/b", False),
    ],
)
def test_an_image_pattern_opens_no_more_than_it_names(glob, name, is_allowed):
    try:
        Policy(images=(glob,)).require_image(name)
    except AccessDenied:
        assert not is_allowed
    else:
        assert is_allowed


@pytest.mark.parametrize(
    ("content", "why"), [(json.dumps({"version": 2}), "newer"), ("{", "damaged")]
)
def test_a_token_file_that_cannot_be_read_is_left_alone(tmp_path, content, why):
    (tmp_path / "server").mkdir()
    (tmp_path / "server/tokens.json").write_text(content)
    with pytest.raises(InvalidSettings, match=why):
        Tokens(tmp_path).create("alice")
    assert (tmp_path / "server/tokens.json").read_text() == content
