"""An image, in each of the forms that its user has it in."""

from __future__ import annotations

import enum
import os
from pathlib import Path

from msgspec import Struct, structs

from sandlease.errors import InvalidArgument

_ARCHIVE_SUFFIXES = (".tar", ".tar.gz", ".tgz", ".tar.zst", ".tzst")


class Image(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """One image as a registry name, an archive, a build context, or several of these.

    Combine forms with `|`. Each provider uses a form that it accepts.
    """

    name: str | None = None
    archive: str | None = None
    context: str | None = None
    dockerfile: str = "Dockerfile"

    def __post_init__(self) -> None:
        if not (self.name or self.archive or self.context):
            raise InvalidArgument("an image needs a name, an archive or a build context")

    @classmethod
    def from_registry(cls, name: str) -> Image:
        """An image to pull, such as "python:3.13-slim"."""
        return cls(name=name)

    @classmethod
    def from_archive(cls, path: str | os.PathLike[str]) -> Image:
        """`docker save` output or an OCI layout: a folder, or a plain, gzip or zstd tar."""
        return cls(archive=os.path.abspath(os.path.expanduser(path)))

    @classmethod
    def from_context(cls, path: str | os.PathLike[str], *, dockerfile: str = "Dockerfile") -> Image:
        """A folder to build. `dockerfile` is relative to it."""
        return cls(context=os.path.abspath(os.path.expanduser(path)), dockerfile=dockerfile)

    def __or__(self, other: Image) -> Image:
        return structs.replace(
            other if other.context else self,
            name=other.name or self.name,
            archive=other.archive or self.archive,
        )

    def __str__(self) -> str:
        return str(self.name or self.archive or self.context)


def parse_image(value: Image | str | os.PathLike[str]) -> Image:
    """Text is a registry name unless it is spelled like a path, so no folder can shadow one."""
    if isinstance(value, Image):
        return _checked(value)
    if not isinstance(value, str | os.PathLike):
        raise InvalidArgument(f"image must be a name, a path or an Image, not {value!r:.80}")
    if isinstance(value, str) and not value.strip():
        raise InvalidArgument("image is empty: name one, or leave the option out")
    if isinstance(value, str) and not (
        value.startswith((".", "/", "~")) or value.lower().endswith(_ARCHIVE_SUFFIXES)
    ):
        return Image.from_registry(value.strip())

    path = Path(os.path.expanduser(value))
    if not path.exists():
        raise InvalidArgument(f"the image path {path} doesn't exist")
    if path.is_file():
        if "dockerfile" in path.name.lower() or path.name == "Containerfile":
            return Image.from_context(path.parent, dockerfile=path.name)
        return Image.from_archive(path)
    for dockerfile in ("Dockerfile", "dockerfile", "Containerfile"):
        if (path / dockerfile).is_file():
            return Image.from_context(path, dockerfile=dockerfile)
    if (path / "oci-layout").is_file() or (path / "manifest.json").is_file():
        return Image.from_archive(path)
    raise InvalidArgument(
        f"{path} is no image: it holds no Dockerfile, OCI layout or `docker save` output"
    )


def _checked(image: Image) -> Image:
    """A struct doesn't check its types, and the ledger couldn't read back the wrong ones."""
    fields = {}
    for field, value in structs.asdict(image).items():
        if value is None and field != "dockerfile":
            continue
        if not isinstance(value, str | os.PathLike):
            raise InvalidArgument(f"an Image's {field} must be text, not {value!r:.80}")
        fields[field] = os.fspath(value)
        if value and field in ("archive", "context"):  # a pool's warden has a folder of its own
            fields[field] = os.path.abspath(os.path.expanduser(value))
    fields["dockerfile"] = os.path.expanduser(fields["dockerfile"])
    return Image(**fields)


class Accepts(enum.Enum):
    """The forms of image that a provider can run."""

    NAME = "a registry name"
    NAME_OR_CONTEXT = "a registry name or a build context"
    LOADABLE = "a registry name, a build context or an archive"

    def admits(self, image: Image) -> bool:
        if self is Accepts.LOADABLE or image.name:
            return True
        return self is Accepts.NAME_OR_CONTEXT and image.context is not None
