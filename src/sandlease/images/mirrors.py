"""Where an image is pulled from, by what this machine's Docker and Podman were told. It blocks."""

import contextlib
import os
import tomllib
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

import msgspec
from msgspec import Struct

from sandlease.errors import ImageRefused, ProviderUnavailable
from sandlease.images.credentials import config_home, docker_folder
from sandlease.images.reference import DOCKER_HUB, Reference, parse_reference


class Location(Struct, frozen=True):
    reference: Reference
    insecure: bool = False
    """Its settings allow plain HTTP."""


class _Daemon(Struct, rename="kebab"):
    registry_mirrors: list[str] | None = None


class _Mirror(Struct, rename="kebab"):
    location: str
    insecure: bool = False
    pull_from_mirror: Literal["", "all", "digest-only", "tag-only"] = "all"


class _Registry(Struct, rename="kebab"):
    prefix: str = ""
    location: str = ""
    insecure: bool = False
    blocked: bool = False
    mirror_by_digest_only: bool = False
    mirror: list[_Mirror] = []


class _RegistriesConf(Struct):
    registry: list[_Registry] = []


def locations_of(reference: Reference) -> list[Location]:
    """The mirrors in the order to try them, and last the registry itself."""
    name = str(reference)
    tables = _registry_tables()
    prefix = max((each for each in tables if _covered(each, name)), key=len, default="")
    table = tables.get(prefix, _Registry())

    def moved(to: str, insecure: bool) -> Location:
        rest = name[_covered(prefix, name) :]
        return Location(parse_reference(to.rstrip("/") + rest) if to else reference, insecure)

    unfit = "tag-only" if reference.digest else "digest-only"
    locations = [
        moved(mirror.location, mirror.insecure)
        for mirror in table.mirror
        if mirror.pull_from_mirror != unfit
        and (reference.digest or not table.mirror_by_digest_only)
    ]
    if reference.registry == DOCKER_HUB:
        locations += _hub_mirrors(name.removeprefix(DOCKER_HUB))
    if not table.blocked:
        locations.append(moved(table.location, table.insecure))
    if not locations:
        raise ImageRefused(f"registries.conf blocks {prefix}, and gives no mirror for it")
    return locations


def _covered(prefix: str, name: str) -> int:
    """How many of a name's first characters a table's prefix stands for."""
    if prefix.startswith("*."):
        host = name.partition("/")[0]
        return len(host) if host.endswith(prefix[1:]) else 0
    # After a bare host, a colon would begin a port, which makes it another registry.
    boundaries = ("/", ":", "@", "") if "/" in prefix else ("/",)
    fits = name.startswith(prefix) and name[len(prefix) : len(prefix) + 1] in boundaries
    return len(prefix) if fits else 0


def _registry_tables() -> dict[str, _Registry]:
    """By prefix, with drop-in files laid over the main one as containers-registries.conf.d says."""
    own, system = config_home() / "containers", Path("/etc/containers")
    folders = [own] if os.path.isfile(own / "registries.conf") else [system, own]
    if chosen := os.environ.get("CONTAINERS_REGISTRIES_CONF"):
        paths = [Path(chosen)]
    else:
        paths = [folders[0] / "registries.conf"]
        paths += [
            path for each in folders for path in sorted(each.glob("registries.conf.d/*.conf"))
        ]
    tables = {}
    for path in paths:
        with _reading(path):
            document = tomllib.loads(path.read_text("utf-8-sig"))
            for table in msgspec.convert(document, _RegistriesConf).registry:
                tables[(table.prefix or table.location).rstrip("/")] = table
    return tables


def _hub_mirrors(rest: str) -> list[Location]:
    """Those of the first daemon.json that has any: Docker Desktop's, a rootless one's, root's."""
    for folder in (docker_folder(), config_home() / "docker", Path("/etc/docker")):
        with _reading(path := folder / "daemon.json"):
            text = path.read_text("utf-8-sig").strip() or "{}"
            if urls := msgspec.json.decode(text, type=_Daemon).registry_mirrors:
                return [_at_url(url, rest) for url in urls]
    return []


def _at_url(url: str, rest: str) -> Location:
    scheme, _, address = url.rpartition("://")
    host, slash, path = address.rstrip("/").partition("/")
    if ":" not in host and "." not in host:  # or it would read as a name at Docker Hub
        host += ":80" if scheme == "http" else ":443"
    return Location(parse_reference(host + slash + path + rest), insecure=scheme == "http")


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, NotADirectoryError, PermissionError):
        pass  # There is none, or none that is meant for this user.
    except (OSError, ValueError, msgspec.DecodeError, ImageRefused) as error:
        raise ProviderUnavailable(f"can't read the mirrors in {path}: {error}") from None
