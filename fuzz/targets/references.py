"""Image names."""

from sandlease.errors import ImageRefused
from sandlease.images import reference
from sandlease.images.reference import Reference, parse_reference

PARSERS = [reference]


def seeds():
    for registry in ("docker.io", "index.docker.io", "localhost", "[::1]:5000", "example.com:443"):
        for repository in ("library/python", "a.b/c__d/e--f", "localhost/app"):
            for version in (("3.13-slim", None), (None, "sha256:" + "0f" * 32)):
                name = Reference(registry, repository, *version)
                yield from (str(name).encode(), name.familiar.encode())


def check(data):
    try:
        name = parse_reference(data.decode(errors="surrogateescape"))
    except ImageRefused:
        return
    assert parse_reference(str(name)) == name
    assert parse_reference(name.familiar) == name
    assert bool(name.tag) != bool(name.digest)
    # Its parts go into a URL and a path as they are.
    assert str(name).isascii()
    assert not {"", ".", ".."} & {name.registry, *name.repository.split("/")}
    assert not set(str(name)) & set("?#%\\ \n\0")
