"""Layers, and answers of a registry, that the image store once took badly."""

import os
import tarfile

import pytest

from fuzz.targets.registry import ask_for_manifest
from sandlease.errors import ImageRefused, ProviderUnavailable
from sandlease.images import IdMap
from sandlease.images.layers import index_layer, read_index
from sandlease.images.limits import Budget
from sandlease.images.overlay import write_layer
from sandlease.images.reference import parse_reference
from sandlease.images.registry import Repository
from tests.support.images import digest, entry, file, layer

CHALLENGE = b'HTTP/1.1 401 X\nWWW-Authenticate: Bearer realm="https://auth.example.com/"\n\n'
ANSWERS = {
    "a redirect to bad punycode": (
        [b"HTTP/1.1 307 X\nLocation: https://xn--a.example/\n\n"] * 3,
        "can't reach the registry",
    ),
    "a redirect to no port": (
        [b"HTTP/1.1 307 X\nLocation: https://example.com:99999/\n\n"] * 3,
        "sent us to the port 99999",
    ),
    "a token nested deep": ([CHALLENGE, b'HTTP/1.1 200 X\n\n{"a":' + b"[" * 100_000], "no token"),
    "a reason nested deep": ([b'HTTP/1.1 404 X\n\n{"a":' + b"[" * 100_000], "doesn't serve it"),
}


@pytest.mark.anyio
@pytest.mark.parametrize("name", ANSWERS)
async def test_a_registrys_bad_answer_is_one_of_our_errors(name):
    answers, words = ANSWERS[name]
    with pytest.raises((ImageRefused, ProviderUnavailable), match=words):
        await ask_for_manifest(answers, [], set())


def test_a_registry_named_in_bad_punycode_is_refused():
    with pytest.raises(ImageRefused, match="is no registry address"):
        Repository(parse_reference("xn--a.example/app"))


def test_only_a_link_keeps_a_target(tmp_path):
    tar = layer({"folder": entry(tarfile.DIRTYPE, linkname="stray")})
    (tmp_path / "tar").write_bytes(tar)
    index_layer(tmp_path, digest(tar), Budget(0), lambda: None)
    assert [each.link for each in read_index(tmp_path).entries] == [b""]


def test_an_exported_link_of_many_digits_loads_again(tmp_path):
    (tmp_path / "upper").mkdir()
    (tmp_path / "upper/link").symlink_to("3" * 600)
    ids = IdMap(((0, os.getuid(), 1),), ((0, os.getgid(), 1),))
    write_layer(tmp_path / "upper", tmp_path / "tar", ids)
    index_layer(tmp_path, digest((tmp_path / "tar").read_bytes()), Budget(0), lambda: None)
    assert [each.link for each in read_index(tmp_path).entries] == [b"3" * 600]


def test_a_sparse_size_with_no_map_is_refused(tmp_path):
    tar = layer({"a": file(pax_headers={"GNU.sparse.realsize": "1"}), "b": "text"})
    (tmp_path / "tar").write_bytes(tar)
    with pytest.raises(ImageRefused, match="sparse entry"):
        index_layer(tmp_path, digest(tar), Budget(0), lambda: None)
