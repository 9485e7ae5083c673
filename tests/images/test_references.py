import pytest

from sandlease.errors import ImageRefused
from sandlease.images.reference import parse_reference

DIGEST = "sha256:" + "ab" * 32


@pytest.mark.parametrize(
    ("written", "full", "familiar"),
    [
        ("python", "docker.io/library/python:latest", "python:latest"),
        ("python:3.13-slim", "docker.io/library/python:3.13-slim", "python:3.13-slim"),
        ("index.docker.io/team/a__b-c:V1", "docker.io/team/a__b-c:V1", "team/a__b-c:V1"),
        ("localhost:5000", "docker.io/library/localhost:5000", "localhost:5000"),
        ("localhost/app", "localhost/app:latest", "localhost/app:latest"),
        ("docker.io/localhost/app:1", "docker.io/localhost/app:1", "docker.io/localhost/app:1"),
        ("Example.COM:443/a/b:1", "example.com:443/a/b:1", "example.com:443/a/b:1"),
        ("[::1]:5000/app:1", "[::1]:5000/app:1", "[::1]:5000/app:1"),
        (f"python:3@{DIGEST}", f"docker.io/library/python@{DIGEST}", f"python@{DIGEST}"),
    ],
)
def test_names_are_read_as_docker_reads_them(written, full, familiar):
    reference = parse_reference(written)
    assert (str(reference), reference.familiar) == (full, familiar)
    assert parse_reference(familiar) == reference


@pytest.mark.parametrize(
    "name",
    [
        *["", "Python", "a b", "a:", "a//b", "a/../b", "a?x=1", "app:1\n", "app@sha256:12"],
        *["https://example.com/app", "user@example.com/app", "example.com:99999/app", "a" * 9999],
    ],
    ids=lambda name: name[:30],
)
def test_a_malformed_name_is_refused(name):
    with pytest.raises(ImageRefused, match="is no image name"):
        parse_reference(name)
